"""The statistics of a batch that is divided among ranks. A single process never imports this."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnxgrad import ops
from onnxgrad.dtypes import F64
from onnxgrad.errors import ShapeError
from onnxgrad.ir import Extent, TensorType, same
from onnxgrad.ops import context
from onnxgrad.ops.base import Composite, Gradients
from onnxgrad.ops.collectives import AllSum
from onnxgrad.ops.lazy import Tensor

if TYPE_CHECKING:
    from onnxgrad.distributed.world import World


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
