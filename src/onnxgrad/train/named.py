"""The tensors that a loss chooses from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from onnxgrad.errors import InputError
from onnxgrad.names import near
from onnxgrad.ops import Tensor
from onnxgrad.train.trainee import Trainee

Batch: TypeAlias = Mapping[str, Tensor]


class Named(Mapping[str, Tensor]):
    """What a loss function receives: the batch's entries and the model's named tensors."""

    def __init__(self, model: Trainee, batch: Batch) -> None:
        self.batch = batch
        self.tensors, self.outputs, self.others = model.apply(batch)
        self._all = self.tensors | self.others

    def __getitem__(self, name: str) -> Tensor:
        if name in self.others and name in self.tensors:
            raise InputError(f"{name!r} is both in the batch and in the model: rename the batch's")
        if name not in self._all:
            raise InputError(
                f"{name!r} is neither in the batch nor in the model; {near(name, self._all)}"
            )
        return self._all[name]

    def __contains__(self, name: object) -> bool:
        return name in self._all

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._all else default

    def __iter__(self) -> Iterator[str]:
        return iter(self._all)

    def __len__(self) -> int:
        return len(self._all)
