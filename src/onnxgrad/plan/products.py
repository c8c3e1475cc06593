"""Fits the matrix kernel to a contraction: which axes are batch, rows, depth and columns."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from onnxgrad.dtypes import I64, Array
from onnxgrad.kernels.loops import BOX_BYTES
from onnxgrad.kernels.matmul import TILE_ROWS, MatMul, Packing, tile_vectors
from onnxgrad.ops import Dot
from onnxgrad.ops.views import Ints, permuted
from onnxgrad.plan.axes import Axis, ceil_div, collapse, even_span, round_up
from onnxgrad.plan.fitting import Loops, Machine, fit_loops
from onnxgrad.plan.nests import Nest
from onnxgrad.plan.regions import Launch, Region

DEPTH_SPAN = 1024
#: The elements of the result that an epilogue gets at a time.
BAND = 12 << 10
#: In the time of one register tile: packing a panel, and fetching a strip of the left operand.
PACK_COST, FETCH_COST = 6, 0.02
#: The share of a tile's time by which the last thread is expected to be late.
STRAGGLER = 0.1
#: A right operand up to this many bytes, or used by up to this many rows, is not worth packing.
SMALL_BLOCK = 32 << 10
FEW_ROWS = 2 * TILE_ROWS
A, B, C = range(3)


class Factor(NamedTuple):
    region: Region
    labels: Ints

    def stride(self, label: int) -> int:
        return self.region.strides[self.labels.index(label)] if label in self.labels else 0


class Tables:
    """Offsets along several axes, made once for each plan."""

    def __init__(self) -> None:
        self.get = functools.cache(self._make)

    @staticmethod
    def _make(*axes: tuple[int, int]) -> Array:
        table = np.zeros(1, I64)
        for extent, stride in axes:
            table = np.add.outer(table, np.arange(extent) * stride).reshape(-1)
        return table

    def of(self, axes: Sequence[Axis], operand: int) -> Array:
        return self.get(*[(axis.extent, axis.strides[operand]) for axis in axes])


def product_launch(
    dot: Dot,
    factors: Sequence[Region],
    result: Region,
    epilogue: Nest | None,
    machine: Machine,
    tables: Tables,
    row_major: Callable[[Region], Region],
) -> Launch:
    """`row_major` copies a region. Both factors are in memory."""
    extents = dot.extents(factors[0].shape, factors[1].shape)
    a, b = Factor(factors[0], dot.left), Factor(factors[1], dot.right)
    free = [x for x in dot.out if (x in a.labels) != (x in b.labels)]
    last = next((x for x in reversed(free) if extents[x] != 1), free[-1])
    if last in a.labels:
        a, b = b, a  # The result's last axis goes in the lanes.
    summed = [label for label in dot.summed if extents[label] != 1]
    summed.sort(key=lambda label: -abs(b.stride(label)))
    along_depth = collapse(Axis(extents[x], (b.stride(x),)) for x in summed)
    if b.stride(last) != 1 and extents[last] > 1 and [x.strides for x in along_depth] != [(1,)]:
        b = _with_last(b, last, row_major)
    c = Factor(result, dot.out)
    following = dict(zip(dot.out, epilogue.geometry().axes(), strict=True)) if epilogue else {}

    def axes(labels: Sequence[int]) -> list[Axis]:
        return collapse(
            Axis(
                extents[x],
                (
                    a.stride(x),
                    b.stride(x),
                    c.stride(x),
                    *(following[x].strides if x in following else ()),
                ),
            )
            for x in labels
        )

    batch, rows = (
        axes([x for x in dot.out if x not in free]),
        axes([x for x in free if x not in b.labels]),
    )
    others = axes([x for x in free if x in b.labels])
    unit = Axis(1, (0, 1, 1, *[0] * (len(epilogue.operands) if epilogue else 0)))
    # At some sizes a symbolic last axis has extent 1, and what is left is no row of the result.
    columns = others.pop() if others and others[-1].strides[C] == 1 else unit
    batch += others
    if columns.strides[B] == 1:
        summed.sort(key=lambda label: -abs(a.stride(label)))
    depth = axes(summed)
    launch = _blocked(result, batch, rows, depth, columns, machine)
    launch.arguments.update(a=a.region.address, b=b.region.address, c=result.address)
    launch.arguments.update((f"{x}.batch", tables.of(batch, n)) for n, x in enumerate("abc"))
    launch.arguments.update((f"{x}.row", tables.of(rows, n)) for n, x in ((A, "a"), (C, "c")))
    launch.arguments.update((f"{x}.depth", tables.of(depth, n)) for n, x in enumerate("ab"))
    launch.reads, launch.writes = [a.region, b.region], [result]
    if epilogue is not None:
        *outer, lane = [Axis(x.extent, x.strides[3:]) for x in (*batch, *rows, columns)]
        loops = Loops(tuple(collapse(outer)), (), lane)
        _attach(
            launch, epilogue.launch(fit_loops(epilogue.geometry(), loops, machine.target, True))
        )
    return launch


def _with_last(factor: Factor, last: int, row_major: Callable[[Region], Region]) -> Factor:
    """A copy in which the axis `last` is adjacent in memory, and the others keep their order."""
    region = factor.region
    order = sorted(
        range(len(factor.labels)),
        key=lambda axis: (factor.labels[axis] == last, -abs(region.strides[axis])),
    )
    moved = region._replace(
        shape=permuted(region.shape, order), strides=permuted(region.strides, order)
    )
    return Factor(row_major(moved), permuted(factor.labels, order))


def _attach(launch: Launch, epilogue: Launch) -> None:
    result = launch.writes[0].source
    busy = [result, *(region.source for region in launch.reads)]
    launch.overwrites = [
        (new, old) for new, old in epilogue.overwrites if new is not result and old not in busy
    ]
    launch.reads += [region for region in epilogue.reads if region.source is not result]
    launch.writes += [region for region in epilogue.writes if region.source is not result]
    launch.flops += epilogue.flops
    launch.epilogue = epilogue


def _blocked(
    result: Region,
    batch: list[Axis],
    rows: list[Axis],
    depth: list[Axis],
    columns: Axis,
    machine: Machine,
) -> Launch:
    target, itemsize = machine.target, result.dtype.itemsize
    batches, height, length = (math.prod(x.extent for x in axes) for axes in (batch, rows, depth))
    lanes = target.lanes(result.dtype)
    width = lanes * tile_vectors(target)
    # The only choice here that the order of the sums depends on. Threads play no part in it.
    depth_span = even_span(length, ceil_div(length, DEPTH_SPAN))
    packing = Packing.COPY if columns.strides[B] == 1 else Packing.TRANSPOSE
    in_cache = length * columns.extent * itemsize <= SMALL_BLOCK
    if packing is Packing.COPY and len(depth) == 1 and columns.extent % lanes == 0:
        packing = Packing.NONE if in_cache or height <= FEW_ROWS else packing

    vectors = ceil_div(columns.extent, lanes)
    wanted = machine.tiles_for(batches * (height + TILE_ROWS) * length * vectors)
    batch_span = even_span(batches, wanted)
    wanted = ceil_div(wanted, ceil_div(batches, batch_span))
    column_tiles, row_tiles = _grid(
        ceil_div(columns.extent, width),
        ceil_div(height, TILE_ROWS),
        max(target.cache_bytes // (depth_span * width * itemsize), 1),
        wanted,
        machine.threads,
    )
    spans = {
        "batch": (batches, batch_span),
        "row": (height, even_span(height, row_tiles, TILE_ROWS)),
        "column": (columns.extent, even_span(columns.extent, column_tiles, width)),
    }
    launch = Launch(MatMul(result.dtype), {"depth_count": length, "depth_span": depth_span})
    for axis, (count, span) in spans.items():
        tiles = ceil_div(count, span)
        launch.arguments.update(
            {f"{axis}_count": count, f"{axis}_span": span, f"{axis}_tiles": tiles}
        )
        launch.tiles *= tiles
    step = depth[0].strides[B] if depth else 0
    launch.arguments.update({"packing": packing, "b.column": columns.strides[B], "b.step": step})
    band = round_up(ceil_div(BAND, spans["column"][1]), TILE_ROWS)
    launch.arguments.update(band=band, epilogue=0, epilogue_arguments=0)
    launch.scratch = BOX_BYTES + round_up(depth_span, lanes) * spans["column"][1] * itemsize
    launch.flops = 2 * batches * height * length * columns.extent
    return launch


@functools.lru_cache(4096)
def _grid(panels: int, strips: int, most_panels: int, wanted: int, threads: int) -> tuple[int, int]:
    """The tiles across and down with which the last thread finishes soonest."""

    def time(across: int, down: int) -> float:
        width, height = ceil_div(panels, across), ceil_div(strips, down)
        tiles = ceil_div(panels, width) * ceil_div(strips, height)
        one = width * height + PACK_COST * width + FETCH_COST * height
        return one * (ceil_div(tiles, min(threads, wanted)) + STRAGGLER * (wanted > 1))

    fewest = ceil_div(panels, most_panels)
    grids = [
        (across, down)
        for across in range(fewest, min(panels, fewest + wanted - 1) + 1)
        for down in range(1, min(strips, ceil_div(wanted, across)) + 1)
    ]
    return min(grids, key=lambda grid: time(*grid))
