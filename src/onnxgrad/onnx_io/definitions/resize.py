"""Resize and Upsample, an axis at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import F32, F64, FLOATS, I64, highest, lowest, widened
from onnxgrad.errors import ArgumentError, ShapeError
from onnxgrad.ir import Extent, hint
from onnxgrad.onnx_io.definitions.operands import choice, extents, ints
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.ops import Tensor, canonical_axes, canonical_axis, replaced
from onnxgrad.ops.interpolation import LINEAR, Filter, Taps, blend, cubic
from onnxgrad.ops.views import inverse

_CENTRED = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel")
_CROP = "tf_crop_and_resize"
_COORDINATES = (*_CENTRED, _CROP, "align_corners", "asymmetric", "tf_half_pixel_for_nn")
_POLICIES = ("stretch", "not_larger", "not_smaller")
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: ops.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: ops.floor(x + 0.5),
    "floor": ops.floor,
    "ceil": ops.ceil,
}


@dataclass(frozen=True)
class _Axis:
    """How one axis changes. The scale is the fraction up / down, so that ties round exactly."""

    old: Extent
    new: Extent
    up: Extent
    down: Extent
    roi: tuple[float, float] = (0, 1)

    def positions(self, coordinates: str) -> Tensor:
        """Where each new element lies on the old axis."""
        index, last = ops.arange(self.new).astype(F64), self.old - 1
        if coordinates == "align_corners":
            return index * last / max(self.new - 1, 1)
        if coordinates == _CROP:
            start, end = self.roi
            part = index / (self.new - 1) if self.new > 1 else index + 0.5
            return (start * (1 - part) + end * part) * last
        if coordinates == "asymmetric" or (coordinates == "pytorch_half_pixel" and self.new == 1):
            return index * self.down / self.up
        if coordinates == "half_pixel_symmetric":
            return ((2 * index + 1 - self.new) * self.down / self.up + last) / 2
        centre = (index + 0.5) * self.down / self.up
        return centre if coordinates == "tf_half_pixel_for_nn" else centre - 0.5

    def repeats(self, coordinates: str, rounding: str) -> int | None:
        """k, if the nearest old element to every new element i is i // k."""
        k = hint(self.up) // hint(self.down)
        if coordinates in _CENTRED:
            floors = rounding.startswith("round")
        else:
            floors = coordinates == "asymmetric" and (
                rounding == "floor" or (rounding, k) == ("round_prefer_floor", 2)
            )
        return k if floors and self.up == k * self.down else None


