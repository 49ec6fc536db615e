"""The operators on quantised values that onnxruntime adds to ONNX."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from onednn_ops.base.dtypes import F32, INT32, Array
from onednn_ops.base.spec import Ints
from onednn_ops.onnx.converters import fused, layers, pooling
from onednn_ops.onnx.converters.fused_norms import embed_layer_normalization
from onednn_ops.onnx.converters.multi_head import MASK_FILTER, self_attention
from onednn_ops.onnx.converters.quantised import (
    joint_scale,
    one_number,
    scaled_product,
    to_grid,
    to_real,
)
from onednn_ops.onnx.converters.recurrent import Direction, lstm
from onednn_ops.onnx.converters.reductions import trailing
from onednn_ops.onnx.converters.registry import (
    MICROSOFT,
    Floats,
    Strings,
    cast,
    converter,
    from_end,
)
from onednn_ops.ops.activations import LEAKY_RELU, SIGMOID
from onednn_ops.ops.arithmetic import ADD, MULTIPLY
from onednn_ops.ops.indexing import CONCATENATE
from onednn_ops.ops.logic import WHERE
from onednn_ops.ops.normalization import SOFTMAX
from onednn_ops.ops.quantising import SPREAD, dequantise
from onednn_ops.ops.reductions import MEAN
from onednn_ops.ops.views import swap_last


def _like(x: Array, y: Array, scale: Array, zero: Array | None) -> Array:
    """y as integers of x's dtype."""
    return to_grid(y, scale, np.zeros((), x.dtype) if zero is None else zero)


def _declare_binary(op_type: str, function: Callable[..., Array]) -> None:
    @converter(op_type, domain=MICROSOFT, ranks=lambda *x: max(x[0].ndim, x[3].ndim))
    def code(
        a: Array,
        a_scale: Array,
        a_zero: Array | None,
        b: Array,
        b_scale: Array,
        b_zero: Array | None,
        scale: Array,
        zero: Array | None = None,
    ) -> Array:
        return _like(
            a, function(to_real(a, a_scale, a_zero), to_real(b, b_scale, b_zero)), scale, zero
        )


_declare_binary("QLinearAdd", ADD)
_declare_binary("QLinearMul", MULTIPLY)


@converter("QLinearSigmoid", domain=MICROSOFT)
def sigmoid(
    x: Array, x_scale: Array, x_zero: Array | None, scale: Array, zero: Array | None = None
) -> Array:
    return _like(x, SIGMOID(to_real(x, x_scale, x_zero)), scale, zero)


@converter("QLinearLeakyRelu", domain=MICROSOFT)
def leaky_relu(
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
    *,
    alpha: float = 0.01,
) -> Array:
    return _like(x, LEAKY_RELU(to_real(x, x_scale, x_zero), alpha=alpha), scale, zero)


@converter("QLinearSoftmax", domain=MICROSOFT)
def softmax(
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    scale: Array,
    zero: Array,
    *,
    axis: int | None = None,
    opset: int,
) -> Array:
    if opset < 13:
        axes = trailing(x, 1 if axis is None else axis)
    else:
        axes = from_end(x, -1 if axis is None else axis)
    return to_grid(SOFTMAX(to_real(x, x_scale, x_zero), axis=axes), scale, zero)


@converter("QLinearReduceMean", domain=MICROSOFT, ranks=lambda *_: None)
def reduce_mean(
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
    *,
    axes: Ints,
    keepdims: int,
) -> Array:
    return _like(
        x, MEAN(to_real(x, x_scale, x_zero), axis=axes, keepdims=bool(keepdims)), scale, zero
    )


def _pooled(pool: Callable[[Array], Array], x: Array, real: Array, last: int) -> Array:
    return fused.channels_last(pool(fused.channels_first(real)), x.ndim) if last else pool(real)


@converter("QLinearGlobalAveragePool", domain=MICROSOFT)
def global_average_pool(
    x: Array, x_scale: Array, x_zero: Array, scale: Array, zero: Array, *, channels_last: int = 0
) -> Array:
    y = _pooled(pooling.global_average_pool, x, to_real(x, x_scale, x_zero), channels_last)
    return to_grid(y, scale, zero)


