"""Products of the items along axes."""

from itertools import accumulate
from typing import Any, cast

import numpy as np

from onednn_ops.backends import native
from onednn_ops.backends.native.formula import Fused
from onednn_ops.base.dtypes import Array
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Axes, Spec, as_integer, normalize_axes
from onednn_ops.core import table
from onednn_ops.core.op import Op, Sample, Tolerance
from onednn_ops.core.operands import as_operand
from onednn_ops.ops.arithmetic import ADD, MULTIPLY
from onednn_ops.ops.reductions import CUMSUM, SUM, accumulated, first_operand
from onednn_ops.ops.views import UPDATE, along, cut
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


def cumprod(x: Any, axis: int | None = None) -> Array:
    """The running products along an axis, or of the flattened array."""
    if x is None:
        raise TypeError("cumprod: expected an array, got None")
    axis = None if axis is None else as_integer("cumprod", "axis", axis)
    return accumulated(CUMPROD, cast(Array, as_operand("cumprod", x)), axis)


def _running_products(x: Array, axis: int) -> Array:
    return np.stack([*accumulate(np.moveaxis(x, axis, 0), np.multiply)], axis)


def _cumprod_grad(g: Array, y: Array, x: Array, axis: int) -> Array:
    """The product before an item, times later[i] = g[i] + x[i + 1] * later[i + 1].

    That takes no division, so it holds at zeros. Each round doubles how far `later` reaches.
    """
    later, factors, reach = g, cut(x, axis, 1, None), 1
    while reach < x.shape[axis]:
        near, far = cut(later, axis, None, -reach), cut(later, axis, reach, None)
        later = UPDATE(later, ADD(near, MULTIPLY(factors, far)), key=along(axis, (0, -reach, 1)))
        factors = MULTIPLY(cut(factors, axis, None, -reach), cut(factors, axis, reach, None))
        reach *= 2
    before = CUMPROD(cut(x, axis, None, -1), axis=axis)  # y may have been rounded to bf16
    return UPDATE(later, MULTIPLY(before, cut(later, axis, 1, None)), key=along(axis, (1, None, 1)))


class _Factors(Sample):
    centre, spread = 1.0, 0.05  # so that a long product stays in range


_INTEGERS = np.arange(-99, 111, 2).reshape(3, 5, 7)  # odd, so that what wraps round is not 0
_TOLERANCE = Tolerance(ulps=64)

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
    samples=[
        _Factors((7, 33), axis=-1, keepdims=False),
        _Factors((4, 5, 6), axis=0, keepdims=True),
        Sample(_INTEGERS.astype(np.int8), axis=(0, 2), keepdims=True),
        Sample(_INTEGERS.astype(np.uint32), axis=1, keepdims=False),
        Sample(_INTEGERS, axis=None, keepdims=False),
    ],
    tolerance=_TOLERANCE,
)
CUMPROD: Op = Op(
    "cumprod",
    CUMSUM.infer,
    lambda x, axis: np.multiply.accumulate(x, axis, x.dtype.type),
    grad=(_cumprod_grad,),
    restated=_running_products,
    samples=[_Factors((7, 33), axis=-1), _Factors((9, 4), axis=0), Sample(_INTEGERS, axis=2)],
    tolerance=_TOLERANCE,
)
