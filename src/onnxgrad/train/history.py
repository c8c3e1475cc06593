"""What a run has measured."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

from onnxgrad.errors import ArgumentError
from onnxgrad.names import near
from onnxgrad.train.curve import draw

#: A line of the log.
Event: TypeAlias = dict[str, Any]
_NOT_RESULTS = "event", "step", "seconds"


class History(list[dict[str, float]]):
    """A dictionary of results for each epoch. A notebook shows it as a loss curve."""

    def __init__(self, events: list[Event], monitor: str | None) -> None:
        #: The log's lines, those within an epoch included.
        self.events = events
        #: The first of the epochs that validated best, if any did.
        self.best: dict[str, float] | None = None
        self._monitor = monitor
        for event in events:
            if event["event"] == "epoch":
                self.add(event)

    def add(self, event: Event) -> None:
        self.append(record := {name: x for name, x in event.items() if name not in _NOT_RESULTS})
        if math.isfinite(record.get("validation_loss", math.nan)):
            self.best = min(self.best or record, record, key=self._rank)

    def _rank(self, record: dict[str, float]) -> tuple[float, float]:
        accuracy = 0 if self._monitor == "loss" else record.get("validation_accuracy", 0)
        return -accuracy, record["validation_loss"]

    @property
    def epochs_since_best(self) -> int:
        return len(self) if self.best is None else int(self[-1]["epoch"] - self.best["epoch"])

    def svg(self) -> str:
        """The loss curve."""
        return draw(self.events, self.best)

    _repr_svg_ = svg


def check_monitor(monitor: object, measured: list[str]) -> None:
    if monitor is not None and monitor not in measured:
        raise ArgumentError(f"there is no result {monitor!r} to monitor; {near(monitor, measured)}")
