"""`Module`: an object whose parameters are found among its attributes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from onnxgrad.errors import ArgumentError
from onnxgrad.model import Model
from onnxgrad.ops import Parameter


class Buffer(Parameter):
    """State that is saved with a module and may be assigned to, but follows no gradient."""

    __slots__ = ()

    @property
    def trains(self) -> bool:
        return False


class Module:
    """Set parameters, modules and loaded models as attributes, and define `forward`.

    They may sit in lists, tuples and dictionaries. Each goes by its path, as in "blocks.0.bias".
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentError(f"{type(self).__name__} defines no `forward`")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    @property
    def state(self) -> dict[str, Parameter]:
        """The parameters and the buffers. One that has several paths goes by the first."""
        first: dict[Parameter, str] = {}
        for path, member in members(self):
            if isinstance(member, Parameter):
                first.setdefault(member, path)
        return {path: x for x, path in first.items()}

    @property
    def parameters(self) -> dict[str, Parameter]:
        """What can be trained."""
        return {path: x for path, x in self.state.items() if not isinstance(x, Buffer)}


def members(
    holder: Any, path: str = "", around: tuple[int, ...] = ()
) -> Iterator[tuple[str, Module | Model | Parameter]]:
    """Each module, model and parameter in `holder`, once for every path that leads to it."""
    if id(holder) in around:
        return
    if isinstance(holder, Module | Model | Parameter):
        yield path, holder
    for name, child in _children(holder).items():
        if not isinstance(child, str | int | float):  # A vocabulary may hold very many.
            yield from members(
                child, f"{path}.{name}" if path else str(name), (*around, id(holder))
            )


def _children(holder: Any) -> Mapping[Any, Any]:
    if isinstance(holder, Sequential):
        others = {name: x for name, x in vars(holder).items() if name != "layers"}
        return {**dict(enumerate(holder.layers)), **others}
    if isinstance(holder, Module):
        return vars(holder)
    if isinstance(holder, Model):
        return holder.parameters
    if isinstance(holder, list | tuple):
        return dict(enumerate(holder))
    return holder if isinstance(holder, Mapping) else {}


class Sequential(Module):
    """Applies modules, or any functions, in turn. They are named by their places."""

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        for layer in layers:
            if not callable(layer):
                raise ArgumentError(f"Sequential takes layers as its arguments, not {layer!r}")
        self.layers = list(layers)

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def __getitem__(self, place: int | slice) -> Any:
        return Sequential(*self.layers[place]) if isinstance(place, slice) else self.layers[place]

    def __len__(self) -> int:
        return len(self.layers)
