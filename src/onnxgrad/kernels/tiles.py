"""A tile as a box: one range along each of several axes."""

from onnxgrad.codegen import Kernel, Vec


def tile_ranges(k: Kernel, *axes: str) -> list[tuple[Vec, Vec]]:
    """From each axis's `_count`, `_span` and `_tiles`. The first axis changes from tile to tile."""
    tile, ranges = k.tile, []
    for axis in axes:
        tiles, span = k.word(f"{axis}_tiles"), k.word(f"{axis}_span")
        start = tile % tiles * span
        ranges.append((start, (start + span).at_most(k.word(f"{axis}_count"))))
        tile = tile // tiles
    return ranges
