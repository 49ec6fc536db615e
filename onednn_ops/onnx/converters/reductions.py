"""Reductions, softmax and scans along an axis."""

from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onednn_ops.base.dtypes import F32, F64, Array, is_float
from onednn_ops.base.spec import Axes, Spec, Trailing
from onednn_ops.core.op import Op
from onednn_ops.onnx.converters.padding import padded_along
from onednn_ops.onnx.converters.registry import (
    Given,
    cast,
    converter,
    counting,
    fixed_ints,
    from_end,
    in_fp32,
    reshape,
    single,
)
from onednn_ops.onnx.converters.shapes import flatten
from onednn_ops.ops.activations import EXP, LOG
from onednn_ops.ops.arithmetic import ABS, ADD, DIVIDE, LOG1P, MULTIPLY, NEGATIVE, SQRT, SUBTRACT
from onednn_ops.ops.logic import EQUAL, LESS, LESS_EQUAL, MASK, WHERE
from onednn_ops.ops.normalization import LOG_SOFTMAX, SOFTMAX
from onednn_ops.ops.products import CUMPROD, PRODUCT
from onednn_ops.ops.reductions import ARGMAX, ARGMIN, CUMSUM, MAX, MEAN, MIN, SUM
from onednn_ops.ops.sizes import as_values
from onednn_ops.ops.views import BROADCAST, RESHAPE, cut

NEARLY_CERTAIN = -0.1  # as a logarithm


def _extreme(x: Array, largest: bool, axis: Axes, keepdims: bool) -> Array:
    how = {"axis": axis, "keepdims": keepdims}
    if x.size:
        return (MAX if largest else MIN)(x, **how)
    if x.dtype.kind in "iu":
        empty: float = np.iinfo(x.dtype).min if largest else np.iinfo(x.dtype).max
    else:
        empty = not largest if x.dtype.kind == "b" else -np.inf if largest else np.inf
    return BROADCAST(np.array(empty, x.dtype), shape=SUM.spec(Spec(x.shape, F32), **how).shape)


def _real(x: Array) -> Array:
    return x if is_float(x.dtype) else cast(x, F64)


def _log_sum_exp(x: Array, axis: Axes, keepdims: bool) -> Array:
    top = _extreme(_real(x), True, axis=axis, keepdims=True)
    top = MASK(top, LESS(ABS(top), np.inf))
    total = SUM(EXP(SUBTRACT(x, top)), axis=axis, keepdims=keepdims)
    return ADD(LOG(total), RESHAPE(top, shape=total.shape))


REDUCTIONS: dict[str, Callable[..., Array]] = {
    "Sum": SUM,
    "Mean": MEAN,
    "Max": lambda x, **how: _extreme(x, True, **how),
    "Min": lambda x, **how: _extreme(x, False, **how),
    "Prod": PRODUCT,
    "L1": lambda x, **how: SUM(ABS(x), **how),
    "L2": lambda x, **how: SQRT(SUM(MULTIPLY(x, x), **how)),
    "SumSquare": lambda x, **how: SUM(MULTIPLY(x, x), **how),
    "LogSum": lambda x, **how: LOG(SUM(x, **how)),
    "LogSumExp": _log_sum_exp,
}


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    @in_fp32
    def code(
        x: Array, axes: Given | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Array:
        chosen = () if axes is None else tuple({from_end(x, a): 0 for a in fixed_ints(axes)})
        axis = chosen[0] if len(chosen) == 1 else chosen or (() if noop_with_empty_axes else None)
        y = function(x, axis=axis, keepdims=bool(keepdims))
        return y if is_float(x.dtype) else cast(y, x.dtype)

    return code


def _reversed(x: Array, axis: int) -> Array:
    return cut(x, normalize_axis_index(axis, x.ndim), None, None, -1)


def _arg_extreme(largest: bool) -> Callable[..., Array]:
    def code(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        search = ARGMAX if largest else ARGMIN
        if not select_last_index:
            return search(x, axis=axis, keepdims=bool(keepdims))
        from_last = search(_reversed(x, axis), axis=axis, keepdims=bool(keepdims))
        return SUBTRACT(as_values(x.shape[axis] - 1), from_last)

    return code


def _cumulative(op: Op, identity: int) -> Callable[..., Array]:
    @in_fp32
    def code(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
        along = int(single(axis))
        y = op(_reversed(x, along) if reverse else x, axis=along)
        if exclusive:
            y = cut(padded_along(y, along, (1, 0), identity), along, 0, -1)
        return _reversed(y, along) if reverse else y

    return code


def _log_of_rest(share: Array) -> Array:
    """log(1 - share) for a share up to 0.1: in fp32, by the series of -2 atanh."""
    s = DIVIDE(share, SUBTRACT(2.0, share))
    square = MULTIPLY(s, s)
    return s * (((-2 / 7 * square - 2 / 5) * square - 2 / 3) * square - 2)


@in_fp32
def _log_softmax(x: Array, axis: Axes) -> Array:
    """Where one class is all but certain, the others' chances give its logarithm more exactly."""
    y = LOG_SOFTMAX(x, axis=axis)
    others = SUM(MASK(EXP(y), LESS(y, NEARLY_CERTAIN)), axis=axis, keepdims=True)
    certain = _log_of_rest(others) if x.dtype == F32 else LOG1P(NEGATIVE(others))
    return WHERE(LESS_EQUAL(NEARLY_CERTAIN, y), certain, y)


def _hardmax(x: Array, axis: int | Trailing) -> Array:
    if not x.size:
        return x
    if isinstance(axis, Trailing):
        return reshape(_hardmax(flatten(x, axis=axis.start), -1), *x.shape)
    axis = normalize_axis_index(axis, x.ndim)
    places = counting(x.shape[axis], x.ndim - axis - 1)
    return cast(EQUAL(ARGMAX(x, axis=axis, keepdims=True), places), x.dtype)


def _declare_softmax(name: str, function: Callable[..., Array]) -> None:
    converter(name)(lambda x, axis=1: function(x, axis=trailing(x, axis)))
    converter(name, since=13)(lambda x, axis=-1: function(x, axis=from_end(x, axis)))


def trailing(x: Array, axis: int) -> Axes:
    return -1 if from_end(x, axis) == -1 else Trailing(axis)


for _name, _function in REDUCTIONS.items():
    converter(f"Reduce{_name}")(_reduction(_function))
converter("ArgMax")(_arg_extreme(largest=True))
converter("ArgMin")(_arg_extreme(largest=False))
converter("CumSum")(_cumulative(CUMSUM, 0))
converter("CumProd")(_cumulative(CUMPROD, 1))
_declare_softmax("Softmax", SOFTMAX)
_declare_softmax("LogSoftmax", _log_softmax)
_declare_softmax("Hardmax", _hardmax)


def lp_norm(x: Array, p: int, total: Callable[[Array], Array]) -> Array:
    if p == 2:
        return SQRT(total(MULTIPLY(x, x)))
    return total(ABS(x)) if p == 1 else total(ABS(x) ** p) ** (1 / p)


@converter("LpNormalization")
@in_fp32
def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    norm = lp_norm(x, p, lambda terms: SUM(terms, axis=axis, keepdims=True))
    return WHERE(norm == 0, 0.0, DIVIDE(x, norm))
