"""Copies into another layout, bit-exact for every dtype."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from onednn_ops.backends import native, onednn
from onednn_ops.base.dtypes import Array
from onednn_ops.base.layouts import layout_axes
from onednn_ops.base.spec import Spec, as_integer, as_integers, permutation
from onednn_ops.core import table
from onednn_ops.core.op import Op, Sample
from onednn_ops.ops.views import RESHAPE, permuted, unpermute


def transpose(x: Any, axes: Sequence[int] | None = None) -> Array:
    """A C-contiguous copy of x with its axes permuted; reversed, by default."""
    return TRANSPOSE.call(x, axes=None if axes is None else as_integers("transpose", "axes", axes))


def _transposition(name: str, samples: list[Sample]) -> Op:
    return Op(
        name,
        permuted,
        lambda x, axes: x.transpose(axes).copy(),
        native=lambda b, out, x, axes: native.copy(b, x.permute(permutation(axes, x.ndim))),
        onednn=lambda b, out, x, axes: onednn.reorder(b, x.permute(permutation(axes, x.ndim))),
        auto=table.MOVEMENT,
        tiny=2048,
        moves=True,
        grad=(unpermute,),
        samples=samples,
    )


TRANSPOSE = _transposition(
    "transpose",
    [
        Sample((), axes=None),
        Sample((8, 8), axes=None),
        Sample((131, 67), axes=(1, 0)),
        Sample((3, 4, 1, 5, 6), axes=(3, 0, -1, 2, 1)),
    ],
)


def convert_layout(x: Any, source: str, target: str) -> Array:
    """A C-contiguous copy of x, which is in layout `source`, in layout `target`."""
    lookup = _cached_axes if type(source) is type(target) is str else layout_axes
    return CONVERT_LAYOUT.call(x, axes=lookup("convert_layout", source, target))


_cached_axes = lru_cache(maxsize=256)(layout_axes)
IMAGES = [(1, 1, 1, 1), (2, 3, 37, 41), (2, 37, 41, 3), (3, 19, 9, 11), (1, 64, 16, 6)]
CONVERT_LAYOUT = _transposition("convert_layout", [Sample((2, 5, 3, 9, 4), axes=(0, 2, 3, 4, 1))])


def nchw_to_nhwc(x: Any) -> Array:
    """convert_layout(x, "NCHW", "NHWC")."""
    return NCHW_TO_NHWC.call(x, axes=(0, 2, 3, 1))


NCHW_TO_NHWC = _transposition("nchw_to_nhwc", [Sample(s, axes=(0, 2, 3, 1)) for s in IMAGES])


def nhwc_to_nchw(x: Any) -> Array:
    """convert_layout(x, "NHWC", "NCHW")."""
    return NHWC_TO_NCHW.call(x, axes=(0, 3, 1, 2))


NHWC_TO_NCHW = _transposition("nhwc_to_nchw", [Sample(s, axes=(0, 3, 1, 2)) for s in IMAGES])


def flatten(x: Any, axis: int = 1) -> Array:
    """A 2-D copy of x: the axes before `axis` become rows, and the others columns."""
    return FLATTEN.call(x, axis=as_integer("flatten", "axis", axis))


def _flattened(x: Spec, axis: int) -> Spec:
    if not -x.ndim <= axis <= x.ndim:
        raise np.exceptions.AxisError(f"axis {axis} is out of range for shape {x.shape}")
    return Spec((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), x.dtype)


FLATTEN = Op(
    "flatten",
    _flattened,
    lambda x, axis: x.copy().reshape(_flattened(x, axis).shape),
    native=lambda b, out, x, axis: native.copy(b, x).dense_as(*out.shape),
    onednn=lambda b, out, x, axis: onednn.reorder(b, x).dense_as(*out.shape),
    auto=lambda b, x, axis: table.MOVEMENT if x.is_dense() else table.STRIDED_FLATTEN,
    moves=True,
    grad=(lambda g, y, x, axis: RESHAPE(g, shape=x.shape),),
    samples=[Sample((), axis=0), Sample((3, 4, 5), axis=3), Sample((2, 3, 1, 4, 2, 3, 5), axis=2)],
)
