"""Where plans run: a target, a number of threads, and one arena that all its plans share."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence

import numpy as np

from onnxgrad.codegen import select_target
from onnxgrad.dtypes import I64, U8, Array, DType
from onnxgrad.errors import ArgumentError, MemoryLimitError
from onnxgrad.kernels import slots
from onnxgrad.ops.parameter import aligned_empty
from onnxgrad.plan import Plan
from onnxgrad.runtime.workers import default_threads, team

_pointer_at = ctypes.c_size_t.from_address
_DATA_FIELD = object.__basicsize__
_Observer = ctypes.CFUNCTYPE(None, ctypes.c_int64)
#: Smaller results are not worth the time that it takes to align them.
_ALIGN_FROM = 1 << 16


def address_of(array: Array) -> int:
    """`array.ctypes.data`, ten times quicker: the first field of NumPy's C struct."""
    return _pointer_at(id(array) + _DATA_FIELD).value


class Engine:
    def __init__(self, threads: int | None = None, target: str | None = None) -> None:
        if threads is not None and not (isinstance(threads, int | np.integer) and threads > 0):
            raise ArgumentError(f"threads is a positive integer or None, not {threads!r}")
        self.threads = default_threads() if threads is None else int(threads)
        self.target = select_target(target)
        self.lock = threading.Lock()
        self.arena = np.empty(0, U8)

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


class Executable:
    """A plan that is ready to run. Its last inputs may be bound once and for all."""

    def __init__(self, plan: Plan, engine: Engine, bound: Sequence[Array] = ()) -> None:
        self._engine = engine
        self._table = plan.encode()
        self._bound = bound
        self._arena_bytes, self._peak_bytes = plan.arena_bytes, plan.peak_bytes
        self._outputs = [(y.shape, y.dtype, y.buffer.size) for y in plan.outputs]
        self._first_output = slots.FIRST_FREE + len(plan.inputs)
        self._threads = plan.threads if any(step.tiles > 1 for step in plan.steps) else 1
        self.bases = np.zeros(plan.slots, I64)
        self.bases[slots.SCRATCH_STRIDE] = plan.scratch_bytes
        self.bases[self._first_output - len(bound) : self._first_output] = list(
            map(address_of, bound)
        )
        self._words = self.bases.data
        entries = self._table.entries
        self._call = address_of(entries), address_of(self.bases), len(entries)

    def __call__(
        self, arrays: Sequence[Array], observer: Callable[[int], None] | None = None
    ) -> list[Array]:
        """Run on row-major arrays of the plan's types. `observer` is called after each launch."""
        engine, words = self._engine, self._words
        outputs = [engine.allocate(*output) for output in self._outputs]
        callback = observer and _Observer(observer)
        with engine.lock:
            words[slots.ARENA] = arena = engine.reserve(self._peak_bytes)
            words[slots.SCRATCH] = arena + self._arena_bytes
            words[slots.FAULT] = 0
            words[slots.OBSERVER] = (callback and ctypes.cast(callback, ctypes.c_void_p).value) or 0
            for slot, array in enumerate(arrays, slots.FIRST_FREE):
                words[slot] = address_of(array)
            for slot, array in enumerate(outputs, self._first_output):
                words[slot] = address_of(array)
            if self._threads == 1:
                team(1).run_alone(*self._call)
            else:
                team(self._threads).run(*self._call)
            if words[slots.FAULT]:
                check = self._table.checks[words[slots.FAULT] - 1]
                error = check.op.failure(self.bases[slots.FAULT_VALUE :].view(check.dtype)[0])
                raise type(error)(f"{error} (at {check.origin})")
        return outputs
