"""What the table of cases cannot say about the spatial ops: edges, types, sizes and errors."""

import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from networks import judge
from onnx_cases import Case, Fed, floats, ints, resize, spatial, uniform, vision
from support import assert_close, compiled, normal, plan_of

import onnxgrad as og
from onnxgrad.onnx_io.definitions.detection import roi_align
from onnxgrad.onnx_io.registry import REGISTRY
from onnxgrad.ops.interpolation import LINEAR, cubic, sample

IMAGE = (2, 4, 6, 8)
ONE_OF_EACH = {
    case.op: case
    for case in (*spatial.CASES, *resize.CASES, *vision.CASES)
    if isinstance(case.inputs[0], tuple)
}


def run(case, dtype=np.float32):
    proto, feeds = case.build(dtype)
    return og.load(proto).run(feeds)["y0"]


def gradient(case, name):
    proto, feeds = case.build()
    model = og.load(proto)
    return model.vjp(feeds, {"y0": np.ones_like(model.run(feeds)["y0"])}, [name])[name]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("case", ONE_OF_EACH.values(), ids=ONE_OF_EACH)
def test_half_precision_is_float32_rounded(case, dtype):
    proto, feeds = case.build()
    feeds = {name: x.astype(dtype) if x.dtype == np.float32 else x for name, x in feeds.items()}
    inputs = [Fed(feeds[f"x{n}"]) if f"x{n}" in feeds else x for n, x in enumerate(case.inputs)]
    y = run(replace(case, inputs=inputs))
    wide = {name: x.astype("f4") if x.dtype == dtype else x for name, x in feeds.items()}
    assert y.dtype == dtype
    assert_close(y, og.load(proto).run(wide)["y0"], 2 * float(ml_dtypes.finfo(dtype).eps))


@pytest.mark.parametrize(
    "case",
    [
        Case("ConvTranspose", [IMAGE, normal(4, 3, 3, 3)], {"strides": [2, 2], "pads": [1] * 4}),
        Case("Resize", [IMAGE, None, floats(1, 1, 2, 2)]),
        Case("Resize", [IMAGE, None, floats(1, 1, 1.5, 0.7)], {"mode": "linear"}),
        Case("Resize", [IMAGE, None, None, ints(20, 21)], {"mode": "cubic", "axes": [2, 3]}),
        Case("DepthToSpace", [IMAGE], {"blocksize": 2}),
    ],
    ids=lambda case: case.name,
)
def test_one_trace_serves_every_size(case, monkeypatch):
    traces, versions = [], REGISTRY["", case.op]
    definition = versions[max(versions)]

    def counted(*inputs, **attributes):
        traces.append(inputs)
        return definition.function(*inputs, **attributes)

    counted.__signature__ = definition.signature
    monkeypatch.setitem(versions, max(versions), replace(definition, function=counted))
    proto, _ = case.build()
    model, counts = og.load(proto), []
    for shape in IMAGE, (3, 4, 9, 7), (5, 4, 10, 13):
        feeds = {"x0": normal(*shape)}
        assert_close(model.run(feeds), judge(proto, feeds), 2e-5)
        counts.append(len(traces))
    assert counts[0] == counts[-1] > 0


def test_offsets_that_start_at_zero_get_the_slope_toward_the_next_pixel():
    x = Fed(floats(1, 3, 8).reshape(1, 1, 1, 3))
    case = Case("DeformConv", [x, np.ones((1, 1, 1, 1), "f4"), Fed(np.zeros((1, 2, 1, 3), "f4"))])
    assert gradient(case, "x2").reshape(2, 3).tolist() == [[-1, -3, -8], [2, 5, -8]]


def test_a_norm_of_zeros_has_a_gradient_of_zero():
    x = Fed(floats(0, 0, 3, 4).reshape(1, 1, 4))
    case = Case("LpPool", [x], {"kernel_shape": [2], "strides": [2]})
    assert_close(gradient(case, "x0").ravel(), floats(0, 0, 0.6, 0.8))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_points_far_outside_are_zero_whatever_the_image_holds(mode):
    x = Fed(np.full((1, 1, 3, 3), np.inf, "f4"))
    grid = Fed(floats(np.inf, 0, 0, -np.inf, 1e30, -1e30).reshape(1, 1, 3, 2))
    assert not run(Case("GridSample", [x, grid], {"mode": mode})).any()


