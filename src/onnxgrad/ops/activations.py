"""Activation functions."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from onnxgrad import ops
from onnxgrad.codegen import Vec, formulas, select
from onnxgrad.dtypes import F64, FLOATS, NUMBERS, Array, widened
from onnxgrad.errors import ArgumentError, DTypeError
from onnxgrad.ir import TensorType
from onnxgrad.ops.base import Composite, Elementwise, Gradients
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.leaves import as_tensor
from onnxgrad.ops.promotion import promote
from onnxgrad.ops.transcendental import Erf, RealFunction

_DENSITY_AT_ZERO = 1 / math.sqrt(2 * math.pi)


class Sigmoid(RealFunction):
    """The gradient reads the output, so the input may be overwritten even in training."""

    inplace_priority = 10
    scalar = staticmethod(formulas.sigmoid)

    def evaluate(self, x: Array) -> Any:
        small = np.exp(-np.abs(x.astype(F64)))
        return (np.where(x >= 0, 1, small) / (1 + small)).astype(x.dtype)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return (dy * y * (1 - y),)


@dataclass(frozen=True)
class Shrink(Elementwise):
    """x + bias below -lambd, x - bias above lambd, else 0. The gradient reads the input."""

    lambd: float
    bias: float

    accepts = FLOATS
    cost = 6
    inplace_priority = 10

    def evaluate(self, x: Array) -> Any:
        wide = x.astype(widened(x.dtype))
        above = np.where(wide > self.lambd, wide - self.bias, 0)
        return np.where(wide < -self.lambd, wide + self.bias, above).astype(x.dtype)

    def scalar(self, x: Vec) -> Vec:
        return select(x < -self.lambd, x + self.bias, select(x > self.lambd, x - self.bias, 0))

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return (ops.where(abs(x.astype(widened(x.dtype))) > self.lambd, dy, 0),)


class Relu(Elementwise):
    inplace_priority = 10

    def evaluate(self, x: Array) -> Any:
        return np.where(x < 0, x.dtype.type(0), x)

    def scalar(self, x: Vec) -> Vec:
        return x.at_least(0)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return (ops.where(y > 0, dy, 0),)


class Pointwise(Composite):
    """A composite function of one float."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def batch(self, x: Tensor) -> Tensor:
        return self.apply(x)

    @classmethod
    def of(cls, x: Any) -> Tensor:
        (x,) = promote(x, floating=True)
        return cls().apply(x.astype(widened(x.dtype))).astype(x.dtype)


class Gelu(Pointwise):
    def decompose(self, x: Tensor) -> Tensor:
        return x * 0.5 * (ops.erf(x * math.sqrt(0.5)) + 1)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return (dy * GeluSlope.of(x),)


class GeluSlope(RealFunction):
    """GELU's derivative. As one op it shares nothing with the forward pass, which keeps only x."""

    cost = 60

    def evaluate(self, x: Array) -> Any:
        wide = x.astype(F64)
        share = 0.5 + 0.5 * Erf().evaluate(wide * math.sqrt(0.5))
        return (share + wide * np.exp(-0.5 * wide * wide) * _DENSITY_AT_ZERO).astype(x.dtype)

    def scalar(self, x: Vec) -> Vec:
        share = formulas.erf(x * math.sqrt(0.5)).fma(0.5, 0.5)
        return (x * _DENSITY_AT_ZERO).fma(formulas.exp_of_nonpositive(x * x * -0.5), share)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return (dy * _DENSITY_AT_ZERO * ops.exp(x * x * -0.5) * (2 - x * x),)


class _SigmoidAgain(Sigmoid):
    """Never merged with the forward pass's, which therefore keeps only x."""


class TanhGelu(Pointwise):
    """GELU's approximation x * (1 + tanh(u)) / 2, which is x * sigmoid(2u)."""

    CUBIC = 0.044715
    SCALE = 2 * _DENSITY_AT_ZERO

    def decompose(self, x: Tensor) -> Tensor:
        return x * sigmoid(2 * self.SCALE * (x + self.CUBIC * x**3))

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        x = ops.clip(x, -20, 20)  # The slope is 0 or 1 by then, and the cube must not overflow.
        gate = _SigmoidAgain.of(2 * self.SCALE * (x + self.CUBIC * x**3))
        return (dy * gate * (1 + x * (1 - gate) * 2 * self.SCALE * (1 + 3 * self.CUBIC * x * x)),)


class Silu(Pointwise):
    def decompose(self, x: Tensor) -> Tensor:
        return x * sigmoid(x)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        gate = _SigmoidAgain.of(x)
        return (dy * gate * (1 + x * (1 - gate)),)


class Softplus(Pointwise):
    def decompose(self, x: Tensor) -> Tensor:
        return ops.maximum(x, 0) + ops.log1p(ops.exp(-abs(x)))

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return (dy * sigmoid(x),)


sigmoid = Sigmoid.of
silu = Silu.of
softplus = Softplus.of


def shrink(x: Any, lambd: float = 0.5, bias: float = 0.0) -> Tensor:
    """x + bias below -lambd, x - bias above lambd, else 0. Integer results are truncated."""
    x = as_tensor(x)
    if x.dtype not in NUMBERS:
        raise DTypeError(f"shrink takes numbers, not {x.dtype}")
    if not all(isinstance(n, Real) and not math.isnan(n) for n in (lambd, bias)):
        raise ArgumentError(f"shrink needs numbers, not lambd={lambd} and bias={bias}")
    op = Shrink(float(lambd), float(bias))
    return op.apply(x) if x.dtype in FLOATS else op.apply(x.astype(F64)).astype(x.dtype)


def relu(x: Any) -> Tensor:
    return Relu().apply(as_tensor(x))


def leaky_relu(x: Any, slope: Any = 0.01) -> Tensor:
    x = as_tensor(x)
    return ops.where(x > 0, x, x * slope)


def gelu(x: Any, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"gelu's approximation is 'none' or 'tanh', not {approximate!r}")
    return (Gelu if approximate == "none" else TanhGelu).of(x)
