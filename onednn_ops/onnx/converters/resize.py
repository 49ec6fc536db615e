"""Resize and Upsample: first the new length of each axis, then one axis after another."""

from collections.abc import Sequence
from functools import reduce
from typing import Literal

import numpy as np

from onednn_ops.base.dtypes import F32, F64, INT64, Array, DType, is_float
from onednn_ops.base.sizes import Dim, exact_quotient, within
from onednn_ops.base.spec import Ints, Shape, distinct_axes
from onednn_ops.onnx.converters.registry import cast, converter, ints, part, reshape
from onednn_ops.onnx.converters.resampling import (
    Coordinates,
    Nearest,
    Stretch,
    enlarged,
    interpolated,
    nearest,
    real,
)
from onednn_ops.ops.arithmetic import CLIP, DIVIDE, MAXIMUM, MINIMUM, MULTIPLY
from onednn_ops.ops.logic import EQUAL, LESS, WHERE
from onednn_ops.ops.sizes import as_values

Mode = Literal["nearest", "linear", "cubic"]
Policy = Literal["stretch", "not_larger", "not_smaller"]
EXACT_IN_FP32 = 1 << 24
SIMPLE_FACTOR = 256
# In place of a length: the axis's scale is 1; or it is not a positive, finite number.
UNCHANGED, INVALID = -1, -2
ABSENT = np.empty(0, F32)


def _chosen(x: Array, axes: Ints | None) -> Sequence[int]:
    return range(len(x.shape)) if axes is None else distinct_axes(axes, len(x.shape))


def _scaled_exactly(size: Dim, scale: float) -> Dim | None:
    """The whole part of their product in fp32, if integer arithmetic can tell it."""
    if scale == 1 or not 0 < scale < np.inf:
        return UNCHANGED if scale == 1 else INVALID
    if isinstance(size, int):
        return int(F32.type(scale) * size)
    numerator, denominator = scale.as_integer_ratio()
    simple = max(numerator, denominator) <= SIMPLE_FACTOR
    exact = simple and within(size * numerator, EXACT_IN_FP32)
    return size * numerator // denominator if exact else None


def _scaled(old: Shape, scales: Array) -> Array:
    if type(scales) is np.ndarray:
        lengths = [*map(_scaled_exactly, old, scales.tolist())]
        if len(known := tuple(n for n in lengths if n is not None)) == len(old):
            return as_values(known)
    products = MULTIPLY(cast(as_values(old), F32), scales)
    valid = np.logical_and(LESS(0.0, scales), LESS(products, 2.0**62))
    marked = WHERE(EQUAL(scales, 1.0), float(UNCHANGED), WHERE(valid, products, float(INVALID)))
    return cast(marked, INT64)


@part("Resize", addresses=(1,))
def _lengths(x: Array, scales: Array, sizes: Array, *, axes: Ints | None) -> Array:
    """A step of its own, so that C can read the lengths where sizes alone do not give them."""
    old = tuple(x.shape[axis] for axis in _chosen(x, axes))
    if sorted((scales.size, sizes.size)) != [0, len(old)]:
        given = (tuple(np.asarray(each).ravel().tolist()) for each in (scales, sizes))
        raise ValueError("expected {} scales or sizes, got {} and {}".format(len(old), *given))
    return _scaled(old, reshape(cast(scales, F32), -1)) if scales.size else sizes


def _ratio(length: Dim, size: Dim, dtype: DType) -> Array:
    whole = exact_quotient(length, size) if size else 1
    if isinstance(whole, int):
        return real(whole, dtype)
    return DIVIDE(real(length, dtype), real(size, dtype))


