"""The founding ops: the dropouts and their generator, Sigmoid and Shrink."""

import numpy as np
import pytest
from networks import judge, onnx_model
from support import (
    TARGETS,
    after_pass,
    assert_close,
    assert_same_bits,
    compiled,
    interpreted,
    normal,
    op_names,
)

import onnxgrad as og
from onnxgrad import ops
from onnxgrad.dtypes import INTEGERS, U32, U64
from onnxgrad.ops.random import threefry

#: (counter, key, result), from the known-answer file of the Random123 library.
THREEFRY_ANSWERS = [
    ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
    ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
    ((0x243F6A88, 0x85A308D3), (0x13198A2E, 0x03707344), (0xC4923A9C, 0x483DF7A0)),
]

#: Each form, and its mask's shape for an input of (40, 50, 6).
FORMS = {
    "dropout": (og.dropout, (40, 50, 6)),
    "shaped": (lambda x, **options: og.dropout(x, shape=(50, 1), **options), (50, 1)),
    "dropout_dim": (lambda x, **options: og.dropout_dim(x, -2, **options), (40, 1, 6)),
    "dropout_batch": (og.dropout_batch, (40, 1, 1)),
    "block_dropout": (og.block_dropout, (1, 1, 1)),
}
each_form = pytest.mark.parametrize(("form", "mask_shape"), FORMS.values(), ids=FORMS)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("counter", "key", "answer"), THREEFRY_ANSWERS)
def test_threefry_known_answers(counter, key, answer, target):
    def joined(words):
        return np.full(20, words[0] | words[1] << 32, U64)

    assert_close(
        threefry(np.array(key, U32)[:, None], np.array(counter, U32)[:, None]),
        tuple(np.array(answer)[:, None]),
    )
    assert_close(compiled(ops.fold_in, joined(key), joined(counter), target=target), joined(answer))


def dropout_model(ratio, opset=13, mask="", mode="", uses_mask=False):
    inputs = f"(x, ratio{mode})" if opset >= 12 else f"<ratio = {float(ratio)}{mode}>(x)"
    outputs = "float[n] y" + (
        f", {'bool' if opset >= 10 else 'float'}[n] mask" if uses_mask else ""
    )
    graph = f"g (float[n] x) => ({outputs}) {{ y{mask} = Dropout{inputs} }}"
    return onnx_model(graph, opset, ratio=np.float32(ratio), on=np.array(True))


