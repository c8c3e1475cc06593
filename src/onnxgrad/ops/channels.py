"""The norms of [batch, channels, spatial...]. A scale and a bias have an element a channel."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnxgrad.errors import ShapeError
from onnxgrad.ir import TensorType
from onnxgrad.ops.base import Composite
from onnxgrad.ops.collectives import current_division
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.normalization import layer_norm, moments
from onnxgrad.ops.transcendental import sqrt


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(x.shape[1:2] + (1,) * (x.ndim - 2))


def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    return layer_norm(x, _by_channel(scale, x), _by_channel(bias, x), range(2, x.ndim), epsilon)


def group_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float, count: int) -> Tensor:
    """The scale and the bias may also have an element for each of the `count` groups."""
    if count < 1 or x.shape[1] % count:
        raise ShapeError(f"the channels of {x.type} do not split into {count} groups")
    groups = x.reshape(x.shape[0], count, x.shape[1] // count, math.prod(x.shape[2:]))
    scale, bias = (vector.reshape(count, -1, 1) for vector in (scale, bias))
    return layer_norm(groups, scale, bias, (2, 3), epsilon).reshape(x.shape)


def batch_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> list[Tensor]:
    """y, then the batch's own mean and biased variance."""
    axes, gain, shift = (0, *range(2, x.ndim)), _by_channel(scale, x), _by_channel(bias, x)
    if (divided := current_division()) is None:
        y, seen = layer_norm(x, gain, shift, axes, epsilon), moments(x, axes)
    else:
        y, seen = divided.standardized(x, axes, epsilon)
        y = y * gain + shift
    return [y, *[moment.reshape(scale.shape) for moment in seen]]


def frozen_batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    factor = scale / sqrt(variance + epsilon)
    return (x - _by_channel(mean, x)) * _by_channel(factor, x) + _by_channel(bias, x)


@dataclass(frozen=True)
class FrozenBatchNorm(Composite):
    """`frozen_batch_norm` as one op, so that an exported file tells statistics from weights."""

    epsilon: float

    def infer(self, x: TensorType, *vectors: TensorType) -> TensorType:
        return x

    def decompose(
        self, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
    ) -> Tensor:
        return frozen_batch_norm(x, scale, bias, mean, variance, self.epsilon)
