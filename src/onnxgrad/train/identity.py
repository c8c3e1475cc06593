"""Telling whether a checkpoint belongs to this model and this run, and naming what differs."""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from types import CodeType
from typing import Any

import numpy as np

from onnxgrad.dtypes import HELD, U8, Array
from onnxgrad.nn import module
from onnxgrad.onnx_io.network import every_node
from onnxgrad.optim import Schedule
from onnxgrad.train.trainee import Trainee

_SHOWN = 4


def digest(array: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(U8).data).hexdigest()[:16]


def _digest_of_text(thing: object) -> str:
    return digest(np.frombuffer(repr(thing).encode(), U8))


def model_identity(model: Trainee, saved: Collection[str]) -> dict[str, Any]:
    """What a checkpoint that holds the tensors `saved` relies on the model for."""
    known = model.parameters | model.statistics
    held = {id(known[name].storage) for name in saved if name in known}
    arrays = {name: x.storage for name, x in known.items()}
    for path, network in model.networks.items():
        arrays |= {module.joined(path, name): x.array for name, x in network.constants.items()}
    kinds = [node.op_type for network in model.networks.values() for node in network.nodes]
    kinds += [type(x).__name__ for _, x in module.distinct(model.source, module.Module)]
    return {
        "operators": dict(Counter(kinds)),
        "fixed": {
            name: digest(x)
            for name, x in arrays.items()
            if id(x) not in held
            and not x.dtype.hasobject
            and (x.size > 1 or name in model.parameters)
        },
    }


def model_differences(
    model: Trainee, identity: Mapping[str, Any], saved: Collection[str]
) -> list[str]:
    present = model_identity(model, saved)
    found = [
        f"it has {then or 0} {name} nodes where the model has {now or 0}"
        for name, then, now in _differing(identity["operators"], present["operators"])
    ]
    for name, then, now in _differing(identity["fixed"], present["fixed"]):
        why = "has other values" if then and now else "is missing" if then else "is new"
        found.append(f"{name!r}, which it did not train, {why}")
    return found


def starting_point(model: Trainee, weights: Mapping[str, Array]) -> str:
    """A digest of the graph's wiring and of the weights that training will change."""
    nodes = [
        (node.op_type, node.inputs, [x for x in node.attributes.values() if _is_plain(x)])
        for network in model.networks.values()
        for node in every_node(network.nodes)
    ]
    return _digest_of_text([nodes, sorted((name, digest(x)) for name, x in weights.items())])


def _is_plain(x: object) -> bool:
    if isinstance(x, list | tuple):
        return all(map(_is_plain, x))
    return isinstance(x, int | float | str | None)


def described(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As they come back from JSON."""
    found: dict[str, Any] = json.loads(json.dumps(_described(settings)))
    return found


def _described(x: Any) -> Any:
    if isinstance(x, Mapping):
        return {str(name): _described(item) for name, item in x.items()}
    if isinstance(x, list | tuple):
        return list(map(_described, x))
    if isinstance(x, np.ndarray | np.generic):
        is_numbers = x.ndim and x.dtype in HELD
        return f"an array ({digest(np.asarray(x))})" if is_numbers else _described(x.tolist())
    if isinstance(x, Schedule):
        return {type(x).__name__: _described(dataclasses.asdict(x))}
    return x if _is_plain(x) else "a function" if callable(x) else str(x)


def function_identity(function: Any) -> str:
    """Changes with the names and constants in a function, and with the floats that it captures."""
    if isinstance(function, partial):
        given = _weights_among([*function.args, *function.keywords.values()])
        return f"{function_identity(function.func)} with {_digest_of_text(given)}"
    if not (inspect.isfunction(function) or inspect.ismethod(function)):
        return type(function).__name__
    around = inspect.getclosurevars(function)
    captured = [*(function.__defaults__ or ()), *around.nonlocals.values()]
    captured += [around.globals[name] for name in sorted(around.globals)]
    words = sorted(set(_words(function.__code__)))
    return f"a function ({_digest_of_text([words, _weights_among(captured)])})"


def _weights_among(things: list[Any]) -> list[Any]:
    return [_described(x) for x in things if isinstance(x, float | np.floating | np.ndarray)]


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif constant is not None and _is_plain(constant):
            yield repr(constant)


def setting_differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    return [f"{name} was {a!r} and is now {b!r}" for name, a, b in _differing(then, now)]


def data_differences(kind: str, then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [
        f"in the {kind} data, {name!r} {'has changed' if a and b else 'is gone' if a else 'is new'}"
        for name, a, b in _differing(then, now)
    ]


def _differing(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
    pairs = [(name, then.get(name), now.get(name)) for name in {**then, **now}]
    return [(name, a, b) for name, a, b in pairs if a != b]


def joined(differences: list[str]) -> str:
    more = f"; and {len(differences) - _SHOWN} more" if len(differences) > _SHOWN else ""
    return "; ".join(differences[:_SHOWN]) + more
