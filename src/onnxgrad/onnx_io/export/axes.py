"""Traces a function for export, with a symbol for each dynamic axis."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from onnxgrad.errors import ArgumentError, Error, ShapeError
from onnxgrad.ir import Dim, Scope, TensorType, hint
from onnxgrad.ir.extent import Symbol
from onnxgrad.names import near
from onnxgrad.onnx_io.export.guards import Guards, ties
from onnxgrad.onnx_io.export.spliced import Models, exporting
from onnxgrad.ops import context
from onnxgrad.transforms.tracing import Traced, trace

#: A name for each (input, axis) that is dynamic. Axes of one name are equal.
Axes = dict[tuple[str, int], str]
#: Traced in place of an extent of 0 or 1, which would broadcast.
_STAND_IN = 3


@dataclass
class Attempt:
    traced: Traced
    models: Models
    symbols: dict[Symbol, str]

    def tied(self) -> dict[str, set[str | None]]:
        """For each axis, those that it must equal. None is among them if it is fixed."""
        groups = ties(self.models.scope.guards)
        names: dict[Any, str | None] = {None: None, **self.symbols}
        return {
            name: {names[x] for x in groups.get(symbol, {symbol}) if x in names}
            for symbol, name in self.symbols.items()
        }


def traced_for_export(
    function: Callable[..., Any], types: Mapping[str, TensorType], dynamic_axes: Any
) -> Attempt:
    axes = _inherited(function, types) if dynamic_axes is None else _given(dynamic_axes, types)
    attempt = _without_coincidences(function, types, axes)
    tied = attempt.tied()
    for (input, axis), name in axes.items():
        if None in tied[name]:
            raise ShapeError(
                f"axis {axis} of {input!r} cannot be dynamic: the function works only for the "
                "extent that it has. It may meet a fixed axis, such as one that dynamic_axes "
                "leaves out, or be turned into an int by range(), len() or NumPy"
            )
    return attempt


def _without_coincidences(
    function: Callable[..., Any], types: Mapping[str, TensorType], axes: Axes
) -> Attempt:
    """A batch of 3 with 3 classes, or with 3 tokens, can look as if it had to be so.

    A trace at another extent tells: it fails if it really has to.
    """
    given = {name: hint(types[input].shape[axis]) for (input, axis), name in axes.items()}
    extents = {name: n if n > 1 else _STAND_IN for name, n in given.items()}
    places = {name: axis for (_, axis), name in axes.items()}
    attempt = _attempt(function, types, axes, extents)
    for axis in sorted(set(places.values())):
        moved = {
            name: 2 * extents[name] + (axis < 2)  # An image's side may have to stay a multiple.
            for name, others in attempt.tied().items()
            if places[name] == axis and any(x is None or places[x] != axis for x in others)
        }
        if moved:
            with suppress(Error):
                attempt = _attempt(function, types, axes, extents | moved)
                extents |= moved
    return attempt


def _attempt(
    function: Callable[..., Any],
    types: Mapping[str, TensorType],
    axes: Axes,
    extents: dict[str, int],
) -> Attempt:
    scope = Scope()
    scope.guards = Guards()
    dims = {name: scope.symbol(extent) for name, extent in extents.items()}
    symbolic = [
        x.with_shape(
            tuple(dims.get(axes.get((name, axis), ""), n) for axis, n in enumerate(x.shape))
        )
        for name, x in types.items()
    ]
    models, mode = Models(scope), context.Mode(context.mode.get().training)
    with context.setting(exporting, models), context.setting(context.mode, mode):
        traced = trace(function, symbolic, list(types))
    return Attempt(traced, models, dict(zip(scope.symbols, dims, strict=False)))


def _given(dynamic_axes: Any, types: Mapping[str, TensorType]) -> Axes:
    if not isinstance(dynamic_axes, Mapping):
        raise ArgumentError(f'dynamic_axes is as in {{"x": {{0: "batch"}}}}, not {dynamic_axes!r}')
    axes: Axes = {}
    extents: dict[str, tuple[str, Any]] = {}
    for input, chosen in dynamic_axes.items():
        if input not in types:
            raise ArgumentError(
                f"dynamic_axes names {input!r}, which is no input; {near(input, types)}"
            )
        if not isinstance(chosen, Mapping | Sequence):
            raise ArgumentError(
                f"the dynamic axes of {input!r} are a list or a dictionary, not {chosen!r}"
            )
        type = types[input]
        for axis in chosen:
            name = chosen[axis] if isinstance(chosen, Mapping) else f"{input}_{axis}"
            if not (
                isinstance(axis, int)
                and -type.rank <= axis < type.rank
                and isinstance(name, str)
                and name
            ):
                raise ArgumentError(f"{input!r} is {type}, so {chosen!r} does not name axes of it")
            other, extent = extents.setdefault(name, (input, type.shape[axis]))
            if extent != type.shape[axis]:
                raise ShapeError(
                    f"{name!r} is {extent} in {other!r}, but {type.shape[axis]} in {input!r}"
                )
            axes[input, axis % type.rank] = name
    return axes


def _inherited(function: Callable[..., Any], types: Mapping[str, TensorType]) -> Axes:
    """The axes that reach a loaded model's dynamic ones, and those that must equal them."""
    fed = {(hint(n), axis) for n, axis, _ in _attempt(function, types, {}, {}).models.dynamic}
    extents = {(name, axis): n for name, x in types.items() for axis, n in enumerate(x.shape)}
    alike = {place: repr(place) for place, n in extents.items() if (n, place[1]) in fed}
    # An axis of 1 may be a weight's rather than the batch, and then it cannot be traced as more.
    for places in (alike, {place: label for place, label in alike.items() if extents[place] > 1}):
        with suppress(Error):
            return _named(_without_coincidences(function, types, places), places) if places else {}
    return {}


def _named(attempt: Attempt, places: Axes) -> Axes:
    """Those of the places that are free, and that a model has a name for."""
    names = {
        attempt.symbols[n.symbol]: name
        for n, _, name in reversed(attempt.models.dynamic)
        if isinstance(n, Dim) and n.symbol in attempt.symbols
    }
    tied, axes = attempt.tied(), {}
    for place, label in places.items():
        found = [names[x] for x in (label, *names) if x in names and x in tied[label]]
        if found and None not in tied[label]:
            axes[place] = found[0]
    return axes
