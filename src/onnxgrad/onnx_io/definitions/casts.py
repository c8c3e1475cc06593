"""Conversions between element types."""

from typing import Any

from onnxgrad.onnx_io.declarations import element_type
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.ops import Tensor


@onnx_op("Cast", 6)
def cast(x: Tensor, to: int, **_float8_options: Any) -> Tensor:
    return x.astype(element_type(to, "the result"))


@onnx_op("CastLike", 15, fixed=[1])
def cast_like(x: Tensor, like: Tensor, **_float8_options: Any) -> Tensor:
    return x.astype(like.dtype)
