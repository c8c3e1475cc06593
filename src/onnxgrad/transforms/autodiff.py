"""Reverse-mode differentiation. A gradient is ordinary graph code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxgrad import ops
from onnxgrad.dtypes import FLOATS
from onnxgrad.errors import DTypeError, ShapeError
from onnxgrad.ir import (
    Extent,
    Graph,
    Input,
    MultiOp,
    Result,
    Value,
    close,
    hint,
    located,
    rebuild,
    replay,
    rewrite,
    rule,
    same,
    topological,
)
from onnxgrad.ops import Add, Composite, Constant, Pad, Scan, Tensor, TensorOp, Watch, context
from onnxgrad.ops.base import Gradients, replaced
from onnxgrad.passes import expand, recognise, simplify
from onnxgrad.passes.patterns import number_of
from onnxgrad.transforms.loop_gradients import keep_history, scan_vjp


def backward(
    outputs: Sequence[Tensor], cotangents: Sequence[Tensor], wrt: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor | None]]:
    """The gradient of sum(output * cotangent) for each of `wrt`; None where no output needs it.

    Each of `wrt` is a result of `ops.watch` or an input of the trace, such as a parameter. The
    outputs are returned too, as the same values computed from what the gradients share.
    """
    for y, dy in zip(outputs, cotangents, strict=True):
        if y.shape != dy.shape:
            raise ShapeError(f"a cotangent of {dy.type} does not fit an output of {y.type}")
    for x in wrt:
        if x.dtype not in FLOATS:
            raise DTypeError(f"gradients are taken with respect to floats, not {x.type}")
    if not wrt:
        return list(outputs), []
    values = _prepare([y.value for y in outputs], [x.value for x in wrt])
    ys, xs = values[: len(outputs)], values[len(outputs) :]
    seeds = [(y, dy.astype(y.type.dtype)) for y, dy in zip(ys, cotangents, strict=True)]
    return list(map(Tensor, ys)), _reverse(seeds, xs)


def _prepare(outputs: list[Value], wrt: list[Value]) -> list[Value]:
    """The same values, from a graph in which every op has its best gradient."""
    since = min(x.serial for x in wrt)
    # Outside a trace a constant is data, which must not be folded into the graph's structure.
    opaque = Input if context.trace.get() else Input | Constant

    def is_free(x: Value) -> bool:
        """Older values cannot depend on `wrt`. Numbers stay visible, for patterns to match."""
        return (x.serial < since and number_of(x) is None) or isinstance(x.op, opaque)

    graph, free = close([], [*outputs, *wrt], is_free)
    graph = _retagged(graph, {x: n for n, x in enumerate(graph.outputs[len(outputs) :], 1)})
    rules = [
        expand.inline_calls,
        _drop_idle_watch,
        *simplify.RULES,
        *recognise.RULES,
        _decompose,
        keep_history,
    ]
    return replay(_retagged(rewrite(simplify.drop_unused_results(graph), rules), {}), free)


@rule(Watch)
def _drop_idle_watch(value: Value) -> Value | None:
    return value.inputs[0] if value.op == Watch(0) else None


def _retagged(graph: Graph, tags: dict[Value, int]) -> Graph:
    """Only this gradient's points have a tag, and only while equal values are being merged."""

    def visit(old: Value, inputs: list[Value]) -> Value:
        is_watch = isinstance(old.op, Watch)
        return Watch(tags.get(old, 0))(*inputs) if is_watch else old.with_inputs(inputs)

    return rebuild(graph, visit)


def _decompose(value: Value) -> Value | list[Value] | None:
    lacks_gradient = isinstance(value.op, Composite) and not value.op.declares("vjp")
    return expand.decompose(value) if lacks_gradient else None


def _reverse(seeds: list[tuple[Value, Tensor]], wrt: list[Value]) -> list[Tensor | None]:
    since = min(x.serial for x in wrt)
    order = topological([y for y, _ in seeds], lambda value: value.serial < since)
    active = set(wrt)
    results: dict[Value, dict[int, Value]] = {}
    for value in order:
        carries = value.type.dtype in FLOATS or isinstance(value.op, MultiOp)
        if carries and not active.isdisjoint(value.inputs):
            active.add(value)
            if isinstance(value.op, Result):
                results.setdefault(value.inputs[0], {})[value.op.index] = value
    gradients: dict[Value, Tensor] = {}

    def accumulate(value: Value, gradient: Tensor | None) -> None:
        if gradient is not None and value in active:
            gradients[value] = gradients[value] + gradient if value in gradients else gradient

    for seed in seeds:
        accumulate(*seed)
    for value in reversed(order):
        if isinstance(value.op, Result) or active.isdisjoint(value.inputs):
            continue
        with located(f"the gradient of {value.origin}"):
            if isinstance(value.op, MultiOp):
                dys = {i: gradients[y] for i, y in results.get(value, {}).items() if y in gradients}
                flows = _several_vjp(value, dys, active) if dys else ()
            elif value in gradients:
                assert isinstance(value.op, TensorOp)
                dy = _joined(gradients[value])
                flows = value.op.vjp(dy, *map(Tensor, (value, *value.inputs)))
            else:
                continue
            for operand, gradient in zip(value.inputs, flows, strict=False):
                accumulate(operand, gradient)
    return [_joined(gradients[x]) if x in gradients else None for x in wrt]


def _joined(total: Tensor) -> Tensor:
    """A sum of padded pieces that tile it, as a split's gradients do, is their concatenation."""
    terms, pieces = [total.value], []
    for term in terms:
        match term:
            case Value(Add(), [rest, Value(Pad()) as last]):
                terms += [rest, last]
            case Value(Pad(_, starts, steps, 0), [piece]) if set(steps) == {1}:
                pieces.append((starts, Tensor(piece)))
            case _:
                return total
    for axis, extent in enumerate(total.shape):
        pieces.sort(key=lambda pair: hint(pair[0][axis]))
        end: Extent = 0
        for starts, part in pieces:
            others = replaced(part.shape, axis), replaced(total.shape, axis)
            if not same(starts[axis], end) or not same(*others):
                break
            end += part.shape[axis]
        else:
            if same(end, extent):
                return ops.concatenate([part for _, part in pieces], axis)
    return total


def _several_vjp(node: Value, given: dict[int, Tensor], active: set[Value]) -> Gradients:
    op: Any = node.op
    types = op.infer_results(*[x.type for x in node.inputs])
    ys = [Tensor(Result(*pair)(node)) for pair in enumerate(types)]
    inputs = [Tensor(x) for x in node.inputs]
    if isinstance(op, Scan):
        return scan_vjp(op, given, ys, inputs, [x in active for x in node.inputs], _reverse)
    dys = [given[i] if i in given else ops.zeros_like(y) for i, y in enumerate(ys)]
    flows: Gradients = op.vjp(dys, ys, *inputs)
    return flows
