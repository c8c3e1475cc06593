"""The export of loops."""

from __future__ import annotations

from typing import Any

from onnxgrad.dtypes import BOOL, I64
from onnxgrad.ir import TensorType
from onnxgrad.onnx_io.export.builder import Builder, declared
from onnxgrad.onnx_io.export.table import writes
from onnxgrad.ops import Scan


@writes(Scan)
def loop(g: Builder, value: Any, *inputs: str) -> list[str]:
    """As Loop, which unlike ONNX's Scan can stop early, take no step, and go without sequences."""
    op, body = value.op, Builder(g.document, g)
    initial, sequences, fixed = op.parts(inputs)
    types = [
        TensorType(I64, ()),
        TensorType(BOOL, ()),
        *[x.type for x in op.body.inputs[: op.carried]],
    ]
    step, goes_on, *carried = formals = [g.document.values.fresh("carried") for _ in types]
    index = body.node("Sub", g.scalar(op.length - 1), step) if op.reverse else step
    slices = [body.node("Gather", x, index) for x in sequences]
    results = body.run(op.body, [*carried, *slices, *fixed])
    outputs = [body.node("Identity", y) for y in (results[0] if op.stops else goes_on, *results)]
    result_types = [types[1], *[y.type for y in op.body.outputs]]
    graph = body.graph(
        g.document.values.fresh("body"),
        list(map(declared, formals, types)),
        list(map(declared, outputs, result_types)),
    )
    counted = [g.scalar(op.length), g.constant(True, BOOL), *initial]
    ys = g.several("Loop", counted, len(results), body=graph)
    for place, y in enumerate(op.body.outputs[op.carried :], op.carried):
        # After no step a runtime cannot know the shape of what it has stacked.
        ys[place] = g.reshape(ys[place], None, (op.length, *y.type.shape))
        if op.reverse:
            backward = (g.constant([n]) for n in (-1, -(2**63), 0, -1))
            ys[place] = g.node("Slice", ys[place], *backward)
    return ys
