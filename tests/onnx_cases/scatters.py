"""Scatters, and ops that select by value."""

import numpy as np

from onnx_cases import Case, Fed, floats, ints

X = (3, 19)
REPEATED = Fed(ints([0, 2, 0, -1], [4, 4, 4, 1], [1, 3, 0, 2]))
ROWS = Fed(ints([[0, 1], [-1, 2]], [[0, 1], [2, 0]]))
TIES = Fed(ints([3, 1, 3, 3, 0, 1], [2, 2, 2, 2, 2, 2], [5, 4, 3, 2, 1, 0]))
MASK = Fed(np.array([True, False, True]))
REDUCTIONS = ("none", "add", "mul", "max", "min")

CASES = [
    Case("Scatter", [X, REPEATED, (3, 4)], {"axis": 1}, 9),
    Case("ScatterElements", [(5, 6), REPEATED, (3, 4)], opset=11),  # Narrower than the data.
    *[
        Case("ScatterElements", [(3, 5), REPEATED, (3, 4)], {"axis": -1, "reduction": x})
        for x in REDUCTIONS
    ],
    *[Case("ScatterND", [(3, 4, 19), ROWS, (2, 2, 19)], {"reduction": x}) for x in REDUCTIONS],
    Case("ScatterND", [(3, 4), ROWS, (2, 2)], opset=11),
    Case("ScatterND", [(3, 4, 5), ROWS, (2, 2, 5)], {"reduction": "mean"}, 29, judge="reference"),
    Case("TensorScatter", [(2, 3, 6, 4), (2, 3, 2, 4), Fed(ints(4, 1))], opset=24),
    Case("TensorScatter", [(2, 6, 4), (2, 3, 4), Fed(ints(5, 8))], {"mode": "circular"}, 24),
    Case("TensorScatter", [(2, 6, 4), (2, 3, 4)], opset=24),
    Case("TopK", [X], {"k": 4}, 7, outputs=2),
    Case("TopK", [X, Fed(ints(2))], {"axis": 0, "largest": 0}, outputs=2),
    *[Case("TopK", [TIES, ints(k)], {"largest": k % 2}, outputs=2) for k in (0, 1, 2, 3, 6)],
    Case("OneHot", [Fed(ints([0, -1], [7, 2])), np.int64(4), floats(2, 5)], {"axis": 1}, 11),
    Case("OneHot", [Fed(floats(0, 2)), np.float32(3), floats(0, 1)], opset=9, smooth=False),
    Case("ReverseSequence", [(4, 3, 5), Fed(ints(4, 1, 3))], opset=10),
    Case("ReverseSequence", [X, Fed(ints(19, 2, 7))], {"batch_axis": 0, "time_axis": 1}),
    Case("NonZero", [TIES], opset=9),
    Case("NonZero", [Fed(np.zeros((2, 3), bool))]),
    Case("Compress", [X, MASK], opset=9),
    Case("Compress", [X, MASK], {"axis": -1}),
    *[Case("Unique", [TIES], {"sorted": x}, 11, outputs=4) for x in (0, 1)],
    Case("Unique", [Fed(ints([2, 1, 2, 0], [3, 1, 3, 9]))], {"axis": 1, "sorted": 0}, outputs=4),
    Case("Unique", [X]),
    Case("Unique", [Fed(np.array(["b", "a", "c", "b"], object))], outputs=4),
]
