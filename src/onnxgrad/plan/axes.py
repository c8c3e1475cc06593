"""Axes with a stride for each of several operands."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]


def axes_of(shape: Sequence[int], strides: Iterable[Sequence[int]]) -> list[Axis]:
    return list(map(Axis, shape, zip(*strides, strict=True)))


def collapse(axes: Iterable[Axis]) -> list[Axis]:
    """Drop axes of extent 1, and merge neighbours that every operand walks as one."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.extent == 1:
            continue
        if merged and merged[-1].strides == tuple([axis.extent * step for step in axis.strides]):
            axis = Axis(merged.pop().extent * axis.extent, axis.strides)
        merged.append(axis)
    return merged


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def even_span(extent: int, tiles: int, multiple: int = 1) -> int:
    """The span that cuts `extent` into at most `tiles` nearly equal parts."""
    return round_up(ceil_div(max(extent, 1), max(tiles, 1)), multiple)
