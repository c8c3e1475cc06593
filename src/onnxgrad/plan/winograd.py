"""Fits the Winograd kernel to a convolution: its blocks, and which operands are spread first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from onnxgrad.dtypes import F32
from onnxgrad.kernels.block import TILE_ROWS
from onnxgrad.kernels.loops import BOX_BYTES
from onnxgrad.kernels.points import IMAGE, NODES, TAPS, point_count
from onnxgrad.kernels.winograd import Prepare, WinogradProduct
from onnxgrad.memory import ALIGNMENT
from onnxgrad.ops.views import inverse
from onnxgrad.ops.windows import Window
from onnxgrad.passes.winograd import Winograd, WinogradGradient
from onnxgrad.plan.axes import ceil_div, even_span, round_up
from onnxgrad.plan.fitting import Machine
from onnxgrad.plan.nests import Nest, in_parts
from onnxgrad.plan.regions import Launch, Region
from onnxgrad.plan.timeline import Timeline

_LINE = ALIGNMENT // F32.itemsize


class Blocks(NamedTuple):
    rows: int
    columns: int
    depth: int
    part: int  #: The depth that one tile sums.
    prepared: str  #: Of "a" and "b".


#: Smaller tiles pay more for their transforms, and larger ones round more.
UNUSUAL = 1.1
#: A block's side. Its products then take a good deal longer than its transforms.
SIDE = 64
#: The tiles in a block whose filters were spread beforehand, and so cost nothing to use again.
FEW_TILES = 3 * TILE_ROWS
#: An operand is spread beforehand if it is used this often, and stays within this many bytes.
REUSE, MOST_PREPARED = 3, 4 << 20
#: The fewest tiles in one partial sum of the filters' gradient, and what such sums should
#: bring a launch's tiles up to.
PART, ENOUGH_TILES = 128, 16


def choose_tile(height: int, width: int) -> int:
    """The side with the fewest points over an image. Other sides than 4 must be well worth it."""

    def cost(side: int) -> float:
        points = ceil_div(height, side) * ceil_div(width, side) * point_count(side)
        return points * (1 if side == 4 else UNUSUAL)

    return min(NODES, key=cost)


def choose_blocks(
    kernel: WinogradProduct, rows: int, columns: int, depth: int, machine: Machine
) -> Blocks:
    """The order of the sums depends on `depth` and `part`, so threads play no part in those."""
    lanes = machine.target.lanes(F32)

    def span(extent: int, most: int) -> int:
        return even_span(extent, ceil_div(extent, most), lanes)

    def fits(lines: int) -> bool:
        return lines * depth * point_count(kernel.tile) * F32.itemsize <= MOST_PREPARED

    if kernel.gradient:
        height, width = span(rows, SIDE), span(columns, SIDE)
        blocks = ceil_div(rows, height) * ceil_div(columns, width)
        parts = min(depth // PART, ceil_div(ENOUGH_TILES, blocks))
        part = even_span(depth, parts - parts % 2)
        step = even_span(part, ceil_div(part, SIDE))
        part = round_up(part, step)
    else:
        is_spread = fits(columns) and rows > REUSE * FEW_TILES
        count = ceil_div(rows, FEW_TILES if is_spread else SIDE)
        height = even_span(rows, round_up(count, machine.threads) if count > REUSE else count, 2)
        width = span(columns, SIDE if height <= SIDE // 2 else SIDE // 2)
        step = span(depth, SIDE if is_spread else SIDE // 2)
        part = round_up(depth, step)
    uses = {"a": (ceil_div(columns, width), rows), "b": (ceil_div(rows, height), columns)}
    prepared = [name for name, (count, lines) in uses.items() if count >= REUSE and fits(lines)]
    return Blocks(height, width, step, part, "".join(prepared))


def winograd_launches(
    op: Winograd | WinogradGradient,
    factors: Sequence[Region],
    result: Region,
    epilogue: Nest | None,
    timeline: Timeline,
) -> list[Launch]:
    x, other = factors
    if other.size == 0:  # The gradient from an empty batch.
        timeline.fill(result, 0)
        return []
    if x.size == 0:  # Nothing but padding, and the kernel needs a pixel to read in its place.
        timeline.fill(x := Region.fresh(F32, tuple([max(n, 1) for n in x.shape])), 0)
    x = _channels_last(x, timeline)
    y = other if isinstance(op, WinogradGradient) else result
    tile = choose_tile(*y.shape[1:3])
    grid = [ceil_div(n, tile) for n in y.shape[1:3]]
    tiles = y.shape[0] * math.prod(grid)
    if isinstance(op, WinogradGradient):
        dy = _channels_last(other, timeline)
        arguments = _image("a", dy, grid) | _image("b", x, grid, op.gradient.conv.windows)
        sizes = dy.shape[-1], x.shape[-1], tiles
        kernel, operands = WinogradProduct(tile, gradient=True), [dy, x]
    else:
        w = _taps_last(other, timeline)
        kernel, operands = WinogradProduct(tile, flipped=w.strides[1] < 0), [x, w]
        arguments = _image("a", x, grid, op.conv.windows) | _image("c", result, grid)
        first = w._replace(start=w.start - kernel.flipped * (TAPS * TAPS - 1))
        arguments |= {"b": first.address, "b.row": w.strides[2], "b.column": w.strides[3]}
        sizes = tiles, w.shape[3], w.shape[2]
    machine = timeline.machine
    blocks = choose_blocks(kernel, *sizes, machine)
    launch = Launch(kernel, arguments, reads=operands, writes=[result])
    preparing = _lay_out(launch, kernel, sizes, blocks, machine)
    if epilogue is not None:
        *rows, lane = epilogue.geometry().axes()
        epilogue.follow(launch, rows, lane, machine.target)
    totalling: list[Launch] = []
    if blocks.part < sizes[2]:
        launch.writes[0], totalling = in_parts(result, ceil_div(sizes[2], blocks.part), machine)
    launch.arguments["c"] = launch.writes[0].address
    return [*preparing, launch, *totalling]


def _channels_last(image: Region, timeline: Timeline) -> Region:
    return image if image.strides[-1] == 1 else timeline.copied(image)


def _taps_last(w: Region, timeline: Timeline) -> Region:
    """With each filter's taps adjacent, in order or in reverse."""
    if w.strides[:2] in ((TAPS, 1), (-TAPS, -1)):
        return w
    order = (3, 2, 0, 1)
    return timeline.copied(w.turned(order)).turned(inverse(order))


