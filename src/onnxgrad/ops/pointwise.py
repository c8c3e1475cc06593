"""NumPy's elementwise functions that are made of the primitive ones."""

from __future__ import annotations

import math
from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import BOOL, FLOATS, widened
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.transcendental import expm1


def square(x: Any) -> Tensor:
    return ops.power(x, 2)


def log2(x: Any) -> Tensor:
    return ops.log(x) / math.log(2)


def log10(x: Any) -> Tensor:
    return ops.log(x) / math.log(10)


def logaddexp(a: Any, b: Any) -> Tensor:
    a, b = ops.promote(a, b, floating=True)
    high, low = ops.where(a > b, a, b), ops.where(a > b, b, a)
    same_infinity = (a == b) & ~ops.isfinite(a)
    return high + ops.log1p(ops.exp(ops.where(same_infinity, 0, low - high)))


def elu(x: Any, alpha: float = 1.0) -> Tensor:
    x = ops.as_tensor(x)
    # The inner choice keeps exp finite on the side that is not taken, and so its gradient too.
    return ops.where(x > 0, x, alpha * expm1(ops.where(x > 0, 0, x)))


def around(x: Any, decimals: int = 0) -> Tensor:
    """Halves go to the even neighbour."""
    x = ops.as_tensor(x)
    if decimals == 0 or (decimals > 0 and x.dtype not in FLOATS):
        return ops.rint(x)
    wide, scale = x.astype(widened(x.dtype) if x.dtype in FLOATS else float), 10.0 ** abs(decimals)
    y = ops.rint(wide * scale) / scale if decimals > 0 else ops.rint(wide / scale) * scale
    return y.astype(x.dtype)


def trunc(x: Any) -> Tensor:
    x = ops.as_tensor(x)
    return ops.where(x < 0, ops.ceil(x), ops.floor(x)) if x.dtype in FLOATS else x


def isinf(x: Any) -> Tensor:
    return ~(ops.isfinite(x) | ops.isnan(x))


def logical_and(a: Any, b: Any) -> Tensor:
    return ops.cast(a, BOOL) & ops.cast(b, BOOL)


def logical_or(a: Any, b: Any) -> Tensor:
    return ops.cast(a, BOOL) | ops.cast(b, BOOL)


def logical_not(x: Any) -> Tensor:
    return ~ops.cast(x, BOOL)
