"""Running batches of recorded calls: fetching their operands, and choosing plans for their rows.

A *column* holds one tensor for each of a lane's calls, so a batch is a range of rows. Plans exist
for a ladder of row counts. A batch takes the highest rung that it fills, then the lowest that
covers the rest, moved back to end with the batch: rows that both take get the same values again.

Each structure below is a sequence of words. A list is its length, then its items.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from onnxgrad.codegen import Kernel, Pointer, Vec, formulas, select
from onnxgrad.dtypes import BF16, F16, F32, F64, I64, U8, DType, widened
from onnxgrad.kernels import slots


class Rung(NamedTuple):
    rows: int
    entries: int
    length: int
    bases: int
    arena_bytes: int
    kept: int  #: A list of (slot, place among the lane's derived weights).


class Lane(NamedTuple):
    rungs: int  #: A list of `Rung`s, from the lowest up.
    operands: int  #: A list of (address, bytes a row), for the plans' inputs and then outputs.
    moves: int  #: A list of `Move`s.
    derived: int  #: An (address, whether it has been made) for each derived weight.
    records: int  #: For each row, a call's words.
    record_words: int


class Move(NamedTuple):
    """Between a column and the values that a word of each record names."""

    word: int
    column: int
    size: int
    action: int  #: FETCH, or the place in `ADDED` of the type in which rows are added to them.


FETCH = -1
ADDED = (F32, F64, F16, BF16)


def _fields(at: Pointer, count: int) -> list[Vec]:
    return [at[place] for place in range(count)]


def _items(k: Kernel, address: Vec, words: int) -> Iterator[list[Vec]]:
    start = Pointer.at(address, I64)
    for item in k.range(0, start[0]):
        yield _fields(start + 1 + item * words, words)


def run_batches(k: Kernel) -> None:
    """`scratch` is a team's words, and `places` has each value's address.

    If a check fails it gives up, and leaves the address of that rung's bases in `failed`.
    """
    for number in k.range(0, k.word("count")):
        which, first, count = _fields(k.pointer("batches", I64) + 3 * number, 3)
        words = len(Lane._fields)
        lane = dict(
            zip(Lane._fields, _fields(k.pointer("lanes", I64) + which * words, words), strict=True)
        )
        for word, column, size, action in _items(k, lane["moves"], len(Move._fields)):
            with k.when(action.equals(FETCH)):
                for value, row in _rows(k, lane, word, column, size, first, count):
                    _copy(k, value, row, size)
        _run_rungs(k, lane, first, count)
        for word, column, size, action in _items(k, lane["moves"], len(Move._fields)):
            for code, dtype in enumerate(ADDED):
                with k.when(action.equals(code)):
                    for value, row in _rows(k, lane, word, column, size, first, count):
                        with k.when(value.address.differs(0)):
                            _add(k, row.cast(dtype), value.cast(dtype), size // dtype.itemsize)


def _rows(
    k: Kernel, lane: dict[str, Vec], word: Vec, column: Vec, size: Vec, first: Vec, count: Vec
) -> Iterator[tuple[Pointer, Pointer]]:
    for row in k.range(first, first + count):
        value = Pointer.at(lane["records"], I64)[row * lane["record_words"] + word]
        yield Pointer.at(k.pointer("places", I64)[value], U8), Pointer.at(column + row * size, U8)


def _run_rungs(k: Kernel, lane: dict[str, Vec], first: Vec, count: Vec) -> None:
    ladder, words, left = Pointer.at(lane["rungs"], I64), len(Rung._fields), k.variable(count)
    for _ in k.loop():
        k.leave_if(left.value <= 0)
        place = k.variable(0)
        for higher in k.range(1, ladder[0]):
            lower, rows = (ladder[1 + step * words] for step in (higher - 1, higher))
            fits = (rows <= count) & (lower < left.value)
            place.value = select(fits, higher, place.value)
        rung = dict(
            zip(Rung._fields, _fields(ladder + 1 + place.value * words, words), strict=True)
        )
        _run_plan(k, lane, rung, first + count - left.value.at_least(rung["rows"]))
        left.value -= rung["rows"]


def _run_plan(k: Kernel, lane: dict[str, Vec], rung: dict[str, Vec], first: Vec) -> None:
    bases, slot = Pointer.at(rung["bases"], I64), k.variable(slots.FIRST_FREE)
    for address, size in _items(k, lane["operands"], 2):
        bases[slot.value] = address + first * size
        slot.value += 1
    bases[slots.ARENA] = k.word("arena")
    bases[slots.SCRATCH] = k.word("arena") + rung["arena_bytes"]
    bases[slots.DERIVED], bases[slots.FAULT] = 1, 0
    for kept, place in _items(k, rung["kept"], 2):
        derived = Pointer.at(lane["derived"], I64) + 2 * place
        bases[kept] = derived[0]
        bases[slots.DERIVED] &= derived[1]
        derived[1] = 1
    k.call(k.word("walk"), rung["entries"], bases, rung["length"], k.scratch)
    with k.when(bases[slots.FAULT].differs(0)):
        k.pointer("failed", I64)[0] = rung["bases"]
        k.finish()


def _copy(k: Kernel, source: Pointer, destination: Pointer, size: Vec) -> None:
    done = k.variable(0)
    for width in (k.target.vector_bytes, 8, 1):
        for start in k.range(done.value, size & -width, width):
            (destination + start).store((source + start).load(width))
        done.value = size & -width


def _add(k: Kernel, source: Pointer, total: Pointer, count: Vec) -> None:
    wide, done = widened(source.dtype), k.variable(0)
    for width in (k.target.lanes(wide), 1):
        for start in k.range(done.value, count & -width, width):
            a, b = (formulas.convert((x + start).load(width), wide) for x in (source, total))
            (total + start).store(formulas.convert(a + b, source.dtype))
        done.value = count & -width


@dataclass(frozen=True)
class AddRows:
    """Adds each of `count` rows to the row of `table` that its entry of `places` names."""

    dtype: DType

    def __call__(self, k: Kernel) -> None:
        rows, table, size = (
            k.pointer("rows", self.dtype),
            k.pointer("table", self.dtype),
            k.word("size"),
        )
        for row in k.range(0, k.word("count")):
            _add(k, rows + row * size, table + k.pointer("places", I64)[row] * size, size)
