"""What all optimizers share: a step count, a learning rate, and state for each parameter."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import TypeAlias

import numpy as np

from onnxgrad.dtypes import F64, I64
from onnxgrad.errors import ArgumentError
from onnxgrad.ops import Parameter, Tensor

#: A number, or a function of the number of steps taken so far.
Rate: TypeAlias = float | Callable[[int], float]


def check_range(name: str, value: object, below: float = math.inf) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        limit = "" if below == math.inf else f" and below {below}"
        raise ArgumentError(f"{name} must be a number, at least 0{limit}, not {value!r}")
    return float(value)


class Optimizer:
    """A subclass writes `update`. `lr` may be changed between steps, with no new compilation."""

    def __init__(self, lr: Rate) -> None:
        self.lr = lr
        self._rate = Parameter(np.zeros((), F64), "learning rate")
        self._steps = Parameter(np.zeros((), I64), "steps")
        self._state: dict[tuple[Parameter, str], Parameter] = {}
        self._counts: dict[Parameter, Parameter] = {}
        self._last_rate: object = None
        self.refresh()

    @property
    def steps(self) -> int:
        return int(self._steps.storage)

    def refresh(self) -> None:
        """Put the next step's learning rate where the compiled step reads it."""
        rate = self.lr(self.steps) if callable(self.lr) else self.lr
        if rate is not self._last_rate:
            self._rate.storage[()] = check_range("the learning rate", rate)
            self._last_rate = rate

    def state(self, parameter: Parameter, name: str) -> Parameter:
        """A tensor of the parameter's type that is kept from step to step. It starts at zero."""
        if (parameter, name) not in self._state:
            zeros = np.broadcast_to(np.zeros((), parameter.dtype), parameter.storage.shape)
            self._state[parameter, name] = Parameter(zeros, f"{parameter.name}/{name}")
        return self._state[parameter, name]

    def apply(self, gradients: Mapping[Parameter, Tensor]) -> None:
        """Take one step, as part of the function that is being traced."""
        self._steps.assign(self._steps + 1)
        # Parameters that are first trained together share a count, which starts from there.
        count = Parameter(np.zeros((), F64), "steps")
        counts = {x: self._counts.setdefault(x, count) for x in gradients}
        for shared in dict.fromkeys(counts.values()):
            shared.assign(shared + 1)
        for parameter, gradient in gradients.items():
            parameter.assign(self.update(parameter, gradient, self._rate, counts[parameter]))

    def update(self, weight: Parameter, gradient: Tensor, rate: Tensor, step: Tensor) -> Tensor:
        """The new weight. `rate` and `step`, which counts from 1, are float64 scalars."""
        raise NotImplementedError
