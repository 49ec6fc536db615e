"""Steps for our convolution and pooling, on tensors shaped (N, C, ...) and stored channels-last."""

import math
from typing import Any

import numpy as np

from onednn_ops.backends import gemm, native
from onednn_ops.backends.extension import ffi, lib
from onednn_ops.backends.formula import opcode
from onednn_ops.backends.gemm import PANEL, Epilogue
from onednn_ops.backends.native import TYPES, ceil_div, walk
from onednn_ops.backends.packed import aligned_empty
from onednn_ops.backends.plan import Builder, compute, constant
from onednn_ops.backends.tensor import Tensor
from onednn_ops.base.dtypes import F32, FLOATS, Array
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Spec
from onednn_ops.base.windows import Window, first_axes, own_axes

COLUMNS = lib.WINOGRAD_COLUMNS
WINOGRAD_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # as in csrc/winograd.h


def zero_padded(b: Builder, x: Tensor, window: Window) -> tuple[Tensor, Window]:
    """`x` with its padding written out, and the same windows on that."""
    if window.padded == window.size:
        return x, window
    inside = whole = b.empty(x.shape[:2] + window.padded, x.dtype, own_axes(x.ndim, True))
    zero = constant(np.zeros((), x.dtype))
    axes = zip(window.before, window.size, window.beyond, strict=True)
    for axis, (before, size, beyond) in enumerate(axes, 2):
        for edge in (inside.narrow(axis, 0, before), inside.narrow(axis, before + size, beyond)):
            if edge.size:
                native.copy_into(b, edge, zero.broadcast(edge.shape))
        inside = inside.narrow(axis, before, size)
    native.copy_into(b, inside, x)
    nothing = (0,) * len(window.size)
    return whole, window._replace(size=window.padded, before=nothing, after=nothing)


def _channels_last(b: Builder, x: Tensor, dense: bool = False) -> Tensor:
    if x.dtype in FLOATS and x.strides[1] == 1 and not dense:
        return x
    return native.dense(b, x, x.dtype if x.dtype in FLOATS else F32, own_axes(x.ndim, True))


def _described(x: Tensor, window: Window, channels: int) -> dict[str, Any]:
    """The `window` of csrc/api.h, which always has three axes."""
    ones, zeros = (1,) * (5 - x.ndim), (0,) * (5 - x.ndim)
    return {
        **{"size": ones + window.size, "out": ones + window.out, "kernel": ones + window.kernel},
        **{"stride": ones + window.strides, "dilation": ones + window.dilations},
        **{"before": zeros + window.before, "step": (x.strides[0], *zeros, *x.strides[2:])},
        **{"taps": math.prod(window.kernel), "channels": channels},
    }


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
    w = w if w.dtype in FLOATS else native.dense(b, w, F32)
    bias = bias and native.dense(b, bias, F32)
    residual = residual and _channels_last(b, residual, dense=True)
    lower = _winograd if _suits_winograd(w, window, groups) else _as_product
    lower = _depthwise if groups == w.shape[0] == x.shape[1] > 1 else lower
    ending, pending = gemm.ending(epilogue, out.dtype, residual, lower is _as_product)
    y = b.empty(out.shape, F32 if pending else out.dtype, own_axes(x.ndim, True))
    lower(b, y, x, w, bias, residual, window, ending)
    return native.evaluate(b, pending(y), out.shape, out.dtype) if pending else y


