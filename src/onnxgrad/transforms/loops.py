"""`scan`: a loop that stays a loop in the graph and in the launch table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import BOOL, I64, highest
from onnxgrad.errors import ArgumentError, ShapeError
from onnxgrad.ir import Extent, hint
from onnxgrad.ops import Scan, Tensor
from onnxgrad.transforms import tree
from onnxgrad.transforms.tracing import trace


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    initial: Any,
    xs: Any = None,
    length: Extent | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `state, y = step(state, x)` along the first axis of `xs`; give the last state and all y.

    Each of them may be a nest of tensors. Every step draws its own random bits.
    """
    given, state_form = tree.flatten(initial)
    states = list(map(ops.as_tensor, given))
    sequences, sequence_form = tree.flatten(tree.map_leaves(ops.as_tensor, xs))
    if any(not x.shape for x in sequences) or (length is None and not sequences):
        raise ShapeError("scan needs sequences with a first axis, or a length")
    (length,) = ops.as_shape([sequences[0].shape[0] if length is None else length])
    if hint(length) < 0:
        raise ShapeError(f"scan cannot take {length} steps")

    def body(*arguments: Tensor) -> Any:
        rest = iter(arguments)
        result = step(tree.unflatten(state_form, rest), tree.unflatten(sequence_form, rest))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ArgumentError("scan's step must return (state, y)")
        state = tree.in_order_of(initial, result[0])
        if tree.flatten(state)[1] != state_form:
            raise ArgumentError("scan's step must return a state of the initial one's form")
        return state, result[1]

    slices = [x.type.with_shape(x.shape[1:]) for x in sequences]
    traced = trace(body, [x.type for x in states] + slices)
    # A plain number takes the type that the step gives it.
    adapted = [
        ops.tensor(x, y.type.dtype) if isinstance(x, int | float) else state
        for x, state, y in zip(given, states, traced.graph.outputs, strict=False)
    ]
    if [x.dtype for x in adapted] != [x.dtype for x in states]:
        states, traced = adapted, trace(body, [x.type for x in adapted] + slices)
    traced.refuse_writes("scan")
    sequences += traced.draw_keys(length)
    loop = Scan(traced.graph, length, len(states), len(sequences), reverse)
    results = loop.results(*[x.value for x in (*states, *sequences)], *traced.surroundings())
    final, ys = tree.unflatten(traced.structure, map(Tensor, results))
    return final, ys


def count_steps(
    step: Callable[[list[Tensor]], tuple[list[Tensor], Tensor]], initial: list[Tensor], most: Tensor
) -> Tensor:
    """How often `state, go_on = step(state)` runs: until `go_on` is false, or `most` times."""
    always = False

    def body(_: Tensor, count: Tensor, *state: Tensor) -> list[Tensor]:
        nonlocal always
        new, go_on = step(list(state))
        always = ops.is_static(go_on) and bool(ops.static_value(go_on))
        return [go_on & (count + 1 < most), count + 1, *new]

    start = [ops.literal(True, BOOL), ops.literal(0, I64), *map(ops.stop_gradient, initial)]
    traced = trace(body, [x.type for x in start])
    # The loop takes one step before it looks, so it must not start unless one is due.
    if always or not ops.static_value(most > 0):
        return most
    loop = Scan(traced.graph, int(highest(I64)), len(start), 0, stops=True)
    operands = [x.value for x in (*start, *traced.draw_keys())]
    return Tensor(loop.results(*operands, *traced.surroundings())[1])
