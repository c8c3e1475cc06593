"""Fits the attention kernel: its tables of heads, its tiles, and its scratch memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxgrad.dtypes import F32
from onnxgrad.kernels.attention import Attend
from onnxgrad.kernels.block import TILE_ROWS, panel_width
from onnxgrad.kernels.softmax import UNROLL, Weighting
from onnxgrad.ops.random import keep_threshold
from onnxgrad.ops.views import inverse
from onnxgrad.passes.attention import TiledAttention, stored_order
from onnxgrad.plan.axes import ceil_div, even_span, round_up
from onnxgrad.plan.products import Tables
from onnxgrad.plan.regions import Buffer, Launch, Region, Word, word_of
from onnxgrad.plan.timeline import Timeline

#: The most queries in a block. Fewer would skip more under a causal mask, in shorter products.
BLOCK = 64


def plan_attention(
    op: TiledAttention,
    inputs: Sequence[Region],
    results: Sequence[Region],
    timeline: Timeline,
    tables: Tables,
) -> None:
    q, k, v, mask, key, *gradient = inputs
    if mask.size == 0:
        for result in results:
            timeline.fill(result, 0)
        return
    machine, (*heads, queries, keys) = timeline.machine, mask.shape
    lanes, count = machine.target.lanes(F32), math.prod(heads)
    read = dict(zip(["q", "k", "v", "dy"], [q, k, v, *gradient], strict=False))
    if op.fill is not None or mask.source != Word(0):
        read["mask"] = mask
    read = {name: _along_rows(x, timeline) for name, x in read.items()}
    made = dict(zip(["dq", "dk", "dv"] if gradient else ["y"], map(_by_head, results), strict=True))
    form = Weighting(
        mask.dtype if "mask" in read else None, op.clears_nan, op.ratio > 0, mask.size < 2**32
    )
    key = timeline.in_memory(key) if form.drops else read["q"]
    launch = Launch(
        Attend(form, bool(gradient)), {}, reads=[*read.values(), key], writes=[*results]
    )
    arguments: dict[str, Any] = launch.arguments
    for name, x in (read | made).items():
        strides = [*x.strides[:-2], *[0] * op.shared]
        arguments[name], arguments[f"{name}.row"] = x.address, x.strides[-2]
        arguments[f"{name}.head"] = tables.get(*zip(heads, strides, strict=False))
        arguments[f"{name}.rows"] = tables.get((x.shape[-2], x.strides[-2]))
        arguments[f"{name}.width"] = x.shape[-1]
        arguments[f"{name}.pitch"] = round_up(x.shape[-1], lanes)
    numbers = {"scale": op.scale, "fill": op.fill or 0, "boost": 1 / (1 - op.ratio)}
    arguments |= {name: word_of(np.array(x, F32)).bits for name, x in numbers.items()}
    group = math.prod(heads[len(heads) - op.shared :])
    arguments.update(key=key.address, threshold=keep_threshold(op.ratio), keys=keys, group=group)

    pitch = round_up(keys, UNROLL * lanes) + lanes  # Never a power of two.
    most = min(BLOCK, max(machine.target.cache_bytes // (2 * pitch * F32.itemsize), 2 * TILE_ROWS))
    block = even_span(queries, ceil_div(queries, most), 2)
    arguments.update(pitch=pitch, block=block)
    _place_scratch(launch, block, round_up(keys, panel_width(machine.target, F32)))
    launch.flops = mask.size * (q.shape[-1] + v.shape[-1]) * (5 if gradient else 2)
    wanted = machine.tiles_for(launch.flops // lanes)
    # The keys' gradients add up over queries and over a group, so one thread has all of those.
    launch.cut("head", count, even_span(count, wanted, group if gradient else 1))
    cuts = 1 if gradient else wanted // launch.tiles
    launch.cut("query", queries, even_span(queries, cuts, block))
    timeline.append([launch], "AttentionGradient" if gradient else "Attention")


def _by_head(stored: Region) -> Region:
    return stored.turned(inverse(stored_order(len(stored.shape))))


def _along_rows(x: Region, timeline: Timeline) -> Region:
    """In memory, with its last axis adjacent. What it repeats along the others is stored once."""
    if isinstance(x.source, Buffer) and (x.strides[-1] == 1 or x.shape[-1] == 1):
        return x
    distinct = [n if stride else 1 for n, stride in zip(x.shape[:-1], x.strides, strict=False)]
    return timeline.copied(x._replace(shape=(*distinct, x.shape[-1])))._replace(shape=x.shape)


def _place_scratch(launch: Launch, block: int, keys: int) -> None:
    arguments: dict[str, Any] = launch.arguments
    pitch, narrow, wide = (arguments[name] for name in ("pitch", "k.pitch", "v.pitch"))
    sizes = {"weights": block * pitch, "q": block * narrow, "k.turned": keys * narrow}
    if "dy" in arguments:
        sizes |= {"slopes": block * pitch, "spare": pitch, "dy": block * wide}
        sizes |= {"k": keys * narrow, "v.turned": keys * wide}
    else:
        sizes["v"] = keys * wide
    for name, size in sizes.items():
        arguments[f"{name}.at"] = launch.scratch // F32.itemsize
        launch.scratch += size * F32.itemsize
