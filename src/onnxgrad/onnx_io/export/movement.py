"""Exports of the ops that make or move elements."""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any

import numpy as np

from onnxgrad import ops
from onnxgrad.ir import Extent, Value, same
from onnxgrad.onnx_io.export.builder import Builder
from onnxgrad.onnx_io.export.table import lowers, writes
from onnxgrad.ops import Tensor, replaced
from onnxgrad.ops.leaves import Extents
from onnxgrad.ops.reductions import Greatest, Least, Product, Sum
from onnxgrad.ops.views import Alias
from onnxgrad.ops.windows import Fold, Window, Windows
from onnxgrad.passes.patterns import is_unit

_BEFORE_FIRST = np.iinfo(np.int64).min
_SCATTERS = {Sum: "add", Product: "mul", Greatest: "max", Least: "min"}


@writes(ops.Constant)
def constant(g: Builder, value: Any) -> str:
    return g.document.store("constant", value.op.array)


@writes(ops.Literal)
def literal(g: Builder, value: Any) -> str:
    return g.scalar(value.op.number, value.type.dtype)


@writes(Extents)
def extents(g: Builder, value: Any) -> str:
    return g.extents(value.op.items)


@writes(ops.Iota)
def iota(g: Builder, value: Any) -> str:
    return g.node("Range", g.scalar(0), g.scalar(value.op.length), g.scalar(1))


@writes(Alias)
def alias(g: Builder, value: Value, x: str) -> str:
    return x


@writes(ops.Reshape)
def reshape(g: Builder, value: Value, x: str) -> str:
    return g.reshape(x, None, value.type.shape)


@writes(ops.Transpose)
def transpose(g: Builder, value: Any, x: str) -> str:
    return g.transpose(x, value.op.perm)


@writes(ops.Broadcast)
def broadcast(g: Builder, value: Value, x: str) -> str:
    if any(same(n, 0) for n in value.type.shape):  # onnxruntime drops an Expand to no elements.
        return g.reshape(g.constant([], value.type.dtype), None, value.type.shape)
    return g.typed("Expand", value.type.dtype, [x], g.extents(value.type.shape))


@writes(ops.Concat)
def concat(g: Builder, value: Any, *parts: str) -> str:
    return g.node("Concat", *parts, axis=value.op.axis)


@lowers(
    ops.Slice, ops.Pad, when=lambda y: any(same(n, 0) for x in (y, *y.inputs) for n in x.type.shape)
)
def empty(op: ops.Slice | ops.Pad, x: Tensor) -> Tensor:
    return ops.full(op.shape, getattr(op, "fill", 0), x.dtype)


@writes(ops.Slice)
def slice_of(g: Builder, value: Any, x: str) -> str:
    op, whole = value.op, value.inputs[0].type.shape
    axes = [n for n, step in enumerate(op.steps) if step != 1 or not same(op.shape[n], whole[n])]
    starts, counts, steps = ([part[n] for n in axes] for part in (op.starts, op.shape, op.steps))
    ends = g.extents([a + n * step for a, n, step in zip(starts, counts, steps, strict=True)])
    if min(steps) < 0:  # A negative end would count from the back.
        ends = g.node("Where", g.node("Less", ends, g.constant(0)), g.constant(_BEFORE_FIRST), ends)
    return g.node("Slice", x, g.extents(starts), ends, g.constant(axes), g.constant(steps))


@writes(ops.Pad, when=lambda y: set(y.op.steps) <= {1})
def pad(g: Builder, value: Any, x: str) -> str:
    op, dtype = value.op, value.type.dtype
    rest = zip(op.shape, op.starts, value.inputs[0].type.shape, strict=True)
    widths = g.extents([*op.starts, *[whole - start - n for whole, start, n in rest]])
    return g.typed("Pad", dtype, [x], widths, g.constant(op.fill, g.carrier("Pad", dtype)))


