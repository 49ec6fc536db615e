"""Steps for our convolution and pooling, on tensors shaped (N, C, ...) and stored channels-last."""

import math
from collections.abc import Callable, Hashable
from functools import partial, reduce

import numpy as np

from onednn_ops.backends.native import panels
from onednn_ops.backends.native.copies import copy_into, reshape, zero_into
from onednn_ops.backends.native.formula import opcode
from onednn_ops.backends.native.maps import dense, evaluate, evaluate_into
from onednn_ops.backends.native.panels import PANEL
from onednn_ops.backends.native.products import Ending, Epilogue, ending, product, product_options
from onednn_ops.base.dtypes import F32, KERNEL_FLOATS, Array, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import Dim, ceil_div, is_fixed, larger, same, smaller, varies
from onednn_ops.base.spec import Spec
from onednn_ops.base.windows import Window, first_axes, own_axes
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.extension import lib
from onednn_ops.runtime.plan import compute
from onednn_ops.runtime.tensor import Tensor, constant

WINOGRAD_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # as in csrc/kernels/winograd.h
# The result and the residual, each a matrix with a row for each pixel, and the bias.
Ends = dict[str, Tensor | None]


def zero_padded(
    b: Builder, x: Tensor, window: Window, zero: Tensor | None = None
) -> tuple[Tensor, Window]:
    """`x` with a convolution's padding written out, and the same windows on that."""
    if all(same(amount, 0) for amount in window.before + window.after):
        return x, window
    zero = zero or constant(np.zeros((), x.dtype))
    axes = [*zip(window.before, window.size, window.after, strict=True)]
    padded = tuple(before + size + after for before, size, after in axes)
    inside = whole = b.empty(x.shape[:2] + padded, x.dtype, own_axes(x.ndim, True))
    for axis, (before, size, after) in enumerate(axes, 2):
        # Padding that changes with the size is 0 or 1 by turns. Zeroing more spares those guards.
        length = before + size + after
        low, high = (n if is_fixed(n) else smaller(larger(n, 2), length) for n in (before, after))
        for edge in (inside.narrow(axis, 0, low), inside.narrow(axis, length - high, high)):
            copy_into(b, edge, zero.broadcast(edge.shape))
        inside = inside.narrow(axis, before, size)
    copy_into(b, inside, x)
    nothing = (0,) * len(window.size)
    return whole, window._replace(size=padded, before=nothing, after=nothing)


def _channels_last(
    b: Builder, x: Tensor, dtype: DType | None = None, gapless: bool = False
) -> Tensor:
    """In `dtype`; or, with none given, in a float that kernels read."""
    dtype = dtype or (x.dtype if x.dtype in KERNEL_FLOATS else F32)
    if x.dtype == dtype and same(x.strides[1], 1) and not gapless:
        return x
    return dense(b, x, dtype, own_axes(x.ndim, True))


def pixels(b: Builder, y: Tensor, dtype: DType | None = None) -> Tensor:
    y = _channels_last(b, y, dtype).permute(own_axes(y.ndim, True))
    return reshape(b, y, (math.prod(y.shape[:-1]), y.shape[-1]))


def slide(
    b: Builder,
    kernel: str,
    x: Tensor,
    window: Window,
    operands: Ends,
    options: dict[str, object],
    dtype: DType | None = None,
    over: str = "out",
) -> None:
    """Kernels always see three spatial axes."""
    x = _channels_last(b, x, dtype)
    missing = 5 - x.ndim
    ones, zeros = (1,) * missing, (0,) * missing
    x = x.view(x.shape[:2] + ones + x.shape[2:], x.strides[:2] + zeros + x.strides[2:])
    counts = window.out, window.kernel, window.strides, window.dilations
    geometry = [*(ones + own for own in counts), zeros + window.before, zeros + window.after]
    sizes = [size for field in geometry for size in field]
    b.emit(kernel, {"x": x, **operands}, options, sizes, pitched=True, over=over)


