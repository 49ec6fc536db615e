"""Maxima and means of sliding windows over one to three axes."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from onednn_ops.backends import native, onednn
from onednn_ops.backends.native import integers
from onednn_ops.backends.native.formula import times
from onednn_ops.base import windows
from onednn_ops.base.dtypes import F32, F64, Array, DType, is_float
from onednn_ops.base.grids import BYTES
from onednn_ops.base.sizes import at_most, varies
from onednn_ops.base.spec import Ints, Shape, Spec
from onednn_ops.base.windows import Window, first_axes, own_axes
from onednn_ops.core import table
from onednn_ops.core.op import Attrs, Lowering, Op, Pullback, Sample
from onednn_ops.core.operands import as_operand
from onednn_ops.ops.arithmetic import ADD, DIVIDE
from onednn_ops.ops.convolution import embedded, inside, transposed_conv
from onednn_ops.ops.logic import EQUAL, MASK, WHERE
from onednn_ops.ops.reductions import SUMMED
from onednn_ops.ops.views import INDEX, PERMUTE, UPDATE
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor, constant

GEOMETRY = ("kernel", "strides", "pads", "dilations", "ceil_mode", "short_axes")
LARGE_WINDOW = 256  # items
CASES: list[tuple[Ints, Ints, Ints, Attrs]] = [  # x, kernel, strides and the rest
    ((1, 4, 1, 1), (1, 1), (1, 1), {}),
    ((2, 3, 20), (3,), (2,), {"ceil_mode": True, "pads": ((1, 1),)}),
    ((1, 11, 12, 19), (3, 3), (2, 2), {"pads": "same_upper", "channels_last": True}),
    ((2, 9, 8, 9), (2, 3), (1, 2), {"dilations": (2, 2), "pads": ((1, 0), (2, 1))}),
    ((2, 1, 21, 30), (7, 5), (1, 2), {"pads": ((3, 3), (0, 2)), "ceil_mode": True}),
    ((2, 9, 7, 5), (1280, 40), (1280, 40), {"ceil_mode": True, "pads": ((0, 0), (1, 2))}),
    ((1, 9, 3, 12), (4, 2), (2, 2), {"short_axes": True}),
    ((1, 2, 5, 6, 7), (2, 2, 3), (2, 2, 3), {"ceil_mode": True}),
]


def _pooling(
    name: str,
    dtype: Callable[[DType], DType],
    reference: Callable[..., Array],
    grad: Pullback,
    onednn: Callable[..., Tensor],
    native: Callable[..., Tensor],
    **rest: Any,
) -> Op:
    """The functions see channels-first shapes, a `Window`, and any attribute beyond those."""

    def place(shape: Shape, attrs: dict[str, Any]) -> Window:
        given = [name for name in GEOMETRY if name in attrs]
        return windows.resolve(shape, **{name: attrs.pop(name) for name in given}).trimmed()

    def infer(x: Spec, channels_last: bool, **attrs: Any) -> Spec:
        batch, channels, size = windows.split_shape(x.shape, channels_last)
        if x.dtype.kind not in "biu" and not is_float(x.dtype):
            raise TypeError(f"expected real numbers, got dtype {x.dtype}")
        shape = windows.join_shape(batch, channels, place(size, attrs).out, channels_last)
        return Spec(shape, dtype(np.dtype(x.dtype.type)))

    def evaluate(x: Array, channels_last: bool, **attrs: Any) -> Array:
        x = x.transpose(first_axes(x.ndim, channels_last))
        window = place(x.shape[2:], attrs)
        y = reference(x, window, **attrs) if all(window.out) else np.empty(x.shape[:2] + window.out)
        wanted = dtype(np.dtype(x.dtype.type))
        return np.ascontiguousarray(y.transpose(own_axes(x.ndim, channels_last)), wanted)

    def lowering(backend: Callable[..., Tensor]) -> Lowering:
        def lower(b: Builder, out: Spec, x: Tensor, channels_last: bool, **attrs: Any) -> Tensor:
            x = x.permute(first_axes(x.ndim, channels_last))
            window = place(x.shape[2:], attrs)
            y = backend(b, Spec(x.shape[:2] + window.out, out.dtype), x, window, **attrs)
            return y.permute(own_axes(x.ndim, channels_last))

        return lower

    def pull_back(g: Array, y: Array, x: Array, channels_last: bool, **attrs: Any) -> Array:
        g, y, x = (PERMUTE(a, axes=first_axes(a.ndim, channels_last)) for a in (g, y, x))
        part = grad(g, y, x, place(x.shape[2:], attrs), **attrs)
        return PERMUTE(part, axes=own_axes(x.ndim, channels_last))

    rest |= {"native": lowering(native), "onednn": lowering(onednn)}
    return Op(name, infer, evaluate, grad=(pull_back,), **rest)


def _samples(**extra: Hashable) -> list[Sample]:
    def sample(x: Ints, kernel: Ints, strides: Ints, rest: Attrs) -> Sample:
        attrs = {"pads": ((0, 0),) * len(kernel), "dilations": (1,) * len(kernel), **extra}
        attrs |= {"ceil_mode": False, "channels_last": False, **rest}
        return Sample(x, kernel=kernel, strides=strides, positive=False, **attrs)

    return [sample(*case) for case in CASES]


def _call(op: Op, x: Any, kernel: Any, stride: Any, padding: Any, layout: str, **rest: Any) -> Any:
    x, stride = as_operand(op.name, x), kernel if stride is None else stride
    sizes = {"kernel": kernel, "strides": stride, "dilations": 1}
    flags = {key: bool(value) for key, value in rest.items()}
    return op.call(x, **windows.attributes(op.name, x, layout, padding, **sizes), **flags)


def _reduced(ufunc: np.ufunc, x: Array, window: Window, fill: float, dtype: DType) -> Array:
    views = window.views(x, fill)
    if math.prod(window.kernel) > 64:
        return ufunc.reduce(views, tuple(range(x.ndim, views.ndim)), dtype)
    # NumPy reduces short axes slowly, so small kernels go an item at a time.
    first, *others = (views[(..., *tap)] for tap in np.ndindex(window.kernel))
    total = first.astype(dtype)
    for items in others:
        ufunc(total, items, out=total)
    return total


def _suits_axis_by_axis(x: Tensor, kernel: Shape) -> bool:
    """The kernel's vectors run along the channels, so a few leave most lanes idle."""
    taps = math.prod(kernel)
    several = sum(k > 1 for k in kernel) > 1
    return several and (taps > LARGE_WINDOW or (taps > 8 and x.shape[1] < 8))