def _to_sizes(
    old: Shape, new: Shape, policy: Policy, dtype: DType
) -> list[tuple[Dim, Array] | None]:
    """The length and the scale of each axis that changes."""
    ratios = [(length, size) if size else (1, 1) for length, size in zip(new, old, strict=True)]
    if policy != "stretch":
        a, b = ratios[0]
        for c, d in ratios[1:]:
            a, b = (c, d) if (c * b < a * d) == (policy == "not_larger") else (a, b)
        ratios, new = [(a, b)] * len(old), tuple((2 * a * n + b) // (2 * b) for n in old)
    pairs = zip(new, ratios, strict=True)
    return [None if a == b else (length, _ratio(a, b, dtype)) for length, (a, b) in pairs]


def _stretches(
    x: Array,
    roi: Array,
    scales: Array,
    lengths: Array,
    axes: Ints | None,
    how: Coordinates,
    policy: Policy,
    exact: bool,
) -> list[Stretch]:
    """Scales are fp32, as in PyTorch and onnxruntime, unless sizes give them and are `exact`."""
    chosen, new = _chosen(x, axes), ints(lengths)
    old, crops = tuple(x.shape[axis] for axis in chosen), how == "tf_crop_and_resize"
    if any(n == INVALID if scales.size else n < 0 for n in new):
        given = tuple(np.asarray(scales).tolist()) or new
        raise ValueError(f"cannot resize axes of {[*old]} by or to {given}")
    if crops and roi.size not in (0, 2 * len(old)):
        raise ValueError(f"roi {tuple(np.asarray(roi).tolist())} does not fit {len(old)} axes")
    changes = (
        _to_sizes(old, new, policy, F64 if exact and not crops else F32)
        if not scales.size
        else [None if n == UNCHANGED else (n, cast(scales, F32)[i, ...]) for i, n in enumerate(new)]
    )
    stretches = []
    for i, (axis, size, change) in enumerate(zip(chosen, old, changes, strict=True)):
        if change or crops:
            length, scale = change or (size, real(1))
            stretch = Stretch(axis, size, length, scale, how)
            if crops:
                bounds = reshape(cast(roi, F32), 2, -1)[:, i] if roi.size else np.array([0, 1], F32)
                stretch = stretch._replace(region=(bounds[0, ...], bounds[1, ...]))
            stretches.append(stretch)
    # The last axis is the dearest to pick along, so it goes before the others have grown.
    return sorted(stretches, key=lambda stretch: -stretch.axis)


def _outside(stretch: Stretch, rank: int) -> Array:
    places = stretch.column(stretch.places(), rank)
    return np.logical_or(LESS(places, 0.0), LESS(real(stretch.size - 1), places))


@part("Resize", addresses=(1, 2))
def _resampled(
    x: Array,
    roi: Array,
    scales: Array,
    lengths: Array,
    *,
    axes: Ints | None = None,
    how: Coordinates,
    policy: Policy = "stretch",
    mode: Mode,
    rounding: Nearest,
    cubic: float | None = None,
    antialias: bool = False,
    exclude_outside: bool = False,
    fill: float = 0.0,
) -> Array:
    breaks_ties = mode == "nearest" and rounding.startswith("round_prefer")
    stretches, dtype = _stretches(x, roi, scales, lengths, axes, how, policy, breaks_ties), x.dtype
    if mode != "nearest":
        x = cast(x, F32 if is_float(dtype) and dtype != F64 else F64)
    whole = (
        None if mode == "cubic" else enlarged(x, stretches, rounding if mode == "nearest" else None)
    )
    if whole is not None:
        return cast(whole, dtype)
    for stretch in stretches:
        if mode == "nearest":
            x = nearest(x, stretch, rounding)
        else:
            x = interpolated(x, stretch, cubic, antialias, exclude_outside)
    if x.dtype != dtype and dtype.kind in "iu":
        x = CLIP(np.rint(x), float(np.iinfo(dtype).min), float(np.iinfo(dtype).max))
    if how != "tf_crop_and_resize":
        return cast(x, dtype)
    outside = reduce(np.logical_or, [_outside(stretch, x.ndim) for stretch in stretches])
    return WHERE(outside, np.array(fill).astype(dtype), cast(x, dtype))


@converter("Resize", since=11, addresses=(1, 2))
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Nearest = "round_prefer_floor",
) -> Array:
    roi, scales, sizes = (ABSENT if given is None else given for given in (roi, scales, sizes))
    return _resampled(
        x,
        roi,
        scales,
        _lengths(x, scales, sizes, axes=axes),
        axes=axes,
        how=coordinate_transformation_mode,
        policy=keep_aspect_ratio_policy,
        mode=mode,
        rounding=nearest_mode,
        cubic=cubic_coeff_a if mode == "cubic" else None,
        antialias=bool(antialias),
        exclude_outside=bool(exclude_outside),
        fill=extrapolation_value,
    )


@converter("Resize", "Upsample", addresses=(1,))
def upsample(
    x: Array, scales: Array | tuple[float, ...], *, mode: Literal["nearest", "linear"] = "nearest"
) -> Array:
    """These opsets do not say how to round. onnxruntime rounds up on axes that shrink."""

    def by(x: Array, factors: Array, rounding: Nearest) -> Array:
        lengths = _lengths(x, factors, ABSENT, axes=None)
        return _resampled(
            x, ABSENT, factors, lengths, how="asymmetric", mode=mode, rounding=rounding
        )

    factors = np.array(scales, F32) if isinstance(scales, tuple) else scales
    return by(by(x, MINIMUM(factors, 1.0), "ceil"), MAXIMUM(factors, 1.0), "floor")
