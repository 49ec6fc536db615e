"""Steps that compute with integers and booleans, exactly."""

from collections.abc import Sequence

import numpy as np

from onednn_ops.backends.native.copies import aligned, require_known
from onednn_ops.backends.native.formula import Term, assemble
from onednn_ops.backends.native.maps import result_order
from onednn_ops.base.dtypes import F32, INT64, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import Dim
from onednn_ops.base.spec import Shape
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor, constant


def evaluate_integers(b: Builder, term: Term, shape: Shape, dtype: DType) -> Tensor:
    """Compute a formula in int64, and wrap its result to `dtype`."""
    inputs, options = assemble(term)
    dtypes = [dtype, *(x.dtype for x in inputs if not x.weak)]
    require_known(*dtypes)
    inputs = [_exact(x, dtypes) if x.weak else x for x in inputs]
    out = b.empty(shape, dtype, order := result_order(shape, inputs))
    first, *rest = aligned(order, out, *inputs)
    b.emit("integers", {"out": first, "inputs": rest}, options)
    return out


def _exact(number: Tensor, dtypes: Sequence[DType]) -> Tensor:
    """A Python integer as int64. What one does beyond a dtype's range is for NumPy to say."""
    held = number.buffer.constant
    if not isinstance(held, np.ndarray) or (held.dtype == F32 and abs(held) >= 1 << 24):
        raise Refusal("a Python integer reaches kernels as fp32, which may round it")
    value = int(held)
    for dtype in dtypes:
        if dtype.kind in "iu" and not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            raise Refusal(f"{value} is out of range for {dtype}")
    return constant(np.array(value, INT64))


def arange(b: Builder, length: Dim) -> Tensor:
    out = b.empty((length,), INT64)
    b.emit("arange", {"out": out})
    return out