def _image(name: str, x: Region, grid: list[int], windows: Sequence[Window] = ()) -> dict[str, Any]:
    """The arguments that describe x, with a `grid` of tiles on each example."""
    padding = [window.before for window in windows] or [0, 0]
    words = (*x.shape[1:3], *grid, *padding, *x.strides[:3])
    return {name: x.address} | {f"{name}.{key}": n for key, n in zip(IMAGE, words, strict=True)}


def _lay_out(
    launch: Launch, kernel: WinogradProduct, sizes: Sequence[int], blocks: Blocks, machine: Machine
) -> list[Launch]:
    """Cut `launch` in tiles and place its blocks. Gives the launches that prepare operands."""
    rows, columns, depth = sizes
    arguments, launch.scratch = launch.arguments, BOX_BYTES
    for axis in (
        ("row", rows, blocks.rows),
        ("column", columns, blocks.columns),
        ("depth", depth, blocks.part),
    ):
        launch.cut(*axis)
    arguments.update(block=blocks.depth, blocks=ceil_div(depth, blocks.depth))
    launch.flops = 2 * rows * columns * depth * (kernel.tile * TAPS) ** 2  # Of the direct sum.
    matrices = {
        "a": (blocks.depth, blocks.rows) if kernel.gradient else (blocks.rows, blocks.depth),
        "b": (blocks.depth, blocks.columns),
        "c": (blocks.rows, blocks.columns),
    }
    preparing = []
    for number, (name, (height, width)) in enumerate(matrices.items()):
        pitch = round_up(width, machine.target.lanes(F32))
        # An odd number of cache lines, or all the points would compete for the same few.
        point = (ceil_div(height * pitch, _LINE) | 1) * _LINE
        arguments.update({f"{name}.pitch": pitch, f"{name}.point": point, f"{name}.scratch": 0})
        arguments[f"{name}.size"] = size = point_count(kernel.tile) * point
        if name in blocks.prepared:
            axis = [("row", rows, blocks.rows), ("column", columns, blocks.columns)][number]
            prepare = Launch(Prepare(kernel, name), {**arguments}, reads=[launch.reads[number]])
            prepare.cut(*axis)
            prepare.cut("depth", depth, blocks.depth)
            launch.reads[number] = spread = Region.fresh(F32, (prepare.tiles, size))
            prepare.writes = [spread]
            prepare.arguments[f"{name}.prepared"] = arguments[f"{name}.prepared"] = spread.address
            preparing.append(prepare)
        else:
            arguments.update(
                {f"{name}.scratch": launch.scratch, f"{name}.prepared": launch.reads[0].address}
            )
            launch.scratch += size * F32.itemsize
    return preparing
