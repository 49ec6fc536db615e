"""Resampling along one axis. Its indices and weights are worked out in the plan, for any length."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from onednn_ops.base.dtypes import F32, INT64, Array, DType
from onednn_ops.base.sizes import Dim, ceil_div, exact_quotient, larger, within
from onednn_ops.onnx.converters.padding import clamped
from onednn_ops.onnx.converters.registry import cast, reshape
from onednn_ops.onnx.converters.shapes import repeated
from onednn_ops.ops.arithmetic import ABS, ADD, MAXIMUM, MINIMUM, MULTIPLY
from onednn_ops.ops.indexing import TAKE
from onednn_ops.ops.logic import LESS, LESS_EQUAL, MASK, WHERE
from onednn_ops.ops.reductions import SUM
from onednn_ops.ops.resampling import RESAMPLE, can_interpolate
from onednn_ops.ops.sizes import ARANGE, as_values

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
# Up to these, no rounding in fp32 upsets the pattern that a whole scale gives on a short axis.
MOST_REPEATS, LONGEST_REPEATED = 64, 1 << 20
PROBED = 4
# A half, and more than fp64 misses a tie by. In fp32 it is just a half.
OVER_HALF = 0.5 + 1e-9


def real(size: Dim, dtype: DType = F32) -> Array:
    return cast(as_values(size), dtype)


class Stretch(NamedTuple):
    """What becomes of one axis. The scale and the region's bounds are scalars."""

    axis: int
    size: Dim
    length: Dim
    scale: Array
    how: Coordinates
    region: tuple[Array, Array] | None = None

    def places(self) -> Array:
        """Where each result lies in the input, worked out in the scale's dtype."""
        steps = cast(ARANGE(length=self.length), dtype := self.scale.dtype)
        last = real(self.size - 1, dtype)
        if self.region:
            start, end = self.region
            if self.length == 1:
                return steps + (start + end) * last / 2
            return start * last + steps * (end - start) * last / real(self.length - 1, dtype)
        match self.how:
            case "asymmetric":
                return steps / self.scale
            case "tf_half_pixel_for_nn":
                return (steps + 0.5) / self.scale
            case "align_corners" | "tf_crop_and_resize":
                return steps * last / real(larger(self.length - 1, 1), dtype)
            case "pytorch_half_pixel" if self.length == 1:
                return steps
            case "half_pixel_symmetric":
                size, length = real(self.size, dtype), real(self.length, dtype)
                offset = size / 2 * (1 - length / (self.scale * size))
                return offset + (steps + 0.5) / self.scale - 0.5
        return (steps + 0.5) / self.scale - 0.5

    def column(self, values: Array, rank: int) -> Array:
        return reshape(values, self.length, *[1] * (rank - self.axis - 1))

    def indices(self, places: Array) -> Array:
        return clamped(cast(places, INT64), self.size)


def _rounded(places: Array, mode: Nearest) -> Array:
    match mode:
        case "round_prefer_floor":
            return np.ceil(places - OVER_HALF)
        case "round_prefer_ceil":
            return np.floor(places + OVER_HALF)
    return np.floor(places) if mode == "floor" else np.ceil(places)


def _whole_factor(stretch: Stretch) -> int | None:
    times = exact_quotient(stretch.length, stretch.size)
    if stretch.how in ("align_corners", "tf_crop_and_resize") or not isinstance(times, int):
        return None
    exact = type(stretch.scale) is np.ndarray and stretch.scale == times
    return times if exact and times <= MOST_REPEATS else None


def _repeats(stretch: Stretch, mode: Nearest) -> int | None:
    """How often each item is taken, if that is all that happens."""
    if not (times := _whole_factor(stretch)):
        return None
    places = stretch._replace(size=PROBED, length=PROBED * times).places()
    regular = np.array_equal(
        _rounded(places, mode).clip(0, PROBED - 1), np.arange(PROBED).repeat(times)
    )
    return times if regular and within(stretch.length, LONGEST_REPEATED) else None


def enlarged(x: Array, stretches: Sequence[Stretch], mode: Nearest | None) -> Array | None:
    """All axes at once, if `RESAMPLE` can do them. With no `mode`, by linear interpolation."""
    if x.dtype != F32 or not 3 <= x.ndim <= 5 or min((s.axis for s in stretches), default=0) < 2:
        return None
    found = {s.axis: _repeats(s, mode) if mode else _whole_factor(s) for s in stretches}
    factors = tuple(found.get(axis, 1) or 0 for axis in range(2, x.ndim))
    centred = stretches[0].how in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
    fits = all(factors) if mode else centred and all(map(can_interpolate, factors))
    return RESAMPLE(x, factors=factors, linear=not mode) if fits else None


def nearest(x: Array, stretch: Stretch, mode: Nearest) -> Array:
    if times := _repeats(stretch, mode):
        return repeated(x, stretch.axis, times)
    return TAKE(x, stretch.indices(_rounded(stretch.places(), mode)), axis=stretch.axis)


def tap_weight(distance: Array, cubic: float | None) -> Array:
    if cubic is None:
        return MAXIMUM(1 - distance, 0.0)
    # As products, which are accurate near their zeros.
    near = ((cubic + 2) * distance - 1) * distance - 1
    far = MASK(cubic * (distance - 2) * (distance - 2), LESS(distance, 2.0))
    return WHERE(LESS_EQUAL(distance, 1.0), near, far) * (distance - 1)


def _widened(reach: int, stretch: Stretch) -> int:
    """A filter's reach over the scale, or a little more."""
    if not stretch.length:
        return reach
    if type(stretch.scale) is np.ndarray:
        return math.ceil(reach / float(stretch.scale))
    return int(ceil_div(reach * stretch.size, stretch.length))


def interpolated(
    x: Array, stretch: Stretch, cubic: float | None, antialias: bool, exclude_outside: bool
) -> Array:
    """Linear, unless there is a `cubic` coefficient. Shrinking widens the filter to `antialias`."""
    places = cast(stretch.places(), x.dtype)
    below = np.floor(places)
    beyond, reach = places - below, 1 if cubic is None else 2
    widened = _widened(reach, stretch) if antialias else reach
    widens, reach = widened > reach, max(widened, reach)
    # From here on there is a row for each neighbour.
    offsets = np.arange(1 - reach, reach + 1, dtype=x.dtype)[:, None]
    taps = below + offsets
    if reach == 1:
        weights = WHERE(offsets == 0, 1 - beyond, beyond)
    else:
        shrink = cast(MINIMUM(stretch.scale, 1.0), x.dtype) if widens else 1.0
        weights = tap_weight(ABS(beyond - offsets) * shrink, cubic)
    if exclude_outside:
        size = cast(as_values(stretch.size), x.dtype)
        weights = MASK(MASK(weights, LESS_EQUAL(0.0, taps)), LESS(taps, size))
    if widens or exclude_outside:
        weights = weights / SUM(weights, axis=0, keepdims=True)
    indices = stretch.indices(taps)
    terms = (
        MULTIPLY(TAKE(x, indices[i], axis=stretch.axis), stretch.column(weights[i], x.ndim))
        for i in range(2 * reach)
    )
    return reduce(ADD, terms)
