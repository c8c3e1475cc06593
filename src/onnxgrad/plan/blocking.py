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
PAIRS = TILE_ROWS // 2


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
    # Threads that keep to their own rows need nothing from each other's caches.
    by_rows = is_packed and rows >= 2 * TILE_ROWS * machine.threads
    across, down = _grid(
        ceil_div(columns, lanes) * lanes / width,
        rows / TILE_ROWS,
        max(target.cache_bytes // (steps * width * itemsize), 1),
        (0 if is_packed else PACK_COST, ROUND_COST if kernel.paired else FETCH_COST),
        ceil_div(wanted, launch.tiles),
        machine.threads // math.gcd(machine.threads, launch.tiles),
        by_rows,
    )
    span = even_span(columns, across, width)
    launch.cut("row", rows, even_span(rows, down, 2))
    launch.cut("column", columns, span)
    launch.arguments["band"] = round_up(ceil_div(BAND, span), TILE_ROWS)
    launch.scratch = BOX_BYTES + (0 if is_packed else steps * span * itemsize)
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


@functools.lru_cache(4096)
def _grid(
    panels: float,
    strips: float,
    most_panels: int,
    costs: tuple[float, float],
    wanted: int,
    threads: int,
    by_rows: bool,
) -> tuple[int, int]:
    """The tiles across and down with which the last thread finishes soonest.

    `costs` are what a tile pays for each of its panels and strips.
    """

    def time(across: int, down: int) -> float:
        width, height = (
            min(math.ceil(panels / across), panels),
            math.ceil(strips / down * PAIRS) / PAIRS,
        )
        tiles = math.ceil(panels / width) * math.ceil(strips / height - 1e-9)
        one = width * height + costs[0] * width + costs[1] * height
        return one * (ceil_div(tiles, min(threads, wanted)) + STRAGGLER * (wanted > 1))

    fewest = math.ceil(panels / most_panels)
    grids = [
        (across, down)
        for across in range(fewest, min(math.ceil(panels), fewest + wanted - 1) + 1)
        for down in range(1, min(math.ceil(strips), ceil_div(wanted, across)) + 1)
    ]
    return min(grids, key=lambda grid: (by_rows and grid[1] % threads != 0, time(*grid)))
