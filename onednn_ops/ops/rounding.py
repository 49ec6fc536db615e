"""The node that a precision puts wherever it rounds."""

from onednn_ops.backends.native.formula import Formula
from onednn_ops.base.dtypes import BF16, Array, DType
from onednn_ops.core.op import Sample
from onednn_ops.ops.elementwise import elementwise


def _reference(x: Array, format: DType) -> Array:
    return x.astype(format).astype(x.dtype)


# x at the nearest number that `format` has, in its own dtype.
ROUND = elementwise(
    "round",
    _reference,
    lambda x, format: Formula("round_bf16", x),
    samples=[Sample((33, 67), format=BF16)],
)
