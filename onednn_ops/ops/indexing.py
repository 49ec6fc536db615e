"""Joining arrays, and picking from them by arrays of indices."""

import math
from itertools import accumulate

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onednn_ops.backends import native, onednn
from onednn_ops.base.dtypes import INT64, Array, in_kernels
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import LARGEST_SIZE, Dim, Undecided, is_fixed, within
from onednn_ops.base.spec import Ints, Shape, Spec, broadcast_shapes
from onednn_ops.core import table
from onednn_ops.core.op import Op, Sample, Tolerance
from onednn_ops.ops.views import cut
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


def _joined(*parts: Spec, axis: int) -> Spec:
    first = parts[0]
    axis = normalize_axis_index(axis, first.ndim)
    others = [(p.ndim, p.shape[:axis], p.shape[axis + 1 :]) for p in parts]
    if any(own != others[0] for own in others):
        raise ValueError(f"cannot join shapes {[p.shape for p in parts]} along axis {axis}")
    shape = (*first.shape[:axis], sum(p.shape[axis] for p in parts), *first.shape[axis + 1 :])
    return Spec(shape, np.result_type(*{p.dtype for p in parts}))


def _concatenate_native(b: Builder, out: Spec, *parts: Tensor, axis: int) -> Tensor:
    native.require_dtype(out.dtype, *parts)
    return native.join(b, parts, out.shape, axis % out.ndim)


def _concatenate_onednn(b: Builder, out: Spec, *parts: Tensor, axis: int) -> Tensor:
    if any(part.dtype != out.dtype for part in parts):
        raise Refusal("the parts have different dtypes")
    y, axis = b.empty(out.shape, out.dtype, next(t for t in parts if t.size).order), axis % out.ndim
    ends = accumulate(part.shape[axis] for part in parts)
    for part, end in zip(parts, ends, strict=True):
        if part.size:
            onednn.reorder(b, part, y.narrow(axis, end - part.shape[axis], part.shape[axis]))
    return y


def _concatenate_grad(i: int, g: Array, y: Array, *parts: Array, axis: int) -> Array:
    start = sum(part.shape[axis] for part in parts[:i])
    return cut(g, axis, start, start + parts[i].shape[axis])


CONCATENATE = Op(
    "concatenate",
    _joined,
    lambda *parts, axis: np.concatenate(parts, axis),
    native=_concatenate_native,
    onednn=_concatenate_onednn,
    auto=table.MOVEMENT,
    on_sizes=lambda *parts, axis: np.concatenate(parts, axis),
    tiny=8192,
    grad=_concatenate_grad,
    moves=True,
    samples=[Sample((3, 5, 4), (3, 1, 4), (3, 20, 4), axis=-2)],
)


def _require_integers(indices: Spec | Array) -> None:
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, got {indices.dtype}")


def _wrapped(indices: Array, length: int) -> Array:
    """As int64 counted from the start, once they are known to be in range."""
    bad = indices[(indices < -length) | (indices >= length)]
    if bad.size:
        raise IndexError(f"index {bad[0]} is out of bounds for an axis of size {length}")
    wide = indices.astype(INT64)
    return np.where(wide < 0, wide + length, wide)


