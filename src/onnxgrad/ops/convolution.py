"""Convolution and pooling. Callers put channels first, as ONNX does; the ops put them last."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from onnxgrad import dtypes
from onnxgrad.errors import ShapeError
from onnxgrad.ir import TensorType, hint
from onnxgrad.ops.base import Composite, Gradients
from onnxgrad.ops.joining import pad
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.leaves import as_tensor, ones
from onnxgrad.ops.products import Dot, contract
from onnxgrad.ops.promotion import promote
from onnxgrad.ops.views import flip, moveaxis, swapaxes
from onnxgrad.ops.windows import Fold, Window, make_windows, padded, sliding, view_of

_MANY_FILTERS = 256


@dataclass(frozen=True)
class Conv(Composite):
    """x is [batch, spatial..., channels]; w is [taps..., a group's channels, group, filters]."""

    windows: tuple[Window, ...]

    def infer(self, x: TensorType, w: TensorType) -> TensorType:
        *_, channels, groups, filters = w.shape
        if x.shape[-1] != groups * channels:
            raise ShapeError(f"the filters take {groups * channels} channels, not {x.shape[-1]}")
        counts = map(Window.count, self.windows, x.shape[1:-1])
        return x.with_shape((x.shape[0], *counts, groups * filters))

    def _labels(self, w: Tensor) -> tuple[list[Hashable], ...]:
        """Of the patches, the weights and the result. A single group is no axis."""
        places: list[Hashable] = [("place", axis) for axis in range(len(self.windows))]
        taps: list[Hashable] = [("tap", axis) for axis in range(len(self.windows))]
        pairs = [label for pair in zip(places, taps, strict=True) for label in pair]
        group = ["g"] * (w.shape[-2] != 1)
        return ["n", *pairs, *group, "c"], [*taps, "c", *group, "f"], ["n", *places, *group, "f"]

    def _factors(self, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        patches = _grouped(sliding(x, self.windows), w)
        return patches, w.squeeze(-2) if w.shape[-2] == 1 else w

    def decompose(self, x: Tensor, w: Tensor) -> Tensor:
        y = Dot.labelled(*self._labels(w)).apply(*self._factors(x, w))
        return y.reshape(self.infer(x.type, w.type).shape)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor, w: Tensor) -> Gradients:
        patches, weights, result = self._labels(w)
        (seen, filters), grouped = self._factors(x, w), _grouped(dy, w)
        # Filters outermost is nearly how files store them, so the copy to that layout stays in the
        # cache. With few filters that copy is small, and packing the patches would cost more.
        first = len(self.windows) + 1 if hint(w.shape[-1]) >= _MANY_FILTERS else 0
        order = weights[first:] + weights[:first]
        dw = contract(seen, patches, grouped, result, order)
        dw = dw.transpose([order.index(label) for label in weights]).reshape(w.shape)
        if all(window.stride == 1 for window in self.windows):
            # A convolution again, which spares the tensor of all patches.
            back = tuple(
                Window(v.size, 1, v.dilation, v.span - 1 - v.before, v.span - 1 - v.after)
                for v in self.windows
            )
            return Conv(back).apply(dy, swapaxes(flip(w, range(len(back))), -1, -3)), dw
        spread = contract(grouped, result, filters, weights, patches)
        fold = Fold(view_of(self.windows), padded(x, self.windows).shape)
        folded = fold.apply(spread.reshape(fold.view.shape(fold.shape)))
        return pad(folded, [(0, 0), *[(-v.before, -v.after) for v in self.windows], (0, 0)]), dw


def _grouped(x: Tensor, w: Tensor) -> Tensor:
    groups = w.shape[-2]
    return x if groups == 1 else x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)


def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """x is [batch, channels, spatial...]; weight is [filters, channels / groups, window...].

    Options are one number or one for each spatial axis. An axis's padding may be (before, after).
    """
    x, weight = promote(as_tensor(x), as_tensor(weight))
    if weight.ndim != x.ndim or x.ndim < 3 or groups < 1 or weight.shape[0] % groups:
        raise ShapeError(f"{weight.type} in {groups} groups are not filters for {x.type}")
    windows = make_windows(x, weight.shape[2:], stride, padding, dilation)
    grouped = weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:])
    filters = grouped.transpose(*range(3, grouped.ndim), 2, 0, 1)
    y = Conv(tuple(windows)).apply(moveaxis(x, 1, -1), filters)
    return moveaxis(y if bias is None else y + bias, -1, 1)


def _taps(windows: Sequence[Window]) -> list[int]:
    return [2 + 2 * axis for axis in range(len(windows))]


def max_pool(x: Any, size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1) -> Tensor:
    """The stride defaults to the size. Equal maxima of a window share its gradient."""
    x = as_tensor(x)
    windows = make_windows(x, size, stride or size, padding, dilation)
    patches = sliding(moveaxis(x, 1, -1), windows, dtypes.lowest(x.dtype))
    return moveaxis(patches.max(_taps(windows)), -1, 1)


def sum_pool(x: Any, size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1) -> Tensor:
    x = as_tensor(x)
    windows = make_windows(x, size, stride or size, padding, dilation)
    return moveaxis(sliding(moveaxis(x, 1, -1), windows).sum(_taps(windows)), -1, 1)


def average_pool(
    x: Any,
    size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    count_padding: bool = True,
) -> Tensor:
    x = as_tensor(x)
    total = sum_pool(x, size, stride, padding, dilation)
    if count_padding:
        return total / math.prod(w.size for w in make_windows(x, size, 1, 0, 1))
    return total / sum_pool(ones((1, 1, *x.shape[2:]), x.dtype), size, stride, padding, dilation)
