"""Changes of dtype."""

from typing import Any

import ml_dtypes
import numpy as np

from onednn_ops.backends import native, onednn
from onednn_ops.backends.native.formula import Formula, Term, clamp, less, select
from onednn_ops.base.dtypes import (
    BOOL,
    F64,
    FLOATS,
    KERNEL_FLOATS,
    NARROW,
    Array,
    DType,
    is_float,
    widened,
)
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Spec
from onednn_ops.core import table
from onednn_ops.core.op import Op, Sample
from onednn_ops.core.reference import in_chunks
from onednn_ops.ops.arithmetic import ABS
from onednn_ops.ops.elementwise import SHAPES
from onednn_ops.ops.logic import LESS_EQUAL, MASK
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


def astype(x: Any, dtype: Any, saturate: bool = False) -> Array:
    """A copy of x as `dtype`. With `saturate`, values beyond its range become its largest."""
    try:
        target = np.dtype(dtype)
    except TypeError:
        raise TypeError(f"astype: {dtype!r} is not a dtype") from None
    return ASTYPE.call(x, dtype=target, saturate=bool(saturate))


def _infer(x: Spec, dtype: DType, saturate: bool = False) -> Spec:
    if saturate and not all(is_float(d) or d.kind in "biu" for d in (x.dtype, dtype)):
        raise TypeError(f"cannot saturate from {x.dtype} to {dtype}")
    return Spec(x.shape, dtype if dtype.itemsize else np.empty(0, x.dtype).astype(dtype).dtype)


def _saturated(x: Array, dtype: DType) -> Array:
    if is_float(dtype):
        largest = ml_dtypes.finfo(dtype).max.astype(np.result_type(widened(dtype), F64))
        y = x.astype(dtype)
        return np.where(np.isinf(y), np.where(y > 0, largest, -largest).astype(dtype), y)
    x = x.astype(np.uint8) if x.dtype.kind == "b" else x
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    wide = (
        np.nan_to_num(x.astype(np.result_type(widened(x.dtype), F64))) if is_float(x.dtype) else x
    )
    inside = wide.astype(dtype)
    return np.where(wide >= high, dtype.type(high), np.where(wide <= low, dtype.type(low), inside))


def _reference(x: Array, dtype: DType, saturate: bool = False) -> Array:
    x = np.asarray(x)
    if not saturate or dtype.kind == "b":
        return x.astype(dtype)
    with np.errstate(all="ignore"):
        return in_chunks(lambda piece: _saturated(piece, dtype), x)


def _formula(x: Term, dtype: DType, saturate: bool = False) -> Term:
    if dtype in NARROW and getattr(getattr(x, "dtype", None), "type", None) is np.float64:
        raise Refusal(f"no kernel rounds float64 to {NARROW[dtype]} in one step")
    if not saturate or dtype == BOOL:
        return x
    if dtype not in KERNEL_FLOATS:
        raise Refusal(f"no kernel saturates to {dtype}")
    largest = float(ml_dtypes.finfo(dtype).max)
    return clamp(x, -largest, largest)


def _native(b: Builder, out: Spec, x: Tensor, dtype: DType, saturate: bool = False) -> Tensor:
    if x.weak:
        raise Refusal("a Python number is not an array")
    if x.dtype == dtype and not saturate:
        return native.copy(b, x, x.order)
    x = native.in_native_byte_order(b, x)
    return native.evaluate(b, _formula(x, dtype, saturate), out.shape, dtype)


def _auto(b: Builder, x: Tensor, dtype: DType, saturate: bool = False) -> table.Row:
    return table.MOVEMENT if dtype in (*KERNEL_FLOATS, x.dtype) else table.NUMPY_FIRST


def _onednn(b: Builder, out: Spec, x: Tensor, dtype: DType, saturate: bool = False) -> Tensor:
    x = native.in_native_byte_order(b, x)
    if x.dtype not in FLOATS or dtype not in FLOATS or x.weak:
        raise Refusal(f"oneDNN's cast from {x.dtype} to {dtype} is not NumPy's")
    if x.dtype == dtype:
        return native.convert(b, _formula(onednn.reorder(b, x), dtype, saturate), out.shape, dtype)
    lost = less(Formula("abs", x), 2.0**-126)  # denormals and -0
    exact = select(lost, x, onednn.cast(b, x, dtype))
    return native.evaluate(b, _formula(exact, dtype, saturate), out.shape, dtype)


def _grad(g: Array, y: Array, x: Array, dtype: DType, saturate: bool = False) -> Array:
    if saturate:
        g = MASK(g, LESS_EQUAL(ABS(x), float(ml_dtypes.finfo(dtype).max)))
    return g if g.dtype == widened(x.dtype) else astype(g, widened(x.dtype))


ASTYPE = Op(
    "astype",
    _infer,
    _reference,
    native=_native,
    onednn=_onednn,
    auto=_auto,
    tiny=1024,
    formula=_formula,
    on_sizes=lambda x, dtype, saturate=False: x,
    moves=True,
    grad=(_grad,),
    samples=[
        Sample(shape, dtype=dtype, saturate=saturate)
        for shape in SHAPES[::2]
        for dtype in KERNEL_FLOATS
        for saturate in (False, True)
    ],
)
