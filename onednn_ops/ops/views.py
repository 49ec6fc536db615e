"""Operators that only change shape and strides. In a compiled program they cost nothing."""

import math
import operator
from typing import Any

import numpy as np

from onednn_ops.backends import native
from onednn_ops.backends.plan import Builder
from onednn_ops.backends.tensor import Tensor
from onednn_ops.base.dtypes import Array
from onednn_ops.base.spec import Shape, Spec, broadcast_shapes, inverse, permutation
from onednn_ops.core.op import Op

# A basic index in a hashable form: each slice is a tuple of its start, stop and step.
Key = tuple[Any, ...]


def _reshaped(x: Spec, shape: Shape) -> Spec:
    known = math.prod(size for size in shape if size != -1)
    sizes = tuple(x.size // known if size == -1 and known else size for size in shape)
    if shape.count(-1) > 1 or min(sizes, default=0) < 0 or math.prod(sizes) != x.size:
        raise ValueError(f"cannot reshape an array of shape {x.shape} into {shape}")
    return Spec(sizes, x.dtype)


RESHAPE: Op = Op(
    "reshape",
    _reshaped,
    lambda x, shape: x.reshape(shape),
    view=lambda b, out, x, shape: native.reshape_in_order(b, x, out.shape),
    grad=(lambda g, y, x, shape: RESHAPE(g, shape=x.shape),),
    moves=True,
)


def permuted(x: Spec, axes: Shape | None) -> Spec:
    return Spec(tuple(x.shape[axis] for axis in permutation(axes, x.ndim)), x.dtype)


def unpermute(g: Any, y: Any, x: Any, axes: Shape | None) -> Any:
    return PERMUTE(g, axes=inverse(permutation(axes, x.ndim)))


PERMUTE = Op(
    "permute",
    permuted,
    lambda x, axes: x.transpose(axes),
    view=lambda b, out, x, axes: x.permute(permutation(axes, x.ndim)),
    grad=(unpermute,),
    moves=True,
)


def swap_last(x: Any) -> Any:
    return PERMUTE(x, axes=(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _broadcast(x: Spec, shape: Shape) -> Spec:
    if min(shape, default=0) < 0 or broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"cannot broadcast an array of shape {x.shape} to {shape}")
    return Spec(shape, x.dtype)


BROADCAST = Op(
    "broadcast",
    _broadcast,
    np.broadcast_to,
    view=lambda b, out, x, shape: x.broadcast(shape),
    grad=(lambda g, y, x, shape: g,),
    moves=True,
)


def basic_key(index: Any) -> Key | None:
    """The key for an index of integers, slices, None and ...; None for any other index."""
    key: list[Any] = []
    for part in index if type(index) is tuple else (index,):
        if type(part) is slice:
            bounds = part.start, part.stop, part.step
            key.append(tuple(None if n is None else operator.index(n) for n in bounds))
        elif part is None or part is ...:
            key.append(part)
        elif type(part) is int or isinstance(part, np.integer):
            key.append(int(part))
        else:
            return None
    return tuple(key)


def as_index(key: Key) -> tuple[Any, ...]:
    """The trailing ellipsis makes NumPy give a 0-d view instead of a scalar."""
    index = tuple(slice(*part) if type(part) is tuple else part for part in key)
    return index if ... in key else (*index, ...)


def _indexed(x: Spec, key: Key) -> Spec:
    hollow = np.ndarray(x.shape, np.uint8, bytes(1), 0, (0,) * x.ndim)
    return Spec(hollow[as_index(key)].shape, x.dtype)


def _index_view(b: Builder, out: Spec, x: Tensor, key: Key) -> Tensor:
    strides, skip, axis = [], 0, 0
    for part in as_index(key):
        if part is None:
            strides.append(0)
        elif part is ...:
            count = x.ndim - sum(p is not None and p is not ... for p in key)
            strides += x.strides[axis : axis + count]
            axis += count
        else:
            chosen = range(x.shape[axis])[part]
            if isinstance(chosen, range):
                strides.append(x.strides[axis] * (chosen.step if len(chosen) > 1 else 1))
            skip += x.strides[axis] * (chosen.start if isinstance(chosen, range) else chosen)
            axis += 1
    return x.view(out.shape, strides, skip)


INDEX = Op(
    "index",
    _indexed,
    lambda x, key: x[as_index(key)],
    view=_index_view,
    grad=(lambda g, y, x, key: UPDATE(np.broadcast_to(g.dtype.type(0), x.shape), g, key=key),),
    moves=True,
)


def _update_spec(x: Spec, values: Spec, key: Key) -> Spec:
    _broadcast(values, _indexed(x, key).shape)
    return Spec(x.shape, x.dtype)


def _update(x: Array, values: Array, key: Key) -> Array:
    y = x.copy()
    y[as_index(key)] = values
    return y


def _update_native(b: Builder, out: Spec, x: Tensor, values: Tensor, key: Key) -> Tensor:
    native.require_dtype(x.dtype, values)
    y = native.copy(b, x, values.order if values.ndim == x.ndim and not any(x.strides) else None)
    window = _index_view(b, _indexed(y, key), y, key)
    native.copy_into(b, window, values.broadcast(window.shape))
    return y


# A copy of x with x[key] = values: the counterpart of INDEX, and its gradient.
UPDATE: Op = Op(
    "update",
    _update_spec,
    _update,
    native=_update_native,
    tiny=2048,
    grad=(
        lambda g, y, x, values, key: UPDATE(g, np.zeros((), g.dtype), key=key),
        lambda g, y, x, values, key: INDEX(g, key=key),
    ),
    moves=True,
)
