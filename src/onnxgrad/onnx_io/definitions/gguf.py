"""DequantizePacked: GGUF's block formats. Each decoder reads the fields of a block in order."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import F16, F32, FLOATS, I8, I32, U8, DType
from onnxgrad.errors import DTypeError, ShapeError
from onnxgrad.onnx_io.declarations import element_type
from onnxgrad.onnx_io.definitions.operands import choice
from onnxgrad.onnx_io.definitions.packing import bit_planes
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.ops import Tensor
from onnxgrad.ops.narrow import widen

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
#: Twice the values of a 4-bit float. The formats that use them halve their scales.
_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class _Reader:
    """Reads the next field of every block at once, as [blocks, values]."""

    def __init__(self, blocks: Tensor) -> None:
        self.rest = blocks

    def raw(self, size: int) -> Tensor:
        field, self.rest = self.rest[:, :size], self.rest[:, size:]
        return field

    def real(self, dtype: DType = F16) -> Tensor:
        places = (256 ** np.arange(dtype.itemsize)).astype(f"u{dtype.itemsize}")
        word = (self.raw(dtype.itemsize) * places).sum(1, keepdims=True).astype(places.dtype)
        return ops.bitcast(word, dtype).astype(F32)

    def signed(self, count: int) -> Tensor:
        return ops.bitcast(self.raw(count), I8).astype(F32)

    def codes(self, count: int, bits: int, run: int = 1) -> Tensor:
        """Each `run` of bytes gives all its lowest fields, then all its next ones, and so on."""
        blocks, size = self.rest.shape[0], count * bits // 8
        runs = self.raw(size).reshape(blocks, size // run, run)
        return bit_planes(runs, bits).reshape(blocks, count)


def _scaled(scales: Tensor, codes: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Each scale, and each offset, serves an equal share of a block's codes."""
    y = scales[..., None] * codes.reshape(*scales.shape, codes.shape[1] // scales.shape[1])
    return y if offsets is None else y + offsets[..., None]


def _looked_up(table: tuple[int, ...], codes: Tensor) -> Tensor:
    return ops.take(np.array(table, F32), codes.astype(I32))


def _q4_or_q5(read: _Reader, bits: int, affine: bool) -> Tensor:
    scale, offset = read.real(), read.real() if affine else None
    high = read.codes(32, 1) * 16 if bits == 5 else 0
    codes = read.codes(32, 4, 16) + high
    return _scaled(scale, codes if affine else codes - 2 ** (bits - 1), offset)


def _q8_1(read: _Reader) -> Tensor:
    scale, _total = read.real(), read.real()
    return scale * read.signed(32)


def _q2_k(read: _Reader) -> Tensor:
    pairs, codes = read.codes(32, 4, 16), read.codes(256, 2, 32)
    return _scaled(read.real() * pairs[:, :16], codes, -read.real() * pairs[:, 16:])


def _q3_k(read: _Reader) -> Tensor:
    codes = read.codes(256, 1, 32) * 4 + read.codes(256, 2, 32) - 4
    scales = read.codes(16, 4, 8) + read.codes(16, 2, 4) * 16 - 32
    return _scaled(read.real() * scales, codes)


def _q4_or_q5_k(read: _Reader, bits: int) -> Tensor:
    def six_bits(whole: Tensor, nibbles: Tensor) -> Tensor:
        """Four values lie in the low bits of `whole`; its top bits complete four `nibbles`."""
        return ops.concatenate([whole & 63, nibbles + (whole & 192) / 4], 1)

    scale, offset, scales, offsets = read.real(), read.real(), read.raw(4), read.raw(4)
    nibbles = read.codes(8, 4, 4)
    high = read.codes(256, 1, 32) * 16 if bits == 5 else 0
    return _scaled(
        scale * six_bits(scales, nibbles[:, :4]),
        read.codes(256, 4, 32) + high,
        -offset * six_bits(offsets, nibbles[:, 4:]),
    )


def _q6_k(read: _Reader) -> Tensor:
    codes = read.codes(256, 4, 64) + read.codes(256, 2, 32) * 16 - 32
    return _scaled(read.signed(16) * read.real(), codes)


def _iq4_xs(read: _Reader) -> Tensor:
    scales = read.real() * (read.codes(8, 2) * 16 + read.codes(8, 4) - 32)
    return _scaled(scales, _looked_up(_NONLINEAR, read.codes(256, 4, 16)))


def _tq1_0(read: _Reader) -> Tensor:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    fractions = [
        field * 3**place
        for field, digits in ((read.raw(32), 5), (read.raw(16), 5), (read.raw(4), 4))
        for place in range(digits)
    ]
    return (ops.floor(ops.concatenate(fractions, 1) * (3 / 256)) - 1) * read.real()


def _mxfp4(read: _Reader) -> Tensor:
    scale = ops.take(np.exp2(np.arange(256) - 128.0).astype(F32), read.raw(1))
    return scale * _looked_up(_DOUBLED_FLOAT4, read.codes(32, 4, 16))


def _nvfp4(read: _Reader) -> Tensor:
    """The scales are float8 without a sign. Its NaN means 0, or with the top bit set, 480."""
    raw = read.raw(4)
    scales = widen(ops.bitcast(raw & 127, "float8_e4m3fn"))
    scales = ops.where(raw == 127, 0, ops.where(raw == 255, 480, scales))
    return _scaled(scales / 2, _looked_up(_DOUBLED_FLOAT4, read.codes(64, 4, 8)))


#: A block's elements, its bytes, and its decoder.
FORMATS: dict[str, tuple[int, int, Callable[[_Reader], Tensor]]] = {
    "gguf:q1_0": (128, 18, lambda read: read.real() * (read.codes(128, 1) * 2 - 1)),
    "gguf:q2_0": (64, 18, lambda read: read.real() * (read.codes(64, 2) - 1)),
    "gguf:q4_0": (32, 18, partial(_q4_or_q5, bits=4, affine=False)),
    "gguf:q4_1": (32, 20, partial(_q4_or_q5, bits=4, affine=True)),
    "gguf:q5_0": (32, 22, partial(_q4_or_q5, bits=5, affine=False)),
    "gguf:q5_1": (32, 24, partial(_q4_or_q5, bits=5, affine=True)),
    "gguf:q8_0": (32, 34, lambda read: read.real() * read.signed(32)),
    "gguf:q8_1": (32, 36, _q8_1),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, partial(_q4_or_q5_k, bits=4)),
    "gguf:q5_k": (256, 176, partial(_q4_or_q5_k, bits=5)),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda read: read.real(F32) * read.signed(256)),
    "gguf:iq4_nl": (32, 18, lambda r: r.real() * _looked_up(_NONLINEAR, r.codes(32, 4, 16))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda read: (read.codes(256, 2, 32) - 1) * read.real()),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}


@onnx_op("DequantizePacked", 29)
def dequantize_packed(x: Tensor, *, format: str, shape: list[int], output_dtype: int) -> Tensor:
    elements, size, decode = FORMATS[choice("format", format, *FORMATS)]
    blocks, dtype = math.prod(shape) // elements, element_type(output_dtype)
    if x.dtype != U8 or dtype not in FLOATS:
        raise DTypeError(f"{format} turns uint8 into floats, not {x.dtype} into {dtype}")
    if min(shape, default=-1) < 0 or shape[-1] % elements or x.shape != (blocks * size,):
        raise ShapeError(f"{x.type} is not {shape} in blocks of {elements} values in {size} bytes")
    return decode(_Reader(x.reshape(blocks, size))).reshape(shape).astype(dtype)
