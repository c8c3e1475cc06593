"""Running sums and products."""

from collections.abc import Callable
from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import widened
from onnxgrad.ir import Extent
from onnxgrad.ops import Tensor
from onnxgrad.ops.arranging import along
from onnxgrad.ops.reductions import RunningSum
from onnxgrad.transforms.loops import scan

Combine = Callable[[Tensor, Tensor], Tensor]

#: The most steps that one loop takes.
_BLOCK = 64


def _prefixes(combine: Combine, neutral: float, x: Tensor) -> Tensor:
    """Along the first axis. A long one is cut into blocks, which advance side by side.

    That fills the vector lanes even for a single row, and rounding errors grow with the number of
    levels rather than with the length.
    """
    length, rest = x.shape[0], x.shape[1:]
    if length <= _BLOCK:
        start = ops.full(rest, neutral, x.dtype)
        totals: Tensor = scan(lambda total, item: (y := combine(total, item), y), start, x)[1]
        return totals
    count = (length + _BLOCK - 1) // _BLOCK
    blocks = _padded(x, 0, count * _BLOCK - length, neutral).reshape(count, _BLOCK, *rest)
    within = _prefixes(combine, neutral, blocks.swapaxes(0, 1))
    before = _padded(_prefixes(combine, neutral, within[-1, :-1]), 1, 0, neutral)
    whole = combine(before, within).swapaxes(0, 1).reshape(count * _BLOCK, *rest)
    return ops.slice_axis(whole, 0, 0, length)


def _padded(x: Tensor, before: Extent, after: Extent, fill: float) -> Tensor:
    """Unlike `ops.pad` it does not ask for the widths' signs, so they may be 0 in some calls."""
    shape = (before + x.shape[0] + after, *x.shape[1:])
    return ops.Pad(shape, (before,) + (0,) * (x.ndim - 1), (1,) * x.ndim, fill).apply(x)


def accumulate(
    combine: Combine, neutral: float, x: Tensor, axis: int, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    """The running result of an associative `combine`."""
    items = ops.moveaxis(x, axis, 0).astype(widened(x.dtype))
    if x.size == 0:
        return x
    order = slice(None, None, -1 if reverse else 1)
    if combine is ops.add and axis in (-1, x.ndim - 1) and items.shape[0] <= _BLOCK**2:
        totals = ops.moveaxis(RunningSum().apply(ops.moveaxis(items[order], 0, -1)), -1, 0)
    else:
        totals = _prefixes(combine, neutral, items[order])
    totals = _padded(totals[:-1], 1, 0, neutral) if exclusive else totals
    return ops.moveaxis(totals[order], 0, axis).astype(x.dtype)


def _running(combine: Combine, neutral: float, x: Any, axis: int | None) -> Tensor:
    tensor, axis = along(x, axis)
    return accumulate(combine, neutral, tensor.sum(()), axis)  # Integers widen as a sum's do.


def cumsum(x: Any, axis: int | None = None) -> Tensor:
    return _running(ops.add, 0, x, axis)


def cumprod(x: Any, axis: int | None = None) -> Tensor:
    return _running(ops.multiply, 1, x, axis)


Tensor.cumsum, Tensor.cumprod = cumsum, cumprod
