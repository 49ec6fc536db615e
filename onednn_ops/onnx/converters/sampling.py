"""Reading images at places that another input gives: a grid of points, or boxes."""

import itertools
import math
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from onednn_ops.base.dtypes import F32, F64, INT64, Array
from onednn_ops.base.sizes import Dim, larger
from onednn_ops.base.spec import Ints
from onednn_ops.onnx.converters.registry import (
    cast,
    check_shape,
    converter,
    counting,
    in_fp32,
    reshape,
)
from onednn_ops.onnx.converters.resampling import real, tap_weight
from onednn_ops.ops.arithmetic import ABS, ADD, MAXIMUM, MINIMUM, MULTIPLY
from onednn_ops.ops.indexing import TAKE
from onednn_ops.ops.logic import LESS, WHERE
from onednn_ops.ops.sizes import as_values
from onednn_ops.ops.views import PERMUTE

Mode = Literal["linear", "bilinear", "nearest", "cubic", "bicubic"]
Padding = Literal["zeros", "border", "reflection"]
CUBIC_COEFFICIENT = -0.75


def _reflected(places: Array, size: Dim, align_corners: int) -> Array:
    """In the centres of the outer items if `align_corners`, and otherwise in their edges."""
    low = 0.0 if align_corners else -0.5
    period = real(larger(2 * (size - 1), 1) if align_corners else 2 * size, places.dtype)
    offsets = places - low
    return ABS(offsets - np.rint(offsets / period) * period) + low


class Tap(NamedTuple):
    """A neighbour of each point, along one axis."""

    place: Array  # always within the axis
    inside: Array | None  # where it reads the image, if it reads zeros elsewhere
    weight: Array | None


def _taps(grid: Array, size: Dim, mode: Mode, padding: Padding, align_corners: int) -> list[Tap]:
    length = real(size, grid.dtype)
    places = (grid + 1) / 2 * (length - 1) if align_corners else ((grid + 1) * length - 1) / 2
    if padding != "reflection":  # nothing changes further out, and infinity would have no weights
        places = MINIMUM(MAXIMUM(places, -3.0), length + 2)

    def tap(at: Array, weight: Array | None = None) -> Tap:
        at = _reflected(at, size, align_corners) if padding == "reflection" else at
        nearest = WHERE(LESS(0.0, at), MINIMUM(at, length - 1), 0.0)  # NaN reads item 0
        return Tap(cast(nearest, INT64), nearest == at if padding == "zeros" else None, weight)

    if mode == "nearest":
        return [tap(np.rint(places))]
    beyond = places - (below := np.floor(places))
    if mode.endswith("linear"):
        return [tap(below, 1 - beyond), tap(below + 1, beyond)]
    return [tap(below + i, tap_weight(ABS(beyond - i), CUBIC_COEFFICIENT)) for i in range(-1, 3)]


@converter("GridSample", addresses=(1,))
def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: Mode = "linear",
    padding_mode: Padding = "zeros",
) -> Array:
    if x.ndim < 3 or not all(x.shape[2:]):
        raise ValueError(f"expected images with at least one item, got shape {x.shape}")
    (batch, channels, *size), dtype = x.shape, x.dtype
    check_shape("the grid", grid, batch, *[None] * len(size), len(size))
    grid = cast(grid, F64 if grid.dtype == F64 else F32)
    if mode != "nearest":
        x = cast(x, F64 if dtype == F64 or dtype.kind in "iu" else F32)
    zero = np.array("" if dtype.hasobject else 0, x.dtype)
    swapped = (1, 0, *range(2, x.ndim))
    planes = reshape(PERMUTE(x, axes=swapped), channels, batch * math.prod(size))
    # The grid lists the last axis first.
    axes = [_taps(grid[..., ~i], n, mode, padding_mode, align_corners) for i, n in enumerate(size)]

    def sampled(starts: Array, axis: int) -> Array:
        if axis == len(size):
            return TAKE(planes, starts, axis=1)
        starts, terms = MULTIPLY(starts, as_values(size[axis])), []
        for place, inside, weight in axes[axis]:
            term = sampled(ADD(starts, place), axis + 1)
            term = term if inside is None else WHERE(inside, term, zero)
            terms.append(term if weight is None else MULTIPLY(term, weight))
        return reduce(ADD, terms)

    y = sampled(counting(batch, len(size)), 0)
    return cast(PERMUTE(y, axes=swapped), dtype)


