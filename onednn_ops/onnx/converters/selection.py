"""NonZero and Compress. The count of what they select comes first, and C reads it as a size."""

import math

import numpy as np

from onednn_ops.base.dtypes import BOOL, INT64, Array
from onednn_ops.base.sizes import Dim
from onednn_ops.onnx.converters.registry import cast, converter, part, reshape, single
from onednn_ops.ops.arithmetic import MULTIPLY
from onednn_ops.ops.indexing import CONCATENATE, SCATTER, TAKE
from onednn_ops.ops.reductions import CUMSUM, SUM
from onednn_ops.ops.sizes import ARANGE, as_values
from onednn_ops.ops.views import BROADCAST, cut

# Beyond this many items, NumPy's single pass saves more than the call into Python costs.
LARGEST_PLANNED = 4096


def _is_for_numpy(x: Array) -> bool:
    return type(x) is np.ndarray or x.size > LARGEST_PLANNED


def _flags(x: Array) -> Array:
    return cast(cast(reshape(x, x.size), BOOL), INT64)


def _count(x: Array) -> Array:
    return as_values(0) if _is_for_numpy(x) else SUM(_flags(x), axis=0, keepdims=False)


def _places(x: Array, count: Dim) -> Array:
    """Of the items that are not zero, in C order. The others all land in a slot that is cut off."""
    slots = MULTIPLY(CUMSUM(flags := _flags(x), axis=0), flags)
    blank = BROADCAST(as_values(0), shape=(count + 1,))
    return cut(SCATTER(blank, slots, ARANGE(length=x.size), reduction="none"), 0, 1, None)


@part("NonZero")
def _coordinates(x: Array, count: Array) -> Array:
    if _is_for_numpy(x) or not x.ndim:
        x = np.asarray(x)
        return np.array(x.nonzero(), INT64) if x.ndim else np.empty((0, int(bool(x))), INT64)
    places = _places(x, single(count))[None]
    strides = (as_values(math.prod(x.shape[axis + 1 :])) for axis in range(x.ndim))
    rows = [places // stride % as_values(n) for stride, n in zip(strides, x.shape, strict=True)]
    return CONCATENATE(*rows, axis=0)


@part("Compress")
def _compressed(x: Array, condition: Array, count: Array, *, axis: int | None) -> Array:
    if condition.ndim != 1:
        raise ValueError(f"the condition must be a vector, got shape {condition.shape}")
    if _is_for_numpy(condition):
        places = np.flatnonzero(np.asarray(condition))
    else:
        places = _places(condition, single(count))
    return TAKE(reshape(x, x.size) if axis is None else x, places, axis=axis or 0)


_count_non_zero, _count_kept = part("NonZero")(_count), part("Compress")(_count)


@converter("NonZero")
def non_zero(x: Array) -> Array:
    return _coordinates(x, _count_non_zero(x))


@converter("Compress")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return _compressed(x, condition, _count_kept(condition), axis=axis)
