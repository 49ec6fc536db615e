"""Arithmetic with NumPy's broadcasting."""

from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from onednn_ops.backends import native, onednn
from onednn_ops.backends.native.formula import Formula, Term, times
from onednn_ops.base.dtypes import Array
from onednn_ops.base.sizes import larger, smaller
from onednn_ops.base.spec import Spec
from onednn_ops.core.op import Op, Pullback, Sample, Tolerance
from onednn_ops.core.table import COSTLY
from onednn_ops.ops.elementwise import (
    binary,
    elementwise,
    unary,
    when_large,
    when_plain,
)
from onednn_ops.ops.logic import EQUAL, LESS, LESS_EQUAL, MASK, NOT_EQUAL
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor

ROUNDED = Tolerance(ulps=0.5)
FEW_ULPS = Tolerance(ulps=4)


def unchanged(g: Array, *rest: object, **attrs: object) -> Array:
    return g


def product(first: Array, *factors: Array | float) -> Array:
    return reduce(MULTIPLY, factors, first)


def _share(g: Array, low: Array, high: Array) -> Array:
    """g where low < high, and half of it in a tie."""
    return ADD(MASK(g, LESS(low, high)), MASK(MULTIPLY(g, 0.5), EQUAL(low, high)))


def add(a: Any, b: Any, *, out: Array | None = None) -> Array:
    """a + b."""
    return ADD.call(a, b, out=out)


ADD = binary("add", np.add, "add", auto=when_plain, tolerance=ROUNDED, grad=(unchanged, unchanged))


def subtract(a: Any, b: Any, *, out: Array | None = None) -> Array:
    """a - b."""
    return SUBTRACT.call(a, b, out=out)


SUBTRACT = binary(
    "subtract",
    np.subtract,
    "sub",
    auto=when_plain,
    tolerance=ROUNDED,
    grad=(unchanged, lambda g, y, a, b: MULTIPLY(g, -1)),
)


def multiply(a: Any, b: Any, *, out: Array | None = None) -> Array:
    """a * b."""
    return MULTIPLY.call(a, b, out=out)


MULTIPLY: Op = binary(
    "multiply",
    np.multiply,
    "mul",
    auto=when_plain,
    tolerance=ROUNDED,
    grad=(lambda g, y, a, b: MULTIPLY(g, b), lambda g, y, a, b: MULTIPLY(g, a)),
)


def divide(a: Any, b: Any, *, out: Array | None = None) -> Array:
    """a / b."""
    return DIVIDE.call(a, b, out=out)


DIVIDE: Op = binary(
    "divide",
    np.divide,
    "div",
    auto=when_plain,
    tolerance=ROUNDED,
    grad=(lambda g, y, a, b: DIVIDE(g, b), lambda g, y, a, b: product(g, DIVIDE(y, b), -1)),
)


def maximum(a: Any, b: Any, *, out: Array | None = None) -> Array:
    """The larger of a and b; NaN if either is."""
    return MAXIMUM.call(a, b, out=out)


MAXIMUM = binary(
    "maximum",
    np.maximum,
    "max",
    on_sizes=np.frompyfunc(larger, 2, 1),
    drops_nan=True,
    grad=(lambda g, y, a, b: _share(g, b, a), lambda g, y, a, b: _share(g, a, b)),
)


def minimum(a: Any, b: Any, *, out: Array | None = None) -> Array:
    """The smaller of a and b; NaN if either is."""
    return MINIMUM.call(a, b, out=out)


MINIMUM = binary(
    "minimum",
    np.minimum,
    "min",
    on_sizes=np.frompyfunc(smaller, 2, 1),
    drops_nan=True,
    grad=(lambda g, y, a, b: _share(g, a, b), lambda g, y, a, b: _share(g, b, a)),
)


def abs(x: Any, *, out: Array | None = None) -> Array:
    """The absolute value."""
    return ABS.call(x, out=out)


ABS = unary(
    "abs",
    np.abs,
    "abs",
    auto=when_plain,
    on_sizes=np.abs,
    tiny=8192,
    grad=(lambda g, y, x: SUBTRACT(MASK(g, LESS(0, x)), MASK(g, LESS(x, 0))),),
)


def sqrt(x: Any, *, out: Array | None = None) -> Array:
    """The square root."""
    return SQRT.call(x, out=out)


SQRT = unary(
    "sqrt",
    np.sqrt,
    "sqrt",
    positive=True,
    tiny=4096,
    auto=when_plain,
    grad=(lambda g, y, x: DIVIDE(g, ADD(y, y)),),
    tolerance=ROUNDED,
)


def clip(x: Any, min: Any = None, max: Any = None, *, out: Array | None = None) -> Array:
    """x limited to [min, max]. A bound may be an array, or None for no bound."""
    return CLIP.call(x, min, max, out=out)


