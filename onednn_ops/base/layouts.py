"""Layouts written as letters, and as strides."""

from collections.abc import Sequence

import numpy as np

from onednn_ops.base.cache import remembered
from onednn_ops.base.dtypes import Array
from onednn_ops.base.sizes import Dim, all_same
from onednn_ops.base.spec import Ints, Shape, as_integers

LETTERS = "NCDHWLTOIG"


def layout_axes(name: str, source: str, target: str) -> Ints:
    """The transposition that turns layout `source` into `target`."""
    for layout in (source, target):
        if not isinstance(layout, str):
            raise TypeError(f"{name}: a layout is a string such as 'NCHW', got {layout!r}")
        if len(set(layout) & set(LETTERS)) != len(layout):
            raise ValueError(f"{name}: layout {layout!r} must use distinct letters of {LETTERS}")
    if set(source) != set(target):
        raise ValueError(f"{name}: layouts {source!r} and {target!r} have different letters")
    return tuple(map(source.index, target))


def convert_shape(shape: Sequence[int], source: str, target: str) -> Ints:
    """The shape that an array in layout `source` has in layout `target`."""
    axes = layout_axes("convert_shape", source, target)
    sizes = as_integers("convert_shape", "sizes", shape)
    if len(sizes) != len(axes):
        raise ValueError(f"convert_shape: shape {sizes} does not fit layout {source!r}")
    return tuple(sizes[axis] for axis in axes)


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps, with the axes laid out in `order`, outermost first."""
    return _dense_strides(shape, None if order is None else tuple(order))


@remembered
def _dense_strides(shape: Shape, order: Ints | None) -> Shape:
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


@remembered
def collapse(shape: Shape, *strides: Shape) -> tuple[Shape, ...]:
    """The shape and strides with unit axes dropped and neighbours merged where all strides allow.

    At least one axis is left.
    """
    merged: list[list[Dim]] = []
    for axis in zip(shape, *strides, strict=True):
        if axis[0] == 1:
            continue
        if merged and all_same(merged[-1][1:], [stride * axis[0] for stride in axis[1:]]):
            merged[-1] = [merged[-1][0] * axis[0], *axis[1:]]
        else:
            merged.append(list(axis))
    return tuple(zip(*merged or [[1] * (len(strides) + 1)], strict=True))


def last_two_swapped(ndim: int) -> Ints:
    return (*range(ndim - 2), ndim - 1, ndim - 2)


def unrepeated(x: Array) -> Array:
    """A view with one item along each axis that only repeats it."""
    return x[(*(slice(None if stride else 1) for stride in x.strides), ...)]


def owner_of(x: Array) -> Array:
    """The array whose memory a view shows."""
    while isinstance(x.base, np.ndarray):
        x = x.base
    return x
