"""Arithmetic with NumPy's broadcasting."""

from typing import Any

import numpy as np

from onednn_ops.backends import native, onednn
from onednn_ops.backends.formula import clamp, keep_nan
from onednn_ops.backends.plan import Builder
from onednn_ops.backends.tensor import Tensor
from onednn_ops.base.dtypes import Array
from onednn_ops.base.spec import Spec
from onednn_ops.core.op import Sample, Tolerance
from onednn_ops.ops.elementwise import binary, elementwise, onednn_when_plain, unary

ROUNDED = Tolerance(ulps=0.5)


def add(a: Any, b: Any, *, out: Array | None = None) -> Array:
    """a + b."""
    return ADD.call(a, b, out=out)


ADD = binary("add", np.add, "add", tolerance=ROUNDED)


def subtract(a: Any, b: Any, *, out: Array | None = None) -> Array:
    """a - b."""
    return SUBTRACT.call(a, b, out=out)


SUBTRACT = binary("subtract", np.subtract, "sub", tolerance=ROUNDED)


def multiply(a: Any, b: Any, *, out: Array | None = None) -> Array:
    """a * b."""
    return MULTIPLY.call(a, b, out=out)


MULTIPLY = binary("multiply", np.multiply, "mul", tolerance=ROUNDED)


def divide(a: Any, b: Any, *, out: Array | None = None) -> Array:
    """a / b."""
    return DIVIDE.call(a, b, out=out)


DIVIDE = binary("divide", np.divide, "div", tolerance=ROUNDED)


def maximum(a: Any, b: Any, *, out: Array | None = None) -> Array:
    """The larger of a and b; NaN if either is."""
    return MAXIMUM.call(a, b, out=out)


MAXIMUM = binary("maximum", np.maximum, "max", drops_nan=True)


def minimum(a: Any, b: Any, *, out: Array | None = None) -> Array:
    """The smaller of a and b; NaN if either is."""
    return MINIMUM.call(a, b, out=out)


MINIMUM = binary("minimum", np.minimum, "min", drops_nan=True)


def abs(x: Any, *, out: Array | None = None) -> Array:
    """The absolute value."""
    return ABS.call(x, out=out)


ABS = unary("abs", np.abs, "abs", tiny=8192)


def sqrt(x: Any, *, out: Array | None = None) -> Array:
    """The square root."""
    return SQRT.call(x, out=out)


SQRT = unary(
    "sqrt", np.sqrt, "sqrt", positive=True, tiny=4096, auto=onednn_when_plain, tolerance=ROUNDED
)


def clip(x: Any, min: Any = None, max: Any = None, *, out: Array | None = None) -> Array:
    """x limited to [min, max]. A bound may be an array, or None for no bound."""
    if min is None and max is None:
        return MAXIMUM(x, x, out=out)
    if min is None or max is None:
        return MINIMUM(x, max, out=out) if min is None else MAXIMUM(x, min, out=out)
    return CLIP.call(x, min, max, out=out)


def _clip_onednn(b: Builder, out: Spec, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    y = onednn.binary(b, onednn.binary(b, x, low, "max", out.shape), high, "min", out.shape)
    return native.evaluate(b, keep_nan(x, keep_nan(low, keep_nan(high, y))), out.shape, out.dtype)


CLIP = elementwise(
    "clip",
    lambda x, low, high: np.asarray(x).clip(low, high),
    clamp,
    onednn=_clip_onednn,
    tiny=2048,
    samples=[
        Sample((33, 67), -0.5, 1.0),
        Sample((9,), 1.0, -1.0),
        Sample((4, 300), (300,), (4, 1)),
    ],
)
