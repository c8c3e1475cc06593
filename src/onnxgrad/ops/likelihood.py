"""Log-probabilities that keep their digits near 0, where one class has nearly all the weight."""

from __future__ import annotations

from onnxgrad import ops
from onnxgrad.dtypes import widened
from onnxgrad.ops.base import canonical_axes
from onnxgrad.ops.lazy import Axes, Tensor
from onnxgrad.ops.losses import CrossEntropy
from onnxgrad.ops.normalization import LogSoftmax, peak


def _shifted_and_log_total(x: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The peak adds exactly 1 to the total. Kept out of the sum, it cannot round the rest away."""
    shifted = x - peak(x, axes)
    at_peak = shifted == 0
    rest = ops.exp(shifted) - at_peak  # Subtracted, not selected, so that every derivative stays.
    ties = at_peak.astype(x.dtype).sum(axes, keepdims=True) - 1
    return shifted, ops.log1p(rest.sum(axes, keepdims=True) + ties)


class PreciseLogSoftmax(LogSoftmax):
    def decompose(self, x: Tensor) -> Tensor:
        shifted, log_total = _shifted_and_log_total(x, self.axes)
        return shifted - log_total


class PreciseCrossEntropy(CrossEntropy):
    def _parts(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        chosen = ops.positions(logits.shape, self.axis) == labels
        return *_shifted_and_log_total(logits, (self.axis,)), chosen


def precise_log_softmax(x: Tensor, axis: Axes) -> Tensor:
    op = PreciseLogSoftmax(canonical_axes(axis, x.ndim))
    return op.apply(x.astype(widened(x.dtype))).astype(x.dtype)
