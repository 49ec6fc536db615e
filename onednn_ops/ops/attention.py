"""Scaled dot-product attention, which the compiler finds in graphs."""

from typing import Any

import numpy as np

from onednn_ops.backends import native
from onednn_ops.base.dtypes import Array
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Axes, Spec, broadcast_shapes, normalize_axes
from onednn_ops.core.op import Op, Sample, Tolerance
from onednn_ops.ops.arithmetic import ADD, MULTIPLY
from onednn_ops.ops.logic import EQUAL, MASK, WHERE
from onednn_ops.ops.matmul import MATMUL
from onednn_ops.ops.normalization import SOFTMAX
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


def _expand(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    scale: float,
    axis: Axes,
    zero_nan: bool,
    replaces: bool = False,
    q_scale: float = 1.0,
    k_scale: float = 1.0,
) -> Array:
    q, k = (x if by == 1 else MULTIPLY(x, by) for x, by in ((q, q_scale), (k, k_scale)))
    scores = MULTIPLY(MATMUL(q, k), scale)
    if mask is not None:
        scores = WHERE(EQUAL(mask, 0), scores, mask) if replaces else ADD(scores, mask)
    weights = SOFTMAX(scores, axis=axis)
    return MATMUL(MASK(weights, EQUAL(weights, weights)) if zero_nan else weights, v)


def _infer(q: Spec, k: Spec, v: Spec, mask: Spec | None, axis: Axes, **attrs: object) -> Spec:
    scores = MATMUL.spec(q, k)
    return MATMUL.spec(SOFTMAX.spec(ADD.spec(scores, mask) if mask else scores, axis=axis), v)


def _native(
    b: Builder,
    out: Spec,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    axis: Axes,
    **attrs: Any,
) -> Tensor:
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise Refusal("an operand is a vector")
    scores = (*broadcast_shapes(q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-1])
    if normalize_axes(axis, len(scores)) != (len(scores) - 1,):
        raise Refusal("the softmax is not over the keys")
    if mask and broadcast_shapes(scores, mask.shape) != scores:
        raise Refusal("the mask has more items than the scores")
    return native.products.attention(b, out, q, k, v, mask, **attrs)


_PLAIN: dict[str, Any] = {"scale": 0.1, "axis": -1, "zero_nan": False}

# softmax((q * q_scale) @ (k * k_scale) * scale + mask) @ v, where k is already transposed. The
# scales stay apart, since each may be what keeps the product in range. With `zero_nan`, a row
# whose softmax is NaN counts as zeros. A mask that `replaces` stands in for the scores where it is
# not 0.
ATTENTION = Op(
    "attention",
    _infer,
    expand=_expand,
    native=_native,
    auto=("native",),
    samples=[
        Sample((1, 4), (4, 1), (1, 3), None, **_PLAIN),
        Sample((2, 3, 70, 8), (2, 3, 8, 37), (2, 3, 37, 20), (2, 1, 1, 37), **_PLAIN),
        Sample((2, 9, 32), (32, 9), (9, 32), (9, 9), **_PLAIN | {"zero_nan": True}),
        Sample((9, 8), (8, 9), (9, 8), np.tri(9, dtype=bool), **_PLAIN | {"replaces": True}),
    ],
    tolerance=Tolerance(ulps=32, scaled=True),
)
