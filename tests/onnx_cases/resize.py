"""Resize and Upsample."""

import numpy as np

from onnx_cases import Case, Fed, floats, ints

IMAGE = (2, 3, 5, 7)
BYTES = Fed(np.random.default_rng(0).integers(0, 256, IMAGE, np.uint8))
COORDINATES = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric"
ROUNDINGS = "round_prefer_floor round_prefer_ceil floor ceil"
ROI = floats(0, 0, 0.2, -0.3, 1, 1, 1.3, 0.8)


def resize(by, coordinates="half_pixel", x=IMAGE, roi=None, opset=19, judge="onnxruntime", **rest):
    """`by` is sizes if it holds integers, and scales if not."""
    inputs = [x, roi, None, by] if by.dtype == np.int64 else [x, roi, by]
    attributes = rest | {"coordinate_transformation_mode": coordinates}
    return Case("Resize", inputs, attributes, opset, judge=judge)


CASES = [
    *[
        resize(floats(1, 1, 1.7, 0.6), coordinates, mode=mode)
        for coordinates in COORDINATES.split()
        for mode in ("nearest", "linear", "cubic")
    ],
    *[
        resize(floats(1, 1, 2, 3), coordinates, nearest_mode=rounding)
        for coordinates in ("half_pixel", "asymmetric")
        for rounding in ROUNDINGS.split()
    ],
    *[resize(ints(2, 3, 1, 9), coordinates, mode="linear") for coordinates in COORDINATES.split()],
    resize(floats(1, 1, 0.7, 1.1), x=(1, 2, 10, 10)),  # 10 * float32(0.7) is less than 7
    resize(ints(2, 6, 8, 7), mode="linear", opset=13),  # channels last
    resize(floats(1, 1, 2, 1.5, 0.5), x=(2, 2, 3, 4, 5), mode="linear"),
    resize(ints(11), x=(4,)),
    resize(floats(1.5), axes=[-2], mode="linear", judge="reference"),
    resize(ints(2, 3, 8, 4), mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5),
    *[
        resize(ints(2, 3, 8, 3), mode=mode, antialias=1, judge="reference")
        for mode in ("linear", "cubic")
    ],
    resize(ints(2, 2, 3, 4), x=(2, 2, 40, 9), mode="linear", antialias=1, exclude_outside=1),
    *[
        resize(ints(9, 4), mode="linear", axes=[3, 2], keep_aspect_ratio_policy=policy, opset=18)
        for policy in ("stretch", "not_larger", "not_smaller")
    ],
    *[
        resize(ints(2, 3, 4, 6), "tf_crop_and_resize", roi=ROI, mode=mode, extrapolation_value=9.0)
        for mode in ("nearest", "linear")
    ],
    resize(floats(1, 1, 1.5, 2), "tf_half_pixel_for_nn", roi=floats(), opset=11),
    Case("Resize", [IMAGE, floats(), floats(), ints(2, 3, 10, 4)], {"mode": "linear"}, opset=11),
    resize(ints(2, 3, 10, 9), x=BYTES),
    resize(ints(2, 3, 7, 9), x=BYTES, mode="cubic", judge="reference"),  # overshoots
    *[
        case
        for mode in ("nearest", "linear")
        for case in (
            Case("Resize", [IMAGE, floats(1, 1, 0.6, 2.5)], {"mode": mode}, opset=10),
            Case("Upsample", [IMAGE, floats(1, 1, 2, 1.5)], {"mode": mode}, opset=9),
            Case("Upsample", [IMAGE], {"mode": mode, "scales": [1.0, 1.0, 2.0, 3.0]}, opset=7),
        )
    ],
]
