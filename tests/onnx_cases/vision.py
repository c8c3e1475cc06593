"""Sampling at given positions, regions, blocks and image files."""

import io

import numpy as np
from PIL import Image

from onnx_cases import Case, Fed, floats, ints, uniform

IMAGE, VOLUME = (2, 4, 5, 7), (2, 2, 3, 4, 5)
GRID = uniform(-1.9, 1.9, 2, 3, 6, 2)
PADDINGS = ("zeros", "border", "reflection")
FEATURES = (2, 3, 11, 13)
#: Inside, tiny, partly outside, wholly outside.
ROIS = floats(
    [1.23, 0.71, 11.4, 9.17], [3.1, 4.2, 3.4, 4.6], [-4.3, 6.1, 7.2, 15.3], [20.2, 1.1, 24.5, 5.6]
)
IMAGES = ints(1, 0, 1, 0)
BINS = {"output_height": 2, "output_width": 3}
BOXES, SCORES = uniform(0, 4, 2, 30, 4), uniform(0, 1, 2, 3, 30)
PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)


def encoded(pixels, form):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, form)
    return np.frombuffer(file.getvalue(), np.uint8)


def decodes(contents, pixels, pixel_format="RGB"):
    attributes = {"pixel_format": pixel_format}
    return Case("ImageDecoder", [Fed(contents)], attributes, judge=lambda _: [pixels])


CASES = [
    *[
        Case("GridSample", [IMAGE, GRID], {"mode": mode, "padding_mode": p, "align_corners": a})
        for mode in ("nearest", "linear", "cubic")
        for p in PADDINGS
        for a in (0, 1)
    ],
    *[Case("GridSample", [IMAGE, GRID], {"mode": m}, opset=16) for m in ("bilinear", "bicubic")],
    *[Case("GridSample", [VOLUME, (2, 2, 3, 2, 3)], {"padding_mode": p}) for p in PADDINGS],
    Case("GridSample", [VOLUME, (2, 1, 2, 2, 3)], {"mode": "cubic"}, judge="reference"),
    Case("GridSample", [(2, 3, 6), (2, 9, 1)], judge="reference"),
    *[Case("AffineGrid", [(2, 2, 3), ints(*IMAGE)], {"align_corners": a}, 20) for a in (0, 1)],
    Case("AffineGrid", [(2, 3, 4), ints(*VOLUME)], opset=20),
    Case("DeformConv", [IMAGE, (3, 4, 2, 3), (2, 12, 4, 5)], opset=19),
    Case(
        "DeformConv",
        [IMAGE, (6, 2, 2, 2), (2, 32, 3, 6), (6,), (2, 16, 3, 6)],
        {
            "group": 2,
            "offset_group": 4,
            "strides": [2, 1],
            "dilations": [1, 2],
            "pads": [1, 0, 0, 1],
        },
    ),
    *[
        Case(
            "RoiAlign",
            [FEATURES, Fed(ROIS), Fed(IMAGES)],
            BINS | {"mode": m, "sampling_ratio": n},
            v,
        )
        for m in ("avg", "max")
        for n, v in ((0, 16), (2, 16), (0, 10), (3, 10))
    ],
    Case("RoiAlign", [FEATURES, ROIS, IMAGES], BINS | {"spatial_scale": 0.5}, opset=16),
    *[
        Case(
            "MaxRoiPool",
            [FEATURES, np.column_stack([IMAGES.astype("f4"), ROIS])],
            {"pooled_shape": [2, 3], "spatial_scale": scale},
            opset=7,
        )
        for scale in (1.0, 0.5)
    ],
    *[
        Case(
            "NonMaxSuppression",
            [BOXES, SCORES, *settings],
            {"center_point_box": c},
            v,
            smooth=False,
        )
        for settings, c, v in [
            ([ints(4), floats(0.1), floats(0.3)], 0, 10),
            ([ints(99), floats(0.2)], 1, 11),
            ([], 0, 11),
        ]
    ],
    *[
        Case("DepthToSpace", [(2, 12, 3, 5)], {"blocksize": 2, "mode": m}, 13)
        for m in ("DCR", "CRD")
    ],
    Case("DepthToSpace", [(2, 9, 1, 2)], {"blocksize": 3}, opset=7),
    Case("SpaceToDepth", [(2, 2, 6, 9)], {"blocksize": 3}, opset=7),
    Case("SpaceToDepth", [(2, 3, 6, 4)], {"blocksize": 2, "mode": "CRD"}, 28, judge="reference"),
    Case(
        "Col2Im",
        [(2, 12, 12), ints(5, 7), ints(2, 3)],
        {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]},
    ),
    Case("Col2Im", [(2, 8, 12), ints(3, 4, 2), ints(2, 2, 1)]),
    Case("CenterCropPad", [IMAGE, ints(2, 1, 8, 4)]),
    Case("CenterCropPad", [IMAGE, ints(10, 2)], {"axes": [-1, 2]}, opset=18),
    decodes(encoded(PIXELS, "PNG"), PIXELS),
    decodes(encoded(PIXELS, "BMP"), PIXELS[..., ::-1], "BGR"),
    decodes(encoded(PIXELS[..., 0], "TIFF"), PIXELS[..., :1], "Grayscale"),
    decodes(encoded(PIXELS, "PNG")[:60], PIXELS[:0, :0]),  # cut short
]
