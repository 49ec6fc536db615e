"""ONNX's operators on quantised values."""

from functools import reduce

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onednn_ops.base.dtypes import F32, I8, INT32, U8, Array
from onednn_ops.base.sizes import ceil_div, larger
from onednn_ops.base.spec import Ints
from onednn_ops.compiler.graph import Value
from onednn_ops.onnx.converters.elementwise import convert
from onednn_ops.onnx.converters.layers import AutoPad, check_kernel, window
from onednn_ops.onnx.converters.registry import MICROSOFT, cast, converter, reshape
from onednn_ops.onnx.converters.shapes import repeated
from onednn_ops.onnx.types import to_dtype
from onednn_ops.ops.arithmetic import ADD, CLIP, DIVIDE, MULTIPLY, SUBTRACT
from onednn_ops.ops.casts import ASTYPE
from onednn_ops.ops.integer_products import INTEGER_CONV, INTEGER_LINEAR, UNFINISHED
from onednn_ops.ops.matmul import MATMUL
from onednn_ops.ops.quantising import DEQUANTISE, QUANTISE, SPREAD
from onednn_ops.ops.views import cut

# So many products of two differences of bytes still sum exactly in fp32.
EXACT_TERMS = 256


def _is_single(values: Array) -> bool:
    """A scalar is known for one before any shape is."""
    return values.ndim == 0 or values.size == 1


def _scalar(values: Array) -> Array:
    return values if values.ndim == 0 else reshape(values)


def one_number(name: str, values: Array) -> Array:
    if not _is_single(values):
        raise ValueError(f"{name} must be one number, got shape {values.shape}")
    return _scalar(values)


def _fitted(name: str, values: Array, x: Array, axis: int, block_size: int) -> Array:
    """Scales or zero points for the whole of x, for each item along an axis, or for each block."""
    if _is_single(values):
        return _scalar(values)
    axis = normalize_axis_index(axis, x.ndim)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    wanted = (*before, ceil_div(length, block_size), *after) if block_size else (length,)
    if values.shape != wanted:
        blocks = f" in blocks of {block_size}" if block_size else ""
        raise ValueError(
            f"{name} of shape {values.shape} does not fit axis {axis} of shape {x.shape}{blocks}"
        )
    if block_size:
        return cut(repeated(values, axis, min(block_size, length)), axis, 0, length)
    return reshape(values, -1, *[1] * len(after))


def _grid(x: Array, scale: Array, zero: Array, axis: int, block_size: int) -> tuple[Array, Array]:
    if block_size < 0:
        raise ValueError(f"block_size must not be negative, got {block_size}")
    how = x, axis, block_size
    return _fitted("the scale", scale, *how), _fitted("the zero point", zero, *how)


def _in_whole_blocks(x: Array, scale: Array, zero: Array, axis: int, size: int) -> list[Array]:
    """Constants with an axis for the items of a block, so that no scale has to be repeated."""
    if size < 1 or any(isinstance(each, Value) for each in (x, scale, zero)):
        return []
    axis = normalize_axis_index(axis, x.ndim)
    before, (count, left), after = x.shape[:axis], divmod(x.shape[axis], size), x.shape[axis + 1 :]
    if left or scale.shape != (*before, count, *after) or zero.shape not in (scale.shape, ()):
        return []
    spaced = (np.expand_dims(each, axis + 1) if each.ndim else each for each in (scale, zero))
    return [x.reshape(*before, count, size, *after), *spaced]


@converter("DequantizeLinear")
def dequantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    dtype = to_dtype(output_dtype) if output_dtype else scale.dtype
    if zero is not None and zero.dtype != x.dtype:
        raise TypeError(f"the zero point is {zero.dtype}, and the values are {x.dtype}")
    grid = cast(scale, F32), np.zeros((), x.dtype) if zero is None else zero
    blocks = _in_whole_blocks(x, *grid, axis, block_size)
    y = DEQUANTISE(*blocks or (x, *_grid(x, *grid, axis, block_size)))
    y = reshape(y, *x.shape) if blocks else y
    return y if dtype == F32 else ASTYPE(y, dtype=dtype, saturate=False)


@converter("QuantizeLinear")
def quantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = to_dtype(output_dtype) if output_dtype else U8 if zero is None else zero.dtype
    own = scale.dtype if scale.dtype.kind != "i" and scale.dtype.itemsize > 1 else F32
    exact = to_dtype(precision) if precision else own
    zero = np.zeros((), dtype) if zero is None else cast(zero, dtype)
    scale, offset = _grid(x, cast(scale, exact), zero, axis, block_size)
    if exact == F32 and dtype.kind in "iu" and dtype.itemsize <= 2:
        return QUANTISE(cast(x, F32), scale, offset)
    y = cast(DIVIDE(cast(x, exact), scale), F32)
    if "int" not in dtype.name:
        return convert(ADD(y, cast(offset, F32)), dtype, saturate)
    limits = ml_dtypes.iinfo(dtype)
    y = ADD(np.rint(y), cast(offset, F32))
    return cast(CLIP(y, float(limits.min), float(limits.max)), dtype)


converter("DequantizeLinear", domain=MICROSOFT, dtypes=lambda x, scale, _: scale.dtype)(dequantize)
converter("QuantizeLinear", domain=MICROSOFT, dtypes=lambda x, _, z: U8 if z is None else z.dtype)(
    quantize
)
converter("DynamicQuantizeLinear")(lambda x, outputs=1: tuple(SPREAD(x)))