def conv(
    b: Builder,
    out: Spec,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    window: Window,
    groups: int,
    *,
    epilogue: Epilogue,
) -> Tensor:
    """epilogue(conv(x, w) + bias + residual)."""
    w = w if w.dtype in KERNEL_FLOATS else dense(b, w, F32)
    ends = {"bias": bias and dense(b, bias, F32), "residual": residual and pixels(b, residual)}
    lower = _winograd if suits_winograd(x.shape[0], w, window, groups) else _as_product
    lower = _narrow if _suits_narrow(w, groups) else lower
    lower = _depthwise if groups == w.shape[0] == x.shape[1] > 1 else lower
    lower = _by_planes if suits_planes(w, window, groups) else lower
    lower = _as_product if panels.coding_of(w) else lower
    end, pending = ending(epilogue, lower is _as_product or out.dtype == F32)
    y = b.empty(out.shape, F32 if pending else out.dtype, own_axes(x.ndim, True))
    lower(b, x, w, window, ends | {"out": pixels(b, y)}, end)
    return evaluate(b, pending(y), out.shape, out.dtype) if pending else y


def _panels(b: Builder, w: Tensor, groups: Dim) -> Tensor:
    """For each group, a matrix with a row for each tap and input channel, packed."""
    if w.packed and w.packed.coding:
        return constant(w.packed.codes())
    each, last = w.shape[0] // groups, own_axes(w.ndim, True)

    def lay_out(b: Builder, w: Tensor) -> Tensor:
        rows = reshape(b, w.permute(last), (groups, each, math.prod(w.shape[1:])))
        return panels.pack(b, rows.permute((0, 2, 1)))

    shape = tuple(w.shape[axis] for axis in last)

    def undo(packed: Array) -> Array:
        filters = panels.unpack(packed, int(each)).swapaxes(1, 2).reshape(shape)
        return np.ascontiguousarray(filters.transpose(first_axes(len(shape), True)))

    return (
        panels.frozen(b, w.packed, ("conv", groups), lay_out, undo) if w.packed else lay_out(b, w)
    )


