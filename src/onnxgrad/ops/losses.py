"""Losses. None of them broadcasts a prediction against a target."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import FLOATS, I64, widened
from onnxgrad.errors import DTypeError, ShapeError
from onnxgrad.ir import TensorType
from onnxgrad.ops import context
from onnxgrad.ops.base import Composite, Gradients, canonical_axis, replaced
from onnxgrad.ops.indexing import subject_of
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.leaves import as_tensor
from onnxgrad.ops.normalization import shifted_and_log_total
from onnxgrad.ops.promotion import promote


@dataclass(frozen=True)
class CrossEntropy(Composite):
    """Minus the log-probability of each label. Labels and result keep the class axis, as 1."""

    axis: int

    def infer(self, logits: TensorType, labels: TensorType) -> TensorType:
        return logits.with_shape(labels.shape)

    def _parts(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        chosen = ops.positions(logits.shape, self.axis) == labels
        return *shifted_and_log_total(logits, (self.axis,)), chosen

    def decompose(self, logits: Tensor, labels: Tensor) -> Tensor:
        shifted, log_total, chosen = self._parts(logits, labels)
        return log_total - ops.where(chosen, shifted, 0).sum(self.axis, keepdims=True)

    def vjp(self, dy: Tensor, y: Tensor, logits: Tensor, labels: Tensor) -> Gradients:
        shifted, log_total, chosen = self._parts(logits, labels)
        return dy * (ops.exp(shifted - log_total) - chosen), None


def class_axis(logits: Tensor, labels: Tensor, axis: int | None = None) -> int:
    """The axis of `logits` whose removal gives the labels' shape."""
    axes = range(logits.ndim) if axis is None else [canonical_axis(axis, logits.ndim)]
    fitting = [index for index in axes if replaced(logits.shape, index) == labels.shape]
    if len(fitting) > 1 and labels.ndim > 0:
        fitting = [index for index in fitting if index > 0]  # The first axis is the batch.
    if len(fitting) == 1:
        return fitting[0]
    pair = f"{subject_of(labels)}the labels are {labels.type} and the logits {logits.type}"
    if fitting:
        raise ShapeError(f"{pair}: any of the axes {fitting} could hold the classes, so pass axis=")
    raise ShapeError(f"{pair}: labels need the logits' shape without the class axis")


def _count(targets: Tensor) -> None:
    if (recording := context.trace.get()) is not None:
        recording.targets.append(targets.size)


def cross_entropy(logits: Any, labels: Any, axis: int | None = None) -> Tensor:
    """The mean cross-entropy of unnormalised `logits` against integer class `labels`."""
    (logits,), labels = promote(logits, floating=True), as_tensor(labels)
    subject = subject_of(labels)
    _count(labels)
    if labels.dtype in FLOATS:
        raise DTypeError(f"{subject}class labels must be integers, not {labels.dtype}")
    axis = class_axis(logits, labels, axis)
    classes = logits.shape[axis]
    labels = ops.expand_dims(labels.astype(I64), axis)
    complaint = "the label {value} is out of range for {bound} classes"
    labels = ops.require(labels, (labels >= 0) & (labels < classes), complaint, classes, subject)
    return CrossEntropy(axis).apply(logits.astype(widened(logits.dtype)), labels).mean()


def mse(prediction: Any, target: Any) -> Tensor:
    """The mean squared error."""
    (prediction,), target = promote(prediction, floating=True), as_tensor(target)
    if prediction.shape != target.shape:
        raise ShapeError(
            f"{subject_of(target)}the target is {target.type} and the prediction "
            f"{prediction.type}: they need the same shape"
        )
    _count(target)
    dtype = widened(prediction.dtype)
    error = prediction.astype(dtype) - target.astype(dtype)
    return ops.mean(error * error)
