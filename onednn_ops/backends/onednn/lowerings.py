"""oneDNN's primitives on tensors.

Several misread unusual strides and still report success, so only reorders see anything but dense
rows with textbook strides. Results are fp32: bf16 instructions would flush their denormals.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from onednn_ops.backends import native
from onednn_ops.backends.native.formula import Formula
from onednn_ops.backends.onednn import library
from onednn_ops.backends.onednn.primitive import Memory, Operands, Relaid, emit, memory
from onednn_ops.base.dtypes import BF16, F32, U8, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.layouts import collapse, dense_strides
from onednn_ops.base.sizes import Dim, ceil_div, varies
from onednn_ops.base.spec import Ints, Shape
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor, constant

INFERENCE = "forward_inference"
PostOp = tuple[str, float, float]  # an eltwise algorithm, its alpha and its beta


def in_best_dtype(b: Builder, inputs: list[Tensor], build: Callable[[DType], Tensor]) -> Tensor:
    """Build in bf16 if the inputs are and the hardware has it; otherwise widen to fp32."""
    if library.NATIVE_BF16 and all(x.dtype == BF16 for x in inputs):
        with suppress(Refusal):
            return b.attempt(build, BF16)
    return build(F32)


def widening_pieces(x: Tensor, length: Dim) -> list[tuple[Dim, Dim]]:
    """Starts and lengths that cut an axis, so that a large bf16 array is never widened whole."""
    if x.dtype != BF16 or varies(length) or not x.size >> 20:
        return [(0, length)]
    length = int(length)
    step = ceil_div(length, 4)
    return [(start, min(step, length - start)) for start in range(0, length, step)]


def plain(b: Builder, x: Tensor, dtype: DType, shape: Shape, order: Ints | None = None) -> Tensor:
    """`x` as a dense array of `shape`, whatever strides NumPy gave its unit axes."""
    return native.dense(b, x, dtype, order).view(shape, dense_strides(shape, order))


def in_whole_blocks(b: Builder, x: Tensor, axis: int, order: Ints | None = None) -> Tensor:
    """`x` with zeros at the end of an axis, up to a multiple of `library.BF16_BLOCK`."""
    depth = x.shape[axis]
    spare = -depth % library.BF16_BLOCK
    if x.packed:
        widths = [(0, int(spare) if i == axis else 0) for i in range(x.ndim)]
        return constant(x.packed.derived(("blocks", axis), lambda array: np.pad(array, widths)))
    out = b.empty((*x.shape[:axis], depth + spare, *x.shape[axis + 1 :]), x.dtype, order)
    native.zero_into(b, out.narrow(axis, depth, spare))
    native.copy_into(b, out.narrow(axis, 0, depth), x)
    return out


def _result(b: Builder, src: Tensor, original: Tensor) -> Tensor:
    """Where to write an elementwise result: over `src`, if that is a copy made for the call."""
    return b.empty(src.shape, src.dtype) if src.buffer is original.buffer else src


def reorder(b: Builder, x: Tensor) -> Tensor:
    """A bit-exact, C-contiguous copy."""
    native.require_plain_data(x)
    out = b.empty(x.shape, x.dtype)

    def move(src: Tensor, unit: DType) -> Tensor:
        src, dst = src.as_units(unit), out.as_units(unit)
        shape, src_strides, dst_strides = collapse(src.shape, src.strides, dst.strides)
        if any(n * abs(s) >> 29 for n, s in zip(shape * 2, src_strides + dst_strides, strict=True)):
            raise Refusal("oneDNN's reorders are not exact, or not finite, at spans this long")
        src, dst = src.view(shape, src_strides), dst.view(shape, dst_strides)
        # The generic fp32 reorder does arithmetic, which loses -0 and signalling NaN.
        only = "jit" if unit == F32 else ""
        emit(b, "reorder", (memory(src), memory(dst)), {"SRC": src, "DST": dst}, only=only)
        return out

    # Items move as fp32 or as bytes: the s32 and bf16 reorders change bits.
    for unit in (F32, U8) if x.dtype.itemsize % 4 == 0 else (U8,):
        with suppress(Refusal):
            return b.attempt(move, x, unit)
    return move(native.copy(b, x, x.order), U8)


def cast(b: Builder, x: Tensor, dtype: DType) -> Tensor:
    """Between fp32 and bf16. It loses denormals and -0."""
    src, dst = plain(b, x, x.dtype, (x.size,)), b.empty((x.size,), dtype)
    emit(b, "reorder", (memory(src), memory(dst)), {"SRC": src, "DST": dst})
    return dst.view(x.shape, dense_strides(x.shape))


def eltwise(b: Builder, x: Tensor, algorithm: str, alpha: float = 0, beta: float = 0) -> Tensor:
    src = plain(b, x.permute(x.order), F32, (x.size,))
    dst = _result(b, src, x)
    args = INFERENCE, f"eltwise_{algorithm}", memory(src), memory(dst), alpha, beta
    emit(b, "eltwise_forward", args, {"SRC": src, "DST": dst})
    return dst.view(x.shape, dense_strides(x.shape, x.order))


def binary(b: Builder, x: Tensor, y: Tensor, algorithm: str, shape: Shape) -> Tensor:
    """On fp32 operands: from bf16 to an fp32 result, oneDNN has only its reference kernel."""
    right = native.dense(b, y, F32).broadcast(shape)
    sizes, steps = collapse(shape, right.strides)
    own = tuple(size if step else 1 for size, step in zip(sizes, steps, strict=True))
    right = right.view(own, dense_strides(own))
    left = plain(b, x.broadcast(shape), F32, sizes)
    dst = _result(b, left, x)
    args = f"binary_{algorithm}", memory(left), memory(right), memory(dst)
    emit(b, "binary", args, {"SRC": left, "SRC_1": right, "DST": dst})
    return dst.view(shape, dense_strides(shape))


def reduce(b: Builder, x: Tensor, algorithm: str, axes: Ints) -> Tensor:
    """Keeps the axes at length 1. Long sums drift, so they are taken a block at a time."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    order = (*(axis for axis in range(x.ndim) if axis not in axes), *axes)
    rows = math.prod(kept)

    def along_rows(src: Tensor) -> Tensor:
        def build(dtype: DType) -> Tensor:
            rows, dst = plain(b, src, dtype, src.shape), b.empty((src.shape[0], 1), F32)
            args = f"reduction_{algorithm}", memory(rows), memory(dst), 0.0, 0.0
            emit(b, "reduction", args, {"SRC": rows, "DST": dst})
            return dst

        return in_best_dtype(b, [src], build)

    def once(src: Tensor) -> Tensor:
        pieces = widening_pieces(src, src.shape[0])
        return native.join(b, (along_rows(src.narrow(0, *p)) for p in pieces), (src.shape[0], 1), 0)

    src = plain(b, x.permute(order), x.dtype, (rows, x.size // rows))
    if src.shape[1] == 1:  # oneDNN calls this reduction invalid
        return reorder(b, src).view(kept, dense_strides(kept))
    while src.shape[1] > 512:
        blocks, rest = divmod(src.shape[1], 256)
        head = plain(b, src.narrow(1, 0, blocks * 256), src.dtype, (rows * blocks, 256))
        parts = [plain(b, once(head), F32, (rows, blocks))]
        parts += [native.dense(b, src.narrow(1, blocks * 256, rest), F32)] if rest else []
        src = native.join(b, parts, (rows, blocks + rest), 1)
    return once(src).view(kept, dense_strides(kept))


def softmax(b: Builder, x: Tensor, algorithm: str) -> Tensor:
    """Along the rows of a matrix."""

    def build(dtype: DType) -> Tensor:
        src = plain(b, x, dtype, x.shape)
        dst = _result(b, src, x) if dtype == F32 else b.empty(x.shape, F32)
        args = INFERENCE, f"softmax_{algorithm}", memory(src), memory(dst), 1
        emit(b, "softmax_forward", args, {"SRC": src, "DST": dst})
        return dst

    return in_best_dtype(b, [x], build)


def layer_norm(
    b: Builder, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Along the rows of a matrix, with a dense fp32 weight and bias."""
    flags = (2 if weight else 0) | (4 if bias else 0)  # dnnl_use_scale, dnnl_use_shift
    # oneDNN centres once, so the rounding of its mean can be large beside the spread.
    mean = Formula("divide", native.reduce(b, "add", x, (1,)), native.as_term(b, x.shape[1]))
    y = native.evaluate(b, Formula("subtract", x, mean), x.shape, F32, (0, 1))
    args = INFERENCE, memory(y), memory(y), None, eps, flags
    operands: Operands = {"SRC": y, "DST": y, "SCALE": weight, "SHIFT": bias}
    emit(b, "layer_normalization_forward", args, operands)
    return y


def post_ops(residual: Tensor | None, activation: PostOp | None) -> tuple[tuple[object, ...], ...]:
    """Add the residual, which is then operand 0, and apply the activation."""
    added = [("binary", "add", memory(residual))] if residual else []
    return (*added, *([("eltwise", *activation)] if activation else []))


def matmul(
    b: Builder,
    x: Tensor,
    w: Tensor,
    shape: Shape,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    activation: PostOp | None = None,
) -> Tensor:
    """activation(x @ w + bias + residual), for stacks of matrices whose batch axes broadcast."""
    axes = [axis for axis in range(-len(shape), 0) if axis >= -2 or shape[axis] > 1]

    def squeezed(own: Shape) -> Shape:
        return tuple(own[axis] if -axis <= len(own) else 1 for axis in axes)

    def operand(t: Tensor, dtype: DType) -> Tensor:
        swap = (*range(t.ndim - 2), t.ndim - 1, t.ndim - 2)
        if 1 in t.shape[-2:] or not t.is_dense(swap):
            return plain(b, t, dtype, squeezed(t.shape))
        flipped = plain(b, t.permute(swap), dtype, squeezed(t.permute(swap).shape))
        return flipped.permute((*range(len(axes) - 2), len(axes) - 1, len(axes) - 2))

    def build(dtype: DType) -> Tensor:
        src, weights, dst = operand(x, dtype), operand(w, dtype), b.empty(squeezed(shape), F32)
        short_block = dtype == BF16 and x.shape[-1] % library.BF16_BLOCK
        if short_block and library.READS_PAST_ROWS:
            src = in_whole_blocks(b, src, src.ndim - 1).narrow(src.ndim - 1, 0, x.shape[-1])
        frozen = w.packed if w.dtype == dtype else None
        shift = bias and plain(b, bias, F32, squeezed(bias.shape))
        addend = residual and plain(b, residual, F32, dst.shape)
        wanted = Memory(weights.shape, dtype, None) if frozen else memory(weights)
        supplied = Relaid(weights, frozen) if frozen else weights
        operands: Operands = {"SRC": src, "BIAS": shift, "DST": dst, 0: addend, "WEIGHTS": supplied}
        args = memory(src), wanted, shift and memory(shift), memory(dst)
        work = dst.size * x.shape[-1] // 16 + 1
        only = "brg" if short_block else ""  # the other kernels get a short block wrong
        emit(b, "matmul", args, operands, post_ops(addend, activation), work, only)
        return dst.view(shape, dense_strides(shape))

    return in_best_dtype(b, [x, w], build)
