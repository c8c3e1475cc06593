"""Linear quantisation. Gradients pass straight through the rounding, and stop where it clips."""

from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import F32, FLOATS, INTEGERS, NARROW_INTEGERS, U8, DType, limits, widened
from onnxgrad.errors import ArgumentError, DTypeError, ShapeError
from onnxgrad.onnx_io.declarations import element_type
from onnxgrad.onnx_io.definitions.casts import convert
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.onnx_io.values import Shadowed, as_float
from onnxgrad.ops import Tensor, canonical_axis, replaced


def spread(setting: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, per tensor, axis or block, in a shape that broadcasts against x."""
    if block_size < 0:
        raise ArgumentError(f"block_size cannot be {block_size}")
    if setting.size == 1:
        return setting.reshape(())
    axis = canonical_axis(axis, x.ndim)
    extent = x.shape[axis]
    if not block_size:
        if setting.shape != (extent,):
            raise ShapeError(f"{setting.type} is not one value for each of axis {axis} of {x.type}")
        return setting.reshape(replaced((1,) * x.ndim, axis, extent))
    blocks = (extent + block_size - 1) // block_size
    if setting.shape != replaced(x.shape, axis, blocks):
        raise ShapeError(f"{setting.type} is not one value for each {block_size} of {x.type}")
    copies = ops.broadcast_to(
        ops.expand_dims(setting, axis + 1), replaced(x.shape, axis, blocks, block_size)
    )
    joined = copies.reshape(replaced(x.shape, axis, blocks * block_size))
    return ops.slice_axis(joined, axis, 0, extent)


def quantised(steps: Tensor, zero: Any, dtype: DType, saturate: int = 1) -> Tensor:
    """The value of `dtype` that is nearest to `steps` above `zero`."""
    if dtype not in INTEGERS | NARROW_INTEGERS:
        return convert(steps if zero is None else steps + zero, dtype, saturate)
    rounded = ops.with_gradient_of(ops.rint(steps), steps)
    y = ops.clip(rounded if zero is None else rounded + zero, limits(dtype).min, limits(dtype).max)
    return Shadowed(convert(y, dtype), y)


def _chosen_type(number: int, scale: Tensor) -> DType:
    """An attribute's type, or else the scale's, if kernels can compute in that."""
    return element_type(number) if number else scale.dtype if scale.dtype in FLOATS else F32


@onnx_op("QuantizeLinear", 10, fixed=[1, 2])
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = element_type(output_dtype) if output_dtype else U8 if zero is None else zero.dtype
    if zero is not None and zero.dtype != dtype:
        raise DTypeError(f"output_dtype is {dtype}, but the zero point is {zero.dtype}")
    real = _chosen_type(precision, scale)
    steps = as_float(x, real) / spread(as_float(scale, real), x, axis, block_size)
    offset = None if zero is None else spread(as_float(zero), x, axis, block_size)
    return quantised(steps.astype(widened(real)), offset, dtype, saturate)


@onnx_op("DequantizeLinear", 10, fixed=[1, 2])
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = _chosen_type(output_dtype, scale)
    steps = as_float(x, widened(dtype))
    if zero is not None:
        steps -= spread(as_float(zero), x, axis, block_size)
    return (steps * spread(as_float(scale, steps.dtype), x, axis, block_size)).astype(dtype)


@onnx_op("DynamicQuantizeLinear", 11)
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The range is a constant to the gradient. It covers x, so nothing counts as clipped."""
    seen, levels = ops.stop_gradient(x), limits(U8).max
    low, high = ops.minimum(seen.min(), 0), ops.maximum(seen.max(), 0)
    scale = ops.where(high == low, 1, (high - low) / levels)
    zero, steps = ops.rint(ops.clip(-low / scale, 0, levels)), x / scale
    return Shadowed(quantised(steps, zero, U8), steps), scale, zero.astype(U8)
