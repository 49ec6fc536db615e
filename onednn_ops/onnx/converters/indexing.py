"""Picking and placing values by arrays of indices, and finding those indices."""

import math
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onednn_ops.base.dtypes import Array
from onednn_ops.onnx.converters.registry import converter, in_fp32, reshape
from onednn_ops.ops.indexing import TAKE

Reduction = Literal["none", "add", "mul", "max", "min"]
UFUNCS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply}
UFUNCS |= {"max": np.maximum, "min": np.minimum}
Key = tuple[Any, ...]  # an array of indices for each leading axis


def _element_key(x: Any, indices: Any, axis: int) -> Key:
    if indices.ndim != x.ndim:
        raise ValueError(f"indices of shape {indices.shape} do not fit shape {x.shape}")
    key = list(np.indices(indices.shape, sparse=True))
    key[normalize_axis_index(axis, x.ndim)] = np.asarray(indices)
    return tuple(key)


def _tuple_key(x: Any, indices: Any, batch: int = 0) -> Key:
    """The last axis of `indices` holds a place in the axes of x that follow the batch axes."""
    if not 0 <= batch < indices.ndim or batch + indices.shape[-1] > x.ndim:
        raise ValueError(f"indices of shape {indices.shape} do not fit shape {x.shape}")
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch]
    return (*batches, *np.moveaxis(np.asarray(indices), -1, 0))


def _gather(x: Any, key: Key) -> Any:
    if type(x) is np.ndarray:
        return x[(*key, ...)]
    # Only the indices are known: a take keeps the step inside the compiled program.
    sizes, rest = x.shape[: len(key)], x.shape[len(key) :]
    places = np.arange(math.prod(sizes)).reshape(sizes)[(*key, ...)]
    return TAKE(reshape(x, math.prod(sizes), *rest), places, axis=0)


def _scatter(x: Any, key: Key, updates: Any, reduction: str) -> Array:
    y, updates = np.asarray(x).copy(), np.asarray(updates)
    if updates.shape != (wanted := np.broadcast(*key).shape + y.shape[len(key) :]):
        raise ValueError(f"the updates must have shape {wanted}, got {updates.shape}")
    if reduction == "none":
        y[(*key, ...)] = updates
    else:
        UFUNCS[reduction].at(y, key, updates)
    return y


@converter("GatherElements")
def gather_elements(x: Any, indices: Any, *, axis: int = 0) -> Any:
    return _gather(x, _element_key(x, indices, axis))


@converter("GatherND")
def gather_nd(x: Any, indices: Any, *, batch_dims: int = 0) -> Any:
    return _gather(x, _tuple_key(x, indices, batch_dims))


@converter("ScatterElements", "Scatter")
def scatter_elements(
    x: Any, indices: Any, updates: Any, *, axis: int = 0, reduction: Reduction = "none"
) -> Any:
    return _scatter(x, _element_key(x, indices, axis), updates, reduction)


@converter("ScatterND")
def scatter_nd(x: Any, indices: Any, updates: Any, *, reduction: Reduction = "none") -> Any:
    return _scatter(x, _tuple_key(x, indices), updates, reduction)


@converter("NonZero")
def non_zero(x: Any) -> Any:
    return np.ascontiguousarray(np.argwhere(np.asarray(x)).T, np.int64)


@converter("Compress")
def compress(x: Any, condition: Any, *, axis: int | None = None) -> Any:
    return np.compress(np.asarray(condition), np.asarray(x), axis)


@converter("OneHot")
def one_hot(indices: Any, depth: Any, values: Any, *, axis: int = -1) -> Any:
    places, depth = np.asarray(indices).astype(np.int64), int(depth.item())
    hot = np.where(places < 0, places + depth, places)[..., None] == np.arange(depth)
    return np.asarray(values)[np.moveaxis(hot, -1, axis).astype(np.intp)]


@converter("TopK")
@in_fp32
def top_k(
    x: Any, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1, outputs: int
) -> Any:
    """The results are always sorted. Of equal values, the first comes first."""
    rows, k = np.moveaxis(np.asarray(x), axis, -1), np.asarray(k).item()
    if not 0 <= k <= rows.shape[-1]:
        raise ValueError(f"k={k} is out of range for an axis of {rows.shape[-1]}")
    keys = rows if not largest else ~rows if rows.dtype.kind in "iu" else -rows
    order = _smallest(keys, k)
    return np.moveaxis(np.take_along_axis(rows, order, -1), -1, axis), np.moveaxis(order, -1, axis)


def _smallest(keys: Array, k: int) -> Array:
    if 0 < 4 * k < keys.shape[-1]:  # a full sort would mostly be wasted
        chosen = keys <= np.partition(keys, k - 1)[..., k - 1 : k]
        if (chosen.sum(-1) == k).all():  # else there is a tie or a NaN at the edge
            places = np.nonzero(chosen)[-1].reshape(*keys.shape[:-1], k)
            order = np.argsort(np.take_along_axis(keys, places, -1), stable=True)
            return np.take_along_axis(places, order, -1)
    return np.argsort(keys, stable=True)[..., :k]
