"""The transforms of Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), as routines.

A 4x4 tile of a convolution is the product, point by point, of its 6x6 patch and its 3x3 filter,
each spread over 36 points, and then collected. A *block* holds a matrix for each point: the
matrices are `point` apart, and their rows `pitch` apart.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np

from onnxgrad.codegen import Kernel, Pointer, Vec, select
from onnxgrad.dtypes import F32, Array
from onnxgrad.kernels.transpose import transposed

TAPS, TILE, PATCH = 3, 4, 6
POINTS = PATCH * PATCH
Square: TypeAlias = list[list[Vec]]

#: With infinity, where polynomials are evaluated. These round less than 0, ±1 and ±2 do.
_NODES = np.array([0, 0.625, -0.625, 1.5, -1.5])


def _matrices() -> dict[int, Array]:
    """By the number of elements that it takes, the matrix that spreads them over six points."""
    others = [np.delete(_NODES, node) for node in range(len(_NODES))]
    powers = {
        n: np.vstack([np.vander(_NODES, n, increasing=True), np.eye(n)[-1]]) for n in (TAPS, TILE)
    }
    scales = [*(np.prod(x - rest) for x, rest in zip(_NODES, others, strict=True)), 1]
    lagrange = [np.resize([*np.poly(roots)[::-1], 0], PATCH) for roots in (*others, _NODES)]
    return powers | {TAPS: powers[TAPS] / np.c_[scales], PATCH: np.array(lagrange)}


_MATRICES = _matrices()


def _weighted(weights: Array, vectors: Sequence[Vec]) -> Vec:
    terms = sorted(zip(weights.tolist(), vectors, strict=True), key=lambda term: term[0] != 1)
    (weight, total), *rest = [term for term in terms if term[0]]
    total = total if weight == 1 else total * weight
    for weight, vector in rest:
        total = total + vector if weight == 1 else vector.fma(weight, total)
    return total


def _spread(xs: Sequence[Vec]) -> list[Vec]:
    """Opposite nodes share a polynomial's even and odd parts."""
    matrix = _MATRICES[len(xs)]
    points = [_weighted(matrix[0], xs)]
    for row in matrix[1], matrix[3]:
        even, odd = (_weighted(row[side::2], xs[side::2]) for side in (0, 1))
        points += [even + odd, even - odd]
    return [*points, _weighted(matrix[-1], xs)]


def _collected(count: int, points: Sequence[Vec]) -> list[Vec]:
    """The transpose of `_spread`."""
    zero, a, minus_a, b, minus_b, infinity = points
    parts = [zero, a + minus_a, b + minus_b, infinity], [zero, a - minus_a, b - minus_b, infinity]
    return [_weighted(_MATRICES[count][[0, 1, 3, 5], n], parts[n % 2]) for n in range(count)]


class _Block:
    def __init__(self, k: Kernel) -> None:
        self.k, self.lanes = k, k.target.lanes(F32)
        self.start, self.pitch, self.point = (
            k.pointer("block", F32),
            k.word("pitch"),
            k.word("point"),
        )

    def _places(self, row: Vec, column: Vec) -> Iterator[list[Pointer]]:
        place = self.start + row * self.pitch + column
        for _ in range(PATCH):
            yield [place + n * self.point for n in range(PATCH)]
            place += PATCH * self.point

    def spread(self, row: Vec, column: Vec, lines: Square) -> None:
        """Each of `lines` has been spread already."""
        for places, across in zip(self._places(row, column), zip(*lines, strict=True), strict=True):
            for place, vector in zip(places, _spread(across), strict=True):
                place.store(vector)

    def collect(self, row: Vec, column: Vec, count: int) -> Iterator[list[Vec]]:
        """The columns of a square of `count`."""
        lines = [
            _collected(count, [place.load(self.lanes) for place in places])
            for places in self._places(row, column)
        ]
        return map(partial(_collected, count), zip(*lines, strict=True))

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


def _tiles(k: Kernel, size: int) -> Iterator[tuple[Vec, Pointer, list[_Step], list[_Step]]]:
    """A loop over `rows` tiles from the `first`: each one's example, lines and columns."""
    for row in k.range(0, k.word("rows")):
        tile = row + k.word("first")
        band, across, down = tile // k.word("across"), k.word("across"), k.word("down")
        example = k.pointer("image", F32) + band // down * k.word("example")
        lines = _steps(k, band % down * TILE - k.word("top"), size, "height", "line")
        columns = _steps(k, tile % across * TILE - k.word("left"), size, "width", "pixel")
        yield row, example, lines, columns


@dataclass(frozen=True)
class SpreadImage:
    """A block's rows are tiles, and its columns channels."""

    size: int  #: Of the square at each tile: a patch, or the tile itself.

    def __call__(self, k: Kernel) -> None:
        block = _Block(k)
        for row, example, lines, columns in _tiles(k, self.size):
            for channel, mask in block.vectors():
                starts = [(example + channel + x.offset, mask & x.inside) for x in lines]
                spread = []
                for offset, inside in columns:
                    pixels = [(start + offset).load(block.lanes, own) for start, own in starts]
                    spread.append([select(inside, x, 0) for x in _spread(pixels)])
                for column, (start, _) in product(columns[-TILE:], starts):
                    (start + column.offset + TILE * k.word("pixel")).prefetch()
                block.spread(row, channel, spread)


def collect_image(k: Kernel) -> None:
    block = _Block(k)
    for row, example, lines, columns in _tiles(k, TILE):
        for channel, mask in block.vectors():
            square = list(block.collect(row, channel, TILE))
            # What is past the edge lands on the last pixel, whose own is stored after it.
            for x, y in product(reversed(range(TILE)), repeat=2):
                (example + channel + lines[y].offset + columns[x].offset).store(square[x][y], mask)


@dataclass(frozen=True)
class SpreadFilters:
    """Each filter's taps are adjacent. From one to the next is `row` down and `column` across."""

    flipped: bool

    def __call__(self, k: Kernel) -> None:
        block, taps = _Block(k), TAPS * TAPS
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
                block.spread(row, column, [_spread(vectors[n::TAPS]) for n in range(TAPS)])


def collect_filters(k: Kernel) -> None:
    """Into row-major `filters`, whose rows are `row` apart."""
    block = _Block(k)
    for row in k.range(0, k.word("rows")):
        for column, _ in block.vectors():
            columns = [_woven(*[[x] for x in taps]) for taps in block.collect(row, column, TAPS)]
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
