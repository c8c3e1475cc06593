"""Reading a tensor between its elements: a weighted sum of gathers.

A position counts elements, so 1.5 is midway between the second and the third.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from onnxgrad import ops
from onnxgrad.dtypes import I64
from onnxgrad.ir import Dim, Extent
from onnxgrad.ops.base import replaced
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.reductions import Reduce, Sum

#: Up to this many taps, each is a gather of its own.
_FEW_TAPS = 16


@dataclass(frozen=True)
class Filter:
    """The weight of an element by its distance from a position. It is 0 from `radius` on."""

    radius: int
    weight: Callable[[Tensor], Tensor]


LINEAR = Filter(1, lambda distance: ops.clip(1 - distance, 0))


def cubic(a: float = -0.75) -> Filter:
    """Keys's cubic convolution, whose slope at distance 1 is `a`."""

    def weight(d: Tensor) -> Tensor:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2
        return ops.where(d >= 2, 0, ops.where(d > 1, far, near))

    return Filter(2, weight)


@dataclass(frozen=True)
class Taps:
    """The elements of one axis that each result draws on. Both tensors are [tap, results...]."""

    indices: Tensor
    weights: Tensor

    @staticmethod
    def at(indices: Tensor) -> Taps:
        indices = indices.astype(I64)[None]
        return Taps(indices, ops.ones_like(indices))

    @staticmethod
    def around(positions: Tensor, filter: Filter, width: tuple[Extent, Extent] = (1, 1)) -> Taps:
        """`width`, a fraction, stretches the filter. The indices may lie outside the axis."""
        reach = int(-(-filter.radius * width[0] // width[1]))
        steps = (ops.arange(2 * reach) - (reach - 1)).reshape(-1, *[1] * positions.ndim)
        start = ops.floor(positions)
        ahead = steps - (positions - start)
        # Not abs: on an element, the gradient must be the slope toward the next one.
        distance = ops.where(steps > 0, ahead, -ahead)
        return Taps(start.astype(I64) + steps, filter.weight(distance * width[1] / width[0]))

    def map(self, function: Callable[[Tensor], Tensor]) -> Taps:
        return Taps(function(self.indices), function(self.weights))

    def clamped(self, extent: Extent) -> Taps:
        """Beyond its ends, the axis repeats its first and last element."""
        return replace(self, indices=ops.clip(self.indices, 0, extent - 1))

    def mirrored(self, extent: Extent, about_elements: bool) -> Taps:
        """The axis is reflected about its first and last element, or else about their far edges."""
        last = 2 * extent - 1 - about_elements
        phase = self.indices % max(2 * (extent - about_elements), 1)
        return replace(self, indices=ops.minimum(phase, last - phase))

    def by(self, inner: Taps, extent: Extent) -> Taps:
        """Every pair of taps, for this axis merged with an inner one of `extent` elements."""
        outer = self.map(lambda t: t[:, None])
        pairs = Taps(outer.indices * extent + inner.indices, outer.weights * inner.weights)
        return pairs.flattened()

    def flattened(self) -> Taps:
        """The first two axes as one list of taps."""
        return self.map(lambda t: _merged(t, 0))


def _merged(x: Tensor, axis: int) -> Tensor:
    return x.reshape(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :])


def blend(x: Tensor, axis: int, taps: Taps, reduction: type[Reduce] = Sum) -> Tensor:
    """Reduce the weighted taps along `axis`. Each tap's indices are as for `take_along_axis`."""
    indices, weights = taps.indices, taps.weights.astype(x.dtype)
    count, results = indices.shape[0], indices.shape[axis + 1]
    if not isinstance(count, Dim) and count <= _FEW_TAPS:
        terms = [ops.take_along_axis(x, i, axis) * w for i, w in zip(indices, weights, strict=True)]
        return functools.reduce(reduction.combine.apply, terms)
    indices, weights = (ops.moveaxis(t, 0, axis + 1) for t in (indices, weights))
    # With x repeated for each result, the gather fuses with the reduction and is never stored. But
    # its gradient would have a copy of x for each result, so that comes from one long gather.
    fused = ops.take_along_axis(ops.expand_dims(x, axis), indices, axis + 1)
    listed = ops.take_along_axis(x, _merged(indices, axis), axis)
    listed = listed.reshape(replaced(listed.shape, axis, results, count))
    return ops.with_gradient_of(*[reduction.of(t * weights, axis + 1) for t in (fused, listed)])


def blend_pixels(x: Tensor, axes: Sequence[Taps], reduction: type[Reduce] = Sum) -> Tensor:
    """[batch, spatial..., channels] to [batch, results..., channels], with taps for each axis.

    The taps broadcast to [tap, batch, results...].
    """
    batch, *extents, channels = x.shape
    taps = axes[0]
    for inner, extent in zip(axes[1:], extents[1:], strict=True):
        taps = taps.by(inner, extent)
    results = taps.indices.shape[2:]
    taps = taps.map(lambda t: t.reshape(*t.shape[:2], math.prod(results), 1))
    y = blend(x.reshape(batch, math.prod(extents), channels), 1, taps, reduction)
    return y.reshape(batch, *results, channels)


def sample(
    x: Tensor,
    positions: Sequence[Tensor],
    filter: Filter | None,
    outside: str = "zeros",
    about_elements: bool = False,
) -> Tensor:
    """[batch, spatial..., channels] at positions of [batch, results...], one for each axis.

    With no filter, the nearest element. `outside` is "zeros", "border" or "reflection".
    """
    margin = int(outside == "zeros")  # A border of zeros: a zero weight would not hide an infinity.
    x = ops.pad(x, [(0, 0), *[(margin, margin)] * len(positions), (0, 0)])

    def taps_at(position: Tensor, extent: Extent) -> Taps:
        if outside != "reflection":
            position = ops.clip(position, -4, extent + 4)  # So that an infinity has an index.
        taps = Taps.around(position, filter) if filter else Taps.at(ops.rint(position))
        if outside == "reflection":
            return taps.mirrored(extent, about_elements)
        return replace(taps, indices=taps.indices + margin).clamped(extent)

    return blend_pixels(x, list(map(taps_at, positions, x.shape[1:-1])))
