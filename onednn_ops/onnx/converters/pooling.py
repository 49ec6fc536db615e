"""Maxima, means and norms of windows, and of whole images."""

import math
from typing import Any, Literal

import numpy as np

from onednn_ops.base import windows
from onednn_ops.base.dtypes import INT64, Array, is_float
from onednn_ops.base.sizes import Dim, larger
from onednn_ops.base.spec import Ints, Trailing
from onednn_ops.base.windows import Window
from onednn_ops.onnx.converters.layers import AutoPad, window
from onednn_ops.onnx.converters.padding import padded, padded_along
from onednn_ops.onnx.converters.reductions import lp_norm
from onednn_ops.onnx.converters.registry import converter, counting, in_fp32, reshape
from onednn_ops.ops.arithmetic import ADD, MAXIMUM, MULTIPLY
from onednn_ops.ops.logic import EQUAL, LESS, NOT_EQUAL, WHERE
from onednn_ops.ops.pooling import AVG_POOL, GEOMETRY, MAX_POOL
from onednn_ops.ops.reductions import MAX, MEAN, SUM
from onednn_ops.ops.sizes import as_values
from onednn_ops.ops.views import BROADCAST, cut

Geometry = dict[str, Any]  # the attributes that our pooling operators share
SPATIAL = Trailing(2)


def _geometry(
    kernel: Ints, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints, ceil_mode: int
) -> Geometry:
    """Unlike a convolution's, a pool's `pads` give way to `auto_pad`, as in onnxruntime."""
    own = window(
        len(kernel), auto_pad, pads if auto_pad in ("NOTSET", "") else (), strides, dilations
    )
    return own | {"kernel": kernel, "ceil_mode": bool(ceil_mode), "short_axes": True}


def _resolved(x: Array, geometry: Geometry) -> Window:
    given = {name: geometry[name] for name in GEOMETRY}
    return windows.resolve(windows.split_shape(x.shape, False)[2], **given)


def _centred(x: Array, geometry: Geometry) -> Array:
    """SAME padding is negative where strides leave items over, and both ends share that too."""
    if isinstance(geometry["pads"], str):
        axes = zip(geometry["kernel"], geometry["strides"], geometry["dilations"], strict=False)
        for axis, (kernel, stride, dilation) in enumerate(axes, 2):
            if stride > (reach := (kernel - 1) * dilation) + 2 and axis < x.ndim:
                x = cut(x, axis, larger((x.shape[axis] - 1) % stride - reach, 0) // 2, None)
    return x


def _first_largest(x: Array, places: Array, axis: int, window: Window) -> tuple[Array, Array]:
    """The windows' maxima along an axis, and their places. Each round doubles the items covered."""
    (_,), (out,), (kernel,), (stride,), (dilation,), (before,), _ = window
    lowest = -np.inf if is_float(x.dtype) else np.iinfo(x.dtype).min
    width = before, window.beyond[0]
    x, places = padded_along(x, axis, width, lowest), padded_along(places, axis, width, -1)

    def taps(start: Dim, count: Dim, step: Dim) -> list[Array]:
        stop = start + (count - 1) * step + 1
        return [cut(each, axis, start, stop, int(step)) for each in (x, places)]

    covered = 1
    while covered < kernel:
        shift = min(covered, int(kernel) - covered)
        covered += shift
        extent = (out, stride) if covered == kernel else (x.shape[axis] - shift * dilation, 1)
        (a, first), (b, second) = taps(0, *extent), taps(shift * dilation, *extent)
        x = MAXIMUM(a, b)
        beaten = np.logical_and(NOT_EQUAL(a, x), EQUAL(a, a))  # the first NaN never is
        places = WHERE(np.logical_or(beaten, LESS(first, 0)), second, first)
    if kernel == 1:
        x, places = taps(0, out, stride)
    return x, places


def _max_with_places(x: Array, geometry: Geometry, storage_order: int) -> tuple[Array, Array]:
    shape, size = x.shape, x.shape[2:]
    order = range(len(size) - 1, -1, -1) if storage_order else range(len(size))
    places = reshape(counting(math.prod(size)), *(size[axis] for axis in order))
    places = BROADCAST(places.transpose(*order), shape=shape)
    x, places = _centred(x, geometry), _centred(places, geometry)
    placed = _resolved(x, geometry)
    if not all(placed.out):
        return MAX_POOL(x, **geometry), BROADCAST(np.zeros((), INT64), shape=shape[:2] + placed.out)
    for axis in reversed(range(len(size))):  # so that the first in C order wins a tie
        x, places = _first_largest(x, places, axis + 2, placed.along(axis))
    images = reshape(counting(shape[0] * shape[1]), *shape[:2], *[1] * len(size))
    return x, ADD(places, MULTIPLY(images, as_values(math.prod(size))))


@converter("MaxPool")
def max_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: Literal[0, 1] = 0,
    strides: Ints = (),
    outputs: int,
) -> Array | tuple[Array, Array]:
    geometry = _geometry(kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    if outputs > 1:
        return _max_with_places(x, geometry, storage_order)
    return MAX_POOL(_centred(x, geometry), **geometry)


def _mean_of_whole_windows(x: Array, geometry: Geometry) -> Array:
    """Windows that hang over the end are padded, so that they count in full."""
    placed = _resolved(x, geometry)
    widths = tuple(zip(placed.before, placed.beyond, strict=True))
    if not all(placed.out):
        return AVG_POOL(x, **geometry, count_padding=True)
    flush = geometry | {"pads": ((0, 0),) * len(widths), "ceil_mode": False}
    return AVG_POOL(padded(x, [(0, 0), (0, 0), *widths]), **flush, count_padding=True)


@converter("AveragePool")
def average_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    geometry = _geometry(kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    x = _centred(x, geometry)
    # Only for dilated windows does ONNX's own test count what ceil mode hangs over the end.
    if count_include_pad and ceil_mode and max(dilations, default=1) > 1:
        return _mean_of_whole_windows(x, geometry)
    return AVG_POOL(x, **geometry, count_padding=bool(count_include_pad))


@converter("LpPool")
@in_fp32
def lp_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    geometry = _geometry(kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)

    def total(terms: Array) -> Array:
        return MULTIPLY(_mean_of_whole_windows(terms, geometry), math.prod(kernel_shape))

    return lp_norm(_centred(x, geometry), p, total)


@converter("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return MEAN(x, axis=SPATIAL, keepdims=True)


@converter("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return MAX(x, axis=SPATIAL, keepdims=True)


@converter("GlobalLpPool")
@in_fp32
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    return lp_norm(x, p, lambda terms: SUM(terms, axis=SPATIAL, keepdims=True))
