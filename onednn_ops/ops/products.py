"""Products of the items along axes."""

import numpy as np

from onednn_ops.backends import native
from onednn_ops.backends.native.formula import Fused
from onednn_ops.base.dtypes import Array
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Axes, Spec, normalize_axes
from onednn_ops.core import table
from onednn_ops.core.op import Op
from onednn_ops.ops.reductions import CUMSUM, SUM, first_operand
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


def _product(x: Array, axis: Axes, keepdims: bool) -> Array:
    return np.asarray(
        np.prod(x, normalize_axes(axis, x.ndim), x.dtype.type, keepdims=keepdims), x.dtype.type
    )


def _native(b: Builder, out: Spec, x: Tensor | Fused, axis: Axes, keepdims: bool) -> Tensor:
    if x.dtype.kind not in "iu":
        raise Refusal("in another order, a product of floats could overflow")
    total = native.reduce(b, "multiply", x, normalize_axes(axis, x.ndim))
    return native.reshape(b, native.convert(b, total, total.shape, out.dtype), out.shape)


# Both are in x's own dtype.
PRODUCT = Op(
    "prod",
    lambda x, axis, keepdims: Spec(SUM.spec(x, axis=axis, keepdims=keepdims).shape, x.dtype),
    _product,
    native=_native,
    auto=table.NUMPY_FIRST,
    arithmetic=None,
    fuses=first_operand,
    on_sizes=_product,
)
CUMPROD = Op("cumprod", CUMSUM.infer, lambda x, axis: np.multiply.accumulate(x, axis, x.dtype.type))
