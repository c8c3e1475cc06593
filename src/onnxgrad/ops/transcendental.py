"""Roots, exponentials, logarithms and their kin."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnxgrad.codegen import Vec, formulas
from onnxgrad.dtypes import FLOATS, Array
from onnxgrad.ops.base import Elementwise, Gradients
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.promotion import promote


class RealFunction(Elementwise):
    """A function of one float. Integers are converted on the way in."""

    accepts = FLOATS
    cost = 20

    @classmethod
    def of(cls, x: Any) -> Tensor:
        return cls().apply(*promote(x, floating=True))


class Sqrt(RealFunction):
    cost = 8
    evaluate = staticmethod(np.sqrt)
    scalar = staticmethod(Vec.sqrt)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return (dy * 0.5 / y,)


class Exp(RealFunction):
    evaluate = staticmethod(np.exp)
    scalar = staticmethod(formulas.exp)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return (dy * y,)


class Log(RealFunction):
    evaluate = staticmethod(np.log)
    scalar = staticmethod(formulas.log)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return (dy / x,)


class Log1p(RealFunction):
    evaluate = staticmethod(np.log1p)
    scalar = staticmethod(formulas.log1p)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return (dy / (x + 1),)


class Tanh(RealFunction):
    inplace_priority = 10
    evaluate = staticmethod(np.tanh)
    scalar = staticmethod(formulas.tanh)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return (dy * (1 - y * y),)


class Erf(RealFunction):
    cost = 35
    scalar = staticmethod(formulas.erf)

    def evaluate(self, x: Array) -> Any:
        return np.vectorize(math.erf, otypes=[np.float64])(x).astype(x.dtype)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return (dy * (2 / math.sqrt(math.pi)) * exp(-(x * x)),)


class Sin(RealFunction):
    evaluate = staticmethod(np.sin)
    scalar = staticmethod(formulas.sine)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return (dy * cos(x),)


class Cos(RealFunction):
    evaluate = staticmethod(np.cos)

    def scalar(self, x: Vec) -> Vec:
        return formulas.sine(x, quarter_turns=1)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return (-dy * sin(x),)


sqrt = Sqrt.of
exp = Exp.of
log = Log.of
log1p = Log1p.of
tanh = Tanh.of
erf = Erf.of
sin = Sin.of
cos = Cos.of
