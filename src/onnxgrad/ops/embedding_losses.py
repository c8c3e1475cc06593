"""Losses that pull vectors together or push them apart. The last axis holds each vector."""

from __future__ import annotations

from numbers import Real
from typing import Any

from onnxgrad import ops
from onnxgrad.errors import ArgumentError, ShapeError
from onnxgrad.ops import context
from onnxgrad.ops.class_losses import Labels
from onnxgrad.ops.collectives import current_division, division, join_ranks
from onnxgrad.ops.indexing import subject_of
from onnxgrad.ops.lazy import Tensor
from onnxgrad.ops.leaves import as_tensor
from onnxgrad.ops.losses import paired, reduced
from onnxgrad.ranges import check_positive


def _unit(x: Tensor) -> Tensor:
    return x / ops.sqrt((x * x).sum(-1, keepdims=True) + 1e-12)


def cosine_loss(
    a: Any, b: Any, similar: Any = None, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    """One less the cosine of each pair.

    `similar` has a 1 for each such pair. For a 0 or a -1, the loss is the cosine above `margin`.
    """
    if not isinstance(margin, Real) or not -1 <= float(margin) <= 1:
        raise ArgumentError(f"margin is a cosine, from -1 to 1, not {margin!r}")
    a, b = paired(a, b)
    cosines = (_unit(a) * _unit(b)).sum(-1)
    if similar is None:
        return reduced(1 - cosines, reduction)
    subject = subject_of(as_tensor(similar))
    cosines, marks = paired(cosines, similar)
    complaint = "a pair is marked 1 if it is similar, and else 0 or -1, not {value}"
    marks = ops.require(marks, (abs(marks) == 1) | (marks == 0), complaint, 0, subject)
    return reduced(ops.where(marks > 0, 1 - cosines, ops.relu(cosines - margin)), reduction)


def contrastive_loss(
    a: Any, b: Any, temperature: Any = 0.05, *, symmetric: bool = True, reduction: str = "mean"
) -> Tensor:
    """InfoNCE: each row of `a` must pick its own row of `b` from the batch, by cosine.

    If `symmetric`, each row of `b` picks too. `temperature` may be a tensor that is learned.
    """
    a, b = paired(a, b)
    if a.ndim != 2:
        raise ShapeError(f"a contrastive loss takes a vector for each example, not {a.type}")
    if not isinstance(temperature, Tensor):
        temperature = check_positive("temperature", temperature)
    if current_division() is not None:  # Every rank takes the whole batch's loss.
        a, b = join_ranks(a), join_ranks(b)
        with context.setting(division, None):
            return contrastive_loss(a, b, temperature, symmetric=symmetric, reduction=reduction)
    scores = _unit(a) @ _unit(b).T / temperature
    own = Labels.of(scores, ops.arange(a.shape[0]), 1, None, None)
    own.report(scores)
    losses = own.cross_entropies(scores)
    if symmetric:
        losses = (losses + own.cross_entropies(scores.T)) / 2
    return reduced(losses.squeeze(1), reduction)
