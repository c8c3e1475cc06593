"""Every registered op: values against an outside judge, gradients against finite differences."""

import numpy as np
import pytest
from networks import judge
from onnx.reference import ReferenceEvaluator
from onnx_cases import all_cases
from support import HostileEngine, assert_close
from test_control_flow import COVERED

import onnxgrad as og
from onnxgrad.onnx_io.registry import REGISTRY
from onnxgrad.transforms import tree

CASES = all_cases()


def load(proto):
    model = og.load(proto)
    model.engine = HostileEngine(2)
    return model


def expected(case, proto, feeds):
    if case.judge == "onnxruntime":
        return list(judge(proto, feeds).values())
    if case.judge == "reference":
        return ReferenceEvaluator(proto).run(None, feeds)
    return case.judge(*case.arrays())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_values(case):
    proto, feeds = case.build()
    results, wanted = (
        tree.flatten(x)[0] for x in (load(proto).run(feeds), expected(case, proto, feeds))
    )
    assert [np.asarray(y).dtype for y in results] == [np.asarray(y).dtype for y in wanted]
    assert_close(results, wanted, 2e-5)


def is_differentiable(case):
    return case.smooth and any(x.dtype == np.float32 for x in case.build()[1].values())


@pytest.mark.parametrize("case", [*filter(is_differentiable, CASES)], ids=lambda case: case.name)
def test_float64_gradients_match_finite_differences(case):
    proto, feeds = case.build(np.float64)
    model, rng = load(proto), np.random.default_rng(1)
    results = {name: y for name, y in model.run(feeds).items() if isinstance(y, np.ndarray)}
    cotangents = {
        name: rng.normal(size=y.shape) for name, y in results.items() if y.dtype.kind == "f"
    }
    assert all(results[name].dtype == np.float64 for name in cotangents)
    sources = [name for name, x in feeds.items() if x.dtype == np.float64]
    for name, gradient in model.vjp(feeds, cotangents, sources).items():
        direction = rng.normal(size=gradient.shape)
        ahead, behind = (
            model.run(feeds | {name: feeds[name] + step * direction}) for step in (1e-6, -1e-6)
        )
        slope = sum(((ahead[y] - behind[y]) * dy).sum() for y, dy in cotangents.items()) / 2e-6
        assert_close((gradient * direction).sum(), slope, 1e-6)


def test_every_registered_op_has_a_case():
    covered = {(case.domain, case.op) for case in CASES} | {("", op) for op in COVERED}
    covered.add(("ai.onnx.preview.training", "Gradient"))  # It too needs a graph around it.
    assert {
        key for key, versions in REGISTRY.items() if versions and key[0] != "example"
    } <= covered
