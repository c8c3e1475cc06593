"""`Optimizer.minimize`: one step from a loss that is a tensor.

Graphs differ in the parameters that they reach, so each parameter has a compiled update of its own.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxgrad.cells import Backward, Gradient
from onnxgrad.distributed import refuse_several
from onnxgrad.dtypes import BOOL, F64, FLOATS, Array
from onnxgrad.errors import ArgumentError, NonFiniteError, ShapeError, TraceError
from onnxgrad.ops import Parameter, Tensor, context, holders
from onnxgrad.optim.sparse import Idle, Rows, Touched, is_nonzero
from onnxgrad.ranges import check_range
from onnxgrad.runtime import Function
from onnxgrad.runtime.engine import Engine, current_engine

if TYPE_CHECKING:
    from onnxgrad.optim.base import Optimizer

#: A table's rows are updated this many at a time, by one plan.
_ROWS = 256
#: A row by itself costs about this many times what it does in a pass over the whole table.
_SCATTERED_COST = 4


class Minimizer:
    def __init__(self, optimizer: Optimizer) -> None:
        refuse_several("optimizer.minimize")
        self.made_for = current_engine(), optimizer.restorations
        self._updates: dict[Parameter, _Update] = {}
        self._sizes: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the optimizer compiles its own."""
        return type(None), ()

    def step(self, optimizer: Optimizer, loss: Tensor, clip_norm: float | None) -> float:
        _check(loss)
        if clip_norm is not None:
            check_range("clip_norm", clip_norm)
        backward = Backward(loss, self._sizes)
        gradients = backward.gradients
        if new := [x for x in gradients if x not in self._updates]:
            met = [*self._updates, *new]
            named = holders.names_around(met) if optimizer.groups else [(x.name, x) for x in new]
            rules = optimizer.rules(named)
            self._updates |= {x: _Update(x, *rules[x], self.made_for[0]) for x in new}
        changes = {x: self._updates[x].choose(gradient) for x, gradient in gradients.items()}
        squares = {x: _squares(gradient) for x, (_, gradient) in changes.items()}
        # Behind a cell's unused result, a gradient is zero, or NaN where zero met infinity.
        if not all(x > 0 for x in squares.values()):
            reached = backward.reached()
            changes = {x: change for x, change in changes.items() if x in reached}
        if not changes:
            raise ArgumentError(
                "the loss reaches no parameter; once a step has been taken through a value, "
                "it is a constant"
            )
        norm = math.sqrt(sum(squares[x] for x in changes))
        for name, value in (("the loss", backward.loss), ("the gradient's norm", norm)):
            if not math.isfinite(value):
                raise NonFiniteError(f"{name} is {value}, so the step was not taken")
        factor = np.array(1 if clip_norm is None else min(clip_norm / (norm + 1e-6), 1), F64)
        optimizer.refresh()
        backward.spend()
        optimizer.count_step(changes)
        for x, (places, gradient) in changes.items():
            self._updates[x].take(places, gradient, factor)
        return backward.loss


def _check(loss: Any) -> None:
    if context.trace.get() is not None or context.differentiating.get():
        raise TraceError("minimize cannot be called inside jit, grad, vmap, a cell or a Trainer")
    if not isinstance(loss, Tensor):
        raise ArgumentError(f"minimize takes a tensor, not {type(loss).__name__}")
    if loss.size != 1 or loss.dtype not in FLOATS:
        raise ShapeError(f"a loss is one float, not {loss.type}")


def _squares(gradient: Array) -> float:
    line = gradient.reshape(-1)
    with np.errstate(all="ignore"):
        return float(np.einsum("i,i", line, line))  # Not `dot`, whose threads would then spin.


class _Update:
    """Of one parameter. A table's rows that the rule would leave as they are, are not visited."""

    def __init__(self, weight: Parameter, rule: Optimizer, rate: Parameter, engine: Engine) -> None:
        self._weight, self._rule, self._rate = weight, rule, rate
        self._whole, self._rows = (Function(x, engine, {}, dict) for x in (self._all, self._some))
        self._family: list[Parameter] = []
        self._idle = Idle.STAYS if rule.sparse else rule.idle_rows
        if not rule.is_elementwise or not weight.shape:
            self._idle = Idle.MOVES
        #: The rows that have ever had a gradient, as of that many updates.
        self._touched, self._updates = np.zeros(weight.storage.shape[:1], BOOL), 0

    def choose(self, gradient: Gradient) -> tuple[Array | None, Array]:
        """The rows to update, or None for all; and their gradient."""
        if gradient.total is None and self._idle is not Idle.MOVES:
            places = gradient.places
            if self._idle is Idle.STAYS_AT_FIRST:
                self._touched[places] = True
                is_complete = self._updates == self._rule.updates_of(self._weight)
                places = np.flatnonzero(self._touched | (not is_complete))
            else:
                places = np.unique(places)
            if 0 < len(places) * _SCATTERED_COST <= len(self._touched):
                return places, gradient.at(places)
        return None, gradient.dense()

    def take(self, places: Array | None, gradient: Array, factor: Array) -> None:
        if places is None:
            self._whole({"gradient": gradient, "factor": factor})
            return
        self._updates += 1
        for start in range(0, len(places), _ROWS):
            at, rows = places[start : start + _ROWS], gradient[start : start + _ROWS]
            if (count := len(at)) < _ROWS:
                at, rows = (np.take(x, range(_ROWS), 0, mode="clip") for x in (at, rows))
            new = self._rows({"places": at, "gradient": rows, "factor": factor})
            for parameter, contents in zip(self._family, new, strict=True):
                parameter.store(contents[:count], at[:count])

    def _scaled(self, given: Mapping[str, Tensor]) -> Tensor:
        gradient = given["gradient"]
        return (gradient * given["factor"].astype(gradient.dtype)).astype(self._weight.dtype)

    def _all(self, given: Mapping[str, Tensor]) -> None:
        weight, gradient = self._weight, self._scaled(given)
        slot = Touched.reached_by(weight, gradient) if self._rule.sparse else weight
        self._rule.descend(slot, gradient, self._rate)

    def _some(self, given: Mapping[str, Tensor]) -> list[Tensor]:
        gradient = self._scaled(given)
        moves = is_nonzero(gradient) | (not self._rule.sparse)
        rows = Rows(self._weight, moves, given["places"])
        self._rule.descend(rows, gradient, self._rate)
        self._family = [x.whole for x in rows.family]
        return [Tensor(x.value) for x in rows.family]
