"""Sums, means, extremes and their places over axes, and running sums."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onednn_ops.backends import native, onednn
from onednn_ops.backends.native.formula import Formula, Fused, Term, within
from onednn_ops.base.dtypes import INT64, Array, widened
from onednn_ops.base.spec import Axes, Ints, Shape, Spec, Trailing, as_axes, normalize_axes
from onednn_ops.core import table
from onednn_ops.core.op import Op, Sample, Tolerance
from onednn_ops.core.reference import result_dtype
from onednn_ops.core.table import STREAMED
from onednn_ops.ops.arithmetic import DIVIDE
from onednn_ops.ops.casts import astype
from onednn_ops.ops.elementwise import when_large
from onednn_ops.ops.logic import EQUAL, MASK
from onednn_ops.ops.views import BROADCAST, INDEX, RESHAPE, along
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor

TINY = 512
SUMMED = Tolerance(ulps=32, scaled=True)
CASES: list[tuple[Ints, Axes]] = [
    ((), None),
    ((5, 1), 1),
    ((7, 33), -1),
    ((300, 19), 0),
    ((3, 9001), 1),
    ((4, 5, 6, 7), (0, 2)),
    ((4, 5, 6, 7), None),
]


def _kept(shape: Shape, axes: Ints) -> Shape:
    """The result's shape with `keepdims`."""
    return tuple(1 if a in axes else size for a, size in enumerate(shape))


def _spread(g: Array, x: Array, axis: Axes) -> Array:
    """The result's values at every item that went into them."""
    kept = _kept(x.shape, normalize_axes(axis, x.ndim))
    return BROADCAST(RESHAPE(g, shape=kept), shape=x.shape)


