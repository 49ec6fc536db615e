"""Products of the items along axes. They have no kernels: graphs mostly take them of sizes."""

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.base.spec import Axes, Spec, normalize_axes
from onednn_ops.core.op import Op
from onednn_ops.ops.reductions import CUMSUM, SUM


def _product(x: Array, axis: Axes, keepdims: bool) -> Array:
    return np.asarray(
        np.prod(x, normalize_axes(axis, x.ndim), x.dtype.type, keepdims=keepdims), x.dtype.type
    )


# Both are in x's own dtype.
PRODUCT = Op(
    "prod",
    lambda x, axis, keepdims: Spec(SUM.spec(x, axis=axis, keepdims=keepdims).shape, x.dtype),
    _product,
    on_sizes=_product,
)
CUMPROD = Op("cumprod", CUMSUM.infer, lambda x, axis: np.multiply.accumulate(x, axis, x.dtype.type))
