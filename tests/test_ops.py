import numpy as np
import pytest
from cases import CASES
from support import TARGETS, assert_close, compiled, function_of, interpreted, named, plan_of

import onnxgrad as og
from onnxgrad.codegen import TARGETS as ALL_TARGETS
from onnxgrad.codegen import emit_assembly
from onnxgrad.kernels import launcher
from onnxgrad.plan import make_plan
from onnxgrad.plan.fitting import Machine

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
DIFFERENTIABLE = [case for case in CASES if not case.name.startswith("arg")]
each_differentiable = pytest.mark.parametrize("case", DIFFERENTIABLE, ids=lambda case: case.name)


def scalar_of(function):
    """A sum with unequal weights, so that a misplaced gradient shows."""

    def weighted(*xs):
        y = function(*xs)
        return (y * np.cos(np.arange(y.size) + 1.0).reshape(y.shape).astype(y.dtype)).sum()

    return weighted


def with_gradients(case):
    gradients = og.grad(scalar_of(case.function), range(len(case.shapes)))
    return lambda *xs: (case.function(*xs), gradients(*xs) if case in DIFFERENTIABLE else ())


@each_case
def test_value_matches_numpy(case):
    arrays = case.arrays(np.float64)
    expected = (case.reference or (lambda *xs: interpreted(case.function, *xs)))(*arrays)
    assert_close(interpreted(case.function, *arrays), expected, 1e-12)
    assert_close(compiled(case.function, *arrays), expected, 1e-12)


@each_case
@pytest.mark.parametrize("target", TARGETS)
def test_float32_matches_the_float64_interpreter(case, target):
    arrays, function = case.arrays(np.float32), with_gradients(case)
    expected = interpreted(function, *arrays, float64=True)
    assert_close(compiled(function, *arrays, target=target), expected, 3e-5)


def assert_matches_finite_differences(function, arrays, directions):
    def along(step):
        return interpreted(
            function, *[x + step * d for x, d in zip(arrays, directions, strict=True)]
        )

    gradients = compiled(og.grad(function, range(len(arrays))), *arrays)
    slope = sum((g * d).sum() for g, d in zip(gradients, directions, strict=True))
    assert_close(slope, (along(1e-6) - along(-1e-6)) / 2e-6, 1e-6)


@each_differentiable
def test_gradient_matches_finite_differences(case):
    arrays, directions = case.arrays(np.float64), case.arrays(np.float64, seed=1)
    assert_matches_finite_differences(scalar_of(case.function), arrays, directions)


@each_differentiable
def test_second_derivative_matches_finite_differences(case):
    arrays, directions = case.arrays(np.float64), case.arrays(np.float64, seed=1)
    first = og.grad(scalar_of(lambda *xs: og.sin(case.function(*xs))))
    assert_matches_finite_differences(scalar_of(first), arrays, directions)


@each_case
@pytest.mark.parametrize("shared", [False, True], ids=["all mapped", "others shared"])
def test_vmap_matches_a_loop(case, shared):
    examples = [case.arrays(np.float32, seed) for seed in range(3)]
    examples = [[first, *(examples[0][1:] if shared else rest)] for first, *rest in examples]
    axes = [None if shared and place else 0 for place in range(len(case.shapes))]
    arrays = [
        xs[0] if axis is None else np.stack(xs)
        for axis, xs in zip(axes, zip(*examples, strict=True), strict=True)
    ]
    expected = np.stack([interpreted(case.function, *xs, float64=True) for xs in examples])
    assert_close(compiled(og.vmap(case.function, axes), *arrays), expected, 3e-5)


@pytest.mark.parametrize(
    "target", [x for x in ALL_TARGETS.values() if x.name not in TARGETS], ids=lambda x: x.name
)
def test_every_kernel_compiles_for_targets_that_cannot_run_here(target):
    kernels = {launcher.walk_table, launcher.serve}
    for case in CASES:
        graph = function_of(with_gradients(case)).graph(named(case.arrays(np.float32)), "order")
        for step in make_plan(graph, {}, (), Machine(target, 2)).steps:
            kernels |= {launch.definition for launch in (step, *step.inner.values())}
    assembly = "".join(emit_assembly(kernel, target) for kernel in kernels)
    marks = {"neon": "fmla", "avx512": "zmm", "avx2": "ymm", "sse4": "xmm"}
    assert marks[target.name] in assembly


def test_a_new_size_needs_no_new_code():
    def block(x, w):
        return og.layer_norm(og.gelu(x @ w) + x).sum(0)

    def kernels(rows):
        plan = plan_of(block, np.zeros((rows, 48), "f4"), np.zeros((48, 48), "f4"))
        return {launch.definition for x in plan.steps for launch in (x, *x.inner.values())}

    assert kernels(70) == kernels(101)