def _as_product(b: Builder, x: Tensor, w: Tensor, window: Window, ends: Ends, end: Ending) -> None:
    """A product with a row for each pixel; each task gathers the windows that it needs."""
    outputs, channels = w.shape[:2]
    groups = int(x.shape[1] // channels)
    if groups == 1 and channels < 16 and window.dilations[-1] == 1 and window.kernel[-1] > 1:
        # With few channels, a whole row of the kernel is best gathered as one run.
        x, window = zero_padded(b, x, window)
        x = _channels_last(b, x, gapless=True)

    def by_group(y: Tensor | None) -> Tensor | None:
        each = outputs // groups
        return y and y.view((groups, y.shape[0], each), (each * (groups > 1), y.strides[0], 1))

    stacks = {name: by_group(ends[name]) for name in ("out", "residual")}
    slide(
        b,
        "conv",
        x,
        window,
        ends | stacks | {"panels": _panels(b, w, groups)},
        product_options(end, w),
        over="residual",
    )


def _in_fp32(
    b: Builder,
    w: Tensor,
    key: Hashable,
    lay_out: Callable[[Builder, Tensor], Tensor],
    undo: Callable[[Array], Array],
) -> Tensor:
    """Light weights, for a kernel that reads only fp32. Narrower ones are widened on each call."""
    if not w.packed or w.dtype != F32:
        return lay_out(b, w)
    return constant(w.packed.layout(key, partial(compute, lay_out, purpose=key), undo))


def _depthwise(b: Builder, x: Tensor, w: Tensor, window: Window, ends: Ends, end: Ending) -> None:
    def by_tap(b: Builder, w: Tensor) -> Tensor:
        view = w.permute((*range(1, w.ndim), 0))
        return evaluate(b, view, view.shape, F32, range(w.ndim))

    taps = _in_fp32(b, w, "taps", by_tap, lambda taps: np.moveaxis(taps, -1, 0))
    options = {"opcode": opcode("multiply"), "ending": end}
    slide(b, "window", x, window, ends | {"weights": taps}, options)


def suits_planes(w: Tensor, window: Window, groups: int) -> bool:
    """A large filter on each of so few channels that they would leave most of a vector idle."""
    separate = w.shape[:2] == (groups, 1) and groups <= 4
    return separate and window.strides[-1] == 1 and math.prod(window.kernel) >= 16


def _by_planes(b: Builder, x: Tensor, w: Tensor, window: Window, ends: Ends, end: Ending) -> None:
    w = dense(b, w, F32)
    for channel in range(int(w.shape[0])):
        plane, own_window = zero_padded(b, dense(b, x.narrow(1, channel, 1), F32), window)
        own = {name: t and t.narrow(t.ndim - 1, channel, 1) for name, t in ends.items()}
        options = {"opcode": opcode("multiply"), "ending": end}
        slide(b, "window", plane, own_window, own | {"weights": w.narrow(0, channel, 1)}, options)


def _suits_narrow(w: Tensor, groups: int) -> bool:
    """The kernel's sums are of one run, which would drift if it were very long. On short sums, the
    idle half of a product's panel costs less than finding each window's taps."""
    depth = math.prod(w.shape[1:])
    if not w.packed or (groups == 1 and depth <= 64):
        return False
    return w.shape[0] // groups <= lib.NARROW_OUTPUTS and depth <= 2048


def _narrow(b: Builder, x: Tensor, w: Tensor, window: Window, ends: Ends, end: Ending) -> None:
    groups, shape = int(x.shape[1] // w.shape[1]), w.shape
    outputs, channels, taps = shape[0] // groups, shape[1], math.prod(shape[2:])

    def by_group(b: Builder, w: Tensor) -> Tensor:
        made = b.empty((groups, taps, channels, lib.NARROW_OUTPUTS), F32)
        zero_into(b, made.narrow(3, outputs, lib.NARROW_OUTPUTS - outputs))
        own = reshape(b, w, (groups, outputs, channels, taps)).permute((0, 3, 2, 1))
        evaluate_into(b, made.narrow(3, 0, outputs), own)
        return made

    def undo(weights: Array) -> Array:
        return weights.transpose(0, 3, 2, 1).reshape(shape)

    padded = outputs < lib.NARROW_OUTPUTS  # then they are not worth holding so
    weights = by_group(b, w) if padded else _in_fp32(b, w, ("narrow", groups), by_group, undo)
    x = x if x.dtype == F32 else dense(b, x, F32, own_axes(x.ndim, True))
    slide(b, "narrow", x, window, ends | {"weights": weights}, end)


def pool(
    b: Builder, out: Spec, x: Tensor, window: Window, count_padding: bool | None = None
) -> Tensor:
    """Each window's maximum; or, given whether padding counts, its mean."""
    if count_padding is not None and math.prod(window.kernel) > 1024:
        raise Refusal("a running sum drifts over windows of more than 1,024 items")
    y = b.empty(out.shape, out.dtype, own_axes(x.ndim, True))
    name = "maximum" if count_padding is None else "add"
    operands = {"out": pixels(b, y), "weights": None, "bias": None, "residual": None}
    options: dict[str, object] = {"opcode": opcode(name), "count_padding": bool(count_padding)}
    slide(b, "window", x, window, operands, options)
    return y


def suits_winograd(batch: Dim, w: Tensor, window: Window, groups: int) -> bool:
    """The weights grow fourfold, which pays only if they are frozen and each is used often."""
    plain = (window.kernel, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
    if not (w.packed and plain and groups == 1):
        return False
    if not all(size >= 16 and size % 8 == 0 for size in w.shape[:2]):
        return False
    side, channels = reduce(smaller, window.out), math.isqrt(w.shape[0] * w.shape[1])
    if not varies(side):  # a batch of 1 has a plan of its own anyway
        return side >= (7 if channels <= 128 or batch > 1 else 10)
    # A size that crosses the line costs another plan, and transforming the weights there and then.
    # So light ones, which lose little on any image, have no line; heavy ones must gain more.
    return channels <= 128 or side >= (10 if channels <= 256 else 14)


def _at_points(b: Builder, w: Tensor) -> Tensor:
    """Transformed weights, as (panel, point, channel, PANEL)."""
    points = np.array(WINOGRAD_POINTS)
    gaps = (points[:, None] - points + np.eye(5)).prod(axis=1, keepdims=True)
    g = np.vstack([points[:, None] ** np.arange(3) / gaps, [0, 0, 1]])
    count, width = ceil_div(w.shape[0], PANEL), w.shape[1] * PANEL
    by_tap = _panels(b, dense(b, w, F32), 1).dense_as(count, 9, width)
    return product(b, constant(np.kron(g, g).astype(F32)), by_tap, (count, 36, width), F32)


def _winograd(b: Builder, x: Tensor, w: Tensor, window: Window, ends: Ends, end: Ending) -> None:
    assert w.packed
    points = constant(w.packed.beside("winograd", partial(compute, _at_points, purpose="points")))
    slide(b, "winograd", x, window, ends | {"points": points, "panels": _panels(b, w, 1)}, end)
