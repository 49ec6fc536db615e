"""The geometry of sliding windows, shared by convolution and pooling."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.base.sizes import Dim, ceil_div, larger, map_sizes, smaller
from onednn_ops.base.spec import Ints, Shape, as_integers

# A (before, after) pair for each spatial axis, or "same_upper" or "same_lower".
Pads = tuple[tuple[Dim, Dim], ...] | str
# Whether the channels are last, and the rank that the name is for, if only one.
LAYOUTS = {
    "NCHW": (False, None),
    "NHWC": (True, None),
    "NCW": (False, 3),
    "NWC": (True, 3),
    "NCL": (False, 3),
    "NLC": (True, 3),
    "NCDHW": (False, 5),
    "NDHWC": (True, 5),
}
LONG_KERNEL = 16


class Window(NamedTuple):
    """One number for each spatial axis. `after` is the padding declared, without any overhang."""

    size: Shape
    out: Shape
    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape
    after: Shape

    @property
    def spans(self) -> Shape:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True))

    @property
    def beyond(self) -> Shape:
        """How far the last window reaches past the input: padding that is read, and overhang."""
        axes = zip(self.size, self.out, self.strides, self.spans, self.before, strict=True)
        return tuple(larger(0, (o - 1) * s + span - p - n) for n, o, s, span, p in axes)

    @property
    def padded(self) -> Shape:
        """The size of an input with `before` and `beyond` added."""
        return tuple(map(sum, zip(self.before, self.size, self.beyond, strict=True)))

    def along(self, axis: int) -> "Window":
        return Window(*(field[axis : axis + 1] for field in self))

    def trimmed(self) -> "Window":
        """Without the items of a long kernel that hang past the padding wherever it stands."""
        axes = zip(self.kernel, self.dilations, self.before, self.size, self.after, strict=True)
        kernel = [
            smaller(k, larger(ceil_div(p + n + q, d), 1)) if k > LONG_KERNEL else k
            for k, d, p, n, q in axes
        ]
        return self._replace(kernel=tuple(kernel))

    def fixed(self) -> "Window":
        """With plain integers, for which a plan has to settle on this one size."""
        return map_sizes(int, self)

    def taps(self) -> Iterator[tuple[tuple[Dim, Dim, Dim], ...]]:
        """For each item of the kernel, the start, stop and step of what it meets once padded."""
        axes = zip(self.kernel, self.dilations, self.out, self.strides, strict=True)
        return itertools.product(
            *([(i * d, i * d + (o - 1) * s + 1, s) for i in range(k)] for k, d, o, s in axes)
        )

    def counts(self, with_padding: bool) -> Array:
        """How many items each window holds, as an array of shape `out`. Overhang never counts."""
        total = np.ones((), np.int64)
        for size, out, kernel, stride, dilation, before, after in zip(*self, strict=True):
            low, high = (-before, size + after) if with_padding else (0, size)
            starts = np.arange(out) * stride - before
            first, end = (np.clip(-((starts - at) // dilation), 0, kernel) for at in (low, high))
            total = np.multiply.outer(total, end - first)
        return total

    def views(self, x: Array, fill: float) -> Array:
        """Every window of a channels-first array, as (N, C, *out, *kernel). Only padding copies."""
        if self.padded != self.size:
            inside: Any = (slice(p, p + n) for p, n in zip(self.before, self.size, strict=True))
            whole = np.full_like(x, fill, shape=x.shape[:2] + self.padded)
            whole[(..., *inside)] = x
            x = whole
        spans = tuple(map(int, self.spans))
        every = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(2, x.ndim)))
        places = (slice(0, o * s, s) for o, s in zip(self.out, self.strides, strict=True))
        index: Any = (..., *places, *(slice(None, None, d) for d in self.dilations))
        return every[index]


def check_geometry(size: Shape, kernel: Shape, strides: Shape, dilations: Shape) -> None:
    for what, values in (("kernel", kernel), ("stride", strides), ("dilation", dilations)):
        if len(values) != len(size) or not all(0 < value < 1 << 31 for value in values):
            raise ValueError(f"{what} must be {len(size)} sizes from 1 to 2**31 - 1, got {values}")


def resolve(
    size: Shape,
    kernel: Shape,
    strides: Shape,
    pads: Pads,
    dilations: Shape,
    ceil_mode: bool = False,
    short_axes: bool = False,
) -> Window:
    """Place windows on an input whose spatial shape is `size`.

    With `short_axes`, an axis that no window fits is in ceil mode, and may have no windows at all.
    """
    check_geometry(size, kernel, strides, dilations)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    if pads in ("same_upper", "same_lower"):
        axes = zip(size, strides, spans, strict=True)
        totals = [larger(0, (n - 1) // s * s + span - n) for n, s, span in axes]
        halves = [(total + (pads == "same_lower")) // 2 for total in totals]
        pads = tuple((half, total - half) for half, total in zip(halves, totals, strict=True))
    if isinstance(pads, str) or [len(pair) for pair in pads] != [2] * len(size):
        raise ValueError(f"padding must be {len(size)} (before, after) pairs, got {pads!r}")
    if not all(0 <= amount < 1 << 31 for pair in pads for amount in pair):
        raise ValueError(f"padding must be from 0 to 2**31 - 1, got {pads}")
    out = []
    for n, stride, span, (low, high) in zip(size, strides, spans, pads, strict=True):
        count = (n + low + high - span + (stride - 1) * ceil_mode) // stride + 1
        # In ceil mode the last window is dropped if it would start past the input.
        if ceil_mode and high + stride > span:
            count = larger(count - 1, smaller(count, ceil_div(n + low, stride)))
        if count < 1 and short_axes:
            count = ceil_div(n + low + high - span, stride) + 1
        out.append(count)
    if any(count < 1 and not (short_axes and count == 0) for count in out):
        raise ValueError(f"a window of {tuple(spans)} does not fit in {size} padded by {pads}")
    before, after = zip(*pads, strict=True)
    return Window(size, tuple(out), kernel, strides, dilations, before, after)


def first_axes(ndim: int, channels_last: bool) -> Ints:
    """The permutation that puts an array's channels after its batch axis."""
    return (0, ndim - 1, *range(1, ndim - 1)) if channels_last else tuple(range(ndim))


