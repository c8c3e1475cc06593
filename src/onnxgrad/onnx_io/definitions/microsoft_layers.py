"""The activations, norms and products that onnxruntime's optimiser fuses.

They are written out again in pieces, which the compiler fuses as it sees fit.
"""

from functools import partial

from onnxgrad import ops
from onnxgrad.dtypes import I32, widened
from onnxgrad.errors import ShapeError
from onnxgrad.onnx_io.definitions.elementwise import swish
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.ops import Tensor, canonical_axis

microsoft_op = partial(onnx_op, domain="com.microsoft")


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@microsoft_op("Gelu")
def gelu(x: Tensor) -> Tensor:
    return ops.gelu(x)


@microsoft_op("BiasGelu")
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return ops.gelu(x + bias)


@microsoft_op("FastGelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return ops.gelu(plus(x, bias), "tanh")


@microsoft_op("QuickGelu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return swish(x, alpha)


def _inverse_rms(x: Tensor, axes: range, epsilon: float) -> Tensor:
    return 1 / ops.sqrt((x.astype(widened(x.dtype)) ** 2).mean(axes, keepdims=True) + epsilon)


@onnx_op("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor]:
    """onnxruntime puts it in the default domain. Statistics are never narrower than float32."""
    axes = range(canonical_axis(axis, x.ndim), x.ndim)
    return ops.rms_norm(x, scale, axes, epsilon), _inverse_rms(x, axes, epsilon)


@microsoft_op("SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = plus(x + skip, bias)
    mean, variance = ops.moments(total, -1)
    y = ops.layer_norm(total, gamma, beta, -1, epsilon)
    return y, mean, 1 / ops.sqrt(variance + epsilon), total


@microsoft_op("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = plus(x + skip, bias)
    y, inverse = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return y, ops.zeros_like(inverse), inverse, total


@microsoft_op("EmbedLayerNormalization", fixed=[0, 1, 7, 8])
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, ...]:
    """`mask_index_type` only tells shape inference whether the second output is used."""
    if ids.ndim != 2 or (segments is None) != (segment_ids is None):
        raise ShapeError("it takes [batch, length] ids, and segment ids only with their table")
    batch, length = ids.shape
    total = ops.take(words, ids)
    total += ops.take(places, ops.arange(length) if positions is None else positions)
    total = plus(total, None if segments is None else ops.take(segments, segment_ids))
    lengths = ops.zeros(batch, I32) if mask is None else (mask == 1).astype(I32).sum(1).astype(I32)
    return ops.layer_norm(total, gamma, beta, -1, epsilon), lengths, total


@microsoft_op("FusedMatMul")
def fused_matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def turned(x: Tensor, batch_last: int, transposed: int) -> Tensor:
        x = ops.moveaxis(x, 0, -2) if batch_last else x
        return x.swapaxes(-1, -2) if transposed and x.ndim > 1 else x

    return (turned(a, transBatchA, transA) @ turned(b, transBatchB, transB)) * alpha
