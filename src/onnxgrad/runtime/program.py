"""A graph on its way to being run: optimised once, and planned for each size."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property

from onnxgrad.errors import ArgumentError
from onnxgrad.ir import Graph
from onnxgrad.ops.control import binding_for
from onnxgrad.passes.pipeline import PASSES, stages
from onnxgrad.plan import Plan, make_plan
from onnxgrad.runtime.engine import Engine


class Program:
    """The graph's last outputs are new contents for its inputs number `updates`."""

    def __init__(
        self, graph: Graph, updates: Sequence[int] = (), disabled: Collection[str] = ()
    ) -> None:
        self.graph = graph
        self._updates = updates
        self._disabled = disabled

    @cached_property
    def fused(self) -> Graph:
        *_, (_, graph) = stages(self.graph, self._disabled)
        return graph

    def after(self, name: str | None) -> Graph:
        names = [step.name for step in PASSES]
        if name is not None and name not in names:
            raise ArgumentError(f"there is no pass {name!r}; the passes are {', '.join(names)}")
        return next(
            (g for step, g in stages(self.graph, self._disabled) if step == name), self.graph
        )

    def plan(self, shapes: Sequence[Sequence[int]], engine: Engine) -> Plan:
        """`shapes` are those of the first inputs. The others have no symbolic extent."""
        shapes = [*shapes, *(x.type.shape for x in self.graph.inputs[len(shapes) :])]  # type: ignore[misc]
        binding = binding_for(self.graph, shapes)
        graph = self.fused
        if binding and not next(iter(binding)).scope.admits(binding):
            # A pass has branched on an extent, and at this size the branch goes the other way.
            static = Program(self.graph.bound(binding), self._updates, self._disabled)
            return static.plan(shapes, engine)
        return make_plan(graph, binding, self._updates, engine.target, engine.threads)
