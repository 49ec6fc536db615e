"""Ufuncs, and the other functions that work item by item."""

import operator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import is_float
from onednn_ops.base.errors import Refusal
from onednn_ops.numpy_rules import payoffs
from onednn_ops.numpy_rules.rule import NEVER, Function, Payoff, Rule, as_array, method
from onednn_ops.ops import activations, arithmetic, logic
from onednn_ops.ops.arithmetic import DIVIDE, MULTIPLY, POWER
from onednn_ops.ops.casts import astype
from onednn_ops.ops.elementwise import UFUNC


def _square(x: Any) -> Any:
    """NumPy squares booleans as integers, and has a loop of its own for complex numbers."""
    return UFUNC(x, ufunc=np.square) if x.dtype.kind in "bc" else MULTIPLY(x, x)


def power(x: Any, exponent: Any) -> Any:
    """Small whole powers become products, which fuse with their neighbours."""
    if type(exponent) in (int, float) and hasattr(x, "dtype") and is_float(x.dtype):
        if exponent in (2, 3, 4) and (exponent == 2 or x.dtype != np.float16):
            square = MULTIPLY(x, x)
            return square if exponent == 2 else MULTIPLY(square, x if exponent == 3 else square)
        if exponent == -1:
            return DIVIDE(1.0, x)
    return POWER(x, exponent)


def _operator_power(x: Any, exponent: Any) -> Any:
    """For where `x ** exponent` is not just numpy.power."""
    if x.dtype.kind != "c" or type(exponent) is not int or exponent != 2:
        raise Refusal("NumPy takes short cuts for some powers, and not for others")
    return _square(x)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return arithmetic.clip(
        as_array(a), min if a_min is None else a_min, max if a_max is None else a_max
    )


def cast(x: Any, dtype: Any) -> Any:
    """With no copy: an operator's result never changes."""
    if not hasattr(x, "shape") or isinstance(x, np.generic):
        return np.array(x, dtype)
    return x if x.dtype == dtype else astype(x, dtype)


def _outer(ufunc: np.ufunc, a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    return ufunc(a[(..., *[None] * b.ndim)], b)


def _of_floats(function: Function) -> Function:
    """SciPy would choose another dtype for anything else."""

    def translation(x: Any) -> Any:
        if x.dtype not in payoffs.FLOATS:
            raise Refusal(f"SciPy casts {x.dtype} in its own way")
        return function(x)

    return translation


def _ufunc(ufunc: np.ufunc, translation: Function, payoff: Payoff | None = None) -> None:
    Rule(ufunc, translation, elementwise=True, total=ufunc is not np.power, payoff=payoff)
    if ufunc.nin == 2:
        Rule(ufunc.outer, partial(_outer, ufunc), total=ufunc is not np.power)


def _streamed(arity: int) -> Payoff:
    return Payoff(arity, 1 << 20, payoffs.streamed, dtypes=payoffs.NUMBERS)


_COMPARED = Payoff(2, NEVER, payoffs.streamed)
_COSTLY = Payoff(1, 1 << 16, payoffs.costly, dtypes=payoffs.FLOATS, costly=True)
_PERIODIC = Payoff(1, 1 << 16, payoffs.dense, dtypes=(np.float64,), costly=True)

_ufunc(np.add, arithmetic.ADD, _streamed(2))
_ufunc(np.subtract, arithmetic.SUBTRACT, _streamed(2))
_ufunc(np.multiply, MULTIPLY, _streamed(2))
_ufunc(np.divide, DIVIDE, _streamed(2))
_ufunc(np.maximum, arithmetic.MAXIMUM, _streamed(2))
_ufunc(np.minimum, arithmetic.MINIMUM, _streamed(2))
_ufunc(np.negative, arithmetic.NEGATIVE, _streamed(1))
_ufunc(np.absolute, arithmetic.ABS, _streamed(1))
_ufunc(np.square, _square, _streamed(1))
_ufunc(np.sqrt, arithmetic.SQRT, _streamed(1))
_ufunc(np.power, power, Payoff(2, 1 << 19, payoffs.power, dtypes=payoffs.FLOATS))
_ufunc(np.less, logic.LESS, _COMPARED)
_ufunc(np.less_equal, logic.LESS_EQUAL, _COMPARED)
_ufunc(np.greater, logic.greater, _COMPARED)
_ufunc(np.greater_equal, logic.greater_equal, _COMPARED)
_ufunc(np.equal, logic.EQUAL, _COMPARED)
_ufunc(np.not_equal, logic.NOT_EQUAL, _COMPARED)
_ufunc(np.exp, activations.EXP, _COSTLY)
_ufunc(np.log, activations.LOG, _COSTLY)
_ufunc(np.tanh, activations.TANH, replace(_COSTLY, wins=payoffs.tanh))
_ufunc(np.sin, arithmetic.SIN, _PERIODIC)
_ufunc(np.cos, arithmetic.COS, _PERIODIC)
_ufunc(np.log1p, arithmetic.LOG1P)
_ufunc(np.expm1, arithmetic.EXPM1)
Rule("erf", _of_floats(activations.ERF), elementwise=True, total=True)
Rule("expit", _of_floats(activations.SIGMOID), elementwise=True, total=True)
Rule(operator.pow, _operator_power, elementwise=True)

Rule(
    np.clip,
    _clip,
    elementwise=True,
    total=True,
    payoff=Payoff(3, NEVER, payoffs.clip, bf16_in_numpy=0),
)
Rule(method("clip"), lambda a, min=None, max=None: _clip(a, min, max), elementwise=True, total=True)
Rule(
    np.where,
    lambda condition, x, y: logic.WHERE(condition, x, y),
    elementwise=True,
    total=True,
    payoff=Payoff(3, 1 << 18, payoffs.where, (), dtypes=payoffs.NUMBERS),
)
Rule(np.astype, lambda x, dtype: astype(x, dtype), may_share=True, total=True)
Rule(
    method("astype"),
    lambda x, dtype, order="K", casting="unsafe", subok=True, copy=True: cast(x, np.dtype(dtype)),
    may_share=True,
    total=True,
)


def any_ufunc(ufunc: np.ufunc, *args: Any, **kwargs: Any) -> Any:
    """One that has no rule of its own, as NumPy's loop inside ours. It has no gradient."""
    if kwargs or ufunc.signature or ufunc.nout > 1:
        raise Refusal("we have no such operator")
    return UFUNC(*args, ufunc=ufunc)
