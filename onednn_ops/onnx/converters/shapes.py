"""Constants, shapes, and moving or picking values."""

import itertools
import math
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onednn_ops.base.dtypes import F32, F64
from onednn_ops.base.spec import broadcast_shapes, distinct_axes
from onednn_ops.onnx.converters.registry import WHOLE, Ints, along, converter, cut, ints, reshape
from onednn_ops.ops.indexing import CONCATENATE, TAKE
from onednn_ops.ops.logic import WHERE
from onednn_ops.ops.views import BROADCAST, INDEX, PERMUTE, RESHAPE, UPDATE

ZERO = np.zeros((), F32)
converter("Identity")(lambda x: x)
converter("Size")(lambda x: np.array(x.size, np.int64))


@converter("Constant")
def constant(
    *,
    value: Any = None,
    sparse_value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_string: Any = None,
    value_strings: Any = None,
) -> Any:
    forms: list[tuple[Any, tuple[Any, Any]]] = [
        (None, (value, sparse_value)),
        (F32, (value_float, value_floats)),
        (np.int64, (value_int, value_ints)),
        (object, (value_string, value_strings)),
    ]
    given = [np.asarray(x, dtype) for dtype, pair in forms for x in pair if x is not None]
    if len(given) != 1:
        raise ValueError(f"expected one value, got {len(given)}")
    return given[0]


@converter("ConstantOfShape")
def constant_of_shape(shape: Any, *, value: Any = ZERO) -> Any:
    return np.broadcast_to(value.reshape(()), ints(shape))


@converter("Range")
def arange(start: Any, limit: Any, delta: Any, *, stash_type: Literal[1, 11] = 1) -> Any:
    first, last, step = (x.item() for x in (start, limit, delta))
    if not step:
        raise ValueError("delta is 0")
    if start.dtype.kind in "iu":
        return np.arange(first, last, step, dtype=start.dtype)
    dtype = F64 if start.dtype == F64 or stash_type == 11 else F32
    count = max(math.ceil((last - first) / step), 0)
    return (first + np.arange(count, dtype=dtype) * step).astype(start.dtype)


@converter("Shape")
def shape_of(x: Any, *, start: int = 0, end: int | None = None) -> Any:
    return np.array(x.shape[start:end], np.int64)


@converter("Reshape")
def reshape_to(x: Any, shape: Any, *, allowzero: int = 0) -> Any:
    sizes = ints(shape)
    if 0 in sizes and not allowzero:
        if 0 in sizes[x.ndim :]:
            raise ValueError(f"cannot reshape an array of shape {x.shape} into {sizes}")
        sizes = tuple(size or x.shape[axis] for axis, size in enumerate(sizes))
    return RESHAPE(x, shape=sizes)


