"""Debug mode: every op is its own launch, and each result is searched for NaN."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from onnxgrad.dtypes import FLOATS, Array
from onnxgrad.errors import NonFiniteError
from onnxgrad.plan import Plan
from onnxgrad.plan.regions import Buffer, Region
from onnxgrad.runtime.engine import Engine
from onnxgrad.runtime.executable import Derived, Executable


def _has_nan(array: Array) -> bool:
    return array.dtype in FLOATS and bool(np.isnan(array).any())


class WatchedExecutable(Executable):
    """A NaN that reaches a result or a check is traced to the first launch that gave one."""

    def __init__(
        self,
        plan: Plan,
        engine: Engine,
        bound: Sequence[Array] = (),
        derived: Derived | None = None,
    ) -> None:
        super().__init__(plan, engine, bound, derived)
        self._steps = plan.steps
        self._given = {region.buffer for region in plan.inputs}
        self._first: str | None = None
        self.observe(self._inspect)

    def _holds_nan(self, region: Region) -> bool:
        return isinstance(region.source, Buffer) and _has_nan(self.contents(region))

    def _inspect(self, number: int) -> None:
        step = self._steps[number]
        if self._first is None and any(map(self._holds_nan, step.writes)):
            fed = any(self._holds_nan(x) for x in step.reads if x.source in self._given)
            cause = "read one from an input or a weight" if fed else "made it"
            self._first = f"the first NaN is from {step.origin}, where {step.label} {cause}"

    def run(self, arrays: Iterable[Array]) -> list[Array]:
        self._first = None
        try:
            outputs = super().run(arrays)
        except NonFiniteError as error:
            raise NonFiniteError(f"{error}; {self._first}" if self._first else str(error)) from None
        if any(map(_has_nan, outputs)):
            raise NonFiniteError(f"a result holds NaN; {self._first}")
        return outputs


def make_executable(
    plan: Plan, engine: Engine, bound: Sequence[Array] = (), derived: Derived | None = None
) -> Executable:
    return (WatchedExecutable if engine.debug else Executable)(plan, engine, bound, derived)
