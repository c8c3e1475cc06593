"""If, Loop and Scan."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import BOOL, F32, FLOATS, I64
from onnxgrad.errors import Error, ShapeError, TraceError, UnsupportedError
from onnxgrad.ir import Extent
from onnxgrad.onnx_io.definitions.operands import number
from onnxgrad.onnx_io.execute import Body
from onnxgrad.onnx_io.network import Port
from onnxgrad.onnx_io.registry import onnx_op
from onnxgrad.ops import DataDependent, Parameter, Tensor, context
from onnxgrad.ops.logic import branch_taken
from onnxgrad.ops.static import is_static
from onnxgrad.transforms import scan
from onnxgrad.transforms.loops import count_steps

#: A loop that has to be unrolled may take this many steps.
MOST_UNROLLED = 10_000


@onnx_op("If", fixed=[0])
def branch(condition: Tensor, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    try:
        taken = then_branch if number(condition) else else_branch
    except DataDependent:
        # It differs from step to step, or from example to example: compute both, and select.
        holds = condition.reshape(())
        pairs = list(zip(_guarded(then_branch, holds), _guarded(else_branch, ~holds), strict=True))
        if not all(
            isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape for a, b in pairs
        ):
            raise
        return tuple(ops.where(holds, a, b) for a, b in pairs)
    return tuple(taken())


def _guarded(body: Body, is_taken: Tensor) -> list[Any]:
    """Where it is not taken, it fails no check, and none of its NaNs reaches a gradient."""
    gated = {
        name: ops.where(is_taken, x, ops.stop_gradient(x))
        for name in body.graph.captures
        if isinstance(x := body.surroundings.get(name), Tensor)
        and x.dtype in FLOATS
        and (isinstance(x, Parameter) or not is_static(x))
    }
    outer = branch_taken.get()
    with context.setting(branch_taken, is_taken if outer is None else is_taken & outer):
        return Body(body.graph, ChainMap(gated, body.surroundings))()


@onnx_op("Loop", fixed=[0, 1])
def loop(
    limit: Tensor | None = None, condition: Tensor | None = None, *initial: Any, body: Body
) -> tuple[Any, ...]:
    if all(isinstance(x, Tensor) for x in initial):
        try:
            return _rolled(limit, condition, initial, body)
        except (ShapeError, TraceError):
            pass  # Shapes change from step to step, or depend on the step's number or data.
    return _unrolled(limit, condition, initial, body)


def _rolled(
    limit: Tensor | None, condition: Tensor | None, initial: Sequence[Tensor], body: Body
) -> tuple[Tensor, ...]:
    """A scan. If the body can end the loop, a first run only counts the steps."""
    keys = context.next_key()

    def step(state: list[Tensor], _: None = None) -> tuple[list[Tensor], list[Tensor], Tensor]:
        count, *carried = state
        with context.drawing_from(ops.fold_in(keys, count)):  # Both runs draw alike.
            goes_on, *results = body(count, ops.literal(True, BOOL), *carried)
        if not all(isinstance(y, Tensor) for y in results):
            raise TraceError("only tensors can be stacked")
        new = [y.astype(x.dtype) for x, y in zip(carried, results, strict=False)]
        return [count + 1, *new], results[len(carried) :], goes_on.reshape(())

    start = [ops.literal(0, I64), *initial]
    most = ops.literal(np.iinfo(I64).max, I64) if limit is None else limit.reshape(())
    if condition is not None:

        def attempt(state: list[Tensor]) -> tuple[list[Tensor], Tensor]:
            new, _, goes_on = step(state)
            return new, goes_on

        most = count_steps(attempt, start, ops.where(condition.reshape(()), most, 0))
    elif limit is None:
        raise UnsupportedError("with neither a trip count nor a condition it would never end")
    (_, *final), stacked = scan(
        lambda state, _: step(state)[:2], start, length=max(number(most), 0)
    )
    return *final, *stacked


def _unrolled(
    limit: Tensor | None, condition: Tensor | None, state: Sequence[Any], body: Body
) -> tuple[Any, ...]:
    most: Extent | float = np.inf if limit is None else number(limit)
    steps: list[list[Tensor]] = []
    while len(steps) < most and (condition is None or number(condition)):
        if len(steps) == MOST_UNROLLED:
            raise Error(f"its shapes or sequences change, and it runs past {MOST_UNROLLED} steps")
        goes_on, *results = body(ops.literal(len(steps), I64), ops.literal(True, BOOL), *state)
        condition = None if condition is None else goes_on
        state, stacked = results[: len(state)], results[len(state) :]
        steps.append(stacked)
    if not steps:
        ports = body.graph.results[1 + len(state) :]
        return *state, *map(_empty_stack, ports)
    return *state, *map(ops.stack, zip(*steps, strict=True))


def _empty_stack(port: Port) -> Tensor:
    extents = [n if isinstance(n, int) else 0 for n in port.shape or ()]
    return ops.zeros((0, *extents), F32 if port.dtype is None else port.dtype)


def _turned(tensors: Sequence[Tensor], directions: Sequence[int]) -> list[Tensor]:
    backward = directions or [0] * len(tensors)
    return [ops.flip(x, 0) if flag else x for x, flag in zip(tensors, backward, strict=True)]


@onnx_op("Scan", 9)
def scan_9(
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    initial, sequences = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]

    def step(state: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = body(*state, *items)
        return [y.astype(x.dtype) for x, y in zip(state, results, strict=False)], results[
            len(state) :
        ]

    axes = scan_input_axes or [0] * len(sequences)
    leading = [ops.moveaxis(x, axis, 0) for x, axis in zip(sequences, axes, strict=True)]
    final, stacked = scan(step, initial, _turned(leading, scan_input_directions))
    placed = zip(
        _turned(stacked, scan_output_directions),
        scan_output_axes or [0] * len(stacked),
        strict=True,
    )
    return *final, *[ops.moveaxis(y, 0, axis) for y, axis in placed]


@onnx_op("Scan", 8, fixed=[0])
def scan_8(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    """Its inputs have a batch axis in front, and each example may have its own length."""
    examples = []
    for row in range(inputs[0].shape[0]):
        own, full = [x[row] for x in inputs], inputs[-1].shape[1]
        length = full if lengths is None else number(lengths[row])
        own[-num_scan_inputs:] = [x[:length] for x in own[-num_scan_inputs:]]
        results = scan_9(
            *own, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
        )
        states = len(inputs) - num_scan_inputs
        padded = [
            ops.pad(y, [(0, full - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[states:]
        ]
        examples.append([*results[:states], *padded])
    return tuple(map(ops.stack, zip(*examples, strict=True)))
