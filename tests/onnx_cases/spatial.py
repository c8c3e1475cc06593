"""Convolution and pooling."""

import numpy as np

from onnx_cases import Case, Fed, ints

LINE, IMAGE, VOLUME = (2, 4, 9), (2, 4, 7, 6), (2, 2, 4, 5, 3)
STRIDED = {"strides": [2, 3], "pads": [1, 0, 2, 1]}
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 2]}
SAME = ("SAME_UPPER", "SAME_LOWER")
POOLS = ("MaxPool", "AveragePool", "LpPool")
FILTERS = (4, 3, 3, 4)
POOLED, PLACES = (2, 1, 2, 2), ints(5, 3, 8, 15, 16, 22, 29, 26).reshape(2, 1, 2, 2)

CASES = [
    Case("Conv", [LINE, (3, 4, 3)], {"pads": [2, 0], "dilations": [2]}, opset=7),
    Case("Conv", [IMAGE, (5, 4, 3, 2), (5,)], STRIDED),
    Case("Conv", [IMAGE, (6, 2, 3, 3), (6,)], {"group": 2, "pads": [1, 1, 1, 1]}),
    Case("Conv", [IMAGE, (4, 1, 3, 3)], {"group": 4, "strides": [2, 2], "auto_pad": "VALID"}),
    Case("Conv", [VOLUME, (3, 2, 2, 3, 2)], {"strides": [1, 2, 1]}),
    *[Case("Conv", [IMAGE, (3, 4, 3, 2)], WINDOW | {"auto_pad": pad}) for pad in SAME],
    Case("ConvTranspose", [LINE, (4, 3, 8), (3,)], {"strides": [4], "pads": [2, 2]}, opset=7),
    Case("ConvTranspose", [IMAGE, (4, 5, 2, 2), (5,)], {"strides": [2, 2]}, opset=11),
    Case("ConvTranspose", [IMAGE, FILTERS], {"pads": [3, 0, 1, 2], "dilations": [1, 2]}),
    Case("ConvTranspose", [IMAGE, FILTERS, (6,)], {"group": 2}),
    Case("ConvTranspose", [IMAGE, FILTERS, (6,)], STRIDED | {"group": 2, "dilations": [2, 1]}),
    Case("ConvTranspose", [IMAGE, (4, 1, 3, 3)], STRIDED | {"group": 4}),
    Case("ConvTranspose", [IMAGE, FILTERS, (3,)], STRIDED | {"output_padding": [1, 2]}),
    Case("ConvTranspose", [IMAGE, FILTERS], {"strides": [2, 3], "output_shape": [12, 20]}),
    Case("ConvTranspose", [VOLUME, (2, 3, 2, 3, 1)], {"strides": [2, 1, 2]}),
    *[Case("ConvTranspose", [IMAGE, FILTERS], {"strides": [2, 1], "auto_pad": p}) for p in SAME],
    *[
        Case("CausalConvWithState", inputs, attributes, opset, outputs=2, judge="reference")
        for inputs, attributes, opset in [
            ([LINE, (4, 1, 3)], {}, 27),
            ([(2, 4, 1), (4, 1, 4), (4,), (2, 4, 3)], {"activation": "silu"}, 27),
            ([LINE, (4, 1, 3), None, (2, 4, 4)], {"dilation": 2}, 29),
        ]
    ],
    *[Case(op, [LINE], {"kernel_shape": [3], "pads": [1, 2]}, opset=7) for op in POOLS],
    *[Case(op, [IMAGE], WINDOW | {"auto_pad": pad}) for op in POOLS for pad in SAME],
    *[Case(op, [IMAGE], WINDOW | {"ceil_mode": 1, "dilations": [1, 2]}) for op in POOLS],
    *[Case(op, [VOLUME], {"kernel_shape": [2, 3, 2]}) for op in POOLS],
    *[Case("MaxPool", [IMAGE], WINDOW | {"storage_order": n}, outputs=2) for n in (0, 1)],
    Case(
        "AveragePool",
        [IMAGE],
        WINDOW | {"count_include_pad": 1, "ceil_mode": 1, "pads": [1, 1, 0, 0]},
    ),
    *[Case("LpPool", [IMAGE], WINDOW | {"p": p}) for p in (1, 3)],
    *[Case(f"Global{op}", [x], opset=v) for op in POOLS for x, v in ((IMAGE, 7), (LINE, 21))],
    Case("GlobalLpPool", [VOLUME], {"p": 3}, opset=21),
    Case("MaxUnpool", [POOLED, Fed(PLACES)], {"kernel_shape": [2, 2], "strides": [2, 2]}, opset=9),
    Case("MaxUnpool", [POOLED, Fed(PLACES), ints(2, 1, 5, 5)], WINDOW),
    Case(
        "MaxUnpool",
        [(1, 1, 3), Fed(np.array([[[1, 1, 3]]]))],
        {"kernel_shape": [2], "strides": [1]},
    ),
]
