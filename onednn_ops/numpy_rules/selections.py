"""x[mask] without its changing shape: all of x, and the mask beside it.

Arithmetic is done on every item, and a sum or an assignment then heeds the mask. So
`y[y < 0] *= 0.1` and `x[labels == k].mean(0)` fuse as any other chain does.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import F32, F64, SCALARS
from onednn_ops.base.errors import Refusal
from onednn_ops.numpy_rules.elementwise import any_ufunc, cast
from onednn_ops.numpy_rules.indexing import mask_for
from onednn_ops.numpy_rules.rule import Function, rule_for
from onednn_ops.ops.arithmetic import DIVIDE, MULTIPLY, POWER
from onednn_ops.ops.elementwise import UFUNC
from onednn_ops.ops.logic import WHERE
from onednn_ops.ops.reductions import SUM

FEW_ITEMS = 4096


class Selection:
    __slots__ = ("mask", "picked", "whole")

    def __init__(self, whole: Any, mask: Any) -> None:
        self.whole, self.mask = whole, mask
        self.picked: Any = None  # the array itself, once something has needed that


def _is_same(a: Any, b: Any, depth: int = 4) -> bool:
    """Whether two masks are surely equal, as they are in `x[x > 0] = f(x[x > 0])`."""
    if a is b or type(a) in SCALARS:
        return a is b or (type(a) is type(b) and a == b)
    first, second = getattr(a, "node", None), getattr(b, "node", None)
    if not (depth and first and second and first.op is second.op and first.attrs == second.attrs):
        return False
    pairs = zip(first.args, second.args, strict=False)
    return not first.op.varies and all(_is_same(x, y, depth - 1) for x, y in pairs)


def _elementwise(ufunc: np.ufunc, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Selection:
    first = next(x for x in args if type(x) is Selection)
    for x in args:
        alike = type(x) is Selection and x.whole.shape == first.whole.shape
        if not (alike and _is_same(x.mask, first.mask)) and (type(x) is Selection or np.ndim(x)):
            raise Refusal("its operands are not picked by one mask")
    wholes, rule = [x.whole if type(x) is Selection else x for x in args], rule_for(ufunc)
    made = (
        rule.translate(wholes, kwargs) if rule.elementwise else any_ufunc(ufunc, *wholes, **kwargs)
    )
    if ufunc is np.power and made.dtype.kind == "i":
        raise Refusal("an item that is left out could raise an error")
    slow = made.node.op in (UFUNC, POWER) and made.dtype.kind == "f"
    if (slow or made.dtype.kind == "c") and made.size > FEW_ITEMS:
        raise Refusal("it is too slow to work out for the items that are left out")
    return Selection(made, first.mask)


def _total(is_mean: bool, a: Any, axis: Any = None, **others: Any) -> Any:
    x, mask = a.whole, a.mask
    over_picked = axis is None or (type(axis) is int and axis == 0)
    if others or not over_picked or x.dtype not in (F32, F64):
        raise Refusal("a sum that is not of floats, over all that is picked")
    axes = tuple(range(x.ndim if axis is None else mask.ndim))
    total = SUM(WHERE(mask_for(x, mask), x, 0.0), axis=axes, keepdims=False)
    if not is_mean:
        return total
    count = cast(SUM(mask, axis=None, keepdims=False), x.dtype)
    each = math.prod(map(int, x.shape[mask.ndim : len(axes)]))
    return DIVIDE(total, count if each == 1 else MULTIPLY(count, each))


def translate(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A call that picks by a mask, or has a selection among its operands."""
    picked = [type(x) is Selection for x in args]
    if function is operator.getitem and not any(picked):
        mask_for(*args)
        return Selection(*args)
    if function is operator.setitem and picked == [False, False, True]:
        x, mask, values = args
        if _is_same(mask, values.mask) and values.whole.shape == x.shape:
            return WHERE(mask_for(x, mask), cast(values.whole, x.dtype), x)
    elif type(function) is np.ufunc and any(picked) and not function.signature:
        return _elementwise(function, args, kwargs)
    elif function in (np.sum, np.mean) and picked in ([True], [True, False]):
        return _total(function is np.mean, *args, **kwargs)
    raise Refusal("its shape depends on data")
