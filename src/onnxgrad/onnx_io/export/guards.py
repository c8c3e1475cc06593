"""What a trace assumed of its extents. A file cannot be traced again, so it must check them."""

from __future__ import annotations

import operator
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from onnxgrad.ir import Dim
from onnxgrad.ir.extent import Quotient, Relation, Symbol
from onnxgrad.onnx_io.export.builder import Builder

Guard = tuple[Dim, Relation, bool]
_OPS: dict[Relation, tuple[str, str, str]] = {
    operator.eq: ("Equal", "==", "!="),
    operator.lt: ("Less", "<", ">="),
    operator.le: ("LessOrEqual", "<=", ">"),
    operator.gt: ("Greater", ">", "<="),
    operator.ge: ("GreaterOrEqual", ">=", "<"),
}


class Guards(set[Guard]):
    """Leaves out our own findings that two extents differ.

    Those only choose among ways to broadcast, and the general way is right for equal extents too.
    A user's branch on an extent has no such excuse.
    """

    def add(self, guard: Guard) -> None:
        frame: Any = sys._getframe(1)
        while frame.f_globals["__name__"] == Dim.__module__:
            frame = frame.f_back
        is_ours = frame.f_globals["__name__"].startswith("onnxgrad.")
        if not (is_ours and guard[1:] == (operator.eq, False)):
            super().add(guard)


def symbols_of(dim: Any) -> set[Symbol]:
    if isinstance(dim, Quotient):
        return symbols_of(dim.numerator) | symbols_of(dim.denominator)
    if isinstance(dim, Dim):
        return {x for atoms in dim.terms for atom in atoms for x in symbols_of(atom)}
    return {dim} if isinstance(dim, Symbol) else set()


def ties(guards: Iterable[Guard]) -> dict[Symbol | None, set[Symbol | None]]:
    """For each symbol, those that must equal it. None is among them if it is fixed at its value."""
    groups: dict[Symbol | None, set[Symbol | None]] = {}
    for dim, relation, outcome in guards:
        if relation is not operator.eq or not outcome:
            continue
        joined: list[Symbol | None] = [*symbols_of(dim)]
        is_linear = all(len(x) < 2 and not (x and isinstance(x[0], Quotient)) for x in dim.terms)
        if is_linear and len(joined) == 1:
            joined.append(None)
        elif not (is_linear and sorted(dim.terms.values()) == [-1, 1]):
            continue
        group = {*joined, *(x for symbol in joined for x in groups.get(symbol, ()))}
        groups |= dict.fromkeys(group, group)
    return groups


def _always_holds(dim: Dim, relation: Relation, outcome: bool) -> bool:
    """For extents from 1 up, as far as the signs of its terms show."""
    signs = {factor > 0 for atoms, factor in dim.terms.items() if atoms}
    is_plain = all(isinstance(atom, Symbol) for atoms in dim.terms for atom in atoms)
    if not is_plain or len(signs) > 1 or relation is operator.eq:
        return False
    ends = (dim.at(dict.fromkeys(symbols_of(dim), n)) for n in (1, 2**63))
    return all(relation(end, 0) == outcome for end in ends)


def conditions(
    g: Builder, guards: Iterable[Guard], axes: Mapping[Symbol, str]
) -> list[tuple[str, str]]:
    """Each guard that can fail, as the name of a boolean and in words."""
    found = {}
    for dim, relation, outcome in sorted(guards, key=lambda x: (repr(x[0]), _OPS[x[1]])):
        op_type, *signs = _OPS[relation]
        if not _always_holds(dim, relation, outcome):
            holds = g.node(op_type, g.extent(dim), g.constant(0))
            words = f"{_spelled(dim, axes)} {signs[not outcome]} 0"
            found[words] = holds if outcome else g.node("Not", holds)
    return [(holds, words) for words, holds in found.items()]


def _spelled(dim: Dim, axes: Mapping[Symbol, str]) -> str:
    names = {symbol.name: name for symbol, name in axes.items()}
    return re.sub(r"n\d+", lambda match: names.get(match[0], match[0]), repr(dim))
