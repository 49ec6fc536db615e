"""Reductions, softmax and scans along an axis."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import F64, is_float
from onednn_ops.base.spec import Axes, Trailing
from onednn_ops.onnx.converters.registry import (
    cast,
    converter,
    fp16_in_fp32,
    from_end,
    in_fp32,
    ints,
)
from onednn_ops.ops.activations import EXP, LOG
from onednn_ops.ops.arithmetic import ABS, ADD, DIVIDE, MULTIPLY, SQRT, SUBTRACT
from onednn_ops.ops.logic import LESS, MASK, WHERE
from onednn_ops.ops.normalization import LOG_SOFTMAX, SOFTMAX
from onednn_ops.ops.reductions import MAX, MEAN, MIN, SUM
from onednn_ops.ops.views import RESHAPE


def _extreme(x: Any, largest: bool, **how: Any) -> Any:
    if x.size:
        return (MAX if largest else MIN)(x, **how)
    if x.dtype.kind in "iu":
        empty: Any = np.iinfo(x.dtype).min if largest else np.iinfo(x.dtype).max
    else:
        empty = not largest if x.dtype.kind == "b" else -np.inf if largest else np.inf
    return np.full(np.empty(x.shape).sum(**how).shape, empty, x.dtype)


def _real(x: Any) -> Any:
    return x if is_float(x.dtype) else cast(x, F64)


def _log_sum_exp(x: Any, axis: Axes, keepdims: bool) -> Any:
    top = _extreme(_real(x), True, axis=axis, keepdims=True)
    top = MASK(top, LESS(ABS(top), np.inf))
    total = SUM(EXP(SUBTRACT(x, top)), axis=axis, keepdims=keepdims)
    return ADD(LOG(total), RESHAPE(top, shape=total.shape))


REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Sum": SUM,
    "Mean": MEAN,
    "Max": lambda x, **how: _extreme(x, True, **how),
    "Min": lambda x, **how: _extreme(x, False, **how),
    "Prod": lambda x, **how: np.asarray(np.asarray(x).prod(**how)),
    "L1": lambda x, **how: SUM(ABS(x), **how),
    "L2": lambda x, **how: SQRT(SUM(MULTIPLY(x, x), **how)),
    "SumSquare": lambda x, **how: SUM(MULTIPLY(x, x), **how),
    "LogSum": lambda x, **how: LOG(SUM(x, **how)),
    "LogSumExp": _log_sum_exp,
}


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    @in_fp32
    def code(x: Any, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        chosen = () if axes is None else tuple({from_end(x, axis): 0 for axis in ints(axes)})
        axis = chosen[0] if len(chosen) == 1 else chosen or (() if noop_with_empty_axes else None)
        y = function(x, axis=axis, keepdims=bool(keepdims))
        return y if is_float(x.dtype) else cast(y, x.dtype)

    return code


def _arg_extreme(function: Callable[..., Any]) -> Callable[..., Any]:
    def code(x: Any, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        x = np.flip(np.asarray(x), axis) if select_last_index else np.asarray(x)
        found = function(x, axis, keepdims=bool(keepdims))
        return np.asarray(x.shape[axis] - 1 - found if select_last_index else found, np.int64)

    return code


def _cumulative(ufunc: np.ufunc) -> Callable[..., Any]:
    @in_fp32
    def code(x: Any, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Any:
        order = slice(None, None, -1 if reverse else 1)
        y = ufunc.accumulate(np.moveaxis(np.asarray(x), axis.item(), 0)[order], 0, x.dtype)
        if exclusive:
            y = np.concatenate([np.full_like(y[:1], ufunc.identity), y[:-1]])
        return np.moveaxis(y[order], 0, axis.item())

    return code


def _softmax(name: str, op: Callable[..., Any]) -> None:
    @converter(name)
    @fp16_in_fp32
    def over_trailing_axes(x: Any, *, axis: int = 1) -> Any:
        return op(x, axis=trailing(x, axis))

    @converter(name, since=13)
    @fp16_in_fp32
    def over_one_axis(x: Any, *, axis: int = -1) -> Any:
        return op(x, axis=from_end(x, axis))


def trailing(x: Any, axis: int) -> Axes:
    return -1 if from_end(x, axis) == -1 else Trailing(axis)


for _name, _function in REDUCTIONS.items():
    converter(f"Reduce{_name}")(_reduction(_function))
converter("ArgMax")(_arg_extreme(np.argmax))
converter("ArgMin")(_arg_extreme(np.argmin))
converter("CumSum")(_cumulative(np.add))
converter("CumProd")(_cumulative(np.multiply))
_softmax("Softmax", SOFTMAX)
_softmax("LogSoftmax", LOG_SOFTMAX)


def lp_norm(x: Any, p: int, total: Callable[[Any], Any]) -> Any:
    if p == 2:
        return SQRT(total(MULTIPLY(x, x)))
    return total(ABS(x)) if p == 1 else total(ABS(x) ** p) ** (1 / p)


@converter("LpNormalization")
@in_fp32
def lp_normalization(x: Any, *, axis: int = -1, p: int = 2) -> Any:
    norm = lp_norm(x, p, lambda terms: SUM(terms, axis=axis, keepdims=True))
    return WHERE(norm == 0, 0.0, DIVIDE(x, norm))
