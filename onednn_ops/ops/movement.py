"""Copies into another layout, bit-exact for every dtype."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from onednn_ops.backends import native, onednn
from onednn_ops.base.dtypes import Array
from onednn_ops.base.layouts import layout_axes
from onednn_ops.base.spec import Shape, Spec, as_integers, distinct_axes
from onednn_ops.core.op import Op, Sample


def transpose(x: Any, axes: Sequence[int] | None = None) -> Array:
    """A C-contiguous copy of x with its axes permuted; reversed, by default."""
    return TRANSPOSE.call(x, axes=None if axes is None else as_integers("transpose", "axes", axes))


def permutation(axes: Shape | None, ndim: int) -> Shape:
    if axes is None:
        return tuple(reversed(range(ndim)))
    if len(axes) != ndim:
        raise ValueError(f"expected an array with the {len(axes)} axes {axes}, got {ndim}")
    return distinct_axes(axes, ndim)


def permuted(x: Spec, axes: Shape | None) -> Spec:
    return Spec(tuple(x.shape[axis] for axis in permutation(axes, x.ndim)), x.dtype)


def _transposition(name: str, samples: list[Sample]) -> Op:
    return Op(
        name,
        permuted,
        lambda x, axes: x.transpose(axes).copy(),
        native=lambda b, out, x, axes: native.copy(b, x.permute(permutation(axes, x.ndim))),
        onednn=lambda b, out, x, axes: onednn.reorder(b, x.permute(permutation(axes, x.ndim))),
        tiny=2048,
        moves=True,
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
