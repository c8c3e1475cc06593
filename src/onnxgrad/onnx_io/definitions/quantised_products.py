"""Matrix products and convolutions of quantised values."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import F32, F64, I8, I32, INTEGERS, U8, limits, widened
from onnxgrad.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from onnxgrad.ir import Extent
from onnxgrad.onnx_io.definitions.packing import bit_planes
from onnxgrad.onnx_io.definitions.quantisation import dynamic_quantize_linear, quantised, spread
from onnxgrad.onnx_io.definitions.spatial import conv
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.onnx_io.values import Shadowed, as_float
from onnxgrad.ops import Tensor

MICROSOFT = "com.microsoft"
#: Float32 holds every integer up to this.
_EXACT = 1 << 24
#: With more chunks than this, one float64 product takes less code.
_MOST_CHUNKS = 32


def _reach(x: Tensor, zero: Tensor | None) -> int:
    """A bound on the size of x - zero."""
    if x.dtype not in (I8, U8):
        raise DTypeError(f"an integer product takes int8 and uint8, not {x.dtype}")
    low, high = limits(x.dtype).min, limits(x.dtype).max
    if zero is not None and not ops.is_static(zero):
        return int(high - low)
    zeros = np.zeros(1, int) if zero is None else ops.static_value(zero).astype(int)
    return int(max(high - zeros.min(initial=high), zeros.max(initial=low) - low))


def _exactly(product: Callable[..., Tensor], depth: Extent, most: int) -> Tensor:
    """An integer product, on the float kernel.

    `product(start, count, dtype)` sums part of the depth, and each step adds at most `most`.
    """
    chunk = _EXACT // max(most, 1)
    if isinstance(depth, int) and 0 < depth <= chunk * _MOST_CHUNKS:
        chunk = math.ceil(depth / math.ceil(depth / chunk))
        parts = [product(at, min(chunk, depth - at), F32) for at in range(0, depth, chunk)]
    else:
        parts = [product(0, depth, F64)]
    first, *rest = (part.astype(I32) for part in parts)
    return Shadowed(sum(rest, first), product(0, depth, F32))


def _by_row(setting: Tensor) -> Tensor:
    """A setting of the left factor: a vector has a value for each row."""
    y = as_float(setting)
    return y.reshape(()) if y.size == 1 else y[:, None] if y.ndim == 1 else y


def _by_column(setting: Tensor) -> Tensor:
    return as_float(setting.reshape(()) if setting.size == 1 else setting)


@onnx_op("MatMulInteger", 10, fixed=[2, 3])
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    left = as_float(a) - (0 if a_zero is None else _by_row(a_zero))
    right = as_float(b) - (0 if b_zero is None else _by_column(b_zero))
    whole = left @ right
    if a.dtype not in INTEGERS or b.dtype not in INTEGERS:  # QLinearMatMul takes float8 too.
        return whole

    def product(start: Extent, count: Extent, dtype: Any) -> Tensor:
        rows = ops.slice_axis(left, a.ndim - 1, start, count)
        columns = ops.slice_axis(right, max(b.ndim - 2, 0), start, count)
        return rows.astype(dtype) @ columns.astype(dtype)

    return _exactly(product, a.shape[-1], _reach(a, a_zero) * _reach(b, b_zero))


@onnx_op("ConvInteger", 10, fixed=[2, 3])
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    group: int,
    **window: Any,
) -> Tensor:
    image = as_float(x) - (0 if x_zero is None else as_float(x_zero).reshape(()))
    filters = as_float(w) - (0 if w_zero is None else spread(as_float(w_zero), w, 0))
    batch, channels, *places = x.shape
    if channels != group * w.shape[1]:
        raise ShapeError(f"the filters take {group * w.shape[1]} channels, not {channels}")
    grouped = image.reshape(batch, group, w.shape[1], *places)

    def product(start: Extent, count: Extent, dtype: Any) -> Tensor:
        seen = ops.slice_axis(grouped, 2, start, count).reshape(batch, group * count, *places)
        taps = ops.slice_axis(filters, 1, start, count)
        return conv(seen.astype(dtype), taps.astype(dtype), group=group, **window)

    most = _reach(x, x_zero) * _reach(w, w_zero) * int(math.prod(w.shape[2:]))
    return _exactly(product, w.shape[1], most)


@onnx_op("QLinearMatMul", 10, fixed=[1, 2, 4, 5, 6, 7])
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    scale = _by_row(a_scale) * _by_column(b_scale) / _by_row(y_scale)
    steps = as_float(matmul_integer(a, b, a_zero, b_zero)) * scale
    return quantised(steps, _by_row(y_zero), y_zero.dtype)


@onnx_op("QLinearConv", 10, fixed=[1, 2, 4, 5, 6, 7])
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    total = conv_integer(x, w, x_zero, w_zero, **window)
    if bias is not None:
        total = Shadowed(total + spread(bias, total, 1), as_float(total))
    scale = x_scale.reshape(()) * spread(w_scale, total, 1) / y_scale.reshape(())
    return quantised(as_float(total) * scale, as_float(y_zero).reshape(()), y_zero.dtype)


@onnx_op("MatMulIntegerToFloat", domain=MICROSOFT, fixed=[2, 3, 4, 5])
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = as_float(matmul_integer(a, b, a_zero, b_zero)) * (_by_column(a_scale) * _by_column(b_scale))
    return (y if bias is None else y + bias).astype(a_scale.dtype)


@onnx_op("DynamicQuantizeMatMul", domain=MICROSOFT, fixed=[2, 3])
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@onnx_op("MatMulNBits", domain=MICROSOFT, fixed=[1, 2, 3, 4])
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """`accuracy_level` is the least precision that will do, so full precision meets any."""
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"bits is 2, 4 or 8, not {bits}")
    if block_size < 1 or block_size * bits % 8:
        raise ArgumentError(f"a block of {block_size} {bits}-bit codes does not fill whole bytes")
    if a.shape[-1] != K:
        raise ShapeError(f"K is {K}, but the input is {a.type}")
    blocks, dtype = math.ceil(K / block_size), widened(a.dtype)
    codes = bit_planes(b.reshape(N, blocks, block_size * bits // 8), bits)

    def like_codes(x: Tensor) -> Tensor:
        """Reordering the activations is cheaper than interleaving the weights' planes."""
        x = ops.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, blocks * block_size - K)])
        return x.reshape(*x.shape[:-1], blocks, codes.shape[-1], 8 // bits).swapaxes(-1, -2)

    def by_block(setting: Tensor) -> Tensor:
        table = setting.reshape(N, blocks).astype(dtype)
        if groups is None:
            return table[:, :, None, None]
        return ops.take(table, like_codes(groups[:K]), 1)

    if zeros is not None and zeros.dtype == U8:
        zeros = bit_planes(zeros.reshape(N, -1), bits).swapaxes(1, 2).reshape(N, -1)[:, :blocks]
    steps = codes.astype(dtype) - (1 << bits - 1 if zeros is None else by_block(zeros))
    weights = (steps * by_block(scales)).reshape(N, blocks * block_size)
    y = like_codes(a.astype(dtype)).reshape(*a.shape[:-1], blocks * block_size) @ weights.T
    return (y if bias is None else y + bias).astype(a.dtype)
