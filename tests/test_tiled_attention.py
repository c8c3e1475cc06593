"""The attention kernel, judged by attention in pieces through the float64 interpreter."""

import numpy as np
import pytest
from support import TARGETS, assert_close, assert_same_bits, compiled, interpreted, normal, plan_of

import onnxgrad as og
from onnxgrad import ops

LOWEST = float(np.finfo("f4").min)


def masks(name, rng, queries, keys):
    causal = np.tri(queries, keys, keys - queries, bool)
    padding = np.arange(keys) < rng.integers(1, keys + 1, (2, 1, 1, 1))
    return {
        "none": None,
        "causal": causal,
        "padding": np.where(padding, 0, LOWEST).astype("f4"),
        # Its first rows see no key, and so weigh them all alike.
        "left padding": np.where(causal & padding[..., ::-1], 0, LOWEST).astype("f4"),
        "queries": rng.random((queries, 1)) < 0.8,
        "bias": normal(4, queries, keys),
    }[name]


def attention(ratio, groups):
    def forward(q, k, v, *mask):
        def shared(x):
            return x.reshape(2, groups, -1, *x.shape[2:])

        scores = ops.contract(shared(q), "bgrqd", k, "bgkd", "bgrqk") * 0.3
        for x in mask:
            x = shared(ops.broadcast_to(x, (2, 4, *scores.shape[3:])))
            scores = og.where(x, scores, -np.inf) if x.dtype == bool else scores + x
        with og.training(seed=5):
            return ops.contract(og.dropout(og.softmax(scores), ratio), "bgrqk", v, "bgke", "bgrqe")

    def both(*arrays):
        reals = [x for x in arrays if x.dtype != bool]

        def loss(reals):
            return og.sin(forward(*reals, *arrays[len(reals) :])).sum()

        return forward(*arrays), *og.grad(loss)(reals)

    return both


NAMES = ["none", "causal", "padding", "left padding", "queries", "bias"]


@pytest.mark.parametrize("seed", range(18))
def test_values_and_gradients(seed):
    rng = np.random.default_rng(seed)
    queries, keys = (int(n) for n in rng.integers(1, [20, 150, 150][seed // 6], 2))
    groups, (width, other) = [4, 2, 1][seed % 5 % 3], rng.integers(2, 70, 2)
    mask = masks(NAMES[seed % 6], rng, queries, keys)
    arrays = [normal(2, 4, queries, width), normal(2, groups, keys, width, seed=1)]
    arrays += [normal(2, groups, keys, other, seed=2), *([] if mask is None else [mask])]
    function, target = attention(0.25 * (seed % 4 > 1), groups), TARGETS[seed // 2 % len(TARGETS)]
    assert "AttentionGradient" in [step.label for step in plan_of(function, *arrays).steps]
    results = compiled(function, *arrays, target=target)
    assert_close(results, interpreted(function, *arrays, float64=True), 5e-5)
    assert_same_bits(compiled(function, *arrays, target=target, threads=1), results)


def test_memory_is_linear_in_the_length():
    def peak(length):
        arrays = [np.zeros((2, 4, length, 16), "f4")] * 3
        return plan_of(attention(0.1, 4), *arrays).peak_bytes

    assert peak(4096) < 4.1 * peak(1024)


def test_a_nan_score_spoils_its_row_alone():
    q, k, v = (normal(2, 4, 9, 8, seed=n) for n in range(3))
    q[1, 2, 3, 4] = np.nan
    y = compiled(attention(0, 4), q, k, v)[0].reshape(q.shape)
    assert np.isnan(y[1, 2, 3]).all() and np.isnan(y).sum() == 8
