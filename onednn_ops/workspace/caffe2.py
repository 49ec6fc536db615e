"""Caffe2's operator types, with its attributes and their defaults."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import Array, Number
from onednn_ops.base.errors import named
from onednn_ops.base.spec import Ints, as_integer, as_integers
from onednn_ops.ops import activations, arithmetic, logic, reductions
from onednn_ops.ops.casts import astype
from onednn_ops.ops.convolution import conv
from onednn_ops.ops.indexing import CONCATENATE
from onednn_ops.ops.matmul import matmul
from onednn_ops.ops.movement import flatten, nchw_to_nhwc, nhwc_to_nchw, transpose
from onednn_ops.ops.normalization import softmax
from onednn_ops.ops.pooling import avg_pool, max_pool
from onednn_ops.ops.views import PERMUTE, RESHAPE, swap_last
from onednn_ops.workspace import conventions
from onednn_ops.workspace.conventions import Integers

Type = Callable[..., Array | tuple[Array, ...]]

# Attributes of any type that say how it is run, and not what it gives.
HINTS = frozenset({
    "engine", "name", "algorithm", "training_mode", "exhaustive_search", "shared_buffer",
    "allow_broadcast_fastpath", "force_algo_fwd", "force_algo_dgrad", "force_algo_wgrad",
    "from_type", "deterministic",
})  # fmt: skip
# The numbers of TensorProto.DataType.
DTYPES = {
    1: "float32", 2: "int32", 5: "bool", 6: "uint8", 7: "int8", 8: "uint16", 9: "int16",
    10: "int64", 12: "float16", 13: "float64",
}  # fmt: skip


def _dtype(given: Any) -> Any:
    return DTYPES.get(given, given) if type(given) is int else given


def _constant_fill(
    like: Array | None = None,
    /,
    *,
    shape: Integers | None = None,
    value: Number = 0,
    dtype: Any = np.float32,
) -> Array:
    if like is not None and shape is not None:
        raise TypeError(f"ConstantFill: give an input or a shape, not both; got shape {shape}")
    if like is not None:
        shape = like.shape
    shape = () if shape is None else as_integers("ConstantFill", "shape", shape)
    try:
        return np.full(shape, np.array(value, _dtype(dtype)))
    except (TypeError, ValueError, OverflowError) as error:
        raise named("ConstantFill", error) from None


def _axis_of(letter: str, order: str) -> int:
    if order not in ("NCHW", "NHWC") or letter not in [*order]:
        raise ValueError(f"order must be NCHW or NHWC, and hold {letter!r}; got {order!r}")
    return order.index(letter)


def _binary(function: Callable[[Array, Array], Array]) -> Type:
    def run(
        a: Array,
        b: Array,
        broadcast: bool = False,
        axis: int = -1,
        axis_str: str = "",
        order: str = "NCHW",
    ) -> Array:
        axis = _axis_of(axis_str, order) if axis_str else axis
        if axis != -1 and not broadcast:
            raise ValueError(f"broadcast: axis={axis} needs broadcast=1")
        return function(*conventions.lined_up(a, b, axis))

    return run


def _reduction(function: Callable[..., Array]) -> Type:
    def run(x: Array, axes: Integers = (), keepdims: bool = True) -> Array:
        return function(x, as_integers(function.__name__, "axes", axes) or None, keepdims)

    return run


def _reshape(
    x: Array, new_shape: Array | None = None, /, *, shape: Integers | None = None
) -> tuple[Array, Array]:
    wanted = shape if new_shape is None else new_shape
    if wanted is None or (shape is not None and new_shape is not None):
        raise TypeError("Reshape: give the shape once, as an input or as an attribute")
    return conventions.reshaped(x, wanted), np.array(x.shape, np.int64)


def _concat(
    *parts: Array, axis: int | None = None, order: str = "NCHW", add_axis: bool = False
) -> tuple[Array, Array]:
    axis = _axis_of("C", order) if axis is None else as_integer("Concat", "axis", axis)
    parts = tuple(conventions.with_axis(x, axis) if add_axis else x for x in parts)
    return CONCATENATE(*parts, axis=axis), np.array([x.shape[axis] for x in parts], np.int32)


def _matmul(
    a: Array,
    b: Array,
    trans_a: bool = False,
    trans_b: bool = False,
    axis_a: int | None = None,
    axis_b: int | None = None,
) -> Array:
    if axis_a is not None or axis_b is not None:
        a, b = (flatten(x, 1 if axis is None else axis) for x, axis in [(a, axis_a), (b, axis_b)])
    return _batch_matmul(a, b, trans_a, trans_b)


def _batch_matmul(
    a: Array, b: Array, trans_a: bool = False, trans_b: bool = False, broadcast: bool = False
) -> Array:
    return matmul(conventions.transposed_if(trans_a, a), conventions.transposed_if(trans_b, b))


def _fc(x: Array, w: Array, bias: Array, axis: int = 1, axis_w: int = 1) -> Array:
    return conventions.fully_connected(x, swap_last(flatten(w, axis_w)), bias, axis)


def _sizes(name: str, attrs: dict[str, Any], default: Any) -> Any:
    """Takes out a window's attribute, which is one number, a list, or one each for h and w."""
    if f"{name}_h" in attrs or f"{name}_w" in attrs:
        return attrs.pop(f"{name}_h", default), attrs.pop(f"{name}_w", default)
    return attrs.pop(f"{name}s" if f"{name}s" in attrs else name, default)


