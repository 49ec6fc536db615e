"""Range, as a count and then the values, so that a count that depends on data can be read in C."""

import math
from typing import Literal

import numpy as np

from onednn_ops.base.dtypes import F32, F64, INT64, Array
from onednn_ops.base.sizes import Dim, Size, larger, within
from onednn_ops.compiler.graph import NotYetKnown
from onednn_ops.onnx.converters.registry import cast, converter, is_constant, part, reshape, single
from onednn_ops.ops.arithmetic import ADD, DIVIDE, MAXIMUM, MULTIPLY, SUBTRACT
from onednn_ops.ops.logic import LESS, WHERE
from onednn_ops.ops.sizes import ARANGE, as_values

# Sizes times a larger numerator or denominator could overflow.
LARGEST_FACTOR = 1 << 32
NO_COUNT = -1


def _exact_count(bounds: list[Dim | float]) -> Dim | None:
    """None if the bounds are too fine or too large to be put over one denominator."""
    if Size not in map(type, bounds) and float in map(type, bounds):
        first, last, step = map(float, bounds)
        return max(math.ceil((last - first) / step), 0)
    ratios = [n.as_integer_ratio() if isinstance(n, float) else (n, 1) for n in bounds]
    common = max(denominator for _, denominator in ratios)
    start, limit, delta = (n * (common // denominator) for n, denominator in ratios)
    if float in map(type, bounds) and not all(
        isinstance(n, Size) or within(n, LARGEST_FACTOR) for n in (start, limit, delta, common)
    ):
        return None
    return larger(-((start - limit) // delta), 0)


def _computed_count(*bounds: Array) -> Array:
    exact = bounds[1].dtype == F32 and is_constant(bounds[0], 0) and is_constant(bounds[2], 1)
    start, limit, delta = (cast(reshape(x), F32 if exact else F64) for x in bounds)
    count = np.ceil(DIVIDE(SUBTRACT(limit, start), delta))
    return cast(WHERE(LESS(np.abs(count), 2.0**62), MAXIMUM(count, 0.0), float(NO_COUNT)), INT64)


@part("Range", addresses=(0, 1, 2))
def _count(start: Array, limit: Array, delta: Array) -> Array:
    try:
        bounds: list[Dim | float] = [single(x) for x in (start, limit, delta)]
    except NotYetKnown:
        if start.dtype.kind in "iu":
            raise
        return _computed_count(start, limit, delta)
    if not bounds[2]:
        raise ValueError("delta is 0")
    count = _exact_count(bounds)
    return _computed_count(start, limit, delta) if count is None else as_values(count)


@part("Range")
def _values(count: Array, start: Array, limit: Array, delta: Array, *, wide: bool) -> Array:
    if (length := single(count)) == NO_COUNT:
        first, last, step = (np.asarray(x).item() for x in (start, limit, delta))
        raise ValueError(f"cannot count from {first} to {last} when delta is {step}")
    dtype = INT64 if start.dtype.kind in "iu" else F64 if wide or start.dtype == F64 else F32
    y = cast(ARANGE(length=length), dtype)
    if not is_constant(delta, 1):
        y = MULTIPLY(y, cast(reshape(delta), dtype))
    if not is_constant(start, 0):
        y = ADD(y, cast(reshape(start), dtype))
    return cast(y, start.dtype)


@converter("Range", addresses=(0, 1, 2))
def arange(start: Array, limit: Array, delta: Array, *, stash_type: Literal[1, 11] = 1) -> Array:
    return _values(_count(start, limit, delta), start, limit, delta, wide=stash_type == 11)
