"""Multi-head attention and its parts. Tensors of heads are [batch, heads, length, width]."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from onnxgrad import ops
from onnxgrad.dtypes import DType, widened
from onnxgrad.errors import ShapeError
from onnxgrad.ir import Extent
from onnxgrad.ops.lazy import Tensor

Edit = Callable[[Tensor], Tensor]


def split_heads(x: Tensor, heads: Extent | None) -> Tensor:
    """From [batch, length, heads * width]. A tensor with four axes already is in heads."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads is None or heads <= 0 or x.shape[2] % heads != 0:
        raise ShapeError(f"{x.type} cannot be split into {heads or 'an unstated number of'} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, width = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * width)


def appended(past: Tensor | None, new: Tensor) -> Tensor:
    """A cache of keys or values, after one more step."""
    return new if past is None else ops.concatenate([past, new], 2)


def by_example(x: Tensor) -> Tensor:
    """One number for each example, shaped to broadcast against the scores."""
    return x.reshape(x.size, 1, 1, 1)


def band(
    queries: Extent, keys: Extent, offset: Any, before: int | None, after: int | None
) -> list[Tensor]:
    """Masks that let query i see keys from `before` ahead of i + offset to `after` beyond it."""
    distance = ops.arange(keys) - (ops.arange(queries).reshape(queries, 1) + offset)
    lower = [] if before is None else [distance >= -before]
    return lower if after is None else [*lower, distance <= after]


class Attended(NamedTuple):
    """The output, and the [batch, heads, queries, keys] stages, which cost only if used."""

    y: Tensor
    scores: Tensor
    capped: Tensor
    logits: Tensor
    weights: Tensor


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *masks: Tensor,
    scale: float | None = None,
    softcap: float = 0,
    dropout: float = 0,
    sink: Tensor | None = None,
    precision: DType | None = None,
    edit_logits: Edit | None = None,
    edit_weights: Edit | None = None,
) -> Attended:
    """softmax(masked(q k * scale)) v. Adjacent heads of q may share one head of k and v.

    A boolean mask says which keys count, and any other is added. A query that sees none gives
    zeros. `sink` is one more logit a head, with no value. `precision` is that of the softmax.
    """
    if not (q.ndim == k.ndim == v.ndim == 4 and k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0):
        raise ShapeError(f"the heads of {q.type} cannot share those of {k.type} and {v.type}")
    q, k, v = ops.promote(q, k, v, floating=True)
    (batch, heads, queries, width), (_, groups, keys, _) = q.shape, k.shape
    wide, shape = widened(q.dtype), (batch, heads, queries, keys)

    # All stages keep the heads in groups: a reshape between them would hide the pattern that
    # `recognise_attention` looks for.
    def grouped(x: Tensor) -> Tensor:
        return x.reshape(batch, groups, heads // groups, *x.shape[2:])

    def ungrouped(x: Tensor) -> Tensor:
        return x.reshape(batch, heads, *x.shape[3:])

    def edited(edit: Edit | None, x: Tensor) -> Tensor:
        if edit is None:
            return x
        if (new := edit(ungrouped(x))).shape != shape:
            raise ShapeError(f"a modifier turns {ungrouped(x).type} into {new.type}")
        return grouped(new.astype(x.dtype))

    scores = ops.contract(grouped(q.astype(wide)), "bgrqd", k.astype(wide), "bgkd", "bgrqk")
    scores *= 1 / math.sqrt(width) if scale is None else scale
    logits = capped = softcap * ops.tanh(scores / softcap) if softcap else scores
    keeps = [mask for mask in masks if mask.dtype == bool]
    biases = [mask.astype(wide) for mask in masks if mask.dtype != bool]
    keep = functools.reduce(ops.bitwise_and, keeps) if keeps else None
    if biases:
        bias = functools.reduce(ops.add, biases)
        bias = bias if keep is None else ops.where(keep, bias, -math.inf)
        logits = capped + grouped(ops.broadcast_to(bias, shape))
    elif keep is not None:
        logits = ops.where(grouped(ops.broadcast_to(keep, shape)), capped, -math.inf)
    logits = edited(edit_logits, logits.astype(precision or wide))
    if sink is None:
        weights = ops.softmax(logits)
    else:
        column = grouped(ops.broadcast_to(sink.reshape(sink.size, 1, 1), (*shape[:3], 1)))
        weights = ops.slice_axis(ops.softmax(ops.concatenate([logits, column], 4)), 4, 0, keys)
    weights = edited(edit_weights, weights).astype(wide)
    weights = ops.dropout(weights, dropout) if dropout else weights
    y = ops.contract(weights, "bgrqk", v.astype(wide), "bgke", "bgrqe")
    return Attended(*[ungrouped(x).astype(q.dtype) for x in (y, scores, capped, logits, weights)])


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, extent: Extent) -> Tensor:
    """Turn each head's first `extent` elements in pairs, by [batch, length, pair] angles.

    A pair is two neighbours if `interleaved`, and else one element from each half.
    """
    half, width = extent // 2, x.shape[3]
    if extent % 2 != 0 or extent > width or not cos.shape[2:] == sin.shape[2:] == (half,):
        raise ShapeError(f"{cos.type} and {sin.type} cannot rotate {extent} elements of {x.type}")
    turned, rest = ops.split(x, [extent, width - extent], 3)
    axis, pairing = (4, (half, 2)) if interleaved else (3, (2, half))
    pairs = turned.reshape(*x.shape[:3], *pairing).astype(widened(x.dtype))
    cos, sin = (ops.expand_dims(t, (1, axis)) for t in (cos, sin))
    # (a, b) becomes (a, b) cos + (-b, a) sin: one map over views, with nothing to join.
    signed = ops.where(ops.positions(pairs.shape, axis) == 0, -sin, sin)
    turned = (pairs * cos + ops.flip(pairs, axis) * signed).astype(x.dtype).reshape(turned.shape)
    return turned if extent == width else ops.concatenate([turned, rest], 3)
