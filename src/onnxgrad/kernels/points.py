"""The transforms of Winograd's F(n x n, 3x3) (Lavin and Gray, 2016), as routines.

A tile of a convolution is the product, point by point, of its patch and its 3x3 filter, each spread
over as many points as the patch has pixels, and then collected. A *block* holds a matrix for each
point: the matrices are `point` apart, and their rows `pitch` apart.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np

from onnxgrad.codegen import Kernel, Pointer, Vec, select
from onnxgrad.dtypes import F32, Array
from onnxgrad.kernels.transpose import transposed

TAPS = 3
Square: TypeAlias = list[list[Vec]]

#: By a tile's side: where polynomials are evaluated, with the opposites, infinity, and 0 if the
#: side is even. These round less than small integers do.
NODES = {3: (0.5, 1.5), 4: (0.625, 1.5), 5: (0.4375, 1.0, 2.125)}


def point_count(tile: int) -> int:
    return (tile + TAPS - 1) ** 2


@cache
def _matrix(tile: int, count: int) -> Array:
    """What spreads `count` elements: a row for each of `NODES`, then for infinity, and for 0."""
    nodes, zero = NODES[tile], [0.0] * (1 - tile % 2)
    if count <= tile:
        powers = np.vander([*nodes, *zero], count, increasing=True)
        return np.insert(powers, len(nodes), np.eye(count)[-1], 0)
    every = np.array([*nodes, *np.negative(nodes), *zero])

    def lagrange(node: float) -> list[float]:
        others = every[every != node]
        return [*np.poly(others)[::-1] / np.prod(node - others), 0]

    rows = np.array([*map(lagrange, nodes), np.poly(every)[::-1], *map(lagrange, zero)])
    return np.where(abs(rows) < 1e-12, 0, rows)


def _weighted(weights: Array, vectors: Sequence[Vec]) -> Vec:
    terms = sorted(zip(weights.tolist(), vectors, strict=True), key=lambda term: term[0] != 1)
    (weight, total), *rest = [term for term in terms if term[0]]
    total = total if weight == 1 else total * weight
    for weight, vector in rest:
        total = total + vector if weight == 1 else vector.fma(weight, total)
    return total


class _Block:
    def __init__(self, k: Kernel, tile: int) -> None:
        self.k, self.tile, self.lanes = k, tile, k.target.lanes(F32)
        self.start, self.pitch = k.pointer("block", F32), k.word("pitch")
        self.point, self.pairs = k.word("point"), len(NODES[tile])

    def along(self, xs: Sequence[Vec]) -> list[Vec]:
        """Spread one line. Opposite nodes share a polynomial's even and odd parts."""
        matrix, points = _matrix(self.tile, len(xs)), []
        for row in matrix[: self.pairs]:
            even, odd = (_weighted(row[side::2], xs[side::2]) for side in (0, 1))
            points += [even + odd, even - odd]
        return points + [_weighted(row, xs) for row in matrix[self.pairs :]]

    def _back(self, count: int, points: Sequence[Vec]) -> list[Vec]:
        """The transpose of `along`."""
        pairs = [points[2 * n : 2 * n + 2] for n in range(self.pairs)]
        parts = [a + b for a, b in pairs], [a - b for a, b in pairs]
        lone, matrix = points[2 * self.pairs :], _matrix(self.tile, count)
        return [_weighted(matrix[:, n], [*parts[n % 2], *lone]) for n in range(count)]

    def _places(self, row: Vec, column: Vec) -> Iterator[list[Pointer]]:
        place, side = self.start + row * self.pitch + column, self.tile + TAPS - 1
        for _ in range(side):
            yield [place + n * self.point for n in range(side)]
            place += side * self.point

    def spread(self, row: Vec, column: Vec, lines: Square) -> None:
        """Each of `lines` has been spread already."""
        for places, across in zip(self._places(row, column), zip(*lines, strict=True), strict=True):
            for place, vector in zip(places, self.along(across), strict=True):
                place.store(vector)

    def collect(self, row: Vec, column: Vec, count: int) -> Iterator[list[Vec]]:
        """The columns of a square of `count`."""
        lines = [
            self._back(count, [place.load(self.lanes) for place in places])
            for places in self._places(row, column)
        ]
        return map(partial(self._back, count), zip(*lines, strict=True))

    def vectors(self) -> Iterator[tuple[Vec, Vec]]:
        """A loop along a row: each column at which a vector starts, and its mask."""
        for column in self.k.range(0, self.k.word("columns"), self.lanes):
            yield column, self.k.first_lanes(self.k.word("columns") - column, self.lanes)


#: What describes a channels-last image, and its tiles. `top` and `left` are its padding.
IMAGE = ("height", "width", "down", "across", "top", "left", "example", "line", "pixel")


class _Step(NamedTuple):
    """A line or a column of the square at a tile."""

    offset: Vec  #: If it is outside the image, that of the nearest one inside.
    inside: Vec


