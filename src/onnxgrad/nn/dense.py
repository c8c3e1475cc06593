"""Linear and Embedding."""

from __future__ import annotations

from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import F32, F64, FLOATS
from onnxgrad.errors import DTypeError
from onnxgrad.nn import init
from onnxgrad.nn.module import Module
from onnxgrad.ops import Parameter, Tensor
from onnxgrad.ranges import check_count


def check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        check_count(name, count)


def operand(x: Any, weight: Tensor | None = None) -> Tensor:
    """`x` as a layer's input. A float64 array takes the weight's type, as when fed to a model."""
    tensor = ops.as_tensor(x)
    if tensor.dtype not in FLOATS:
        raise DTypeError(
            f"a layer takes floats, not {tensor.type}: convert it, and scale it if it is an image"
        )
    narrows = not isinstance(x, Tensor) and tensor.dtype == F64
    return ops.tensor(x, F32 if weight is None else weight.dtype) if narrows else tensor


class Linear(Module):
    """[..., in_features] to [..., out_features]."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        check_counts(in_features=in_features, out_features=out_features)
        self.weight = Parameter(init.by_inputs((out_features, in_features), in_features))
        self.bias = Parameter(init.by_inputs(out_features, in_features)) if bias else None

    def forward(self, x: Any) -> Tensor:
        return ops.linear(operand(x, self.weight), self.weight, self.bias)


class Embedding(Module):
    """Integers of any shape to their rows of a table."""

    def __init__(self, num_embeddings: int, embedding_dim: int) -> None:
        check_counts(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.weight = Parameter(init.normal((num_embeddings, embedding_dim)))

    def forward(self, ids: Any) -> Tensor:
        """A negative id is far likelier to be a mistake than to count from the end."""
        return ops.take(self.weight, ids, 0, from_end=False)