def _taken(x: Spec, indices: Spec, axis: int) -> Spec:
    _require_integers(indices)
    axis = normalize_axis_index(axis, x.ndim)
    return Spec((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


def _take(x: Array, indices: Array, axis: int) -> Array:
    """For a lone item NumPy gives a scalar, which would lose x's byte order."""
    return np.asarray(x.take(indices, axis), x.dtype)


def _take_sizes(x: Array, indices: Array, axis: int) -> Array:
    # Indices that are fed take too many values for each to have a plan.
    if not is_fixed(*indices.flat):
        raise Undecided
    return x.take(indices.astype(np.int64), axis)


TAKE = Op(
    "take",
    _taken,
    _take,
    native=lambda b, out, x, indices, axis: native.take(b, x, indices, axis % x.ndim, out.shape),
    auto=table.NUMPY_FIRST,
    on_sizes=_take_sizes,
    fails=True,
    tiny=1 << 62,
    grad=(lambda g, y, x, indices, axis: ADD_AT(g, indices, axis=axis, shape=x.shape), None),
    moves=True,
    samples=[
        Sample((4, 7, 3), np.array([[0, 6], [-1, 2]]), axis=1),
        Sample((5, 33), np.array([4, 4, 0], np.uint8), axis=0),
        Sample((3, 20), np.arange(-20, 20, dtype=np.int32), axis=-1),
        Sample((6,), np.array(-6), axis=0),
    ],
)


def _add_at(values: Array, indices: Array, axis: int, shape: tuple[int, ...]) -> Array:
    total = np.zeros(shape, values.dtype)
    np.add.at(total, (*[slice(None)] * (axis % len(shape)), indices), values)  # type: ignore[arg-type]
    return total


def _added_one_by_one(values: Array, indices: Array, axis: int, shape: Ints) -> Array:
    total, before = np.zeros(shape), (slice(None),) * (axis % len(shape))
    for place, index in np.ndenumerate(indices):
        total[(*before, index)] += values[(*before, *place)]
    return total


# Zeros with each value added where TAKE took it from: its gradient.
ADD_AT: Op = Op(
    "add_at",
    lambda values, indices, axis, shape: Spec(shape, values.dtype),
    _add_at,
    addresses=(1,),
    grad=(lambda g, y, values, indices, axis, shape: TAKE(g, indices, axis=axis), None),
    restated=_added_one_by_one,
    samples=[
        Sample((4, 2, 2, 3), np.array([[0, 6], [-1, 2]]), axis=1, shape=(4, 7, 3)),
        Sample((3, 40), np.arange(40) % 7, axis=-1, shape=(3, 9)),
    ],
    tolerance=Tolerance(ulps=4, scaled=True),
)


def _flat_spec(*indices: Spec, sizes: Shape) -> Spec:
    if not indices or len(indices) != len(sizes):
        raise ValueError(f"got {len(indices)} arrays of indices for sizes {sizes}")
    if any(n < 0 for n in sizes) or not within(math.prod(n or 1 for n in sizes), LARGEST_SIZE):
        raise ValueError(f"no array has the sizes {sizes}")
    for index in indices:
        _require_integers(index)
    return Spec(broadcast_shapes(*(index.shape for index in indices)), INT64)


def _flat_index(*indices: Array, sizes: Ints) -> Array:
    flat = np.zeros((), INT64)
    for index, size in zip(np.broadcast_arrays(*indices), sizes, strict=True):
        flat = flat * size + _wrapped(index, size)
    return flat


# Where the items that the arrays of indices pick lie in a C-order array of `sizes`.
FLAT_INDEX = Op(
    "flat_index",
    _flat_spec,
    _flat_index,
    native=lambda b, out, *indices, sizes: native.flat_index(b, indices, sizes, out.shape),
    arithmetic=None,
    fails=True,
    samples=[
        Sample(np.array(-1), sizes=(3,)),
        Sample(np.array([[0], [-2]]), np.array([4, -5, 1], np.int32), np.array(6), sizes=(2, 5, 7)),
    ],
)

_COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _scattered(x: Spec, indices: Spec, updates: Spec, reduction: str = "none") -> Spec:
    _require_integers(indices)
    if reduction != "none" and reduction not in _COMBINE:
        raise ValueError(f"reduction must be none, add, mul, max or min, got {reduction!r}")
    normalize_axis_index(0, x.ndim)
    if updates.shape != (wanted := indices.shape + x.shape[1:]):
        raise ValueError(f"updates must have shape {wanted}, got {updates.shape}")
    return Spec(x.shape, x.dtype)


def _scatter(x: Array, indices: Array, updates: Array, reduction: str = "none") -> Array:
    places = _wrapped(indices, len(x)).ravel()
    rows = updates.reshape(places.size, *x.shape[1:]).astype(x.dtype, copy=False)
    if reduction == "none":
        y = x.copy()
        y[places] = rows
        return y
    y = x.astype(in_kernels(x.dtype), order="C")
    _COMBINE[reduction].at(y, places, rows.astype(y.dtype, copy=False))
    return y.astype(x.dtype, copy=False)


def _scatter_native(
    b: Builder, out: Spec, x: Tensor, indices: Tensor, updates: Tensor, reduction: str = "none"
) -> Tensor:
    native.require_dtype(x.dtype, updates)
    name = reduction if reduction == "none" else _COMBINE[reduction].__name__
    return native.scatter(b, x, indices, updates, name)


# A copy of x with x[indices] = updates, or combined with them, one index after another.
SCATTER = Op(
    "scatter",
    _scattered,
    _scatter,
    native=_scatter_native,
    fails=True,
    moves=True,
    samples=[
        Sample((7, *row), np.array([[0, 6], [-1, 2]]), (2, 2, *row), reduction=reduction)
        for row in [(), (3, 5)]
        for reduction in ("none", *_COMBINE)
    ],
)


def _top_specs(x: Spec, k: Dim, axis: int, largest: bool) -> tuple[Spec, Spec]:
    axis = normalize_axis_index(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k={k} is out of range for an axis of {x.shape[axis]}")
    shape = (*x.shape[:axis], k, *x.shape[axis + 1 :])
    return Spec(shape, x.dtype), Spec(shape, INT64)


def _top_k(x: Array, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    rows = np.moveaxis(x, axis, -1)
    keys = rows if not largest else ~rows if rows.dtype.kind in "biu" else -rows
    if largest and (nan := rows != rows).any():
        order = np.lexsort((keys, ~nan))[..., :k].astype(INT64, copy=False)
    else:
        order = _smallest(keys, k).astype(INT64, copy=False)
    values = np.take_along_axis(rows, order, -1)
    return np.moveaxis(values, -1, axis), np.moveaxis(order, -1, axis)


def _smallest(keys: Array, k: int) -> Array:
    if 0 < 4 * k < keys.shape[-1]:  # a full sort would mostly be wasted
        chosen = keys <= np.partition(keys, k - 1)[..., k - 1 : k]
        if (chosen.sum(-1) == k).all():  # else there is a tie or a NaN at the edge
            places = np.nonzero(chosen)[-1].reshape(*keys.shape[:-1], k)
            order = np.argsort(np.take_along_axis(keys, places, -1), stable=True)
            return np.take_along_axis(places, order, -1)
    return np.argsort(keys, stable=True)[..., :k]


def _sorted_in_python(x: Array, k: int, axis: int, largest: bool) -> tuple[Array, Array]:
    def places(row: Array) -> list[int]:
        keys = [(1, 0) if n != n else (0, n) for n in row.tolist()]
        return sorted(range(len(row)), key=keys.__getitem__, reverse=largest)[:k]

    order = np.apply_along_axis(places, axis, x)
    return np.take_along_axis(x, order, axis), order


# The k largest or smallest values, sorted, and their indices. Equal values keep their order, and
# NaN is the largest, as it is to numpy.sort.
TOP_K = Op(
    "top_k",
    _top_specs,
    _top_k,
    results=2,
    restated=_sorted_in_python,
    samples=[
        Sample((5, 40), k=3, axis=-1, largest=True),
        Sample((6, 2, 3), k=6, axis=0, largest=False),
        Sample(np.array([-128, 5, 127, 5, 0, 5, -1], np.int8), k=3, axis=0, largest=True),
    ],
)
