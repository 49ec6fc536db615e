"""Formulas for the common NumPy ufuncs that are not operators of their own."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from onednn_ops.backends.native.formula import Formula, Term, keep_nan, less, select
from onednn_ops.base.dtypes import BOOL
from onednn_ops.base.errors import Refusal
from onednn_ops.runtime.tensor import Tensor

Formulas = dict[np.ufunc, Callable[..., Term]]


def _truth(x: Term) -> Term:
    is_bool = isinstance(x, Tensor) and x.dtype == BOOL
    return x if is_bool else Formula("not_equal", x, 0.0)


def _invert(x: Tensor) -> Term:
    return Formula("bitwise_xor", x, 1.0 if x.dtype == BOOL else -1.0)


def _opcodes(*ufuncs: np.ufunc) -> Formulas:
    return {ufunc: partial(Formula, ufunc.__name__) for ufunc in ufuncs}


_EITHER: Formulas = {
    np.logical_and: lambda x, y: select(x, _truth(y), 0.0),
    np.logical_or: lambda x, y: select(x, 1.0, _truth(y)),
    np.logical_xor: lambda x, y: Formula("not_equal", _truth(x), _truth(y)),
    np.logical_not: lambda x: Formula("equal", x, 0.0),
    np.sign: lambda x: keep_nan(x, Formula("subtract", less(0.0, x), less(x, 0.0))),
    np.isnan: lambda x: Formula("not_equal", x, x),
}
ON_FLOATS: Formulas = {
    **_EITHER,
    **_opcodes(np.floor, np.ceil, np.rint),
    np.trunc: lambda x: select(less(x, 0.0), Formula("ceil", x), Formula("floor", x)),
    np.isinf: lambda x: Formula("equal", Formula("abs", x), math.inf),
    np.isfinite: lambda x: less(Formula("abs", x), math.inf),
    # Floats have no bitwise functions, so here the operands are booleans.
    np.bitwise_and: _EITHER[np.logical_and],
    np.bitwise_or: _EITHER[np.logical_or],
    np.bitwise_xor: _EITHER[np.logical_xor],
    np.invert: _EITHER[np.logical_not],
}
ON_INTEGERS: Formulas = {
    **_EITHER,
    **_opcodes(np.floor_divide, np.remainder, np.fmod),
    **_opcodes(np.bitwise_and, np.bitwise_or, np.bitwise_xor),
    np.invert: _invert,
}


def formula(formulas: Formulas, *terms: Term, ufunc: np.ufunc) -> Term:
    if ufunc not in formulas:
        raise Refusal(f"{ufunc.__name__} has no kernel for these dtypes")
    return formulas[ufunc](*terms)