@pytest.mark.parametrize("ratio", [0, 0.4])
@pytest.mark.parametrize("uses_mask", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_identity_rule(ratio, uses_mask, training):
    x = normal(500)
    is_identity = (not training or ratio == 0) and not uses_mask

    def function(x):
        return ops.apply_dropout(x, ratio, None, training, with_mask=True)[: 1 + uses_mask]

    assert (op_names(after_pass("simplify", function, x)) == []) == is_identity
    model = og.load(dropout_model(ratio, mask=", mask", uses_mask=uses_mask))
    graph = model.runner(training=training).graph({"x": x}, after="simplify")
    assert ("Dropout" not in op_names(graph)) == is_identity
    results = model.run({"x": x}, training=training)
    assert np.array_equal(results["y"], x) == (not training or ratio == 0)
    if uses_mask:
        assert_close(results["mask"], results["y"] != 0)


@each_form
def test_mask_shape_rate_and_scale(form, mask_shape):
    x = normal(40, 50, 6)
    draws = max(4, 20_000 // np.prod(mask_shape)) if mask_shape != (1, 1, 1) else 1500
    masked, masks = og.jit(lambda x: form(x, ratio=0.3, return_mask=True)), []
    with og.training(seed=1):
        for _ in range(draws):
            y, mask = map(np.asarray, masked(x))
            assert mask.shape == mask_shape and mask.dtype == bool
            np.testing.assert_array_equal(y, np.where(mask, x * np.float32(1 / 0.7), 0))
            masks.append(mask)
    assert abs(np.mean(masks) - 0.7) < 4 * np.sqrt(0.21 / np.size(masks))


@each_form
def test_backward_mask_is_the_forward_mask(form, mask_shape):
    x, dy = normal(40, 50, 6), normal(40, 50, 6, seed=1)

    def loss(x):
        y, mask = form(x, ratio=0.5, return_mask=True)
        return (y * dy).sum(), mask

    for _ in range(4):
        with og.training():
            dx, mask = og.grad(loss, has_aux=True)(x)
        np.testing.assert_array_equal(dx, np.where(mask, dy * 2, 0))


@each_form
def test_identity_outside_training(form, mask_shape):
    y, mask = form(normal(40, 50, 6), ratio=0.5, return_mask=True)
    assert_same_bits([y, mask], [normal(40, 50, 6), np.ones(mask_shape, bool)])


@pytest.mark.parametrize("shape", [(301, 333), (300, 334), (5000, 3), (100_001,)])
def test_masks_depend_on_nothing_but_the_logical_index(shape):
    def function(x):
        with og.training(seed=5):
            return og.dropout(og.transpose(og.transpose(x) * 2), 0.4)

    x = normal(*shape)
    expected = interpreted(function, x)
    assert_same_bits(compiled(function, x.reshape(-1)), expected)
    assert_same_bits(compiled(function, x, disable=["fuse", "layout"]), expected)
    for target, threads in zip(TARGETS * 3, (1, 2, 3), strict=False):
        assert_same_bits(compiled(function, x, target=target, threads=threads), expected)


def test_no_two_sites_examples_steps_or_calls_share_a_stream():
    ones = og.ones((3, 400))
    drop = og.jit(og.dropout)

    @og.jit
    def opens_training(x):
        with og.training():
            return og.dropout(x)

    with og.training(seed=0):
        results = [
            og.dropout(ones),
            og.dropout(ones),
            drop(ones),
            drop(ones),
            og.vmap(og.dropout)(ones),
        ]
        results.append(og.scan(lambda state, x: (state, og.dropout(x)), 0.0, ones)[1])
    rows = np.concatenate([*results, opens_training(ones), opens_training(ones)])
    assert abs(np.corrcoef(rows) - np.eye(len(rows))).max() < 0.25


def test_a_seed_repeats_masks_and_none_does_not():
    model, feeds = og.load(dropout_model(0.5)), {"x": np.ones(200, "f4")}

    def drop(seed):
        with og.training(seed):
            return model(feeds)["y"].numpy()

    assert_same_bits(drop(7), model.run(feeds, training=True, seed=7)["y"])
    assert_same_bits(
        drop(7), model.vjp(feeds, {"y": feeds["x"]}, ["x"], training=True, seed=7)["x"]
    )
    draws = [
        drop(7),
        drop(8),
        drop(None),
        drop(None),
        *[model.run(feeds, training=True)["y"] for _ in "ab"],
    ]
    assert len({x.tobytes() for x in draws}) == len(draws)


@pytest.mark.parametrize("ratio", [-0.1, 1.1, float("nan"), "0.5", None])
def test_a_bad_ratio_is_refused_even_outside_training(ratio):
    with pytest.raises(og.ArgumentError, match="ratio"):
        og.dropout(og.ones(3), ratio)


def test_ratio_one_gives_zeros_in_python_and_is_refused_in_a_file():
    with og.training():
        y, dx = og.value_and_grad(lambda x: og.dropout(x, 1).sum())(np.array([1, np.inf], "f4"))
    assert_close([y, dx], [0.0, np.zeros(2)])
    with pytest.raises(og.Error, match=r"Dropout.*ratio"):
        og.load(dropout_model(1)).run({"x": normal(3)})


def test_a_mask_shape_must_broadcast():
    with pytest.raises(og.ShapeError, match=r"\[3\].*\[3, 4\]"):
        og.dropout(og.ones((3, 4)), shape=(3,))


@pytest.mark.parametrize(
    ("opset", "mode", "drops"),
    [
        (1, "", True),
        (6, ", is_test = 0", True),
        (6, ", is_test = 1", False),
        (7, "", False),
        (10, "", False),
        (12, "", False),
        (13, ", on", True),
        (22, ", on", True),
    ],
)
def test_every_opset_of_dropout(opset, mode, drops, tmp_path):
    model, feeds = (
        og.load(dropout_model(0.5, opset, ", mask", mode, True)),
        {"x": np.ones(300, "f4")},
    )
    for training, expected in ((None, drops), (True, True), (False, False)):
        y, mask = model.run(feeds, training=training).values()
        assert set(y) == ({0, 2} if expected else {1})
        assert mask.dtype == (bool if opset >= 10 else np.float32)
        assert_close(mask != 0, y != 0)
    for keep in (False, True):
        model.save(tmp_path / "saved.onnx", keep_dropout=keep)
        assert (0 in og.load(tmp_path / "saved.onnx").run(feeds)["y"]) == (keep and drops)


def test_ratio_and_mode_may_be_fed():
    model = og.load(
        onnx_model("g (float[n] x, float r, bool on) => (float[n] y) { y = Dropout(x, r, on) }")
    )
    for ratio, on, values in ((0.5, True, {0, 2}), (0.75, True, {0, 4}), (0.75, False, {1})):
        assert set(model.run({"x": np.ones(99, "f4"), "r": ratio, "on": on})["y"]) == values


def test_gradients_of_several_uses_add_up():
    x = normal(30)
    dx = og.grad(lambda x: (og.sigmoid(x) + og.shrink(x) + og.dropout(x)).sum())(x)
    assert_close(dx, np.exp(-x) / (1 + np.exp(-x)) ** 2 + (abs(x) > 0.5) + 1)


@pytest.mark.parametrize(
    "dtype", [*sorted(INTEGERS, key=str), np.dtype("f2"), np.dtype("f4"), np.dtype("f8")], ids=str
)
def test_shrink_on_every_type(dtype):
    x = np.array([0, 1, 2, 3, 100] + [-1, -2, -3, -100] * (dtype.kind != "u"), dtype)
    name = {"float32": "float", "float64": "double"}.get(dtype.name, dtype.name)
    proto = onnx_model(
        f"g ({name}[n] x) => ({name}[n] y) {{ y = Shrink<lambd = 1.5, bias = 0.75>(x) }}", 9
    )
    expected = judge(proto, {"x": x})["y"]
    assert_same_bits([og.load(proto).run({"x": x})["y"], og.shrink(x, 1.5, 0.75)], [expected] * 2)


def test_shrink_at_its_threshold():
    x = np.array([-0.75, -0.5, 0, 0.5, 0.75], "f4")
    assert_close(og.shrink(x), np.array([-0.75, 0, 0, 0, 0.75]))
    assert_close(og.grad(lambda x: og.shrink(x, bias=0.2).sum())(x), np.array([1.0, 0, 0, 0, 1]))
