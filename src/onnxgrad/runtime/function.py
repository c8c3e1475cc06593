"""A function from named arrays to arrays, as one native call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from onnxgrad import ops
from onnxgrad.bounded import BoundedCache
from onnxgrad.dtypes import Array
from onnxgrad.ir import Graph, Input, Scope, TensorType
from onnxgrad.ops import DataDependent, Parameter, Tensor, context
from onnxgrad.plan import Plan
from onnxgrad.runtime.debug import make_executable
from onnxgrad.runtime.engine import Engine
from onnxgrad.runtime.executable import Executable
from onnxgrad.runtime.lazy import read
from onnxgrad.runtime.profile import Profile, profile
from onnxgrad.runtime.program import Program, collector_paused
from onnxgrad.transforms import tree
from onnxgrad.transforms.tracing import Specialisations, Traced, trace


class Compiled(NamedTuple):
    traced: Traced
    program: Program
    bound: list[Array]  #: The parameters' storage and the captured values.


class _Ready(NamedTuple):
    executable: Executable
    structure: tree.Structure
    keys: int
    written: tuple[Parameter, ...]

    def run(self, arrays: Mapping[str, Array]) -> Any:
        for parameter in self.written:
            parameter.detach()
        keys = [context.seed_bits(None) for _ in range(self.keys)]
        return tree.unflatten(self.structure, self.executable([*arrays.values(), *keys]))


def _is_row_major(x: Any) -> bool:
    return type(x) is np.ndarray and x.flags.c_contiguous


class Function:
    """Compiles `function(tensors by name)`, which returns a nest of tensors.

    The function starts outside any training mode. Parameters that it reads are read at every call;
    those that it assigns are written in place when the call has succeeded, and not otherwise.

    `dynamic` names the axes that may change from call to call without a new trace, as may any
    other axis that has the extent of one of them, in an array that `dynamic` does not mention. An
    array whose contents decide a shape or a branch is traced anew for each of its values.
    `conform` makes row-major arrays of whatever the caller passes.
    """

    def __init__(
        self,
        function: Callable[[dict[str, Tensor]], Any],
        engine: Engine,
        dynamic: Mapping[str, Collection[int]],
        conform: Callable[[Mapping[str, Any]], Mapping[str, Array]],
        memory_limit: int | None = None,
    ) -> None:
        self._function = function
        self.engine = engine
        self._dynamic = dynamic
        self._conform = conform
        self._memory_limit = memory_limit
        self._pinned: tuple[str, ...] = ()
        self._specialisations: Specialisations[Compiled] = Specialisations()
        self._ready: BoundedCache[Hashable, _Ready] = BoundedCache(64)

    def __call__(self, arrays: Mapping[str, Any]) -> Any:
        # Arrays that are just like some that have been conformed need no second look.
        plain = type(arrays) is dict and all(map(_is_row_major, arrays.values()))
        ready = self._ready.get(self._key(arrays)) if plain else None
        if ready is None:
            arrays = self._conform(arrays)
            ready = self._ready.get(self._key(arrays))
        if ready is None:
            ready = self._prepare(arrays, self.plan(arrays))
            self._ready.put(self._key(arrays), ready)
        return ready.run(arrays)

    def _key(self, arrays: Mapping[str, Array]) -> Hashable:
        return *[(name, x.shape, x.dtype) for name, x in arrays.items()], *self._pins(arrays)

    def _pins(self, arrays: Mapping[str, Array]) -> list[tuple[str, bytes]]:
        return [(name, arrays[name].tobytes()) for name in self._pinned if name in arrays]

    def _prepare(self, arrays: Mapping[str, Array], plan: Plan) -> _Ready:
        traced, _, bound = self.compiled(arrays)
        executable = make_executable(plan, self.engine, bound)
        return _Ready(executable, traced.structure, len(traced.keys), traced.written)

    def profile(self, arrays: Mapping[str, Any], calls: int = 5) -> Profile:
        """Make one call to warm up and `calls` more, and time each launch."""
        arrays = self._conform(arrays)
        plan = self.plan(arrays)
        ready = self._prepare(arrays, plan)
        return profile(plan, ready.executable, [lambda: ready.run(arrays)] * (1 + calls))

    def graph(self, arrays: Mapping[str, Any], after: str | None = None) -> Graph:
        """The graph as it was traced, or after the named pass."""
        return self.compiled(self._conform(arrays)).program.after(after)

    def plan(self, arrays: Mapping[str, Any]) -> Plan:
        arrays = self._conform(arrays)
        return self.compiled(arrays).program.plan(
            [x.shape for x in arrays.values()], self.engine, self._memory_limit
        )

    def compiled(self, arrays: Mapping[str, Array]) -> Compiled:
        types = [TensorType(x.dtype, x.shape) for x in arrays.values()]
        changing = {
            extent
            for name, x in arrays.items()
            for axis, extent in enumerate(x.shape)
            if axis in self._dynamic.get(name, ())
        }
        dynamic = [
            self._dynamic.get(name, [axis for axis, n in enumerate(x.shape) if n in changing])
            for name, x in arrays.items()
        ]
        while True:
            key = (*arrays, *self._pins(arrays))
            try:
                return self._specialisations.get(
                    key, types, dynamic, lambda types, scope: self._compile(arrays, types, scope)
                )
            except DataDependent as error:
                names = {x.op.name for x in error.inputs if isinstance(x.op, Input)}
                if not names <= arrays.keys() or names <= set(self._pinned):
                    raise
                self._pinned = tuple(sorted(names.union(self._pinned)))

    @collector_paused()
    def _compile(
        self, arrays: Mapping[str, Array], types: list[TensorType], scope: Scope
    ) -> Compiled:
        def on_tensors(*tensors: Tensor) -> Any:
            given = dict(zip(arrays, tensors, strict=True))
            pinned = {name: ops.tensor(arrays[name]) for name in self._pinned if name in arrays}
            return self._function(given | pinned)

        with context.setting(context.mode, context.Mode()):
            traced = trace(on_tensors, types, list(arrays))
        first = len(arrays) + len(traced.keys)
        places = {parameter: place for place, parameter in enumerate(traced.parameters, first)}
        program = Program(traced.graph, [places[x] for x in traced.written], self.engine.disabled)
        captured = [np.array(read(value)) for value in traced.captured]
        return Compiled(traced, program, [*(x.storage for x in traced.parameters), *captured])
