"""The ops of object detectors: pooling over regions, and choosing among boxes."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np

from onnxgrad import ops
from onnxgrad.dtypes import F32, I64, Array, widened
from onnxgrad.errors import ArgumentError, ShapeError
from onnxgrad.ir import Extent
from onnxgrad.onnx_io.definitions.operands import choice, number
from onnxgrad.onnx_io.registry import ALL_INPUTS, onnx_op
from onnxgrad.ops import Reduce, Sum, Tensor
from onnxgrad.ops.interpolation import LINEAR, Taps, blend_pixels
from onnxgrad.ops.reductions import Greatest


def _check_regions(x: Tensor, rois: Tensor, columns: int, bins: list[int]) -> None:
    if x.ndim != 4 or rois.shape[1:] != (columns,):
        raise ShapeError(f"expected images and rows of {columns}, not {x.type} and {rois.type}")
    if len(bins) != 2 or min(bins) < 1:
        raise ArgumentError(f"the result needs a positive height and width, not {bins}")


def _most(counts: Tensor) -> Extent:
    """Regions differ in size, and all get as many taps as the largest needs."""
    most: Extent = number(ops.clip(counts.astype(I64).max(), 1))
    return most


def _pool(x: Tensor, images: Tensor, down: Taps, across: Taps, reduction: type[Reduce]) -> Tensor:
    """The taps are [tap, region, bin]. The batch is one more axis to gather from."""
    image = Taps.at(ops.checked_indices(images, x.shape[0]).reshape(1, -1, 1, 1))
    down = down.map(lambda t: t[:, None, :, :, None])
    across = across.map(lambda t: t[:, None, :, None, :])
    pixels = ops.moveaxis(x, 1, -1).astype(widened(x.dtype))
    pooled = blend_pixels(pixels[None], [image, down, across], reduction)[0]
    return ops.moveaxis(pooled, -1, 1).astype(x.dtype)


@onnx_op("RoiAlign", 10, fixed=[2])
def roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    """As ONNX has it, "max" is over the weighted corners of the samples, not over their sums."""
    choice("mode", mode, "avg", "max")
    coordinates = coordinate_transformation_mode
    choice("coordinate_transformation_mode", coordinates, "half_pixel", "output_half_pixel")
    _check_regions(x, rois, 4, [output_height, output_width])
    if images.shape != rois.shape[:1]:
        raise ShapeError(f"{images.type} does not name an image for each of {rois.type}")
    if rois.shape[0] == 0:
        return ops.zeros((0, x.shape[1], output_height, output_width), x.dtype)
    corners = rois.astype(widened(rois.dtype))[..., None] * spatial_scale
    corners = corners - 0.5 if coordinates == "half_pixel" else corners

    def taps(start: Tensor, end: Tensor, bins: int, extent: Extent) -> Taps:
        step = ops.clip(end - start, None if coordinates == "half_pixel" else 1) / bins
        counts = ops.ones_like(step) * sampling_ratio if sampling_ratio > 0 else ops.ceil(step)
        most, divisor = sampling_ratio if sampling_ratio > 0 else _most(counts), ops.clip(counts, 1)
        samples = ops.arange(most)[:, None, None]
        # Spare samples repeat the last, which no maximum notices. An average leaves them out.
        in_bin = (ops.minimum(samples, divisor - 1) + 0.5) / divisor
        position = start + step * (ops.arange(bins) + in_bin)
        share = (samples < counts) / divisor if mode == "avg" else counts > 0
        share = ops.where((position >= -1) & (position <= extent), share, 0)
        around = Taps.around(ops.clip(position, 0, extent - 1), LINEAR).clamped(extent)
        return Taps(around.indices, around.weights * share).flattened()

    down = taps(corners[:, 1], corners[:, 3], output_height, x.shape[2])
    across = taps(corners[:, 0], corners[:, 2], output_width, x.shape[3])
    return _pool(x, images, down, across, Sum if mode == "avg" else Greatest)


@onnx_op("MaxRoiPool", fixed=[1])
def max_roi_pool(
    x: Tensor, rois: Tensor, *, pooled_shape: list[int], spatial_scale: float
) -> Tensor:
    _check_regions(x, rois, 5, pooled_shape)
    if rois.shape[0] == 0:
        return ops.zeros((0, x.shape[1], *pooled_shape), x.dtype)
    scaled = ops.stop_gradient(rois).astype(F32)[..., None] * spatial_scale
    corners = ops.sign(scaled) * ops.floor(abs(scaled) + 0.5)

    def taps(first: Tensor, last: Tensor, bins: int, extent: Extent) -> Taps:
        edges = ops.clip(last - first + 1, 1) / bins * ops.arange(bins + 1)
        start = ops.clip(first + ops.floor(edges[:, :-1]), 0, extent).astype(I64)
        end = ops.clip(first + ops.ceil(edges[:, 1:]), 0, extent).astype(I64)
        indices = ops.minimum(start + ops.arange(_most(end - start))[:, None, None], end - 1)
        filled = ops.broadcast_to((start < end).astype(F32), indices.shape)  # An empty bin is 0.
        return Taps(indices, filled).clamped(extent)

    down = taps(corners[:, 2], corners[:, 4], pooled_shape[0], x.shape[2])
    across = taps(corners[:, 1], corners[:, 3], pooled_shape[1], x.shape[3])
    return _pool(x, rois[:, 0].astype(I64), down, across, Greatest)


def _survivors(low: Array, high: Array, candidates: Array, overlap: Array) -> Iterator[int]:
    """Each candidate in turn, unless it shares over `overlap` of its union with an earlier one."""
    areas = (high - low).prod(-1)
    while candidates.size:
        best, rest = candidates[0], candidates[1:]
        yield best
        sides = np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])
        shared = sides.clip(0).prod(-1)
        with np.errstate(invalid="ignore"):  # Two empty boxes give NaN, and both stay.
            candidates = rest[~(shared / (areas[best] + areas[rest] - shared) > overlap)]


def _suppress(
    boxes: Array, scores: Array, most: Array, overlap: Array, least: Array, *, centred: int
) -> list[Array]:
    if not 0 <= overlap <= 1:
        raise ArgumentError(f"NonMaxSuppression's iou_threshold is from 0 to 1, not {overlap}")
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if centred else (np.minimum(a, b), np.maximum(a, b))
    chosen = []
    for image, kind in np.ndindex(scores.shape[:2]):
        score = scores[image, kind]
        candidates = np.flatnonzero(score > least if least.size else ~np.isnan(score))
        ranked = candidates[np.argsort(-score[candidates], kind="stable")]
        survivors = _survivors(low[image], high[image], ranked, overlap)
        chosen += [(image, kind, box) for box in islice(survivors, max(int(most), 0))]
    return [np.array(chosen, I64).reshape(-1, 3)]


@onnx_op("NonMaxSuppression", 10, fixed=ALL_INPUTS, host=True)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least: Tensor | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ShapeError(f"{scores.type} are not the scores of the boxes {boxes.type}")
    settings = [
        ops.tensor(default) if given is None or given.size == 0 else given.reshape(())
        for given, default in ((most, 0), (overlap, 0.0), (least, []))
    ]
    return ops.on_host(partial(_suppress, centred=center_point_box), boxes, scores, *settings)[0]
