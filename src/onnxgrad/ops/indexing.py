"""Gather and scatter, and NumPy-style subscripts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import I64, INTEGERS, Array
from onnxgrad.errors import ArgumentError, DTypeError, RangeError, ShapeError
from onnxgrad.ir import Dim, Extent, Input, TensorType, Value, hint
from onnxgrad.ops.base import Gradients, TensorOp, canonical_axis, replaced
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.leaves import as_tensor
from onnxgrad.ops.logic import Cast
from onnxgrad.ops.promotion import broadcast
from onnxgrad.ops.reductions import Reduce, Sum
from onnxgrad.ops.views import View, broadcast_to, expand_dims, moveaxis, slice_axis


def _check_indices(axis: int, x: TensorType, indices: TensorType) -> None:
    if indices.dtype != I64 or replaced(x.shape, axis) != replaced(indices.shape, axis):
        raise ShapeError(f"{indices} does not index axis {axis} of {x}")


@dataclass(frozen=True)
class Gather(TensorOp):
    """NumPy's take_along_axis, with indices that are known to be in range."""

    axis: int

    batches_all_inputs = False

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        _check_indices(self.axis, x, indices)
        return x.with_shape(indices.shape)

    def evaluate(self, x: Array, indices: Array) -> Array:
        return np.take_along_axis(x, indices, self.axis)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor) -> Gradients:
        return Scatter(self.axis, x.shape[self.axis]).apply(dy, indices), None

    def batch(self, x: Tensor, indices: Tensor) -> Tensor:
        if x.ndim >= indices.ndim:
            indices = broadcast_to(indices, x.shape[:1] + indices.shape[1 - x.ndim :])
            return Gather(self.axis + 1).apply(x, indices)
        # One table for all examples: a longer list of indices, so that its gradient is one table.
        moved = moveaxis(indices, 0, self.axis)
        listed = indices.shape[0] * indices.shape[self.axis + 1]
        gathered = self.apply(x, moved.reshape(replaced(x.shape, self.axis, listed)))
        return moveaxis(gathered.reshape(moved.shape), self.axis, 0)


@dataclass(frozen=True)
class Scatter(TensorOp):
    """Reduces the elements that share an index along `axis`. With a sum, the transpose of `Gather`.

    A place that no index names holds the reduction's neutral element.
    """

    axis: int
    extent: Extent
    reduction: type[Reduce] = Sum

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        _check_indices(self.axis, x, indices)
        self.reduction.combine.result_dtype(x.dtype, x.dtype)
        return x.with_shape(replaced(x.shape, self.axis, self.extent))

    def evaluate(self, x: Array, indices: Array) -> Array:
        shape = replaced(x.shape, self.axis, self.extent)
        result = np.full(shape, self.reduction.neutral(x.dtype), x.dtype)
        places = replaced(np.indices(x.shape, sparse=True), self.axis, indices)
        self.reduction.ufunc.at(result, places, x)
        return result

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor) -> Gradients:
        def over_group(reduction: type[Reduce], t: Tensor) -> Tensor:
            return spread(Scatter(self.axis, self.extent, reduction).apply(t, indices))

        def spread(t: Tensor) -> Tensor:
            return Gather(self.axis).apply(t, indices)

        return self.reduction.gradient(spread(dy), spread(y), x, over_group), None

    def batch(self, x: Tensor, indices: Tensor) -> Tensor:
        return Scatter(self.axis + 1, self.extent, self.reduction).apply(x, indices)


def subject_of(x: Tensor) -> str:
    """The start of a message about `x`: the named input that it is a view of, if there is one."""
    value: Value = x.value
    while isinstance(value.op, View | Cast):
        value = value.inputs[0]
    return f"in {value.op.name!r}, " if isinstance(value.op, Input) and value.op.name else ""


def checked_indices(indices: Any, extent: Extent) -> Tensor:
    """As int64 and not negative. One that is out of range stops the call."""
    indices = as_tensor(indices)
    if indices.dtype not in INTEGERS:
        raise DTypeError(f"indices are integers, not {indices.dtype}")
    if extent == 0 and indices.size != 0:
        raise RangeError("an axis of 0 elements cannot be indexed")
    wide = indices.astype(I64)
    ok = (wide >= (-extent if indices.dtype.kind == "i" else 0)) & (wide < extent)
    complaint = "the index {value} is out of range for an axis of {bound} elements"
    wide = ops.require(wide, ok, complaint, extent, subject_of(indices))
    return ops.where(wide < 0, wide + extent, wide)


