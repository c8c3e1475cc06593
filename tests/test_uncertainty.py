"""Dropout that is added to a file, and Monte Carlo sampling."""

import numpy as np
import pytest
from networks import checked, cnn, judge, mlp, onnx_model, session_of
from support import assert_close, assert_same_bits, normal

import onnxgrad as og

ONES = {"x": np.ones((40, 30, 20), np.float32)}


def plain(opset=17):
    return onnx_model("g (float[n, m, 20] x) => (float[n, m, 20] y) { [act] y = Relu(x) }", opset)


def assert_dropped(y, shared):
    assert_close(np.unique(y), np.array([0, 1 / 0.75]))
    assert 0.1 < (y == 0).mean() < 0.4
    assert [axis for axis in range(3) if (y == y.take([0], axis)).all()] == shared


@pytest.mark.parametrize("opset", [9, 11, 17])
@pytest.mark.parametrize(
    "pattern, shape, shared",
    [("act", None, []), ("x", (None, 1, 20), [1]), ("y", [None, 1], [0, 2])],
)
def test_added_dropout_drops_only_when_asked(opset, pattern, shape, shared, tmp_path):
    model = og.load(plain(opset))
    model.add_dropout(pattern, 0.25, shape)
    assert_same_bits([model.run(ONES), judge(checked(model, tmp_path), ONES)], [ONES, ONES])
    assert_dropped(model.run(ONES, training=True, seed=0)["y"], shared)
    session = session_of(checked(model, tmp_path, keep_dropout=True))
    draws = [session.run(None, ONES)[0] for _ in range(20)]
    assert_dropped(np.concatenate(draws, next(x for x in range(3) if x not in shared)), shared)
    assert not np.array_equal(*draws[:2])


def test_a_layer_is_dropped_once_and_after_its_bias():
    text = "g (float[n, 4] x) => (float[n, 9] fc_y) { fc_p = MatMul(x, fc_w) fc_y = Add(fc_p, b) }"
    model, feeds = og.load(onnx_model(text, fc_w=normal(4, 9), b=normal(9))), {"x": normal(50, 4)}
    model.add_dropout("fc*", 0.5)
    y = model.run(feeds, training=True, seed=1)["fc_y"]
    assert_close(y, np.where(y == 0, 0, 2 * model.run(feeds)["fc_y"]))
    assert 0.4 < (y == 0).mean() < 0.6


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["ac", 0.1], "matches 'ac'.*'act'"),
        (["act", 1.0], "ratio"),
        (["act", 0.1, (7,)], "does not broadcast to 'y'"),
        (["act", 0.1, (0,)], "a mask's shape"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(og.Error, match=message):
        og.load(plain()).add_dropout(*arguments)


def test_samples_have_the_moments_of_dropout():
    model, feeds = og.load(mlp(ratio=0.3)), {"x": normal(6, 8)}
    exact = model.run(feeds, ["hidden", "logits"])
    variance = exact["hidden"] ** 2 @ model.parameters["w2"].numpy() ** 2 * 0.3 / 0.7
    mean, spread = model.sample(feeds, n=20_000, seed=0)["logits"]
    assert (abs(mean - exact["logits"]) < 4 * np.sqrt(variance / 20_000)).all()
    np.testing.assert_allclose(spread, np.sqrt(variance), rtol=0.03)


def test_a_seed_repeats_a_sample_and_no_seed_does_not():
    model, feeds = og.load(mlp(ratio=0.3)), {"x": normal(6, 8)}
    a, b, c, d = (model.sample(feeds, seed=x)["logits"].mean for x in (1, 1, None, None))
    assert np.array_equal(a, b) and not np.array_equal(c, d)
    assert not model.sample(feeds, n=1)["logits"].spread.any()
    fixed = model.sample(feeds, outputs=["hidden", "logits"])["hidden"]
    assert_close(list(fixed), [model.run(feeds, ["hidden"])["hidden"], np.zeros((6, 24))])


def test_sampling_leaves_batch_normalization_in_inference_mode():
    model, feeds = og.load(cnn(training_mode=1)), {"x": normal(2, 3, 8, 8)}
    model.add_dropout("pool", 0.2, shape=(None, None, 1, 1))
    norm = model.sample(feeds, outputs=["norm", "logits"])["norm"]
    assert_close(norm.mean, model.run(feeds, ["norm"], training=False)["norm"])


def test_each_example_of_a_file_for_one_has_its_own_masks():
    mean, _ = og.load(mlp(ratio=0.3, batch=1)).sample({"x": np.ones((4, 8))}, seed=0)["logits"]
    assert len(np.unique(mean[:, 0])) == 4


@pytest.mark.parametrize("proto, x", [(plain(), ONES["x"]), (mlp(ratio=0.0), normal(2, 8))])
def test_sampling_needs_a_random_op(proto, x):
    with pytest.raises(og.Error, match="add_dropout"):
        og.load(proto).sample({"x": x})
