"""A stage's plans, for a fixed ladder of row counts. Any batch can be run with them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from onnxgrad.dtypes import I64, Array
from onnxgrad.ir import Graph, TensorType
from onnxgrad.kernels import slots
from onnxgrad.kernels.batches import Rung
from onnxgrad.memory import address_of
from onnxgrad.plan.table import Table
from onnxgrad.runtime.engine import Engine
from onnxgrad.runtime.program import Program, collector_paused

#: Whole register tiles of the matrix kernel, above the first few.
STEPS = (1, 2, 4, 6, 12, 18, 24, 36, 48, 72, 96, 144, 192)
#: Sums are padded with zeros to one of these, so they lie closer together.
SUMS = (1, 4, 16, 32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)
#: A ladder ends where the columns of one batch would be larger.
_MOST_BYTES = 16 << 20


def bytes_of(type: TensorType) -> int:
    return int(type.size) * type.dtype.itemsize


def as_list(items: Iterable[Sequence[int]]) -> list[int]:
    """As `kernels.batches` reads one."""
    rows = list(items)
    return [len(rows), *[word for row in rows for word in row]]


class Stage:
    """Its graph takes the columns that it `reads` and the shared operands. It gives the columns
    that it `writes`, or else sums over the rows.
    """

    def __init__(
        self,
        make: Callable[[], Graph],
        reads: list[int],
        writes: list[int],
        types: Sequence[TensorType],
        counts: Sequence[int],
        is_eager: bool,
    ) -> None:
        self._make, self.reads, self.writes = make, reads, writes
        self._is_eager = is_eager
        row = sum(map(bytes_of, types))
        self.counts = [n for n in counts if n == 1 or n * row <= _MOST_BYTES]
        self._ladders: dict[Hashable, Ladder] = {}

    def padded(self, rows: int) -> int:
        """The fewest rows, of at least that many, that take whole rungs with no overlap."""
        rest = rows % self.counts[-1]
        return rows - rest + next(n for n in (0, *self.counts) if n >= rest)

    def ladder(self, engine: Engine, rows: int) -> Ladder:
        """One that is fit for batches of up to `rows`."""
        key = engine.machine, engine.disabled
        if key not in self._ladders:
            with collector_paused():
                graph = self._make()
            steady = range(len(self.reads), len(graph.inputs)) if self.writes else ()
            program = Program(graph, (), engine.disabled, steady)
            self._ladders[key] = Ladder(program, len(self.reads))
        ladder = self._ladders[key]
        for count in self.counts[len(ladder.rungs) :]:
            if self._is_eager or count <= rows:
                ladder.extend(count, engine)
        return ladder


class Ladder:
    def __init__(self, program: Program, columns: int) -> None:
        self._program, self._columns = program, columns
        self.rungs: list[Rung] = []
        self.words = np.zeros(0, I64)
        self.peak_bytes: list[int] = []
        self.is_worth_sharing: list[bool] = []
        #: Packed weights, by name: each one's place and size. Rungs share them where they can.
        self.derived: dict[Hashable, tuple[int, int]] = {}
        #: By the address of a rung's bases: its table, the bases, and its list of derived weights.
        self.tables: dict[int, tuple[Table, Array, Array]] = {}

    def extend(self, rows: int, engine: Engine) -> None:
        inputs = self._program.graph.inputs[: self._columns]
        plan = self._program.plan([(rows, *map(int, x.type.shape[1:])) for x in inputs], engine)
        table, bases = plan.encode(), np.zeros(plan.slots, I64)
        bases[slots.SCRATCH_STRIDE] = plan.scratch_bytes
        kept = [
            (
                x.buffer.slot or 0,
                self.derived.setdefault(x.name, (len(self.derived), x.buffer.size))[0],
            )
            for x in plan.kept
        ]
        listed = np.array(as_list(kept), I64)
        self.tables[address_of(bases)] = table, bases, listed
        self.peak_bytes.append(plan.peak_bytes)
        self.is_worth_sharing.append(plan.is_worth_sharing)
        self.rungs.append(
            Rung(
                rows,
                address_of(table.entries),
                len(table.entries),
                address_of(bases),
                plan.arena_bytes,
                address_of(listed),
            )
        )
        self.words = np.array(as_list(self.rungs), I64)
