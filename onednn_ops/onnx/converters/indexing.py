"""Picking and placing values by arrays of indices."""

import math
from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onednn_ops.base.dtypes import INT64, Array
from onednn_ops.base.spec import Shape
from onednn_ops.onnx.converters.registry import cast, converter, counting, in_fp32, reshape, single
from onednn_ops.ops.arithmetic import ADD
from onednn_ops.ops.indexing import FLAT_INDEX, SCATTER, TAKE, TOP_K
from onednn_ops.ops.logic import EQUAL, LESS, WHERE
from onednn_ops.ops.sizes import as_values
from onednn_ops.ops.views import BROADCAST, INDEX, along

Reduction = Literal["none", "add", "mul", "max", "min"]


def _grid(shape: Shape) -> list[Array]:
    return [counting(size, len(shape) - axis - 1) for axis, size in enumerate(shape)]


def _as_rows(x: Array, key: list[Array], shape: Shape) -> tuple[Array, Array]:
    """x with the axes that `key` indexes made one, and the indices into that, of this shape."""
    sizes, rest = x.shape[: len(key)], x.shape[len(key) :]
    places = FLAT_INDEX(*key, sizes=sizes) if key else BROADCAST(as_values(0), shape=shape)
    return reshape(x, math.prod(sizes), *rest), places


def _by_element(x: Array, indices: Array, axis: int) -> tuple[Array, Array]:
    if indices.ndim != x.ndim:
        raise ValueError(f"indices of shape {indices.shape} do not fit shape {x.shape}")
    key = _grid(indices.shape)
    key[normalize_axis_index(axis, x.ndim)] = indices
    return _as_rows(x, key, indices.shape)


def _by_tuple(x: Array, indices: Array, batch: int = 0) -> tuple[Array, Array]:
    """The last axis of `indices` holds a place in the axes of x that follow the batch axes."""
    if not 0 <= batch < indices.ndim or batch + indices.shape[-1] > x.ndim:
        raise ValueError(f"indices of shape {indices.shape} do not fit shape {x.shape}")
    shape = indices.shape[:-1]
    batches = [counting(shape[axis], len(shape) - axis - 1) for axis in range(batch)]
    columns = [INDEX(indices, key=(..., i)) for i in range(indices.shape[-1])]
    return _as_rows(x, batches + columns, shape)


@converter("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    if type(x) is not np.ndarray and type(indices) is np.ndarray and indices.ndim == 0:
        return INDEX(x, key=along(axis, indices.item()))
    return TAKE(x, indices, axis=axis)


@converter("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return TAKE(*_by_element(x, indices, axis), axis=0)


@converter("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    return TAKE(*_by_tuple(x, indices, batch_dims), axis=0)


@converter("ScatterElements", "Scatter")
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    return reshape(SCATTER(*_by_element(x, indices, axis), updates, reduction=reduction), *x.shape)


@converter("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: Reduction = "none") -> Array:
    return reshape(SCATTER(*_by_tuple(x, indices), updates, reduction=reduction), *x.shape)


@converter("OneHot", addresses=(0, 1))
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    axis, count = normalize_axis_index(axis, indices.ndim + 1), single(depth)
    count = int(count) if isinstance(count, float) else count
    places = cast(INDEX(indices, key=along(axis, None)), INT64)
    places = WHERE(LESS(places, as_values(0)), ADD(places, as_values(count)), places)
    hot = EQUAL(places, counting(count, indices.ndim - axis))
    return TAKE(values, cast(hot, INT64), axis=0)


@converter("TopK")
@in_fp32
def top_k(
    x: Array, k: Array | int, *, axis: int = -1, largest: int = 1, sorted: int = 1, outputs: int
) -> tuple[Array, ...]:
    """The results are always sorted. Of equal values, the first comes first."""
    return tuple(TOP_K(x, k=single(k), axis=axis, largest=bool(largest)))
