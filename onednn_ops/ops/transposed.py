"""Transposed convolution, which only ONNX graphs call."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from onednn_ops.backends import native, onednn
from onednn_ops.backends.native.formula import Formula, times
from onednn_ops.base.dtypes import F32, Array
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import Dim, varies
from onednn_ops.base.spec import Ints, Shape, Spec
from onednn_ops.base.windows import Window, check_geometry, own_axes, split_shape
from onednn_ops.core import table
from onednn_ops.core.op import Op, Sample
from onednn_ops.core.reference import result_dtype
from onednn_ops.ops.matmul import DOTTED
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor, constant

Cuts = tuple[tuple[Dim, Dim], ...]
Product = Callable[[Builder, Tensor, Tensor, Shape], Tensor]


def _window(x: Spec | Array, w: Spec | Array, strides: Ints, dilations: Ints, cuts: Cuts) -> Window:
    """That of the convolution which this one transposes, whose `size` is our result's."""
    size, kernel = x.shape[2:], w.shape[1:-2]
    check_geometry(size, kernel, strides, dilations)
    if len(cuts) != len(size) or any(before < 0 for before, _ in cuts):
        raise ValueError(f"padding must be {len(size)} pairs that are not negative, got {cuts}")
    window = Window(size, size, kernel, strides, dilations, *zip(*cuts, strict=True))
    axes = zip(size, strides, window.spans, cuts, strict=True)
    made = tuple((n - 1) * stride + span - sum(cut) for n, stride, span, cut in axes)
    if any(n < 1 for n in made):
        raise ValueError(f"padding of {cuts} leaves nothing of an input of {size}")
    return window._replace(size=made)


def _infer(x: Spec, w: Spec, bias: Spec | None, strides: Ints, dilations: Ints, cuts: Cuts) -> Spec:
    batch, channels, _ = split_shape(x.shape, False)
    if w.ndim != x.ndim + 1 or channels != w.shape[0] * w.shape[-2]:
        raise ValueError(f"weights of shape {w.shape} do not fit x of shape {x.shape}")
    outputs = w.shape[0] * w.shape[-1]
    if bias and bias.shape != (outputs,):
        raise ValueError(f"bias must have shape {(outputs,)}, got {bias.shape}")
    size = _window(x, w, strides, dilations, cuts).size
    return Spec((batch, outputs, *size), result_dtype(np.matmul, x, w))


def _part(y: Array, places: Sequence[tuple[Dim, Dim, Dim]]) -> Array:
    return y[tuple(slice(*place) for place in [(None,), (None,), *places])]


def _reference(
    x: Array, w: Array, bias: Array | None, strides: Ints, dilations: Ints, cuts: Cuts
) -> Array:
    window, groups = _window(x, w, strides, dilations, cuts), len(w)
    y = np.zeros((len(x), groups * w.shape[-1], *window.padded), np.result_type(x, w))
    columns = x.reshape(len(x), groups, w.shape[-2], math.prod(window.out))
    for tap, places in zip(np.ndindex(window.kernel), window.taps(), strict=True):
        target = _part(y, places)
        target += (w[(slice(None), *tap)].mT @ columns).reshape(target.shape)
    y = _part(y, [(p, p + n, 1) for p, n in zip(window.before, window.size, strict=True)])
    return y.copy() if bias is None else y + bias.reshape(-1, *[1] * len(strides))


