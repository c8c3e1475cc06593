"""The dense layer's formula."""

from __future__ import annotations

from typing import Any

from onnxgrad.errors import ShapeError
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.leaves import as_tensor
from onnxgrad.ops.products import contract
from onnxgrad.ops.promotion import promote


def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """x @ weight.T + bias, for x of [..., inputs] and a weight of [outputs, inputs]."""
    x, weight = promote(as_tensor(x), as_tensor(weight))
    if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"the last axis of {x.type} does not fit a weight of {weight.type}, "
            "which is [outputs, inputs]"
        )
    rows = range(x.ndim - 1)
    y = contract(x, [*rows, "k"], weight, "nk", [*rows, "n"])
    return y if bias is None else y + bias
