"""ai.onnx.preview.training: update rules as pure functions of weights and state, and Gradient."""

from collections.abc import Callable, Sequence
from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import F64
from onnxgrad.errors import ArgumentError
from onnxgrad.onnx_io.definitions.operands import choice
from onnxgrad.onnx_io.registry import ALL_INPUTS, onnx_op
from onnxgrad.ops import Tensor
from onnxgrad.transforms import backward

DOMAIN = "ai.onnx.preview.training"


def _update_all(
    rule: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor], states: int, decay: float
) -> tuple[Tensor, ...]:
    """`rule(x, gradient, *state)` gives the new x and state. Inputs and outputs go kind by kind."""
    count, extra = divmod(len(tensors), 2 + states)
    if extra or not count:
        raise ArgumentError(
            f"it needs {2 + states} tensors a weight, but has {len(tensors)} in all"
        )
    groups = [tensors[index::count] for index in range(count)]
    results = [rule(x, gradient + decay * x, *state) for x, gradient, *state in groups]
    return tuple(y for kind in zip(*results, strict=True) for y in kind)


@onnx_op("Adagrad", domain=DOMAIN, fixed=ALL_INPUTS)
def adagrad(
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    decay_factor: float,
    epsilon: float,
    norm_coefficient: float,
) -> tuple[Tensor, ...]:
    rate = rate / (1 + step.astype(rate.dtype) * decay_factor)

    def rule(x: Tensor, gradient: Tensor, squares: Tensor) -> list[Tensor]:
        squares = squares + gradient * gradient
        return [x - rate.astype(x.dtype) * gradient / (ops.sqrt(squares) + epsilon), squares]

    return _update_all(rule, tensors, 1, norm_coefficient)


@onnx_op("Adam", domain=DOMAIN, fixed=ALL_INPUTS)
def adam(
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> tuple[Tensor, ...]:
    time = step.astype(F64)  # 1 - beta**time cancels.
    rate = rate * ops.where(step > 0, ops.sqrt(1 - beta**time) / (1 - alpha**time), 1)

    def rule(x: Tensor, gradient: Tensor, mean: Tensor, squares: Tensor) -> list[Tensor]:
        mean = alpha * mean + (1 - alpha) * gradient
        squares = beta * squares + (1 - beta) * gradient * gradient
        x = x - rate.astype(x.dtype) * mean / (ops.sqrt(squares) + epsilon)
        return [(1 - norm_coefficient_post) * x, mean, squares]

    return _update_all(rule, tensors, 2, norm_coefficient)


@onnx_op("Momentum", domain=DOMAIN, fixed=ALL_INPUTS)
def momentum(
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> tuple[Tensor, ...]:
    looks_ahead = choice("mode", mode, "standard", "nesterov") == "nesterov"

    def rule(x: Tensor, gradient: Tensor, velocity: Tensor) -> list[Tensor]:
        velocity = alpha * velocity + ops.where(step > 0, beta * gradient, gradient)
        direction = gradient + alpha * velocity if looks_ahead else velocity
        return [x - rate.astype(x.dtype) * direction, velocity]

    return _update_all(rule, tensors, 1, norm_coefficient)


@onnx_op("Gradient", domain=DOMAIN)
def gradient(
    *inputs: Tensor, xs: list[str], y: str, zs: Sequence[str] = (), recompute: Any = None
) -> tuple[Tensor, ...]:
    """The gradient of the graph's `y` for its `xs`, where those and `zs` have the given values."""
    watched = list(map(ops.watch, inputs[: len(xs)]))
    result = recompute(y, dict(zip([*xs, *zs], [*watched, *inputs[len(xs) :]], strict=True)))
    _, found = backward([result], [ops.ones_like(result)], watched)
    return tuple(ops.zeros_like(x) if g is None else g for x, g in zip(watched, found, strict=True))
