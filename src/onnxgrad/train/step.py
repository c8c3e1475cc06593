"""One training step as tensor code: forward, backward, checks, and the update."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import F64, U64
from onnxgrad.errors import ArgumentError, InputError, NonFiniteError
from onnxgrad.ir import located
from onnxgrad.model import Model
from onnxgrad.names import listed
from onnxgrad.ops import Parameter, Tensor, context
from onnxgrad.optim import Optimizer
from onnxgrad.train.objectives import Batch, Objective, tensors_of
from onnxgrad.transforms import backward

Gradients = Mapping[Parameter, Tensor]


@dataclass
class Step:
    objective: Objective
    optimizer: Optimizer
    trained: list[Parameter]
    #: Whether parameters that belong to no model are trained too, if the objective reads them.
    trains_others: bool
    model: Model
    key: Parameter
    clip_norm: float | None
    batch_norm: str | None
    accumulates: bool
    batches: Parameter = field(default_factory=lambda: Parameter(np.zeros((), U64), "batches"))
    pending: Parameter = field(default_factory=lambda: Parameter(np.zeros((), F64), "targets"))
    sums: dict[Parameter, Parameter] = field(default_factory=dict)

    def __call__(self, batch: Batch, updates: bool) -> list[Tensor]:
        """The loss and the gradient's norm. Unless it `updates`, the gradient is only added up."""
        recording = context.trace.get()
        assert recording is not None
        if {x.size == 0 for x in tensors_of(batch) if x.shape} == {True}:
            raise InputError("the batch is empty")
        keys = context.KeyStream(ops.fold_in(self.key, self.batches))
        with context.setting(context.mode, context.Mode(True, keys, self.batch_norm, self.model)):
            loss, count, _ = self.objective(batch)
        loss, gradients = self._differentiate(loss, recording)
        if self.accumulates:
            gradients = self._accumulate(gradients, ops.tensor(count, F64), updates)
        with located("the check before the update"):
            loss = _finite(loss, "the loss")
            norm = _finite(_norm(gradients.values()), "the gradient's norm")
        with located("the optimizer"):
            self.batches.assign(self.batches + 1)
            if updates:
                self.optimizer.apply(self._clipped(gradients, norm))
        return [loss, norm]

    def _differentiate(self, loss: Tensor, recording: context.Trace) -> tuple[Tensor, Gradients]:
        trained = dict.fromkeys(self.trained)
        if self.trains_others:
            trained |= {x: None for x in recording.reads if x.trains}
        wrt = [Tensor(recording.reads.get(x) or x.value) for x in trained]
        (loss,), found = backward([loss], [ops.ones_like(loss)], wrt)
        pairs = list(zip(trained, found, strict=True))
        if all(gradient is None for _, gradient in pairs):
            raise ArgumentError("the loss depends on none of the parameters that are to be trained")
        if unreached := [x.name for x, gradient in pairs if gradient is None]:
            message = f"the loss does not reach {listed(unreached)}; left untouched"
            warnings.warn(message, stacklevel=2)
        # The optimizer then works in the weights' own layout, whatever the gradients' was.
        return loss, {x: ops.contiguous(gradient) for x, gradient in pairs if gradient is not None}

    def _accumulate(self, gradients: Gradients, count: Tensor, updates: bool) -> Gradients:
        """The mean gradient over all targets since the last update."""
        total = self.pending + count
        means = {}
        for x, gradient in gradients.items():
            if x not in self.sums:
                self.sums[x] = Parameter(np.zeros_like(x.storage), f"{x.name}/gradient")
            so_far = self.sums[x]
            means[x] = so_far + (gradient - so_far) * (count / total).astype(x.dtype)
            so_far.assign(ops.zeros_like(x) if updates else means[x])
        self.pending.assign(ops.zeros_like(total) if updates else total)
        return means

    def _clipped(self, gradients: Gradients, norm: Tensor) -> Gradients:
        if self.clip_norm is None:
            return gradients
        factor = ops.minimum(self.clip_norm / (norm + 1e-6), 1)
        return {x: gradient * factor.astype(x.dtype) for x, gradient in gradients.items()}


def _norm(gradients: Iterable[Tensor]) -> Tensor:
    return ops.sqrt(ops.stack([(x * x).sum() for x in gradients]).sum())


def _finite(x: Tensor, subject: str) -> Tensor:
    complaint = " is {value}, so the step was not taken"
    return ops.require(x, ops.isfinite(x), complaint, subject=subject, error=NonFiniteError)
