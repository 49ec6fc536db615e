"""Scaled dot-product attention, which the compiler finds in graphs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from onednn_ops.backends import native, onednn
from onednn_ops.backends.native.formula import Formula, Term, select, times
from onednn_ops.base.dtypes import F32, Array
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Axes, Spec, broadcast_shapes, normalize_axes
from onednn_ops.core import table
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


def _onednn(
    b: Builder,
    out: Spec,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    zero_nan: bool,
    replaces: bool = False,
    q_scale: float = 1.0,
    k_scale: float = 1.0,
) -> Tensor:
    """oneDNN's two products. Its softmax would need more passes to guard it than ours takes."""
    q, k = (
        x if by == 1 else native.evaluate(b, times(x, by), x.shape, F32, range(x.ndim))
        for x, by in ((q, q_scale), (k, k_scale))
    )
    scores = onednn.matmul(b, q, k, MATMUL.spec(q, k).shape, F32)
    term: Term = scores if scale == 1 else times(scores, scale)
    if mask:
        term = select(mask, mask, term) if replaces else Formula("add", term, mask)
    if term is not scores:
        native.evaluate_into(b, scores, term)
    rows = scores.dense_as(scores.size // scores.shape[-1], scores.shape[-1])
    native.by_rows(b, "softmax", rows, rows, {"zero_nan": zero_nan})
    return onednn.matmul(b, scores, v, out.shape, out.dtype)


def _lower(
    backend: Callable[..., Tensor],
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
    return backend(b, out, q, k, v, mask, **attrs)


_PLAIN: dict[str, Any] = {"scale": 0.1, "axis": -1, "zero_nan": False}

# softmax((q * q_scale) @ (k * k_scale) * scale + mask) @ v, where k is already transposed. The
# scales stay apart, since each may be what keeps the product in range. With `zero_nan`, a row
# whose softmax is NaN counts as zeros. A mask that `replaces` stands in for the scores where it is
# not 0.
ATTENTION = Op(
    "attention",
    _infer,
    expand=_expand,
    native=partial(_lower, native.products.attention),
    onednn=partial(_lower, _onednn),
    auto=table.ATTENTION,
    samples=[
        Sample((1, 4), (4, 1), (1, 3), None, **_PLAIN),
        Sample((2, 3, 70, 8), (2, 3, 8, 37), (2, 3, 37, 20), (2, 1, 1, 37), **_PLAIN),
        Sample((2, 9, 32), (32, 9), (9, 32), (9, 9), **_PLAIN | {"zero_nan": True}),
        Sample((9, 8), (8, 9), (9, 8), np.tri(9, dtype=bool), **_PLAIN | {"replaces": True}),
    ],
    tolerance=Tolerance(ulps=32, scaled=True),
)
