"""Exports of reductions, products, norms and the library ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import F32, I64, U64
from onnxgrad.ir import Dim, Op, Value, same
from onnxgrad.onnx_io.export.builder import Builder
from onnxgrad.onnx_io.export.table import lowers, writes
from onnxgrad.ops import Tensor
from onnxgrad.ops.channels import FrozenBatchNorm
from onnxgrad.ops.class_losses import CrossEntropy
from onnxgrad.ops.convolution import Conv
from onnxgrad.ops.determinant import Cofactors, Determinant, det
from onnxgrad.ops.fourier import Fourier
from onnxgrad.ops.normalization import LogSoftmax, Softmax, Standardize
from onnxgrad.ops.reductions import Greatest, Least, Product, RunningSum, Sum
from onnxgrad.ops.sorting import Ranking
from onnxgrad.ops.windows import Window, Windows

_REDUCTIONS = {Sum: "ReduceSum", Product: "ReduceProd", Greatest: "ReduceMax", Least: "ReduceMin"}


def _channels_first(g: Builder, x: str, rank: int) -> str:
    return g.transpose(x, [0, rank - 1, *range(1, rank - 1)])


def _channels_last(g: Builder, x: str, rank: int) -> str:
    return g.transpose(x, [0, *range(2, rank), 1])


def _window_attributes(windows: Sequence[Window]) -> dict[str, list[int]]:
    return {
        "kernel_shape": [x.size for x in windows],
        "strides": [x.stride for x in windows],
        "dilations": [x.dilation for x in windows],
    }


def _is_pooling(value: Any) -> bool:
    view = value.inputs[0].op
    if not isinstance(view, Windows) or view.first != 2 or value.type.dtype != F32:
        return False
    taps = tuple(range(3, 2 * len(view.windows) + 2, 2))
    return 0 < len(taps) <= 3 and value.op.axes == taps and value.type.rank == taps[-1] + 1


@writes(Greatest, Sum, when=_is_pooling)
def pooling(g: Builder, value: Value, _: str) -> str:
    patches: Any = value.inputs[0]
    x, attributes = g.names[patches.inputs[0]], _window_attributes(patches.op.windows)
    if isinstance(value.op, Greatest):
        y = g.node("MaxPool", x, **attributes)
    else:
        area = g.constant(math.prod(attributes["kernel_shape"]), F32)
        y = g.node("Mul", g.node("AveragePool", x, **attributes), area)
    return g.reshape(y, None, value.type.shape)


@lowers(Greatest, Least, Ranking, when=lambda y: y.inputs[0].type.dtype == U64)
def signed_order(op: ops.TensorOp, x: Tensor) -> Tensor:
    """onnxruntime cannot order uint64. With the top bit flipped, int64 has the same order."""
    y = op.apply((x ^ 2**63).astype(I64))
    return y if isinstance(op, Ranking) else y.astype(U64) ^ 2**63


@writes(*_REDUCTIONS)
def reduction(g: Builder, value: Any, x: str) -> str:
    return g.typed(_REDUCTIONS[type(value.op)], value.type.dtype, [x], g.constant(value.op.axes))


@writes(RunningSum)
def running_sum(g: Builder, value: Value, x: str) -> str:
    return g.typed("CumSum", value.type.dtype, [x], g.constant(-1))


@lowers(ops.Dot, when=lambda y: any(same(n, 0) for x in y.inputs for n in x.type.shape))
def empty_product(op: ops.Dot, a: Tensor, b: Tensor) -> Tensor:
    return ops.zeros(op.infer(a.type, b.type).shape, a.dtype)


@writes(ops.Dot)
def product(g: Builder, value: Any, a: str, b: str) -> str:
    """As [stack..., rows, depth] @ [stack..., depth, columns], which runtimes do best."""
    op = value.op
    extents = op.extents(*[x.type.shape for x in value.inputs])
    stack = [[x] for x in op.out if x in op.left and x in op.right]
    rows = [x for x in op.left if x not in op.right]
    columns = [x for x in op.right if x not in op.left]
    # With nothing stacked, MatMul takes any number of axes of rows as they are.
    lead = [*stack, rows] if stack or not rows else [[x] for x in rows]

    def merged(groups: list[list[int]]) -> tuple[Any, ...]:
        return tuple(math.prod(extents[x] for x in group) for group in groups)

    def arranged(x: str, labels: Sequence[int], groups: list[list[int]]) -> str:
        order = [label for group in groups for label in group]
        turned = g.transpose(x, [labels.index(label) for label in order])
        return g.reshape(turned, merged([[label] for label in order]), merged(groups))

    factors = [
        arranged(a, op.left, [*lead, op.summed]),
        arranged(b, op.right, [*stack, op.summed, columns]),
    ]
    order = [label for group in (*lead, columns) for label in group]
    y = g.typed("MatMul", value.type.dtype, factors)
    y = g.reshape(y, merged([*lead, columns]), merged([[label] for label in order]))
    return g.transpose(y, [order.index(label) for label in op.out])


def _is_plain_convolution(value: Any) -> bool:
    widths = [n for x in value.op.windows for n in (x.before, x.after)]
    settings = [*widths, *value.inputs[1].type.shape]
    return value.type.dtype == F32 and all(not isinstance(n, Dim) and n >= 0 for n in settings)


@writes(Conv, when=_is_plain_convolution)
def convolution(g: Builder, value: Any, x: str, w: str) -> str:
    windows, rank = value.op.windows, value.type.rank
    *taps, channels, groups, filters = value.inputs[1].type.shape
    turned = g.transpose(w, [rank - 1, rank, rank - 2, *range(rank - 2)])
    y = g.node(
        "Conv",
        _channels_first(g, x, rank),
        g.reshape(turned, None, (groups * filters, channels, *taps)),
        group=groups,
        pads=[*[x.before for x in windows], *[x.after for x in windows]],
        **_window_attributes(windows),
    )
    return _channels_last(g, y, rank)


@writes(Softmax, when=lambda y: len(y.op.axes) == 1)
def softmax(g: Builder, value: Any, x: str) -> str:
    """ONNX's gives NaN for a row that is masked out entirely, where ours gives zeros."""
    axes, dtype = value.op.axes, value.type.dtype
    is_masked = g.node(
        "Equal", g.node("ReduceMax", x, g.constant(axes)), g.constant(-np.inf, dtype)
    )
    return g.node("Where", is_masked, g.constant(0, dtype), g.node("Softmax", x, axis=axes[0]))


