"""The losses that have names. Each finds its own operands in the model and the batch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import FLOATS
from onnxgrad.errors import InputError, ShapeError
from onnxgrad.ir import same
from onnxgrad.names import listed
from onnxgrad.ops import Tensor
from onnxgrad.ops.class_losses import IGNORED, Labels
from onnxgrad.ops.logits import Ending, logits_behind
from onnxgrad.ops.losses import as_scores
from onnxgrad.train.ctc import ctc_loss
from onnxgrad.train.named import Named


def _prediction(named: Named) -> Tensor:
    """The first output of floats. Some classifiers give their chosen label before their scores."""
    outputs = [named.tensors[name] for name in named.outputs]
    for y in outputs:
        if isinstance(y, Tensor) and y.dtype in FLOATS:
            return y
    raise InputError(
        f"none of the model's outputs ({listed(named.outputs)}) is a tensor of floats; "
        "give a loss function that names the tensor to train"
    )


def _operands(named: Named, *optional: str) -> tuple[Tensor, Tensor]:
    targets = [x for name, x in named.others.items() if name not in optional]
    if len(targets) != 1:
        raise InputError(
            "a loss that is given by name needs exactly one entry of the batch that is not a "
            f"model input, as its target; the batch has {listed(named.others)}"
        )
    y, (target,) = _prediction(named), targets
    # A file that was exported for one example may squeeze it away.
    lacks = not same(y.shape[:1], target.shape[:1]) and target.shape[:1] == (1,) != y.shape[:1]
    return y[None] if lacks else y, target


def _plain(loss: Callable[[Any, Any], Tensor], named: Named) -> Tensor:
    return loss(*_operands(named))


def _class_axis(named: Named, y: Tensor, labels: Tensor) -> int:
    axis = ops.class_axis(y, labels)
    if axis == 0 and labels.ndim:
        raise ShapeError(
            f"{listed(named.others)} is {labels.type} and the logits are {y.type}: "
            "it needs a row each"
        )
    return axis


def _over_classes(loss: Callable[..., Tensor], named: Named) -> Tensor:
    y, target = _operands(named)
    axis = None if target.ndim == y.ndim else _class_axis(named, y, target)
    is_single = y.shape[1:] in ((), (1,)) if axis is None else y.shape[axis] == 1
    # A softmax over one logit is always 1, and one over sigmoids' logits leaves their level adrift.
    if is_single or logits_behind(y)[1] is Ending.SIGMOID:
        return _yes_or_no(named)
    return loss(y, target, axis)


def _binary(named: Named) -> Tensor:
    y, _ = _operands(named)
    is_softmax = logits_behind(y)[1] in (Ending.SOFTMAX, Ending.LOG_SOFTMAX)
    return _over_classes(ops.cross_entropy, named) if is_softmax else _yes_or_no(named)


def _yes_or_no(named: Named) -> Tensor:
    y, target = _operands(named)
    if target.ndim == y.ndim:
        return ops.binary_cross_entropy(y, target)
    axis = _class_axis(named, y, target)
    if y.shape[axis] == 1:
        return ops.binary_cross_entropy(y.squeeze(axis), target)
    labels = Labels.of(as_scores(y), target, axis, None, None)  # Each class against the rest.
    labels.report(logits_behind(y)[0])
    return ops.binary_cross_entropy(y, ops.positions(y.shape, axis) == labels.classes)


def _ctc(named: Named) -> Tensor:
    counts = "frame_counts", "label_counts"
    return ctc_loss(*_operands(named, *counts), *map(named.others.get, counts))


def _next_token(named: Named) -> Tensor:
    batch = named.batch
    inputs = [name for name in batch if name not in named.others and name != "attention_mask"]
    if "input_ids" not in batch and len(inputs) != 1:
        raise InputError(f"the loss 'next_token' needs 'input_ids'; the batch has {listed(batch)}")
    tokens = batch["input_ids" if "input_ids" in batch else inputs[0]]
    if unknown := [name for name in named.others if name not in ("attention_mask", "labels")]:
        raise InputError(
            f"the loss 'next_token' has no use for {listed(unknown)}: it predicts the tokens "
            f"themselves, or 'labels' that are the tokens with {IGNORED} for those to leave out"
        )
    mask = batch.get("attention_mask")
    if mask is not None and mask.ndim == tokens.ndim > 0 and mask.shape[-1] > tokens.shape[-1]:
        mask = mask[..., mask.shape[-1] - tokens.shape[-1] :]  # It covers a cache too.
    return ops.next_token_loss(_prediction(named), batch.get("labels", tokens), mask)


LOSSES: dict[str, Callable[[Named], Tensor]] = {
    "cross_entropy": partial(_over_classes, ops.cross_entropy),
    "nll": partial(_over_classes, ops.nll),
    "binary_cross_entropy": _binary,
    "mse": partial(_plain, ops.mse),
    "l1": partial(_plain, ops.l1),
    "huber": partial(_plain, ops.huber),
    "kl_divergence": partial(_plain, ops.kl_divergence),
    "cosine": partial(_plain, ops.cosine_loss),
    "contrastive": partial(_plain, ops.contrastive_loss),
    "ctc": _ctc,
    "next_token": _next_token,
}
