"""Views, and joining, splitting and shifting arrays."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import Dim, is_fixed
from onednn_ops.numpy_rules import payoffs
from onednn_ops.numpy_rules.elementwise import cast
from onednn_ops.numpy_rules.rule import (
    Function,
    Payoff,
    Rule,
    as_array,
    as_dim,
    as_dims,
    as_ints,
    method,
)
from onednn_ops.ops.arithmetic import SUBTRACT
from onednn_ops.ops.buffers import WRAP
from onednn_ops.ops.casts import astype
from onednn_ops.ops.indexing import CONCATENATE
from onednn_ops.ops.movement import transpose
from onednn_ops.ops.views import BROADCAST, INDEX, PERMUTE, RESHAPE, RESTRIDE, WHOLE, cut, swap_last

# Rolls by this much at most, along axes of some length, are all views of one array with margins.
MARGIN, WORTH_WRAPPING = 2, 32


def _axis(axis: Any, ndim: int) -> int:
    return normalize_axis_index(int(as_dim(axis)), ndim)


def reshape(a: Any, shape: Any) -> Any:
    return RESHAPE(as_array(a), shape=tuple(-1 if n < 0 else n for n in as_dims(shape)))


def _ravel(a: Any) -> Any:
    return RESHAPE(a, shape=(a.size,))


def _transpose(a: Any, axes: Any = None) -> Any:
    return PERMUTE(a, axes=None if axes is None else as_ints(axes))


def _probe_axes(function: Function) -> Function:
    """A rule for a function that permutes axes, learnt from what it does to an empty array."""
    return lambda a, first, second: PERMUTE(
        a, axes=function(np.empty(range(a.ndim)), first, second).shape
    )


def _expand_dims(a: Any, axis: Any) -> Any:
    axes = normalize_axis_tuple(axes := as_ints(axis), a.ndim + len(axes))
    return INDEX(a, key=tuple(None if i in axes else WHOLE for i in range(a.ndim + len(axes))))


def _squeeze(a: Any, axis: Any = None) -> Any:
    if not a.ndim:
        return a
    axes = range(a.ndim) if axis is None else normalize_axis_tuple(as_ints(axis), a.ndim)
    if axis is not None and any(a.shape[i] != 1 for i in axes):
        raise ValueError(f"squeeze: axis {axis} of shape {a.shape} is not of length 1")
    return INDEX(a, key=tuple(0 if i in axes and n == 1 else WHOLE for i, n in enumerate(a.shape)))


def _flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(as_ints(axis), m.ndim)
    return INDEX(m, key=tuple((None, None, -1) if i in axes else WHOLE for i in range(m.ndim)))


def _diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Any:
    down, across, offset = _axis(axis1, a.ndim), _axis(axis2, a.ndim), as_dim(offset)
    a = cut(a, down if offset < 0 else across, abs(offset), None)
    if not a.size:
        raise Refusal("an array is empty")
    others = [axis for axis in range(a.ndim) if axis not in (down, across)]
    shape = (*(a.shape[axis] for axis in others), min(a.shape[down], a.shape[across]))
    return RESTRIDE(a, shape=shape, steps=(*((axis,) for axis in others), (down, across)))


def _windows(x: Any, window_shape: Any, axis: Any = None) -> Any:
    widths, shape = as_dims(window_shape), [*x.shape]
    axes = range(x.ndim) if axis is None else [_axis(each, x.ndim) for each in as_ints(axis)]
    for each, width in zip(axes, widths, strict=True):
        shape[each] -= width - 1
    if not (x.size and all(widths)):
        raise Refusal("an array is empty")
    return RESTRIDE(x, shape=(*shape, *widths), steps=tuple((i,) for i in (*range(x.ndim), *axes)))


def _parts(arrays: Any) -> list[Any]:
    if not isinstance(arrays, list | tuple):
        raise Refusal("joining the rows of an array")
    return [*map(as_array, arrays)]


def _concatenate(arrays: Sequence[Any], axis: Any = 0) -> Any:
    if axis is None:
        raise Refusal("joining flattened arrays")
    parts = _parts(arrays)
    dtype = np.result_type(*(x.dtype for x in parts))
    return CONCATENATE(*(cast(x, dtype) for x in parts), axis=as_ints(axis)[0])


def stack(arrays: Sequence[Any], axis: Any = 0) -> Any:
    return _concatenate([_expand_dims(x, axis) for x in _parts(arrays)], axis)


def _at_least(ndim: int, x: Any) -> Any:
    return INDEX(x, key=(None,) * (ndim - x.ndim)) if x.ndim < ndim else x


def _hstack(tup: Sequence[Any]) -> Any:
    parts = [_at_least(1, x) for x in _parts(tup)]
    return _concatenate(parts, int(parts[0].ndim > 1))


def _column_stack(tup: Sequence[Any]) -> Any:
    return _concatenate([reshape(x, (x.size, 1)) if x.ndim < 2 else x for x in _parts(tup)], 1)


def _split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    axis = _axis(axis, ary.ndim)
    if isinstance(indices_or_sections, list | tuple):
        edges = [0, *as_dims(indices_or_sections), None]
    else:
        count = int(as_dim(indices_or_sections))
        each, more = divmod(ary.shape[axis], count)
        edges = [i * each + min(i, more) for i in range(count + 1)]
    return [cut(ary, axis, *pair) for pair in pairwise(edges)]


def _equal_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    parts = _split(ary, indices_or_sections, axis)
    if not isinstance(indices_or_sections, list | tuple) and parts[0].shape != parts[-1].shape:
        raise ValueError("array split does not result in an equal division")
    return parts


def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    a, axis = (_ravel(a), 0) if axis is None or not a.ndim else (a, _axis(axis, a.ndim))
    before, size, after, times = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :], as_dim(repeats)
    spread = BROADCAST(_expand_dims(a, axis + 1), shape=(*before, size, times, *after))
    return RESHAPE(spread, shape=(*before, size * times, *after))


def _diff(a: Any, n: Any = 1, axis: Any = -1) -> Any:
    if a.dtype.kind == "b" or not as_dim(n):
        raise Refusal("a difference of booleans, or none at all")
    axis = _axis(axis, a.ndim)
    for _ in range(n):
        a = SUBTRACT(cut(a, axis, 1, None), cut(a, axis, None, -1))
    return a


def _unrolled(a: Any) -> tuple[Any, list[Dim]]:
    """The array of which this is a short roll, and the shifts; or else itself."""
    view = getattr(a, "node", None)
    wrap = view and view.op is INDEX and getattr(view.args[0], "node", None)
    if view and wrap and wrap.op is WRAP:
        margins, key = wrap.attrs["margins"], view.attrs["key"]
        return wrap.args[0], [margin - part[0] for margin, part in zip(margins, key, strict=True)]
    return a, [0] * a.ndim


def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if not a.size:
        raise Refusal("an array is empty")
    if axis is None:
        return RESHAPE(_roll(_ravel(a), sum(as_dims(shift)), 0), shape=a.shape)
    amounts, axes = as_dims(shift), as_ints(axis)
    a, shifts = _unrolled(a)
    for i in range(max(len(amounts), len(axes))):
        shifts[_axis(axes[i % len(axes)], a.ndim)] += amounts[i % len(amounts)]
    margins = tuple(MARGIN if n >= WORTH_WRAPPING else 0 for n in a.shape)
    if is_fixed(*shifts) and all(abs(s) <= m for s, m in zip(shifts, margins, strict=True)):
        spans = zip(margins, shifts, a.shape, strict=True)
        return INDEX(
            WRAP(a, margins=margins), key=tuple((m - s, m - s + n, 1) for m, s, n in spans)
        )
    for i, size in enumerate(a.shape):
        if edge := -shifts[i] % size:
            a = CONCATENATE(cut(a, i, edge, None), cut(a, i, None, edge), axis=i)
    return a


def _contiguous(a: Any) -> Any:
    a = as_array(a)
    return transpose(a, range(a.ndim)) if a.ndim else reshape(astype(a, a.dtype), 1)


def _converted(a: Any, dtype: Any = None, **layout: Any) -> Any:
    if others := layout.keys() - {"copy", "order", "subok"}:
        raise Refusal(f"we have no operator for {min(others)}=")
    a = stack([*map(_converted, a)]) if isinstance(a, list | tuple) and a else as_array(a)
    return a if dtype is None else cast(a, np.dtype(dtype))


Rule(np.reshape, reshape, may_share=True, total=True)
Rule(np.ravel, _ravel, method=True, may_share=True, total=True)
Rule(method("flatten"), _ravel, total=True)
Rule(np.transpose, _transpose, total=True)
Rule(np.matrix_transpose, swap_last, total=True)
Rule(np.swapaxes, _probe_axes(np.swapaxes), method=True, total=True)
Rule(np.moveaxis, _probe_axes(np.moveaxis), total=True)
Rule(np.expand_dims, _expand_dims, total=True)
Rule(np.squeeze, _squeeze, method=True, may_share=True, total=True)
Rule(np.flip, _flip, total=True)
Rule(np.flipud, lambda m: _flip(m, 0), total=True)
Rule(np.fliplr, lambda m: _flip(m, 1), total=True)
Rule(np.diagonal, _diagonal, method=True, total=True)
Rule(np.lib.stride_tricks.sliding_window_view, _windows, total=True)
Rule(np.broadcast_to, lambda array, shape: BROADCAST(array, shape=as_dims(shape)), total=True)
Rule(np.concatenate, _concatenate, total=True)
Rule(np.stack, stack, total=True)
Rule(np.hstack, _hstack, total=True)
Rule(np.vstack, lambda tup: _concatenate([_at_least(2, x) for x in _parts(tup)]), total=True)
Rule(np.column_stack, _column_stack, total=True)
Rule(np.split, _equal_split, total=True)
Rule(np.array_split, _split, total=True)
Rule(np.repeat, _repeat, method=True)
Rule(np.diff, _diff, may_share=True, total=True)
Rule(np.roll, _roll, total=True)

# A copy costs nothing, since an operator's result never changes.
Rule(np.copy, lambda a, order="K": a, total=True)
Rule(method("copy"), lambda a, order="C": a, total=True)
_function: Function
for _function in (np.array, np.asarray, np.asanyarray):
    Rule(_function, _converted, "converts", may_share=True, total=True)
Rule(np.asfortranarray, None, "converts", may_share=True, total=True)
Rule(
    np.ascontiguousarray,
    _contiguous,
    "converts",
    may_share=True,
    total=True,
    payoff=Payoff(1, 1 << 19, payoffs.transposed, ("dtype",), promising=payoffs.scattered),
)
for _ndim, _function in enumerate((np.atleast_1d, np.atleast_2d), 1):
    Rule(_function, lambda a, *, ndim=_ndim: _at_least(ndim, a), may_share=True, total=True)

Rule(np.shape, lambda a: a.shape, "describes")
Rule(np.ndim, lambda a: a.ndim, "describes")
Rule(np.size, lambda a, axis=None: a.size if axis is None else a.shape[axis], "describes")
