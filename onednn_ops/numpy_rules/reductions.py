"""Reductions, searches and running sums."""

import math
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import BOOL, F32, F64, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import Dim, Size
from onednn_ops.base.spec import Axes, normalize_axes
from onednn_ops.core.op import Op
from onednn_ops.numpy_rules import payoffs
from onednn_ops.numpy_rules.elementwise import cast
from onednn_ops.numpy_rules.rule import NEVER, Function, Payoff, Rule, as_array, as_ints
from onednn_ops.ops.arithmetic import DIVIDE, MULTIPLY, SQRT, SUBTRACT
from onednn_ops.ops.products import CUMPROD
from onednn_ops.ops.reductions import ARGMAX, ARGMIN, CUMSUM, MAX, MEAN, MIN, SUM, accumulated
from onednn_ops.ops.sizes import as_values
from onednn_ops.ops.views import RESHAPE

LONG_ROW = 512


def _axes(axis: Any) -> Axes:
    return None if axis is None else as_ints(axis) if isinstance(axis, tuple) else as_ints(axis)[0]


def _reduction(op: Function, default: int | None = None) -> Function:
    def translation(a: Any, axis: Any = default, *, keepdims: bool = False) -> Any:
        return op(as_array(a), axis=_axes(axis), keepdims=bool(keepdims))

    return translation


def _ends_a_chain(a: Any) -> bool:
    return bool((node := getattr(a, "node", None)) and node.op.formula)


def _logical(op: Function) -> Function:
    def translation(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        if not a.size or not _ends_a_chain(a):
            raise Refusal("NumPy stops at the first item that settles it")
        return op(cast(a, BOOL), axis=_axes(axis), keepdims=bool(keepdims))

    return translation


def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if axis is None and not _ends_a_chain(a):
        raise Refusal("NumPy counts a stored array faster")
    return SUM(cast(a, BOOL), axis=_axes(axis), keepdims=bool(keepdims))


def as_number(n: Dim, dtype: DType) -> Any:
    """A size, as an operand."""
    return cast(as_values(n), dtype) if type(n) is Size else n


def _var(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    axis = _axes(axis)
    count = math.prod(a.shape[i] for i in normalize_axes(axis, a.ndim))
    if a.dtype not in (F32, F64) or type(ddof) is not int or count <= ddof:
        raise Refusal("a variance that is not of plain floats")
    centred = SUBTRACT(a, MEAN(a, axis=axis, keepdims=True))
    total = (SUM if ddof else MEAN)(MULTIPLY(centred, centred), axis=axis, keepdims=bool(keepdims))
    return DIVIDE(total, as_number(count - ddof, a.dtype)) if ddof else total


def _std(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return SQRT(_var(a, axis, ddof=ddof, keepdims=keepdims))


def _norm(x: Any, *, axis: Any = None, keepdims: bool = False) -> Any:
    if x.dtype not in (F32, F64):
        raise Refusal("a norm that is not of plain floats")
    return SQRT(SUM(MULTIPLY(x, x), axis=_axes(axis), keepdims=bool(keepdims)))


def _search(op: Function) -> Function:
    def translation(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        along_rows = axis is None or not a.ndim or as_ints(axis)[0] % a.ndim == a.ndim - 1
        length = a.shape[-1] if axis is not None and a.ndim else a.size
        if along_rows and not _ends_a_chain(a) and length > LONG_ROW:
            raise Refusal("NumPy searches long rows faster")
        if axis is not None and a.ndim:
            return op(a, axis=as_ints(axis)[0], keepdims=bool(keepdims))
        place = op(RESHAPE(a, shape=(-1,)), axis=0, keepdims=False)
        return RESHAPE(place, shape=(1,) * a.ndim) if keepdims else place

    return translation


def _running(op: Op) -> Function:
    def translation(a: Any, axis: Any = None) -> Any:
        if a.dtype.kind == "V":
            raise Refusal("NumPy accumulates this in bf16")
        return accumulated(op, a, None if axis is None else as_ints(axis)[0])

    return translation


def _payoff(least: int, names: str, wins: Function = payoffs.reduced, **rest: Any) -> Payoff:
    return Payoff(
        1, least, wins, names.split(), frozenset(names.split()) - {"dtype", "out"}, **rest
    )


# ml_dtypes would accumulate in bf16.
_SUMMED = _payoff(1 << 19, "axis dtype out keepdims", dtypes=payoffs.NUMBERS, bf16_in_numpy=0)
_SPREAD = _payoff(NEVER, "axis dtype out ddof keepdims", bf16_in_numpy=0)
_EXTREME = _payoff(
    1 << 19,
    "axis out keepdims",
    payoffs.extreme,
    dtypes=payoffs.FLOATS,
    promising=payoffs.short_rows,
)

Rule(np.sum, _reduction(SUM), method=True, total=True, payoff=_SUMMED)
Rule(np.mean, _reduction(MEAN), method=True, total=True, payoff=_SUMMED)
Rule(np.max, _reduction(MAX), method=True, total=True, payoff=_EXTREME)
Rule(np.min, _reduction(MIN), method=True, total=True, payoff=_EXTREME)
Rule(np.amax, _reduction(MAX), total=True, payoff=_EXTREME)
Rule(np.amin, _reduction(MIN), total=True, payoff=_EXTREME)
Rule(np.add.reduce, _reduction(SUM, 0), total=True)
Rule(np.maximum.reduce, _reduction(MAX, 0), total=True)
Rule(np.minimum.reduce, _reduction(MIN, 0), total=True)
Rule(np.any, _logical(MAX), method=True, total=True)
Rule(np.all, _logical(MIN), method=True, total=True)
Rule(np.count_nonzero, _count_nonzero, total=True)
Rule(np.var, _var, method=True, total=True, payoff=_SPREAD)
Rule(np.std, _std, method=True, total=True, payoff=_SPREAD)
Rule(np.linalg.norm, _norm)
Rule(np.argmax, _search(ARGMAX), method=True, total=True)
Rule(np.argmin, _search(ARGMIN), method=True, total=True)
Rule(np.cumsum, _running(CUMSUM), method=True, total=True)
Rule(np.cumprod, _running(CUMPROD), method=True, total=True)
