"""The same values in awkward memory, and awkward values in the same shape."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import Array


def _sliced(x: Array) -> Array:
    room = np.zeros([2 * size + 1 for size in x.shape], x.dtype)
    odd: Any = (*[slice(1, None, 2)] * x.ndim, ...)
    view = room[odd]
    view[...] = x
    return view


def _row_sliced(x: Array) -> Array:
    return np.concatenate([x, x], -1)[..., : x.shape[-1]] if x.ndim else x


def _reversed(x: Array) -> Array:
    flip: Any = (*[slice(None, None, -1)] * x.ndim, ...)
    return x[flip].copy()[flip]


def _read_only(x: Array) -> Array:
    view = x.copy()
    view.flags.writeable = False
    return view


def _unaligned(x: Array) -> Array:
    view = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, np.uint8), 1)
    view[...] = x
    return view


def _big_endian(x: Array) -> Array:
    return x if x.dtype.kind == "V" else x.astype(x.dtype.newbyteorder(">"))  # bf16 has none


def _odd_unit_strides(x: Array) -> Array:
    x = x.copy()
    strides = [45 * x.itemsize if n == 1 else s for n, s in zip(x.shape, x.strides, strict=True)]
    return np.lib.stride_tricks.as_strided(x, strides=strides)


MEMORY_FORMS: dict[str, Callable[[Array], Array]] = {
    "transposed": lambda x: np.array(x, order="F"),
    "sliced": _sliced,
    "row-sliced": _row_sliced,
    "reversed": _reversed,
    "read-only": _read_only,
    "unaligned": _unaligned,
    "big-endian": _big_endian,
    "odd unit strides": _odd_unit_strides,
}


def broadcast(x: Array) -> Array:
    """The first row repeated by a zero stride."""
    return np.broadcast_to(x[:1], x.shape) if x.ndim else x


def planted(x: Array, value: float, rng: np.random.Generator) -> Array:
    """A copy with `value` in a few random places."""
    copy = x.copy()
    if x.size:
        copy.flat[rng.integers(x.size, size=1 + x.size // 500)] = value
    return copy


def channels_last(x: Array) -> Array:
    """The same shape, with axis 1 innermost in memory."""
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if x.ndim > 2 else x


# Unaligned and big-endian memory are left out: few kernels claim them, and some would crash.
# The forms in which a kernel that ignores strides would read out of bounds come last.
LAYOUTS: dict[str, Callable[[Array], Array]] = {
    "contiguous": lambda x: x.copy(),
    **{name: MEMORY_FORMS[name] for name in ("transposed", "sliced", "row-sliced")},
    "channels-last": channels_last,
    **{name: MEMORY_FORMS[name] for name in ("read-only", "odd unit strides", "reversed")},
    "broadcast": broadcast,
}


def extent(x: Array) -> tuple[int, int]:
    """How many bytes an array spans, and the offset of its first item among them."""
    reaches = [max(size - 1, 0) * stride for size, stride in zip(x.shape, x.strides, strict=True)]
    return sum(map(abs, reaches)) + x.itemsize, -sum(reach for reach in reaches if reach < 0)


def clone(x: Array, margin: int = 0, filler: int = 0) -> Array:
    """A copy with the same strides, alignment and write flag.

    Its `base` has `margin` more bytes at each end, and `filler` in every byte that no item covers.
    """
    if x.dtype.hasobject or not x.size:
        return x.copy()
    span, offset = extent(x)
    start = margin + (0 if x.flags.aligned else 1)
    memory = np.full(start + span + margin, filler, np.uint8)
    copy = np.ndarray(x.shape, x.dtype, memory, start + offset, x.strides)
    copy[...] = x
    copy.flags.writeable = x.flags.writeable
    return copy


def fenced(x: Array) -> Array:
    """A clone amid memory of ours, which a kernel can overrun without harm, and not unnoticed."""
    # Without their strides, reversed and broadcast items seem to reach past the end.
    backwards = any(stride <= 0 for stride in x.strides)
    margin = 64 * (16 + backwards * x.nbytes // 64)
    # Floats read there are NaN. A wide integer may be used as an index, so it is 0.
    return clone(x, margin, 0 if x.dtype.kind in "iu" and x.itemsize > 1 else 0xFF)


def fence_is_intact(copy: Array) -> bool:
    """Whether the memory around and between the items of `fenced(x)` is as it was."""
    return np.array_equal(np.asarray(copy.base), np.asarray(fenced(copy).base))
