"""Running sums and products."""

import math
from collections.abc import Callable

from onnxgrad import ops
from onnxgrad.dtypes import widened
from onnxgrad.ir import Extent
from onnxgrad.onnx_io.definitions.operands import number
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.ops import Tensor
from onnxgrad.ops.reductions import RunningSum
from onnxgrad.transforms import scan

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


@onnx_op("CumSum", 11, fixed=[1])
def cumulative_sum(x: Tensor, axis: Tensor, exclusive: int, reverse: int) -> Tensor:
    return accumulate(ops.add, 0, x, int(number(axis)), exclusive, reverse)


@onnx_op("CumProd", 26, fixed=[1])
def cumulative_product(x: Tensor, axis: Tensor, exclusive: int, reverse: int) -> Tensor:
    return accumulate(ops.multiply, 1, x, int(number(axis)), exclusive, reverse)


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    high, low = ops.where(a > b, a, b), ops.where(a > b, b, a)
    same_infinity = (a == b) & ~ops.isfinite(a)
    return high + ops.log1p(ops.exp(ops.where(same_infinity, 0, low - high)))


@onnx_op("LogCumSumExp", 29)
def log_cumulative_sum_exp(x: Tensor, axis: int) -> Tensor:
    return accumulate(_log_add_exp, -math.inf, x, axis)
