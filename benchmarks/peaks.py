"""What the machine can do at best, measured with onnxgrad's kernel language on every core."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from benchmarks.timing import seconds_of
from onnxgrad.codegen import compile_kernel, pairs, select_target
from onnxgrad.codegen.target import multiplies_pairs
from onnxgrad.dtypes import F32
from onnxgrad.memory import aligned_zeros
from onnxgrad.runtime.workers import default_threads

#: By precision: one instruction on 32-bit lanes, and how many operations it does in each.
MULTIPLY_ADDS = {
    "float32": (lambda a, b, total: a.fma(b, total), 2),
    "bfloat16": (pairs.multiply_add, 4),
}


def _chains(target):
    """Enough independent sums to hide the latency, and few enough to stay in registers."""
    return target.registers - 4


@dataclass(frozen=True)
class Arithmetic:
    precision: str

    def __call__(self, k):
        lanes, memory = k.target.lanes(F32), k.scratch.cast(F32)
        a, b, *starts = [(memory + n * lanes).load(lanes) for n in range(2 + _chains(k.target))]
        totals = [k.variable(start) for start in starts]
        for _ in k.range(0, k.tile):
            for total in totals:
                total.value = MULTIPLY_ADDS[self.precision][0](a, b, total.value)
        for number, total in enumerate(totals):
            (memory + (2 + number) * lanes).store(total.value)


def _read(k):
    lanes, memory = 4 * k.target.lanes(F32), k.scratch.cast(F32)
    total = k.variable(0, F32, lanes)
    for place in k.range(0, k.tile, lanes):
        total.value += (memory + place).load(lanes)
    memory.store(total.value)


def _update(k):
    lanes, memory = 4 * k.target.lanes(F32), k.scratch.cast(F32)
    for place in k.range(0, k.tile, lanes):
        (memory + place).store((memory + place).load(lanes) + 1)


def _rate(definition, count, elements):
    """Of `count` a second, over all threads, in the best of several runs."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)
    kernel = signature(compile_kernel(definition, select_target()).address)
    blocks = [aligned_zeros((elements,), F32) for _ in range(default_threads())]
    for block in blocks:
        block.reshape(-1, 1024)[:] = np.random.default_rng(0).uniform(0.5, 1, 1024)
    with ThreadPoolExecutor(len(blocks)) as pool:

        def run():
            return list(pool.map(lambda block: kernel(0, 0, count, block.ctypes.data), blocks))

        return count * len(blocks) / min(seconds_of(run) for _ in range(8))


def flops(precision):
    """A second, or None where the processor has no such instruction."""
    target = select_target()
    if precision == "bfloat16" and not multiplies_pairs(target):
        return None
    each = _chains(target) * target.lanes(F32) * MULTIPLY_ADDS[precision][1]
    return each * _rate(Arithmetic(precision), 4_000_000, 1024)


def bandwidths():
    """In bytes a second, far beyond the caches."""
    elements = (128 << 20) // default_threads() // 1024 * 1024
    return {
        "read": 4 * _rate(_read, elements, elements),
        "read and write back": 8 * _rate(_update, elements, elements),
    }
