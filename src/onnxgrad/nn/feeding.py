"""Calling a module on a batch, whose entries go to the arguments of their names."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from onnxgrad.dtypes import F32, F64
from onnxgrad.errors import InputError
from onnxgrad.names import listed
from onnxgrad.nn.module import Module
from onnxgrad.ops import Parameter

#: Entries that are never taken for an input, unless an argument has their name.
_TARGETS = ("label", "labels", "target", "targets", "y")
#: An only argument with such a name takes a dictionary, as a loaded model does.
_WHOLE = ("batch", "inputs")


def signature(module: Module) -> inspect.Signature:
    overrides_call = type(module).__call__ is not Module.__call__
    return inspect.signature(module if overrides_call else module.forward)


def _arguments(module: Module) -> tuple[list[str], list[str]]:
    """All that can be given by name, and those that must be."""
    named = [
        x
        for x in signature(module).parameters.values()
        if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)
    ]
    return [x.name for x in named], [x.name for x in named if x.default is x.empty]


def takes_dictionary(module: Module, names: Collection[str]) -> bool:
    required = _arguments(module)[1]
    return len(required) == 1 and required[0] in _WHOLE and required[0] not in names


def call(module: Module, batch: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """The module's result, and the entries that it took."""
    known, required = _arguments(module)
    given = {name: batch[name] for name in known if name in batch}
    rest = [name for name in batch if name not in given and name not in _TARGETS]
    if takes_dictionary(module, batch):
        return module({name: batch[name] for name in rest}, **given), [*given, *rest]
    if missing := [name for name in required if name not in given]:
        if len(required) == len(rest) == 1:
            return module(batch[rest[0]], **given), [*given, *rest]
        raise InputError(
            f"{type(module).__name__}.forward needs {listed(missing)}, but the batch has "
            f"{listed(batch)}"
        )
    return module(**given), list(given)


def narrowed(parameters: Collection[Parameter], batch: Mapping[str, Any]) -> dict[str, Any]:
    """Float64 arrays become float32, unless a parameter is float64."""
    wide = [name for name, x in batch.items() if isinstance(x, np.ndarray) and x.dtype == F64]
    if wide and any(x.dtype == F64 for x in parameters):
        return dict(batch)
    return {name: x.astype(F32) if name in wide else x for name, x in batch.items()}
