"""onnxruntime's fusions of products and activations. They are spelled out, and we fuse our own."""

from typing import Literal

from onednn_ops.base.dtypes import Array
from onednn_ops.base.spec import Ints
from onednn_ops.base.windows import first_axes, own_axes
from onednn_ops.onnx.converters import elementwise, layers
from onednn_ops.onnx.converters.elementwise import ACTIVATIONS
from onednn_ops.onnx.converters.registry import MICROSOFT, Floats, check_floats, converter, part
from onednn_ops.ops.arithmetic import ADD, MULTIPLY
from onednn_ops.ops.matmul import MATMUL
from onednn_ops.ops.views import PERMUTE, cut

Activation = Literal[
    "",
    "Clip",
    "Elu",
    "HardSigmoid",
    "LeakyRelu",
    "Relu",
    "Selu",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Tanh",
    "ThresholdedRelu",
]


def biased(x: Array, bias: Array | None) -> Array:
    check_floats(x, bias)
    if bias is not None and bias.ndim != 1:
        raise ValueError(f"the bias must be a vector, got shape {bias.shape}")
    return x if bias is None else ADD(x, bias)


@converter("Gelu", domain=MICROSOFT)
def gelu(x: Array) -> Array:
    check_floats(x)
    return elementwise.gelu(x)


@converter("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Array, bias: Array) -> Array:
    return elementwise.gelu(biased(x, bias))


@converter("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return elementwise.gelu(biased(x, bias), approximate="tanh")


@converter("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    check_floats(x)
    return elementwise.swish(x, alpha=alpha)


@part("BiasSplitGelu")
def _gated_by_second_half(x: Array) -> Array:
    if not x.shape or x.shape[-1] % 2:
        raise ValueError(f"the last axis of shape {x.shape} has no two halves")
    half = x.shape[-1] // 2
    return MULTIPLY(cut(x, -1, 0, half), elementwise.gelu(cut(x, -1, half, None)))


@converter("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: Array, bias: Array) -> Array:
    return _gated_by_second_half(biased(x, bias))


@converter("BiasAdd", domain=MICROSOFT, ranks=lambda x, bias, skip: max(x.ndim, skip.ndim))
def bias_add(x: Array, bias: Array, skip: Array) -> Array:
    check_floats(x, skip)
    return ADD(biased(x, bias), skip)


def _transposed(x: Array, matrices: int, batch: int) -> Array:
    """With `batch`, the rows come first and the batch axes after them."""
    if not (matrices or batch) or (x.ndim == 1 and not batch):
        return x
    if x.ndim < 2 + bool(batch):
        raise ValueError(f"cannot transpose an operand of {x.ndim} axes")
    *stack, rows, columns = (*range(1, x.ndim - 1), 0, x.ndim - 1) if batch else range(x.ndim)
    return PERMUTE(x, axes=(*stack, columns, rows) if matrices else (*stack, rows, columns))


@converter(
    "FusedMatMul",
    "TransposeMatMul",
    domain=MICROSOFT,
    ranks=lambda a, b: max(a.ndim, b.ndim) - (1 in (a.ndim, b.ndim)) - (a.ndim == b.ndim == 1),
)
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    check_floats(a, b)
    y = MATMUL(_transposed(a, transA, transBatchA), _transposed(b, transB, transBatchB))
    return y if alpha == 1 else MULTIPLY(y, alpha)


@converter("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    check_floats(a, b, c)
    if (a.ndim, b.ndim) != (2, 2):
        raise ValueError(f"expected matrices, got {a.ndim} and {b.ndim} axes")
    function, names = ACTIVATIONS[activation]
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    y = layers.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    numbers = {name: given.get(name) for name in names}
    if None in numbers.values():
        raise ValueError(f"the activation {activation} needs its {' and '.join(names)}")
    return function(y, **numbers)


@converter("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: Activation = "",
    activation_params: Floats = (),
    auto_pad: layers.AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    check_floats(x, w, bias, residual)
    function, names = ACTIVATIONS[activation]
    if names and len(names) != len(activation_params):
        raise ValueError(f"activation_params {activation_params} do not fit {activation}")
    y = layers.conv(
        x,
        w,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    y = y if residual is None else ADD(y, residual)
    return function(y, **dict(zip(names, activation_params, strict=False)))


def channels_first(x: Array) -> Array:
    return PERMUTE(x, axes=first_axes(x.ndim, True))


def channels_last(x: Array, rank: int) -> Array:
    return PERMUTE(x, axes=own_axes(rank, True))


@converter("NhwcConv", domain=MICROSOFT)
def nhwc_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: layers.AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    y = fused_conv(
        channels_first(x),
        channels_first(w),
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return channels_last(y, x.ndim)
