"""Turns each node of a fused graph into launches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxgrad.dtypes import BOOL
from onnxgrad.ir import Binding, Dim, Graph, Op, Result, Shape, Value
from onnxgrad.kernels import launcher, slots
from onnxgrad.ops import (
    Concat,
    Constant,
    Dot,
    Extents,
    Fold,
    Iota,
    LibraryOp,
    Literal,
    Pad,
    Scan,
    Scatter,
    View,
)
from onnxgrad.ops.fourier import Fourier
from onnxgrad.ops.reductions import RunningSum
from onnxgrad.ops.views import Ints, row_major
from onnxgrad.passes.fuse import Fused
from onnxgrad.plan import nests
from onnxgrad.plan.fitting import Machine
from onnxgrad.plan.fourier import fourier_launch
from onnxgrad.plan.library import library_launch
from onnxgrad.plan.nests import Nest
from onnxgrad.plan.products import Tables, product_launches
from onnxgrad.plan.programs import translate
from onnxgrad.plan.regions import OFFSETS, Address, Buffer, Check, Launch, Region
from onnxgrad.plan.running import running_launches
from onnxgrad.plan.table import Plan
from onnxgrad.plan.timeline import Loop, Timeline, part
from onnxgrad.plan.winograd import winograd_launches


def make_plan(graph: Graph, binding: Binding, updates: Sequence[int], machine: Machine) -> Plan:
    """The graph's last outputs are new contents for its inputs number `updates`.

    They are written after every check has passed, so a call that fails changes nothing.
    """
    planner = _Planner(binding, machine)
    timeline = planner.timeline
    inputs = [planner.fresh(x, timeline.new_slot()) for x in graph.inputs]
    returned = graph.outputs[: len(graph.outputs) - len(updates)]
    outputs = [planner.fresh(y, timeline.new_slot()) for y in returned]
    results = planner.run(graph, inputs)
    for result, output in zip(results, outputs, strict=False):
        timeline.deliver(result, output)
    changes = zip([inputs[index] for index in updates], results[len(outputs) :], strict=True)
    timeline.replace(list(changes), after_checks=True)
    return Plan(timeline, inputs, outputs, planner.constants)


_TRUE = np.ones(1, BOOL)
_ALWAYS = Buffer(1, slots.ABSOLUTE, _TRUE.ctypes.data)


class _Planner:
    def __init__(self, binding: Binding, machine: Machine) -> None:
        self.binding = binding
        self.timeline = Timeline(machine)
        self.tables = Tables()
        self.constants: list[Any] = []  #: What launches point into.
        self._ops: dict[Op, Op] = {}
        self._extents: dict[Dim, int] = {}

    def shape(self, shape: Shape) -> Ints:
        return tuple([self._extent(n) if isinstance(n, Dim) else n for n in shape])

    def _extent(self, dim: Dim) -> int:
        if dim not in self._extents:
            self._extents[dim] = dim.at(self.binding)
        return self._extents[dim]

    def _bound(self, op: Op) -> Any:
        if op not in self._ops:
            self._ops[op] = op.bind(self.binding)
        return self._ops[op]

    def fresh(self, value: Value, slot: int | None = None) -> Region:
        return Region.fresh(value.type.dtype, self.shape(value.type.shape), slot)

    def run(self, graph: Graph, arguments: Sequence[Region]) -> list[Region]:
        regions: dict[Value, Any] = dict(zip(graph.inputs, arguments, strict=True))
        for value in graph.nodes:
            self.timeline.origin = value.origin
            regions[value] = self._node(value, [regions[x] for x in value.inputs])
        return [regions[y] for y in graph.outputs]

    def _node(self, value: Value, inputs: list[Any]) -> Region | list[Region]:
        op, dtype, shape = value.op, value.type.dtype, self.shape(value.type.shape)
        match op:
            case Result(index):
                result: Region = inputs[0][index]
                return result
            case Fused():
                return self._kernel(value, op, inputs)
            case View():
                return self.timeline.view(self._bound(op), inputs[0], shape)
            case Literal():
                return Region.filled(self._bound(op).evaluate(), shape)
            case Iota():
                return Region(OFFSETS, dtype, shape, row_major(shape))
            case Constant() | Extents():
                self.constants.append(array := self._bound(op).evaluate())
                buffer = Buffer(array.nbytes, slots.ABSOLUTE, array.ctypes.data)
                return Region(buffer, dtype, shape, row_major(shape))
            case Concat(axis):
                joined, start = self.fresh(value), 0
                for region in inputs:
                    self.timeline.deliver(region, part(joined, axis, start, region.shape[axis]))
                    start += region.shape[axis]
                return joined
            case LibraryOp():
                return self._library(self._bound(op), inputs, self.fresh(value))
            case RunningSum():
                x, sums = self.timeline.row_major(inputs[0]), self.fresh(value)
                self.timeline.append(running_launches(x, sums, self.timeline.machine), "RunningSum")
                return sums
            case Scan():
                return self._loop(op, inputs)
        raise AssertionError(f"no pass has lowered {value}")

    def _library(self, op: LibraryOp, inputs: list[Region], result: Region) -> Region:
        timeline, launch = self.timeline, None
        if isinstance(op, Fourier):
            inputs = [timeline.row_major(inputs[0])]
            launch = fourier_launch(op, inputs[0], result, timeline.machine)
        if launch is None:
            launch, callback = library_launch(op, list(map(timeline.in_memory, inputs)), result)
            self.constants.append(callback)
        timeline.append([launch], type(op).__name__)
        return result

    def _kernel(self, node: Value, kernel: Fused, inputs: list[Region]) -> list[Region]:
        timeline, translation, body = self.timeline, translate(node), kernel.body
        results = [self.fresh(y) for y in body.outputs]
        regions = dict(zip((*body.inputs, *body.outputs), (*inputs, *results), strict=True))
        domain, product = self.shape(kernel.domain), translation.product
        stores = [self._destination(y, regions[y], domain) for y in translation.stores]
        if product is not None and product not in regions:
            # The product goes where one of the results will, and is finished in place.
            alike = [x for x in stores if x.dtype == product.type.dtype and x in results]
            regions[product] = alike[0] if alike else self.fresh(product)
        nest = None
        if translation.program is not None:
            checks = {
                step: Check(self._bound(x.op), x.type.dtype, x.origin)
                for step, x in translation.checks.items()
            }
            operands = [*(regions[x] for x in translation.reads), *stores]
            nest = Nest(
                translation.program, operands, domain, kernel.axes, translation.indexed, checks
            )
        if product is None:
            assert nest is not None
            timeline.append(nests.launches(nest, timeline.machine), translation.label)
        elif 0 not in domain:
            timeline.origin = product.origin
            factors = [timeline.in_memory(regions[x]) for x in product.inputs]
            op, result = self._bound(product.op), regions[product]
            if isinstance(op, Dot):
                launches = product_launches(op, factors, result, nest, timeline, self.tables)
            else:
                launches = winograd_launches(op, factors, result, nest, timeline)
            timeline.append(launches, translation.label)
        return results

    def _destination(self, output: Value, result: Region, domain: Ints) -> Region:
        """Where a kernel stores `output`. Whatever it will not store is filled in first."""
        match output.op:
            case Pad() as pad:
                return self.timeline.fill_around(self._bound(pad), result, domain)
            case Fold(view):
                if output.op.overlapping_axes or math.prod(domain) != result.size:
                    self.timeline.fill(result, 0)
                return self.timeline.view(view, result, domain)
            case Scatter(reduction=reduction):
                self.timeline.fill(result, reduction.neutral(result.dtype))
        return result

    def _loop(self, scan: Scan, inputs: list[Region]) -> list[Region]:
        timeline, (length,) = self.timeline, self.shape((scan.length,))
        initial, sequences, fixed = scan.parts(inputs)
        state = list(map(timeline.copied, initial))
        stacks = [
            Region.fresh(y.type.dtype, (length, *self.shape(y.type.shape)))
            for y in scan.body.outputs[scan.carried :]
        ]
        if length == 0:
            return state + stacks
        sequences = list(map(timeline.walkable, sequences))
        counter = timeline.new_slot()
        zero = Address(Buffer(0, slots.ABSOLUTE), 0)
        arguments: Any = {"slot": counter, "start": zero, "counter": slots.ABSOLUTE, "stride": 0}
        timeline.append([Launch(launcher.point, arguments, writes=stacks)], "loop")
        outer, start = timeline.loop, len(timeline.launches)
        timeline.loop = loop = Loop(start, counter, list(fixed))

        def current(stack: Region) -> Region:
            """The slice of this step: a slot that is pointed at it anew each time round."""
            first = part(stack, 0, length - 1 if scan.reverse else 0, 1)
            stride = stack.strides[0] * stack.dtype.itemsize * (-1 if scan.reverse else 1)
            here = Region.fresh(stack.dtype, stack.shape[1:], timeline.new_slot())
            arguments: Any = {"slot": here.buffer.slot, "start": first.address, "stride": stride}
            timeline.append([Launch(launcher.point, arguments | {"counter": counter})], "loop")
            return here._replace(strides=stack.strides[1:])

        slices, places = list(map(current, sequences)), list(map(current, stacks))
        results = self.run(scan.body, [*state, *slices, *fixed])
        for result, place in zip(results[scan.carried :], places, strict=True):
            timeline.deliver(result, place)
        timeline.replace(list(zip(state, results, strict=False)), after_checks=False)
        arguments = {
            "counter": counter,
            "length": length,
            "back": len(timeline.launches) - start + 1,
        }
        arguments["go_on"] = state[0].address if scan.stops else Address(_ALWAYS, 0)
        # Everything from outside is in use until the last step has ended.
        outside = [*state, *sequences, *loop.fixed, *stacks]
        timeline.append([Launch(launcher.repeat, arguments, reads=outside)], "loop")
        timeline.loop = outer
        for region in state:
            region.buffer.has_parts = True
        return state + stacks