def to_real(q: Array, scale: Array, zero: Array | None) -> Array:
    """For operators that have one scale and one zero point for a whole operand."""
    return dequantize(
        q, one_number("a scale", scale), None if zero is None else one_number("a zero point", zero)
    )


def to_grid(y: Array, scale: Array, zero: Array) -> Array:
    scale = one_number("the result's scale", cast(scale, F32))
    return QUANTISE(y, scale, one_number("the result's zero point", zero))


def _unless_idle(zero: Array | None) -> Array | None:
    """Weights with no zero point need no sums of the input's rows."""
    return None if type(zero) is np.ndarray and zero.dtype == I8 and not zero.any() else zero


def _for_rows(name: str, values: Array, a: Array) -> Array:
    if _is_single(values):
        return _scalar(values)
    if values.shape not in (a.shape[-2:-1], (*a.shape[:-1], 1)):
        raise ValueError(f"{name} of shape {values.shape} does not fit the rows of {a.shape}")
    return reshape(values, -1, 1) if values.ndim == 1 else values


def _for_columns(name: str, values: Array, b: Array) -> Array:
    if _is_single(values):
        return _scalar(values)
    if b.ndim < 2 or values.shape not in (b.shape[-1:], (*b.shape[:-2], 1, b.shape[-1])):
        raise ValueError(f"{name} of shape {values.shape} does not fit the columns of {b.shape}")
    return reshape(values, -1) if b.ndim == 2 else values


def _in_exact_pieces(a: Array, b: Array, a_zero: Array | None, b_zero: Array | None) -> Array:
    """Operands that both change are multiplied in fp32, which needs no packing of bytes."""
    a, b = (
        cast(x, F32) if zero is None else SUBTRACT(cast(x, F32), cast(zero, F32))
        for x, zero in ((a, a_zero), (b, b_zero))
    )
    inner = -min(b.ndim, 2)
    if a.shape[-1] != b.shape[inner]:
        raise ValueError(f"the inner sizes of shapes {a.shape} and {b.shape} differ")
    starts = range(0, EXACT_TERMS * ceil_div(larger(b.shape[inner], 1), EXACT_TERMS), EXACT_TERMS)
    parts = (
        MATMUL(cut(a, -1, i, i + EXACT_TERMS), cut(b, inner, i, i + EXACT_TERMS)) for i in starts
    )
    return reduce(ADD, (cast(part, INT32) for part in parts))


def scaled_product(
    a: Array,
    b: Array,
    a_zero: Array | None,
    b_zero: Array | None,
    scale: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """(exact sums + an int32 bias) * scale, or just the sums."""
    a_zero = None if a_zero is None else _for_rows("A's zero point", a_zero, a)
    b_zero = None if b_zero is None else _for_columns("B's zero point", b_zero, b)
    if type(b) is np.ndarray and b.ndim == 2 and (a_zero is None or a_zero.ndim == 0):
        own = bias if bias is not None and bias.shape == b.shape[1:] else None
        sums = INTEGER_LINEAR(a, b, a_zero, _unless_idle(b_zero), None, own, None, **UNFINISHED)
        bias = bias if own is None else None
    else:
        sums = _in_exact_pieces(a, b, a_zero, b_zero)
    sums = sums if bias is None else ADD(sums, bias)
    return sums if scale is None else MULTIPLY(ASTYPE(sums, dtype=F32, saturate=False), scale)


def joint_scale(a: Array, a_scale: Array, b: Array, b_scale: Array) -> Array:
    rows = _for_rows("A's scale", cast(a_scale, F32), a)
    return MULTIPLY(rows, _for_columns("B's scale", cast(b_scale, F32), b))


@converter("MatMulInteger")
def matmul_integer(
    a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    return scaled_product(a, b, a_zero, b_zero)


@converter("QLinearMatMul")
def qlinear_matmul(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    scale: Array,
    zero: Array,
) -> Array:
    if all(x.dtype.kind in "iu" for x in (a, b, zero)):
        y = scaled_product(a, b, a_zero, b_zero, joint_scale(a, a_scale, b, b_scale))
        return to_grid(y, scale, zero)
    y = MATMUL(
        cast(to_real(a, a_scale, a_zero), F32), cast(dequantize(b, b_scale, b_zero, axis=-1), F32)
    )
    return quantize(y, cast(scale, F32), zero)


@converter("ConvInteger")
def conv_integer(
    x: Array,
    w: Array,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    """A node gives neither a `scale` nor a `bias`."""
    check_kernel(w, kernel_shape)
    attrs = window(len(kernel_shape) or w.ndim - 2, auto_pad, pads, strides, dilations)
    del attrs["channels_last"]
    operands = x, w, x_zero, _unless_idle(w_zero), scale, bias, None
    return INTEGER_CONV(*operands, **attrs, groups=group, **UNFINISHED)


@converter("QLinearConv")
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    scale: Array,
    zero: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    joint = MULTIPLY(one_number("x's scale", x_scale), w_scale)
    geometry = {
        "dilations": dilations,
        "kernel_shape": kernel_shape,
        "pads": pads,
        "strides": strides,
    }
    y = conv_integer(x, w, x_zero, w_zero, joint, bias, auto_pad=auto_pad, group=group, **geometry)
    return to_grid(y, scale, zero)
