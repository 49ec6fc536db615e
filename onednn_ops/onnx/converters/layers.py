"""Products, convolution, pooling and normalisation."""

import math
from typing import Any, Literal

import numpy as np

from onednn_ops.base.dtypes import F32, F64
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Trailing
from onednn_ops.onnx.converters.reductions import lp_norm, trailing
from onednn_ops.onnx.converters.registry import (
    WHOLE,
    Ints,
    cast,
    converter,
    cut,
    fp16_in_fp32,
    in_fp32,
    per_channel,
    reshape,
)
from onednn_ops.onnx.converters.shapes import padded
from onednn_ops.ops.arithmetic import ADD, DIVIDE, MULTIPLY, SQRT, SUBTRACT
from onednn_ops.ops.convolution import CONV
from onednn_ops.ops.matmul import MATMUL
from onednn_ops.ops.normalization import CHANNEL_AFFINE, LAYER_NORM, RMS_NORM
from onednn_ops.ops.pooling import AVG_POOL, MAX_POOL
from onednn_ops.ops.reductions import MAX, MEAN, SUM
from onednn_ops.ops.views import PERMUTE, UPDATE, swap_last
from onednn_ops.tracing import contractions

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
# Statistics are kept in fp32 or the input's wider dtype, which serves all but a request for fp64.
Stash = Literal[1, 10, 16]
SPATIAL: dict[str, Any] = {"axis": Trailing(2), "keepdims": True}

matmul = converter("MatMul")(fp16_in_fp32(lambda a, b: MATMUL(a, b)))
converter("GlobalAveragePool")(fp16_in_fp32(lambda x: MEAN(x, **SPATIAL)))
converter("GlobalMaxPool")(lambda x: MAX(x, **SPATIAL))


@converter("Gemm")
@fp16_in_fp32
def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    y = MATMUL(swap_last(a) if transA else a, swap_last(b) if transB else b)
    y = y if alpha == 1 else MULTIPLY(y, alpha)
    if c is not None and beta:
        y = ADD(y, c if beta == 1 else MULTIPLY(c, beta))
    return cast(y, a.dtype) if a.dtype.kind in "iu" and (alpha, beta) != (1, 1) else y


@converter("Einsum")
@fp16_in_fp32
def einsum(*operands: Any, equation: str) -> Any:
    try:
        if len(operands) == 2:
            return contractions.einsum(equation, *operands)
    except Refusal:
        pass
    arrays = [np.asarray(x) for x in operands]
    wide = (x.astype(F32) if x.dtype.kind == "V" else x for x in arrays)
    return np.asarray(np.einsum(equation, *wide, optimize=len(arrays) > 1), arrays[0].dtype)


def window(rank: int, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints) -> dict[str, Any]:
    """The attributes that convolution and pooling share, in our operators' terms."""
    if pads and len(pads) != 2 * rank:
        raise ValueError(f"pads {pads} do not fit {rank} spatial axes")
    if any(pads) and auto_pad not in ("NOTSET", ""):
        raise ValueError(f"pads {pads} cannot be given with auto_pad={auto_pad}")
    pairs = tuple(zip(pads[:rank], pads[rank:], strict=True)) or ((0, 0),) * rank
    return {
        "strides": strides or (1,) * rank,
        "pads": auto_pad.lower() if auto_pad.startswith("SAME") else pairs,
        "dilations": dilations or (1,) * rank,
        "channels_last": False,
    }


def _check_kernel(w: Any, kernel_shape: Ints) -> None:
    if kernel_shape and type(w) is np.ndarray and kernel_shape != w.shape[2:]:
        raise ValueError(f"kernel_shape {kernel_shape} does not fit weights of shape {w.shape}")


@converter("Conv")
@fp16_in_fp32
def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    _check_kernel(w, kernel_shape)
    attrs = window(len(kernel_shape) or w.ndim - 2, auto_pad, pads, strides, dilations)
    return CONV(x, w, bias, None, **attrs, groups=group, activation=None)


