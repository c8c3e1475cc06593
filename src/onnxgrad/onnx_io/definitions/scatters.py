"""Ops that write into a copy of a tensor."""

import math

from onnxgrad import ops
from onnxgrad.dtypes import I64
from onnxgrad.errors import ShapeError
from onnxgrad.onnx_io.definitions.operands import choice
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.ops import Tensor, canonical_axis, replaced
from onnxgrad.ops.scattering import scatter


@onnx_op("Scatter", 9, fixed=[1], moves=[0, 2])
@onnx_op("ScatterElements", 11, fixed=[1], moves=[0, 2])
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str = "none"
) -> Tensor:
    axis = canonical_axis(axis, x.ndim)
    if indices.shape != updates.shape or updates.ndim != x.ndim:
        raise ShapeError(
            f"the indices {indices.type} and updates {updates.type} do not fit {x.type}"
        )
    for other, (covered, extent) in enumerate(zip(updates.shape, x.shape, strict=True)):
        if other != axis and covered != extent:
            reached, rest = ops.split(x, [covered, extent - covered], other)
            written = scatter_elements(reached, indices, updates, axis, reduction)
            return ops.concatenate([written, rest], other)
    return scatter(x, ops.checked_indices(indices, x.shape[axis]), updates, axis, reduction)


@onnx_op("ScatterND", 11, fixed=[1], moves=[0, 2])
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none") -> Tensor:
    depth, listed = int(indices.shape[-1]), indices.shape[:-1]
    if depth > x.ndim or updates.shape != listed + x.shape[depth:]:
        raise ShapeError(
            f"the indices {indices.type} and updates {updates.type} do not fit {x.type}"
        )
    rows = ops.zeros(listed, I64)
    for axis, extent in enumerate(x.shape[:depth]):
        rows = rows * extent + ops.checked_indices(indices[..., axis], extent)
    height, width = math.prod(x.shape[:depth]), math.prod(x.shape[depth:])
    table, lines = x.reshape(height, width), updates.reshape(rows.size, width)
    return scatter(table, rows.reshape(rows.size, 1), lines, 0, reduction).reshape(x.shape)


@onnx_op("TensorScatter", 24, fixed=[2], moves=[0, 1])
def tensor_scatter(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str
) -> Tensor:
    axis = canonical_axis(axis, cache.ndim)
    if axis == 0 or replaced(cache.shape, axis) != replaced(update.shape, axis):
        raise ShapeError(f"{update.type} cannot be written along axis {axis} of {cache.type}")
    room, ones = cache.shape[axis], (1,) * cache.ndim
    places = ops.positions(replaced(ones, axis, update.shape[axis]), axis)
    if starts is not None:
        places += starts.reshape(cache.shape[0], *ones[1:])
    if choice("mode", mode, "linear", "circular") == "circular":
        return scatter(cache, places % room, update, axis)
    complaint = "the position {value} is outside a cache of {bound}"
    places = ops.require(places, (places >= 0) & (places < room), complaint, room)
    return scatter(cache, places, update, axis)
