"""Constants, shapes, and moving values."""

import itertools
import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from onednn_ops.base.dtypes import F32, Array
from onednn_ops.base.sizes import LARGEST_SIZE, Dim, ceil_div, larger, same, smaller
from onednn_ops.base.spec import Ints, Shape, broadcast_shapes, distinct_axes
from onednn_ops.onnx.converters.registry import (
    Floats,
    Given,
    Strings,
    converter,
    counting,
    fixed_ints,
    ints,
    reshape,
)
from onednn_ops.ops.arithmetic import ADD, MAXIMUM, MINIMUM
from onednn_ops.ops.indexing import CONCATENATE
from onednn_ops.ops.logic import LESS_EQUAL, WHERE
from onednn_ops.ops.sizes import as_values
from onednn_ops.ops.views import BROADCAST, INDEX, PERMUTE, RESHAPE, WHOLE, Slice, along, cut

ZERO = np.zeros((), F32)
converter("Identity")(lambda x: x)
converter("Size")(lambda x: as_values(x.size))


@converter("Constant")
def constant(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
    value_string: str | None = None,
    value_strings: Strings | None = None,
) -> Array:
    forms: list[tuple[DTypeLike | None, tuple[object, object]]] = [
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
def constant_of_shape(shape: Array, *, value: Array = ZERO) -> Array:
    return BROADCAST(value.reshape(()), shape=ints(shape))


@converter("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return as_values(x.shape[start:end])


@converter("Reshape")
def reshape_to(x: Array, shape: Given, *, allowzero: int = 0) -> Array:
    sizes = ints(shape)
    if not allowzero and 0 in sizes:
        if 0 in sizes[x.ndim :]:
            raise ValueError(f"cannot reshape an array of shape {x.shape} into {sizes}")
        sizes = tuple(size or x.shape[axis] for axis, size in enumerate(sizes))
    return RESHAPE(x, shape=sizes)


@converter("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    if abs(axis) > len(x.shape):
        raise ValueError(f"axis {axis} is out of range for shape {x.shape}")
    return reshape(x, math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@converter("Squeeze")
def squeeze(x: Array, axes: Given | None = None) -> Array:
    shape = x.shape
    if axes is None:
        return reshape(x, *(size for size in shape if size != 1))
    gone = distinct_axes(fixed_ints(axes), len(shape))
    if any(shape[axis] != 1 for axis in gone):
        raise ValueError(f"cannot squeeze axes {gone} of shape {shape}")
    return reshape(x, *(size for axis, size in enumerate(shape) if axis not in gone))


@converter("Unsqueeze")
def unsqueeze(x: Array, axes: Given) -> Array:
    if len(new := fixed_ints(axes)) == 1:
        return INDEX(x, key=along(new[0], None))
    new = distinct_axes(new, rank := x.ndim + len(new))
    return INDEX(x, key=tuple(None if axis in new else WHOLE for axis in range(rank)))


@converter("Transpose")
def transpose(x: Array, *, perm: Ints | None = None) -> Array:
    return PERMUTE(x, axes=perm)


@converter("Expand")
def expand(x: Array, shape: Array) -> Array:
    return BROADCAST(x, shape=broadcast_shapes(ints(shape), x.shape))


@converter("Tile")
def tile(x: Array, repeats: Array) -> Array:
    if len(counts := ints(repeats)) != len(x.shape):
        raise ValueError(f"repeats {counts} do not fit shape {x.shape}")
    pairs = list(zip(counts, x.shape, strict=True))
    spread = BROADCAST(INDEX(x, key=(None, WHOLE) * x.ndim), shape=sum(pairs, ()))
    return reshape(spread, *(count * size for count, size in pairs))


def repeated(x: Array, axis: int, times: Dim) -> Array:
    """Each item along an axis, so many times in a row."""
    if same(times, 1):
        return x
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    spread = BROADCAST(INDEX(x, key=along(axis + 1, None)), shape=(*before, size, times, *after))
    return reshape(spread, *before, size * times, *after)


@converter("Concat")
def concat(*parts: Array, axis: int) -> Array:
    return parts[0] if len(parts) == 1 else CONCATENATE(*parts, axis=axis)


def _even_parts(length: Dim, count: int) -> Shape:
    step = ceil_div(length, count)
    ends = [0, *(smaller(i * step, length) for i in range(1, count)), length]
    return tuple(stop - start for start, stop in itertools.pairwise(ends))


@converter("Split")
def split(
    x: Array,
    split: Given | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    outputs: int,
) -> tuple[Array, ...]:
    length = x.shape[normalize_axis_index(axis, x.ndim)]
    if split is None or not (sizes := ints(split)):
        if not outputs <= (count := num_outputs or outputs) <= outputs + length:
            raise ValueError(f"num_outputs {count} does not fit {outputs} outputs of {x.shape}")
        sizes = _even_parts(length, count)
    if sum(sizes) != length or any(size < 0 for size in sizes) or len(sizes) < outputs:
        raise ValueError(f"cannot split an axis of {length} into {outputs} parts of sizes {sizes}")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(cut(x, axis, *bound) for bound in bounds)


def _unless_endless(bound: Dim, direction: Dim) -> Dim | None:
    """Exporters write an open end as a huge number, which a guard could not hold."""
    return None if isinstance(bound, int) and bound * direction >= LARGEST_SIZE else bound


@converter("Slice")
def slice_of(
    x: Array, starts: Given, ends: Given, axes: Given | None = None, steps: Given | None = None
) -> Array:
    firsts, lasts, key = ints(starts), ints(ends), list[Slice]([WHOLE] * x.ndim)
    chosen = range(len(firsts)) if axes is None else fixed_ints(axes)
    strides = (1,) * len(firsts) if steps is None else fixed_ints(steps)
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        axis, direction = normalize_axis_index(axis, len(key)), -1 if step < 0 else 1
        start = _unless_endless(first, -direction)
        # Going backwards from before the first item, ONNX starts at it and Python is empty.
        if step < 0 and start is not None:
            start = larger(larger(start, -LARGEST_SIZE // 2), -x.shape[axis])
        key[axis] = (start, _unless_endless(last, direction), step)
    return INDEX(x, key=tuple(key))


@converter("Trilu")
def trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    if len(x.shape) < 2:
        raise ValueError(f"expected matrices, got shape {x.shape}")
    diagonal, columns = counting(x.shape[-2], 1), counting(x.shape[-1])
    if k is not None:
        bounded = MINIMUM(MAXIMUM(reshape(k), -LARGEST_SIZE // 2), LARGEST_SIZE // 2)
        diagonal = ADD(diagonal, bounded)
    kept = LESS_EQUAL(diagonal, columns) if upper else LESS_EQUAL(columns, diagonal)
    return WHERE(kept, x, np.zeros((), x.dtype))