def _padding(attrs: dict[str, Any]) -> int | Sequence[Ints]:
    sides = [f"pad_{side}" for side in "tlbr"]
    if not attrs.keys() & {"pads", *sides}:
        return attrs.pop("pad", 0)
    pads = attrs.pop("pads") if "pads" in attrs else [attrs.pop(side, 0) for side in sides]
    if len(pads) % 2:
        raise ValueError(f"pads must give each axis's start and then each one's end, got {pads}")
    return [*zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)]


def _refuse_others(name: str, attrs: dict[str, Any]) -> None:
    if attrs:
        raise TypeError(f"{name}: unknown or repeated attribute {next(iter(attrs))!r}")


def _conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    group: int = 1,
    order: str = "NCHW",
    **window: Any,
) -> Array:
    if order == "NHWC":  # the filters have their channels last too
        w = PERMUTE(w, axes=(0, -1, *range(1, w.ndim - 1)))
    kernel = _sizes("kernel", window, w.shape[2:])
    if np.size(kernel) not in (1, w.ndim - 2) or np.any(np.not_equal(kernel, w.shape[2:])):
        raise ValueError(f"Conv: the kernel is {kernel}, but the filters are {w.shape[2:]}")
    geometry = _sizes("stride", window, 1), _padding(window), _sizes("dilation", window, 1)
    _refuse_others("Conv", window)
    return conv(x, w, bias, *geometry, group, order)


def _pooling(name: str, function: Callable[..., Array], **options: bool) -> Type:
    def run(x: Array, order: str = "NCHW", global_pooling: bool = False, **window: Any) -> Array:
        kernel = _sizes("kernel", window, None)
        if global_pooling:
            kernel = conventions.image_size(x, order)
        geometry = kernel, _sizes("stride", window, 1), _padding(window)
        chosen = {key: window.pop(key, default) for key, default in options.items()}
        _refuse_others(name, window)
        return function(x, *geometry, layout=order, **chosen)

    return run


def _to_nhwc(x: Array) -> Array:
    return nchw_to_nhwc(x) if x.ndim in (0, 1, 2, 4) else transpose(x, (0, *range(2, x.ndim), 1))


def _to_nchw(x: Array) -> Array:
    channels_first = 0, -1, *range(1, x.ndim - 1)
    return nhwc_to_nchw(x) if x.ndim in (0, 1, 2, 4) else transpose(x, channels_first)


_WINDOWED = {
    "MaxPool": _pooling("MaxPool", max_pool),
    "AveragePool": _pooling("AveragePool", avg_pool, count_include_pad=False),
    "Conv": _conv,
}
TYPES: dict[str, Type] = {
    "ConstantFill": _constant_fill,
    "Cast": lambda x, to: astype(x, _dtype(to)),
    "Copy": lambda x: astype(x, x.dtype),
    "NCHW2NHWC": _to_nhwc,
    "NHWC2NCHW": _to_nchw,
    "Transpose": transpose,
    "Flatten": flatten,
    "Reshape": _reshape,
    "Squeeze": lambda x, dims: conventions.squeezed(x, dims),
    "ExpandDims": lambda x, dims: conventions.unsqueezed(
        x, tuple(sorted({*as_integers("ExpandDims", "dims", dims)}))
    ),
    "Concat": _concat,
    "Relu": activations.relu,
    "LeakyRelu": activations.leaky_relu,
    "Elu": activations.elu,
    "Gelu": lambda x, fast_gelu=False: activations.gelu(x, "tanh" if fast_gelu else "none"),
    "Swish": activations.silu,
    "Sigmoid": activations.sigmoid,
    "Softplus": activations.softplus,
    "Tanh": activations.tanh,
    "Exp": activations.exp,
    "Log": activations.log,
    "Erf": activations.erf,
    "Sqrt": arithmetic.sqrt,
    "Abs": arithmetic.abs,
    "Clip": arithmetic.clip,
    "Add": _binary(arithmetic.add),
    "Sub": _binary(arithmetic.subtract),
    "Mul": _binary(arithmetic.multiply),
    "Div": _binary(arithmetic.divide),
    "LT": _binary(logic.LESS),
    "LE": _binary(logic.LESS_EQUAL),
    "GT": _binary(logic.greater),
    "GE": _binary(logic.greater_equal),
    "EQ": _binary(logic.EQUAL),
    "NE": _binary(logic.NOT_EQUAL),
    "Sum": conventions.total,
    "Max": lambda x, *rest: reduce(arithmetic.maximum, rest or [x], x),
    "Min": lambda x, *rest: reduce(arithmetic.minimum, rest or [x], x),
    "ReduceSum": _reduction(reductions.sum),
    "ReduceMean": _reduction(reductions.mean),
    "ReduceMax": _reduction(reductions.max),
    "ReduceMin": _reduction(reductions.min),
    "Softmax": lambda x, axis=1: RESHAPE(softmax(flatten(x, axis)), shape=x.shape),
    "MatMul": _matmul,
    "BatchMatMul": _batch_matmul,
    "FC": _fc,
    **{name + rank: run for name, run in _WINDOWED.items() for rank in ("", "1D", "2D", "3D")},
}
