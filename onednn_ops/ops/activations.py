"""Activations and transcendental functions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onednn_ops.backends.native.formula import Formula, Term, less, select, times
from onednn_ops.base.dtypes import Array
from onednn_ops.base.spec import as_float
from onednn_ops.core import table
from onednn_ops.core.op import Op, Tolerance
from onednn_ops.core.table import COSTLY
from onednn_ops.ops.arithmetic import ADD, DIVIDE, MINIMUM, MULTIPLY, product
from onednn_ops.ops.elementwise import in_float64, is_plain, unary, when_plain
from onednn_ops.ops.logic import LESS, LESS_EQUAL, MASK, NOT_EQUAL

ACCURATE = Tolerance(ulps=8, absolute=1e-35)
# gelu and silu fall to zero by cancellation or underflow, so their tails are judged absolutely.
TAILED = Tolerance(ulps=8, absolute=1e-6)


def relu(x: Any, *, out: Array | None = None) -> Array:
    """max(x, 0), keeping NaN."""
    return RELU.call(x, out=out)


RELU = unary(
    "relu",
    lambda x: np.maximum(x, 0),
    "relu",
    auto=when_plain,
    tiny=2048,
    grad=(lambda g, y, x: MASK(g, NOT_EQUAL(y, 0)),),
)


def _by_sign(x: Array, positive: Array, other: Array) -> Array:
    return ADD(MASK(positive, LESS(0, x)), MASK(other, LESS_EQUAL(x, 0)))


def _bell(x: Array, width: float, height: float) -> Array:
    return MULTIPLY(EXP(product(x, x, -1 / width)), height)


def _logistic_slope(x: Array) -> Array:
    """y * (1 - y) would lose the upper tail, and more where y was rounded to bf16."""
    return MULTIPLY(SIGMOID(x), SIGMOID(MULTIPLY(x, -1)))


def leaky_relu(x: Any, alpha: float = 0.01, *, out: Array | None = None) -> Array:
    """x where it is positive, alpha * x elsewhere."""
    return LEAKY_RELU.call(x, alpha=as_float("leaky_relu", "alpha", alpha), out=out)


LEAKY_RELU = unary(
    "leaky_relu",
    in_float64(lambda x, alpha: np.where(x > 0, x, alpha * x)),
    lambda alpha: ("relu", alpha, 0.0),
    formula=lambda x, alpha: Formula("leaky_relu", x, alpha),
    grad=(lambda g, y, x, alpha: _by_sign(x, g, MULTIPLY(g, alpha)),),
    auto=lambda b, x, alpha: (
        table.PLAIN_ARITHMETIC if is_plain(x, least=COSTLY) else table.FORMULAS
    ),
    variants=({"alpha": 0.1},),
    tolerance=Tolerance(ulps=1.5),
)


def elu(x: Any, alpha: float = 1.0, *, out: Array | None = None) -> Array:
    """x where it is positive, alpha * (exp(x) - 1) elsewhere."""
    return ELU.call(x, alpha=as_float("elu", "alpha", alpha), out=out)


ELU = unary(
    "elu",
    in_float64(lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x))),
    lambda alpha: ("elu", alpha, 0.0),
    formula=lambda x, alpha: select(less(0.0, x), x, times(Formula("expm1", x), alpha)),
    grad=(lambda g, y, x, alpha: _by_sign(x, g, product(g, EXP(MINIMUM(x, 0)), alpha)),),
    variants=({"alpha": 1.5},),
    tolerance=ACCURATE,
    onednn_tolerance=TAILED,
)


def _each(function: Callable[[float], float], x: Array) -> Array:
    """NumPy has no erf, and the C library's is exact to fp64."""
    return np.fromiter(map(function, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def erf(x: Any, *, out: Array | None = None) -> Array:
    """The error function."""
    return ERF.call(x, out=out)


ERF = unary(
    "erf",
    in_float64(lambda x: _each(math.erf, x)),
    others_from=0,
    grad=(lambda g, y, x: MULTIPLY(g, _bell(x, 1, 2 / math.sqrt(math.pi))),),
    tolerance=ACCURATE,
)


def gelu(x: Any, approximate: str = "none", *, out: Array | None = None) -> Array:
    """x times the normal distribution function of x; approximate="tanh" gives the tanh form."""
    if type(approximate) is not str or approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    return GELU.call(x, approximate=approximate, out=out)


def _gelu(x: Array, approximate: str, cancels: bool = False) -> Array:
    if approximate == "tanh":
        share = 1 / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)))
    else:
        share = 0.5 * _each(math.erfc, x * -math.sqrt(0.5))
    return x * (np.where(x < -8.5, 0, share) if cancels else share)


