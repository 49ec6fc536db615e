"""Padding, with a value or with the array's own items."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.base.sizes import Dim, all_same, larger, smaller
from onednn_ops.base.spec import distinct_axes
from onednn_ops.onnx.converters.registry import Given, converter, fixed_ints, ints, reshape
from onednn_ops.ops.arithmetic import MAXIMUM, MINIMUM, SUBTRACT
from onednn_ops.ops.indexing import TAKE
from onednn_ops.ops.sizes import ARANGE, as_values
from onednn_ops.ops.views import BROADCAST, UPDATE, cut

Width = tuple[Dim, Dim]  # before and after
NONE: Width = (0, 0)


def padded(x: Array, widths: Sequence[Width], value: Array | float = 0) -> Array:
    if all(all_same(width, NONE) for width in widths):
        return x
    sizes = list(zip(x.shape, widths, strict=True))
    fill = np.array(value, x.dtype) if isinstance(value, int | float) else reshape(value)
    blank = BROADCAST(fill, shape=tuple(size + sum(width) for size, width in sizes))
    return UPDATE(blank, x, key=tuple((before, before + n, None) for n, (before, _) in sizes))


def padded_along(x: Array, axis: int, width: Width, value: Array | float = 0) -> Array:
    widths = [NONE] * x.ndim
    widths[axis] = width
    return padded(x, widths, value)


def clamped(indices: Array, size: Dim) -> Array:
    return MINIMUM(MAXIMUM(indices, as_values(0)), as_values(size - 1))


def _sources(size: Dim, width: Width, mode: str) -> Array:
    """Where each item of a padded axis comes from."""
    if not size and any(width):
        raise ValueError(f"cannot extend an empty axis by {width} in mode {mode!r}")
    places = SUBTRACT(ARANGE(length=size + sum(width)), as_values(width[0]))
    if mode == "edge":
        return clamped(places, size)
    if mode == "wrap":
        return np.remainder(places, as_values(size))
    period = as_values(larger(2 * size - 2, 1))
    places = np.remainder(places, period)
    return MINIMUM(places, SUBTRACT(period, places))


@converter("Pad")
def pad(
    x: Array,
    pads: Given,
    value: Array | float | None = None,
    axes: Given | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Array:
    shape, amounts = x.shape, ints(pads)
    chosen = range(len(shape)) if axes is None else distinct_axes(fixed_ints(axes), len(shape))
    if len(amounts) != 2 * len(chosen):
        raise ValueError(f"pads {amounts} do not fit {len(chosen)} axes")
    widths = [NONE] * len(shape)
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        if before < 0 or after < 0:
            if (length := shape[axis] + before + after) < 0:
                raise ValueError(f"pads {amounts} take more than there is of shape {shape}")
            x = cut(x, axis, larger(-before, 0), larger(shape[axis] + smaller(after, 0), 0))
            before, after = (smaller(larger(n, 0), length) for n in (before, after))
        widths[axis] = before, after
    if mode == "constant":
        return padded(x, widths, 0 if value is None else value)
    for axis, width in enumerate(widths):
        if not all_same(width, NONE):
            x = TAKE(x, _sources(x.shape[axis], width, mode), axis=axis)
    return x
