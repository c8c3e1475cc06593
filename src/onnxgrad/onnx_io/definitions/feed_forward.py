"""The gated activations and the expert products of a transformer's feed-forward block."""

from collections.abc import Callable

from onnxgrad import ops
from onnxgrad.dtypes import widened
from onnxgrad.errors import ShapeError
from onnxgrad.onnx_io.definitions.elementwise import swish
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.ops import Tensor


def _gated(activation: Callable[[Tensor], Tensor], gate: Tensor, x: Tensor) -> Tensor:
    if gate.shape != x.shape:
        raise ShapeError(f"the gate {gate.type} and the value {x.type} differ in shape")
    gate, x = ops.promote(gate, x)
    return (activation(gate.astype(widened(x.dtype))) * x).astype(x.dtype)


@onnx_op("GeGLU", 29)
def geglu(gate: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    return _gated(lambda a: ops.gelu(a, approximate), gate, x)


@onnx_op("SwiGLU", 28)
def swiglu(gate: Tensor, x: Tensor, *, alpha: float) -> Tensor:
    return _gated(lambda a: swish(a, alpha), gate, x)


@onnx_op("GroupedMatMul", 29, fixed=[2])
def grouped_matmul(
    x: Tensor, weights: Tensor, indices: Tensor, bias: Tensor | None = None, *, transB: int
) -> Tensor:
    """Every row meets every group in one dense product, from which the chosen ones are picked.

    That wastes arithmetic, but gathering the weights instead would copy a matrix for each row.
    """
    if (x.ndim, weights.ndim, indices.ndim) != (2, 3, 2) or indices.shape[0] != x.shape[0]:
        raise ShapeError(f"{indices.type} cannot choose among {weights.type} for {x.type}")
    x, weights = ops.promote(x, weights)
    every = ops.contract(x, "mk", weights, "gnk" if transB else "gkn", "mgn")
    every = every if bias is None else every + bias
    indices = ops.require(indices, indices >= 0, "the group index {value} is negative")
    return ops.take_along_axis(every, ops.expand_dims(indices, 2), 1)
