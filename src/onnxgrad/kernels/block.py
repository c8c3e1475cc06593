"""The product of two blocks that are in the cache: the routine behind every contraction."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from onnxgrad.codegen import Kernel, Pointer, Target, Vec, pairs, select
from onnxgrad.dtypes import I64, DType
from onnxgrad.memory import ALIGNMENT

TILE_ROWS = 6


def tile_vectors(target: Target) -> int:
    """The register tile's width: what fits beside a row of the panel and one broadcast."""
    return (target.registers - 2) // (TILE_ROWS + 1)


def panel_width(target: Target, dtype: DType) -> int:
    return tile_vectors(target) * target.lanes(dtype)


@dataclass(frozen=True)
class BlockProduct:
    """c = a b, or c += a b if it `adds`, over `rows`, `columns` and `depth`, summed in order.

    `a_row`, `a_step` and `c_row` are strides. b is cut in panels of one register tile's width,
    `b_panel` apart, whose steps are `b_step` apart. It is read in whole vectors.
    """

    dtype: DType
    #: Those of the three strides that are tables of offsets instead.
    tables: tuple[str, ...] = ()
    #: Each element of a and b is a pair of bfloat16 numbers: two steps of the depth.
    paired: bool = False

    def __call__(self, k: Kernel) -> None:
        _Writer(self, k).write()


class _Writer:
    def __init__(self, product: BlockProduct, k: Kernel) -> None:
        self.product, self.k, self.dtype = product, k, product.dtype
        self.lanes = k.target.lanes(self.dtype)

    def _offset(self, name: str, index: Vec) -> Vec:
        tabled = name in self.product.tables
        return self.k.pointer(name, I64)[index] if tabled else index * self.k.word(name)

    def _row(self, operand: str, row: Vec) -> Pointer:
        """Rows past the end repeat the last one, which is then stored twice, alike."""
        last = self.k.word("rows") - 1
        return self.k.pointer(operand, self.dtype) + self._offset(
            f"{operand}_row", row.at_most(last)
        )

    def _strips(self) -> Iterator[tuple[Vec, Vec]]:
        """Two rows alone cannot keep the units busy, so the last eight are four and four."""
        k, row = self.k, self.k.variable(0)
        for _ in k.loop():
            first, left = row.value, k.word("rows") - row.value
            k.leave_if(left <= 0)
            count = select((left > TILE_ROWS) & (left <= 8), 4, left.at_most(TILE_ROWS))
            yield first, count
            row.value = first + count

    def write(self) -> None:
        k, lanes = self.k, self.lanes
        panel_vectors = tile_vectors(k.target)
        for row, strip in self._strips():
            if "a_step" in self.product.tables:
                self._fetch_narrow(row + TILE_ROWS)
            sources = [self._row("a", row + offset) for offset in range(TILE_ROWS)]
            results = [self._row("c", row + offset) for offset in range(TILE_ROWS)]
            couples = (strip + 1) >> 1
            number = k.variable(0)
            for column in k.range(0, k.word("columns"), panel_vectors * lanes):
                count = (k.word("columns") - column).at_most(panel_vectors * lanes)
                panel = k.pointer("b", self.dtype) + number.value * k.word("b_panel")
                # While each panel is multiplied, one row of the next strip is fetched.
                ahead = self._row("a", row + (2 * TILE_ROWS - 1 - number.value).at_least(TILE_ROWS))
                vectors = (count + (lanes - 1)) // lanes
                for result in results:
                    for lane in range(0, panel_vectors * lanes, ALIGNMENT // self.dtype.itemsize):
                        (result + column + lane).prefetch()
                for height in range(TILE_ROWS, 0, -2):
                    for width in range(panel_vectors, 0, -1):
                        with k.when(couples.equals(height // 2) & vectors.equals(width)):
                            sums = self._multiply(sources[:height], ahead, panel, width)
                            self._store(sums, [x + column for x in results[:height]], count)
                number.value += 1

    def _fetch_narrow(self, row: Vec) -> None:
        """With less than a panel's columns, memory is slower than the arithmetic."""
        k = self.k
        with k.when(k.word("columns") < panel_width(k.target, self.dtype)):
            rows = [self._row("a", row + TILE_ROWS + offset) for offset in range(TILE_ROWS)]
            for step in k.range(0, k.word("depth"), ALIGNMENT // self.dtype.itemsize):
                for source in rows:
                    (source + self._offset("a_step", step)).prefetch()

    def _multiply(
        self, rows: list[Pointer], ahead: Pointer, panel: Pointer, width: int
    ) -> list[list[Vec]]:
        k, lanes = self.k, self.lanes
        multiply_add = pairs.multiply_add if self.product.paired else Vec.fma
        is_tabled = "a_step" in self.product.tables
        a_step, b_step = k.word("a_step"), k.word("b_step")
        sums = [[k.variable(0, self.dtype, lanes) for _ in range(width)] for _ in rows]
        for index in k.range(0, k.word("depth")):
            columns = [(panel + index * b_step + x * lanes).load(lanes) for x in range(width)]
            offset = Pointer.at(a_step, I64)[index] if is_tabled else index * a_step
            if is_tabled:
                (ahead + offset).prefetch()
            for row, totals in zip(rows, sums, strict=True):
                factor = row[offset].splat(lanes)
                for column, total in zip(columns, totals, strict=True):
                    total.value = multiply_add(factor, column, total.value)
        return [[total.value for total in totals] for totals in sums]

    def _store(self, sums: list[list[Vec]], rows: list[Pointer], count: Vec) -> None:
        k, lanes, last = self.k, self.lanes, len(sums[0]) - 1
        tail = k.first_lanes(count - last * lanes, lanes)
        cells = [
            (k.variable(total), row + index * lanes, tail if index == last else None)
            for row, totals in zip(rows, sums, strict=True)
            for index, total in enumerate(totals)
        ]
        with k.when(k.word("adds").differs(0)):
            for total, place, mask in cells:
                total.value += place.load(lanes, mask)
        for total, place, mask in cells:
            place.store(total.value, mask)
