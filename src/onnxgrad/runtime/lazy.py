"""Reading a lazy tensor: compile what it needs, run it, and keep the result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxgrad import ops
from onnxgrad.bounded import BoundedCache
from onnxgrad.dtypes import FLOATS, Array
from onnxgrad.errors import TraceError
from onnxgrad.ir import Graph, Input, MultiOp, Result, Value, close, topological
from onnxgrad.ops import Bundle, Call, Constant, Tensor, context
from onnxgrad.ops.questions import trace_inputs
from onnxgrad.runtime.debug import make_executable
from onnxgrad.runtime.engine import current_engine
from onnxgrad.runtime.executable import Executable
from onnxgrad.runtime.program import Program

#: By structure, so that a loop which builds the same graph again and again compiles it once.
_programs: BoundedCache[tuple[Graph, frozenset[str]], Program] = BoundedCache(128)
_executables: BoundedCache[tuple[Any, ...], Executable] = BoundedCache(256)


def read(value: Value) -> Array:
    """The contents of `value`. The caller must not write to them."""
    if not _is_known(value):
        if context.trace.get() is not None:
            if value.type.dtype in FLOATS and (inputs := trace_inputs([value])):
                raise ops.DataDependent(
                    inputs
                )  # Every step would be traced anew, with no gradient.
            return np.asarray(ops.static_value(Tensor(value)), value.type.dtype)
        pending = topological([value], _is_known)
        if any(isinstance(x.op, Input) for x in pending):
            raise TraceError(
                "this tensor was made while a function was traced, and has no contents"
            )
        # A call has a compiled program of its own, and all of its results come at once.
        for call in [x for x in pending if isinstance(x.op, Call) and not _is_known(x)]:
            _compute(call.inputs)
            _keep(call, _run(call.op.body, list(map(_contents, call.inputs))))  # type: ignore[attr-defined]
        _compute([value])
    return _contents(value)


def _is_known(value: Value) -> bool:
    if isinstance(value.op, Result) and value.data is None and value.inputs[0].data is not None:
        _keep(value, value.inputs[0].data[value.op.index])
    return value.data is not None or isinstance(value.op, Constant)


def _contents(value: Value) -> Array:
    _is_known(value)
    contents: Array = value.op.array if isinstance(value.op, Constant) else value.data
    return contents


def _compute(values: Sequence[Value]) -> None:
    if wanted := list(dict.fromkeys(x for x in values if not _is_known(x))):
        graph, leaves = close([], wanted, _is_known)
        for value, array in zip(wanted, _run(graph, list(map(_contents, leaves))), strict=True):
            _keep(value, array)


def _run(graph: Graph, arrays: list[Array]) -> list[Array]:
    engine, shapes = current_engine(), tuple([array.shape for array in arrays])
    program = _programs.get_or_make(
        (graph, engine.disabled), lambda: Program(graph, (), engine.disabled)
    )
    key = (program, shapes, engine)
    executable = _executables.get_or_make(
        key, lambda: make_executable(program.plan(shapes, engine), engine)
    )
    return executable(arrays)


def _keep(value: Value, data: Any) -> None:
    """Also lets go of the value's history, unless a gradient may yet be taken through it."""
    value.data = data
    if context.differentiating.get():
        return
    if isinstance(value.op, MultiOp):
        value.op, value.inputs = Bundle(), ()
    else:
        value.op, value.inputs = Constant(data), ()