@pytest.mark.parametrize("filter", [LINEAR, cubic()], ids=["8 taps", "64 taps"])
def test_sampling_can_be_batched_and_differentiated(filter):
    def slopes(x, points):
        return og.grad(lambda p: (sample(x, list(p), filter) ** 2).sum())(points)

    x, points = normal(2, 1, 3, 4, 5, 2), normal(2, 3, 1, 7) + 1
    singly = np.stack([compiled(slopes, *pair) for pair in zip(x, points, strict=True)])
    assert_close(compiled(og.vmap(slopes), x, points), singly)


def test_roi_align_does_not_store_its_samples():
    def pool(*inputs):
        bins = {"output_height": 7, "output_width": 7}
        return roi_align(*inputs, mode="avg", sampling_ratio=4, spatial_scale=1, **bins)

    plan = plan_of(pool, normal(1, 256, 8, 8), normal(50, 4), np.zeros(50, np.int64))
    assert plan.arena_bytes < 4 * (50 * 7 * 7 * 256 * 4)  # The samples would be 64 such results.


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (Case("RoiAlign", [IMAGE, (0, 4), Fed(ints())]), (0, 4, 1, 1)),
        (Case("MaxRoiPool", [IMAGE, (0, 5)], {"pooled_shape": [2, 3]}), (0, 4, 2, 3)),
        (Case("Resize", [IMAGE, None, floats(1, 1, 0.1, 2)]), (2, 4, 0, 16)),
        (Case("GridSample", [IMAGE, (2, 0, 3, 2)]), (2, 4, 0, 3)),
        (Case("CausalConvWithState", [(2, 3, 0), (3, 1, 4)], opset=27, outputs=2), (2, 3, 0)),
        (Case("NonMaxSuppression", [(1, 0, 4), (1, 2, 0), ints(5)]), (0, 3)),
    ],
    ids=lambda x: getattr(x, "op", ""),
)
def test_empty_results(case, shape):
    assert run(case).shape == shape


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (Case("Conv", [IMAGE, (3, 4, 1, 1)], {"pads": [1, 1]}), "takes 4 pads"),
        (Case("ConvTranspose", [IMAGE, (3, 4, 2, 2)]), "take 3 channels"),
        (Case("ConvTranspose", [IMAGE, (4, 4, 2, 2)], {"pads": [4] * 4}), "leaves nothing"),
        (Case("Resize", [IMAGE]), "scales or sizes"),
        (Case("Resize", [IMAGE, None, floats(1, 1, -2, 1)]), "must be positive"),
        (Case("Resize", [IMAGE, None, floats(2, 2)], {"axes": [3, -1]}), "one axis twice"),
        (Case("Resize", [IMAGE, None, floats(1, 1, 2, 2)], {"mode": "area"}), "'area'"),
        (Case("GridSample", [IMAGE, (2, 3, 3, 3)]), "not a grid"),
        (Case("DeformConv", [IMAGE, (3, 4, 1, 1), (2, 2, 6, 7)]), r"\[2, 2, 6, 8\]"),
        (Case("RoiAlign", [IMAGE, uniform(0, 5, 1, 4), Fed(ints(2))]), "index 2 is out of range"),
        (Case("MaxUnpool", [(1, 1, 1), Fed(np.array([[[7]]]))], {"kernel_shape": [2]}), "index 7"),
        (Case("DepthToSpace", [IMAGE], {"blocksize": 3}), "blocks of side 3"),
        (Case("Col2Im", [(1, 4, 5), ints(3, 3), ints(2, 2)]), "does not hold"),
        (Case("NonMaxSuppression", [(1, 2, 4), (1, 1, 2), ints(1), floats(2)]), "iou_threshold"),
    ],
    ids=lambda x: getattr(x, "op", ""),
)
def test_errors_name_their_cause(case, cause):
    with pytest.raises(og.Error, match=cause):
        run(case)


def test_decoding_without_pillow_names_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(og.Error, match="needs pillow"):
        run(Case("ImageDecoder", [Fed(np.zeros(9, np.uint8))]))
