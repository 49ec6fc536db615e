"""Rotary position embedding, which the compiler finds in graphs."""

import numpy as np

from onednn_ops.backends import native
from onednn_ops.backends.native.formula import Formula, times
from onednn_ops.base.dtypes import F32, Array
from onednn_ops.base.spec import Spec, broadcast_shapes
from onednn_ops.core.op import Op, Sample, Tolerance
from onednn_ops.ops.arithmetic import ADD, MULTIPLY, NEGATIVE
from onednn_ops.ops.indexing import CONCATENATE
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor, constant

_SIGNS = np.array([[-1], [1]], F32)


def _infer(x: Spec, cos: Spec, sin: Spec) -> Spec:
    if not x.ndim or x.shape[-1] % 2 or broadcast_shapes(x.shape, cos.shape, sin.shape) != x.shape:
        raise ValueError(f"cannot turn shape {x.shape} by angles of {cos.shape} and {sin.shape}")
    return ADD.spec(MULTIPLY.spec(x, cos), MULTIPLY.spec(x, sin))


def _expand(x: Array, cos: Array, sin: Array) -> Array:
    half = x.shape[-1] // 2
    turned = CONCATENATE(NEGATIVE(x[..., half:]), x[..., :half], axis=-1)
    return ADD(MULTIPLY(x, cos), MULTIPLY(turned, sin))


def _native(b: Builder, out: Spec, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The two halves get an axis of their own, so that a view can swap them."""
    shape = (*x.shape[:-1], 2, x.shape[-1] // 2)
    order = (*(axis for axis in x.order if axis != x.ndim - 1), x.ndim - 1, x.ndim)
    x, cos, sin = (native.reshape(b, t.broadcast(out.shape), shape) for t in (x, cos, sin))
    *outer, gap, step = x.strides
    swapped = x.view(shape, (*outer, -gap, step), gap)
    term = Formula("add", times(x, cos), times(times(swapped, constant(_SIGNS)), sin))
    return native.reshape(b, native.evaluate(b, term, shape, out.dtype, order), out.shape)


# x * cos + concatenate([-second half of x, first half of x]) * sin, along the last axis.
ROTARY = Op(
    "rotary",
    _infer,
    expand=_expand,
    native=_native,
    samples=[Sample((2,), (2,), (2,)), Sample((2, 3, 9, 20), (2, 1, 9, 20), (9, 20))],
    tolerance=Tolerance(ulps=2, scaled=True),
)
