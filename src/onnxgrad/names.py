"""Looking up users' names, and saying what they may have meant."""

import difflib
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from onnxgrad.errors import ArgumentError

_SHOWN = 6


def listed(names: Iterable[object]) -> str:
    items = list(map(repr, names))
    more = f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + more if items else "none"


def near(name: object, known: Collection[str]) -> str:
    """The end of a message about a name that is not among `known`."""
    if len(known) <= _SHOWN:
        return f"there are: {listed(known)}"
    return f"the nearest are: {listed(difflib.get_close_matches(str(name), known, 4, cutoff=0))}"


def matching(patterns: str | Iterable[str], known: Collection[str]) -> set[str]:
    """The names that any of the globs matches. Each must match something."""
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        matches = {name for name in known if name == pattern or fnmatchcase(name, pattern)}
        if not matches:
            raise ArgumentError(f"no parameter matches {pattern!r}; {near(pattern, known)}")
        found |= matches
    return found
