"""Determinants of the matrices in the last two axes, from LAPACK."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxgrad.dtypes import F64, FLOATS, Array
from onnxgrad.errors import DTypeError, ShapeError
from onnxgrad.ir import TensorType
from onnxgrad.ops.base import Gradients, LibraryOp
from onnxgrad.ops.lazy import Tensor


class OfSquareMatrices(LibraryOp):
    def infer(self, x: TensorType) -> TensorType:
        if x.dtype not in FLOATS:
            raise DTypeError(f"a determinant is taken of floats, not of {x.dtype}")
        if x.rank < 2 or x.shape[-1] != x.shape[-2]:
            raise ShapeError(f"{x} does not hold square matrices")
        return x

    def batch(self, x: Tensor) -> Tensor:
        return self.apply(x)


class Determinant(OfSquareMatrices):
    def infer(self, x: TensorType) -> TensorType:
        return super().infer(x).with_shape(x.shape[:-2])

    def evaluate(self, x: Array) -> Any:
        return np.asarray(np.linalg.det(x.astype(F64)), x.dtype)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        return (dy[..., None, None] * Cofactors().apply(x),)


class Cofactors(OfSquareMatrices):
    """The determinant's gradient. Unlike det(x) * inverse(x).T, it exists for a singular x too."""

    def evaluate(self, x: Array) -> Any:
        finite = np.isfinite(x).all((-1, -2), keepdims=True)  # LAPACK refuses the others.
        u, values, v = np.linalg.svd(np.where(finite, x.astype(F64), 0))
        others = np.where(np.eye(x.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
        signed = others * np.sign(np.linalg.det(u @ v))[..., None]
        return np.where(finite, (u * signed[..., None, :]) @ v, np.nan).astype(x.dtype)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        """This one does need an invertible x."""
        scaled = (dy * y).sum((-1, -2), keepdims=True) * y - y @ dy.swapaxes(-1, -2) @ y
        return (scaled / det(x)[..., None, None],)


def det(x: Tensor) -> Tensor:
    return Determinant().apply(x)
