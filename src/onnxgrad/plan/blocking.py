"""Cuts a matrix product in tiles for threads, and in blocks for the caches."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from onnxgrad.kernels.block import TILE_ROWS, panel_width
from onnxgrad.kernels.loops import BOX_BYTES
from onnxgrad.kernels.matmul import MatMul, Packing
from onnxgrad.plan.axes import ceil_div, even_span, round_up
from onnxgrad.plan.fitting import Machine
from onnxgrad.plan.regions import Launch

#: Steps of the depth at a time: few enough that a strip of the left operand stays in the L1 cache.
BLOCK = 512
#: A small result of a sum that is several times this long is made in parts.
PART = 2048
MOST_IN_PARTS = 1 << 19
#: The elements of the result that an epilogue gets at a time.
BAND = 24 << 10
#: The rows of the left operand that are rounded at a time: whole strips and whole vectors.
STAGED_ROWS = 48
#: In the time of one register tile: packing a panel, and fetching or rounding a strip.
PACK_COST, FETCH_COST, ROUND_COST = 6, 0.1, 1.5
#: The share of a tile's time by which the last thread is expected to be late.
STRAGGLER = 0.1


class Sizes(NamedTuple):
    batches: int
    rows: int
    depth: int
    columns: int


def blocked(
    kernel: MatMul, sizes: Sizes, left: Packing, is_packed: bool, may_split: bool, machine: Machine
) -> Launch:
    """A launch that has all but its operands. If b `is_packed`, no tile has to copy it."""
    target, itemsize = machine.target, kernel.dtype.itemsize
    lanes, width = target.lanes(kernel.dtype), panel_width(target, kernel.dtype)
    batches, rows, depth, columns = sizes
    # The only choices here that the order of the sums depends on. Threads play no part in them.
    parts = min(depth // PART, MOST_IN_PARTS // (batches * rows * columns)) if may_split else 1
    part = even_span(depth, parts - parts % 2, 2)
    block = even_span(part, ceil_div(part, BLOCK), 2)
    steps = round_up(block >> kernel.paired, lanes)

    launch = Launch(kernel, {"block": block, "b.step": width, "b.panel": steps * width})
    launch.cut("depth", depth, part)
    wanted = machine.tiles_for(batches * (rows + TILE_ROWS) * depth * ceil_div(columns, lanes))
    launch.cut("batch", batches, even_span(batches, ceil_div(wanted, launch.tiles)))
    height, span = _tile(
        _Product(rows, columns, width, is_packed, kernel.paired),
        max(target.cache_bytes // (steps * width * itemsize), 1) * width,
        ceil_div(wanted, launch.tiles),
        machine.threads // math.gcd(machine.threads, launch.tiles),
    )
    launch.cut("row", rows, height)
    launch.cut("column", columns, span)
    launch.arguments["band"] = round_up(ceil_div(BAND, span), TILE_ROWS)
    launch.scratch = BOX_BYTES + (0 if is_packed else steps * round_up(span, width) * itemsize)
    if kernel.paired:
        # Either way with a vector to spare, which also keeps the strides off powers of two.
        across, down = (
            (steps + 2 * lanes, 1) if left is Packing.TURN else (1, STAGED_ROWS + 2 * lanes)
        )
        launch.arguments.update({"a.staged_row": across, "a.staged_step": down})
        launch.arguments.update({"a.staged": launch.scratch, "band": STAGED_ROWS})
        launch.scratch += max(across * STAGED_ROWS, down * steps) * itemsize
    launch.flops = 2 * math.prod(sizes)
    return launch


class _Product(NamedTuple):
    rows: int
    columns: int
    panel: int
    is_packed: bool
    paired: bool


@functools.lru_cache(4096)
def _tile(product: _Product, widest: int, wanted: int, threads: int) -> tuple[int, int]:
    """The rows and columns of the tile with which the last thread finishes soonest."""
    rows, columns, panel, is_packed, paired = product
    unit = panel if is_packed else panel // 2
    # Threads that keep to their own rows need nothing from each other's caches.
    by_rows = is_packed and rows >= 2 * TILE_ROWS * threads

    def cost(tile: tuple[int, int]) -> tuple[bool, float]:
        down, across = ceil_div(rows, tile[0]), ceil_div(columns, tile[1])
        strips, panels = tile[0] / TILE_ROWS, min(tile[1], columns) / panel
        one = strips * panels + PACK_COST * panels * (not is_packed)
        one += strips * (ROUND_COST if paired else FETCH_COST)
        rounds = ceil_div(down * across, min(threads, wanted)) + STRAGGLER * (wanted > 1)
        return by_rows and down % threads != 0, one * rounds

    fewest = ceil_div(columns, widest)
    tiles = [
        (even_span(rows, down, 2), even_span(columns, across, unit))
        for across in range(fewest, min(ceil_div(columns, unit), fewest + wanted - 1) + 1)
        for down in range(1, min(ceil_div(rows, TILE_ROWS), ceil_div(wanted, across)) + 1)
    ]
    return min(tiles, key=cost)