def take(x: Any, indices: Any, axis: int = 0) -> Tensor:
    """NumPy's take along one axis: an embedding look-up, for one."""
    x = as_tensor(x)
    axis = canonical_axis(axis, x.ndim)
    indices = checked_indices(indices, x.shape[axis])
    line = indices.reshape(replaced((1,) * x.ndim, axis, indices.size))
    gathered = Gather(axis).apply(x, broadcast_to(line, replaced(x.shape, axis, indices.size)))
    return gathered.reshape(replaced(x.shape, axis, *indices.shape))


def take_along_axis(x: Any, indices: Any, axis: int) -> Tensor:
    x = as_tensor(x)
    axis = canonical_axis(axis, x.ndim)
    indices = checked_indices(indices, x.shape[axis])
    if indices.ndim != x.ndim:
        raise ShapeError(f"{indices.type} and {x.type} need the same number of axes")
    others = ops.broadcast_shapes(replaced(x.shape, axis, 1), replaced(indices.shape, axis, 1))
    spread = [broadcast_to(t, replaced(others, axis, t.shape[axis])) for t in (x, indices)]
    return Gather(axis).apply(*spread)


def take_at(x: Tensor, indices: list[Any], axis: int = 0) -> Tensor:
    """Index consecutive axes from `axis` on with arrays that broadcast together."""
    extents = x.shape[axis : axis + len(indices)]
    if len(indices) == 1:
        return take(x, indices[0], axis)
    flat, *rest = broadcast(*map(checked_indices, indices, extents))
    for index, extent in zip(rest, extents[1:], strict=True):
        flat = flat * extent + index
    merged = (*x.shape[:axis], math.prod(extents), *x.shape[axis + len(indices) :])
    return take(x.reshape(merged), flat, axis)


def slice_like_python(x: Tensor, axis: int, start: Any, stop: Any, step: Any = None) -> Tensor:
    """`x[start:stop:step]` along `axis`. The ends may be None, negative or out of range."""
    extent, step = x.shape[axis], 1 if step is None else int(step)
    if step == 0:
        raise ArgumentError("a slice's step cannot be 0")
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(end: Any, default: Extent) -> Any:
        if end is None:
            return default
        (end,) = ops.as_shape(end)
        end = end + extent if end < 0 else end
        return high if end >= high else low if end < low else end

    first = clamped(start, low if step > 0 else high)
    span = (clamped(stop, high if step > 0 else low) - first) * (1 if step > 0 else -1)
    if span <= 0:
        return slice_axis(x, axis, 0, 0)
    count = (span + abs(step) - 1) // abs(step)
    return slice_axis(x, axis, first, count, 1 if count == 1 else step)


def pick(x: Tensor, axis: int, index: Extent) -> Tensor:
    """`x[index]` along `axis`, for an index that is known while tracing."""
    extent = x.shape[axis]
    if not -extent <= index < extent:
        raise RangeError(f"the index {hint(index)} is out of range for axis {axis} of {x.type}")
    return slice_axis(x, axis, index + extent if index < 0 else index, 1).squeeze(axis)


def subscript(x: Tensor, key: Any) -> Tensor:
    """`x[key]` with integers, slices, None, an ellipsis and arrays of integers, as in NumPy."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, item in enumerate(items) if item is ...]
    unnamed = x.ndim - sum(item is not None and item is not ... for item in items)
    if unnamed < 0 or len(ellipses) > 1:
        raise ShapeError(f"{x.type} has too few axes for the subscript {key!r}")
    for place in ellipses:
        items[place : place + 1] = [slice(None)] * unnamed

    def is_integer(item: Any) -> bool:
        return isinstance(item, int | np.integer | Dim) and not isinstance(item, bool)

    # Beside an array, NumPy treats an integer as an array too.
    advanced = [item is not None and not isinstance(item, slice) for item in items]
    has_arrays = any(flag and not is_integer(i) for flag, i in zip(advanced, items, strict=True))
    arrays: dict[int, Any] = {}
    axis = 0
    for item in items:
        if item is None:
            x = expand_dims(x, axis)
        elif isinstance(item, slice):
            x = slice_like_python(x, axis, item.start, item.stop, item.step)
        elif has_arrays:
            arrays[axis] = item
        else:
            x, axis = pick(x, axis, item), axis - 1
        axis += 1
    if not arrays:
        return Tensor(x.value)
    if max(arrays) - min(arrays) < len(arrays):
        return take_at(x, list(arrays.values()), min(arrays))
    rest = [axis for axis in range(x.ndim) if axis not in arrays]
    return take_at(x.transpose(*arrays, *rest), list(arrays.values()))