def _clip(x: Array, low: Array | None, high: Array | None) -> Array:
    if low is not None:
        return np.asarray(x).clip(low, high)
    return np.array(x) if high is None else np.asarray(x).clip(None, high)


def _clip_formula(x: Term, low: Term | None, high: Term | None) -> Term:
    x = x if low is None else Formula("maximum", x, low)
    return x if high is None else Formula("minimum", x, high)


def _clip_onednn(
    b: Builder, out: Spec, x: Tensor, low: Tensor | None, high: Tensor | None
) -> Tensor:
    y = onednn.binary(b, x, low or x, "max", out.shape)[0]
    y = onednn.binary(b, y, high, "min", out.shape)[0] if high else y
    operands = [t for t in (x, low, high) if t]
    native.guard(b, y, operands, native.NOT_NAN, lambda: _clip_formula(x, low, high))
    return native.convert(b, y, out.shape, out.dtype)


@lru_cache(maxsize=64)
def _clip_between(*bounds: float | None) -> onednn.Function:
    """It has a spelling where its bounds are numbers, as they are at the end of a product."""
    low, high = (n if n is None else float(np.float32(n)) for n in bounds or (None, None))
    spelling = None if low is None or high is None or not low <= high else ("clip", low, high)
    return onednn.Function(
        lambda x: _clip_formula(x, low, high), spelling, lambda x: np.clip(x, low, high)
    )


def _clip_grad(
    i: int, g: Array, y: Array, x: Array, low: Array | None, high: Array | None
) -> Array:
    """As in PyTorch, x takes all of it where it equals a bound."""
    if i == 0:
        g = g if low is None else MASK(g, LESS_EQUAL(low, x))
        return g if high is None else MASK(g, LESS_EQUAL(x, high))
    if i == 1:
        g = MASK(g, LESS(x, low))
        return g if high is None else MASK(g, LESS_EQUAL(low, high))
    return MASK(g, LESS(high, x if low is None else MAXIMUM(x, low)))


CLIP = elementwise(
    "clip",
    _clip,
    _clip_formula,
    required=1,
    on_sizes=_clip,
    onednn=_clip_onednn,
    spelled=_clip_between,
    tiny=2048,
    grad=_clip_grad,
    samples=[
        Sample((33, 67), -0.5, 1.0),
        Sample((9,), 1.0, -1.0),
        Sample((9,), None, 0.5),
        Sample((4, 300), (300,), (4, 1)),
    ],
)

# Not exported: NumPy code that is traced needs them.
NEGATIVE = unary(
    "negative",
    np.negative,
    on_sizes=np.negative,
    formula=lambda x: Formula("negate", x),
    tiny=8192,
    grad=(lambda g, y, x: MULTIPLY(g, -1),),
)


def _costly(ufunc: np.ufunc, grad: Pullback, **rest: Any) -> Op:
    return unary(
        ufunc.__name__,
        ufunc,
        auto=when_large,
        tiny=8192,
        others_from=COSTLY,
        grad=(grad,),
        tolerance=FEW_ULPS,
        **rest,
    )


SIN = _costly(np.sin, lambda g, y, x: MULTIPLY(g, COS(x)), angles=(0,))
COS: Op = _costly(np.cos, lambda g, y, x: product(g, SIN(x), -1), angles=(0,))
# These two have no opcode, and call NumPy's loop.
LOG1P = _costly(np.log1p, lambda g, y, x: DIVIDE(g, ADD(x, 1)), formula=partial(Formula, np.log1p))
EXPM1 = _costly(
    np.expm1, lambda g, y, x: MULTIPLY(g, ADD(y, 1)), formula=partial(Formula, np.expm1)
)


def _log(x: Array | float) -> Array | float:
    """A Python number stays one, or it would promote an fp32 gradient to fp64."""
    return np.log(x) if hasattr(x, "dtype") else np.log(x).item()


def _power_formula(x: Term, p: Term) -> Term:
    """NumPy takes a lone exponent of 0.5 for a square root, which differs at -0 and -inf."""
    power, root = Formula("power", x, p), Formula("sqrt", x)
    if isinstance(p, int | float | np.floating):
        return {0.5: root, 2.0: times(x, x)}.get(float(p), power)
    return power


POWER: Op = elementwise(
    "power",
    np.power,
    _power_formula,
    others_from=COSTLY,
    auto=when_large,
    tiny=8192,
    grad=(
        lambda g, y, x, p: MASK(product(g, p, POWER(x, p - 1)), NOT_EQUAL(p, 0)),
        lambda g, y, x, p: MASK(product(g, y, _log(x)), NOT_EQUAL(x, 0)),
    ),
    samples=[Sample((33, 67), (67,), positive=True), *(Sample((9, 17), p) for p in (0.5, 3, -1.5))],
    tolerance=FEW_ULPS,
)
