"""Writing updates into a tensor, at places that come from data."""

from __future__ import annotations

from onnxgrad import ops
from onnxgrad.dtypes import BOOL, FLOATS, I64, U64, widened
from onnxgrad.errors import ArgumentError
from onnxgrad.ops.indexing import Gather, Scatter
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.reductions import Greatest, Least, Product, Reduce, Sum

_REDUCTIONS: dict[str, type[Reduce]] = {"add": Sum, "mul": Product, "max": Greatest, "min": Least}


def scatter(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str = "none"
) -> Tensor:
    """`x`, with each update reduced into the place along `axis` that its index names.

    `updates` has x's extents off `axis`. The indices are checked ones, of the same rank, and
    broadcast to it. With no reduction, the last update of a place wins.
    """
    if reduction not in (known := ["none", "mean", *_REDUCTIONS]):
        raise ArgumentError(f"the reduction {reduction!r} is not among {', '.join(known)}")
    if updates.size == 0:
        return x
    if reduction == "none":
        return _overwrite(x, indices, updates, axis)
    if reduction == "mean":
        return _average(x, indices, updates, axis)
    rule = _REDUCTIONS[reduction]
    if x.dtype == BOOL:
        rule = {Sum: Greatest, Product: Least}.get(rule, rule)
    wide, indices = widened(x.dtype), ops.broadcast_to(indices, updates.shape)
    reduced = Scatter(axis, x.shape[axis], rule).apply(updates.astype(wide), indices)
    return rule.combine.apply(x.astype(wide), reduced).astype(x.dtype)


def _overwrite(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    """Each place fetches its last update: no two writes race, and only that one has a gradient."""
    order = ops.positions(indices.shape, axis)
    last = Scatter(axis, x.shape[axis], Greatest).apply(order, indices)
    fetched = Gather(axis).apply(updates, ops.broadcast_to(ops.maximum(last, 0), x.shape))
    return ops.where(last >= 0, fetched, x)


def _average(x: Tensor, indices: Tensor, updates: Tensor, axis: int) -> Tensor:
    wide = widened(x.dtype) if x.dtype in FLOATS | {U64} else I64
    total = scatter(x.astype(wide), indices, updates.astype(wide), axis, "add")
    count = Scatter(axis, x.shape[axis]).apply(ops.ones(indices.shape, I64), indices) + 1
    divide = ops.divide if wide in FLOATS else ops.floor_divide
    return divide(total, count.astype(wide)).astype(x.dtype)
