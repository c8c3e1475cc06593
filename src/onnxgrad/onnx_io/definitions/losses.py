"""Classification losses. Scores are [batch, classes, ...], and labels lack the class axis."""

from collections.abc import Callable

from onnxgrad import ops
from onnxgrad.onnx_io.definitions.operands import choice
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.ops import Tensor
from onnxgrad.ops.class_losses import Labels
from onnxgrad.ops.losses import as_scores


def _loss(
    of_labels: Callable[[Labels, Tensor], Tensor],
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    reduction: str,
    ignore_index: int | None,
) -> Tensor:
    wide = as_scores(scores)
    checked = Labels.of(wide, labels, 1, weights, ignore_index)
    losses = of_labels(checked, wide).squeeze(1)
    if choice("reduction", reduction, "none", "sum", "mean") != "none":
        losses = losses.sum()
    if reduction == "mean":
        losses /= checked.shares.sum()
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
    return _loss(Labels.negated, scores, labels, weights, reduction, ignore_index)


@onnx_op("SoftmaxCrossEntropyLoss", 12, fixed=[1, 2])
def softmax_cross_entropy(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> tuple[Tensor, Tensor]:
    loss = _loss(Labels.cross_entropies, scores, labels, weights, reduction, ignore_index)
    return loss, ops.log_softmax(scores, 1)
