"""Which of NumPy's functions we accelerate, and where that is clearly a gain.

A size is where the gain covers the planning that the first call at a shape pays for. Each test
takes `always`, for bf16 and forced devices, and then asks only whether the rule fits the call.
"""

import math
from typing import Any

import numpy as np

from onednn_ops.backends import threads
from onednn_ops.numpy._calls import Accelerated

ndarray = np.ndarray
LONG = 64  # along a shorter innermost axis, loops cost more than the arithmetic in them


def _dense(always: bool, *operands: Any) -> bool:
    """Arrays of one shape and order, or long rows that are broadcast."""
    if any(x is None or type(x) is str for x in operands):
        return False
    arrays = [x for x in operands if type(x) is ndarray and x.size > 1]
    if always or all(x.flags.f_contiguous and x.shape == arrays[0].shape for x in arrays):
        return True
    full = max(arrays, key=np.size).shape
    return all(x.flags.c_contiguous for x in arrays) and (
        full[-1] >= LONG or all(x.shape == full for x in arrays)
    )


def _streamed(always: bool, *operands: Any) -> bool:
    """NumPy does these at the speed of one core's memory, so only more cores gain."""
    return (always or threads.count > 1) and _dense(always, *operands)


def _power(always: bool, x: Any, exponent: Any) -> bool:
    """As products, which would round bf16 twice. NumPy has short cuts for other exponents."""
    whole = type(exponent) in (int, float) and exponent in (3, 4)
    return whole and x.dtype == np.float32 and _dense(always, x)


def _clip(always: bool, x: Any, low: Any, high: Any) -> bool:
    bounds = [bound for bound in (low, high) if bound is not None]
    return type(x) is ndarray and _streamed(always, x, *bounds)


def _where(always: bool, condition: Any, x: Any, y: Any) -> bool:
    is_mask = type(condition) is ndarray and condition.dtype.kind == "b"
    return is_mask and _streamed(always, condition, x, y)


def _reduced(always: bool, x: Any, axis: Any = None, keepdims: Any = False, ddof: Any = 0) -> bool:
    axes = range(x.ndim) if axis is None else axis if type(axis) is tuple else (axis,)
    if type(keepdims) is not bool or any(type(i) is not int for i in axes):
        return False
    if always:
        return True
    if len(axes) == x.ndim:
        return threads.count > 1 and x.flags.forc
    inner = x.shape[-1] if x.flags.c_contiguous else 0
    if len(axes) != 1 or not -x.ndim <= axes[0] < x.ndim:
        return False
    return threads.count > 1 and min(inner, x.shape[axes[0]]) >= LONG


def _copied(always: bool, x: Any) -> bool:
    """A real transposition: NumPy copies long rows as fast as we do."""
    if x.flags.c_contiguous:
        return False
    longest_first = sorted(range(x.ndim), key=lambda axis: -x.strides[axis])
    moved = x.strides[-1] != x.itemsize and x.shape[-1] > 1
    return always or (moved and x.transpose(longest_first).flags.c_contiguous)


def _arrays(always: bool, a: Any, b: Any, axes: Any = 2) -> bool:
    return type(a) is type(b) is ndarray and always


def _multiplied(always: bool, a: Any, b: Any) -> bool:
    """NumPy's BLAS is as fast as we are, except for many rows with a matrix that stays in cache."""
    if type(a) is not ndarray or type(b) is not ndarray:
        return False
    if always:
        return True
    plain = b.ndim == 2 and a.flags.c_contiguous and b.flags.c_contiguous and a.dtype == b.dtype
    return plain and a.ndim > 2 and min(b.shape) >= LONG and a.size // a.shape[-1] >= LONG


def _summed(always: bool, subscripts: Any, a: Any, b: Any, optimize: Any = False) -> bool:
    """Matrix products, which NumPy does in plain loops unless it is told to optimize."""
    if type(subscripts) is not str or type(a) is not ndarray or type(b) is not ndarray:
        return False
    if always or optimize is not False or a.dtype != b.dtype:
        return always and type(optimize) is bool
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    left, _, right = inputs.partition(",")
    first, second = _lengths(left, a), _lengths(right, b)
    rows = math.prod(n for label, n in first.items() if label not in second)
    columns = math.prod(n for label, n in second.items() if label not in first)
    inner = math.prod(n for label, n in first.items() if label in second and label not in output)
    return min(rows, columns, inner) >= 16 and a.size * columns >= 1 << 22


def _lengths(term: str, x: Any) -> dict[str, int]:
    before, _, after = term.partition("...")
    pairs = zip(before, x.shape, strict=False), zip(after[::-1], x.shape[::-1], strict=False)
    return {label: n for pair in pairs for label, n in pair}


def _crossed(always: bool, a: Any, b: Any, axis: Any = None) -> bool:
    if type(a) is not ndarray or type(b) is not ndarray or type(axis) not in (int, type(None)):
        return False
    plain = a.dtype == b.dtype and a.shape == b.shape and axis in (None, -1, a.ndim - 1)
    return always or (plain and a.flags.c_contiguous and b.flags.c_contiguous)


_STREAMED = (
    *(np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum),
    *(np.negative, np.absolute, np.square, np.sqrt),
)
_COMPARISONS = np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal
_SUMS = ("axis", "dtype", "out", "keepdims"), ("axis", "keepdims")
_EXTREMES = ("axis", "out", "keepdims"), ("axis", "keepdims")
_SPREADS = ("axis", "dtype", "out", "ddof", "keepdims"), ("axis", "ddof", "keepdims")
_WIDE = np.float32, np.float64

_ALL = [
    *(Accelerated(f, f.nin, 1 << 21, _streamed) for f in _STREAMED),
    *(Accelerated(f, 2, 1 << 21, _streamed) for f in _COMPARISONS),
    *(Accelerated(f, 1, 1 << 17, _dense) for f in (np.exp, np.log, np.tanh)),
    Accelerated(np.power, 2, 1 << 18, _power),
    Accelerated(np.clip, 3, 1 << 21, _clip),
    Accelerated(np.where, 3, 1 << 20, _where, ()),
    *(Accelerated(f, 1, 1 << 20, _reduced, *_SUMS, accumulates=True) for f in (np.sum, np.mean)),
    *(Accelerated(f, 1, 1 << 22, _reduced, *_EXTREMES) for f in (np.max, np.amax, np.min, np.amin)),
    *(Accelerated(f, 1, 1 << 20, _reduced, *_SPREADS, accumulates=True) for f in (np.var, np.std)),
    Accelerated(np.ascontiguousarray, 1, 1 << 19, _copied, ("dtype",)),
    *(Accelerated(f, 2, 1 << 16, _multiplied, accumulates=True) for f in (np.matmul, np.dot)),
    Accelerated(np.tensordot, 2, 1 << 62, _arrays, ("axes",), ("axes",), accumulates=True),
    Accelerated(np.einsum, 3, 1 << 14, _summed, (), ("optimize",), _WIDE, accumulates=True),
    Accelerated(np.cross, 2, 1 << 17, _crossed, (), ("axis",), _WIDE, accumulates=True),
]
_BY_IDENTITY = {id(function.__wrapped__): function for function in _ALL}
# By identity, so that aliases such as `abs` and `true_divide` stay aliases.
ACCELERATED = {name: _BY_IDENTITY[id(f)] for name, f in vars(np).items() if id(f) in _BY_IDENTITY}
