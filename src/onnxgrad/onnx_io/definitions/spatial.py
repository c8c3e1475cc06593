"""Convolution and pooling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import highest, lowest
from onnxgrad.errors import ShapeError, UnsupportedError
from onnxgrad.onnx_io.definitions.operands import choice
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.ops import Tensor, Window
from onnxgrad.ops.windows import make_windows, sliding


def _windows(
    x: Tensor,
    kernel_shape: Sequence[Any],
    auto_pad: str = "NOTSET",
    strides: Any = 1,
    dilations: Any = 1,
    pads: Sequence[int] = (),
) -> list[Window]:
    rank = len(kernel_shape)
    choice("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    explicit = (
        list(zip(pads[:rank], pads[rank:], strict=True)) if auto_pad in ("NOTSET", "") else []
    )
    windows = make_windows(x, kernel_shape, strides, explicit or 0, dilations)
    if auto_pad.startswith("SAME"):
        for axis, (window, extent) in enumerate(zip(windows, x.shape[2:], strict=True)):
            total = max(window.span - 1 - (extent - 1) % window.stride, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            windows[axis] = replace(window, before=before, after=total - before)
    return windows


def _overhanging(x: Tensor, windows: list[Window], ceil_mode: int) -> list[Window]:
    """With `ceil_mode`, a last window may reach past the padding if it starts inside x."""
    result = list(windows)
    for axis, (window, extent) in enumerate(zip(windows, x.shape[2:], strict=True)):
        room = extent + window.before + window.after - window.span
        extra = -room % window.stride if ceil_mode else 0
        if extra > 0 and room + extra < extent + window.before:
            result[axis] = replace(window, after=window.after + extra)
    return result


def _options(windows: list[Window]) -> dict[str, Any]:
    return {
        "stride": [window.stride for window in windows],
        "padding": [(window.before, window.after) for window in windows],
        "dilation": [window.dilation for window in windows],
    }


@onnx_op("Conv")
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    kernel_shape: Any = None,
    **window: Any,
) -> Tensor:
    if kernel_shape is not None and tuple(kernel_shape) != w.shape[2:]:
        raise ShapeError(f"kernel_shape is {kernel_shape}, but the filters are {w.type}")
    return ops.conv(x, w, bias, groups=group, **_options(_windows(x, w.shape[2:], **window)))


@onnx_op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    outputs: int,
    ceil_mode: int = 0,
    storage_order: int = 0,
    **window: Any,
) -> tuple[Tensor, ...]:
    windows = _overhanging(x, _windows(x, kernel_shape, **window), ceil_mode)
    y = ops.max_pool(x, kernel_shape, **_options(windows))
    if outputs == 1:
        return (y,)
    if storage_order not in (0, 1):
        raise UnsupportedError(f"storage_order is 0 or 1, not {storage_order}")
    order = [0, 1, *range(2, x.ndim)[:: -1 if storage_order else 1]]
    places = ops.arange(x.size).reshape([x.shape[axis] for axis in order]).transpose(order)
    values, places = (
        sliding(ops.moveaxis(t, 1, -1), windows, fill)
        for t, fill in ((x, lowest(x.dtype)), (places, highest(places.dtype)))
    )
    taps = range(2, values.ndim - 1, 2)
    first = ops.where(values == values.max(taps, keepdims=True), places, highest(places.dtype)).min(
        taps
    )
    return y, ops.moveaxis(first, -1, 1)


@onnx_op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **window: Any,
) -> Tensor:
    padded = _windows(x, kernel_shape, **window)
    windows = _overhanging(x, padded, ceil_mode)
    total = ops.sum_pool(x, kernel_shape, **_options(windows))
    # What counts toward each average: x, and on request its padding, but never an overhang.
    counted = [w if count_include_pad else replace(w, before=0, after=0) for w in padded]
    rest = [
        replace(w, before=w.before - c.before, after=w.after - c.after)
        for w, c in zip(windows, counted, strict=True)
    ]
    if not any(w.before or w.after for w in rest):
        return total / math.prod(kernel_shape)
    extents = [n + w.before + w.after for n, w in zip(x.shape[2:], counted, strict=True)]
    return total / ops.sum_pool(ops.ones((1, 1, *extents), x.dtype), kernel_shape, **_options(rest))


@onnx_op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(range(2, x.ndim), keepdims=True)


@onnx_op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(range(2, x.ndim), keepdims=True)
