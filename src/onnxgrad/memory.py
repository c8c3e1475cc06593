"""Host memory for weights, arenas and results."""

import ctypes
import math
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from onnxgrad.dtypes import U8, Array, DType

ALIGNMENT = 64
pointer_at = ctypes.c_size_t.from_address
DATA_FIELD = object.__basicsize__


def address_of(array: Array) -> int:
    """`array.ctypes.data`, ten times quicker: the first field of NumPy's C struct."""
    return pointer_at(id(array) + DATA_FIELD).value


def aligned_zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """An array that starts on a cache line. A large one costs nothing until it is touched."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + ALIGNMENT, U8)
    start = -address_of(raw) % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


class Recycler:
    """Reuses the memory of results that their owner has dropped.

    The system takes large blocks back when they are freed, and faulting them in again can take
    longer than the kernel that fills them.
    """

    LARGEST = 64 << 20

    def __init__(self) -> None:
        self._spares: dict[int, deque[Array]] = {}

    def array(self, shape: tuple[int, ...], dtype: DType, size: int) -> Array:
        if size > self.LARGEST:
            return aligned_zeros(shape, dtype)
        if size not in self._spares and len(self._spares) >= 4:
            self._spares.clear()
        spares, block = self._spares.setdefault(size, deque(maxlen=4)), None
        with suppress(IndexError):
            block = spares.pop()
        block = aligned_zeros((size,), U8) if block is None else block
        # Every view of the result keeps `owner` alive, so the block is spare when all are gone.
        owner = np.frombuffer(block.data, dtype)
        weakref.finalize(owner, _give_back, weakref.ref(spares), block).atexit = False
        return owner.reshape(shape)


def _give_back(spares: "weakref.ref[deque[Array]]", block: Array) -> None:
    if (living := spares()) is not None:
        living.append(block)
