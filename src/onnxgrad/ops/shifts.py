"""Bit shifts. A count that is negative, or is the type's width or more, shifts every bit out."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxgrad.codegen import Vec, select
from onnxgrad.dtypes import INTEGERS
from onnxgrad.ops.base import Elementwise
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.promotion import align


def _in_range(count: Vec) -> Vec:
    return (count >= 0) & (count < 8 * count.dtype.itemsize)


class ShiftLeft(Elementwise):
    accepts = INTEGERS
    evaluate = staticmethod(np.left_shift)

    def scalar(self, x: Vec, count: Vec) -> Vec:
        return select(_in_range(count), x << count, 0)


class ShiftRight(Elementwise):
    """Signed integers keep their sign."""

    accepts = INTEGERS
    evaluate = staticmethod(np.right_shift)

    def scalar(self, x: Vec, count: Vec) -> Vec:
        return select(_in_range(count), x >> count, select(x < 0, x.like(-1), 0))


def shift_left(x: Any, count: Any) -> Tensor:
    return ShiftLeft().apply(*align(x, count))


def shift_right(x: Any, count: Any) -> Tensor:
    return ShiftRight().apply(*align(x, count))
