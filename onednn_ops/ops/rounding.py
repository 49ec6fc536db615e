"""The nodes that say where a program's fp32 values are held in 16 bits."""

from onednn_ops.backends import native
from onednn_ops.backends.native.formula import Formula, Term
from onednn_ops.base.dtypes import BF16, F16, F32, NARROW, Array, DType
from onednn_ops.base.spec import Spec
from onednn_ops.core.op import Op, Sample
from onednn_ops.ops.elementwise import elementwise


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
    samples=[Sample((33, 67), format=format) for format in NARROW],
)

# Casts that cost nothing, since steps read fp16 as fp32, and one before has stored it so.
AS_FP32 = Op("widen", lambda x: Spec(x.shape, F32), view=lambda b, out, x: x, listed=False)
AS_FP16 = Op(
    "narrow",
    lambda x: Spec(x.shape, F16),
    view=lambda b, out, x: native.convert(b, x, x.shape, F16),
    listed=False,
)
