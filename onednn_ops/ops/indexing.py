"""Joining arrays, and picking from them by arrays of indices."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onednn_ops.backends import native
from onednn_ops.backends.plan import Builder
from onednn_ops.backends.tensor import Tensor
from onednn_ops.base.dtypes import Array
from onednn_ops.base.spec import Spec
from onednn_ops.core.op import Op, Sample
from onednn_ops.ops.views import INDEX


def _joined(*parts: Spec, axis: int) -> Spec:
    first = parts[0]
    axis = normalize_axis_index(axis, first.ndim)
    if len({(p.ndim, p.shape[:axis], p.shape[axis + 1 :]) for p in parts}) > 1:
        raise ValueError(f"cannot join shapes {[p.shape for p in parts]} along axis {axis}")
    shape = (*first.shape[:axis], sum(p.shape[axis] for p in parts), *first.shape[axis + 1 :])
    return Spec(shape, np.result_type(*{p.dtype for p in parts}))


def _concatenate_native(b: Builder, out: Spec, *parts: Tensor, axis: int) -> Tensor:
    native.require_dtype(out.dtype, *parts)
    return native.join(b, parts, out.shape, axis % out.ndim)


def _concatenate_grad(i: int, g: Any, y: Any, *parts: Any, axis: int) -> Any:
    start = sum(part.shape[axis] for part in parts[:i])
    whole = ((None, None, None),) * (axis % g.ndim)
    return INDEX(g, key=(*whole, (start, start + parts[i].shape[axis], None)))


CONCATENATE = Op(
    "concatenate",
    _joined,
    lambda *parts, axis: np.concatenate(parts, axis),
    native=_concatenate_native,
    tiny=8192,
    grad=_concatenate_grad,
    moves=True,
    samples=[Sample((3, 5, 4), (3, 1, 4), (3, 20, 4), axis=-2)],
)


def _taken(x: Spec, indices: Spec, axis: int) -> Spec:
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, got {indices.dtype}")
    axis = normalize_axis_index(axis, x.ndim)
    return Spec((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.dtype)


TAKE = Op(
    "take",
    _taken,
    lambda x, indices, axis: x.take(indices, axis),
    tiny=1 << 62,
    grad=(lambda g, y, x, indices, axis: ADD_AT(g, indices, axis=axis, shape=x.shape), None),
    moves=True,
    samples=[Sample((4, 7, 3), np.array([[0, 6], [-1, 2]]), axis=1)],
)


def _add_at(values: Array, indices: Array, axis: int, shape: tuple[int, ...]) -> Array:
    total = np.zeros(shape, values.dtype)
    np.add.at(total, (*[slice(None)] * (axis % len(shape)), indices), values)  # type: ignore[arg-type]
    return total


# Zeros with each value added where TAKE took it from: its gradient.
ADD_AT: Op = Op(
    "add_at",
    lambda values, indices, axis, shape: Spec(shape, values.dtype),
    _add_at,
    grad=(lambda g, y, values, indices, axis, shape: TAKE(g, indices, axis=axis), None),
)
