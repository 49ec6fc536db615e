"""oneDNN's primitives on tensors.

Several misread unusual strides and still report success, so only reorders see anything but dense
rows with textbook strides. Results are fp32: bf16 instructions would flush their denormals.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from onednn_ops.backends import native
from onednn_ops.backends.native.formula import unless_between
from onednn_ops.backends.onednn import library, probes
from onednn_ops.backends.onednn.functions import COMMUTING, Function, PostOp
from onednn_ops.backends.onednn.memory import memory
from onednn_ops.backends.onednn.post_ops import emit_fused
from onednn_ops.backends.onednn.probes import Verdict
from onednn_ops.backends.onednn.steps import Call
from onednn_ops.base.dtypes import BF16, F32, U8, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.layouts import collapse, dense_strides
from onednn_ops.base.sizes import Dim, all_same, ceil_div, varies
from onednn_ops.base.spec import Ints, Shape
from onednn_ops.runtime import extension
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor

# On Arm its reductions add one item after another, and so drift sooner.
SUMMED_AT_ONCE = 32 if extension.ON_ARM else 256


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
    out = b.empty((*x.shape[:axis], depth + spare, *x.shape[axis + 1 :]), x.dtype, order)
    native.zero_into(b, out.narrow(axis, depth, spare))
    native.copy_into(b, out.narrow(axis, 0, depth), x)
    return out


def result_place(b: Builder, src: Tensor, original: Tensor) -> Tensor:
    """Where to write an elementwise result: over `src`, if that is a copy made for the call."""
    return b.empty(src.shape, src.dtype) if src.buffer is original.buffer else src


def reorder(b: Builder, x: Tensor, place: Tensor | None = None) -> Tensor:
    """A bit-exact copy, which is C-contiguous unless it has a `place`."""
    native.require_plain_data(x)
    out = place or b.empty(x.shape, x.dtype)

    def move(src: Tensor, unit: DType) -> Tensor:
        src, dst = (t.permute(out.order).as_units(unit) for t in (src, out))
        shape, src_strides, dst_strides = collapse(src.shape, src.strides, dst.strides)
        if any(n * abs(s) >> 29 for n, s in zip(shape * 2, src_strides + dst_strides, strict=True)):
            raise Refusal("oneDNN's reorders are not exact, or not finite, at spans this long")
        src, dst = src.view(shape, src_strides), dst.view(shape, dst_strides)
        call = Call("reorder", (memory(src), memory(dst)), {"SRC": src, "DST": dst})
        # The generic fp32 reorder does arithmetic, which loses -0 and signalling NaN.
        call._replace(accepts=lambda name: unit != F32 or name.startswith("jit")).emit(b)
        return out

    # Items move as fp32 or as bytes: the s32 and bf16 reorders change bits.
    for unit in (F32, U8) if x.dtype.itemsize % 4 == 0 else (U8,):
        with suppress(Refusal):
            return b.attempt(move, x, unit)
    return move(native.copy(b, x, x.order), U8)


def cast(b: Builder, x: Tensor, dtype: DType) -> Tensor:
    """Between fp32 and bf16. It loses denormals and -0."""
    src, dst = plain(b, x, x.dtype, (x.size,)), b.empty((x.size,), dtype)
    Call("reorder", (memory(src), memory(dst)), {"SRC": src, "DST": dst}).emit(b)
    return dst.view(x.shape, dense_strides(x.shape))


def eltwise(b: Builder, x: Tensor, function: Function, dtype: DType) -> Tensor:
    """A guard mends the items for which the primitive is not to be trusted, if there are any."""
    verdict, bounds = probes.alone(function)
    own = plain(b, x.permute(x.order), x.dtype, (x.size,))
    src = native.dense(b, own, F32)
    dst = result_place(b, src, x if verdict is Verdict.RIGHT else own)
    probes.eltwise_call(function, src, dst).emit(b)
    if verdict is not Verdict.RIGHT:
        mended = unless_between(own, bounds, function.formula(own), dst)
        native.guard(b, dst, [] if verdict is Verdict.ALARMS else [own], bounds, lambda: mended)
    return native.convert(b, dst.view(x.shape, dense_strides(x.shape, x.order)), x.shape, dtype)


def binary(
    b: Builder, x: Tensor, y: Tensor, algorithm: str, shape: Shape, post_ops: Sequence[PostOp] = ()
) -> tuple[Tensor, int]:
    """The result, and how many of the post-ops are in it.

    On fp32 operands: from bf16 to an fp32 result, oneDNN has only its reference kernel.
    """
    if algorithm in COMMUTING and not all_same(x.shape, shape):
        x, y = y, x
    order = native.result_order(shape, [x, y])

    def in_order(t: Tensor) -> Tensor:
        own = t.broadcast((1,) * (len(shape) - t.ndim) + t.shape).permute(order)
        return native.dense(b, own, F32).broadcast(tuple(shape[axis] for axis in order))

    others = [in_order(y)]
    sizes, *steps = collapse(others[0].shape, others[0].strides)
    taken = []
    for function, operand in post_ops:
        if operand:
            # Only an array, a row and a number are broadcast as the probes have seen.
            mark, more = len(b.steps), [*others, in_order(operand)]
            merged, *strides = collapse(more[0].shape, *(t.strides for t in more))
            if len(merged) > 2 or (strides[-1][0] and not strides[-1][-1]):
                del b.steps[mark:]
                break
            others, sizes, steps = more, merged, strides
        taken.append(function)
    kept = (tuple(n if step else 1 for n, step in zip(sizes, own, strict=True)) for own in steps)
    right, *rest = (t.dense_as(*own) for t, own in zip(others, kept, strict=True))
    left = plain(b, x.broadcast(shape).permute(order), F32, sizes)
    dst = b.empty(sizes, F32) if taken else result_place(b, left, x)
    args = f"binary_{algorithm}", memory(left), memory(right), memory(dst)
    ending = [
        PostOp(f, given.operand and rest.pop(0)) for f, given in zip(taken, post_ops, strict=False)
    ]
    count = emit_fused(b, Call("binary", args, {"SRC": left, "SRC_1": right, "DST": dst}), ending)
    return dst.view(shape, dense_strides(shape, order)), count


def reduce(b: Builder, x: Tensor, algorithm: str, axes: Ints) -> Tensor:
    """Keeps the axes at length 1. Long sums drift, so they are taken a block at a time."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    order = (*(axis for axis in range(x.ndim) if axis not in axes), *axes)
    rows = math.prod(kept)

    def along_rows(src: Tensor) -> Tensor:
        def build(dtype: DType) -> Tensor:
            rows, dst = plain(b, src, dtype, src.shape), b.empty((src.shape[0], 1), F32)
            args = f"reduction_{algorithm}", memory(rows), memory(dst), 0.0, 0.0
            Call("reduction", args, {"SRC": rows, "DST": dst}).emit(b)
            return dst

        return in_best_dtype(b, [src], build)

    def once(src: Tensor) -> Tensor:
        pieces = widening_pieces(src, src.shape[0])
        return native.join(b, (along_rows(src.narrow(0, *p)) for p in pieces), (src.shape[0], 1), 0)

    src = plain(b, x.permute(order), x.dtype, (rows, x.size // rows))
    if src.shape[1] == 1:  # oneDNN calls this reduction invalid
        return reorder(b, src).view(kept, dense_strides(kept))
    while src.shape[1] > 2 * SUMMED_AT_ONCE:
        blocks, rest = divmod(src.shape[1], SUMMED_AT_ONCE)
        whole = blocks * SUMMED_AT_ONCE
        head = plain(b, src.narrow(1, 0, whole), src.dtype, (rows * blocks, SUMMED_AT_ONCE))
        parts = [plain(b, once(head), F32, (rows, blocks))]
        parts += [native.dense(b, src.narrow(1, whole, rest), F32)] if rest else []
        src = native.join(b, parts, (rows, blocks + rest), 1)
    return once(src).view(kept, dense_strides(kept))
