"""The matrix product. One kernel for each float type carries every contraction.

Batches, rows and the depth reach it as tables of offsets, so each may be any number of axes with
any strides. That is all that convolution and its gradients need: their left operand is a view of
sliding windows, which is never copied.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from onnxgrad.codegen import Kernel, Pointer, Target, Vec
from onnxgrad.dtypes import I64, DType
from onnxgrad.kernels.loops import BOX_BYTES
from onnxgrad.kernels.transpose import transposed

TILE_ROWS = 6


def tile_vectors(target: Target) -> int:
    """The register tile's width: what fits beside a row of the panel and one broadcast."""
    return (target.registers - 2) // (TILE_ROWS + 1)


class Packing(IntEnum):
    """How a block of the right operand becomes panels, each one register tile wide."""

    NONE = 0  #: It is used where it lies.
    COPY = 1  #: Its columns are adjacent in memory.
    TRANSPOSE = 2  #: Its depth is.


@dataclass(frozen=True)
class MatMul:
    """c[batch, row, column] = the sum over depth of a[batch, row, depth] * b[batch, depth, column].

    Each element is summed in order, `depth_span` terms at a time, whatever the tiles are. When a
    `band` of rows is complete, the `epilogue` kernel runs on it while it is still in the cache.
    """

    dtype: DType

    def __call__(self, k: Kernel) -> None:
        _Writer(k, self.dtype).write()


