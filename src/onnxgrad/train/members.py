"""The parameters that a trainer looks after, under the names that its checkpoints use."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

from onnxgrad.onnx_io.network import Weight
from onnxgrad.ops import Parameter
from onnxgrad.train.trainee import Trainee


class Members:
    def __init__(self, model: Trainee, trained: dict[str, Parameter], trains_others: bool) -> None:
        self.model, self.trained, self.trains_others = model, trained, trains_others
        self.statistics = model.statistics
        #: Those that belong to no model. They are known once a trace has come upon them.
        self.others: dict[str, Parameter] = {}
        #: By name, what is to be done to each of those that a checkpoint holds, when it turns up.
        self.awaited: dict[str, Callable[[Parameter], None]] = {}

    @property
    def known(self) -> dict[str, Parameter]:
        return {**self.model.parameters, **self.statistics, **self.others}

    @property
    def changing(self) -> dict[str, Parameter]:
        return self.trained | self.statistics | self.others

    @property
    def matchable(self) -> dict[str, Parameter]:
        """What globs are matched against."""
        own = self.model.parameters
        return {alias: own[name] for alias, name in self.model.aliases.items()} | self.known

    def meet(self, parameters: Iterable[Parameter]) -> None:
        met = set(self.known.values())
        for x in parameters:
            if not isinstance(x, Weight) and x not in met:
                stem, known = x.name or "parameter", self.known
                names = itertools.chain([stem], (f"{stem}#{n}" for n in itertools.count(2)))
                name = next(name for name in names if name not in known)
                if name in self.awaited:
                    self.awaited[name](x)
                    del self.awaited[name]
                self.others[name] = x
