"""Operators that only change shape and strides. In a compiled program they cost nothing."""

import math
import operator
from collections.abc import Iterator
from itertools import islice
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from onednn_ops.backends import native
from onednn_ops.base.cache import remembered
from onednn_ops.base.dtypes import Array
from onednn_ops.base.layouts import last_two_swapped
from onednn_ops.base.sizes import Dim, Size, ceil_div, simplest
from onednn_ops.base.spec import Ints, Shape, Spec, broadcast_shapes, inverse, permutation
from onednn_ops.core.op import Op, Sample
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor

# A basic index in a hashable form: each slice is a tuple of its start, stop and step.
Slice = tuple[Dim | None, Dim | None, Dim | None]
Key = tuple[Slice | Dim | EllipsisType | None, ...]
WHOLE: Slice = (None, None, None)


def _reshaped(x: Spec, shape: Shape) -> Spec:
    known = math.prod(size for size in shape if size != -1)
    sizes = tuple(x.size // known if size == -1 and known else size for size in shape)
    if shape.count(-1) > 1 or any(size < 0 for size in sizes) or math.prod(sizes) != x.size:
        raise ValueError(f"cannot reshape an array of shape {x.shape} into {shape}")
    return Spec(sizes, x.dtype)


RESHAPE: Op = Op(
    "reshape",
    _reshaped,
    lambda x, shape: x.reshape(shape),
    on_sizes=lambda x, shape: x.reshape(shape),
    view=lambda b, out, x, shape: native.reshape_in_order(b, x, out.shape),
    grad=(lambda g, y, x, shape: RESHAPE(g, shape=x.shape),),
    moves=True,
    samples=[
        Sample((), shape=(1, 1)),
        Sample((6, 1, 20), shape=(3, 2, 4, 5)),
        Sample((3, 4, 5), shape=(-1, 6)),
    ],
)


def permuted(x: Spec, axes: Ints | None) -> Spec:
    return Spec(tuple(x.shape[axis] for axis in permutation(axes, x.ndim)), x.dtype)


def unpermute(g: Array, y: Array, x: Array, axes: Ints | None) -> Array:
    return PERMUTE(g, axes=inverse(permutation(axes, x.ndim)))


PERMUTE = Op(
    "permute",
    permuted,
    lambda x, axes: x.transpose(axes),
    on_sizes=lambda x, axes: x.transpose(axes),
    view=lambda b, out, x, axes: x.permute(permutation(axes, x.ndim)),
    grad=(unpermute,),
    moves=True,
    samples=[Sample((5, 9), axes=None), Sample((3, 4, 1, 5), axes=(-1, 0, 2, 1))],
)


def swap_last(x: Array) -> Array:
    return PERMUTE(x, axes=last_two_swapped(x.ndim))


def _broadcast(x: Spec, shape: Shape) -> Spec:
    if any(size < 0 for size in shape) or broadcast_shapes(x.shape, shape) != shape:
        raise ValueError(f"cannot broadcast an array of shape {x.shape} to {shape}")
    return Spec(shape, x.dtype)


BROADCAST = Op(
    "broadcast",
    _broadcast,
    np.broadcast_to,
    on_sizes=np.broadcast_to,
    view=lambda b, out, x, shape: x.broadcast(shape),
    grad=(lambda g, y, x, shape: g,),
    moves=True,
    samples=[Sample((), shape=(3,)), Sample((4, 1, 5), shape=(2, 4, 9, 5))],
)


def basic_key(index: Any) -> Key | None:
    """The key for an index of integers, slices, None and ...; None for any other index."""
    key: list[Any] = []
    for part in index if type(index) is tuple else (index,):
        if type(part) is slice:
            bounds = part.start, part.stop, part.step
            key.append(
                tuple(n if n is None or type(n) is Size else operator.index(n) for n in bounds)
            )
        elif part is None or part is ... or type(part) is Size:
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


class Run(NamedTuple):
    """What an index takes from one axis. A new axis has none, and a single item has no length."""

    axis: int | None
    start: Dim
    length: Dim | None
    step: int


def _run(axis: int, size: Dim, start: Dim | None, stop: Dim | None, step: Dim | None) -> Run:
    """slice.indices, for sizes that may be symbolic."""
    if Size not in (type(size), type(start), type(stop)):
        items = range(size)[start:stop:step]
        if len(items) > 1:
            return Run(axis, items.start, len(items), items.step)
    step = 1 if step is None else operator.index(step)
    if not step:
        raise ValueError("slice step cannot be zero")
    first, last = (0, size) if step > 0 else (-1, size - 1)

    def clamped(n: Dim | None, default: Dim) -> Dim:
        if n is None:
            return default
        if n < 0:
            return first if n + size < first else n + size
        return last if n > last else n

    start = clamped(start, first if step > 0 else last)
    span = (clamped(stop, last if step > 0 else first) - start) * (1 if step > 0 else -1)
    if span <= 0:
        return Run(axis, 0, 0, 1)
    if abs(step) >> 62:  # times a stride, it would overflow
        return Run(axis, start, 1, 1)
    return Run(axis, start, ceil_div(span, abs(step)), step)


def runs(shape: Shape, key: Key) -> Iterator[Run]:
    ellipses = key.count(...)
    taken = len(key) - ellipses - key.count(None)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if taken > len(shape):
        raise IndexError(
            f"too many indices for array: array is {len(shape)}-dimensional, "
            f"but {taken} were indexed"
        )
    axes = iter(enumerate(shape))
    for part in key if ellipses else (*key, ...):
        if part is None:
            yield Run(None, 0, 1, 0)
        elif isinstance(part, EllipsisType):
            yield from (Run(i, 0, size, 1) for i, size in islice(axes, len(shape) - taken))
        elif isinstance(part, tuple):
            yield _run(*next(axes), *part)
        else:
            axis, size = next(axes)
            if not -size <= part < size:
                raise IndexError(f"index {part} is out of bounds for axis {axis} with size {size}")
            yield Run(axis, part + size if part < 0 else part, None, 0)


def _indexed(x: Spec, key: Key) -> Spec:
    return Spec(tuple(run.length for run in runs(x.shape, key) if run.length is not None), x.dtype)


def window(x: Tensor, key: Key) -> Tensor:
    """x[key]."""
    return x.view(*_placed(x.shape, x.strides, key))


@remembered
def _placed(shape: Shape, strides: Shape, key: Key) -> tuple[Shape, Shape, Dim]:
    lengths: list[Dim] = []
    steps: list[Dim] = []
    skip: Dim = 0
    for axis, start, length, step in runs(shape, key):
        stride = 0 if axis is None else strides[axis]
        skip += stride * start
        if length is not None:
            lengths.append(length := simplest(length))
            steps.append(stride * step if length > 1 else stride)
    return tuple(lengths), tuple(steps), skip


def composed(shape: Shape, outer: Key, inner: Key) -> Key | None:
    """The key of x[outer][inner], unless one of them adds an axis or the result is empty."""
    first = [*runs(shape, outer)]
    second = [*runs(tuple(run.length for run in first if run.length is not None), inner)]
    if any(run.axis is None or run.length == 0 for run in (*first, *second)):
        return None
    key: list[Slice | Dim] = []
    for run in first:
        own = Run(0, 0, None, 0) if run.length is None else second.pop(0)
        start, step = run.start + own.start * run.step, run.step * own.step
        stop = None if own.length is None else start + own.length * step
        key.append(start if stop is None else (start, None if stop < 0 else stop, step))
    return tuple(key)


# [::-1, 0], [None, ..., 1::2] and [-1, -99:99, 7:1:-3].
KEYS: list[Key] = [
    ((None, None, -1), 0),
    (None, ..., (1, None, 2)),
    (-1, (-99, 99, None), (7, 1, -3)),
]
INDEX = Op(
    "index",
    _indexed,
    lambda x, key: x[as_index(key)],
    on_sizes=lambda x, key: x[as_index(key)],
    view=lambda b, out, x, key: window(x, key),
    grad=(lambda g, y, x, key: UPDATE(np.broadcast_to(g.dtype.type(0), x.shape), g, key=key),),
    moves=True,
    samples=[Sample((4, 5, 9), key=key) for key in KEYS],
)


def along(axis: int, index: Slice | Dim | None) -> Key:
    """The key that applies `index` to one axis, whatever the rank."""
    return (*[WHOLE] * axis, index) if axis >= 0 else (..., index, *[WHOLE] * (-axis - 1))


def cut(x: Array, axis: int, start: Dim | None, stop: Dim | None, step: int | None = None) -> Array:
    return INDEX(x, key=along(axis, (start, stop, step)))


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
    native.assign(b, window(y, key), values)
    return y


# A copy of x with x[key] = values: the counterpart of INDEX, and its gradient.
UPDATE: Op = Op(
    "update",
    _update_spec,
    _update,
    native=_update_native,
    in_place=lambda b, x, values, key: native.assign(b, window(x, key), values),
    fuses=lambda x, values, key: 1,
    on_sizes=_update,
    tiny=2048,
    grad=(
        lambda g, y, x, values, key: UPDATE(g, np.zeros((), g.dtype), key=key),
        lambda g, y, x, values, key: INDEX(g, key=key),
    ),
    moves=True,
    samples=[
        Sample((4, 5, 9), values, key=key)
        for key, values in zip(KEYS, [(4, 9), (), (5, 1)], strict=True)
    ],
)


def _restrided(x: Spec, shape: Shape, steps: tuple[Ints, ...]) -> Spec:
    for axis, size in enumerate(x.shape):
        if sum(n - 1 for n, axes in zip(shape, steps, strict=True) if axis in axes) >= size:
            raise ValueError(f"a view of shape {shape} reaches beyond one of shape {x.shape}")
    return Spec(shape, x.dtype)


def _summed_strides(x: Array | Tensor, steps: tuple[Ints, ...]) -> list[Any]:
    return [sum(x.strides[axis] for axis in axes) for axes in steps]


# A view each of whose axes goes along several of x's at once, as a diagonal does, or along the same
# as another, as sliding windows do.
RESTRIDE = Op(
    "restride",
    _restrided,
    lambda x, shape, steps: as_strided(x, shape, _summed_strides(x, steps), writeable=False),
    view=lambda b, out, x, shape, steps: x.view(out.shape, _summed_strides(x, steps)),
    moves=True,
    samples=[
        Sample((5, 3, 5), shape=(3, 5), steps=((1,), (0, 2))),
        Sample((4, 9), shape=(4, 7, 3), steps=((0,), (1,), (1,))),
    ],
)