@lowers(ops.Pad)
def spaced_pad(op: ops.Pad, x: Tensor) -> Tensor:
    """The gaps come from padding a new axis of one element."""
    starts = list(op.starts)
    for axis, step in enumerate(op.steps):
        count, gap = x.shape[axis], abs(step)
        if step < 0:
            x, starts[axis] = _cut(x, axis, count - 1, count, -1), starts[axis] + (count - 1) * step
        if gap > 1:
            apart = _placed(ops.expand_dims(x, axis + 1), axis + 1, 0, gap, 1, op.fill)
            joined = apart.reshape(replaced(x.shape, axis, count * gap))
            x = _cut(joined, axis, 0, (count - 1) * gap + 1, 1)
    return ops.Pad(op.shape, tuple(starts), (1,) * x.ndim, op.fill).apply(x)


def _along(x: Tensor, axis: int, start: Extent, extent: Extent, step: int) -> tuple[Any, Any, Any]:
    """The shape, starts and steps of a slice or a pad of one axis."""
    starts, steps = replaced([0] * x.ndim, axis, start), replaced([1] * x.ndim, axis, step)
    return replaced(x.shape, axis, extent), starts, steps


def _cut(x: Tensor, axis: int, start: Extent, count: Extent, step: int) -> Tensor:
    """Unlike `slice_axis`, it assumes nothing about the extents."""
    return ops.Slice(*_along(x, axis, start, count, step)).apply(x)


def _placed(
    x: Tensor, axis: int, start: Extent, extent: Extent, step: int, fill: float = 0
) -> Tensor:
    return ops.Pad(*_along(x, axis, start, extent, step), fill).apply(x)


@writes(ops.Gather)
def gather(g: Builder, value: Any, x: str, indices: str) -> str:
    axis, given = value.op.axis, value.inputs[1]
    line = given.inputs[0] if isinstance(given.op, ops.Broadcast) else given
    shape = line.type.shape
    if all(map(is_unit, replaced(shape, axis))) and same(shape[axis], given.type.shape[axis]):
        return g.node("Gather", x, g.reshape(g.names[line], shape, (shape[axis],)), axis=axis)
    return g.node("GatherElements", x, indices, axis=axis)


@writes(ops.Scatter)
def scatter(g: Builder, value: Any, x: str, indices: str) -> str:
    op, dtype = value.op, value.type.dtype
    start = g.node(
        "Expand", g.constant(op.reduction.neutral(dtype), dtype), g.extents(value.type.shape)
    )
    reduction = _SCATTERS[op.reduction]
    return g.node("ScatterElements", start, indices, x, axis=op.axis, reduction=reduction)


@writes(Windows)
def windows(g: Builder, value: Any, x: str) -> str:
    for index, window in enumerate(value.op.windows):
        axis = value.op.first + 2 * index
        end = value.type.shape[axis] * window.stride
        firsts = g.node("Range", g.scalar(0), g.scalar(end), g.scalar(window.stride))
        taps = g.constant(range(0, window.span, window.dilation))
        places = g.node("Add", g.node("Unsqueeze", firsts, g.constant([1])), taps)
        x = g.node("Gather", x, places, axis=axis)
    return x


@lowers(Fold)
def fold(op: Fold, x: Tensor) -> Tensor:
    for axis, window in enumerate(op.view.windows, op.view.first):
        x = _folded(x, axis, window, op.shape[axis])
    return x


def _folded(x: Tensor, axis: int, window: Window, extent: Extent) -> Tensor:
    """Adds up the windows that the axes `axis` and `axis + 1` hold."""
    count, outer, inner = x.shape[axis], x.shape[:axis], x.shape[axis + 2 :]
    if window.size == window.span == window.stride:
        return _placed(x.reshape(*outer, count * window.size, *inner), axis, 0, extent, 1)
    taps = [_cut(x, axis + 1, n, 1, 1).reshape(*outer, count, *inner) for n in range(window.size)]
    placed = (
        _placed(x, axis, n * window.dilation, extent, window.stride) for n, x in enumerate(taps)
    )
    total: Tensor = reduce(operator.add, placed)
    return total
