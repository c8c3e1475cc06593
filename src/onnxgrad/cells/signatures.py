"""Tracing a cell for one signature.

A signature lists the arguments in prefix order. An entry is the `Kind` of a tensor, `int` or
`float` for a number, the length of a tuple, or a pair: a tag and an object, `list` and a length,
`dict` and the keys, or the structure of some other nest and its count of leaves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxgrad import ops
from onnxgrad.cells.forms import Form, form_of
from onnxgrad.cells.tape import Kind, OnTape, trains
from onnxgrad.dtypes import F32, F64, I64, U64, DType
from onnxgrad.errors import ArgumentError
from onnxgrad.ir import Graph, Input, TensorType, Value, close, replay, topological
from onnxgrad.ops import Constant, Parameter, Tensor, context
from onnxgrad.runtime.program import collector_paused
from onnxgrad.transforms import tree
from onnxgrad.transforms.tracing import trace

#: An object that is part of the function; a parameter or a value that a whole batch shares.
STATIC, SHARED = "static", "shared"


@dataclass
class Signature:
    """The graph takes: the arguments, what is `captured`, and a key if it `draws`; the numbers,
    the key's position, and bits if it `is_unseeded`; shared arguments, and what is `shared`.
    """

    graph: Graph
    numbers: str
    structure: tree.Structure
    kinds: list[Kind]
    captured: list[Value]
    shared: list[Parameter | Value]
    draws: int
    is_unseeded: bool

    def form(self, shared: Sequence[Value]) -> Form:
        return form_of(self.graph, self.numbers, list(map(trains, shared)), is_eager=True)


class _Continued(context.KeyStream):
    """A stream from some position on, so that a cell draws just what the bare function would."""

    def __init__(self, root: Tensor, start: Tensor) -> None:
        super().__init__(root)
        self._start = start

    def next(self) -> Tensor:
        self.position += 1
        return ops.fold_in(self.root, self._start + self.position)


def real_type(dtypes: Iterable[DType]) -> DType:
    """What a Python float becomes among arguments of these types."""
    return F64 if F64 in set(dtypes) else F32


def _rebuilt(entries: Iterator[Any], data: Callable[[Any], Tensor], count: int = -1) -> list[Any]:
    """The next `count` arguments, or all."""
    items: list[Any] = []
    while len(items) != count and (entry := next(entries, None)) is not None:
        if type(entry) is int:
            items.append(tuple(_rebuilt(entries, data, entry)))
        elif type(entry) is not tuple or entry[0] is SHARED:
            items.append(data(entry))
        elif entry[0] is STATIC:
            items.append(entry[1])
        elif entry[0] is list:
            items.append(_rebuilt(entries, data, entry[1]))
        elif entry[0] is dict:
            items.append(dict(zip(entry[1], _rebuilt(entries, data, len(entry[1])), strict=True)))
        else:
            items.append(tree.unflatten(entry[0], _rebuilt(entries, data, entry[1])))
    return items


@collector_paused()
def trace_signature(
    function: Callable[..., Any], has_keywords: bool, entries: Sequence[Any]
) -> Signature:
    own = [x.type for x in entries if type(x) is Kind]
    numbers = [TensorType(I64 if x is int else F64, ()) for x in entries if x in (int, float)]
    passed = [x[1].type for x in entries if type(x) is tuple and x[0] is SHARED]
    real, mode = real_type(x.dtype for x in (*own, *passed)), context.mode.get()
    draws = 0

    def on_tensors(root: Tensor, start: Tensor, *tensors: Tensor) -> Any:
        nonlocal draws
        ends = len(own), len(own) + len(numbers)
        first, second, third = map(iter, (tensors, tensors[ends[0] :], tensors[ends[1] :]))

        def data(entry: Any) -> Tensor:
            if entry is float:
                return next(second).astype(real)
            return next(second if entry is int else first if type(entry) is Kind else third)

        args = _rebuilt(iter(entries), data)
        stream = _Continued(root, start)
        with context.setting(context.mode, replace(mode, keys=mode.keys and stream)):
            results = function(*args[0], **args[1]) if has_keywords else function(*args)
        draws = stream.position
        return results

    traced = trace(on_tensors, [context.KEY, TensorType(I64, ()), *own, *numbers, *passed])
    traced.refuse_writes("a cell")
    if not traced.graph.outputs:
        raise ArgumentError("a cell must return at least one tensor")
    root, start, *rest = (Input(x.type)() for x in traced.graph.inputs)
    tensors, given, shared = ([rest.pop(0) for _ in part] for part in (own, numbers, passed))
    bits = [Input(TensorType(I64, ()))() for _ in traced.keys]
    keys = [Tensor(x).astype(U64).value for x in bits]
    weights, holes = (
        rest[len(keys) :][: len(traced.parameters)],
        rest[len(keys) + len(traced.parameters) :],
    )
    outputs = replay(
        traced.graph, [root, start, *tensors, *given, *shared, *keys, *weights, *holes]
    )
    left = dict(zip(holes, traced.captured, strict=True))
    varying = [hole for hole, x in left.items() if _is_recorded(x)]
    fixed = [hole for hole in left if hole not in varying]
    inputs = [*tensors, *varying, *[root] * bool(draws), *given, *[start] * bool(draws), *bits]
    # Constants become operands too, so that equal functions have equal graphs.
    graph, constants = close(
        [*inputs, *shared, *weights, *fixed], outputs, lambda x: isinstance(x.op, Constant)
    )
    return Signature(
        graph,
        "".join("q" if x.dtype == I64 else "d" for x in numbers) + "q" * (bool(draws) + len(bits)),
        traced.structure,
        [Kind.of(y.type) for y in graph.outputs],
        [left[hole] for hole in varying],
        [*traced.parameters, *[left[hole] for hole in fixed], *constants],
        draws,
        bool(bits),
    )


def _is_recorded(value: Value) -> bool:
    return any(isinstance(x.op, OnTape) for x in topological([value]))
