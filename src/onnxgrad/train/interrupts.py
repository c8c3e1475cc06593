"""Putting off Ctrl-C and SIGTERM until a step has ended."""

from __future__ import annotations

import signal
import threading
from typing import Any, Self


class Interrupts:
    """Inside the block, the first signal is only noted, and it is raised again at the end.

    A second one gets through at once.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._handlers: dict[int, Any] = {}
        self.noted: int | None = None
        self.insisted = False

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM) if self._enabled else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handlers[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, _: object) -> None:
        self.insisted, self.noted = self.noted is not None, number
        if self.insisted:
            raise KeyboardInterrupt

    def check(self) -> None:
        if self.noted is not None:
            raise KeyboardInterrupt

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        is_raised = (
            kind is not None and self._handlers.get(self.noted or 0) is signal.default_int_handler
        )
        if self.noted is not None and kind in (None, KeyboardInterrupt) and not is_raised:
            signal.raise_signal(self.noted)
