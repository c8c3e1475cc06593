"""Reductions that are made of the primitive ones."""

from __future__ import annotations

from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import BOOL, widened
from onnxgrad.errors import ArgumentError
from onnxgrad.ops.lazy import Axes, Tensor
from onnxgrad.ops.normalization import peak


def _widened(x: Any) -> tuple[Tensor, Any]:
    """As floats of at least 32 bits, and the type that a result should have."""
    (real,) = ops.promote(x, floating=True)
    return real.astype(widened(real.dtype)), real.dtype


def root(squares: Tensor) -> Tensor:
    """The square root, with a gradient of 0 at 0, where that of a norm would be 0 / 0."""
    return ops.where(squares == 0, 0, ops.sqrt(ops.where(squares == 0, 1, squares)))


def reduce_any(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ops.cast(x, BOOL).max(axis, keepdims)


def reduce_all(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ops.cast(x, BOOL).min(axis, keepdims)


def var(x: Any, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Tensor:
    wide, dtype = _widened(x)
    squares = ((wide - wide.mean(axis, keepdims=True)) ** 2).sum(axis, keepdims)
    return (squares / ops.maximum(ops.tensor(ops.count(wide, axis), wide.dtype) - ddof, 0)).astype(
        dtype
    )


def std(x: Any, axis: Axes = None, keepdims: bool = False, *, ddof: float = 0) -> Tensor:
    wide, dtype = _widened(x)
    return root(var(wide, axis, keepdims, ddof=ddof)).astype(dtype)


def norm(x: Any, axis: Axes = None, keepdims: bool = False, *, ord: float = 2) -> Tensor:
    """The vector norm of the elements along `axis`, of any order from 1 to infinity."""
    if not ord >= 1:
        raise ArgumentError(f"the order of a norm is at least 1, not {ord!r}")
    wide, dtype = _widened(x)
    if ord == float("inf"):
        return abs(wide).max(axis, keepdims).astype(dtype)
    total = (abs(wide) ** ord).sum(axis, keepdims)
    return ops.where(total == 0, 0, ops.where(total == 0, 1, total) ** (1 / ord)).astype(dtype)


def logsumexp(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    wide, dtype = _widened(x)
    axes = ops.canonical_axes(axis, wide.ndim)
    top = peak(wide, axes)
    top = ops.where(ops.isfinite(top), top, 0)
    y = (ops.log(ops.exp(wide - top).sum(axes, keepdims=True)) + top).astype(dtype)
    return y if keepdims else y.squeeze(axes)