def _box_taps(
    start: Array, extent: Array, bins: int, ratio: int, size: int
) -> list[tuple[Array, Array]]:
    """The indices and weights of the two neighbours of each bin's samples, along one axis."""
    count, step = ratio or max(math.ceil(extent / bins), 0), extent / bins
    samples = (np.arange(count, dtype=step.dtype) + 0.5) * step / max(count, 1)
    places = (start + np.arange(bins, dtype=step.dtype) * step)[:, None] + samples
    inside, places = (places >= -1) & (places <= size), places.clip(0, size - 1)
    beyond, below = np.modf(places)
    first = below.astype(INT64)
    return [(first, (1 - beyond) * inside), (np.minimum(first + 1, size - 1), beyond * inside)]


@converter("RoiAlign", since=16, opaque=True)
@in_fp32
def roi_align(
    x: Array,
    boxes: Array,
    images: Array,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    check_shape("X", x, None, None, None, None)
    check_shape("rois", boxes, None, 4)
    check_shape("batch_indices", images, len(boxes))
    if min(output_height, output_width) < 1 or sampling_ratio < 0:
        bins = f"{output_height} by {output_width} bins"
        raise ValueError(f"cannot make {bins} with sampling_ratio={sampling_ratio}")
    if (wrong := images[(images < 0) | (images >= len(x))]).size:
        raise IndexError(f"batch index {wrong[0]} is out of range for a batch of {len(x)}")
    centred = coordinate_transformation_mode == "half_pixel"
    starts, ends = np.hsplit(boxes * spatial_scale - 0.5 * centred, 2)
    extents = ends - starts if centred else np.maximum(ends - starts, 1)
    y = np.zeros((len(boxes), output_height, output_width, x.shape[1]), x.dtype)
    pixels = np.ascontiguousarray(x.transpose(0, 2, 3, 1))
    for out, image, (left, top), (width, height) in zip(y, images, starts, extents, strict=True):
        rows = _box_taps(top, height, output_height, sampling_ratio, x.shape[2])
        columns = _box_taps(left, width, output_width, sampling_ratio, x.shape[3])
        corners = [
            pixels[image, i[..., None, None], j] * np.multiply.outer(u, v)[..., None]
            for (i, u), (j, v) in itertools.product(rows, columns)
        ]
        if corners[0].size and mode == "avg":
            out[...] = reduce(np.add, corners).mean((1, 3))
        elif corners[0].size:  # of the weighted corners, as ONNX's own test has it
            out[...] = reduce(np.maximum, corners).max((1, 3))
    return y.transpose(0, 3, 1, 2)


@converter("RoiAlign", opaque=True)
def unshifted_roi_align(
    x: Array,
    boxes: Array,
    images: Array,
    *,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    return roi_align(
        x,
        boxes,
        images,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


@converter("MaxRoiPool", opaque=True)
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: Ints, spatial_scale: float = 1.0) -> Array:
    def bins(first: float, last: float, count: int) -> list[slice]:
        start, end = (int(np.copysign(abs(v) * spatial_scale + 0.5, v)) for v in (first, last))
        edges = np.arange(count + 1, dtype="f") * np.float32(max(end - start + 1, 1) / count)
        bounds = np.array([np.floor(edges[:-1]), np.ceil(edges[1:])], int) + start
        return [*map(slice, *bounds.clip(0))]

    y = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    for out, (item, left, top, right, bottom) in zip(y, rois.tolist(), strict=True):
        for i, rows in enumerate(bins(top, bottom, pooled_shape[0])):
            for j, columns in enumerate(bins(left, right, pooled_shape[1])):
                if (part := x[int(item), :, rows, columns]).size:
                    out[:, i, j] = part.max((1, 2))
    return y
