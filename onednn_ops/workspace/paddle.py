"""Paddle's operator types. Their inputs and outputs go by name, in slots such as X and Out."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from onednn_ops.base import trees
from onednn_ops.base.dtypes import BF16, Array, Number
from onednn_ops.base.spec import Ints, as_integer, as_integers
from onednn_ops.ops import activations, arithmetic, logic, reductions
from onednn_ops.ops.arithmetic import add, multiply
from onednn_ops.ops.casts import astype
from onednn_ops.ops.convolution import conv
from onednn_ops.ops.cross import cross
from onednn_ops.ops.indexing import CONCATENATE
from onednn_ops.ops.matmul import matmul
from onednn_ops.ops.movement import flatten, transpose
from onednn_ops.ops.normalization import layer_norm
from onednn_ops.ops.pooling import avg_pool, max_pool
from onednn_ops.ops.views import BROADCAST, RESHAPE
from onednn_ops.workspace import conventions
from onednn_ops.workspace.conventions import Integers, like, transposed_if, wide

# Its capitalised parameters are slots, and the others attributes. It gives Out, or its slots.
Type = Callable[..., Array | dict[str, Array]]

NO_DIM = 9
# Attributes of any type that say how it is run, and not what it gives.
HINTS = frozenset(
    {"use_mkldnn", "use_onednn", "mkldnn_data_type", "onednn_data_type", "use_cudnn", "use_xpu",
    "is_test", "data_format", "exhaustive_search", "workspace_size_MB", "use_addto",
    "use_quantizer", "fuse_bias", "in_dtype"}
)  # fmt: skip
# These do nothing while they are off.
SWITCHES = frozenset({"fuse_relu_before_depthwise_conv", "force_fp32_output"})
# Where a type is spelled as one of ours, but an attribute that is left out means something else.
DEFAULTS = {"leaky_relu": {"alpha": 0.02}}
# The numbers of VarDesc.VarType.
DTYPES = {
    0: "bool", 1: "int16", 2: "int32", 3: "int64", 4: "float16", 5: "float32", 6: "float64",
    20: "uint8", 21: "int8", 22: BF16, 23: "complex64", 24: "complex128",
}  # fmt: skip


def effective(attrs: Mapping[str, Any], taken: Collection[str] = ()) -> dict[str, Any]:
    """Without those that change no value, unless they are among the parameters `taken`."""
    idle = HINTS | {name for name in SWITCHES if not attrs.get(name)}
    return {name: value for name, value in attrs.items() if name in taken or name not in idle}


def fits(op_type: str, slots: Mapping[str, object], attrs: Mapping[str, Any]) -> bool:
    """Whether a name that is also one of our operators' is being used in Paddle's way."""
    signature = inspect.signature(TYPES[op_type])
    attrs = {**attrs, "force_fp32_output": False}
    try:
        signature.bind(**slots, **effective(attrs, signature.parameters))
    except TypeError:
        return False
    # Of those, only its sum takes a list, which it adds up.
    return any(isinstance(slot, list) for slot in slots.values()) == (op_type == "sum")


def evaluate(op_type: str, slots: Mapping[str, Any], attrs: Mapping[str, Any]) -> dict[str, Array]:
    """The outputs by their slots."""
    function = TYPES[op_type]
    if attrs.get("force_fp32_output"):
        slots, attrs = trees.map_leaves(wide, slots), {**attrs, "force_fp32_output": False}
    given = {**slots, **effective(attrs, inspect.signature(function).parameters)}
    made = conventions.checked_call(op_type, function, (), given, [*slots])
    return made if isinstance(made, dict) else {"Out": made}


def _xshape(x: Array) -> Array:
    return np.empty((0, *x.shape), x.dtype)


def flatten2(x: Array, axis: int = 1) -> tuple[Array, Array]:
    return flatten(x, axis), _xshape(x)


def cross_along(a: Array, b: Array, dim: int | None = None, *, axis: int | None = None) -> Array:
    if dim is not None and axis is not None:
        raise TypeError(f"cross: give dim or axis, not both; got {dim} and {axis}")
    dim = axis if dim is None else as_integer("cross", "dim", dim)
    if dim is None or (dim == NO_DIM and a.ndim <= dim):
        if 3 not in a.shape:
            raise ValueError(f"cross: no axis has length 3 in shape {a.shape}")
        dim = a.shape.index(3) - a.ndim  # from the end, as broadcasting lines axes up
    return cross(a, b, dim)


def _with_xshape(function: Callable[..., Array]) -> Type:
    def run(X: Array, **rest: Any) -> dict[str, Array]:
        return {"Out": function(X, **rest), "XShape": _xshape(X)}

    run.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return run


def _given(what: str, *choices: Integers | Sequence[Array] | None) -> Ints:
    """Integers from the first of a list of inputs, an input and an attribute that is there."""
    for choice in choices:
        if choice is not None:
            return as_integers(what, "sizes and axes", np.ravel(choice).tolist())
    raise TypeError(f"{what}: it is given neither as an input nor as an attribute")


def _flatten_range(X: Array, start_axis: int = 1, stop_axis: int = 1) -> Array:
    first, last = (range(max(X.ndim, 1))[axis] for axis in (start_axis, stop_axis))
    shape = *X.shape[:first], math.prod(X.shape[first : last + 1]), *X.shape[last + 1 :]
    return conventions.copied_as(X, shape)


def _reshape(
    X: Array,
    Shape: Array | None = None,
    ShapeTensor: Sequence[Array] | None = None,
    shape: Integers | None = None,
) -> Array:
    return conventions.reshaped(X, _given("shape", ShapeTensor, Shape, shape))


def _squeeze(X: Array, axes: Integers = ()) -> Array:
    return conventions.squeezed(X, (_given("axes", axes) or range(X.ndim)) if X.ndim else ())


def _unsqueeze(
    X: Array,
    AxesTensor: Array | None = None,
    AxesTensorList: Sequence[Array] | None = None,
    axes: Integers | None = None,
) -> Array:
    return conventions.unsqueezed(X, _given("axes", AxesTensorList, AxesTensor, axes))


def _expand(
    X: Array,
    Shape: Array | None = None,
    expand_shapes_tensor: Sequence[Array] | None = None,
    shape: Integers | None = None,
) -> Array:
    sizes = _given("shape", Shape, expand_shapes_tensor, shape)
    kept = tuple(X.shape[i] if n == -1 else n for i, n in enumerate(sizes, -len(sizes)))
    return conventions.copied_as(BROADCAST(X, shape=kept), kept)


def _concat(X: Sequence[Array], AxisTensor: Array | None = None, axis: int = 0) -> Array:
    return CONCATENATE(*X, axis=_given("axis", AxisTensor, axis)[0])


def _stack(X: Sequence[Array], axis: int = 0) -> dict[str, Array]:
    return {"Y": CONCATENATE(*(conventions.with_axis(x, axis) for x in X), axis=axis)}


def _cast(X: Array, out_dtype: int) -> Array:
    if out_dtype not in DTYPES:
        raise ValueError(f"cast: out_dtype {out_dtype!r} is not one of {[*DTYPES]}")
    return astype(X, DTYPES[out_dtype])


def _binary(function: Callable[[Array, Array], Array]) -> Type:
    return lambda X, Y, axis=-1: function(*conventions.lined_up(X, Y, axis))


def _gelu(X: Array, approximate: bool | str = False) -> Array:
    form = approximate if isinstance(approximate, str) else "tanh" if approximate else "none"
    return activations.gelu(X, form)


def _swish(X: Array, beta: float = 1.0) -> Array:
    x = wide(X)
    return like(X, multiply(x, activations.sigmoid(multiply(x, float(beta)))))


def _softplus(X: Array, beta: float, threshold: float = math.inf) -> Array:
    scaled = multiply(wide(X), float(beta))
    y = activations.softplus(scaled)
    if threshold < math.inf:  # above it, the result is x itself
        keep = logic.LESS_EQUAL(scaled, float(threshold))
        y = add(logic.MASK(y, keep), logic.MASK(scaled, ~keep))
    return like(X, arithmetic.divide(y, float(beta)))


def _number(given: Array | None, otherwise: Number | None) -> Any:
    """An input of one item takes the place of an attribute."""
    value = otherwise if given is None else given
    return value if value is None else np.asarray(value).item()


def _clip(
    X: Array,
    Min: Array | None = None,
    Max: Array | None = None,
    min: Number | None = None,
    max: Number | None = None,
) -> Array:
    def bound(given: Array | None, otherwise: Number | None) -> Array | Number | None:
        return given if given is not None and given.size > 1 else _number(given, otherwise)

    return arithmetic.clip(X, bound(Min, min), bound(Max, max))


def _scale(
    X: Array,
    ScaleTensor: Array | None = None,
    scale: float = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
) -> Array:
    x, scale, bias = wide(X), _number(ScaleTensor, scale), float(bias)
    y = add(multiply(x, scale), bias) if bias_after_scale else multiply(add(x, bias), scale)
    return like(X, y)


def _reduction(function: Callable[..., Array]) -> Type:
    def run(
        X: Array,
        dim: Integers | None = 0,
        keep_dim: bool = False,
        reduce_all: bool = False,
        out_dtype: int = -1,
    ) -> Array:
        axes = () if reduce_all or dim is None or not X.ndim else _given("dim", dim)
        x = X if out_dtype == -1 else _cast(X, out_dtype)
        return function(x, axes or None, keep_dim)

    return run


def _layer_norm(
    X: Array,
    begin_norm_axis: int,
    Scale: Array | None = None,
    Bias: Array | None = None,
    epsilon: float = 1e-5,
) -> dict[str, Array]:
    rows = flatten(X, begin_norm_axis)
    y = like(X, RESHAPE(layer_norm(rows, Scale, Bias, epsilon), shape=X.shape))
    mean = reductions.mean(wide(rows), 1)
    centred = arithmetic.subtract(wide(rows), conventions.with_axis(mean, 1))
    return {"Y": y, "Mean": mean, "Variance": reductions.mean(multiply(centred, centred), 1)}


def _matmul(
    X: Array, Y: Array, transpose_X: bool = False, transpose_Y: bool = False, alpha: float = 1.0
) -> Array:
    x, y = transposed_if(transpose_X, X), transposed_if(transpose_Y, Y)
    return matmul(x, y) if alpha == 1 else like(X, multiply(matmul(wide(x), y), float(alpha)))


def _mul(X: Array, Y: Array, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Array:
    product = matmul(flatten(X, x_num_col_dims), flatten(Y, y_num_col_dims))
    return RESHAPE(product, shape=X.shape[:x_num_col_dims] + Y.shape[y_num_col_dims:])


def _fc(
    Input: Array,
    W: Array,
    Bias: Array | None = None,
    in_num_col_dims: int = 1,
    activation_type: str = "",
) -> Array:
    y = conventions.fully_connected(Input, W, Bias, in_num_col_dims, activation_type or None)
    return like(Input, y)


def _layout(data_format: str) -> str:
    return "NCHW" if data_format == "AnyLayout" else data_format


def _padding(
    algorithm: str, paddings: Integers, size: Ints, kernel: Ints, strides: Ints
) -> list[Ints]:
    if algorithm == "SAME":
        axes = zip(size, kernel, strides, strict=True)
        totals = [max(0, (n - 1) // stride * stride + k - n) for n, k, stride in axes]
        return [(total // 2, total - total // 2) for total in totals]
    if algorithm not in ("EXPLICIT", "VALID"):
        raise ValueError(f"padding_algorithm must be EXPLICIT, SAME or VALID, got {algorithm!r}")
    pads = _each(size, paddings if algorithm == "EXPLICIT" else 0)
    if len(pads) == len(size):
        return [(n, n) for n in pads]
    if len(pads) != 2 * len(size):
        raise ValueError(f"paddings must be {len(size)} or {2 * len(size)} numbers, got {pads}")
    return [*zip(pads[::2], pads[1::2], strict=True)]


def _each(size: Ints, given: Integers) -> Ints:
    """One number stands for every axis."""
    return _given("window", given) * (1 if np.ndim(given) else len(size))


def _conv(
    Input: Array,
    Filter: Array,
    Bias: Array | None = None,
    ResidualData: Array | None = None,
    fuse_residual_connection: bool = False,
    fuse_activation: str = "",
    fuse_alpha: float = 0,
    fuse_beta: float = 0,
    strides: Integers = 1,
    paddings: Integers = 0,
    dilations: Integers = 1,
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> dict[str, Array]:
    size = conventions.image_size(Input, data_format)
    pads = _padding(padding_algorithm, paddings, size, Filter.shape[2:], _each(size, strides))
    dilations = 1 if padding_algorithm == "SAME" else dilations
    if fuse_activation not in ("", "relu", "relu6"):
        raise ValueError(f"conv: fuse_activation must be relu or relu6, got {fuse_activation!r}")
    x = Input if ResidualData is None else wide(Input)
    y = conv(x, Filter, Bias, strides, pads, dilations, groups, _layout(data_format))
    y = add(y, ResidualData) if fuse_residual_connection and ResidualData is not None else y
    if fuse_activation:
        limit = fuse_beta or fuse_alpha or 6  # versions differ in which of them holds it
        y = arithmetic.clip(y, 0, limit if fuse_activation == "relu6" else None)
    return {"Output": like(Input, y)}


def _pool(
    X: Array,
    pooling_type: str,
    ksize: Integers,
    strides: Integers = 1,
    paddings: Integers = 0,
    global_pooling: bool = False,
    ceil_mode: bool = False,
    exclusive: bool = True,
    adaptive: bool = False,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Array:
    size = conventions.image_size(X, data_format)
    kernel, steps = _each(size, ksize), _each(size, strides)
    if global_pooling or adaptive:
        counts = (1,) * len(size) if global_pooling else kernel
        if any(count < 1 or n % count for n, count in zip(size, counts, strict=True)):
            raise ValueError(f"pool: adaptive windows must divide the image {size}, got {counts}")
        kernel = steps = tuple(n // count for n, count in zip(size, counts, strict=True))
        padding_algorithm = "VALID"
    pads = _padding(padding_algorithm, paddings, size, kernel, steps)
    window = kernel, steps, pads, ceil_mode, _layout(data_format)
    if pooling_type not in ("max", "avg"):
        raise ValueError(f"pool: pooling_type must be max or avg, got {pooling_type!r}")
    return max_pool(X, *window) if pooling_type == "max" else avg_pool(X, *window, not exclusive)


_RESHAPING: dict[str, Callable[..., Array]] = {
    "reshape": _reshape,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "transpose": lambda X, axis: transpose(X, axis),
}
# Those, such as relu and softmax, whose attributes are just our own keywords need no entry.
TYPES: dict[str, Type] = {
    **{name + two: _with_xshape(run) for name, run in _RESHAPING.items() for two in ("", "2")},
    "flatten_contiguous_range": _with_xshape(_flatten_range),
    "expand_v2": _expand,
    "concat": _concat,
    "stack": _stack,
    "cast": _cast,
    "gelu": _gelu,
    "swish": _swish,
    "softplus": _softplus,
    "relu6": lambda X, threshold=6.0: arithmetic.clip(X, 0, threshold),
    "clip": _clip,
    "scale": _scale,
    "elementwise_add": _binary(add),
    "elementwise_sub": _binary(arithmetic.subtract),
    "elementwise_mul": _binary(multiply),
    "elementwise_div": _binary(arithmetic.divide),
    "elementwise_max": _binary(arithmetic.maximum),
    "elementwise_min": _binary(arithmetic.minimum),
    "sum": lambda X: conventions.total(*X),
    "reduce_sum": _reduction(reductions.sum),
    "reduce_mean": _reduction(reductions.mean),
    "reduce_max": _reduction(reductions.max),
    "reduce_min": _reduction(reductions.min),
    "layer_norm": _layer_norm,
    "matmul": _matmul,
    "matmul_v2": lambda X, Y, trans_x=False, trans_y=False: _matmul(X, Y, trans_x, trans_y),
    "mul": _mul,
    "fc": _fc,
    **dict.fromkeys(["conv2d", "conv3d", "depthwise_conv2d", "fused_conv2d"], _conv),
    **dict.fromkeys(["pool2d", "pool3d"], _pool),
}