@converter("QLinearAveragePool", domain=MICROSOFT)
def average_pool(
    x: Array,
    x_scale: Array,
    x_zero: Array | None,
    scale: Array,
    zero: Array | None = None,
    *,
    auto_pad: layers.AutoPad = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    def pool(real: Array) -> Array:
        return pooling.average_pool(
            real,
            kernel_shape=kernel_shape,
            auto_pad=auto_pad,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            pads=pads,
            strides=strides,
        )

    return _like(x, _pooled(pool, x, to_real(x, x_scale, x_zero), channels_last), scale, zero)


@converter(
    "QLinearConcat",
    domain=MICROSOFT,
    dtypes=lambda _, zero, *x: zero.dtype,
    ranks=lambda *x: x[2].ndim,
)
def concat(scale: Array, zero: Array, *parts: Array, axis: int) -> Array:
    """Each part goes to the result's grid by itself, so that only bytes are joined."""
    if not parts or len(parts) % 3:
        raise ValueError(
            f"{len(parts)} inputs are not values, a scale and a zero point for each part"
        )
    reals = (to_real(*parts[i : i + 3]) for i in range(0, len(parts), 3))
    return CONCATENATE(*(to_grid(real, scale, zero) for real in reals), axis=axis)


@converter(
    "QLinearWhere",
    domain=MICROSOFT,
    dtypes=lambda *x: x[-1].dtype,
    ranks=lambda *x: max(x[i].ndim for i in (0, 1, 4)),
)
def where(
    condition: Array,
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    scale: Array,
    zero: Array,
) -> Array:
    return to_grid(
        WHERE(condition, to_real(a, a_scale, a_zero), to_real(b, b_scale, b_zero)), scale, zero
    )


@converter(
    "QGemm",
    domain=MICROSOFT,
    dtypes=lambda *x: F32 if x[-2] is None else (x[0] if x[-1] is None else x[-1]).dtype,
)
def gemm(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array | None,
    c: Array | None = None,
    scale: Array | None = None,
    zero: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    if (a.ndim, b.ndim) != (2, 2):
        raise ValueError(f"expected matrices, got {a.ndim} and {b.ndim} axes")
    if c is not None and c.dtype != INT32:
        raise TypeError(f"C must be int32, got {c.dtype}")
    left, right = swap_last(a) if transA else a, swap_last(b) if transB else b
    joint = MULTIPLY(joint_scale(left, one_number("A's scale", a_scale), right, b_scale), alpha)
    y = scaled_product(left, right, one_number("A's zero point", a_zero), b_zero, joint, c)
    return y if scale is None else _like(a, y, scale, zero)


@converter(
    "MatMulIntegerToFloat",
    domain=MICROSOFT,
    dtypes=lambda *x: x[3].dtype,
    ranks=lambda a, b, *_: max(a.ndim, b.ndim),
)
def matmul_integer_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    bias: Array | None = None,
) -> Array:
    y = scaled_product(a, b, a_zero, b_zero, joint_scale(a, a_scale, b, b_scale))
    y = y if bias is None else ADD(y, cast(bias, F32))
    return y if b_scale.dtype == F32 else cast(y, b_scale.dtype)


@converter("DynamicQuantizeMatMul", domain=MICROSOFT, ranks=lambda a, b, *_: max(a.ndim, b.ndim))
def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Array, b_zero: Array | None = None, bias: Array | None = None
) -> Array:
    q, scale, zero = SPREAD(a)
    return matmul_integer_to_float(q, b, scale, b_scale, zero, b_zero, bias)


@converter("QAttention", domain=MICROSOFT, dtypes=lambda *x: x[2].dtype, ranks=lambda *_: (3, 5))
def attention(
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    weight_scale: Array,
    mask_index: Array | None = None,
    x_zero: Array | None = None,
    weight_zero: Array | None = None,
    past: Array | None = None,
    *,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = MASK_FILTER,
    num_heads: int,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: Literal[1, 2],
) -> tuple[Array, ...]:
    return self_attention(
        matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias),
        mask_index,
        past,
        num_heads=num_heads,
        unidirectional=unidirectional,
        scale=scale,
        mask_filter_value=mask_filter_value,
        outputs=outputs,
    )


@converter(
    "QEmbedLayerNormalization",
    domain=MICROSOFT,
    dtypes=lambda *_: (F32, INT32),
    ranks=lambda *_: (3, 1),
)
def embed(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None,
    word_scale: Array,
    position_scale: Array,
    segment_scale: Array | None,
    gamma_scale: Array,
    beta_scale: Array,
    word_zero: Array,
    position_zero: Array,
    segment_zero: Array | None,
    gamma_zero: Array,
    beta_zero: Array,
    *,
    epsilon: float = 1e-12,
    outputs: Literal[1, 2],
) -> tuple[Array, ...]:
    if segments is not None and segment_scale is None:
        raise ValueError("the segments' embeddings have no scale")
    return embed_layer_normalization(
        ids,
        segment_ids,
        to_real(words, word_scale, word_zero),
        to_real(positions, position_scale, position_zero),
        None
        if segments is None or segment_scale is None
        else to_real(segments, segment_scale, segment_zero),
        to_real(gamma, gamma_scale, gamma_zero),
        to_real(beta, beta_scale, beta_zero),
        mask,
        epsilon=epsilon,
        outputs=outputs,
    )[:2]


def _recurrent_weights(w: Array, scale: Array, zero: Array) -> Array:
    """From (ways, inputs, gates), with a grid for each way or for each of its gates."""
    w, scale, zero = map(np.asarray, (w, scale, zero))
    if w.ndim != 3 or zero.shape != scale.shape or scale.shape not in (w.shape[:1], w.shape[::2]):
        raise ValueError(
            f"scales of shape {scale.shape} and zero points of shape {zero.shape}"
            f" do not fit weights of shape {w.shape}"
        )
    return dequantise(w.swapaxes(1, 2), *(x.reshape(len(w), -1, 1) for x in (scale, zero)))


@converter("DynamicQuantizeLSTM", domain=MICROSOFT, ranks=lambda *_: (4, 3, 3))
def dynamic_quantize_lstm(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None,
    lengths: Array | None,
    h: Array | None,
    c: Array | None,
    peepholes: Array | None,
    w_scale: Array,
    w_zero: Array,
    r_scale: Array,
    r_zero: Array,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Strings = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    outputs: Literal[1, 2, 3],
) -> tuple[Array, ...]:
    """It runs in fp32, on the weights that the integers stand for."""
    weights = _recurrent_weights(w, w_scale, w_zero), _recurrent_weights(r, r_scale, r_zero)
    return lstm(
        x,
        *weights,
        bias,
        lengths,
        h,
        c,
        peepholes,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
        outputs=outputs,
    )
