"""NumPy's functions that repeat, cut up and reorder a tensor's elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import BOOL
from onnxgrad.errors import ArgumentError, ShapeError
from onnxgrad.ir import Dim
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.sorting import top_k


def along(x: Any, axis: int | None) -> tuple[Tensor, int]:
    """The tensor and the axis. None stands for all the elements in a row."""
    tensor = ops.as_tensor(x)
    if axis is None:
        return tensor.ravel(), 0
    return tensor, ops.canonical_axis(axis, tensor.ndim)


def split_at(x: Any, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Into that many equal parts, or at each of those positions."""
    x, axis = along(x, axis)
    if isinstance(sections, Sequence | np.ndarray):
        ends = itertools.pairwise([None, *sections, None])
        return [ops.slice_like_python(x, axis, start, stop) for start, stop in ends]
    if sections < 1 or x.shape[axis] % sections:
        raise ShapeError(f"axis {axis} of {x.type} does not split into {sections} equal parts")
    return ops.split(x, [x.shape[axis] // sections] * sections, axis)


def tile(x: Any, repeats: Any) -> Tensor:
    x, counts = ops.as_tensor(x), ops.as_shape(repeats)
    x = ops.expand_dims(x, range(len(counts) - x.ndim))
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, x.shape, strict=True))
    spread = ops.expand_dims(x, range(0, 2 * x.ndim, 2))
    copies = ops.broadcast_to(spread, [extent for pair in pairs for extent in pair])
    return copies.reshape(list(map(math.prod, pairs)))


def repeat(x: Any, repeats: Any, axis: int | None = None) -> Tensor:
    """`repeats` is one count, or one for each position along the axis."""
    x, axis = along(x, axis)
    extent = x.shape[axis]
    if isinstance(repeats, int | np.integer | Dim):
        shape = ops.replaced(x.shape, axis, extent, repeats)
        copies = ops.broadcast_to(ops.expand_dims(x, axis + 1), shape)
        return copies.reshape(ops.replaced(x.shape, axis, extent * shape[axis + 1]))

    def places(counts: Any) -> list[Any]:
        if counts.dtype.kind not in "iu" or (counts < 0).any():
            raise ArgumentError("repeats are integers that are not negative")
        return [np.repeat(np.arange(counts.size), counts)]

    return ops.take(x, ops.on_host(places, ops.broadcast_to(repeats, extent))[0], axis)


def roll(x: Any, shift: int | Sequence[int], axis: int | Sequence[int] | None = None) -> Tensor:
    y = ops.as_tensor(x)
    if axis is None:
        return roll(y.ravel(), shift, 0).reshape(y.shape)
    shifts, axes = ops.as_shape(shift), ops.as_shape(axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ArgumentError(f"the shifts {shift} do not pair up with the axes {axis}")
    for place in range(max(len(shifts), len(axes))):
        y, index = along(y, int(axes[place % len(axes)]))
        if (extent := y.shape[index]) > 0:
            moved = shifts[place % len(shifts)] % extent
            y = ops.concatenate(ops.split(y, [extent - moved, moved], index)[::-1], index)
    return y


def argsort(x: Any, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """Equal elements keep their order, and NaN is greatest."""
    x, axis = along(x, axis)
    return top_k(x, x.shape[axis], axis, descending)[1]


def sort(x: Any, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    x, axis = along(x, axis)
    return top_k(x, x.shape[axis], axis, descending)[0]


def nonzero(x: Any) -> tuple[Tensor, ...]:
    mask = ops.cast(x, BOOL)
    if not mask.ndim:
        raise ShapeError("nonzero takes a tensor with at least one axis")
    return tuple(ops.on_host(np.nonzero, mask))
