"""Fits a loop nest to its extents and strides: which axis fills the lanes, and what a tile is."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from onnxgrad.codegen import Target
from onnxgrad.dtypes import F32, DType
from onnxgrad.kernels.loops import LoopNest
from onnxgrad.kernels.program import (
    CONSTANT,
    Access,
    Apply,
    Combine,
    Program,
    Read,
    Source,
    Store,
    Varies,
)
from onnxgrad.ops import Keep, Reduce
from onnxgrad.ops.views import Ints
from onnxgrad.plan.axes import Axis, axes_of, ceil_div, collapse, even_span, round_up
from onnxgrad.plan.regions import Buffer, Check, Launch, Region, Word

#: Instructions that are worth another thread's while, and tiles a thread to even out the load.
GRAIN = 12_000
TILES_PER_THREAD = 8
#: A sum longer than these is cut in parts, for accuracy and for threads, by its shape alone.
PART_ALONG_LANES = 1 << 14
PART_ACROSS_LANES = 64
GATHER_COST = 24
LONG_ROW = 2048


class Machine(NamedTuple):
    target: Target
    threads: int

    def tiles_for(self, instructions: int) -> int:
        most = self.threads * TILES_PER_THREAD if self.threads > 1 else 1
        wanted = min(instructions // GRAIN, most)
        return wanted - wanted % self.threads if wanted > self.threads else max(wanted, 1)


@dataclass
class Nest:
    """A program with its operands, each with the domain's rank: those read, then those stored."""

    program: Program
    operands: list[Region]
    domain: Ints
    serial: Ints = ()
    indexed: dict[int, int] = field(default_factory=dict)
    checks: dict[int, Check] = field(default_factory=dict)

    def axes(self) -> list[Axis]:
        strides = [
            [
                0 if n == 1 or axis == self.indexed.get(number) else step
                for axis, (n, step) in enumerate(zip(x.shape, x.strides, strict=True))
            ]
            for number, x in enumerate(self.operands)
        ]
        return axes_of(self.domain, strides)


class Loops(NamedTuple):
    rows: list[Axis]
    inner: list[Axis]
    lane: Axis | None
    lanes_inner: bool = False


def copy_program(dtype: DType) -> Program:
    return Program((Read(0, dtype),), (Store(1, 0, inner=False),))


def _sum_program(reduction: type[Reduce], dtype: DType) -> Program:
    return Program((Read(0, dtype), Combine(reduction, dtype, (0,))), (Store(1, 1, inner=False),))


def launches(nest: Nest, machine: Machine) -> list[Launch]:
    """The nest, followed by the nests that add up its parts if it was split."""
    if any(extent == 0 for axis, extent in enumerate(nest.domain) if axis not in nest.serial):
        return []
    if 0 in nest.domain and not _drop_empty_work(nest):
        return []
    loops = _choose_loops(nest, machine.target)
    span = _part_span(loops) if nest.program.can_split else None
    if span is None:
        return [_tiled(nest, loops, machine, None)]
    parts = ceil_div((loops.inner[0] if loops.inner else loops.lane).extent, span)
    following, part_strides = [], {}
    for store in nest.program.stores:
        if not store.inner:
            result, step = nest.operands[store.operand], nest.program.steps[store.step]
            assert isinstance(step, Combine)
            partial = Region.fresh(result.dtype, (parts, *result.shape))
            nest.operands[store.operand] = result._replace(source=partial.source)
            part_strides[f"{store.operand}.part"] = result.size
            total = result._replace(shape=(1, *result.shape), strides=(0, *result.strides))
            program = _sum_program(step.reduction, step.dtype)
            following += launches(Nest(program, [partial, total], partial.shape, (0,)), machine)
    first = _tiled(nest, loops, machine, span)
    first.arguments.update(part_strides)
    first.overwrites.clear()
    return [first, *following]