def _overlapped(
    product: Product, b: Builder, x: Tensor, w: Tensor, bias: Tensor | None, window: Window
) -> Tensor:
    """Each pixel times each tap, added up where they land. No infinity meets an added zero."""
    batch, groups, (inputs, outputs), rank = x.shape[0], w.shape[0], w.shape[-2:], x.ndim - 2
    pixels, last = batch * math.prod(window.out), own_axes(x.ndim, True)
    rows = native.reshape(b, x.permute(last), (pixels, groups, inputs)).permute((1, 0, 2))
    rows = rows.view(
        (groups, *[1] * rank, pixels, inputs), (rows.strides[0], *[0] * rank, *rows.strides[1:])
    )
    shape = (groups, *window.kernel, pixels, outputs)
    parts = (
        native.evaluate(b, times(rows, w), shape, F32, range(len(shape)))
        if inputs == 1
        else product(b, rows, w, shape)
    )
    parts = parts.dense_as(groups, *window.kernel, batch, *window.out, outputs)
    # Now as (batch, pixel and tap along each axis, groups, outputs).
    pairs = [axis for i in range(rank) for axis in (2 + rank + i, 1 + i)]
    parts = parts.permute((1 + rank, *pairs, 0, parts.ndim - 1))
    y = b.empty((batch, groups * outputs, *window.padded), F32, last)
    start = native.reshape(b, bias, (groups, outputs)) if bias else constant(np.zeros((), F32))
    # Taps that cannot land on each other go together.
    runs = [s if d == 1 else 1 for s, d in zip(window.strides, window.dilations, strict=True)]
    tiled = [*window.kernel] == runs == [*window.strides] and not any(n < 0 for n in window.after)
    if not tiled:
        native.evaluate_into(
            b, y.permute(last).dense_as(y.size // y.shape[1], groups, outputs), start
        )
    axes = [*zip(y.strides[2:], window.strides, window.dilations, strict=True)]
    strides = (y.strides[0], *(n for step, s, d in axes for n in (step * s, step * d)), outputs, 1)
    for firsts in itertools.product(*map(range, [0] * rank, window.kernel, runs)):
        part = parts
        for i, first in enumerate(firsts):
            part = part.narrow(2 + 2 * i, first, min(runs[i], window.kernel[i] - first))
        skip = sum(first * step for first, step in zip(firsts, strides[2:-2:2], strict=True))
        target = y.view(part.shape, strides, skip)
        native.evaluate_into(b, target, Formula("add", start if tiled else target, part))
    for axis, (before, size) in enumerate(zip(window.before, window.size, strict=True), 2):
        y = y.narrow(axis, before, size)
    return y


def _native(b: Builder, x: Tensor, w: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    return _overlapped(partial(native.products.product, dtype=F32), b, x, w, bias, window)


def _onednn(b: Builder, x: Tensor, w: Tensor, bias: Tensor | None, window: Window) -> Tensor:
    with suppress(Refusal):
        return b.attempt(onednn.windows.transposed_conv, b, x, w, bias, window)
    return _overlapped(partial(onednn.matmul, dtype=F32), b, x, w, bias, window)


def _lower(
    backend: Callable[..., Tensor],
    b: Builder,
    out: Spec,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    strides: Ints,
    dilations: Ints,
    cuts: Cuts,
) -> Tensor:
    y = backend(b, x, w, bias, _window(x, w, strides, dilations, cuts))
    return native.convert(b, y, out.shape, out.dtype)


def _auto(
    b: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    strides: Ints,
    dilations: Ints,
    cuts: Cuts,
) -> table.Row:
    """oneDNN has a quick kernel only where every result is the sum of as many taps."""
    even = max(dilations) == 1 and not any(
        k % s for k, s in zip(w.shape[1:], strides, strict=False)
    )
    frozen = w.packed and x.dtype == w.dtype == F32 and not varies(*x.shape[1:])
    frozen = frozen and (b.sizes != "open" or onednn.windows.is_heavy(b, math.prod(x.shape[2:]), w))
    return table.EVEN_TRANSPOSED if even and frozen and w.shape[0] == 1 else table.OTHER_TRANSPOSED


def _sample(x: Ints, w: Ints, strides: Ints, *cuts: tuple[int, int], dilation: int = 1) -> Sample:
    bias = (w[0] * w[-1],) if any(map(any, cuts)) else None
    return Sample(x, w, bias, strides=strides, dilations=(dilation,) * len(cuts), cuts=cuts)


# x is (batch, channels, *size), and w is (groups, *kernel, a group's inputs, its outputs). The
# result is cut by so much before and after along each axis; a negative cut after adds to it.
CONV_TRANSPOSE = Op(
    "conv_transpose",
    _infer,
    _reference,
    native=partial(_lower, _native),
    onednn=partial(_lower, _onednn),
    auto=_auto,
    weights=(1,),
    samples=[
        _sample((1, 32, 5, 6), (1, 2, 2, 32, 16), (2, 2), (0, 0), (0, 0)),
        _sample((2, 17, 19), (1, 8, 17, 32), (4,), (2, 2)),
        _sample((2, 6, 4, 5), (2, 3, 3, 3, 4), (2, 3), (1, 0), (0, -2)),
        _sample((1, 16, 7, 6), (16, 3, 2, 1, 1), (2, 1), (1, 1), (0, 1), dilation=2),
        _sample((1, 16, 3, 4, 2), (1, 2, 3, 1, 16, 16), (1, 2, 2), (0, 1), (1, 1), (0, 0)),
    ],
    tolerance=DOTTED,
)
