"""A trainer's step as a plain function of tensors, for export."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from onnxgrad import distributed
from onnxgrad.dtypes import Array
from onnxgrad.errors import UnsupportedError
from onnxgrad.ops import Tensor
from onnxgrad.train.named import Batch
from onnxgrad.train.trainer import Trainer


def standalone_step(
    trainer: Trainer, batch: Mapping[str, Any]
) -> tuple[Callable[[Batch], dict[str, Tensor]], dict[str, Array]]:
    """The function, and the batch as it takes it. What Python does between steps is refused."""
    stepper, optimizer = trainer._stepper, trainer.optimizer
    stepper.check_current()
    if distributed.size() > 1:
        raise UnsupportedError("an exported step is one process's: export it outside the MPI job")
    if stepper.step.accumulate > 1:
        raise UnsupportedError("an exported step updates at every run, so accumulate must be 1")
    if any(callable(x.get("lr")) for x in (optimizer.settings, *(optimizer.groups or {}).values())):
        raise UnsupportedError(
            "a schedule is Python, and cannot be exported; give the optimizer a number, and feed "
            "the file's input 'learning rate' at each step"
        )
    optimizer.refresh()

    def step(given: Batch) -> dict[str, Tensor]:
        report, *rows = stepper.step(given, updates=True)
        if rows:
            raise UnsupportedError("an exported step updates whole tables, so sparse must be False")
        for _, rate in optimizer.rules(stepper.members.matchable).values():
            rate.assign(rate)  # That makes it an input, which a caller may feed.
        return {"loss": report[0], "gradient_norm": report[2]}

    return step, stepper.model.conformed(batch)