@writes(LogSoftmax, when=lambda y: len(y.op.axes) == 1)
def log_softmax(g: Builder, value: Any, x: str) -> str:
    return g.node("LogSoftmax", x, axis=value.op.axes[0])


def _is_over_last_axes(value: Any) -> bool:
    axes, rank = value.op.axes, value.type.rank
    return value.type.dtype == F32 and bool(axes) and axes == tuple(range(axes[0], rank))


@writes(Standardize, when=_is_over_last_axes, opset=23)
@writes(Standardize, when=lambda y: y.op.centered and _is_over_last_axes(y))
def normalization(g: Builder, value: Any, x: str) -> str:
    op = value.op
    ones = g.node("Expand", g.constant(1, F32), g.extents(value.type.shape[op.axes[0] :]))
    op_type = "LayerNormalization" if op.centered else "RMSNormalization"
    return g.node(op_type, x, ones, axis=op.axes[0], epsilon=op.epsilon)


@writes(FrozenBatchNorm, when=lambda y: y.type.dtype == F32)
def batch_normalization(g: Builder, value: Any, *inputs: str) -> str:
    return g.node("BatchNormalization", *inputs, epsilon=value.op.epsilon)


@writes(CrossEntropy, when=lambda y: y.type.dtype == F32 and y.inputs[1].type.dtype == I64)
def cross_entropy(g: Builder, value: Any, logits: str, labels: str) -> str:
    axis, scores, count = value.op.axis, value.inputs[0].type, value.type.size
    last = g.transpose(logits, [*ops.replaced(range(scores.rank), axis), axis])
    rows = g.reshape(last, None, (count, scores.shape[axis])), g.reshape(labels, None, (count,))
    losses = g.node("SoftmaxCrossEntropyLoss", *rows, reduction="none")
    return g.reshape(losses, None, value.type.shape)


@writes(Ranking)
def ranking(g: Builder, value: Any, x: str) -> str:
    op, dtype = value.op, value.inputs[0].type.dtype
    inputs = [g.cast(x, dtype, g.carrier("TopK", dtype)), g.extent(op.count)]
    return g.several("TopK", inputs, 2, axis=op.axis, largest=int(op.descending))[1]


@writes(Determinant)
def determinant(g: Builder, value: Value, x: str) -> str:
    return g.typed("Det", value.type.dtype, [x])


@lowers(Cofactors)
def cofactors(op: Op, x: Tensor) -> Tensor:
    """From each minor's determinant, since ONNX has no inverse."""
    size = int(x.shape[-1])
    if size < 2:
        return ops.ones_like(x)
    others = np.array([np.delete(np.arange(size), n) for n in range(size)])
    minors = ops.take(ops.take(x, others, -2), others, -1).swapaxes(-2, -3)
    return det(minors) * ops.tensor((-1) ** np.indices((size, size)).sum(0), x.dtype)


@writes(Fourier)
def fourier(g: Builder, value: Any, x: str) -> str:
    op, (signal,), dtype = value.op, value.inputs, value.type.dtype
    *stack, time, parts = signal.type.shape
    rows = g.reshape(x, None, (math.prod(stack), time, parts))
    full = g.typed("Pad", dtype, [rows], g.extents([0, 0, 0, 0, op.length - time, 2 - parts]))
    y = g.typed("DFT", dtype, [full], "", g.constant(1), inverse=int(op.inverse))
    y = g.node("Slice", y, g.constant([0]), g.extent(op.bins), g.constant([1]))
    if op.scaled != op.inverse:  # ONNX scales the inverse, and only that.
        y = g.typed("Div" if op.scaled else "Mul", dtype, [y, g.scalar(op.length, dtype)])
    return g.reshape(y, None, value.type.shape)
