"""Classification losses. Scores are [batch, classes, ...], and labels lack the class axis."""

from collections.abc import Callable

from onnxgrad import ops
from onnxgrad.dtypes import I64, INTEGERS, widened
from onnxgrad.errors import DTypeError, ShapeError
from onnxgrad.onnx_io.definitions.operands import choice
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.ops import Tensor
from onnxgrad.ops.indexing import subject_of
from onnxgrad.ops.losses import CrossEntropy


def _loss(
    of_labels: Callable[[Tensor, Tensor], Tensor],
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    reduction: str,
    ignore_index: int | None,
) -> Tensor:
    """`of_labels(scores, labels)` gives the plain losses. There both keep the class axis, as 1."""
    ops.class_axis(scores, labels, 1)
    subject, classes, wide = subject_of(labels), scores.shape[1], widened(scores.dtype)
    if labels.dtype not in INTEGERS:
        raise DTypeError(f"{subject}class labels must be integers, not {labels.dtype}")
    if classes == 0 or (weights is not None and weights.shape != (classes,)):
        raise ShapeError(f"{scores.type} needs classes, and one weight for each if there are any")
    labels = labels.astype(I64)
    counted = ops.ones(labels.shape, bool) if ignore_index is None else labels != ignore_index
    labels = ops.where(counted, labels, 0)
    complaint = "the label {value} is out of range for {bound} classes"
    labels = ops.require(labels, (labels >= 0) & (labels < classes), complaint, classes, subject)
    weight = ops.literal(1, wide) if weights is None else ops.take(weights, labels).astype(wide)
    plain = of_labels(scores.astype(wide), ops.expand_dims(labels, 1)).squeeze(1)
    losses = ops.where(counted, plain, 0) * weight
    if choice("reduction", reduction, "none", "sum", "mean") != "none":
        losses = losses.sum()
    if reduction == "mean":
        losses /= ops.where(counted, weight, 0).sum()
    return losses.astype(scores.dtype)


@onnx_op("NegativeLogLikelihoodLoss", 12, fixed=[1, 2])
def negative_log_likelihood(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> Tensor:
    def negated(scores: Tensor, labels: Tensor) -> Tensor:
        return -ops.Gather(1).apply(scores, labels)

    return _loss(negated, scores, labels, weights, reduction, ignore_index)


@onnx_op("SoftmaxCrossEntropyLoss", 12, fixed=[1, 2])
def softmax_cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> tuple[Tensor, Tensor]:
    loss = _loss(CrossEntropy(1).apply, scores, labels, weights, reduction, ignore_index)
    return loss, ops.log_softmax(scores, 1)