def _steps(k: Kernel, first: Vec, count: int, extent: str, stride: str) -> list[_Step]:
    places = [first + n for n in range(count)]
    nearest = [x.at_most(k.word(extent) - 1).at_least(0) for x in places]
    return [_Step(x * k.word(stride), x.equals(y)) for x, y in zip(nearest, places, strict=True)]


def _tiles(
    k: Kernel, side: int, size: int
) -> Iterator[tuple[Vec, Pointer, list[_Step], list[_Step]]]:
    """A loop over `rows` tiles from the `first`: each one's example, lines and columns."""
    for row in k.range(0, k.word("rows")):
        tile = row + k.word("first")
        band, across, down = tile // k.word("across"), k.word("across"), k.word("down")
        example = k.pointer("image", F32) + band // down * k.word("example")
        lines = _steps(k, band % down * side - k.word("top"), size, "height", "line")
        columns = _steps(k, tile % across * side - k.word("left"), size, "width", "pixel")
        yield row, example, lines, columns


@dataclass(frozen=True)
class SpreadImage:
    """A block's rows are tiles, and its columns channels."""

    tile: int
    size: int  #: Of the square at each tile: a patch, or the tile itself.

    def __call__(self, k: Kernel) -> None:
        block = _Block(k, self.tile)
        for row, example, lines, columns in _tiles(k, self.tile, self.size):
            for channel, mask in block.vectors():
                starts = [(example + channel + x.offset, mask & x.inside) for x in lines]
                spread = []
                for offset, inside in columns:
                    pixels = [(start + offset).load(block.lanes, own) for start, own in starts]
                    spread.append([select(inside, x, 0) for x in block.along(pixels)])
                for column, (start, _) in product(columns[-self.tile :], starts):
                    (start + column.offset + self.tile * k.word("pixel")).prefetch()
                block.spread(row, channel, spread)


@dataclass(frozen=True)
class CollectImage:
    tile: int

    def __call__(self, k: Kernel) -> None:
        block = _Block(k, self.tile)
        for row, example, lines, columns in _tiles(k, self.tile, self.tile):
            for channel, mask in block.vectors():
                square = list(block.collect(row, channel, self.tile))
                # What is past the edge lands on the last pixel, whose own is stored after it.
                for x, y in product(reversed(range(self.tile)), repeat=2):
                    (example + channel + lines[y].offset + columns[x].offset).store(
                        square[x][y], mask
                    )


@dataclass(frozen=True)
class SpreadFilters:
    """Each filter's taps are adjacent. From one to the next is `row` down and `column` across."""

    tile: int
    flipped: bool

    def __call__(self, k: Kernel) -> None:
        block, taps = _Block(k, self.tile), TAPS * TAPS
        lanes, stride = block.lanes, k.word("row")
        for column, _ in block.vectors():
            sources = [
                k.pointer("filters", F32)
                + (column + n).at_most(k.word("columns") - 1) * k.word("column")
                for n in range(lanes)
            ]
            for row in k.range(0, k.word("rows")):
                vectors: list[Vec] = []
                for tap in range(0, taps, lanes):
                    mask = k.first_lanes(k.constant(taps - tap), lanes)
                    square = [(x + (row * stride + tap)).load(lanes, mask) for x in sources]
                    vectors += transposed(square)[: taps - tap]
                for x in sources:  # For the next block.
                    (x + (row + k.word("rows")) * stride).prefetch()
                vectors = vectors[::-1] if self.flipped else vectors
                block.spread(row, column, [block.along(vectors[n::TAPS]) for n in range(TAPS)])


@dataclass(frozen=True)
class CollectFilters:
    """Into row-major `filters`, whose rows are `row` apart."""

    tile: int

    def __call__(self, k: Kernel) -> None:
        block = _Block(k, self.tile)
        for row in k.range(0, k.word("rows")):
            for column, _ in block.vectors():
                columns = [
                    _woven(*[[x] for x in taps]) for taps in block.collect(row, column, TAPS)
                ]
                place = k.pointer("filters", F32) + row * k.word("row") + column * TAPS * TAPS
                left = (k.word("columns") - column) * TAPS * TAPS
                for n, vector in enumerate(_woven(*columns)):
                    mask = k.first_lanes(left - n * block.lanes, block.lanes)
                    (place + n * block.lanes).store(vector, mask)


def _woven(*sequences: list[Vec]) -> list[Vec]:
    """One element of each of three sequences in turn."""
    woven = []
    for a, b, c in zip(*sequences, strict=True):
        for start in range(0, 3 * a.lanes, a.lanes):
            picks = [divmod(start + lane, 3) for lane in range(a.lanes)]
            both = a.shuffle([index + a.lanes * (side == 1) for index, side in picks], b)
            order = [a.lanes + index if side == 2 else n for n, (index, side) in enumerate(picks)]
            woven.append(both.shuffle(order, c))
    return woven
