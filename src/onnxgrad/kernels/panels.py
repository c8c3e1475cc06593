"""Routines that copy a block of a product's operand into the form that `BlockProduct` reads.

Each takes `depth` steps of `lines` rows or columns from `source`. If it is `paired`, it rounds to
bfloat16 and joins neighbouring steps, the last of an odd number with a zero.
"""

from __future__ import annotations

from dataclasses import dataclass

from onnxgrad.codegen import Kernel, Pointer, Vec, pairs, select
from onnxgrad.dtypes import BF16, F32, I64, DType
from onnxgrad.kernels.block import panel_width
from onnxgrad.kernels.transpose import transposed

#: How many steps ahead a copy fetches. The processor does not follow such long strides.
AHEAD = 8


@dataclass(frozen=True)
class CopyPanels:
    """The lines are adjacent in memory, and `steps` is a table of offsets.

    The steps of the `destination` are `step` apart, and its panels `panel` apart.
    """

    dtype: DType
    paired: bool = False

    def __call__(self, k: Kernel) -> None:
        lanes, width = k.target.lanes(self.dtype), panel_width(k.target, self.dtype)
        source, offsets = k.pointer("source", self.dtype), k.pointer("steps", I64)
        lines, depth = k.word("lines"), k.word("depth")
        destination, whole = k.pointer("destination", self.dtype), lines - lines % width

        def vector(rows: list[Pointer], has_odd: Vec, line: Vec, mask: Vec | None = None) -> Vec:
            even, odd, *later = rows
            for row in later[: 1 + self.paired]:
                (row + line).prefetch()
            first = (even + line).load(lanes, mask)
            if not self.paired:
                return first
            return pairs.of_lanes(first, select(has_odd, (odd + line).load(lanes, mask), 0))

        for step in k.range(0, depth, 1 + self.paired):
            rows = [
                source + offsets[(step + n).at_most(depth - 1)] for n in (0, 1, AHEAD, AHEAD + 1)
            ]
            has_odd, place = step + 1 < depth, k.variable((step >> self.paired) * k.word("step"))
            for line in k.range(0, whole, width):
                for lane in range(0, width, lanes):
                    (destination + place.value + lane).store(vector(rows, has_odd, line + lane))
                place.value += k.word("panel")
            for line in k.range(whole, lines, lanes):
                tail = vector(rows, has_odd, line, k.first_lanes(lines - line, lanes))
                (destination + place.value + (line - whole)).store(tail)


@dataclass(frozen=True)
class TurnPanels:
    """The steps are adjacent in memory, and the lines `line` apart.

    The `destination`'s panels are `panel` apart, and have room for whole squares of vectors.
    """

    dtype: DType
    paired: bool = False

    def __call__(self, k: Kernel) -> None:
        lanes, width = k.target.lanes(self.dtype), panel_width(k.target, self.dtype)
        lines, depth = k.word("lines"), k.word("depth")
        for line in k.range(0, lines, lanes):
            panel = k.pointer("destination", self.dtype) + line // width * k.word("panel")
            sources = [
                k.pointer("source", self.dtype) + (line + x).at_most(lines - 1) * k.word("line")
                for x in range(lanes)
            ]
            for step in k.range(0, depth, lanes << self.paired):
                square = [_along(k, x + step, depth - step, self.paired) for x in sources]
                for source in sources:
                    for n in range(1 + self.paired):
                        (source + (lanes * k.word("line") + step + n * lanes)).prefetch()
                corner = panel + line % width + (step >> self.paired) * width
                for offset, vector in enumerate(transposed(square)):
                    (corner + offset * width).store(vector)


def pair_rows(k: Kernel) -> None:
    """Rounds rows where they lie along memory: in runs of `run` steps, from step `start` on.

    `rows` and `steps` are tables of offsets. The `destination`'s rows are `row` pairs apart, with a
    vector to spare.
    """
    span, start, run = 2 * k.target.lanes(F32), k.word("start"), k.word("run")
    end, step = start + k.word("depth"), k.variable(start)
    for _ in k.loop():
        count = (run - step.value % run).at_most(end - step.value)
        first = k.pointer("source", F32) + k.pointer("steps", I64)[step.value]
        for line in k.range(0, k.word("lines")):
            source = first + k.pointer("rows", I64)[line]
            row = (k.pointer("destination", F32) + line * k.word("row")).cast(BF16)
            for n in k.range(
                0, count + ((step.value + count) & 1), span
            ):  # An odd end gets its zero.
                (row + (step.value - start + n)).cast(F32).store(
                    _along(k, source + n, count - n, True)
                )
        step.value += count
        k.leave_if(step.value >= end)


def _along(k: Kernel, source: Pointer, count: Vec, paired: bool) -> Vec:
    """A vector of the first of `count` adjacent elements, or of their pairs; then zeros."""
    lanes = k.target.lanes(source.dtype)
    vectors = [
        (source + n).load(lanes, k.first_lanes(count - n, lanes))
        for n in range(0, lanes << paired, lanes)
    ]
    return pairs.of_neighbours(*vectors) if paired else vectors[0]
