"""Fourier transforms, their windows, and mel filters."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import F64
from onnxgrad.errors import ArgumentError, ShapeError
from onnxgrad.onnx_io.declarations import element_type
from onnxgrad.onnx_io.definitions.operands import number
from onnxgrad.onnx_io.registry import ALL_INPUTS, onnx_op
from onnxgrad.ops import Tensor, canonical_axis
from onnxgrad.ops.fourier import fft, inverse_fft


@onnx_op("DFT", 17, fixed=[1, 2], host=True)
def dft(x: Tensor, length: Any = None, axis: Any = -2, *, inverse: int, onesided: int) -> Tensor:
    axis = canonical_axis(int(number(axis)), x.ndim)
    if axis == x.ndim - 1:
        raise ShapeError(f"the last axis of {x.type} holds real and imaginary parts, not a signal")
    given = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    transform = inverse_fft if inverse else fft
    y = transform(
        ops.moveaxis(x, axis, -2), given if length is None else number(length), bool(onesided)
    )
    return ops.moveaxis(y, -2, axis)


@onnx_op("STFT", 17, fixed=[1, 2, 3], host=True)
def stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Any = None, *, onesided: int
) -> Tensor:
    x = x[..., None] if x.ndim == 2 else x  # PyTorch exports a real signal without its last axis.
    if length is None:
        length = x.shape[1] if window is None else window.size
    length = int(number(length))
    if x.ndim != 3 or (window is not None and window.shape != (length,)):
        raise ShapeError(
            f"it needs a signal [batch, time, parts] and a window of {length} elements"
        )
    frames = ops.Windows(1, (ops.Window(length, int(number(step))),)).apply(x)
    return fft(frames if window is None else frames * window[:, None], length, bool(onesided))


def _cosine_sum(weights: Sequence[float], size: Tensor, periodic: int, dtype: int) -> Tensor:
    count = number(size)
    if count < 0:
        raise ArgumentError(f"a window cannot have {count} elements")
    angle = ops.arange(count).astype(F64) * math.tau / (count if periodic else count - 1)
    waves = [weight * ops.cos(k * angle) for k, weight in enumerate(weights)]
    return sum(waves[1:], waves[0]).astype(element_type(dtype))


@onnx_op("HannWindow", 17, fixed=ALL_INPUTS)
def hann_window(size: Tensor, periodic: int, output_datatype: int) -> Tensor:
    return _cosine_sum([0.5, -0.5], size, periodic, output_datatype)


@onnx_op("HammingWindow", 17, fixed=ALL_INPUTS)
def hamming_window(
    size: Tensor, periodic: int, output_datatype: int, alpha: float = 25 / 46, beta: float = 21 / 46
) -> Tensor:
    return _cosine_sum([alpha, -beta], size, periodic, output_datatype)


@onnx_op("BlackmanWindow", 17, fixed=ALL_INPUTS)
def blackman_window(size: Tensor, periodic: int, output_datatype: int) -> Tensor:
    return _cosine_sum([0.42, -0.5, 0.08], size, periodic, output_datatype)


@onnx_op("MelWeightMatrix", 17, fixed=ALL_INPUTS, host=True)
def mel_weight_matrix(
    bands: Any, length: Any, rate: Any, lowest: Any, highest: Any, output_datatype: int
) -> Tensor:
    """Triangles whose corners are evenly spaced in mels, and rounded down to whole bins."""
    bands, length, rate = (int(number(x)) for x in (bands, length, rate))
    hertz = np.array([number(lowest), number(highest)], F64)
    if min(bands, length, rate) < 1 or not 0 <= hertz[0] <= hertz[1]:
        raise ArgumentError(f"no {bands} bands span {hertz} Hz with {length} samples at {rate} Hz")
    low, high = np.log1p(hertz / 700)
    # ONNX stops one step short of the upper edge.
    corners = (
        700 * np.expm1(np.linspace(low, high, bands + 2, endpoint=False)) * (length + 1) // rate
    )
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    offset = np.arange(length // 2 + 1)[:, None] - centre
    slope = np.maximum(np.where(offset < 0, centre - left, right - centre), 1)
    return ops.tensor(np.maximum(1 - abs(offset) / slope, 0), element_type(output_datatype))
