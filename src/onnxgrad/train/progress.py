"""The progress bar of `fit`, on standard error."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from typing import Self

_REFRESH_SECONDS = 0.1


class Progress:
    def __init__(self, epochs: int, batches: int, show: bool | None) -> None:
        self._epochs, self._batches = epochs, batches
        self._done, self._due = 0, 0.0
        self._bar = None
        if sys.stderr.isatty() if show is None else show:
            from rich import console, progress  # Slow to import, and most steps need no bar.

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}"),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                console=console.Console(stderr=True, highlight=False),
                auto_refresh=False,  # Its thread would take a core from the workers.
            )
            self._task = self._bar.add_task("compiling", total=epochs * batches)

    def __enter__(self) -> Self:
        if self._bar is not None:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.update(self._task, completed=self._done)
            self._bar.stop()

    def advance(self, loss: float) -> None:
        self._done += 1
        if self._bar is not None and (
            time.monotonic() > self._due or not self._done % self._batches
        ):
            self._due = time.monotonic() + _REFRESH_SECONDS
            text = f"epoch {(self._done - 1) // self._batches + 1}/{self._epochs}  loss {loss:.4f}"
            self._bar.update(self._task, completed=self._done, description=text, refresh=True)

    def finish_epoch(self, record: Mapping[str, float]) -> None:
        if self._bar is not None:
            parts = [f"{name.replace('_', ' ')} {value:.4g}" for name, value in record.items()]
            self._bar.console.print("  ".join(parts))
