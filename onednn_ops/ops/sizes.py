"""Sizes as values."""

import numpy as np

from onednn_ops.backends import native
from onednn_ops.base.dtypes import INT64, Array
from onednn_ops.base.sizes import Dim
from onednn_ops.base.spec import Shape, Spec
from onednn_ops.core import table
from onednn_ops.core.op import Op, Sample

# An int64 array of these values, which a plan works out for each call.
SIZES = Op(
    "sizes",
    lambda values, shape: Spec(shape, INT64),
    lambda values, shape: np.array(values, INT64).reshape(shape),
    native=lambda b, out, values, shape: native.sizes(b, values, shape),
    on_sizes=lambda values, shape: np.array(values, object).reshape(shape),
    tiny=0,
    moves=True,
    samples=[Sample(values=(7,), shape=()), Sample(values=(0, -1, 3, 1 << 40), shape=(2, 2))],
)


def as_values(sizes: Dim | Shape) -> Array:
    """One size as a 0-d array, or a tuple of them as a vector."""
    if isinstance(sizes, tuple):
        return SIZES(values=sizes, shape=(len(sizes),))
    return SIZES(values=(sizes,), shape=())


def _range_spec(length: Dim) -> Spec:
    if length < 0:
        raise ValueError(f"length must not be negative, got {length}")
    return Spec((length,), INT64)


def _range(length: int) -> Array:
    return np.arange(int(_range_spec(length).size), dtype=INT64)


# 0, 1, ... length - 1.
ARANGE = Op(
    "arange",
    _range_spec,
    _range,
    native=lambda b, out, length: native.arange(b, length),
    auto=table.NUMPY_FIRST,
    on_sizes=lambda length: _range(length).astype(object),
    moves=True,
    samples=[Sample(length=length) for length in (0, 1, 37, 40_000)],
)
