"""oneDNN's convolution and pooling, on tensors shaped (N, C, ...) and stored channels-last."""

import math
from collections.abc import Sequence

from onednn_ops.backends.native.windows import zero_padded
from onednn_ops.backends.onednn import library
from onednn_ops.backends.onednn.functions import PostOp
from onednn_ops.backends.onednn.lowerings import in_best_dtype, in_whole_blocks, plain
from onednn_ops.backends.onednn.memory import Memory, memory
from onednn_ops.backends.onednn.post_ops import emit_fused, finished
from onednn_ops.backends.onednn.probes import INFERENCE
from onednn_ops.backends.onednn.steps import Call, Operands, Relaid
from onednn_ops.base.dtypes import BF16, F32, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import Dim, at_most, varies
from onednn_ops.base.spec import Shape
from onednn_ops.base.windows import Window, own_axes
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


def channels_last(b: Builder, x: Tensor, dtype: DType) -> Tensor:
    return plain(b, x, dtype, x.shape, own_axes(x.ndim, True))


def geometry_of(window: Window) -> tuple[Shape, Shape, Shape]:
    """The dilations, which oneDNN counts from 0, and the padding before and after."""
    if any(n >= 1 << 15 for n in window.strides + window.spans + window.before + window.beyond):
        raise Refusal("oneDNN's 32-bit offsets may overflow for windows this far apart or wide")
    return tuple(d - 1 for d in window.dilations), window.before, window.beyond


def is_heavy(b: Builder, pixels: Dim, w: Tensor) -> bool:
    """Whether one image, with so many places for the weights, keeps every thread busy."""
    return at_most(b.threads << 21, pixels * w.size)


def sliding(
    b: Builder,
    kind: str,
    operands: tuple[Tensor, Tensor, Tensor | None, Tensor],
    geometry: tuple[Shape, ...],
) -> Call:
    """A "convolution" or a "deconvolution".

    Where the batch varies, one primitive and one layout of the weights then serve every size of it.
    """
    src, w, bias, dst = operands
    pixels = math.prod((dst if kind == "convolution" else src).shape[2:])
    by_image = varies(src.shape[0]) and is_heavy(b, pixels, w)
    work = (1 if by_image else src.shape[0]) * pixels * (w.size // 16 + dst.shape[1])
    named: Operands = {"SRC": src, "WEIGHTS": Relaid(w), "BIAS": bias, "DST": dst}
    call = Call(f"{kind}_forward", (), named, work, by_image=by_image)
    wanted = Memory(w.shape, w.dtype, None)
    memories = call.describe(src), wanted, bias and memory(bias), call.describe(dst)
    return call._replace(args=(INFERENCE, f"{kind}_direct", *memories, *geometry))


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
    window: Window,
    groups: int,
    dtype: DType,
    post_ops: Sequence[PostOp],
) -> Tensor:
    """The post-ops of conv(x, w) + bias."""
    # Some kernels multiply by the padding and some skip it; the fast ones want it narrow.
    edges = zip(window.spans * 2, window.before + window.beyond, strict=True)
    if not (w.packed and w.packed.is_finite) or any(edge >= span for span, edge in edges):
        x, window = zero_padded(b, x, window)
    geometry, shape = geometry_of(window), (x.shape[0], w.shape[0], *window.out)

    def build(working: DType) -> Tensor:
        image, filters = _with_whole_channels(b, x, w, groups) if working == BF16 else (x, w)
        outputs = (w.shape[0],) if groups == 1 else (groups, w.shape[0] // groups)
        src, dst = channels_last(b, image, working), b.empty(shape, F32, own_axes(x.ndim, True))
        weights = plain(b, filters, working, outputs + filters.shape[1:])
        operands = src, weights, bias and plain(b, bias, F32, bias.shape), dst
        call = sliding(b, "convolution", operands, (window.strides, *geometry))
        ending = [PostOp(f, t and channels_last(b, t, F32)) for f, t in post_ops]
        count = emit_fused(b, call, ending)
        return finished(b, dst, ending[count:], dtype)

    return in_best_dtype(b, [x, w], build)


def pool(b: Builder, x: Tensor, window: Window, algorithm: str) -> Tensor:
    """Pool with "max" or "avg_exclude_padding", in fp32."""
    geometry = geometry_of(window)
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
    Call("pooling_forward", (*args, window.kernel, *geometry), {"SRC": src, "DST": dst}).emit(b)
    return dst


def transposed_conv(
    b: Builder, x: Tensor, w: Tensor, bias: Tensor | None, window: Window
) -> Tensor:
    """`w` is (groups, *kernel, inputs, outputs), and `window` that of the forward convolution."""
    if not (w.packed and w.dtype == F32 and w.packed.is_finite):
        raise Refusal("oneDNN multiplies zeros that it has added by the weights")
    if any(
        not 0 <= cut < span
        for span, cut in zip(window.spans * 2, window.before + window.after, strict=True)
    ):
        raise Refusal("oneDNN takes no padding that is negative, or wider than the kernel")
    (dilations, before, _), groups = geometry_of(window), w.shape[0]
    filters = w.permute((0, w.ndim - 1, w.ndim - 2, *range(1, w.ndim - 2)))
    filters = filters if groups > 1 else filters.view(filters.shape[1:], filters.strides[1:])
    src, shift = channels_last(b, x, F32), bias and plain(b, bias, F32, bias.shape)
    dst = b.empty((x.shape[0], groups * w.shape[-1], *window.size), F32, own_axes(x.ndim, True))
    geometry = window.strides, dilations, before, window.after
    sliding(b, "deconvolution", (src, filters, shift, dst), geometry).emit(b)
    return dst


def resample(b: Builder, x: Tensor, shape: Shape, algorithm: str) -> Tensor:
    """By "nearest" or "linear", in fp32. Channels that are last stay last."""
    if any(old * new >= 1 << 23 for old, new in zip(x.shape[2:], shape[2:], strict=True)):
        raise Refusal("oneDNN works places out in fp32, which is not exact on axes this long")
    order = own_axes(x.ndim, x.order[-1] == 1)
    src, dst = plain(b, x, F32, x.shape, order), b.empty(shape, F32, order)
    args = INFERENCE, f"resampling_{algorithm}", None, memory(src), memory(dst)
    Call("resampling_forward", args, {"SRC": src, "DST": dst}, dst.size).emit(b)
    return dst