def own_axes(ndim: int, channels_last: bool) -> Ints:
    """The permutation that undoes `first_axes`."""
    return (0, *range(2, ndim), 1) if channels_last else tuple(range(ndim))


def split_shape(shape: Shape, channels_last: bool) -> tuple[Dim, Dim, Shape]:
    """The batch, the channels and the spatial shape."""
    if not 3 <= len(shape) <= 5:
        raise ValueError(f"x needs a batch, channels and 1 to 3 spatial axes, got shape {shape}")
    return (shape[0], shape[-1], shape[1:-1]) if channels_last else (shape[0], shape[1], shape[2:])


def join_shape(batch: Dim, channels: Dim, size: Shape, channels_last: bool) -> Shape:
    return (batch, *size, channels) if channels_last else (batch, channels, *size)


def attributes(name: str, x: Any, layout: Any, padding: Any, **sizes: Any) -> dict[str, Any]:
    """A user's arguments as an operator's attributes; one number stands for every axis."""
    if x is None:
        raise TypeError(f"{name}: expected an array, got None")
    if type(layout) is not str or layout not in LAYOUTS:
        raise ValueError(f"{name}: layout {layout!r} is not one of {', '.join(LAYOUTS)}")
    channels_last, ndim = LAYOUTS[layout]
    if ndim not in (None, x.ndim):
        raise ValueError(f"{name}: shape {x.shape} does not fit layout {layout!r}")

    def repeated(what: str, values: Any, count: int) -> Shape:
        return as_integers(name, what, values) * (1 if np.iterable(values) else count)

    rank = x.ndim - 2
    pairs = padding if np.iterable(padding) and type(padding) is not str else [padding] * rank
    return {
        **{key: repeated(key.removesuffix("s"), values, rank) for key, values in sizes.items()},
        "pads": tuple(repeated("padding", pair, 2) for pair in pairs),
        "channels_last": channels_last,
    }