def _pooled(
    b: Builder, out: Spec, x: Tensor, window: Window, count_padding: bool | None = None
) -> Tensor:
    """One axis at a time takes the sum of the kernel's sizes in steps, not their product."""
    if not _suits_axis_by_axis(x, window.kernel):
        return native.windows.pool(b, out, x, window, count_padding)
    for axis in range(2, x.ndim):
        own, others = window.along(axis - 2), [i for i in range(x.ndim) if i != axis]
        rest = tuple(x.shape[i] for i in others)
        lanes = math.prod(rest)  # all the other axes serve as channels
        rows = native.reshape(b, x.permute((axis, *others)), (1, *own.size, lanes))
        spec = Spec((1, lanes, *own.out), F32)
        y = native.windows.pool(b, spec, rows.permute((0, 2, 1)), own, count_padding)
        y = native.reshape(b, y.permute((0, 2, 1)), own.out + rest)
        x = y.permute((*range(1, axis + 1), 0, *range(axis + 1, x.ndim)))
    return native.convert(b, x, out.shape, out.dtype)


def _is_for_onednn(x: Tensor, kernel: Shape, channels_last: bool) -> bool:
    x = x.permute(first_axes(x.ndim, channels_last))
    return x.dtype == F32 and not _suits_axis_by_axis(x, kernel)


def max_pool(
    x: Any,
    kernel: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    layout: str = "NCHW",
) -> Array:
    """The largest value of each window; NaN if any is. The stride is the kernel, by default.

    Sizes and layouts are as for `conv`. With `ceil_mode`, the last window may hang over the end.
    """
    return _call(MAX_POOL, x, kernel, stride, padding, layout, ceil_mode=ceil_mode)


