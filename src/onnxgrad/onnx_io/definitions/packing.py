"""Small codes packed into words."""

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import F32, I64, U8, U32, DType, bits_of
from onnxgrad.errors import ArgumentError, DTypeError, ShapeError
from onnxgrad.onnx_io.declarations import element_type
from onnxgrad.onnx_io.definitions.operands import number
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.ops import Tensor


def bit_planes(x: Tensor, bits: int) -> Tensor:
    """Bytes [..., n] as float32 fields [..., 8 / bits, n], the lowest first."""
    places = 1 << np.arange(0, 8, bits)[:, None]
    masked = x[..., None, :] & ops.tensor(places * (2**bits - 1), U8)
    return masked * ops.tensor(1 / places, F32)


def _powers(radix: int, count: int) -> Tensor:
    return ops.tensor([radix**place for place in range(count)], I64)


def _digits(x: Tensor, radix: int, count: int) -> Tensor:
    """Each number of the last axis as `count` digits, the lowest first."""
    digits = ops.fmod(ops.truncated_divide(x[..., None], _powers(radix, count)), radix)
    return digits.reshape(*x.shape[:-1], x.shape[-1] * count)


def _numbers(digits: Tensor, radix: int, count: int) -> Tensor:
    """The inverse of `_digits`. Zeros complete the last number."""
    *rows, length = digits.shape
    total = (length + count - 1) // count
    whole = ops.pad(digits, [*[(0, 0)] * len(rows), (0, total * count - length)])
    return (whole.reshape(*rows, total, count) * _powers(radix, count)).sum(-1)


def _grouping(bits: int | None, radix: int | None, size: int | None) -> tuple[int, int, int]:
    """The radix, the codes in a group, and the bits of a group."""
    if bits is not None and radix is None and size is None and 1 <= bits <= 8:
        return 1 << bits, 1, bits
    if bits is None and radix and size and 2 <= radix <= 256 and 1 < radix ** min(size, 63) < 2**63:
        return radix, size, (radix**size - 1).bit_length()
    raise ArgumentError(
        f"bits={bits}, radix={radix}, group_size={size}: give either 1 to 8 bits, or a radix from "
        "2 to 256 and a group_size with radix^group_size below 2^63"
    )


def _word_bits(dtype: DType) -> int:
    if dtype not in (U8, U32):
        raise DTypeError(f"words are uint8 or uint32, not {dtype}")
    return bits_of(dtype)


@onnx_op("Pack", 29)
def pack(
    x: Tensor,
    *,
    axis: int,
    output_type: int,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Tensor:
    (radix, size, width), dtype = _grouping(bits, radix, group_size), element_type(output_type)
    groups = _numbers(ops.moveaxis(x, axis, -1).astype(I64), radix, size)
    words = _numbers(_digits(groups, 2, width), 2, _word_bits(dtype))
    return ops.moveaxis(words.astype(dtype), -1, axis)


@onnx_op("Unpack", 29, fixed=[1])
def unpack(
    x: Tensor,
    count: Tensor,
    *,
    axis: int,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Tensor:
    (radix, size, width), word = _grouping(bits, radix, group_size), _word_bits(x.dtype)
    words, length = ops.moveaxis(x, axis, -1).astype(I64), number(count)
    used = (length + size - 1) // size * width
    if length < 0 or words.shape[-1] != (used + word - 1) // word:
        raise ShapeError(f"axis {axis} of {x.type} is not a packing of {length} codes")
    groups = _numbers(_digits(words, 2, word)[..., :used], 2, width)
    return ops.moveaxis(_digits(groups, radix, size)[..., :length].astype(U8), -1, axis)
