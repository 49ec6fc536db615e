"""Products, convolution and normalisation."""

import math
from typing import Any, Literal

import numpy as np

from onednn_ops.base.dtypes import F32, F64, Array
from onednn_ops.base.sizes import larger
from onednn_ops.base.spec import Ints, Trailing
from onednn_ops.onnx.converters.padding import padded_along
from onednn_ops.onnx.converters.reductions import trailing
from onednn_ops.onnx.converters.registry import cast, check_shape, converter, in_fp32, reshape
from onednn_ops.onnx.converters.shapes import repeated
from onednn_ops.ops.arithmetic import ADD, DIVIDE, MULTIPLY, SQRT, SUBTRACT
from onednn_ops.ops.batch_norm import BATCH_NORM
from onednn_ops.ops.casts import ASTYPE
from onednn_ops.ops.convolution import CONV
from onednn_ops.ops.matmul import MATMUL
from onednn_ops.ops.normalization import CHANNEL_AFFINE, LAYER_NORM, RMS_NORM
from onednn_ops.ops.reductions import MEAN
from onednn_ops.ops.transposed import CONV_TRANSPOSE
from onednn_ops.ops.views import PERMUTE, cut, swap_last

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
# Statistics are kept in fp32 or the input's wider dtype, which serves all but a request for fp64.
Stash = Literal[1, 10, 16]

converter("MatMul")(lambda a, b: MATMUL(a, b))


@converter("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    y = MATMUL(swap_last(a) if transA and a.ndim > 1 else a, swap_last(b) if transB else b)
    y = y if alpha == 1 else MULTIPLY(y, alpha)
    if c is not None and beta:
        y = ADD(y, c if beta == 1 else MULTIPLY(c, beta))
    return cast(y, a.dtype) if a.dtype.kind in "iu" and (alpha, beta) != (1, 1) else y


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


def check_kernel(w: Array, kernel_shape: Ints) -> None:
    if kernel_shape and type(w) is np.ndarray and kernel_shape != w.shape[2:]:
        raise ValueError(f"kernel_shape {kernel_shape} does not fit weights of shape {w.shape}")


@converter("Conv")
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    check_kernel(w, kernel_shape)
    attrs = window(len(kernel_shape) or w.ndim - 2, auto_pad, pads, strides, dilations)
    return CONV(x, w, bias, None, **attrs, groups=group, activation=None)


@converter("ConvTranspose")
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    check_kernel(w, kernel_shape)
    (channels, each, *kernel), rank = w.shape, w.ndim - 2
    attrs = window(rank, auto_pad, pads, strides, dilations)
    strides, dilations, cuts = attrs["strides"], attrs["dilations"], []
    extras = output_padding or (0,) * rank
    for i, (k, stride, dilation, extra) in enumerate(
        zip(kernel, strides, dilations, extras, strict=True)
    ):
        if output_shape or isinstance(attrs["pads"], str):
            excess = (k - 1) * dilation + 1 + extra - stride
            excess += x.shape[2 + i] * stride - output_shape[i - rank] if output_shape else 0
            half = larger(excess, 0) // 2
            before = half if attrs["pads"] == "same_upper" else larger(excess, 0) - half
            cuts.append((before, excess - before - extra))
        else:
            cuts.append((attrs["pads"][i][0], attrs["pads"][i][1] - extra))
    w = reshape(w, group, channels // group, each, *kernel)
    w = PERMUTE(w, axes=(0, *range(3, 3 + rank), 1, 2))
    return CONV_TRANSPOSE(x, w, bias, strides=strides, dilations=dilations, cuts=tuple(cuts))


@converter("BatchNormalization")
def batch_normalization(
    x: Array,
    weight: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,  # only training reads it
    spatial: int = 1,
    training_mode: Literal[0] = 0,
) -> Array:
    wide, vectors = F64 if x.dtype == F64 else F32, (weight, bias, mean, variance)
    if spatial and x.ndim != 1:
        y = BATCH_NORM(x, *vectors, eps=epsilon, dtype=wide)
    else:  # each item of a sample is a channel
        rows = reshape(x, x.shape[0], math.prod(x.shape[1:]))
        y = BATCH_NORM(rows, *(reshape(v, -1) for v in vectors), eps=epsilon, dtype=wide)
        y = reshape(y, *x.shape)
    return y if x.dtype == wide else ASTYPE(y, dtype=x.dtype, saturate=False)


def inverse_root(x: Array, axis: int, epsilon: float) -> Array:
    """Of the mean square, from `axis` on."""
    squares = MEAN(MULTIPLY(x, x), axis=trailing(x, axis), keepdims=True)
    return DIVIDE(1.0, SQRT(ADD(squares, epsilon)))


@converter("LayerNormalization")
def layer_normalization(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Literal[1] = 1,
    outputs: int,
) -> Array | tuple[Array, ...]:
    axes = trailing(x, axis)
    y = LAYER_NORM(x, weight, bias, eps=epsilon, axis=axes)
    if outputs == 1:
        return y
    mean = MEAN(x := cast(x, F32), axis=axes, keepdims=True)
    return y, mean, inverse_root(SUBTRACT(x, mean), axis, epsilon)


@converter("RMSNormalization")
def rms_normalization(
    x: Array, weight: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Stash = 1
) -> Array:
    y = RMS_NORM(x, weight, None, eps=epsilon, axis=trailing(x, axis))
    return y if x.dtype == weight.dtype else cast(y, weight.dtype)


@converter("InstanceNormalization")
@in_fp32
def instance_normalization(x: Array, weight: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return CHANNEL_AFFINE(LAYER_NORM(x, None, None, eps=epsilon, axis=Trailing(2)), weight, bias)


@converter("GroupNormalization", since=21)
@in_fp32
def group_normalization(
    x: Array,
    weight: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: Stash = 1,
) -> Array:
    if x.shape[1] % num_groups:
        raise ValueError(f"{x.shape[1]} channels do not make {num_groups} groups")
    groups = reshape(x, x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups)
    y = LAYER_NORM(groups, None, None, eps=epsilon, axis=-1)
    return CHANNEL_AFFINE(reshape(y, *x.shape), weight, bias)


@converter("GroupNormalization", since=18)
def normalization_with_group_weights(
    x: Array, weight: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5
) -> Array:
    check_shape("the scale", weight, num_groups)
    check_shape("the bias", bias, num_groups)
    weight, bias = (repeated(v, 0, x.shape[1] // num_groups) for v in (weight, bias))
    return group_normalization(x, weight, bias, num_groups=num_groups, epsilon=epsilon)


@converter("LRN")
@in_fp32
def lrn(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    if size < 1:
        raise ValueError(f"size must be positive, got {size}")
    reach = min(size, 2 * x.shape[1] + 1)  # a wider window adds only zeros
    squares = padded_along(MULTIPLY(x, x), 1, ((reach - 1) // 2, reach // 2))
    total = sum(cut(squares, 1, i, i + x.shape[1]) for i in range(reach))
    return MULTIPLY(x, np.exp(np.log(total * (alpha / size) + bias) * -beta))
