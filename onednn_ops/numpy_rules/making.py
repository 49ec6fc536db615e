"""Arrays that are made from sizes. These translations matter where the sizes change."""

from typing import Any

import numpy as np

from onednn_ops.base.dtypes import F64, INT64
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import Size, ceil_div, larger
from onednn_ops.numpy_rules.elementwise import cast
from onednn_ops.numpy_rules.reductions import as_number
from onednn_ops.numpy_rules.rule import Function, Rule, as_array, as_dim, as_dims
from onednn_ops.ops.arithmetic import ADD, MULTIPLY
from onednn_ops.ops.buffers import EMPTY
from onednn_ops.ops.logic import LESS_EQUAL, WHERE
from onednn_ops.ops.sizes import ARANGE
from onednn_ops.ops.views import BROADCAST, INDEX


def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    value = as_array(int(fill_value) if type(fill_value) is Size else fill_value)
    return BROADCAST(value if dtype is None else cast(value, np.dtype(dtype)), shape=as_dims(shape))


def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    a = as_array(a)
    return _full(a.shape, fill_value, a.dtype if dtype is None else dtype)


def _filled(value: int) -> Function:
    return lambda shape, dtype=None: _full(shape, value, np.dtype(dtype))


def _filled_like(value: int) -> Function:
    return lambda a, dtype=None: _full_like(a, value, dtype)


def _empty(shape: Any, dtype: Any = None) -> Any:
    return EMPTY(shape=as_dims(shape), dtype=np.dtype(dtype), order=None)


def _arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Any:
    start, stop, step = as_dims((0, start, step) if stop is None else (start, stop, step))
    if step < 0 or not (dtype is None or np.dtype(dtype) in (INT64, F64) or stop < 1 << 24):
        raise Refusal("a range that falls, or that its dtype may round")
    items = ARANGE(length=larger(ceil_div(stop - start, step), 0))
    items = items if step == 1 else MULTIPLY(items, as_number(step, INT64))
    items = ADD(items, as_number(start, INT64)) if type(start) is Size or start else items
    return items if dtype is None else cast(items, np.dtype(dtype))


def _tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    rows = INDEX(_arange(k, as_dim(k) + as_dim(N)), key=(..., None))
    return cast(LESS_EQUAL(_arange(N if M is None else M), rows), np.dtype(dtype))


def _triangle(upper: bool) -> Function:
    def translation(m: Any, k: Any = 0) -> Any:
        if m.ndim < 2:
            raise Refusal("the triangle of a vector")
        below, zero = _tri(m.shape[-2], m.shape[-1], as_dim(k) - upper, bool), np.zeros((), m.dtype)
        return WHERE(below, zero, m) if upper else WHERE(below, m, zero)

    return translation


Rule(np.zeros, _filled(0), "makes", total=True)
Rule(np.ones, _filled(1), "makes", total=True)
Rule(np.full, _full, "makes", total=True)
Rule(np.empty, _empty, "makes", total=True)
Rule(np.zeros_like, _filled_like(0), "makes", total=True)
Rule(np.ones_like, _filled_like(1), "makes", total=True)
Rule(np.full_like, _full_like, "makes", total=True)
Rule(
    np.empty_like,
    lambda a, dtype=None: _empty(a.shape, a.dtype if dtype is None else dtype),
    "makes",
    total=True,
)
Rule(np.arange, _arange, "makes")
Rule(np.eye, None, "makes", total=True)
Rule(np.identity, None, "makes", total=True)
Rule(np.tri, _tri, "makes", total=True)
Rule(np.triu, _triangle(upper=True), total=True)
Rule(np.tril, _triangle(upper=False), total=True)
