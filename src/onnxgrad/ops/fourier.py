"""The discrete Fourier transform: lengths that the kernel cannot take go to NumPy.

A signal is [..., time, parts]: one part if it is real, and two if it is complex.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import FLOATS, Array, widened
from onnxgrad.errors import DTypeError, ShapeError
from onnxgrad.ir import Extent, TensorType, hint
from onnxgrad.ops.base import Gradients, LibraryOp
from onnxgrad.ops.lazy import Tensor


@dataclass(frozen=True)
class Fourier(LibraryOp):
    """The first `bins` frequencies of a signal that zeros extend to `length`.

    Its transpose is the same op, turning the other way.
    """

    length: Extent
    bins: Extent
    inverse: bool = False
    #: Whether the result is divided by `length`.
    scaled: bool = False

    def infer(self, x: TensorType) -> TensorType:
        if x.dtype not in FLOATS:
            raise DTypeError(f"a signal is made of floats, not of {x.dtype}")
        if x.rank < 2 or x.shape[-1] not in (1, 2):
            raise ShapeError(f"the last axis of a signal holds 1 or 2 parts, unlike that of {x}")
        if self.length < 1:
            raise ShapeError(f"a transform's length must be positive, not {hint(self.length)}")
        return x.with_shape((*x.shape[:-2], self.bins, 2))

    def evaluate(self, x: Array) -> Any:
        wide, length, bins = (
            x.astype(widened(x.dtype), copy=False),
            int(self.length),
            int(self.bins),
        )
        real = x.shape[-1] == 1
        signal = wide[..., 0] if real else wide[..., 0] + 1j * wide[..., 1]
        forward = np.fft.rfft if real and bins <= length // 2 + 1 else np.fft.fft
        norm: Any = "backward" if self.scaled == self.inverse else "forward"
        spectrum = (np.fft.ifft if self.inverse else forward)(signal, length, norm=norm)
        return spectrum[..., :bins, None].view(spectrum.real.dtype).astype(x.dtype, copy=False)

    def vjp(self, dy: Tensor, y: Tensor, x: Tensor) -> Gradients:
        transpose = replace(self, bins=x.shape[-2], inverse=not self.inverse)
        return (transpose.apply(dy)[..., : x.shape[-1]],)

    def batch(self, x: Tensor) -> Tensor:
        return self.apply(x)


def fft(x: Tensor, length: Extent, onesided: bool = False) -> Tensor:
    """`onesided` leaves out the frequencies that, for a real signal, mirror the others."""
    if onesided and x.shape[-1] != 1:
        raise ShapeError(f"a one-sided transform takes a real signal, not {x.type}")
    return Fourier(length, length // 2 + 1 if onesided else length).apply(x[..., :length, :])


def inverse_fft(x: Tensor, length: Extent, onesided: bool = False) -> Tensor:
    """With `onesided`, x is half of a real signal's spectrum, and the result is real."""
    transform = Fourier(length, length, inverse=True, scaled=True)
    if not onesided:
        return transform.apply(x[..., :length, :])
    half = x[..., : length // 2 + 1, :].astype(widened(x.dtype))
    frequency = ops.arange(half.shape[-2])[:, None]
    mirrored = (frequency > 0) & (2 * frequency < length)
    return transform.apply(ops.where(mirrored, 2 * half, half))[..., :1].astype(x.dtype)
