"""A picture of the arena: time runs to the right, and addresses upward."""

import zlib
from html import escape

from onnxgrad.plan.table import Plan

_WIDTH, _HEIGHT, _MARGIN = 1200, 600, 30


def arena_svg(plan: Plan) -> str:
    """Each buffer is a box, coloured by the kernel that writes it. Hovering names its source."""
    across, up = _WIDTH / max(plan.launches, 1), _HEIGHT / max(plan.arena_bytes, 1)
    title = f"{plan.arena_bytes:,} bytes over {plan.launches} launches"
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT + _MARGIN}">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="4" y="20" font-family="sans-serif" font-size="16">{title}</text>',
    ]
    for buffer in plan.buffers:
        assert buffer.first is not None
        step = plan.steps[buffer.first]
        hue = zlib.crc32(step.label.encode()) % 360
        top = _MARGIN + _HEIGHT - (buffer.offset + buffer.size) * up
        width = (buffer.last + 1 - buffer.first) * across
        text = "".join(
            filter(str.isprintable, f"{buffer.size:,} bytes, {step.label}, {step.origin}")
        )
        lines.append(
            f'<rect x="{buffer.first * across:.2f}" y="{top:.2f}" width="{width:.2f}" '
            f'height="{buffer.size * up:.2f}" fill="hsl({hue}, 55%, 62%)" stroke="white" '
            f'stroke-width="0.3"><title>{escape(text)}</title></rect>'
        )
    return "\n".join([*lines, "</svg>"])
