"""The cross product of 3-vectors."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onednn_ops.backends import native
from onednn_ops.base.dtypes import F32, F64, Array, in_kernels
from onednn_ops.base.spec import Ints, Spec, as_integer, broadcast_shapes, inverse
from onednn_ops.core.op import Op, Sample, Tolerance
from onednn_ops.core.reference import result_dtype
from onednn_ops.ops.views import PERMUTE
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


def cross(a: Any, b: Any, axis: int = -1) -> Array:
    """The cross product of the 3-vectors along an axis; the other axes broadcast."""
    return CROSS(a, b, axis=as_integer("cross", "axis", axis))


def _vectors_last(ndim: int, axis: int) -> Ints:
    axis = normalize_axis_index(axis, ndim)
    return (*range(axis), *range(axis + 1, ndim), axis)


def _infer(a: Spec, b: Spec | None, axis: int) -> Spec:
    if b is None:
        raise TypeError("expected an array, got None")
    if not a.ndim or not b.ndim:
        raise ValueError(f"operands need at least one axis, got shapes {a.shape} and {b.shape}")
    shapes = [tuple(x.shape[i] for i in _vectors_last(x.ndim, axis)) for x in (a, b)]
    if any(shape[-1] != 3 for shape in shapes):
        raise ValueError(f"axis {axis} must have length 3, got shapes {a.shape} and {b.shape}")
    moved = broadcast_shapes(*shapes)
    shape = tuple(moved[i] for i in inverse(_vectors_last(len(moved), axis)))
    return Spec(shape, result_dtype(np.subtract, a, b))


def _native(b: Builder, out: Spec, *operands: Tensor, axis: int) -> Tensor:
    order, dtype = _vectors_last(out.ndim, axis), in_kernels(out.dtype)
    shape = tuple(out.shape[i] for i in order)
    if dtype == F64:
        native.require_dtype(F64, *operands)
    moved = (x.permute(_vectors_last(x.ndim, axis)).broadcast(shape) for x in operands)
    y = native.cross(b, *(native.dense(b, x, dtype) for x in moved))
    return native.convert(b, y, shape, out.dtype).permute(inverse(order))


def _grad(i: int, g: Array, y: Array, a: Array, b: Array, axis: int) -> Array:
    """The part for a broadcast operand is given with its extra axes first, to be summed away."""
    own, other = (a, b) if i == 0 else (b, a)
    g, other = (PERMUTE(x, axes=_vectors_last(x.ndim, axis)) for x in (g, other))
    part = CROSS(other, g, axis=-1) if i == 0 else CROSS(g, other, axis=-1)
    return PERMUTE(part, axes=inverse(_vectors_last(g.ndim, axis % own.ndim - own.ndim)))


CROSS = Op(
    "cross",
    _infer,
    lambda a, b, axis: np.cross(a, b, axis=axis),
    native=_native,
    arithmetic=(F32, F64),
    grad=_grad,
    samples=[
        Sample((3,), (3,), axis=-1),
        Sample((5001, 3), (3,), axis=-1),
        Sample((4, 3, 5), (4, 3, 1), axis=1),
        Sample((3, 2, 5), (3, 5), axis=0),
    ],
    tolerance=Tolerance(ulps=4, scaled=True),
)
