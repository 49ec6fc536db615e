"""The nodes that say where a program's fp32 values are held in fewer bits."""

import ml_dtypes
import numpy as np

from onednn_ops.backends import native
from onednn_ops.backends.native.formula import Formula, Fused, Slot, Term, less, select, times
from onednn_ops.base.dtypes import BF16, F16, F32, NARROW, Array, DType
from onednn_ops.base.spec import Spec
from onednn_ops.core import table
from onednn_ops.core.op import Op, Sample
from onednn_ops.ops.elementwise import elementwise
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


def _reference(x: Array, format: DType) -> Array:
    return x.astype(format).astype(x.dtype)


ROUNDINGS = {BF16: "round_bf16", F16: "round_f16"}  # their opcodes


def rounded(x: Term, format: DType) -> Formula:
    return Formula(ROUNDINGS[format], x)


# x at the nearest number that `format` has, in its own dtype.
ROUND = elementwise(
    "round",
    _reference,
    rounded,
    rounds=True,
    samples=[Sample((33, 67), format=format) for format in NARROW],
)

E4M3_MAX, E4M3_LEAST_NORMAL = 448.0, 2.0**-6
_LEAST_SCALE = float(np.finfo(F32).smallest_normal)


def _fp8_reference(x: Array) -> Array:
    values, finite = x.astype(F32), np.isfinite(x)
    largest = np.abs(values).max(initial=0, where=finite)
    scale = np.maximum(largest / F32.type(E4M3_MAX), _LEAST_SCALE)
    steps = np.where(finite, values / scale, 0).astype(ml_dtypes.float8_e4m3fn)
    return np.where(finite, steps.astype(F32) * scale, values).astype(x.dtype)


def _fp8_native(b: Builder, out: Spec, x: Tensor) -> Tensor:
    def if_finite(item: Term, result: Term, otherwise: Term) -> Term:
        return select(less(Formula("abs", item), np.inf), result, otherwise)

    item = Slot(0, x.dtype)
    sizes = Fused(x.shape, F32, if_finite(item, Formula("abs", item), 0.0), [x])
    largest = native.reduce(b, "maximum", sizes, (*range(x.ndim),))
    step = Formula("maximum", Formula("divide", largest, E4M3_MAX), _LEAST_SCALE)
    scale = native.evaluate(b, step, largest.shape, F32)
    size = Formula("abs", Formula("divide", x, scale))
    # Beside a number 2**20 times as large, with few bits of its own, fp32 keeps four bits of it.
    large = rounded(times(Formula("maximum", size, E4M3_LEAST_NORMAL), 2.0**20), BF16)
    y = times(Formula("subtract", Formula("add", size, large), large), scale)
    signed = select(less(x, 0.0), Formula("negate", y), y)
    return native.evaluate(b, if_finite(x, signed, x), out.shape, out.dtype)


# x on E4M3's grid, scaled so that its largest finite magnitude is the grid's. The rest pass.
ROUND_FP8 = Op(
    "round_fp8",
    lambda x: Spec(x.shape, x.dtype),
    _fp8_reference,
    native=_fp8_native,
    auto=table.FORMULAS,
    rounds=True,
    samples=[Sample(()), Sample((33, 67)), Sample(np.arange(-448, 449, 0.25, dtype=F32))],
)

# Casts that cost nothing, since steps read fp16 as fp32, and one before has stored it so.
AS_FP32 = Op("widen", lambda x: Spec(x.shape, F32), view=lambda b, out, x: x, listed=False)
AS_FP16 = Op(
    "narrow",
    lambda x: Spec(x.shape, F16),
    view=lambda b, out, x: native.convert(b, x, x.shape, F16),
    listed=False,
)
