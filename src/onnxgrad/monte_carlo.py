"""The mean and the spread of a random function's results, as one loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnxgrad import ops
from onnxgrad.dtypes import F32, F64, Array
from onnxgrad.errors import ArgumentError, UnsupportedError
from onnxgrad.ir import Extent, Value, close, replay, topological
from onnxgrad.ops import Tensor, context
from onnxgrad.ops.dropouts import Dropout
from onnxgrad.ops.views import View
from onnxgrad.transforms import scan

Moments = dict[str, tuple[Tensor, Tensor]]


class Sample(NamedTuple):
    mean: Array
    spread: Array  #: The standard deviation.


def moments(draw: Callable[[], dict[str, Tensor]], count: Extent) -> Moments:
    """Over `count` calls of `draw`. What comes before its first random op is computed once."""
    root = context.next_key()
    with context.drawing_from(root):
        first = draw()
    recording = context.trace.get()
    if recording is not None and root.value in recording.firsts:
        raise UnsupportedError(
            "a random op decides a shape or a branch, so draws cannot be averaged"
        )
    outputs = [y.value for y in first.values()]
    varying = _varying(root.value, outputs)
    if varying.isdisjoint(outputs):
        raise ArgumentError(
            "the model has no dropout or other random op, so every draw would be the same; "
            "call add_dropout first"
        )
    body, fixed = close([root.value], outputs, lambda x: x not in varying and not _is_light(x))

    def step(state: Moments, index: Tensor) -> tuple[Moments, None]:
        ys = map(Tensor, replay(body, [ops.fold_in(root, index).value, *fixed]))
        return {x: _welford(*state[x], y, index + 1) for x, y in zip(state, ys, strict=True)}, None

    zeros = {name: ops.zeros(y.shape, F64 if y.dtype == F64 else F32) for name, y in first.items()}
    last, _ = scan(step, {name: (x, x) for name, x in zeros.items()}, ops.arange(count))
    return {name: (mean, ops.sqrt(squares / count)) for name, (mean, squares) in last.items()}


def _varying(key: Value, outputs: list[Value]) -> set[Value]:
    found = {key}
    for value in topological(outputs):
        is_idle = isinstance(value.op, Dropout) and not value.op.drops
        if not found.isdisjoint(value.inputs[:1] if is_idle else value.inputs):
            found.add(value)
    return found


def _is_light(value: Value) -> bool:
    """Numbers and views stay in the loop, where they cost nothing and patterns can see them."""
    is_number = isinstance(value.op, ops.Literal | ops.Iota)
    return is_number or isinstance(value.op, View)


def _welford(mean: Tensor, squares: Tensor, y: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    y = y.astype(mean.dtype)
    step = ops.where(y == mean, 0, y - mean)  # A masked score is the same infinity every time.
    new = mean + step / seen.astype(mean.dtype)
    return new, squares + ops.where(y == new, 0, step * (y - new))
