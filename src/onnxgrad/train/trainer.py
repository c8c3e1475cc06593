"""The trainer."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from onnxgrad import ops
from onnxgrad.data import Examples, check_count
from onnxgrad.dtypes import F32, F64, Array
from onnxgrad.errors import ArgumentError
from onnxgrad.ir import Graph
from onnxgrad.model import Model
from onnxgrad.names import as_names
from onnxgrad.onnx_io import feeds
from onnxgrad.onnx_io.sharing import sharing_doubts
from onnxgrad.ops import Parameter, Tensor, context
from onnxgrad.optim import AdamW, Optimizer
from onnxgrad.optim.base import check_range
from onnxgrad.plan import Plan
from onnxgrad.runtime import Function
from onnxgrad.runtime.profile import Profile
from onnxgrad.train.objectives import Batch, make_objective
from onnxgrad.train.progress import Progress
from onnxgrad.train.step import Step

Patterns = str | Iterable[str] | None


class Trainer:
    """Trains `model` in place. A step is one native call, and one that fails changes nothing.

    `loss` is "cross_entropy" (the default) or "mse", which compare the model's first output with
    the batch's one entry that is not an input; or a function of one mapping that holds the batch's
    entries and the model's named tensors. `objective(model, batch)`, in its place, may call the
    model as it likes. `train` and `freeze` are globs over the parameters' names.
    """

    def __init__(
        self,
        model: Model,
        loss: str | Callable[[Batch], Any] | None = None,
        optimizer: Optimizer | None = None,
        train: Patterns = None,
        freeze: Patterns = None,
        seed: int | None = 0,
        clip_norm: float | None = None,
        accumulate: int = 1,
        memory_limit: int | None = None,
        *,
        objective: Callable[[Model, Batch], Any] | None = None,
        batch_norm: str | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise ArgumentError(f"a trainer takes a model from og.load, not {type(model).__name__}")
        if not isinstance(optimizer, Optimizer | None):
            raise ArgumentError(
                f"optimizer is one of og.optim's, such as AdamW(1e-3), not {optimizer!r}"
            )
        if batch_norm not in (None, "update", "frozen"):
            raise ArgumentError(f"batch_norm is 'update', 'frozen' or None, not {batch_norm!r}")
        check_count("accumulate", accumulate)
        limit = None if memory_limit is None else int(check_range("memory_limit", memory_limit))
        self.model = model
        chosen = set(model.parameters) if train is None else model.matching(train)
        chosen -= model.matching([x for x in as_names(freeze or ()) if x not in model.frozen])
        #: The model's parameters that are trained.
        self.parameters = {name: x for name, x in model.parameters.items() if name in chosen}
        if doubts := [why for name, why in sharing_doubts(model.network).items() if name in chosen]:
            more = f" ({len(doubts) - 1} more: see onnxgrad inspect)" * (len(doubts) > 1)
            warnings.warn(doubts[0] + more, stacklevel=2)
        self._network = model.network
        self._accumulate, self._waiting, self._epochs = accumulate, 0, 0
        self._step = step = Step(
            make_objective(model, loss, objective),
            optimizer or AdamW(),
            list(self.parameters.values()),
            train is None,
            model,
            Parameter(context.seed_bits(seed), "seed"),
            None if clip_norm is None else check_range("clip_norm", clip_norm),
            batch_norm,
            accumulate > 1,
        )
        compile = partial(
            Function,
            engine=model.engine,
            dynamic=feeds.dynamic_axes(model.network),
            conform=partial(_conformed, model),
        )
        self._update = compile(partial(step, updates=True), memory_limit=limit)
        self._add_up = compile(partial(step, updates=False), memory_limit=limit)
        self._measure = compile(partial(_measure, step))

    @property
    def optimizer(self) -> Optimizer:
        return self._step.optimizer

    def step(self, batch: Mapping[str, Any]) -> float:
        """Train on one batch, and give its loss. Every `accumulate`th call updates the weights."""
        return self._take(batch, self._waiting + 1 == self._accumulate)

    def _take(self, batch: Mapping[str, Any], updates: bool) -> float:
        self._check_unedited()
        self._step.optimizer.refresh()
        loss, _ = (self._update if updates else self._add_up)(batch)
        self._waiting = 0 if updates else self._waiting + 1
        return float(loss)

    def _check_unedited(self) -> None:
        if self.model.network is not self._network:
            raise ArgumentError("the model was edited after this trainer was made: make a new one")

    def plan(self, batch: Mapping[str, Any]) -> Plan:
        """What a step on such a batch launches, and the memory that it takes. Nothing is run."""
        return self._update.plan(batch)

    def graph(self, batch: Mapping[str, Any], after: str | None = None) -> Graph:
        """A step's graph as it was traced, or after the named pass."""
        return self._update.graph(batch, after)

    def profile(self, batch: Mapping[str, Any], steps: int = 5) -> Profile:
        """Take `steps` + 1 real steps on `batch`, and time each launch."""
        check_count("steps", steps)
        self.optimizer.refresh()
        return self._update.profile(batch, steps)

    def fit(
        self,
        data: Mapping[str, Any],
        epochs: int = 1,
        batch_size: int = 32,
        validation: Mapping[str, Any] | None = None,
        *,
        progress: bool | None = None,
    ) -> list[dict[str, float]]:
        """Train on shuffled batches. Gives each epoch's mean "loss" and "validation_*" results.

        Progress is shown on a terminal, unless `progress` says otherwise.
        """
        check_count("epochs", epochs)
        examples = Examples(_conformed(self.model, data))
        if validation is not None:  # A fault in it should not wait for the end of an epoch.
            validation = _conformed(self.model, validation)
            self._measure.graph(next(Examples(validation).batches(batch_size))[0])
        history = []
        with Progress(epochs * examples.batch_count(batch_size), progress) as shown:
            for _ in range(epochs):
                loss = self._epoch(examples, batch_size, shown)
                record = {"epoch": self._epochs, "loss": loss}
                if validation is not None:
                    results = self.evaluate(validation, batch_size)
                    record |= {f"validation_{name}": value for name, value in results.items()}
                history.append(record)
                shown.print("  ".join(f"{name} {value:.4g}" for name, value in record.items()))
        return history

    def _epoch(self, examples: Examples, batch_size: int, shown: Progress) -> float:
        shuffle = [int(self._step.key.storage), self._epochs]
        total = seen = 0.0

        def describe() -> str:
            return f"epoch {self._epochs + 1}  loss {total / seen:.4f}"

        for batch, count in examples.batches(batch_size, shuffle):
            seen += count
            # An epoch's last batch updates, however few have been accumulated.
            loss = self._take(batch, True) if seen == len(examples) else self.step(batch)
            total += count * loss
            shown.advance(describe)
        self._epochs += 1
        return total / seen

    def evaluate(self, data: Mapping[str, Any], batch_size: int = 32) -> dict[str, float]:
        """The mean loss in inference mode, and the accuracy if the loss is "cross_entropy"."""
        self._check_unedited()
        totals: dict[str, float] = {}
        targets = 0
        for batch, _ in Examples(_conformed(self.model, data)).batches(batch_size):
            count, means = self._measure(batch)
            targets += int(count)
            for name, mean in means.items():
                totals[name] = totals.get(name, 0) + int(count) * float(mean)
        return {name: total / targets for name, total in totals.items()}


def _conformed(model: Model, batch: Mapping[str, Any]) -> dict[str, Array]:
    """Float64 targets become float32, unless the model's outputs are float64."""
    wide = any(port.dtype == F64 for port in model.network.outputs.values())
    return {
        name: x if name in model.network.inputs or wide or x.dtype != F64 else x.astype(F32)
        for name, x in model.conformed(batch).items()
    }


def _measure(step: Step, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    with context.setting(context.mode, context.Mode(training=False)):
        loss, count, metrics = step.objective(batch)
    return ops.tensor(count), {"loss": loss, **metrics}