def _panels(b: Builder, w: Tensor, groups: int) -> Tensor:
    """For each group, a matrix with a row for each tap and input channel, packed."""
    each, last = w.shape[0] // groups, own_axes(w.ndim, True)

    def lay_out(b: Builder, w: Tensor) -> Tensor:
        rows = native.reshape(b, w.permute(last), (groups, each, w.size // w.shape[0]))
        return gemm.pack(b, rows.permute((0, 2, 1)))

    shape = tuple(w.shape[axis] for axis in last)

    def undo(panels: Array) -> Array:
        filters = gemm.unpack(panels, each).swapaxes(1, 2).reshape(shape)
        return np.ascontiguousarray(filters.transpose(first_axes(len(shape), True)))

    if not w.packed:
        return lay_out(b, w)
    return constant(w.packed.form(("conv", groups), lambda a: compute(lay_out, a), undo))


def _as_product(
    b: Builder, y: Tensor, x: Tensor, w: Tensor, bias: Any, residual: Any, window: Window, end: Any
) -> None:
    """A product with a row for each pixel; each task gathers the windows that it needs."""
    (outputs, channels), k = w.shape[:2], math.prod(w.shape[1:])
    groups, m = x.shape[1] // channels, y.size // outputs
    n, run = outputs // groups, channels
    if groups == 1 and channels < 16 and window.dilations[-1] == 1 and window.kernel[-1] > 1:
        # With few channels, a whole row of the kernel is gathered as one run.
        x, window = zero_padded(b, x, window)
        x, run = _channels_last(b, x, dense=True), channels * window.kernel[-1]
        window = window._replace(kernel=(*window.kernel[:-1], 1))
    x, panels = _channels_last(b, x), _panels(b, w, groups)
    params = {"m": m, "n": n, "k": k, "ldc": outputs, "c_batch": n, "bias_batch": n, "ending": end}
    params |= {"a_batch": walk([groups], [channels]), "b_batch": walk([groups], panels.strides[:1])}
    params |= {"b_panel": k * PANEL, "b_row": PANEL, "prefetch": 1}
    pointwise = k == channels and window.size == window.padded == window.out
    if rows := pointwise and x.permute(own_axes(x.ndim, True)).reshaped((m, x.shape[1])):
        params["lda"] = rows.strides[0]
    else:
        params["window"] = _described(x, window, run)
    gemm.emit(b, params, groups, y, x, panels, bias, residual)


def _depthwise(
    b: Builder, y: Tensor, x: Tensor, w: Tensor, bias: Any, residual: Any, window: Window, end: Any
) -> None:
    def by_tap(b: Builder, w: Tensor) -> Tensor:
        view = w.permute((*range(1, w.ndim), 0))
        return native.evaluate(b, view, view.shape, F32, range(w.ndim))

    taps = constant(w.packed.form("taps", lambda a: compute(by_tap, a))) if w.packed else None
    _slide(b, "multiply", y, x, window, end, taps or by_tap(b, w), bias, residual)


def pool(b: Builder, out: Spec, x: Tensor, window: Window, counts: Array | None = None) -> Tensor:
    """Each window's maximum; or, given how many items each holds, its mean."""
    if counts is not None and math.prod(window.kernel) > 1024:
        raise Refusal("a running sum drifts over windows of more than 1,024 items")
    y = b.empty(out.shape, out.dtype, own_axes(x.ndim, True))
    name, table = ("maximum", None) if counts is None else ("add", constant(counts.astype(F32)))
    _slide(b, name, y, x, window, {"out_type": TYPES[out.dtype]}, table, None, None)
    return y


def _slide(
    b: Builder, name: str, y: Tensor, x: Tensor, window: Window, end: Any, *rest: Any
) -> None:
    x, channels, taps = _channels_last(b, x), x.shape[1], math.prod(window.kernel)
    pixels, per_task = y.size // channels, ceil_div(4 * native.GRAIN, max(channels, 32) * taps)
    params = {"window": _described(x, window, channels), "ending": end, "opcode": opcode(name)}
    params |= {"pixels": pixels, "pixels_per_task": per_task, "in_type": TYPES[x.dtype]}
    tasks, scratch = ceil_div(pixels, per_task), 8 * taps + 4 * channels
    b.emit("window", ffi.new("window_params *", params), [y, x, *rest], tasks, scratch)


def _suits_winograd(w: Tensor, window: Window, groups: int) -> bool:
    """The weights grow fourfold, which pays only if they are frozen and each is used often."""
    plain = (window.kernel, window.strides, window.dilations) == ((3, 3), (1, 1), (1, 1))
    wide = all(size >= 16 and size % 8 == 0 for size in w.shape[:2])
    return bool(w.packed) and plain and wide and groups == 1 and min(window.out) >= 10


def _at_points(w: Array) -> Array:
    """Transformed weights as (columns, point, panel, channel, PANEL): the order they are read."""
    points = np.array(WINOGRAD_POINTS)
    gaps = (points[:, None] - points + np.eye(5)).prod(axis=1, keepdims=True)
    g = np.vstack([points[:, None] ** np.arange(3) / gaps, [0, 0, 1]])
    outputs, channels = w.shape[:2]
    made = aligned_empty((ceil_div(outputs, COLUMNS), 36, COLUMNS // PANEL, channels, PANEL), F32)
    for i, block in enumerate(made):
        part = np.zeros((COLUMNS, channels, 3, 3))
        part[: outputs - i * COLUMNS] = w[i * COLUMNS : (i + 1) * COLUMNS]
        by_tap = part.reshape(-1, PANEL, channels, 9).transpose(3, 0, 2, 1).reshape(9, -1)
        block[...] = (np.kron(g, g) @ by_tap).reshape(block.shape)
    return made


def _winograd(
    b: Builder, y: Tensor, x: Tensor, w: Tensor, bias: Any, residual: Any, window: Window, end: Any
) -> None:
    assert w.packed
    x, (n, channels) = _channels_last(b, x), w.shape[:2]
    with np.errstate(all="ignore"):
        transformed = constant(w.packed.form("winograd", _at_points))
    grid = tuple(ceil_div(size, 4) for size in window.out)
    tiles = window._replace(out=grid, kernel=(6, 6), strides=(4, 4))
    m = x.shape[0] * math.prod(grid)
    parts = ceil_div(m, 24 if channels > 64 else 18)
    if parts > 1 or n < b.threads * COLUMNS:  # or else threads share out the weights
        parts = ceil_div(parts, b.threads) * b.threads
    block_m = ceil_div(m, parts)
    block_n = gemm.even(n, ceil_div(n, ceil_div(b.threads, parts)), COLUMNS)
    params = {"tiles": _described(x, tiles, channels), "ending": end, "m": m, "n": n}
    params |= {"height": window.out[0], "width": window.out[1]}
    params |= {"block_m": block_m, "block_n": block_n}
    params |= {"in_type": TYPES[x.dtype], "weight_type": TYPES[w.dtype]}
    scratch = 4 * (36 * (block_m * (channels + COLUMNS) + 2 * PANEL) + channels)
    operands = [y, x, transformed, bias, residual, _panels(b, w, 1)]
    tasks = ceil_div(m, block_m) * ceil_div(n, block_n)
    b.emit("winograd", ffi.new("winograd_params *", params), operands, tasks, scratch)
