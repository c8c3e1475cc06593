"""The loss curve, as SVG."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

WIDTH, HEIGHT = 720, 400
LEFT, RIGHT, TOP, BOTTOM = 70, 695, 40, 350
#: Its label, the kind of event and the result that it shows, and its colour.
_SERIES = [
    ("training", "step", "loss", "#9ecae1"),
    ("epoch's mean", "epoch", "loss", "#08519c"),
    ("validation", "epoch", "validation_loss", "#d95f02"),
]


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Round numbers, of which the first and last enclose the range."""
    rough = max((high - low) / 6, least) or abs(high) or 1
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * n for n in (1, 2, 5, 10) if unit * n >= rough)
    first = math.floor(low / gap)
    return [n * gap for n in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def draw(events: Sequence[Mapping[str, Any]], best: Mapping[str, float] | None) -> str:
    lines = [
        [
            (event["step"], event[result], event["epoch"])
            for event in events
            if event["event"] == kind and math.isfinite(event.get(result, math.nan))
        ]
        for _, kind, result, _ in _SERIES
    ]
    steps, losses, _ = zip(*[p for line in lines for p in line] or [(0, 0, 0)], strict=True)
    across, up = _ticks(min(steps), max(steps), 1), _ticks(min(0, *losses), max(losses))
    size = {"width": str(WIDTH), "height": str(HEIGHT), "viewBox": f"0 0 {WIDTH} {HEIGHT}"}
    root = Element("svg", size, xmlns="http://www.w3.org/2000/svg", style="font: 13px sans-serif")

    def add(tag: str, text: str | None = None, **attributes: object) -> None:
        named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        SubElement(root, tag, named).text = text

    def x_of(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (step - across[0]) / (across[-1] - across[0]), 1)

    def y_of(loss: float) -> float:
        return round(BOTTOM + (TOP - BOTTOM) * (loss - up[0]) / (up[-1] - up[0]), 1)

    add("rect", width=WIDTH, height=HEIGHT, fill="white")
    for tick in up:
        add("line", x1=LEFT, x2=RIGHT, y1=y_of(tick), y2=y_of(tick), stroke="#e5e5e5")
        add("text", f"{tick:g}", x=LEFT - 8, y=y_of(tick) + 4, text_anchor="end")
    for tick in across:
        add("text", f"{tick:,.0f}", x=x_of(tick), y=BOTTOM + 18, text_anchor="middle")
    add("text", "batches", x=(LEFT + RIGHT) / 2, y=BOTTOM + 38, text_anchor="middle")
    add("text", "loss", x=LEFT - 8, y=TOP - 16, text_anchor="end")
    for place, ((label, kind, result, colour), line) in enumerate(zip(_SERIES, lines, strict=True)):
        if line:
            points = " ".join(f"{x_of(step)},{y_of(loss)}" for step, loss, _ in line)
            add("polyline", points=points, fill="none", stroke=colour, stroke_width=2)
            add("rect", x=LEFT + 20 + 130 * place, y=TOP - 23, width=16, height=4, fill=colour)
            add("text", label, x=LEFT + 42 + 130 * place, y=TOP - 16)
        for step, loss, epoch in line if kind == "epoch" else ():
            if len(line) <= 60:
                add("circle", cx=x_of(step), cy=y_of(loss), r=3, fill=colour)
            if result == "validation_loss" and best and epoch == best["epoch"]:
                accuracy = best.get("validation_accuracy")
                caption = f"best: epoch {epoch}" + (f", {accuracy:.1%} right" if accuracy else "")
                add("circle", cx=x_of(step), cy=y_of(loss), r=7, fill="none", stroke="black")
                add("text", caption, x=RIGHT, y=TOP - 16, text_anchor="end")
    return tostring(root, "unicode")
