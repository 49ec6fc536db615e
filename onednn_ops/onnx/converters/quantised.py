"""Quantised models. Their products run in floating point, since NumPy's integer one is slow."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onednn_ops.base.dtypes import F32, F64, U8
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


def _spread(values: Any, x: Any, axis: int, block_size: int = 0) -> Any:
    """Scales or zero points for the whole of x, for each item along an axis, or for each block."""
    if values is None:
        return None
    if values.size == 1:
        return reshape(values)
    axis = normalize_axis_index(axis, x.ndim)
    if block_size:
        return cut(repeated(values, axis, block_size), axis, 0, x.shape[axis])
    return reshape(values, -1, *[1] * (x.ndim - axis - 1))


def _centred(x: Any, zero: Any) -> Any:
    return cast(x, F32) if zero is None else SUBTRACT(cast(x, F32), cast(zero, F32))


@converter("DequantizeLinear")
def dequantize(
    x: Any,
    scale: Any,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Any:
    dtype = to_dtype(output_dtype) if output_dtype else scale.dtype
    scale, zero = (_spread(values, x, axis, block_size) for values in (scale, zero))
    return cast(MULTIPLY(_centred(x, zero), cast(scale, F32)), dtype)


@converter("QuantizeLinear")
def quantize(
    x: Any,
    scale: Any,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    dtype = to_dtype(output_dtype) if output_dtype else U8 if zero is None else zero.dtype
    own = scale.dtype if scale.dtype.kind != "i" and scale.dtype.itemsize > 1 else F32
    exact = to_dtype(precision) if precision else own
    scale, zero = (_spread(values, x, axis, block_size) for values in (scale, zero))
    y = cast(DIVIDE(cast(x, exact), cast(scale, exact)), F32)
    offset = 0.0 if zero is None else cast(zero, F32)
    if "int" not in dtype.name:
        return convert(ADD(y, offset), dtype, saturate)
    limits = ml_dtypes.iinfo(dtype)
    return cast(CLIP(ADD(np.rint(y), offset), float(limits.min), float(limits.max)), dtype)


@converter("MatMulInteger")
def matmul_integer(a: Any, b: Any, a_zero: Any = None, b_zero: Any = None) -> Any:
    if a_zero is not None and a_zero.ndim == 1 and a.ndim > 1:
        a_zero = reshape(a_zero, -1, 1)  # one for each row
    a, b, inner = _centred(a, a_zero), _centred(b, b_zero), -min(b.ndim, 2)
    total, length = None, b.shape[inner]
    for start in range(0, max(length, 1), EXACT_TERMS):
        stop = start + EXACT_TERMS
        part = cast(MATMUL(cut(a, -1, start, stop), cut(b, inner, start, stop)), I32)
        total = part if total is None else ADD(total, part)
    return total


@converter("ConvInteger")
def conv_integer(
    x: Any,
    w: Any,
    x_zero: Any = None,
    w_zero: Any = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    x, w = cast(_centred(x, x_zero), F64), cast(_centred(w, _spread(w_zero, w, 0)), F64)
    window = {
        "dilations": dilations,
        "kernel_shape": kernel_shape,
        "pads": pads,
        "strides": strides,
    }
    return cast(conv(x, w, auto_pad=auto_pad, group=group, **window), I32)
