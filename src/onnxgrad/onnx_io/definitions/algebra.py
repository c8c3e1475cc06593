"""Linear algebra beyond the matrix product."""

from onnxgrad import ops
from onnxgrad.errors import ShapeError
from onnxgrad.onnx_io.declarations import element_type
from onnxgrad.onnx_io.registry import ALL_INPUTS, onnx_op
from onnxgrad.ops import Tensor
from onnxgrad.ops.determinant import det
from onnxgrad.ops.einsum import einsum

onnx_op("Det", 11, host=True)(det)


@onnx_op("Einsum", 12)
def einstein_sum(first: Tensor, *rest: Tensor, equation: str) -> Tensor:
    return einsum(equation, first, *rest)


@onnx_op("EyeLike", 9, fixed=ALL_INPUTS)
def eye_like(x: Tensor, k: int, dtype: int | None = None) -> Tensor:
    if x.ndim != 2:
        raise ShapeError(f"{x.type} is not a matrix")
    return ops.eye(x.shape[0], x.shape[1], k, x.dtype if dtype is None else element_type(dtype))
