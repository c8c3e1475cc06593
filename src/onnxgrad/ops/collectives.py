"""Ops that span the ranks of a job, and the statistics of a batch that is divided among them.

A rank's step is traced for its own examples. What must see the whole batch, such as a loss's mean,
asks for the `current_division`, and finds None in a single process.
"""

from __future__ import annotations

import math
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from onnxgrad import ops
from onnxgrad.dtypes import F64, FLOATS, Array, widened
from onnxgrad.errors import ShapeError, UnsupportedError
from onnxgrad.ir import Extent, TensorType, same
from onnxgrad.ops import context
from onnxgrad.ops.base import Composite, Gradients, TensorOp
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.leaves import as_tensor

if TYPE_CHECKING:
    from onnxgrad.distributed.world import World


@dataclass(frozen=True)
class Collective(TensorOp):
    """Every rank runs it exactly once, so it is never folded or recomputed."""

    world: World

    def infer(self, x: TensorType, *after: TensorType) -> TensorType:
        return x

    def evaluate(self, *arrays: Array) -> Array:
        raise UnsupportedError("a step that spans several ranks cannot be interpreted")

    def __repr__(self) -> str:
        return type(self).__name__


class AllSum(Collective):
    """The sum over the ranks. It waits for them."""

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return (self.apply(dy),)


class Start(Collective):
    """Sets a sum over the ranks going, once the `Start` that is its second input has been.

    Its result is for a `Finish` alone to read.
    """


@dataclass(frozen=True, repr=False)
class Deal(Start):
    """Sends each rank the rows between its two `bounds`. Gives this rank's from all the others."""

    bounds: tuple[int, ...]

    def infer(self, x: TensorType, *after: TensorType) -> TensorType:
        rows = self.bounds[self.world.rank + 1] - self.bounds[self.world.rank]
        return x.with_shape((self.world.size - 1, rows, *x.shape[1:]))


class Finish(Collective):
    """Waits for a `Start`."""


@dataclass(frozen=True)
class Division:
    """How a batch is divided. A rank with no example repeats one, with a `weight` of 0."""

    world: World
    trace: context.Trace | None
    examples: Extent  #: Of all ranks.
    own: Extent
    first: Tensor  #: The place of this rank's first example.
    weight: Tensor  #: Its part of the examples, in float64.

    def counted(self, x: Tensor) -> Tensor:
        """Zeros if this rank has no example."""
        return x * (self.weight > 0).astype(x.dtype)

    def totals(self, *terms: Tensor) -> list[Tensor]:
        """Of tensors of one shape, in one exchange."""
        stacked = ops.stack([x.astype(F64) for x in terms])
        sums = AllSum(self.world).apply(self.counted(stacked))
        return [sums[n].astype(x.dtype) for n, x in enumerate(terms)]

    def means(self, *terms: Tensor) -> list[Tensor]:
        """From means over each rank's examples, those over all."""
        sums = self.totals(*[x.astype(F64) * self.weight for x in terms])
        return [total.astype(x.dtype) for total, x in zip(sums, terms, strict=True)]

    def placed(self, x: Tensor) -> Tensor:
        """`x`, which has a row for each of this rank's examples, among zeros for the others."""
        if not x.ndim or not same(x.shape[0], self.own):
            raise ShapeError(f"{x.type} has no row for each example, so ranks cannot join theirs")
        rows = (ops.arange(self.own) + self.first).reshape(-1, *[1] * (x.ndim - 1))
        return ops.Scatter(0, self.examples).apply(self.counted(x), ops.broadcast_to(rows, x.shape))

    def joined(self, x: Tensor) -> Tensor:
        """The rows of the whole batch."""
        return AllSum(self.world).apply(self.placed(x))

    def standardized(
        self, x: Tensor, axes: tuple[int, ...], epsilon: float
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """As `standardize` and `moments` over the whole batch, for axes that include its own."""
        own_mean, own_variance = ops.moments(x, axes)
        dtype, centre = own_mean.dtype, own_mean.astype(F64)
        # In float64 the difference of squares loses nothing that float32 had.
        mean, square = self.means(centre, own_variance.astype(F64) + centre * centre)
        mean, variance = mean.astype(dtype), ops.maximum(square - mean * mean, 0).astype(dtype)
        given = map(ops.stop_gradient, (mean, 1 / ops.sqrt(variance + epsilon), self.weight))
        y = _Standardize(self.world, axes).apply(x.astype(dtype), *given)
        return y.astype(x.dtype), (mean, variance)


@dataclass(frozen=True)
class _Standardize(Composite):
    """Its mean and scale are `x`'s own over all ranks, which its gradient allows for."""

    world: World
    axes: tuple[int, ...]

    def infer(self, x: TensorType, *_: TensorType) -> TensorType:
        return x

    def decompose(self, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
        return (x - mean) * scale

    def vjp(
        self, dy: Tensor, y: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor
    ) -> Gradients:
        own = ops.stack([t.sum(self.axes, keepdims=True) for t in (dy, dy * y)])
        count = math.prod(x.shape[axis] for axis in self.axes)
        means = AllSum(self.world).apply(own) * (weight.astype(own.dtype) / count)
        return (dy - y * means[1] - means[0]) * scale, None, None, None


division: ContextVar[Division | None] = ContextVar("division", default=None)


def current_division() -> Division | None:
    """What happens inside `vmap` or `scan` is a matter of one example."""
    found = division.get()
    return found if found is not None and found.trace is context.trace.get() else None


def over_ranks(*terms: Any) -> tuple[Any, ...]:
    """Each summed over the ranks. In a single process they stay as they are, tensors or not."""
    found = current_division()
    return terms if found is None else tuple(found.totals(*map(as_tensor, terms)))


def count_over_ranks(own: Extent) -> Extent:
    """For something of which each example has equally many."""
    found = current_division()
    return own if found is None else own * found.examples // found.own


def sum_over_ranks(x: Any) -> Tensor:
    """Inside a loss, makes a sum over this rank's examples the sum over the whole batch."""
    total: Tensor = over_ranks(as_tensor(x))[0]
    return total


def join_ranks(x: Any) -> Tensor:
    """Inside a loss, makes this rank's rows those of the whole batch."""
    x, found = as_tensor(x), current_division()
    if found is None:
        return as_tensor(x)
    return found.joined(x.astype(widened(x.dtype) if x.dtype in FLOATS else F64)).astype(x.dtype)
