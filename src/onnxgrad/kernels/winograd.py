"""3x3 convolution, and the gradient of its filters, as matrix products between transforms.

A tile spreads blocks of both operands over the points, multiplies them and collects the result, all
in the cache. An operand that many tiles share is spread once, beforehand, by `Prepare`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from onnxgrad.codegen import Kernel, Pointer, Vec, select
from onnxgrad.dtypes import F32
from onnxgrad.kernels import points
from onnxgrad.kernels.block import BlockProduct, panel_width
from onnxgrad.kernels.loops import run_epilogue
from onnxgrad.kernels.points import TAPS, point_count
from onnxgrad.kernels.tiles import tile_ranges

Span = tuple[Vec, Vec]  #: A start and a count.


@dataclass(frozen=True)
class WinogradProduct:
    """c = a b at each point.

    For a convolution, a is the image, b the filters, and the depth their channels. For the
    `gradient`, a is the result's gradient, b the image, and the depth their tiles. As in `MatMul`,
    the depth goes a `block` at a time, and its tiles give partial results.
    """

    tile: int  #: The side of a tile of the image.
    gradient: bool = False
    flipped: bool = False  #: The taps lie in reverse order.

    def __call__(self, k: Kernel) -> None:
        *box, (first, last) = tile_ranges(k, "column", "row", "depth")
        columns, rows = [(start, end - start) for start, end in box]
        c = _block(k, "c", (k.scratch + k.word("c.scratch")).cast(F32))
        a_strides = [k.word("a.pitch"), k.constant(1)]
        a_row, a_step = a_strides[::-1] if self.gradient else a_strides
        for start in k.range(first, last, k.word("block")):
            depth = start, (last - start).at_most(k.word("block"))
            a, b = self._operand(k, "a", rows, depth), self._operand(k, "b", columns, depth)
            for point in k.range(0, point_count(self.tile)):
                k.invoke(
                    BlockProduct(F32),
                    a=a + point * k.word("a.point"),
                    b=b + point * k.word("b.point"),
                    c=c["block"] + point * c["point"],
                    a_row=a_row,
                    a_step=a_step,
                    b_step=k.word("b.pitch"),
                    b_panel=panel_width(k.target, F32),
                    c_row=c["pitch"],
                    rows=rows[1],
                    columns=columns[1],
                    depth=depth[1],
                    adds=start > first,
                )
        if self.gradient:
            row = k.word("column_count") * TAPS * TAPS
            top = first // k.word("depth_span") * k.word("row_count") + rows[0]
            corner = k.buffer("c", F32) + top * row + columns[0] * TAPS * TAPS
            k.invoke(
                points.CollectFilters(self.tile),
                **c,
                filters=corner,
                row=row,
                rows=rows[1],
                columns=columns[1],
            )
        else:
            k.invoke(points.CollectImage(self.tile), **c, **_image(k, "c", rows, columns))
            _run_epilogues(k, self.tile, rows, columns)

    def _operand(self, k: Kernel, name: str, lines: Span, depth: Span) -> Pointer:
        address = k.variable(_prepared(k, name, lines, depth).address)
        with k.when(k.word(f"{name}.scratch").differs(0)):
            address.value = (k.scratch + k.word(f"{name}.scratch")).address
            self.spread(k, name, lines, depth, Pointer.at(address.value, F32))
        return Pointer.at(address.value, F32)

    def spread(self, k: Kernel, name: str, lines: Span, depth: Span, to: Pointer) -> None:
        block, patch = _block(k, name, to), self.tile + TAPS - 1
        if self.gradient:
            routine = points.SpreadImage(self.tile, self.tile if name == "a" else patch)
            k.invoke(routine, **block, **_image(k, name, depth, lines))
        elif name == "a":
            k.invoke(points.SpreadImage(self.tile, patch), **block, **_image(k, name, lines, depth))
        else:
            row, column = k.word("b.row"), k.word("b.column")
            block |= {"row": row, "column": column, "rows": depth[1], "columns": lines[1]}
            corner = k.buffer("b", F32) + depth[0] * row + lines[0] * column
            k.invoke(points.SpreadFilters(self.tile, self.flipped), **block, filters=corner)


@dataclass(frozen=True)
class Prepare:
    """Spreads every block of one operand, a block a tile."""

    product: WinogradProduct
    name: str

    def __call__(self, k: Kernel) -> None:
        box = tile_ranges(k, "depth", _AXES[self.name])
        depth, lines = [(start, end - start) for start, end in box]
        self.product.spread(k, self.name, lines, depth, _prepared(k, self.name, lines, depth))


_AXES = {"a": "row", "b": "column"}


def _prepared(k: Kernel, name: str, lines: Span, depth: Span) -> Pointer:
    number = lines[0] // k.word(f"{_AXES[name]}_span") * k.word("blocks") + depth[0] // k.word(
        "block"
    )
    return k.buffer(f"{name}.prepared", F32) + number * k.word(f"{name}.size")


def _block(k: Kernel, name: str, start: Pointer) -> dict[str, Any]:
    return {"block": start, "pitch": k.word(f"{name}.pitch"), "point": k.word(f"{name}.point")}


def _image(k: Kernel, name: str, tiles: Span, channels: Span) -> dict[str, Any]:
    words = {key: k.word(f"{name}.{key}") for key in points.IMAGE}
    image = k.buffer(name, F32) + channels[0]
    return words | {"image": image, "first": tiles[0], "rows": tiles[1], "columns": channels[1]}


def _run_epilogues(k: Kernel, side: int, tiles: Span, channels: Span) -> None:
    """On each run of pixels that these tiles cover."""
    height, width, down, across = (k.word(f"c.{key}") for key in points.IMAGE[:4])
    start, end = tiles[0], tiles[0] + tiles[1]
    for band in k.range(start // across, (end + across - 1) // across):
        left = (start - band * across).at_least(0) * side
        count = ((end - band * across) * side).at_most(width) - left
        top = band % down * side
        corner = (band // down * height + top) * width + left
        covered = (height - top).at_most(side) * width
        run = select(count.equals(width), covered, count)
        for pixel in k.range(corner, corner + covered, run.at_least(width)):
            run_epilogue(k, (pixel, pixel + run), (channels[0], channels[0] + channels[1]))