class _Writer:
    def __init__(self, k: Kernel, dtype: DType) -> None:
        self.k, self.dtype = k, dtype
        self.lanes = k.target.lanes(dtype)
        self.width = self.lanes * tile_vectors(k.target)
        self.panels = (k.scratch + BOX_BYTES).cast(dtype)

    def write(self) -> None:
        k = self.k
        tile, ranges = k.tile, []
        for axis in ("column", "row", "batch"):
            tiles, span = k.word(f"{axis}_tiles"), k.word(f"{axis}_span")
            start = tile % tiles * span
            ranges.append((start, (start + span).at_most(k.word(f"{axis}_count"))))
            tile = tile // tiles
        self.columns, rows, batches = ranges
        depth, span = k.word("depth_count"), k.word("depth_span")
        for batch in k.range(*batches):
            a, b, c = (k.buffer(x, self.dtype) + self._table(f"{x}.batch")[batch] for x in "abc")
            for start in k.range(0, depth.at_least(1), span):
                self.start, self.depth = start, (depth - start).at_most(span)
                block = self._pack(b + self.columns[0] * k.word("b.column"))
                for first in k.range(*rows, k.word("band")):
                    end = (first + k.word("band")).at_most(rows[1])
                    for row in k.range(first, end, TILE_ROWS):
                        self._multiply_strip(a, block, c, row, (row + TILE_ROWS).at_most(end))
                    with k.when((start + span >= depth) & k.word("epilogue").differs(0)):
                        self._run_epilogue(batch * k.word("row_count"), first, end)

    def _table(self, name: str) -> Pointer:
        return Pointer.at(self.k.word(name), I64)

    def _pack(self, b: Pointer) -> tuple[Pointer, Vec, Vec]:
        """The first panel, the distance between its steps, and the distance to the next panel."""
        k, packing = self.k, self.k.word("packing")
        offsets = self._table("b.depth") + self.start
        padded_depth = (self.depth + (self.lanes - 1)) & -self.lanes
        first = k.variable(self.panels.address)
        step, stride = k.variable(self.width), k.variable(padded_depth * self.width)
        with k.when(packing.equals(Packing.NONE)):
            first.value = (b + self.start * k.word("b.step")).address
            step.value, stride.value = k.word("b.step"), self.width
        with k.when(packing.equals(Packing.COPY)):
            self._copy(b, offsets, padded_depth)
        with k.when(packing.equals(Packing.TRANSPOSE)):
            self._transpose(b + self.start, padded_depth)
        return Pointer.at(first.value, self.dtype), step.value, stride.value

    def _copy(self, b: Pointer, offsets: Pointer, padded_depth: Vec) -> None:
        k, lanes = self.k, self.lanes
        count = self.columns[1] - self.columns[0]
        whole = count - count % self.width
        for step in k.range(0, self.depth):
            source, destination = b + offsets[step], self.panels + step * self.width
            for column in k.range(0, whole, self.width):
                panel = destination + column * padded_depth
                for lane in range(0, self.width, lanes):
                    (panel + lane).store((source + column + lane).load(lanes))
            for column in k.range(whole, count, lanes):
                vector = (source + column).load(lanes, k.first_lanes(count - column, lanes))
                (destination + whole * padded_depth + (column - whole)).store(vector)

    def _transpose(self, b: Pointer, padded_depth: Vec) -> None:
        k, lanes = self.k, self.lanes
        count = self.columns[1] - self.columns[0]
        for column in k.range(0, count, lanes):
            within = column % self.width
            panel = self.panels + (column - within) * padded_depth + within
            sources = [
                b + (column + x).at_most(count - 1) * k.word("b.column") for x in range(lanes)
            ]
            for step in k.range(0, self.depth, lanes):
                mask = k.first_lanes(self.depth - step, lanes)
                square = [(source + step).load(lanes, mask) for source in sources]
                for offset, vector in enumerate(transposed(square)):
                    (panel + step * self.width + offset * self.width).store(vector)

    def _multiply_strip(
        self, a: Pointer, block: tuple[Pointer, Vec, Vec], c: Pointer, row: Vec, end: Vec
    ) -> None:
        k = self.k
        # Rows past the end repeat the last one, which is then stored twice, alike.
        rows = [(row + offset).at_most(end - 1) for offset in range(TILE_ROWS)]
        sources = [a + self._table("a.row")[x] for x in rows]
        first, step, stride = block
        panel = k.variable(first.address)
        for column in k.range(*self.columns, self.width):
            count = (self.columns[1] - column).at_most(self.width)
            vectors, pairs = (count + (self.lanes - 1)) // self.lanes, (end - row + 1) >> 1
            for height in range(TILE_ROWS, 0, -2):
                for width in range(self.width // self.lanes, 0, -1):
                    with k.when(pairs.equals(height // 2) & vectors.equals(width)):
                        columns = Pointer.at(panel.value, self.dtype)
                        sums = self._multiply_tile(sources[:height], columns, step, width)
                        results = [c + self._table("c.row")[x] + column for x in rows[:height]]
                        self._store_tile(sums, results, count)
            panel.value += stride * self.dtype.itemsize

    def _multiply_tile(
        self, rows: list[Pointer], panel: Pointer, step: Vec, width: int
    ) -> list[list[Vec]]:
        k, lanes = self.k, self.lanes
        offsets = self._table("a.depth") + self.start
        sums = [[k.variable(0, self.dtype, lanes) for _ in range(width)] for _ in rows]
        for index in k.range(0, self.depth):
            columns = [(panel + index * step + x * lanes).load(lanes) for x in range(width)]
            offset = offsets[index]
            for row, totals in zip(rows, sums, strict=True):
                factor = row[offset].splat(lanes)
                for column, total in zip(columns, totals, strict=True):
                    total.value = factor.fma(column, total.value)
        return [[total.value for total in totals] for totals in sums]

    def _store_tile(self, sums: list[list[Vec]], rows: list[Pointer], count: Vec) -> None:
        k, lanes, last = self.k, self.lanes, len(sums[0]) - 1
        tail = k.first_lanes(count - last * lanes, lanes)
        cells = [
            (k.variable(total), row + index * lanes, tail if index == last else None)
            for row, totals in zip(rows, sums, strict=True)
            for index, total in enumerate(totals)
        ]
        with k.when(self.start > 0):
            for total, place, mask in cells:
                total.value += place.load(lanes, mask)
        for total, place, mask in cells:
            place.store(total.value, mask)

    def _run_epilogue(self, first_row: Vec, row: Vec, end: Vec) -> None:
        k = self.k
        for index, bound in enumerate((first_row + row, first_row + end, *self.columns)):
            k.scratch.cast(I64)[index] = bound
        arguments = k.arguments + k.word("epilogue_arguments")
        k.call(k.word("epilogue"), arguments, k.bases, 0, k.scratch)
