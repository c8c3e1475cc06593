"""The export table. An op is either written as ONNX nodes, or lowered to ops that are.

A composite that has no entry, or none that applies, is lowered to its decomposition.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from onnxgrad.ir import Op, Value
from onnxgrad.ops import Composite
from onnxgrad.passes import expand
from onnxgrad.passes.patterns import tensors

F = TypeVar("F", bound=Callable[..., Any])
Condition = Callable[[Any], Any]

#: An entry, or a loaded model, may ask for a later one.
OPSET = 21


@dataclass(frozen=True)
class Entry:
    function: Callable[..., Any]
    when: Condition | None
    is_lowering: bool
    opset: int = OPSET


TABLE: dict[type[Op], list[Entry]] = defaultdict(list)


def writes(*ops: type[Op], when: Condition | None = None, opset: int = OPSET) -> Callable[[F], F]:
    """`function(builder, value, *names of its inputs)` gives the name of each result."""
    return lambda function: _entered(function, ops, Entry(function, when, False, opset))


def lowers(*ops: type[Op], when: Condition | None = None) -> Callable[[F], F]:
    """`function(op, *tensors)` gives the same value in other ops."""
    return lambda function: _entered(function, ops, Entry(function, when, True))


def _entered(function: F, ops: tuple[type[Op], ...], entry: Entry) -> F:
    for op in ops:
        TABLE[op].append(entry)
    return function


def entry_for(value: Value) -> Entry | None:
    """The first that applies, of the op's own class before those that it derives from."""
    entries = (x for kind in type(value.op).__mro__ for x in TABLE.get(kind, ()))
    return next((x for x in entries if x.when is None or x.when(value)), None)


def lower(value: Value) -> Value | list[Value] | None:
    entry = entry_for(value)
    if entry is None:
        return expand.decompose(value) if isinstance(value.op, Composite) else None
    if not entry.is_lowering:
        return None
    lowered: Value = entry.function(value.op, *tensors(value)).value
    return lowered
