"""What parameters are called, for an optimizer that is only given a loss.

A layer cannot know its own path, so the names come from the modules and models that are alive.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Protocol
from weakref import WeakValueDictionary

from onnxgrad.ops.parameter import Parameter


class Holder(Protocol):
    def _named(self) -> Iterable[tuple[str, object]]:
        """The parameters and the other holders in it, at any depth, by all of their names."""


_living: WeakValueDictionary[int, Holder] = WeakValueDictionary()


def register(holder: Holder) -> None:
    _living[id(holder)] = holder


def names_around(parameters: Collection[Parameter]) -> list[tuple[str, Parameter]]:
    """Every name in the outermost holders of `parameters`. One that has none goes by its own."""
    wanted, contents = set(map(id, parameters)), {}
    for reference in _living.valuerefs():
        named = [] if (holder := reference()) is None else list(holder._named())
        if any(id(x) in wanted for _, x in named):
            contents[id(holder)] = named
    inner: set[int] = set()
    for key, named in contents.items():
        if key not in inner:  # A layer may point back at its network.
            inner.update(id(x) for _, x in named if id(x) != key)
    outermost = [named for key, named in contents.items() if key not in inner]
    found = [(name, x) for named in outermost for name, x in named if isinstance(x, Parameter)]
    held = {id(x) for _, x in found}
    return found + [(x.name, x) for x in parameters if id(x) not in held]
