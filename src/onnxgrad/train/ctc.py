"""Connectionist temporal classification (Graves et al., 2006). It needs `scan`, so it is no op."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import FLOATS, I64
from onnxgrad.errors import ArgumentError, DTypeError, ShapeError
from onnxgrad.ir import Extent
from onnxgrad.ops import Tensor
from onnxgrad.ops.indexing import subject_of
from onnxgrad.ops.logits import logits_behind
from onnxgrad.ops.losses import as_scores, reduced
from onnxgrad.transforms import scan

#: The logarithm of no probability. It is finite, so that differences of it are no NaN.
_NEVER = -1e30


def ctc_loss(
    logits: Any,
    labels: Any,
    frame_counts: Any = None,
    label_counts: Any = None,
    *,
    blank: int = 0,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability of each row of `labels`, over all its alignments with the frames.

    `logits` are [batch, frames, classes], and `labels` [batch, length]. Without `label_counts`, a
    row ends at its first negative label. The mean divides each row's loss by its length.
    """
    (logits, _), labels = logits_behind(as_scores(logits)), ops.as_tensor(labels)
    if logits.ndim != 3 or labels.ndim != 2 or labels.shape[0] != logits.shape[0]:
        raise ShapeError(
            f"{subject_of(labels)}CTC takes logits of [batch, frames, classes] and labels of "
            f"[batch, length], not {logits.type} and {labels.type}"
        )
    batch, frames, classes = logits.shape
    if not isinstance(blank, Integral) or not 0 <= int(blank) < classes:
        raise ArgumentError(f"blank is one of the {classes} classes, not {blank!r}")
    frame_counts = _counts("frame_counts", frame_counts, batch, frames)
    labels, lengths = _checked(labels, label_counts, frame_counts, classes, blank)
    # The states: a blank before each label, and one after the last.
    blanks = ops.full(labels.shape, blank, I64)
    states = ops.pad(ops.stack([blanks, labels], 2).reshape(batch, -1), [(0, 0), (0, 1)], blank)
    may_skip = (states != blank) & (states != _shifted(states, 2, blank))
    emitted = ops.take_along_axis(ops.log_softmax(logits), states[:, None], 2).swapaxes(0, 1)

    def advance(before: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        emission, time = frame
        skipping = ops.where(may_skip, _shifted(before, 2, _NEVER), _NEVER)
        after = _log_of_sum(before, _shifted(before, 1, _NEVER), skipping) + emission
        return ops.where(time < frame_counts, after, before), None

    places = ops.positions(states.shape, 1)
    start = ops.where(places == 0, ops.zeros((), logits.dtype), _NEVER)
    final, _ = scan(advance, start, (ops.maximum(emitted, _NEVER), ops.arange(frames)))
    ends = [ops.where(places == 2 * lengths - back, final, _NEVER).max(1) for back in (0, 1)]
    losses = -_log_of_sum(*ends)
    if reduction == "mean":
        losses /= ops.maximum(lengths[:, 0], 1).astype(losses.dtype)
    return reduced(losses, reduction)


def _counts(name: str, given: Any, batch: Extent, most: Extent) -> Tensor:
    """As a column."""
    counts = ops.full((batch,), most, I64) if given is None else ops.as_tensor(given)
    if counts.dtype in FLOATS or counts.shape != (batch,):
        raise ShapeError(f"{name} is an integer for each of {batch} examples, not {counts.type}")
    counts = counts.astype(I64)[:, None]
    complaint = name + " holds {value}, which is not from 0 to {bound}"
    return ops.require(counts, (counts >= 0) & (counts <= most), complaint, most)


def _checked(
    labels: Tensor, label_counts: Any, frame_counts: Tensor, classes: Extent, blank: int
) -> tuple[Tensor, Tensor]:
    """The labels with blanks for padding, and each row's length."""
    subject, (batch, longest) = subject_of(labels), labels.shape
    if labels.dtype in FLOATS:
        raise DTypeError(f"{subject}labels must be integers, not {labels.dtype}")
    labels, places = labels.astype(I64), ops.positions(labels.shape, 1)
    if label_counts is None:
        label_counts = (labels >= 0).sum(1)
    lengths = _counts("label_counts", label_counts, batch, longest)
    padding = places >= lengths
    labels = ops.where(padding, blank, labels)
    complaint = (
        "the label {value} is the blank, or out of range for {bound} classes; "
        "pad the end of a row with -100"
    )
    valid = padding | ((labels >= 0) & (labels < classes) & (labels != blank))
    labels = ops.require(labels, valid, complaint, classes, subject)
    needed = lengths + (~padding & (labels == _shifted(labels, 1, blank))).sum(1, keepdims=True)
    complaint = "a row of {value} labels cannot be aligned with its frames, which are too few"
    return labels, ops.require(lengths, needed <= frame_counts, complaint, 0, subject)


def _shifted(x: Tensor, by: int, fill: float) -> Tensor:
    return ops.pad(x, [(0, 0), (by, 0)], fill)[:, : x.shape[1]]


def _log_of_sum(first: Tensor, *others: Tensor) -> Tensor:
    peak = first
    for x in others:
        peak = ops.maximum(peak, x)
    peak = ops.stop_gradient(peak)
    return peak + ops.log(sum((ops.exp(x - peak) for x in others), ops.exp(first - peak)))
