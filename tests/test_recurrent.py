"""Recurrent layers, and what the gradient of a scan leaves in its loop."""

import numpy as np
import pytest
from networks import judge, onnx_model
from onnx_cases import Fed
from onnx_cases.recurrent import layer
from support import after_pass, assert_close, compiled, interpreted, normal, op_names

import onnxgrad as og
from onnxgrad.ops import Scan

#: As PyTorch exports it: each stored tensor has its gates in another order than ONNX's.
TAGGER = """
tagger ({0}[steps, batch, 4] x, int32[batch] lengths) => ({0}[steps, 2, batch, 3] y) {{
    order = Constant<value_ints = [0, 3, 1, 2]>()
    gates = Constant<value_ints = [2, 4, 3, 7]>()
    rows = Constant<value_ints = [2, 12, 7]>()
    zero = Constant<value_ints = [0]>()
    two = Constant<value_ints = [2]>()
    four = Constant<value_ints = [4]>()
    seven = Constant<value_ints = [7]>()
    both = Concat<axis = 0>(forward, backward)
    by_gate = Reshape(both, gates)
    ordered = Gather<axis = 1>(by_gate, order)
    joined = Reshape(ordered, rows)
    w = Slice(joined, zero, four, two)
    r = Slice(joined, four, seven, two)
    y = LSTM<hidden_size = 3, direction = "bidirectional">(x, w, r, bias, lengths)
}}
"""
WEIGHTS = {"forward": normal(12, 7), "backward": normal(12, 7, seed=1), "bias": normal(2, 24)}


def tagger(kind="float", **weights):
    return onnx_model(TAGGER.format(kind), **(WEIGHTS | weights))


def sentences(steps, *lengths):
    return {"x": normal(steps, len(lengths), 4), "lengths": np.array(lengths, np.int32)}


def test_gradients_reach_weights_that_are_sliced_and_reordered_in_the_graph():
    model, feeds, dy = og.load(tagger()), sentences(5, 5, 2, 3), normal(5, 2, 3, 3)
    assert_close(model.run(feeds), judge(tagger(), feeds))
    gradients = model.vjp(feeds, {"y": dy})
    assert set(gradients) == set(WEIGHTS)
    wide = {name: x.astype(float) for name, x in WEIGHTS.items()}
    for name, gradient in gradients.items():
        direction = normal(*gradient.shape, seed=2, dtype=float)
        ahead, behind = (
            og.load(tagger("double", **wide | {name: wide[name] + step * direction})).run(
                feeds | {"x": feeds["x"].astype(float)}
            )["y"]
            for step in (1e-6, -1e-6)
        )
        assert_close((gradient * direction).sum(), ((ahead - behind) * dy).sum() / 2e-6)


def test_padding_changes_no_gradient():
    model, feeds, dy = og.load(tagger()), sentences(5, 5, 2, 3), {"y": normal(5, 2, 3, 3)}
    clean = model.vjp(feeds, dy)
    feeds["x"][2:, 1] = np.nan
    assert_close(model.vjp(feeds, dy), clean, 0)


def test_a_length_beyond_the_steps_is_refused():
    with pytest.raises(og.RangeError, match="sequence length 6"):
        og.load(tagger()).run(sentences(5, 6, 2))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"direction": "sideways"}, "sideways"),
        ({"direction": "bidirectional"}, "W must be"),
        ({"activations": ["Tanh"]}, "3 activations"),
        ({"activations": ["Tanh", "Tanh", "Cube"]}, "cube"),
        ({"zoneout": 1}, "zoneout"),
    ],
)
def test_bad_attributes_are_refused(change, complaint):
    case = layer("LSTM")
    case.attributes |= change
    proto, feeds = case.build()
    with pytest.raises(og.Error, match=complaint):
        og.load(proto).run(feeds)


def test_half_precision_state_is_carried_in_float32():
    case = layer("LSTM", 7)
    case.inputs = [x if x is None else Fed(x.astype("f2").astype("f4")) for x in case.arrays()]
    half, single = (og.load(proto).run(feeds) for proto, feeds in map(case.build, ("f2", "f4")))
    assert_close(half, {name: y.astype("f2") for name, y in single.items()}, 0)


def gated(h, xs, w):
    """Its weight is used twice, through views, and also elementwise."""

    def step(h, x):
        h = og.sigmoid(h @ w[:, :5] + x) * og.tanh(h @ w[:, 2:].T) + w[0, :5]
        return h, h

    return og.scan(step, h, xs)[1]


def unrolled(h, xs, w):
    return og.stack(
        [h := og.sigmoid(h @ w[:, :5] + x) * og.tanh(h @ w[:, 2:].T) + w[0, :5] for x in xs]
    )


def gradient_of(function):
    return lambda *xs: og.grad(lambda xs: og.sin(function(*xs)).sum())(xs)


ARRAYS = normal(2, 5), normal(4, 2, 5), normal(5, 7)


def test_a_scan_has_the_gradient_of_its_unrolled_form():
    expected = interpreted(gradient_of(unrolled), *ARRAYS, float64=True)
    assert_close(compiled(gradient_of(gated), *ARRAYS), expected)


def test_the_backward_loop_has_only_the_products_for_the_state():
    graph = after_pass("simplify", gradient_of(gated), *ARRAYS)
    forward, backward = (x.op.body for x in graph.nodes if isinstance(x.op, Scan))
    assert [op_names(part).count("Dot") for part in (forward, backward, graph)] == [2, 2, 2]


def test_a_scan_of_no_steps_gives_its_weights_no_gradient():
    h, xs, w = ARRAYS
    assert_close(compiled(gradient_of(gated), h, xs[:0], w)[2], np.zeros_like(w))


@pytest.mark.parametrize(
    ("cuts", "joined"),
    [
        ([(4, 7), (0, 1), (1, 4)], True),
        ([(0, 3), (4, 7)], False),
        ([(0, 4), (3, 7)], False),
        ([(0, 3), (0, 4)], False),
    ],
    ids=["tiling", "gap", "overlap", "same start"],
)
def test_the_gradients_of_slices_are_joined_only_if_they_tile(cuts, joined):
    gradient, x = og.grad(lambda x: sum(og.sin(x[:, a:b]).sum() for a, b in cuts)), normal(3, 7)
    uses = sum((a <= np.arange(7)) & (np.arange(7) < b) for a, b in cuts)
    assert_close(compiled(gradient, x), uses * np.cos(x))
    assert ("Concat" in op_names(after_pass("simplify", gradient, x))) == joined
