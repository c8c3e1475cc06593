"""Gives every buffer its offset in the arena, reusing the memory of those that are finished."""

import bisect
from collections.abc import Sequence

from onnxgrad.kernels import slots
from onnxgrad.plan.axes import round_up
from onnxgrad.plan.regions import Buffer, Launch

ALIGNMENT = 64


def overwrite_in_place(launches: Sequence[Launch]) -> None:
    """Let outputs take over inputs that die where they are read.

    Only a buffer of the arena is ever taken over: never a weight, a caller's array or a result.
    """
    for now, launch in enumerate(launches):
        for new, old in launch.overwrites:
            taken = old.root
            movable = new.is_free and new.first == now and not new.has_parts
            if movable and taken.is_free and taken.last == now and not taken.has_parts:
                new.move_into(taken)
                taken.last = max(taken.last, now + 1)  # So that no second output takes it too.


class _Allocator:
    """Best fit among the gaps, which merge as their neighbours are freed."""

    def __init__(self) -> None:
        self.gaps: list[tuple[int, int]] = []
        self.end = 0

    def allocate(self, size: int) -> int:
        fitting = [gap for gap in self.gaps if gap[1] - gap[0] >= size]
        if not fitting:
            at_end = self.gaps and self.gaps[-1][1] == self.end
            start = self.gaps.pop()[0] if at_end else self.end
            self.end = start + size
            return start
        start, end = gap = min(fitting, key=lambda gap: gap[1] - gap[0])
        place = bisect.bisect_left(self.gaps, gap)
        self.gaps[place : place + 1] = [(start + size, end)] if end - start > size else []
        return start

    def free(self, start: int, end: int) -> None:
        place = bisect.bisect_left(self.gaps, (start, end))
        if place < len(self.gaps) and self.gaps[place][0] == end:
            end = self.gaps.pop(place)[1]
        if place and self.gaps[place - 1][1] == start:
            place -= 1
            start = self.gaps.pop(place)[0]
        self.gaps.insert(place, (start, end))


def lay_out(launches: Sequence[Launch]) -> tuple[list[Buffer], int]:
    """Place every buffer that has no place. Gives those buffers, and the arena's size."""
    touched = (x.source for launch in launches for x in (*launch.writes, *launch.reads))
    roots = dict.fromkeys(source.root for source in touched if isinstance(source, Buffer))
    buffers = [buffer for buffer in roots if buffer.is_free]
    events = [(x.first, False, -x.size, number) for number, x in enumerate(buffers)]
    events += [(x.last, True, -x.size, number) for number, x in enumerate(buffers)]
    allocator = _Allocator()
    for _, dies, _, number in sorted(events):
        buffer = buffers[number]
        size = round_up(max(buffer.size, 1), ALIGNMENT)
        if dies:
            allocator.free(buffer.offset, buffer.offset + size)
        else:
            buffer.slot, buffer.offset = slots.ARENA, allocator.allocate(size)
    return buffers, allocator.end
