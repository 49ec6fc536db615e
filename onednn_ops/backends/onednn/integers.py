"""oneDNN's products and convolutions of bytes, with exact sums on every CPU.

A primitive is given unsigned inputs and signed weights, and no zero points: what those take from a
sum goes into its bias. Without VNNI it adds pairs of products in 16 bits, which saturate; if the
weights are large enough for that, it multiplies each half of the input in turn.
"""

from collections.abc import Callable

import numpy as np

from onednn_ops.backends import native
from onednn_ops.backends.native.byte_panels import SAFE_SUM
from onednn_ops.backends.native.formula import Formula, Term, times, within
from onednn_ops.backends.native.integers import Finish, dequantised, snapped
from onednn_ops.backends.native.maps import settled
from onednn_ops.backends.native.windows import zero_padded
from onednn_ops.backends.onednn import library
from onednn_ops.backends.onednn.lowerings import plain
from onednn_ops.backends.onednn.memory import Memory, memory
from onednn_ops.backends.onednn.steps import Call, Operands, Relaid
from onednn_ops.backends.onednn.windows import geometry_of, sliding
from onednn_ops.base.dtypes import F32, I8, INT32, U8, Array, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Ints, Shape
from onednn_ops.base.windows import Window, own_axes
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor, constant

# (source, bias, result) -> the primitive.
Primitive = Callable[[Tensor, Tensor | None, Tensor], Call]


def _facts(rows: Array) -> Array:
    """Each output's sum; then the largest of one sign, of two neighbours and of a whole row."""
    rows = rows.reshape(len(rows), -1)
    parts = [np.maximum(sign * rows.astype(np.int16), 0) for sign in (1, -1)]
    pairs = max((part[:, 1:] + part[:, :-1]).max(initial=0) for part in parts)
    whole = max(part.sum(1, INT32).max() for part in parts)
    return np.array([*rows.sum(1, INT32), pairs, whole], INT32)


def _facts_of(w: Tensor, w_zero: Tensor | None, by_output: Ints) -> tuple[Tensor, bool, bool]:
    """The sums of the weights; whether pairs may saturate; and whether fp32 holds every sum."""
    if not w.packed or w.dtype != I8 or w_zero:
        raise Refusal("oneDNN takes only constant int8 weights with no zero point")
    *sums, pairs, whole = w.packed.beside("sums", lambda array: _facts(array.transpose(by_output)))
    saturates = pairs > SAFE_SUM and not library.EXACT_BYTES
    return constant(np.array(sums, INT32)), saturates, 255 * int(whole) <= 1 << 24


def _unsigned(b: Builder, x: Tensor, order: Ints | None = None) -> Tensor:
    if x.dtype == U8:
        return x
    return native.evaluate(b, within(U8, Formula("bitwise_xor", x, 128)), x.shape, U8, order)


def _finished(
    b: Builder,
    primitive: Primitive,
    src: Tensor,
    zero: Tensor,
    facts: tuple[Tensor, bool, bool],
    shape: Shape,
    finish: Finish,
) -> Tensor:
    """The outputs are axis 1 of the result, and are last in memory."""
    (w_sums, saturates, fits_fp32), order = facts, own_axes(len(shape), True)
    scale, bias, first = finish.scale, finish.bias, finish.between or finish.grid
    if not (scale or fits_fp32):
        raise Refusal("oneDNN may round these sums to fp32")

    def vector(term: Term, dtype: DType = F32) -> Tensor:
        def lower(b: Builder, *read: Tensor | None) -> Tensor:
            return native.evaluate(b, within(dtype, term), shape[1:2], dtype)

        return settled(b, lower, scale, bias, zero)

    def along_outputs(t: Tensor) -> Tensor:
        return t.view((t.size, *[1] * (len(shape) - 2)), (1,) * (len(shape) - 1))

    def run(
        src: Tensor, dtype: DType, scales: Tensor | None = None, shift: Tensor | None = None
    ) -> Tensor:
        call = primitive(src, shift, dst := b.empty(shape, dtype, order))
        (call.scaled(scales) if scales else call).emit(b)
        return dst

    offset = Formula("subtract", bias if bias and bias.dtype == INT32 else 0, times(w_sums, zero))
    start, added = vector(offset, INT32), bias if bias and bias.dtype != INT32 else 0.0
    scale = scale and native.reshape(b, scale, (scale.size,))
    if scale and not saturates:
        direct = first and (finish.between or not (finish.residual or finish.epilogue))
        step, level, dtype = first if first and direct else (1.0, 0, F32)
        scales = vector(Formula("divide", scale, step))
        shift = Formula("add", times(start, scales), Formula("divide", added, step))
        y = run(src, dtype, scales, vector(Formula("add", shift, level)))
        if direct and not finish.between:
            return y
        return native.convert(
            b,
            finish.after_between(dequantised(y, step, level) if direct else y),
            shape,
            finish.dtype,
        )
    sources = [src]
    if saturates:
        low = native.evaluate(b, within(U8, Formula("minimum", src, 127)), src.shape, U8)
        sources = [
            low,
            native.evaluate(b, within(U8, Formula("subtract", src, low)), src.shape, U8),
        ]
    parts = [run(plain(b, each, U8, src.shape, order), INT32) for each in sources]
    sums = Formula("add", *parts) if saturates else parts[0]
    total: Term = within(INT32, Formula("add", sums, along_outputs(start)))
    if scale:
        added = along_outputs(vector(added))
        total = Formula("add", times(total, along_outputs(vector(scale))), added)
        total = finish.after_between(snapped(total, finish.between) if finish.between else total)
    return native.evaluate(b, total, shape, finish.dtype, order)


def _zero_of(b: Builder, x: Tensor, zero: Tensor | None) -> Tensor:
    return _unsigned(b, zero.view((), ()) if zero else constant(np.zeros((), x.dtype)))


def product(
    b: Builder, x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None, finish: Finish
) -> Tensor:
    facts, shape = _facts_of(w, w_zero, (1, 0)), (x.shape[0], w.shape[1])

    def primitive(src: Tensor, bias: Tensor | None, dst: Tensor) -> Call:
        bias = bias and bias.dense_as(1, bias.size)
        args = memory(src), Memory(w.shape, I8, None), bias and memory(bias), memory(dst)
        operands: Operands = {"SRC": src, "WEIGHTS": Relaid(w), "BIAS": bias, "DST": dst}
        return Call("matmul", args, operands, dst.size * w.shape[0] // 32 + 1)

    src = plain(b, _unsigned(b, x), U8, x.shape)
    return _finished(b, primitive, src, _zero_of(b, x, x_zero), facts, shape, finish)


def conv(
    b: Builder,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    window: Window,
    groups: int,
    finish: Finish,
) -> Tensor:
    last = own_axes(x.ndim, True)
    facts, zero = _facts_of(w, w_zero, last), _zero_of(b, x, x_zero)
    src, window = zero_padded(b, _unsigned(b, x, last), window, zero)
    outputs = (w.shape[0],) if groups == 1 else (groups, w.shape[0] // groups)
    weights = plain(b, w, I8, outputs + w.shape[1:])

    def primitive(src: Tensor, bias: Tensor | None, dst: Tensor) -> Call:
        geometry = window.strides, *geometry_of(window)
        return sliding(b, "convolution", (src, weights, bias, dst), geometry)

    shape = (x.shape[0], w.shape[0], *window.out)
    return _finished(b, primitive, plain(b, src, U8, src.shape, last), zero, facts, shape, finish)
