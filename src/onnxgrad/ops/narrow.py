"""Conversions of the 8-, 6-, 4- and 2-bit types, derived from each format's parameters."""

from __future__ import annotations

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import (
    F32,
    F64,
    I8,
    I32,
    I64,
    NARROW_INTEGERS,
    STORAGE,
    U8,
    DType,
    bits_of,
    limits,
)
from onnxgrad.ops.lazy import Tensor

#: How much of the way to the next power of two each mode adds before it rounds down.
ROUND_MODES = {"down": 0.0, "nearest": 0.5, "up": 1 - 2.0**-52}


def widen(x: Tensor) -> Tensor:
    """The same values in a type that kernels compute in: int8 or float32, for a narrow one."""
    if x.dtype not in STORAGE:
        return x
    count = 1 << bits_of(x.dtype)
    codes = ops.bitcast(x, U8) & count - 1
    if x.dtype in NARROW_INTEGERS:
        sign = -int(limits(x.dtype).min)
        return (codes ^ sign).astype(I8) - sign
    return ops.take(np.arange(count).astype(U8).view(x.dtype).astype(F32), codes)


def narrow(x: Tensor, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Tensor:
    """`x` in a narrow type. Integers wrap, and floats round to the nearest, ties to even.

    `saturate` turns what is out of range into the nearest finite value. `round_mode` is for a
    format that holds only powers of two.
    """
    if dtype in NARROW_INTEGERS:
        codes = x.astype(I64 if x.dtype.itemsize == 8 else I32) & (1 << bits_of(dtype)) - 1
    elif limits(dtype).nmant == 0:
        codes = _exponent_codes(x.astype(F64), dtype, saturate, round_mode)
    else:
        codes = _float_codes(x.astype(F64 if x.dtype == F64 else F32), dtype, saturate)
    return ops.bitcast(codes.astype(U8), dtype)


def _code_of(number: float, dtype: DType) -> int:
    with np.errstate(all="ignore"):
        return int(np.array(number, F32).astype(dtype).view(U8))


def _bits(x: Tensor) -> Tensor:
    return ops.bitcast(x, I64 if x.dtype == F64 else I32)


def _binade(x: Tensor) -> Tensor:
    """The greatest power of two that is not above a positive `x`."""
    return ops.bitcast(_bits(x) & -(1 << limits(x.dtype).nmant), x.dtype)


def _doublings(power: Tensor, start: float) -> Tensor:
    """log2(power / start) for two powers of two: the difference of their exponent fields."""
    difference = _bits(power) - _bits(ops.literal(start, power.dtype))
    return difference.astype(power.dtype) * 2.0 ** -int(limits(power.dtype).nmant)


def _float_codes(x: Tensor, dtype: DType, saturate: bool) -> Tensor:
    """Codes count a format's values upward from zero, equally many to each binade."""
    info = limits(dtype)
    least, greatest, steps = float(info.smallest_normal), float(info.max), 1 << info.nmant
    size = ops.minimum(abs(x), 2 * greatest)
    binade = _binade(ops.maximum(size, least))
    count = _doublings(binade, least) * steps + ops.rint(size / binade * steps)
    overflow = _code_of(greatest if saturate else np.inf, dtype)
    codes = ops.where(count > _code_of(greatest, dtype), overflow, count)
    codes = ops.where(ops.isnan(x), _code_of(np.nan, dtype), codes).astype(I32)
    negative = _bits(x) < 0
    if _code_of(-0.0, dtype) == 0:  # The code of -0 stands for NaN there.
        negative &= codes != 0
    return ops.where(negative, codes | 1 << bits_of(dtype) - 1, codes)


def _exponent_codes(x: Tensor, dtype: DType, saturate: bool, round_mode: str) -> Tensor:
    least, greatest = float(limits(dtype).smallest_normal), float(limits(dtype).max)
    size = ops.clip(abs(x), least, greatest)
    nudged = _bits(size) + int(ROUND_MODES[round_mode] * 2 ** limits(F64).nmant)
    codes = _doublings(_binade(ops.bitcast(nudged, F64)), least)
    invalid = ops.isnan(x) if saturate else size != abs(x)
    return ops.where(invalid, _code_of(np.nan, dtype), codes)