def _mean_grad(g: Array, y: Array, x: Array, axis: Axes, keepdims: bool) -> Array:
    return _spread(DIVIDE(g, x.size // y.size) if x.size else g, x, axis)


def _extreme_grad(g: Array, y: Array, x: Array, axis: Axes, keepdims: bool) -> Array:
    """Ties share it evenly."""
    chosen = EQUAL(x, _spread(y, x, axis))
    ties = SUM(MASK(np.ones((), g.dtype), chosen), axis=axis, keepdims=keepdims)
    return MASK(_spread(DIVIDE(g, ties), x, axis), chosen)


def first_operand(*specs: Spec, **attrs: object) -> int:
    return 0


def _on_sizes(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, axis, keepdims: function(x, normalize_axes(axis, x.ndim), keepdims=keepdims)


def _reduction(name: str, function: Callable[..., Array], opcode: str, **rest: Any) -> Op:
    def reference(x: Array, axis: Axes, keepdims: bool) -> Array:
        if type(axis) is Trailing:
            axis = normalize_axes(axis, x.ndim)
        if x.size > TINY and opcode == "add" and x.dtype.type is np.float32:
            # NumPy's own fp32 sums drift along any axis but the contiguous one.
            return function(x, axis, np.float64, keepdims=keepdims).astype(np.float32)
        return function(x, axis, keepdims=keepdims)

    def infer(x: Spec, axis: Axes, keepdims: bool) -> Spec:
        axes = normalize_axes(axis, x.ndim)
        if opcode != "add" and not all(x.shape[a] for a in axes):
            raise ValueError(f"an empty axis of shape {x.shape} has no {name}")
        sizes = enumerate(x.shape)
        shape = tuple(1 if a in axes else size for a, size in sizes if keepdims or a not in axes)
        return Spec(shape, result_dtype(reference, x, axis=None, keepdims=True))

    def finish(b: Builder, out: Spec, x: Spec, total: Term, axes: Ints) -> Tensor:
        kept = _kept(x.shape, axes)
        if name == "mean":
            count = native.as_term(b, math.prod(x.shape[a] for a in axes))
            total = within(widened(out.dtype), Formula("divide", total, count))
        return native.reshape(b, native.convert(b, total, kept, out.dtype), out.shape)

    def lower_native(
        b: Builder, out: Spec, x: Tensor | Fused, axis: Axes, keepdims: bool
    ) -> Tensor:
        axes = normalize_axes(axis, x.ndim)
        return finish(b, out, x, native.reduce(b, opcode, x, axes, out.dtype), axes)

    def lower_onednn(b: Builder, out: Spec, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
        axes = normalize_axes(axis, x.ndim)
        total = onednn.reduce(b, x, "sum" if opcode == "add" else name, axes)
        if opcode != "add":  # oneDNN's extremes drop NaN and never reach infinity
            native.guard(b, total, [x], native.FINITE, lambda: native.reduce(b, opcode, x, axes))
        return finish(b, out, x, total, axes)

    # Positive terms, because a sum that cancels has no relative accuracy to check.
    samples = [
        Sample(shape, axis=axis, keepdims=index % 2 == 1, positive=opcode == "add")
        for index, (shape, axis) in enumerate(CASES)
    ]
    return Op(
        name,
        infer,
        reference,
        on_sizes=None if name == "mean" else _on_sizes(function),
        arithmetic=None,
        auto=table.REDUCTIONS,
        others_from=STREAMED,
        fuses=first_operand,
        tiny=TINY,
        samples=samples,
        native=lower_native,
        onednn=lower_onednn,
        **rest,
    )


def sum(x: Any, axis: Any = None, keepdims: bool = False) -> Array:
    """The sum over an axis, several, or all."""
    return SUM.call(x, axis=as_axes("sum", axis), keepdims=bool(keepdims))


SUM = _reduction(
    "sum",
    np.add.reduce,
    "add",
    tolerance=SUMMED,
    grad=(lambda g, y, x, axis, keepdims: _spread(g, x, axis),),
)


def mean(x: Any, axis: Any = None, keepdims: bool = False) -> Array:
    """The mean over an axis, several, or all."""
    return MEAN.call(x, axis=as_axes("mean", axis), keepdims=bool(keepdims))


MEAN = _reduction("mean", np.ndarray.mean, "add", tolerance=SUMMED, grad=(_mean_grad,))


def max(x: Any, axis: Any = None, keepdims: bool = False) -> Array:
    """The largest value over an axis, several, or all; NaN if any is."""
    return MAX.call(x, axis=as_axes("max", axis), keepdims=bool(keepdims))


MAX = _reduction("max", np.maximum.reduce, "maximum", grad=(_extreme_grad,))


def min(x: Any, axis: Any = None, keepdims: bool = False) -> Array:
    """The smallest value over an axis, several, or all; NaN if any is."""
    return MIN.call(x, axis=as_axes("min", axis), keepdims=bool(keepdims))


MIN = _reduction("min", np.minimum.reduce, "minimum", grad=(_extreme_grad,))


def _argmax_spec(x: Spec, axis: int, keepdims: bool) -> Spec:
    axis = normalize_axis_index(axis, x.ndim)
    if not x.shape[axis]:
        raise ValueError(f"axis {axis} of shape {x.shape} is empty")
    return Spec((*x.shape[:axis], *[1] * keepdims, *x.shape[axis + 1 :]), INT64)


def _search(name: str, opcode: str) -> Op:
    """Where the first extreme is, or the first NaN."""

    def lower(b: Builder, out: Spec, x: Tensor | Fused, axis: int, keepdims: bool) -> Tensor:
        return native.reshape(b, native.search(b, opcode, x, axis % x.ndim), out.shape)

    return Op(
        name,
        _argmax_spec,
        lambda x, axis, keepdims: getattr(x, name)(axis, keepdims=keepdims).astype(
            INT64, copy=False
        ),
        native=lower,
        auto=table.NUMPY_FIRST,
        arithmetic=None,
        fuses=first_operand,
        samples=[
            Sample(shape, axis=axis, keepdims=index % 2 == 1)
            for index, (shape, axis) in enumerate(CASES)
            if type(axis) is int
        ],
    )


ARGMAX, ARGMIN = _search("argmax", "maximum"), _search("argmin", "minimum")


def accumulated(op: Op, x: Array, axis: int | None) -> Array:
    """A running sum or product as NumPy has it: in wide integers, and flat if there is no axis."""
    if x.dtype.kind in "biu" and (wide := np.empty(0, x.dtype).cumsum().dtype) != x.dtype:
        x = astype(x, wide)
    if axis is None or not x.ndim:
        x = RESHAPE(x, shape=(-1,))
    return op(x, axis=axis or 0)


def _cumsum_spec(x: Spec, axis: int) -> Spec:
    normalize_axis_index(axis, x.ndim)
    return Spec(x.shape, x.dtype)


def _cumsum_grad(g: Array, y: Array, x: Array, axis: int) -> Array:
    backwards = along(axis, (None, None, -1))
    return INDEX(CUMSUM(INDEX(g, key=backwards), axis=axis), key=backwards)


# Running sums in x's own dtype, added one at a time as NumPy's are.
CUMSUM: Op = Op(
    "cumsum",
    _cumsum_spec,
    lambda x, axis: np.add.accumulate(x, axis, x.dtype.newbyteorder("=")),
    native=lambda b, out, x, axis: native.cumsum(b, x, axis % x.ndim, out.dtype),
    auto=when_large,
    arithmetic=None,
    grad=(_cumsum_grad,),
    samples=[
        Sample(shape, axis=axis, positive=True)
        for shape, axis in [((1,), 0), ((7, 33), -1), ((40, 19), 0), ((3, 5, 2100), 1)]
    ],
    tolerance=SUMMED,
)