def _drop_empty_work(nest: Nest) -> bool:
    """Leave only the stores of empty reductions, if there are any, and nothing that loads."""
    stores = tuple(store for store in nest.program.stores if not store.inner)
    nest.program = Program(nest.program.steps, stores)
    for number, region in enumerate(nest.operands[: nest.program.reads]):
        if region.size == 0:
            nest.operands[number] = Region.filled(np.zeros((), region.dtype), region.shape)
    return bool(stores)


def _choose_loops(nest: Nest, target: Target) -> Loops:
    axes = nest.axes()
    rows = collapse(axis for number, axis in enumerate(axes) if number not in nest.serial)
    inner = collapse(axes[number] for number in nest.serial)
    choices = [Loops(rows[:n] + rows[n + 1 :], inner, rows[n]) for n in reversed(range(len(rows)))]
    if inner and not any(store.accumulate for store in nest.program.stores):
        choices.append(Loops(rows, inner[:-1], inner[-1], lanes_inner=True))
    width = target.lanes(F32)

    def cost(loops: Loops) -> tuple[bool, float]:
        assert loops.lane is not None
        extent = max(loops.lane.extent, 1)
        gathers = sum(step not in (0, 1) for step in loops.lane.strides)
        vectors = ceil_div(extent, width) * (nest.program.cost + GATHER_COST * gathers)
        overhead = 4 + 12 * len(nest.program.reductions) * loops.lanes_inner
        # The plain choice stands at nearly all sizes, so that a new size needs no new code.
        return gathers > 0 or extent < 4, (vectors + overhead) / extent

    return min(choices, key=cost) if choices else Loops(rows, inner, None)