def _gelu_formula(x: Term, approximate: str, cancels: bool = False) -> Term:
    return Formula("cancelling_" * cancels + ("gelu_tanh" if approximate == "tanh" else "gelu"), x)


def _gelu_grad(g: Array, y: Array, x: Array, approximate: str, cancels: bool = False) -> Array:
    if approximate == "tanh":
        scale, squared = math.sqrt(8 / math.pi), MULTIPLY(x, x)
        inner, slope = (ADD(MULTIPLY(squared, n * 0.044715 * scale), scale) for n in (1, 3))
        u = MULTIPLY(x, inner)
        return MULTIPLY(g, ADD(SIGMOID(u), product(_logistic_slope(u), x, slope)))
    below = ADD(MULTIPLY(ERF(MULTIPLY(x, math.sqrt(0.5))), 0.5), 0.5)
    return MULTIPLY(g, ADD(below, MULTIPLY(x, _bell(x, 2, 1 / math.sqrt(2 * math.pi)))))


# Models define it by 1 + erf or 1 + tanh, which `cancels` to zero below -8.5 in float64 too. Its
# true tail runs through the denormals, which an Intel CPU takes over ten times as long to multiply.
GELU = unary(
    "gelu",
    in_float64(_gelu),
    lambda approximate, **_: ("gelu_tanh" if approximate == "tanh" else "gelu_erf", 0.0, 0.0),
    formula=_gelu_formula,
    grad=(_gelu_grad,),
    variants=tuple(
        {"approximate": form, **tail}
        for tail in ({}, {"cancels": True})
        for form in ("none", "tanh")
    ),
    tolerance=TAILED,
)


def silu(x: Any, *, out: Array | None = None) -> Array:
    """x * sigmoid(x)."""
    return SILU.call(x, out=out)


SILU = unary(
    "silu",
    in_float64(lambda x: x / (1 + np.exp(-x))),
    lambda: ("swish", 1.0, 0.0),
    grad=(lambda g, y, x: MULTIPLY(g, ADD(SIGMOID(x), MULTIPLY(x, _logistic_slope(x)))),),
    tolerance=TAILED,
)


# x * clip((x + offset) * slope, 0, 1), which the compiler makes of the ways that models spell it.
HARD_SWISH = unary(
    "hard_swish",
    in_float64(lambda x, offset, slope: x * np.clip((x + offset) * slope, 0, 1)),
    lambda offset, slope: ("hardswish", slope, offset * slope),
    formula=lambda x, offset, slope: Formula("hard_swish", x, offset, slope),
    variants=({"offset": 3.0, "slope": 1 / 6}, {"offset": 2.5, "slope": 0.2}),
    tolerance=TAILED,
)


def sigmoid(x: Any, *, out: Array | None = None) -> Array:
    """1 / (1 + exp(-x))."""
    return SIGMOID.call(x, out=out)


SIGMOID: Op = unary(
    "sigmoid",
    in_float64(lambda x: 1 / (1 + np.exp(-x))),
    "logistic",
    others_from=0,
    grad=(lambda g, y, x: MULTIPLY(g, _logistic_slope(x)),),
    tolerance=ACCURATE,
)


def softplus(x: Any, *, out: Array | None = None) -> Array:
    """log(1 + exp(x))."""
    return SOFTPLUS.call(x, out=out)


SOFTPLUS = unary(
    "softplus",
    in_float64(lambda x: np.logaddexp(0, x)),
    lambda: ("soft_relu", 1.0, 0.0),
    grad=(lambda g, y, x: MULTIPLY(g, SIGMOID(x)),),
    tolerance=ACCURATE,
)


def tanh(x: Any, *, out: Array | None = None) -> Array:
    """The hyperbolic tangent."""
    return TANH.call(x, out=out)


TANH = unary(
    "tanh",
    np.tanh,
    "tanh",
    tiny=1024,
    others_from=COSTLY,
    grad=(lambda g, y, x: product(g, _logistic_slope(ADD(x, x)), 4),),
    tolerance=ACCURATE,
)


def exp(x: Any, *, out: Array | None = None) -> Array:
    """e to the power of x."""
    return EXP.call(x, out=out)


EXP: Op = unary(
    "exp",
    np.exp,
    "exp",
    tiny=2048,
    others_from=COSTLY,
    grad=(lambda g, y, x: MULTIPLY(g, y),),
    tolerance=ACCURATE,
)


def log(x: Any, *, out: Array | None = None) -> Array:
    """The natural logarithm."""
    return LOG.call(x, out=out)


LOG = unary(
    "log",
    np.log,
    "log",
    grad=(lambda g, y, x: DIVIDE(g, x),),
    positive=True,
    tiny=2048,
    others_from=COSTLY,
    tolerance=ACCURATE,
    onednn_tolerance=Tolerance(ulps=8, absolute=4e-6),
)
