"""Reading and writing by an index."""

import math
import operator
from typing import Any

import numpy as np

from onednn_ops.base.errors import Refusal
from onednn_ops.numpy_rules.elementwise import cast
from onednn_ops.numpy_rules.rule import Rule, as_array, as_ints, method
from onednn_ops.ops.indexing import FLAT_INDEX, TAKE
from onednn_ops.ops.logic import WHERE
from onednn_ops.ops.views import BROADCAST, INDEX, RESHAPE, UPDATE, WHOLE, basic_key


def _indices(x: Any) -> Any:
    if (array := as_array(x)).dtype.kind not in "iu":
        raise Refusal("an index that is not of integers")
    return array


def index(x: Any, key: Any) -> Any:
    """x[key], for basic indices, one array of integers, or arrays for the leading axes."""
    if (basic := basic_key(key)) is not None:
        return INDEX(x, key=basic)
    parts: list[Any] = list(key) if type(key) is tuple else [key]
    ellipses = [i for i, part in enumerate(parts) if part is ...]
    if len(ellipses) == 1 and not any(part is None for part in parts):
        (place,) = ellipses
        if x.ndim >= len(parts):  # one that stands for no axis still keeps arrays apart
            parts[place : place + 1] = [slice(None)] * (x.ndim - len(parts) + 1)
    if any(part is None or part is ... for part in parts):
        raise Refusal("a mix of new axes and arrays")
    picks = [i for i, part in enumerate(parts) if type(part) is not slice]
    arrays = [_indices(parts[i]) for i in picks]
    if any(type(part) is slice and part != slice(None) for part in parts):
        x = index(x, tuple(part if type(part) is slice else slice(None) for part in parts))
    if len(parts) > x.ndim or not x.size:
        raise Refusal("an index that only NumPy can judge")
    if len(picks) == 1:
        return TAKE(x, arrays[0], axis=picks[0])
    if picks != list(range(len(picks))):
        raise Refusal("arrays of indices apart from each other")
    flat = FLAT_INDEX(*arrays, sizes=x.shape[: len(picks)])
    rows = math.prod(x.shape[: len(picks)])
    return TAKE(RESHAPE(x, shape=(rows, *x.shape[len(picks) :])), flat, axis=0)


def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    a = as_array(a)
    if axis is None or not a.ndim:
        return TAKE(RESHAPE(a, shape=(a.size,)), _indices(indices), axis=0)
    return TAKE(a, _indices(indices), axis=as_ints(axis)[0])


def mask_for(x: Any, key: Any) -> Any:
    """A key that is a mask of x's leading axes, with axes added to broadcast against x."""
    if getattr(key, "dtype", None) != np.bool_ or not key.ndim:
        raise Refusal("an index that is not a mask")
    if key.shape != x.shape[: key.ndim]:
        raise Refusal("a mask that only NumPy can judge")
    return INDEX(key, key=(..., *[None] * (x.ndim - key.ndim))) if x.ndim > key.ndim else key


def assigned(x: Any, key: Any, values: Any) -> Any:
    """x after x[key] = values."""
    lone = hasattr(values, "node") and not values.ndim
    if lone and x.dtype.kind in "iu" and not np.can_cast(values.dtype, x.dtype):
        raise Refusal("NumPy raises an error for a number that does not fit")
    values = cast(values, x.dtype)
    if (basic := basic_key(key)) is None:
        if values.ndim > x.ndim - getattr(key, "ndim", 0):
            raise Refusal("an assignment by an array of indices")
        return WHERE(mask_for(x, key), values, x)
    shape = INDEX.spec(x, key=basic).shape
    if values.ndim > len(shape):
        values = INDEX(values, key=(0,) * (values.ndim - len(shape)))
    if all(part is ... or part == WHOLE for part in basic) and values.size == x.size:
        return values if values.shape == x.shape else BROADCAST(values, shape=x.shape)
    return UPDATE(x, values, key=basic)


Rule(operator.getitem, index)
Rule(np.take, _take, method=True)
Rule(operator.setitem, assigned, "writes")
Rule(method("fill"), lambda x, value: assigned(x, ..., value), "writes")
Rule(np.copyto, lambda dst, src: assigned(dst, ..., src), "writes")
