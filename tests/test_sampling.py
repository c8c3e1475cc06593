"""The random ONNX ops: their distributions, and what a seed decides."""

import math

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_cases import Case, Fed, floats

import onnxgrad as og

COUNT = 100_000
CASES = [
    Case("RandomUniform", [], {"shape": [500]}),
    Case("RandomUniformLike", [(500,)]),
    Case("RandomNormal", [], {"shape": [500]}),
    Case("RandomNormalLike", [(500,)]),
    Case("Bernoulli", [Fed(np.full(500, 0.5, "f4"))]),
    Case("Multinomial", [(2, 9)], {"sample_size": 250}),
]
each_float = pytest.mark.parametrize(
    "dtype", [TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE]
)


def draw(case, seed=0, threads=2):
    proto, feeds = case.build()
    return og.load(proto, threads=threads).run(feeds, seed=seed)["y0"]


def assert_uniform(quantiles):
    """Kolmogorov and Smirnov's test at the 0.1% level, and no correlation between neighbours."""
    assert abs(np.sort(quantiles) - np.linspace(0, 1, COUNT)).max() < 1.95 / math.sqrt(COUNT)
    assert abs(np.corrcoef(quantiles[1:], quantiles[:-1])[0, 1]) < 4 / math.sqrt(COUNT)


@each_float
def test_uniform_distribution(dtype):
    x = draw(
        Case("RandomUniform", [], {"shape": [COUNT], "low": -1.0, "high": 3.0, "dtype": dtype})
    )
    assert x.dtype == helper.tensor_dtype_to_np_dtype(dtype)
    assert x.min() >= -1 and x.max() < 3
    assert_uniform((x.astype(float) + 1) / 4)


@each_float
def test_normal_distribution(dtype):
    x = draw(Case("RandomNormalLike", [(COUNT,)], {"mean": 1.0, "scale": 2.0, "dtype": dtype}))
    assert x.dtype == helper.tensor_dtype_to_np_dtype(dtype)
    assert_uniform(np.vectorize(math.erf)((x.astype(float) - 1) / math.sqrt(8)) / 2 + 0.5)


def assert_frequencies(seen, chances):
    assert (abs(seen - chances) <= 4 * np.sqrt(chances * (1 - chances) / COUNT)).all()


def test_bernoulli_frequencies():
    chances = floats(0, 0.001, 0.3, 0.9, 1)
    x = draw(Case("Bernoulli", [Fed(np.tile(chances, (COUNT, 1)))], {"dtype": TensorProto.BOOL}))
    assert_frequencies(x.mean(0), chances)


def test_multinomial_frequencies():
    chances = floats([0, 0.1, 0.6, 0.3], [0.5, 0, 0.5, 0])
    with np.errstate(divide="ignore"):
        x = draw(Case("Multinomial", [Fed(np.log(chances) + 200)], {"sample_size": COUNT}))
    assert_frequencies((x[..., None] == np.arange(4)).mean(1), chances)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_a_seed_decides_the_draws(case):
    assert np.array_equal(draw(case, 1), draw(case, 1, threads=1))
    assert not np.array_equal(draw(case, 1), draw(case, 2))
    proto, feeds = case.build()
    model = og.load(proto)
    assert not np.array_equal(model.run(feeds)["y0"], model.run(feeds)["y0"])


def test_equal_nodes_draw_apart():
    proto, _ = CASES[0].build()
    proto.graph.node.append(helper.make_node("RandomUniform", [], ["y1"], shape=[500]))
    proto.graph.output.append(helper.make_empty_tensor_value_info("y1"))
    first, second = og.load(proto).run({}, seed=0).values()
    assert (first != second).all()