def _scaled(old: Extent, scale: float) -> _Axis:
    """A scale of 0.7 means 7/10, though its float32 is less. And extents stay symbolic."""
    if not 0 < scale < np.inf:
        raise ArgumentError(f"scales must be positive, not {scale}")
    simple = Fraction(scale).limit_denominator(4096)
    up, down = (simple if np.float32(simple) == np.float32(scale) else scale).as_integer_ratio()
    return _Axis(old, old * up // down, up, down)


def _sized(olds: list[Extent], sizes: list[Extent], policy: str) -> list[_Axis]:
    pairs = list(zip(sizes, olds, strict=True))
    if any(new < 0 or (old == 0 and new != 0) for new, old in pairs):
        raise ShapeError(f"{list(map(hint, olds))} cannot be resized to {list(map(hint, sizes))}")
    if choice("keep_aspect_ratio_policy", policy, *_POLICIES) == "stretch":
        return [_Axis(old, new, new, old) for new, old in pairs]
    up, down = pairs[0]
    for new, old in pairs[1:]:
        if (new * down < up * old) == (policy == "not_larger"):
            up, down = new, old
    return [_Axis(old, (2 * old * up + down) // (2 * down), up, down) for old in olds]


def _nearest(x: Tensor, changes: dict[int, _Axis], coordinates: str, rounding: str) -> Tensor:
    repeats = [1] * x.ndim
    for axis, change in changes.items():
        if k := change.repeats(coordinates, rounding):
            repeats[axis] = k
        else:
            nearest = _ROUNDINGS[rounding](change.positions(coordinates)).astype(I64)
            x = ops.take(x, ops.clip(nearest, 0, change.old - 1), axis)
    pairs = list(zip(x.shape, repeats, strict=True))
    spread = ops.expand_dims(x, range(1, 2 * x.ndim, 2))
    copies = ops.broadcast_to(spread, [extent for pair in pairs for extent in pair])
    return copies.reshape([n * k for n, k in pairs])


def _taps(change: _Axis, coordinates: str, filter: Filter, antialias: int, exclude: int) -> Taps:
    stretch = antialias and change.up < change.down
    width = (change.down, change.up) if stretch else (1, 1)
    taps = Taps.around(change.positions(coordinates), filter, width)
    weights = taps.weights
    if exclude:
        weights = ops.where((taps.indices >= 0) & (taps.indices < change.old), weights, 0)
    if exclude or stretch:
        weights = weights / weights.sum(0)
    return replace(taps, weights=weights).clamped(change.old)


def _along(line: Tensor, axis: int, rank: int) -> Tensor:
    """The last axis of `line` becomes `axis` of `rank` axes."""
    return line.reshape(*line.shape[:-1], *replaced((1,) * rank, axis, line.shape[-1]))


def _filtered(x: Tensor, axes: dict[int, Taps]) -> Tensor:
    """Integers are interpolated as floats, then rounded and saturated."""
    exact = F32 if x.dtype.itemsize <= 2 else F64
    y = x.astype(widened(x.dtype) if x.dtype in FLOATS else exact)
    for axis, taps in axes.items():
        y = blend(y, axis, taps.map(partial(_along, axis=axis, rank=x.ndim)))
    if x.dtype not in FLOATS:
        y = ops.clip(ops.rint(y), lowest(x.dtype), highest(x.dtype))
    return y.astype(x.dtype)


def _changes(
    x: Tensor, axes: Any, roi: Any, scales: Any, sizes: Any, policy: str
) -> dict[int, _Axis]:
    """The axes that change. An empty tensor stands for an omitted one."""
    axes = range(x.ndim) if axes is None else [canonical_axis(n, x.ndim) for n in ints(axes)]
    count, olds = len(canonical_axes(axes, x.ndim)), [x.shape[axis] for axis in axes]
    roi, scales, sizes = ([] if t is None else extents(t) for t in (roi, scales, sizes))
    if sorted([len(scales), len(sizes)]) != [0, count]:
        raise ShapeError(f"expected {count} scales or sizes, not {len(scales)} and {len(sizes)}")
    if len(roi) not in (0, 2 * count):
        raise ShapeError(f"roi needs a start and an end for each of {count} axes, not {roi}")
    changes = _sized(olds, sizes, policy) if sizes else list(map(_scaled, olds, scales))
    if roi:
        changes = [replace(c, roi=(roi[n], roi[count + n])) for n, c in enumerate(changes)]
    pairs = zip(axes, changes, strict=True)
    return {axis: c for axis, c in pairs if c.up != c.down or c.roi != (0, 1)}


@onnx_op("Resize", 11, fixed=[1, 2, 3])
def resize(
    x: Tensor,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: list[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    coordinates = choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, *_COORDINATES
    )
    choice("mode", mode, "nearest", "linear", "cubic")
    choice("nearest_mode", nearest_mode, *_ROUNDINGS)
    roi = roi if coordinates == _CROP else None
    changes = _changes(x, axes, roi, scales, sizes, keep_aspect_ratio_policy)
    shape = [changes[axis].new if axis in changes else n for axis, n in enumerate(x.shape)]
    if 0 in shape:
        return ops.zeros(shape, x.dtype)
    # After a convolution, the axes that stay go last, where its channels are in memory. The axes
    # that shrink most are done first, and among equals the innermost, whose gathers cost most.
    turns = ops.comes_transposed(x)
    order = [0, *sorted(range(1, x.ndim), key=lambda axis: turns and axis not in changes)]
    steps = sorted(changes.items(), key=lambda x: (hint(x[1].new) / hint(x[1].old), -x[0]))
    changes, y = {order.index(axis): change for axis, change in steps}, x.transpose(order)
    if mode == "nearest":
        y = _nearest(y, changes, coordinates, nearest_mode)
    else:
        options = LINEAR if mode == "linear" else cubic(cubic_coeff_a), antialias, exclude_outside
        y = _filtered(y, {axis: _taps(c, coordinates, *options) for axis, c in changes.items()})
    if coordinates == _CROP:
        fill = ops.literal(extrapolation_value, F32).astype(x.dtype)
        for axis, change in changes.items():
            position = _along(change.positions(_CROP), axis, x.ndim)
            y = ops.where((position < 0) | (position > change.old - 1), fill, y)
    return y.transpose(inverse(tuple(order)))


@onnx_op("Resize", 10, fixed=[1])
@onnx_op("Upsample", 7, fixed=[1])
def upsample(x: Tensor, scales: Any, *, mode: str) -> Tensor:
    """These versions leave rounding open. As in onnxruntime, it is up on an axis that shrinks."""
    options: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    scales = np.array(extents(scales))
    x = resize(x, None, np.minimum(scales, 1), nearest_mode="ceil", **options)
    return resize(x, None, np.maximum(scales, 1), nearest_mode="floor", **options)