def _part_span(loops: Loops) -> int | None:
    """How much of the first inner axis one part of the sums covers, if they are to be split."""
    assert loops.lane is not None or not loops.inner
    inner = [*loops.inner, loops.lane] if loops.lanes_inner and loops.lane else loops.inner
    length = math.prod(axis.extent for axis in inner)
    part = PART_ALONG_LANES if loops.lanes_inner else PART_ACROSS_LANES
    if length <= 2 * part:
        return None
    return max(part * inner[0].extent // length, 1)


def _access(region: Region, number: int, loops: Loops) -> Access:
    lane = loops.lane.strides[number] if loops.lane else 0
    others = [[axis.strides[number] for axis in axes] for axes in (loops.rows, loops.inner)]
    varies = Varies.ROW if any(others[0]) else CONSTANT
    varies |= Varies.INNER if any(others[1]) or (lane and loops.lanes_inner) else CONSTANT
    varies |= Varies.LANE if lane else CONSTANT
    if isinstance(region.source, Buffer | Word):
        source = Source.MEMORY if isinstance(region.source, Buffer) else Source.WORD
    else:
        reach = region.start + sum(
            max(n * step, 0) for n, step in zip(region.shape, region.strides, strict=True)
        )
        even = all(step % 2 == 0 for step in (region.start, *others[0], *others[1]))
        source = Source.EVEN_INDEX if lane == 1 and even and reach < 2**32 else Source.INDEX
    return Access(source, varies, strided=lane not in (0, 1))


def _unroll(program: Program, accesses: tuple[Access, ...], lane: Axis, target: Target) -> int:
    """Enough independent vectors to hide latency, but no more code than that takes."""
    if any(access.strided for access in accesses):
        return 1
    is_random = any(isinstance(step, Apply) and isinstance(step.op, Keep) for step in program.steps)
    # The generator is one long chain, and gives two vectors at a time.
    return target.registers // (4 if is_random and lane.extent >= LONG_ROW else 8)


def bind_nest(nest: Nest, loops: Loops, target: Target, is_epilogue: bool = False) -> Launch:
    """The kernel for these loops, and every argument but those that say what a tile is."""
    program, operands = nest.program, nest.operands
    accesses = tuple([_access(region, number, loops) for number, region in enumerate(operands)])
    unroll = _unroll(program, accesses, loops.lane, target) if loops.lane else 0
    kernel = LoopNest(
        program, accesses, len(loops.rows), len(loops.inner), loops.lanes_inner, unroll, is_epilogue
    )
    stored = program.reads
    launch = Launch(kernel, {}, reads=operands[:stored], writes=operands[stored:])
    named = [(f"row{n}", axis) for n, axis in enumerate(loops.rows)]
    named += [(f"inner{n}", axis) for n, axis in enumerate(loops.inner)]
    arguments = launch.arguments
    arguments.update((name, axis.extent) for name, axis in named)
    named += [("lane", loops.lane)] if loops.lane else []
    for number, region in enumerate(operands):
        source = region.source
        if isinstance(source, Word):
            arguments[str(number)] = source.bits
            continue
        arguments[str(number)] = region.address if isinstance(source, Buffer) else region.start
        arguments.update((f"{number}.{name}", axis.strides[number]) for name, axis in named)
        arguments[f"{number}.part"] = 0
    for number, axis in nest.indexed.items():
        arguments[f"{number}.index"] = operands[number].strides[axis]
    arguments.update((f"check{step}", check) for step, check in nest.checks.items())
    launch.overwrites = _overwrites(nest, kernel)
    launch.flops = math.prod(nest.domain) * sum(not isinstance(x, Read) for x in program.steps)
    return launch


def _overwrites(nest: Nest, kernel: LoopNest) -> list[tuple[Buffer, Buffer]]:
    """Outputs may take the place of inputs that are read at the same index, and no later."""
    steps, reads = nest.program.steps, nest.operands[: nest.program.reads]

    def priority(store: Store) -> int:
        step = steps[store.step]
        return step.op.inplace_priority if isinstance(step, Apply) else 0

    pairs = []
    whole = [region for region in reads if region.is_whole]
    for store in sorted(nest.program.stores, key=priority, reverse=True) if whole else ():
        output = nest.operands[store.operand]
        if store.accumulate or not output.is_whole:
            continue
        for region in whole:
            if region.buffer.size == output.buffer.size and all(
                other.shape == output.shape
                and other.is_whole
                and kernel.schedule.reads_before(number, store)
                for number, other in enumerate(reads)
                if other.source is region.source
            ):
                pairs.append((output.buffer, region.buffer))
    return pairs


def _tiled(nest: Nest, loops: Loops, machine: Machine, part_span: int | None) -> Launch:
    launch = bind_nest(nest, loops, machine.target)
    kernel = launch.definition
    assert isinstance(kernel, LoopNest)
    width = machine.target.lanes(F32)
    block = width * max(kernel.unroll, 1)
    rows, inner = (math.prod(axis.extent for axis in axes) for axes in (loops.rows, loops.inner))
    lanes = loops.lane.extent if loops.lane else 1
    first_inner = loops.inner[0].extent if loops.inner else 1
    inner_span = (part_span if loops.inner else None) or max(first_inner, 1)
    inner_tiles = max(ceil_div(first_inner, inner_span), 1)
    cost = nest.program.cost + GATHER_COST * sum(access.strided for access in kernel.accesses)
    wanted = machine.tiles_for(rows * inner * ceil_div(lanes, width) * cost)
    row_span = even_span(rows, ceil_div(wanted, inner_tiles))
    row_tiles = ceil_div(rows, row_span)
    if loops.lanes_inner:
        lane_span = (None if loops.inner else part_span) or max(lanes, 1)
    else:
        lane_span = even_span(lanes, wanted // (row_tiles * inner_tiles), block)
    lane_tiles = max(ceil_div(lanes, lane_span), 1)
    stash_length = round_up(inner * (round_up(lanes, width) if loops.lanes_inner else block), 64)
    launch.arguments.update(
        rows=rows,
        lanes=lanes,
        row_span=row_span,
        inner_span=inner_span,
        lane_span=lane_span,
        inner_tiles=inner_tiles,
        lane_tiles=lane_tiles,
        stash_length=stash_length,
    )
    launch.tiles = row_tiles * inner_tiles * lane_tiles
    launch.scratch = stash_length * kernel.schedule.stash_bytes
    return launch
