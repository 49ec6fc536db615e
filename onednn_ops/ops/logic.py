"""Comparisons and selection."""

import numpy as np

from onednn_ops.backends import native, onednn
from onednn_ops.backends.native.formula import select
from onednn_ops.base.dtypes import Array
from onednn_ops.base.spec import Spec
from onednn_ops.core.op import Op, Sample
from onednn_ops.core.tracer import Operand
from onednn_ops.ops.elementwise import binary, elementwise
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor

# oneDNN's "greater" is true for NaN, so there is no such op: swap the operands of these.
LESS = binary("less", np.less, "lt")
LESS_EQUAL = binary("less_equal", np.less_equal, "le")
EQUAL = binary("equal", np.equal, "eq")
NOT_EQUAL = binary("not_equal", np.not_equal, "ne")


def greater(a: Operand, b: Operand) -> Array:
    return LESS(b, a)


def greater_equal(a: Operand, b: Operand) -> Array:
    return LESS_EQUAL(b, a)


def _mask_onednn(b: Builder, out: Spec, x: Tensor, keep: Tensor) -> Tensor:
    product = onednn.binary(b, x, keep, "mul", out.shape)[0]
    return native.evaluate(b, select(keep, product, 0.0), out.shape, out.dtype)


# x where `keep` is true and 0 elsewhere, even if x is not finite there.
MASK: Op = elementwise(
    "mask",
    lambda x, keep: np.where(keep, x, 0),
    lambda x, keep: select(keep, x, 0.0),
    onednn=_mask_onednn,
    tiny=1024,
    grad=(lambda g, y, x, keep: MASK(g, keep), None),
    samples=[Sample((9, 14), np.arange(14) % 3 == 0)],
)

WHERE: Op = elementwise(
    "where",
    np.where,
    select,
    on_sizes=np.where,
    tiny=1024,
    grad=(
        None,
        lambda g, y, condition, a, b: WHERE(condition, g, 0.0),
        lambda g, y, condition, a, b: WHERE(condition, 0.0, g),
    ),
    samples=[Sample(np.arange(14) % 3 == 0, (9, 14), (9, 1))],
)
