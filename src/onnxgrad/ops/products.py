"""Matrix products and their generalisation, the contraction of two tensors."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from onnxgrad.dtypes import NUMBERS, Array, widened
from onnxgrad.errors import DTypeError, ShapeError
from onnxgrad.ir import Extent, TensorType
from onnxgrad.ops.base import Gradients, TensorOp
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.leaves import as_tensor
from onnxgrad.ops.promotion import broadcast_shapes, promote
from onnxgrad.ops.views import Ints


class Contraction(TensorOp):
    """Sums products of two tensors' elements. It has a kernel of its own, which reads memory."""

    #: Whether its kernel can go on to run elementwise ops on each part of the result.
    takes_epilogue: ClassVar[bool] = True

    def terms(self, a: TensorType, b: TensorType) -> Extent:
        """How many products it adds up."""
        raise NotImplementedError


@dataclass(frozen=True)
class Dot(Contraction):
    """An einsum of two tensors: each axis has a label, and labels missing from `out` are summed.

    Every label is in at least two of the three. So the gradients are again `Dot`s, with no
    transposes, and the order of `out` is free to be the layout that the consumer wants.
    """

    left: Ints
    right: Ints
    out: Ints

    batches_all_inputs = False

    @staticmethod
    def labelled(*labels: Sequence[Hashable]) -> Dot:
        """From labels of any kind, numbered so that equal contractions are equal ops."""
        number: dict[Hashable, int] = {}
        return Dot(*[tuple(number.setdefault(x, len(number)) for x in part) for part in labels])

    @property
    def summed(self) -> Ints:
        return tuple(label for label in self.left if label not in self.out)

    def extents(self, a: Sequence[Extent], b: Sequence[Extent]) -> dict[int, Any]:
        return dict(zip((*self.right, *self.left), (*b, *a), strict=True))

    def terms(self, a: TensorType, b: TensorType) -> Extent:
        count: Extent = math.prod(self.extents(a.shape, b.shape).values())
        return count

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        if a.dtype != b.dtype or a.dtype not in NUMBERS:
            raise DTypeError(f"{a} and {b} cannot be multiplied")
        extents = self.extents(a.shape, b.shape)
        if tuple(extents[label] for label in self.right) != b.shape:
            raise ShapeError(f"{a} and {b} cannot be multiplied: their shared axes differ")
        return a.with_shape(tuple(extents[label] for label in self.out))

    def evaluate(self, a: Array, b: Array) -> Any:
        wide = widened(a.dtype)
        operands = a.astype(wide), list(self.left), b.astype(wide), list(self.right)
        return np.einsum(*operands, list(self.out), optimize=True).astype(a.dtype)

    def vjp(self, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
        return self.gradients(dy, a, b)

    def gradients(self, dy: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        da = Dot.labelled(self.out, self.right, self.left).apply(dy, b)
        return da, Dot.labelled(self.left, self.out, self.right).apply(a, dy)

    def batch(self, a: Tensor, b: Tensor) -> Tensor:
        left = (-1,) * (a.ndim - len(self.left)) + self.left
        right = (-1,) * (b.ndim - len(self.right)) + self.right
        return Dot.labelled(left, right, (-1, *self.out)).apply(a, b)


def contract(
    a: Tensor,
    left: Sequence[Hashable],
    b: Tensor,
    right: Sequence[Hashable],
    out: Sequence[Hashable],
) -> Tensor:
    return Dot.labelled(left, right, out).apply(a, b)


def matmul(a: Any, b: Any) -> Tensor:
    """NumPy's matmul."""
    a, b = promote(as_tensor(a), as_tensor(b))
    if not a.ndim or not b.ndim:
        raise ShapeError(f"matmul takes vectors and matrices, not {a.type} and {b.type}")
    stack = broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def unbroadcast(x: Tensor, labels: str) -> tuple[Tensor, list[Hashable]]:
        """An axis that would be repeated is left out: then only the other operand has it."""
        own = dict(enumerate(x.shape[:-2], len(stack) - len(x.shape[:-2])))
        kept = {axis: extent for axis, extent in own.items() if extent == stack[axis]}
        return x.reshape(*kept.values(), *x.shape[-2:]), [*kept, *labels]

    rows, columns = "m" * (a.ndim > 1), "n" * (b.ndim > 1)
    out = [*range(len(stack)), *rows, *columns]
    return contract(*unbroadcast(a, rows + "k"), *unbroadcast(b, "k" + columns), out)
