"""Quantised models. Their products run in floating point, since NumPy's integer one is slow."""

from functools import reduce

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onednn_ops.base.dtypes import F32, F64, U8, Array
from onednn_ops.base.sizes import ceil_div, larger
from onednn_ops.onnx.converters.elementwise import convert
from onednn_ops.onnx.converters.layers import AutoPad, conv
from onednn_ops.onnx.converters.registry import Ints, cast, converter, cut, reshape
from onednn_ops.onnx.converters.shapes import repeated
from onednn_ops.onnx.types import to_dtype
from onednn_ops.ops.arithmetic import ADD, CLIP, DIVIDE, MULTIPLY, SUBTRACT
from onednn_ops.ops.matmul import MATMUL

I32 = np.dtype(np.int32)
# So many products of two differences of bytes still sum exactly in fp32.
EXACT_TERMS = 256


def _spread(values: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """Scales or zero points for the whole of x, for each item along an axis, or for each block."""
    if values.size == 1:
        return reshape(values)
    axis = normalize_axis_index(axis, x.ndim)
    if block_size:
        return cut(repeated(values, axis, block_size), axis, 0, x.shape[axis])
    return reshape(values, -1, *[1] * (x.ndim - axis - 1))


def _centred(x: Array, zero: Array | None) -> Array:
    return cast(x, F32) if zero is None else SUBTRACT(cast(x, F32), cast(zero, F32))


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
    scale = _spread(scale, x, axis, block_size)
    zero = None if zero is None else _spread(zero, x, axis, block_size)
    return cast(MULTIPLY(_centred(x, zero), cast(scale, F32)), dtype)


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
    scale = _spread(scale, x, axis, block_size)
    zero = None if zero is None else _spread(zero, x, axis, block_size)
    y = cast(DIVIDE(cast(x, exact), cast(scale, exact)), F32)
    offset = 0.0 if zero is None else cast(zero, F32)
    if "int" not in dtype.name:
        return convert(ADD(y, offset), dtype, saturate)
    limits = ml_dtypes.iinfo(dtype)
    return cast(CLIP(ADD(np.rint(y), offset), float(limits.min), float(limits.max)), dtype)


@converter("MatMulInteger")
def matmul_integer(
    a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    if a_zero is not None and a_zero.ndim == 1 and a.ndim > 1:
        a_zero = reshape(a_zero, -1, 1)  # one for each row
    a, b, inner = _centred(a, a_zero), _centred(b, b_zero), -min(b.ndim, 2)
    starts = range(0, EXACT_TERMS * ceil_div(larger(b.shape[inner], 1), EXACT_TERMS), EXACT_TERMS)
    parts = (
        MATMUL(cut(a, -1, i, i + EXACT_TERMS), cut(b, inner, i, i + EXACT_TERMS)) for i in starts
    )
    return reduce(ADD, (cast(part, I32) for part in parts))


@converter("ConvInteger")
def conv_integer(
    x: Array,
    w: Array,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Array:
    w_zero = None if w_zero is None else _spread(w_zero, w, 0)
    x, w = cast(_centred(x, x_zero), F64), cast(_centred(w, w_zero), F64)
    window = {
        "dilations": dilations,
        "kernel_shape": kernel_shape,
        "pads": pads,
        "strides": strides,
    }
    return cast(conv(x, w, None, auto_pad=auto_pad, group=group, **window), I32)
