"""oneDNN's convolution and pooling, on tensors shaped (N, C, ...) and stored channels-last."""

import math

import numpy as np

from onednn_ops.backends.native.windows import zero_padded
from onednn_ops.backends.onednn import library
from onednn_ops.backends.onednn.lowerings import (
    INFERENCE,
    PostOp,
    in_best_dtype,
    in_whole_blocks,
    plain,
    post_ops,
)
from onednn_ops.backends.onednn.primitive import Memory, Operands, Relaid, emit, memory
from onednn_ops.base.dtypes import BF16, F32, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Shape
from onednn_ops.base.windows import Window, own_axes
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


def channels_last(b: Builder, x: Tensor, dtype: DType) -> Tensor:
    return plain(b, x, dtype, x.shape, own_axes(x.ndim, True))


def may_skip_padding(w: Tensor) -> bool:
    """Whether the weights are known to be finite, so that zero times any of them is zero."""
    packed = w.packed
    return bool(packed and packed.form("finite", lambda array: np.array(np.isfinite(array).all())))


def _geometry(window: Window) -> tuple[Shape, Shape, Shape]:
    """The dilations, which oneDNN counts from 0, and the padding before and after."""
    if any(n >= 1 << 15 for n in window.strides + window.spans + window.before + window.beyond):
        raise Refusal("oneDNN's 32-bit offsets may overflow for windows this far apart or wide")
    return tuple(d - 1 for d in window.dilations), window.before, window.beyond


def _with_whole_channels(b: Builder, x: Tensor, w: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """The operands with their channels in whole blocks, as bf16 kernels need."""
    if not w.shape[1] % library.BF16_BLOCK:
        return x, w
    if groups > 1 or w.shape[1] < 16:  # under 16, the zeros cost more than fp32 does
        raise Refusal("the channels do not fill bf16's blocks")
    return in_whole_blocks(b, x, 1, own_axes(x.ndim, True)), in_whole_blocks(b, w, 1)


def conv(
    b: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    window: Window,
    groups: int,
    activation: PostOp | None,
) -> Tensor:
    """activation(conv(x, w) + bias + residual), in fp32."""
    # Some kernels multiply by the padding and some skip it; the fast ones want it narrow.
    edges = zip(window.spans * 2, window.before + window.beyond, strict=True)
    if not may_skip_padding(w) or any(edge >= span for span, edge in edges):
        x, window = zero_padded(b, x, window)
    geometry, shape = _geometry(window), (x.shape[0], w.shape[0], *window.out)

    def build(dtype: DType) -> Tensor:
        image, filters = _with_whole_channels(b, x, w, groups) if dtype == BF16 else (x, w)
        grouped = filters.shape if groups == 1 else (groups, w.shape[0] // groups, *w.shape[1:])
        src, dst = channels_last(b, image, dtype), b.empty(shape, F32, own_axes(x.ndim, True))
        frozen = filters.packed if w.dtype == dtype else None
        weights = Relaid(plain(b, filters, dtype, grouped), frozen)
        shift = bias and plain(b, bias, F32, bias.shape)
        addend = residual and channels_last(b, residual, F32)
        memories = memory(src), Memory(grouped, dtype, None), shift and memory(shift), memory(dst)
        args = INFERENCE, "convolution_direct", *memories, window.strides, *geometry
        operands: Operands = {"SRC": src, "WEIGHTS": weights, "BIAS": shift, "DST": dst, 0: addend}
        work = dst.size * (math.prod(w.shape[1:]) // 16 + 1)
        emit(b, "convolution_forward", args, operands, post_ops(addend, activation), work)
        return dst

    return in_best_dtype(b, [x, w], build)


def pool(b: Builder, x: Tensor, window: Window, algorithm: str) -> Tensor:
    """Pool with "max" or "avg_exclude_padding", in fp32."""
    geometry = _geometry(window)
    if math.prod(window.kernel) > 1024:
        raise Refusal("oneDNN's sums drift over windows of more than 1,024 items")
    # Without dilation, only padding as wide as a window can fill one.
    edges = zip(window.spans * 2, window.before + window.beyond, strict=True)
    may_miss = max(window.dilations) > 1 or any(edge >= span for span, edge in edges)
    if may_miss and not window.fixed().counts(with_padding=False).all():
        raise Refusal("a window holds nothing but padding")
    src = channels_last(b, x, F32)
    dst = b.empty(x.shape[:2] + window.out, F32, own_axes(x.ndim, True))
    args = INFERENCE, f"pooling_{algorithm}", memory(src), memory(dst), window.strides
    emit(b, "pooling_forward", (*args, window.kernel, *geometry), {"SRC": src, "DST": dst})
    return dst
