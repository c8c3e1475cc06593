"""onnxruntime's attention ops. They differ in how they pack heads, caches and masks."""

from collections.abc import Sequence
from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import I64
from onnxgrad.errors import ArgumentError, ShapeError, UnsupportedError
from onnxgrad.ir import Extent
from onnxgrad.onnx_io.definitions import attention as standard
from onnxgrad.onnx_io.definitions.microsoft_layers import microsoft_op, plus
from onnxgrad.onnx_io.definitions.operands import number
from onnxgrad.ops import Tensor
from onnxgrad.ops.heads import appended, attend, band, by_example, merge_heads, rotate, split_heads


def _refuse(**features: Any) -> None:
    """Each is an input that must be omitted, or a switch that must be off."""
    for name, given in features.items():
        if isinstance(given, Tensor) or given:
            raise UnsupportedError(f"{name} is not supported")


def _unpadded(mask: Tensor, batch: Extent, keys: Extent) -> Tensor:
    """The keys that count, from flags, from lengths, or from ends followed by starts."""
    if mask.ndim in (2, 3):
        return ops.expand_dims(mask > 0, (1, 2) if mask.ndim == 2 else 1)
    places = ops.arange(keys)
    if mask.shape == (batch,):
        return places < by_example(mask)
    if mask.shape == (2 * batch,):
        ends, starts = map(by_example, ops.split(mask, [batch, batch]))
        return (places >= starts) & (places < ends)
    raise UnsupportedError(f"a padding mask of {mask.type} is not supported")


@microsoft_op("MultiHeadAttention", fixed=[4, 8, 9])
def multi_head_attention(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> tuple[Tensor, ...]:
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    parts = [x for x in (q, k, v) if x is not None]
    if parts[-1].ndim == 5:  # The last two or three in one: [batch, length, heads, part, width].
        parts[-1:] = map(merge_heads, parts[-1].transpose(3, 0, 2, 1, 4))
    if len(parts) != 3:
        raise ShapeError("it takes a query, a key and a value, apart or packed in five axes")
    if bias is not None:
        sizes = [x.shape[2] if x.ndim == 3 else x.shape[1] * x.shape[3] for x in parts]
        # Keys and values that come in heads are from a cache, and have had their bias.
        shares = zip(parts, ops.split(bias, sizes), strict=True)
        parts = [x + share if x.ndim == 3 else x for x, share in shares]
    q, k, v = (split_heads(x, num_heads) for x in parts)
    k, v = appended(past_key, k), appended(past_value, v)
    queries, keys = q.shape[2], k.shape[2]
    past = 0 if past_key is None else past_key.shape[2]
    masks = band(queries, keys, past, None, 0 if unidirectional else None)
    if padding is not None:
        masks.append((~_unpadded(padding, q.shape[0], keys)).astype(q.dtype) * mask_filter_value)
    if attention_bias is not None:
        masks.append(attention_bias)
    attended = attend(q, k, v, *masks, scale=scale or None)
    return merge_heads(attended.y), k, v, attended.logits


@microsoft_op("Attention", fixed=[3, 6])
def projected_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Tensor | None = None,
    *,
    num_heads: int,
    outputs: int,
    qkv_hidden_sizes: Sequence[Extent] = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
) -> tuple[Tensor, ...]:
    _refuse(past_present_share_buffer=past_present_share_buffer, do_rotary=do_rotary)
    sizes = qkv_hidden_sizes or [weights.shape[1] // 3] * 3
    q, k, v = ops.split(plus(x @ weights, bias), sizes, 2)
    past_key, past_value = (None, None) if past is None else past
    y, k, v, _ = multi_head_attention(
        *(q, k, v, None, padding, attention_bias, past_key, past_value, past_sequence_length),
        num_heads=num_heads,
        scale=scale,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
    )
    return (y, ops.stack([k, v])) if outputs > 1 else (y,)


def _positions(start: Tensor, length: Extent) -> Tensor:
    return start.reshape(start.size, 1) + ops.arange(length)


def _written(past: Tensor | None, new: Tensor, starts: Tensor, capacity: Extent) -> Tensor:
    """A cache of `capacity` rows: each example's first `starts` old ones, the new ones, zeros."""
    old = 0 if past is None else past.shape[2]
    rows = ops.arange(capacity).reshape(capacity, 1)
    fresh = rows - by_example(starts)
    filled = fresh < new.shape[2]
    sources = ops.where(filled, ops.where(fresh < 0, rows, old + fresh), 0)
    return ops.where(filled, ops.take_along_axis(appended(past, new), sources, 2), 0)


@microsoft_op("GroupQueryAttention", fixed=[5, 6, 7, 8, 9, 12, 13, 16])
def group_query_attention(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_keys: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_lengths: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
) -> tuple[Tensor, ...]:
    """`last_keys` is the place of each example's last key in the cache, after this step."""
    _refuse(k_scale=k_scale, v_scale=v_scale, qk_output=qk_output)
    _refuse(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if k is None or v is None:
        q, k, v = ops.split(split_heads(q, sum(counts)), counts, 1)
    else:
        q, k, v = map(split_heads, (q, k, v), counts)
    queries, total = q.shape[2], number(total_length)
    last = last_keys.astype(I64).reshape(q.shape[0])
    complaint = "seqlens_k holds {value}, which is outside a total length of {bound}"
    lengths = ops.require(last, (last >= 0) & (last < total), complaint, total) + 1
    starts = ops.maximum(lengths - (queries if query_lengths is None else query_lengths), 0)
    old = 0 if past_key is None else past_key.shape[2]
    complaint = "seqlens_k implies {value} earlier keys, but the cache has {bound}"
    starts = ops.require(starts, starts <= old, complaint, old)
    if do_rotary:
        if cos is None or sin is None:
            raise ArgumentError("do_rotary needs cos_cache and sin_cache")
        places = _positions(starts, queries) if positions is None else positions
        angles = ops.take(cos, places), ops.take(sin, places)
        q, k = (rotate(x, *angles, bool(rotary_interleaved), 2 * cos.shape[1]) for x in (q, k))
    if past_key is not None or total != queries:
        capacity = max(total, old)
        k, v = _written(past_key, k, starts, capacity), _written(past_value, v, starts, capacity)
    before = local_window_size - 1 if local_window_size > 0 else None
    masks = band(queries, total, by_example(starts), before, 0 if causal else None)
    masks.append(ops.arange(total) < by_example(lengths))
    if attention_bias is not None:
        masks.append(attention_bias)
    sink = ops.zeros(1, q.dtype) if head_sink is None and smooth_softmax == 1 else head_sink
    seen = (ops.slice_axis(x, 2, 0, total) for x in (k, v))
    attended = attend(q, *seen, *masks, scale=scale or None, softcap=softcap, sink=sink)
    return merge_heads(attended.y), k, v


@microsoft_op("RotaryEmbedding", fixed=[1, 2, 3])
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A single position is that of the first token."""
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    return standard.rotary_embedding(
        x,
        cos,
        sin,
        positions if positions.ndim == 2 else _positions(positions, x.shape[-2]),
        interleaved=interleaved,
        rotary_embedding_dim=rotary_embedding_dim,
        num_heads=num_heads or int(x.shape[-1] // (2 * cos.shape[1])),
    )
