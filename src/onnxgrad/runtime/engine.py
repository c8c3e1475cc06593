"""Where plans run: a target, a number of threads, and one arena that all its plans share."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterable
from contextvars import ContextVar
from functools import cache
from typing import Self

import numpy as np

from onnxgrad.codegen import select_target
from onnxgrad.dtypes import U8, Array, DType
from onnxgrad.errors import ArgumentError, MemoryLimitError
from onnxgrad.ops.parameter import aligned_empty
from onnxgrad.passes.pipeline import optional_passes
from onnxgrad.runtime.workers import default_threads

_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__
#: Smaller results are not worth the time that it takes to align them.
_ALIGN_FROM = 1 << 16


def address_of(array: Array) -> int:
    """`array.ctypes.data`, ten times quicker: the first field of NumPy's C struct."""
    return _pointer_at(id(array) + _DATA_FIELD).value


class Engine:
    """Lazy tensors that are read inside `with Engine(...):` are computed on it.

    `disable` names passes to switch off. With `debug`, a NaN in a result raises an error that names
    the first op to have made one.
    """

    def __init__(
        self,
        threads: int | None = None,
        target: str | None = None,
        disable: Iterable[str] = (),
        debug: bool = False,
    ) -> None:
        if threads is not None and not (isinstance(threads, int | np.integer) and threads > 0):
            raise ArgumentError(f"threads is a positive integer or None, not {threads!r}")
        self.threads = default_threads() if threads is None else int(threads)
        self.target = select_target(target)
        self.debug = debug
        self.disabled = optional_passes(disable) | ({"fuse"} if debug else set())
        self.lock = threading.Lock()
        self.arena = np.empty(0, U8)

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    def allocate(self, shape: tuple[int, ...], dtype: DType, size: int) -> Array:
        """Memory for the arena or for a result."""
        try:
            return np.empty(shape, dtype) if size < _ALIGN_FROM else aligned_empty(shape, dtype)
        except (MemoryError, ValueError):
            raise MemoryLimitError(
                f"the {size:,} bytes that this call needs are not to be had"
            ) from None

    def reserve(self, size: int) -> int:
        """The address of an arena of at least `size` bytes. The caller holds the lock."""
        if self.arena.size < size:
            self.arena = np.empty(0, U8)  # The old one goes first.
            size = max(size, _ALIGN_FROM)
            self.arena = self.allocate((size,), U8, size)
        return address_of(self.arena)


_entered: ContextVar[tuple[Engine, ...]] = ContextVar("engines", default=())
_default = cache(Engine)


def current_engine() -> Engine:
    entered = _entered.get()
    return entered[-1] if entered else _default()
