"""Random tensors. As for Dropout, a node's `seed` is ignored: the caller's decides every draw."""

from collections.abc import Sequence
from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import F64, FLOATS, DType, widened
from onnxgrad.errors import DTypeError, ShapeError
from onnxgrad.ir import Extent
from onnxgrad.onnx_io.declarations import element_type
from onnxgrad.onnx_io.registry import ALL_INPUTS, onnx_op
from onnxgrad.ops import Tensor, context, random
from onnxgrad.transforms.prefixes import accumulate


def _dtype(dtype: int | None, like: Tensor) -> DType:
    return like.dtype if dtype is None else element_type(dtype)


def _draw(
    distribution: Any, shape: Sequence[Extent], dtype: DType, scale: float = 1, shift: float = 0
) -> Tensor:
    if dtype not in FLOATS:
        raise DTypeError(f"it draws floats, not {dtype}")
    standard: Tensor = distribution(context.next_key(), tuple(shape), dtype)
    return (standard.astype(widened(dtype)) * scale + shift).astype(dtype)


@onnx_op("RandomUniform")
def uniform(shape: list[int], dtype: int, low: float, high: float, seed: Any = None) -> Tensor:
    return _draw(random.uniform, shape, element_type(dtype), high - low, low)


@onnx_op("RandomUniformLike", fixed=ALL_INPUTS)
def uniform_like(
    x: Tensor, low: float, high: float, dtype: int | None = None, seed: Any = None
) -> Tensor:
    return _draw(random.uniform, x.shape, _dtype(dtype, x), high - low, low)


@onnx_op("RandomNormal")
def normal(shape: list[int], dtype: int, mean: float, scale: float, seed: Any = None) -> Tensor:
    return _draw(random.normal, shape, element_type(dtype), scale, mean)


@onnx_op("RandomNormalLike", fixed=ALL_INPUTS)
def normal_like(
    x: Tensor, mean: float, scale: float, dtype: int | None = None, seed: Any = None
) -> Tensor:
    return _draw(random.normal, x.shape, _dtype(dtype, x), scale, mean)


@onnx_op("Bernoulli", 15, fixed=ALL_INPUTS)
def bernoulli(chance: Tensor, dtype: int | None = None, seed: Any = None) -> Tensor:
    draws = _draw(random.uniform, chance.shape, widened(chance.dtype))
    return (draws < chance).astype(_dtype(dtype, chance))


@onnx_op("Multinomial", 7, fixed=ALL_INPUTS)
def multinomial(logits: Tensor, sample_size: int, dtype: int, seed: Any = None) -> Tensor:
    """A sample's class is the number of running totals that its draw has passed."""
    if logits.ndim != 2 or logits.shape[1] == 0 or sample_size < 0:
        raise ShapeError(f"{sample_size} samples cannot be drawn from the rows of {logits.type}")
    totals = accumulate(ops.add, 0, ops.softmax(logits.astype(F64)), 1)
    draws = _draw(random.uniform, (logits.shape[0], sample_size), F64) * totals[:, -1:]
    return (totals[:, None, :-1] <= draws[..., None]).sum(-1).astype(element_type(dtype))
