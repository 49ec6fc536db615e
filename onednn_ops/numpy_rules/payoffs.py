"""Tests of whether one call is clearly faster in our operators than in NumPy.

A size is where a few calls' gain covers the planning that the first at a shape pays for. Each
test takes `always`, for bf16 and forced devices, and then asks only whether the rule fits the call.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from onednn_ops.base.spec import Shape
from onednn_ops.runtime import threads
from onednn_ops.runtime.extension import AVX512

ndarray = np.ndarray
LONG = 64  # along a shorter innermost axis, loops cost more than the arithmetic in them
FLOATS = np.float32, np.float64
NUMBERS = *FLOATS, np.int32, np.int64


def dense(always: bool, *operands: Any) -> bool:
    """Arrays of one shape and order, or long rows that are broadcast."""
    if any(x is None or type(x) is str for x in operands):
        return False
    arrays = [x for x in operands if type(x) is ndarray and x.size > 1]
    if always or all(x.flags.f_contiguous and x.shape == arrays[0].shape for x in arrays):
        return True
    full = max(arrays, key=lambda x: x.size).shape
    return all(x.flags.c_contiguous for x in arrays) and (
        full[-1] >= LONG or all(x.shape == full for x in arrays)
    )


def streamed(always: bool, *operands: Any) -> bool:
    """NumPy does these at the speed of one core's memory, so only more cores gain."""
    one_shape = len({x.shape for x in operands if type(x) is ndarray}) == 1
    return (always or (threads.count > 1 and one_shape)) and dense(always, *operands)


def costly(always: bool, x: Any) -> bool:
    """With AVX-512, NumPy's float64 functions are as fast as ours on one thread."""
    level = AVX512 and not always and x.dtype == np.float64
    return streamed(always, x) if level else dense(always, x)


def tanh(always: bool, x: Any) -> bool:
    """With AVX-512, so is its fp32 tanh, which is quick enough to need more items too."""
    if AVX512 and not always and x.dtype == np.float32:
        return x.size >= 1 << 20 and streamed(always, x)
    return costly(always, x)


def power(always: bool, x: Any, exponent: Any) -> bool:
    """As products, which would round bf16 twice. NumPy has short cuts for other exponents."""
    whole = type(exponent) in (int, float) and exponent in (3, 4)
    return whole and x.dtype in FLOATS and dense(always, x)


def clip(always: bool, x: Any, low: Any, high: Any) -> bool:
    bounds = [bound for bound in (low, high) if bound is not None]
    return type(x) is ndarray and x.dtype.kind != "b" and streamed(always, x, *bounds)


def where(always: bool, condition: Any, x: Any, y: Any) -> bool:
    is_mask = type(condition) is ndarray and condition.dtype.kind == "b"
    return is_mask and streamed(always, condition, x, y)


def reduced(always: bool, x: Any, axis: Any = None, keepdims: Any = False, ddof: Any = 0) -> bool:
    """Over everything, or along one axis of an array with long rows."""
    axes = range(x.ndim) if axis is None else axis if type(axis) is tuple else (axis,)
    if type(keepdims) is not bool or not axes or any(type(i) is not int for i in axes):
        return False
    if always or threads.count == 1:
        return always
    if len(axes) == x.ndim:
        return x.flags.forc
    return len(axes) == 1 and x.shape[-1] >= LONG and x.flags.c_contiguous


def short_rows(args: Sequence[Any]) -> bool:
    """NumPy finds the extreme of a long run at the speed of memory."""
    return bool(args) and type(x := args[0]) is ndarray and x.ndim > 1 and x.shape[-1] <= 256


def extreme(always: bool, x: Any, axis: Any = None, keepdims: Any = False) -> bool:
    return (always or type(axis) is int) and reduced(always, x, axis, keepdims)


def scattered(args: Sequence[Any]) -> bool:
    """NumPy copies as fast as we do until each item that it reads is in another cache line."""
    return bool(args) and type(x := args[0]) is ndarray and x.ndim > 1 and x.strides[-1] >= 256


def transposed(always: bool, x: Any) -> bool:
    if always or x.flags.c_contiguous:
        return not x.flags.c_contiguous
    stored = x.transpose(sorted(range(x.ndim), key=x.strides.__getitem__, reverse=True))
    return x.shape[-1] > 1 and stored.flags.c_contiguous and stored.shape[-1] >= 8


def multiplied(always: bool, a: Any, b: Any) -> bool:
    return type(a) is ndarray and type(b) is ndarray


def contracted(always: bool, a: Any, b: Any, axes: Any = 2) -> bool:
    if not multiplied(always, a, b):
        return False
    if type(axes) is int:
        return 0 < axes <= min(a.ndim, b.ndim)
    return type(axes) in (tuple, list) and len(axes) == 2


def much_to_sum(args: Sequence[Any]) -> bool:
    if len(args) != 3 or type(a := args[1]) is not ndarray or type(b := args[2]) is not ndarray:
        return False
    return type(args[0]) is str and _is_large_product(args[0], a.shape, b.shape)


@lru_cache(maxsize=256)
def _is_large_product(subscripts: str, *shapes: Shape) -> bool:
    inputs, _, output = subscripts.replace(" ", "").partition("->")
    first, second = map(_lengths, inputs.partition(",")[::2], shapes)
    rows = math.prod(n for label, n in first.items() if label not in second)
    columns = math.prod(n for label, n in second.items() if label not in first)
    inner = math.prod(n for label, n in first.items() if label in second and label not in output)
    return min(rows, columns, inner) >= 16 and math.prod(shapes[0]) * columns >= 1 << 22


def _lengths(term: str, shape: Shape) -> dict[str, int]:
    before, _, after = term.partition("...")
    pairs = zip(before, shape, strict=False), zip(after[::-1], shape[::-1], strict=False)
    return {label: int(n) for pair in pairs for label, n in pair}


def summed(always: bool, subscripts: Any, a: Any, b: Any, optimize: Any = False) -> bool:
    """NumPy multiplies matrices in plain loops, unless it is told to optimize."""
    if type(subscripts) is not str or type(a) is not ndarray or type(b) is not ndarray:
        return False
    return optimize is False and (always or a.dtype == b.dtype)


def crossed(always: bool, a: Any, b: Any, axis: Any = None) -> bool:
    if type(a) is not ndarray or type(b) is not ndarray or type(axis) not in (int, type(None)):
        return False
    plain = a.dtype == b.dtype and a.shape == b.shape and axis in (None, -1, a.ndim - 1)
    return always or (plain and a.flags.c_contiguous and b.flags.c_contiguous)