def _max_reference(x: Array, window: Window) -> Array:
    kind = x.dtype.kind
    lowest = False if kind == "b" else np.iinfo(x.dtype).min if kind in "iu" else -np.inf
    return _reduced(np.maximum, x, window, lowest, np.dtype(x.dtype.type))


def _max_onednn(b: Builder, out: Spec, x: Tensor, window: Window) -> Tensor:
    x = onednn.windows.channels_last(b, x, F32)
    y = onednn.windows.pool(b, x, window, "max")  # it drops NaN, and never reaches -inf
    native.guard(b, y, [x], native.FINITE, lambda: native.windows.pool(b, y, x, window))
    return native.convert(b, y, out.shape, out.dtype)


def _max_native(b: Builder, out: Spec, x: Tensor, window: Window) -> Tensor:
    pool = integers.max_pool if x.dtype in BYTES else _pooled
    return pool(b, out, x, window)


def _max_auto(b: Builder, x: Tensor, kernel: Shape, channels_last: bool, **_: object) -> table.Row:
    """The guard reads x again."""
    small = _is_for_onednn(x, kernel, channels_last) and at_most(x.size, 1 << 20)
    return table.SMALL_MAXIMA if small else table.OTHER_POOLING


def _max_grad(g: Array, y: Array, x: Array, window: Window) -> Array:
    """The first of a window's largest items takes it all, as in PyTorch."""
    x = embedded(x, window.padded, inside(window), math.nan)  # so that padding equals nothing
    total = np.broadcast_to(g.dtype.type(0), x.shape)
    for tap in window.taps():
        key = (..., *tap)
        chosen = EQUAL(INDEX(x, key=key), y)
        total = UPDATE(total, ADD(INDEX(total, key=key), MASK(g, chosen)), key=key)
        g = WHERE(chosen, 0.0, g)
    return INDEX(total, key=inside(window))


MAX_POOL = _pooling(
    "max_pool",
    lambda dtype: dtype,
    _max_reference,
    _max_grad,
    _max_onednn,
    _max_native,
    auto=_max_auto,
    arithmetic=(F32, *BYTES),
    samples=_samples(),
)


def avg_pool(
    x: Any,
    kernel: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    layout: str = "NCHW",
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window. Padding counts as zeros if asked; ceil mode's overhang never does.

    The other arguments are as for `max_pool`.
    """
    flags = {"ceil_mode": ceil_mode, "count_padding": count_include_pad}
    return _call(AVG_POOL, x, kernel, stride, padding, layout, **flags)


def _avg_reference(x: Array, window: Window, count_padding: bool) -> Array:
    total = _reduced(np.add, x, window, 0, np.promote_types(x.dtype, F64))
    total /= window.counts(count_padding)
    return total


def _avg_onednn(b: Builder, out: Spec, x: Tensor, window: Window, count_padding: bool) -> Tensor:
    # oneDNN would count ceil mode's overhang as padding, so its mean of real items is scaled.
    y = onednn.windows.pool(b, x, window, "avg_exclude_padding")
    if not count_padding or not any(window.before + window.after):
        return native.convert(b, y, out.shape, out.dtype)
    counts = window.fixed().counts
    share = constant((counts(False) / counts(True)).astype(F32))
    return native.evaluate(b, times(y, share), out.shape, out.dtype, y.order)


def _avg_auto(b: Builder, x: Tensor, kernel: Shape, channels_last: bool, **_: object) -> table.Row:
    fixed = _is_for_onednn(x, kernel, channels_last) and not varies(*x.shape[1:])
    return table.AVERAGES if fixed else table.OTHER_POOLING


def _avg_grad(g: Array, y: Array, x: Array, window: Window, count_padding: bool) -> Array:
    counts, channels = np.maximum(window.counts(count_padding), 1), x.shape[1]
    ones = np.ones((channels, 1, *window.kernel), g.dtype)
    return (
        transposed_conv(DIVIDE(g, counts.astype(g.dtype)), ones, window, channels) if x.size else x
    )


AVG_POOL = _pooling(
    "avg_pool",
    lambda dtype: dtype if is_float(dtype) else F64,
    _avg_reference,
    _avg_grad,
    _avg_onednn,
    _pooled,
    auto=_avg_auto,
    samples=_samples(count_padding=True) + _samples(count_padding=False)[1:],
    tolerance=SUMMED,
)