@converter("Flatten")
def flatten(x: Any, *, axis: int = 1) -> Any:
    if abs(axis) > len(x.shape):
        raise ValueError(f"axis {axis} is out of range for shape {x.shape}")
    return reshape(x, math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@converter("Squeeze")
def squeeze(x: Any, axes: Any = None) -> Any:
    shape = x.shape
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    gone = ones if axes is None else distinct_axes(ints(axes), len(shape))
    if not set(gone) <= set(ones):
        raise ValueError(f"cannot squeeze axes {gone} of shape {shape}")
    return reshape(x, *(size for axis, size in enumerate(shape) if axis not in gone))


@converter("Unsqueeze")
def unsqueeze(x: Any, axes: Any) -> Any:
    axes = ints(axes)
    if len(axes) == 1:
        key = along(axes[0], None)
    else:
        axes = distinct_axes(axes, x.ndim + len(axes))
        key = tuple(None if axis in axes else WHOLE for axis in range(x.ndim + len(axes)))
    return INDEX(x, key=key)


@converter("Transpose")
def transpose(x: Any, *, perm: Ints | None = None) -> Any:
    return PERMUTE(x, axes=perm)


@converter("Expand")
def expand(x: Any, shape: Any) -> Any:
    return BROADCAST(x, shape=broadcast_shapes(ints(shape), x.shape))


@converter("Tile")
def tile(x: Any, repeats: Any) -> Any:
    if len(counts := ints(repeats)) != len(x.shape):
        raise ValueError(f"repeats {counts} do not fit shape {x.shape}")
    pairs = list(zip(counts, x.shape, strict=True))
    spread = BROADCAST(INDEX(x, key=(None, WHOLE) * x.ndim), shape=sum(pairs, ()))
    return reshape(spread, *map(math.prod, pairs))


def repeated(x: Any, axis: int, times: int) -> Any:
    """Each item along an axis, so many times in a row."""
    if times == 1:
        return x
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = BROADCAST(INDEX(x, key=along(axis + 1, None)), shape=(*before, size, times, *after))
    return reshape(spread, *before, size * times, *after)


@converter("Concat")
def concat(*parts: Any, axis: int) -> Any:
    return parts[0] if len(parts) == 1 else CONCATENATE(*parts, axis=axis)


@converter("Split")
def split(
    x: Any, split: Any = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> Any:
    length = x.shape[normalize_axis_index(axis, x.ndim)]
    if split is None or not (sizes := ints(split)):
        if not outputs <= (count := num_outputs or outputs) <= outputs + length:
            raise ValueError(f"num_outputs {count} does not fit {outputs} outputs of {x.shape}")
        step = -(-length // count)
        sizes = tuple(min(step, max(length - i * step, 0)) for i in range(count))
    if sum(sizes) != length or min(sizes) < 0 or len(sizes) < outputs:
        raise ValueError(f"cannot split an axis of {length} into {outputs} parts of sizes {sizes}")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(cut(x, axis, *bound) for bound in bounds)


@converter("Slice")
def slice_of(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    starts, key = ints(starts), list[Any]([WHOLE] * x.ndim)
    axes = range(len(starts)) if axes is None else ints(axes)
    steps = (1,) * len(starts) if steps is None else ints(steps)
    for axis, start, end, step in zip(axes, starts, ints(ends), steps, strict=True):
        axis = normalize_axis_index(axis, len(key))
        # Going backwards from before the first item, ONNX starts at it and Python is empty.
        key[axis] = (max(start, -x.shape[axis]) if step < 0 else start, end, step)
    return INDEX(x, key=tuple(key))


@converter("Gather")
def gather(x: Any, indices: Any, *, axis: int = 0) -> Any:
    if type(x) is not np.ndarray and type(indices) is np.ndarray and indices.ndim == 0:
        return INDEX(x, key=along(axis, indices.item()))
    return TAKE(x, indices, axis=axis)


@converter("Trilu")
def trilu(x: Any, k: Any = None, *, upper: int = 1) -> Any:
    rows, columns = x.shape[-2:]
    offsets, k = np.arange(columns) - np.arange(rows)[:, None], 0 if k is None else k.item()
    return WHERE(offsets >= k if upper else offsets <= k, x, np.zeros((), x.dtype))


@converter("Pad")
def pad(
    x: Any,
    pads: Any,
    value: Any = None,
    axes: Any = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Any:
    pads, shape = ints(pads), x.shape
    axes = range(len(shape)) if axes is None else distinct_axes(ints(axes), len(shape))
    if len(pads) != 2 * len(axes):
        raise ValueError(f"pads {pads} do not fit {len(axes)} axes")
    widths = [(0, 0)] * len(shape)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if (length := shape[axis] + before + after) < 0:
            raise ValueError(f"pads {pads} take more than there is of shape {shape}")
        if min(before, after) < 0:
            x = cut(x, axis, max(-before, 0), max(shape[axis] + min(after, 0), 0))
        widths[axis] = min(max(before, 0), length), min(max(after, 0), length)
    if mode == "constant":
        return padded(x, widths, 0 if value is None else value)
    for axis, width in enumerate(widths):
        if any(width):
            x = TAKE(x, np.pad(np.arange(x.shape[axis]), width, mode), axis=axis)
    return x


def padded(x: Any, widths: Any, value: Any = 0) -> Any:
    if not any(map(any, widths)):
        return x
    sizes = list(zip(x.shape, widths, strict=True))
    fill = reshape(value) if hasattr(value, "dtype") else np.array(value, x.dtype)
    blank = BROADCAST(fill, shape=tuple(size + sum(width) for size, width in sizes))
    return UPDATE(blank, x, key=tuple((before, before + n, None) for n, (before, _) in sizes))