@converter("ConvTranspose")
@fp16_in_fp32
def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    """A plain convolution gives each phase of the stride as channels, which are interleaved."""
    _check_kernel(w, kernel_shape)
    (batch, channels, *sizes), (_, each, *kernel) = x.shape, w.shape
    rank = len(kernel)
    attrs = window(rank, auto_pad, pads, strides, dilations)
    strides, dilations = attrs["strides"], attrs["dilations"]
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    blocks = [-(-span // stride) for span, stride in zip(spans, strides, strict=True)]
    # The kernel, dilated and padded to whole strides, becomes one small kernel for each phase.
    blank = np.zeros((channels, each, *np.multiply(blocks, strides)), w.dtype)
    w = UPDATE(blank, w, key=(WHOLE, WHOLE, *zip([0] * rank, spans, dilations, strict=True)))
    w = reshape(w, group, channels // group, each, *sum(zip(blocks, strides, strict=True), ()))
    w = PERMUTE(w, axes=(0, 2, *range(4, 3 + 2 * rank, 2), 1, *range(3, 3 + 2 * rank, 2)))
    w = reshape(w, -1, channels // group, *blocks)[(..., *[slice(None, None, -1)] * rank)]
    full = window(rank, "", tuple(n - 1 for n in blocks) * 2, (), ())
    y = CONV(x, w, None, None, **full, groups=group, activation=None)
    steps = y.shape[2:]
    y = reshape(y, batch, group * each, *strides, *steps)
    y = PERMUTE(y, axes=(0, 1, *(a for i in range(rank) for a in (2 + rank + i, 2 + i))))
    y = reshape(y, batch, group * each, *(n * s for n, s in zip(steps, strides, strict=True)))
    for i, extra in enumerate(output_padding or (0,) * rank):
        whole = (sizes[i] - 1) * strides[i] + spans[i] + extra
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[i - rank] if output_shape else sizes[i] * strides[i]
            excess = max(whole - length, 0)
            start = excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2
        else:
            start, length = attrs["pads"][i][0], whole - sum(attrs["pads"][i])
        short = max(start + length - y.shape[2 + i], 0)
        y = padded(y, [(0, short * (axis == 2 + i)) for axis in range(y.ndim)])
        y = cut(y, 2 + i, start, start + length)
    return y if bias is None else ADD(y, per_channel(bias, y.ndim))


@converter("MaxPool")
def max_pool(
    x: Any,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: Literal[0, 1] = 0,
    strides: Ints = (),
    outputs: int,
) -> Any:
    attrs = window(len(kernel_shape), auto_pad, pads, strides, dilations)
    y = MAX_POOL(x, kernel=kernel_shape, ceil_mode=bool(ceil_mode), **attrs)
    if outputs == 1:
        return y
    # Pooling the ranks of the values, with ties going to the first, tells where each came from.
    flat = np.asarray(x).ravel()
    order = flat.size - 1 - np.argsort(flat[::-1], kind="stable")
    ranks = np.argsort(order).astype(F64).reshape(x.shape)
    best = MAX_POOL(ranks, kernel=kernel_shape, ceil_mode=bool(ceil_mode), **attrs)
    places = np.arange(flat.size)
    if storage_order:
        places = places.reshape(*x.shape[:2], *x.shape[:1:-1])
        places = places.transpose(0, 1, *range(x.ndim - 1, 1, -1)).ravel()
    return y, places[order[best.astype(np.int64)]]


@converter("AveragePool")
@fp16_in_fp32
def average_pool(
    x: Any,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    attrs = window(len(kernel_shape), auto_pad, pads, strides, dilations)
    # Only for dilated windows does ONNX's own test count what ceil mode hangs over the end.
    if count_include_pad and max(dilations, default=1) > 1:
        return _mean_of_whole_windows(x, kernel_shape, attrs, ceil_mode)
    attrs |= {"ceil_mode": bool(ceil_mode), "count_padding": bool(count_include_pad)}
    return AVG_POOL(x, kernel=kernel_shape, **attrs)


def _mean_of_whole_windows(x: Any, kernel: Ints, attrs: dict[str, Any], ceil_mode: int) -> Any:
    """Windows that ceil mode adds are cut short, so they are padded to count in full."""
    how = {"kernel": kernel, "count_padding": True}
    if not ceil_mode or type(attrs["pads"]) is not tuple:
        return AVG_POOL(x, **how, **attrs, ceil_mode=False)
    sizes = AVG_POOL.infer(x, **how, **attrs, ceil_mode=True).shape[2:]
    pairs = zip(attrs["pads"], attrs["strides"], strict=True)
    widths = [(0, 0), (0, 0), *((a, b + stride - 1) for (a, b), stride in pairs)]
    flush = attrs | {"pads": ((0, 0),) * len(sizes)}
    return AVG_POOL(padded(x, widths), **how, **flush, ceil_mode=False)[(..., *map(slice, sizes))]


@converter("LpPool")
@in_fp32
def lp_pool(
    x: Any,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    attrs = window(len(kernel_shape), auto_pad, pads, strides, dilations)

    def total(terms: Any) -> Any:
        y = _mean_of_whole_windows(terms, kernel_shape, attrs, ceil_mode)
        return MULTIPLY(y, math.prod(kernel_shape))

    return lp_norm(x, p, total)


@converter("GlobalLpPool")
@in_fp32
def global_lp_pool(x: Any, *, p: int = 2) -> Any:
    return lp_norm(x, p, lambda terms: SUM(terms, **SPATIAL))


@converter("BatchNormalization")
def batch_normalization(
    x: Any,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # only training reads it
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
) -> Any:
    scale = DIVIDE(cast(weight, F64), SQRT(ADD(cast(variance, F64), epsilon)))
    shift = SUBTRACT(cast(bias, F64), MULTIPLY(cast(mean, F64), scale))
    wide = F64 if x.dtype == F64 else F32
    y = CHANNEL_AFFINE(x, cast(scale, wide), cast(shift, wide))
    return y if x.dtype == wide else cast(y, x.dtype)


@converter("LayerNormalization")
def layer_normalization(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
    outputs: int,
) -> Any:
    axes = trailing(x, axis)
    y = LAYER_NORM(x, weight, bias, eps=epsilon, axis=axes)
    if outputs == 1:
        return y
    mean = MEAN(x := cast(x, F32), axis=axes, keepdims=True)
    variance = MEAN(np.square(SUBTRACT(x, mean)), axis=axes, keepdims=True)
    return y, mean, DIVIDE(1.0, SQRT(ADD(variance, epsilon)))


@converter("RMSNormalization")
def rms_normalization(
    x: Any, weight: Any, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Stash = 1
) -> Any:
    y = RMS_NORM(x, weight, None, eps=epsilon, axis=trailing(x, axis))
    return y if x.dtype == weight.dtype else cast(y, weight.dtype)


@converter("InstanceNormalization")
@in_fp32
def instance_normalization(x: Any, weight: Any, bias: Any, *, epsilon: float = 1e-5) -> Any:
    return CHANNEL_AFFINE(LAYER_NORM(x, None, None, eps=epsilon, axis=Trailing(2)), weight, bias)


@converter("GroupNormalization", since=21)
@in_fp32
def group_normalization(
    x: Any, weight: Any, bias: Any, *, num_groups: int, epsilon: float = 1e-5, stash_type: Stash = 1
) -> Any:
    if x.shape[1] % num_groups:
        raise ValueError(f"{x.shape[1]} channels do not make {num_groups} groups")
    groups = reshape(x, x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups)
    y = LAYER_NORM(groups, None, None, eps=epsilon, axis=-1)
    return CHANNEL_AFFINE(reshape(y, *x.shape), weight, bias)


@converter("LRN")
@in_fp32
def lrn(x: Any, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Any:
    if size < 1:
        raise ValueError(f"size must be positive, got {size}")
    reach = min(size, 2 * x.shape[1] + 1)  # a wider window adds only zeros
    widths = [((reach - 1) // 2, reach // 2) if axis == 1 else (0, 0) for axis in range(x.ndim)]
    squares = padded(MULTIPLY(x, x), widths)
    total = sum(cut(squares, 1, i, i + x.shape[1]) for i in range(reach))
    return MULTIPLY(x, np.exp(np.log(total * (alpha / size) + bias) * -beta))
