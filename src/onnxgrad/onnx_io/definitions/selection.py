"""Ops that choose elements by their values, or by a mask or a length."""

from functools import partial
from typing import Any

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import BOOL, I64, Array, widened
from onnxgrad.errors import ArgumentError, ShapeError
from onnxgrad.ir import Dim
from onnxgrad.onnx_io.definitions.operands import number
from onnxgrad.onnx_io.registry import ALL_INPUTS, onnx_op
from onnxgrad.onnx_io.values import Strings, Vocabulary
from onnxgrad.ops import Tensor, canonical_axis, replaced
from onnxgrad.ops.sorting import top_k


@onnx_op("TopK", fixed=[1], host=True)
def top(x: Tensor, k: Any, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """They come sorted even where any order would do."""
    return top_k(x, number(k), axis, bool(largest))


@onnx_op("OneHot", 9, fixed=ALL_INPUTS, moves=[2])
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, axis: int) -> Tensor:
    classes = number(depth)
    classes = classes if isinstance(classes, Dim) else int(classes)
    if classes < 0 or values.shape != (2,):
        raise ArgumentError(f"it needs a depth and two values, not {classes} and {values.type}")
    axis = canonical_axis(axis, indices.ndim + 1)
    hot = ops.expand_dims(indices.astype(I64), axis)
    places = ops.positions(replaced(hot.shape, axis, classes), axis)
    return ops.where(places == ops.where(hot < 0, hot + classes, hot), values[1], values[0])


@onnx_op("ReverseSequence", 10, fixed=[1], moves=[0])
def reverse_sequence(x: Tensor, lengths: Tensor, batch_axis: int, time_axis: int) -> Tensor:
    if {batch_axis, time_axis} != {0, 1}:
        raise ArgumentError(
            f"the batch and time axes are 0 and 1, not {batch_axis} and {time_axis}"
        )
    if x.ndim < 2 or lengths.shape != (x.shape[batch_axis],):
        raise ShapeError(f"{lengths.type} does not hold a length for each sequence of {x.type}")
    steps, complaint = x.shape[time_axis], "the length {value} is out of range for {bound} steps"
    lengths = ops.require(lengths, (lengths >= 0) & (lengths <= steps), complaint, steps)
    lengths = lengths.reshape(replaced((1,) * x.ndim, batch_axis, lengths.size))
    time = ops.positions(x.shape, time_axis)
    return ops.Gather(time_axis).apply(x, ops.where(time < lengths, lengths - 1 - time, time))


def _places(mask: Array) -> list[Array]:
    return [np.argwhere(mask).T]


@onnx_op("NonZero", 9, fixed=ALL_INPUTS, host=True)
def non_zero(x: Any) -> Tensor:
    mask = x.mapped(bool, BOOL) if isinstance(x, Strings) else x.astype(BOOL)
    return ops.on_host(_places, mask)[0]


@onnx_op("Compress", 9, fixed=[1], moves=[0], host=True)
def compress(x: Tensor, condition: Tensor, axis: int | None = None) -> Tensor:
    if condition.ndim != 1:
        raise ShapeError(f"the condition has one axis, unlike {condition.type}")
    (kept,) = ops.on_host(lambda mask: [np.flatnonzero(mask)], condition)
    return ops.take(x.reshape(x.size) if axis is None else x, kept, axis or 0)


def _groups(keys: Array, axis: int, in_order: bool) -> list[Array]:
    """For each distinct slice its first place; for each slice its group; and the groups' sizes."""
    along = axis if keys.ndim > 1 else None  # Plain numbers sort much faster than slices of one.
    _, firsts, groups, counts = np.unique(keys, True, True, True, along)
    order = np.arange(firsts.size) if in_order else np.argsort(firsts)
    return [firsts[order], np.argsort(order)[groups.reshape(-1)], counts[order]]


@onnx_op("Unique", 11, host=True)
def unique(x: Any, sorted: int, axis: int | None = None) -> tuple[Any, ...]:
    """The gradient goes to the first of equal elements."""
    if isinstance(x, Strings):
        words = np.unique(np.array(x.vocabulary.words, object)).tolist()
        ranks = x.mapped({word: rank for rank, word in enumerate(words)}.__getitem__, I64)
        distinct, *rest = unique(ranks, sorted, axis)
        return Strings(Vocabulary(tuple(words)), distinct), *rest
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, canonical_axis(axis, x.ndim))
    find = partial(_groups, axis=axis, in_order=bool(sorted))
    firsts, groups, counts = ops.on_host(find, x.astype(widened(x.dtype)))
    return ops.take(x, firsts, axis), firsts, groups, counts
