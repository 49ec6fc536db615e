"""Resampling, one axis at a time, and trading space for channels."""

import math
from functools import reduce
from typing import Any, Literal

import numpy as np

from onednn_ops.base.dtypes import F32, F64, Array, is_float
from onednn_ops.base.spec import distinct_axes
from onednn_ops.onnx.converters.registry import cast, converter, ints, reshape
from onednn_ops.onnx.converters.shapes import repeated
from onednn_ops.ops.arithmetic import ADD, CLIP, MULTIPLY
from onednn_ops.ops.indexing import TAKE
from onednn_ops.ops.logic import WHERE
from onednn_ops.ops.views import PERMUTE

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
Nearest = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _places(how: str, size: int, length: int, scale: float, start: float, end: float) -> Array:
    """Where each result lies in the input. In fp32, so that ties fall as onnxruntime's do."""
    steps = np.arange(length, dtype=F32)
    match how:
        case "asymmetric":
            return steps / scale
        case "tf_half_pixel_for_nn":
            return (steps + 0.5) / scale
        case "align_corners":
            return steps * (size - 1) / max(length - 1, 1)
        case "tf_crop_and_resize" if length == 1:
            return steps + (start + end) * (size - 1) / 2
        case "tf_crop_and_resize":
            return start * (size - 1) + steps * (end - start) * (size - 1) / (length - 1)
        case "pytorch_half_pixel" if length == 1:
            return steps
        case "half_pixel_symmetric":
            offset = size / 2 * (1 - length / (F32.type(scale) * size))
            return offset + (steps + 0.5) / scale - 0.5
    return (steps + 0.5) / scale - 0.5


def _taps(places: Array, cubic: float | None, shrink: float) -> tuple[Array, Array]:
    """Indices and weights, a row for each neighbour. `shrink` widens the filter, to antialias."""
    reach = math.ceil((1 if cubic is None else 2) / shrink)
    indices = np.floor(places).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    d = np.abs(indices - places) * shrink
    if cubic is None:
        return indices, np.maximum(1 - d, 0)
    near, far = ((cubic + 2) * d - cubic - 3) * d * d + 1, cubic * (((d - 5) * d + 8) * d - 4)
    return indices, np.select([d <= 1, d < 2], [near, far])


def _pick(x: Any, indices: Array, axis: int) -> Any:
    size = x.shape[axis]
    indices, times = indices.astype(np.int64).clip(0, size - 1), len(indices) // max(size, 1)
    if np.array_equal(indices, np.arange(size).repeat(times)):
        return repeated(x, axis, times)
    return TAKE(x, indices, axis=axis)


def _geometry(old: list[int], scales: Any, sizes: Any, policy: str) -> tuple[Any, Any]:
    """The new length and the scale of each axis."""
    scales, sizes = (() if given is None else ints(given) for given in (scales, sizes))
    if sorted((len(scales), len(sizes))) != [0, len(old)]:
        raise ValueError(f"expected {len(old)} scales or sizes, got {scales} and {sizes}")
    if not all(0 < scale < math.inf for scale in scales) or min(sizes, default=0) < 0:
        raise ValueError(f"cannot resize axes of {old} by or to {scales or sizes}")
    if scales:
        return [int(F32.type(s) * n) for s, n in zip(scales, old, strict=True)], scales
    scales = [new / n if n else 1.0 for new, n in zip(sizes, old, strict=True)]
    if policy == "stretch":
        return sizes, scales
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [int(scale * n + 0.5) for n in old], [scale] * len(old)


@converter("Resize", since=11)
def resize(
    x: Any,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Nearest = "round_prefer_floor",
) -> Any:
    shape, dtype, how = x.shape, x.dtype, coordinate_transformation_mode
    axes = range(len(shape)) if axes is None else distinct_axes(axes, len(shape))
    lengths, scales = _geometry([shape[a] for a in axes], scales, sizes, keep_aspect_ratio_policy)
    crops = how == "tf_crop_and_resize"
    bounds = ints(roi) if crops and roi is not None else (0,) * len(axes) + (1,) * len(axes)
    if len(bounds) != 2 * len(axes):
        raise ValueError(f"roi {bounds} does not fit {len(axes)} axes")
    if mode != "nearest":
        x = cast(x, F32 if is_float(dtype) and dtype != F64 else F64)
    outside = np.zeros((), bool)
    # The last axis is the dearest to pick along, so it goes before the others have grown.
    for i, axis in sorted(enumerate(axes), key=lambda item: -item[1]):
        size, scale, column = shape[axis], scales[i], (-1, *[1] * (len(shape) - axis - 1))
        if scale == 1 and not crops:
            continue
        places = _places(how, size, lengths[i], scale, *bounds[i :: len(axes)])
        if crops:
            outside = outside | ((places < 0) | (places > size - 1)).reshape(column)
        if mode == "nearest":
            x = _pick(x, ROUNDINGS[nearest_mode](places), axis)
            continue
        shrink = min(scale or 1, 1) if antialias else 1
        indices, weights = _taps(places, cubic_coeff_a if mode == "cubic" else None, shrink)
        if exclude_outside:
            weights *= (indices >= 0) & (indices < size)
        weights = (weights / weights.sum(0)).astype(x.dtype)
        pairs = zip(indices, weights, strict=True)
        x = reduce(ADD, [MULTIPLY(_pick(x, at, axis), w.reshape(column)) for at, w in pairs])
    if x.dtype != dtype and dtype.kind in "iu":
        x = CLIP(np.rint(x), float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))
    x = cast(x, dtype)
    return WHERE(outside, np.array(extrapolation_value).astype(dtype), x) if outside.any() else x


@converter("Resize", "Upsample")
def upsample(x: Any, scales: Any, *, mode: Literal["nearest", "linear"] = "nearest") -> Any:
    """These opsets do not say how to round. onnxruntime rounds up on axes that shrink."""
    how: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    x = resize(x, None, tuple(min(s, 1) for s in ints(scales)), nearest_mode="ceil", **how)
    return resize(x, None, tuple(max(s, 1) for s in ints(scales)), nearest_mode="floor", **how)


@converter("DepthToSpace")
def depth_to_space(x: Any, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    (batch, channels, height, width), b = x.shape, blocksize
    depth = channels // (b * b)
    parts, order = (b, b, depth), (0, 3, 4, 1, 5, 2)
    if mode == "CRD":
        parts, order = (depth, b, b), (0, 1, 4, 2, 5, 3)
    y = PERMUTE(reshape(x, batch, *parts, height, width), axes=order)
    return reshape(y, batch, depth, height * b, width * b)


@converter("SpaceToDepth")
def space_to_depth(x: Any, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    (batch, channels, height, width), b = x.shape, blocksize
    y = reshape(x, batch, channels, height // b, b, width // b, b)
    y = PERMUTE(y, axes=(0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape(y, batch, channels * b * b, height // b, width // b)
