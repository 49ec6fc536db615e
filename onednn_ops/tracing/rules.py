"""NumPy's functions in our operators.

A rule takes NumPy's own parameters, as far as we support them. A call with any other, or one that
a rule refuses, is left to NumPy.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from onednn_ops.base.dtypes import SCALARS
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import as_axes, as_integers, normalize_axes
from onednn_ops.ops import activations, arithmetic, logic, reductions
from onednn_ops.ops.arithmetic import ADD, DIVIDE, MULTIPLY, POWER, SQRT, SUBTRACT
from onednn_ops.ops.casts import astype
from onednn_ops.ops.cross import cross
from onednn_ops.ops.indexing import CONCATENATE, FLAT_INDEX, TAKE
from onednn_ops.ops.matmul import MATMUL
from onednn_ops.ops.movement import transpose
from onednn_ops.ops.views import BROADCAST, INDEX, PERMUTE, RESHAPE, basic_key, swap_last
from onednn_ops.tracing import contractions

WHOLE = slice(None)


def _array(x: Any) -> Any:
    return x if hasattr(x, "shape") and not issubclass(type(x), np.generic) else np.asarray(x)


def _square(x: Any) -> Any:
    if x.dtype.kind == "b":
        raise Refusal("NumPy squares booleans as integers")
    return MULTIPLY(x, x)


def _power(x: Any, exponent: Any) -> Any:
    """Small whole powers become products, which fuse with their neighbours."""
    if type(exponent) in (int, float) and x.dtype.kind in "fV":
        if exponent in (2, 3, 4):
            square = MULTIPLY(x, x)
            return square if exponent == 2 else MULTIPLY(square, x if exponent == 3 else square)
        if exponent == -1:
            return DIVIDE(1.0, x)
    return POWER(x, exponent)


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, axis=None, *, keepdims=False: function(a, axis, keepdims)


def _var(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    count = math.prod(a.shape[i] for i in normalize_axes(as_axes("var", axis), a.ndim))
    if a.dtype not in (np.float32, np.float64) or type(ddof) is not int or count <= ddof:
        raise Refusal("a variance that is not of plain floats")
    centred = SUBTRACT(a, reductions.mean(a, axis, True))
    variance = reductions.mean(MULTIPLY(centred, centred), axis, keepdims)
    return MULTIPLY(variance, count / (count - ddof)) if ddof else variance


def _std(a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return SQRT(_var(a, axis, ddof=ddof, keepdims=keepdims))


def _norm(x: Any, *, axis: Any = None, keepdims: bool = False) -> Any:
    if x.dtype not in (np.float32, np.float64) or (type(axis) is tuple and len(axis) > 2):
        raise Refusal("a norm that is not of plain floats")
    return SQRT(reductions.sum(MULTIPLY(x, x), axis, keepdims))


def _reshape(a: Any, shape: Any) -> Any:
    return RESHAPE(a, shape=as_integers("reshape", "sizes", shape))


def _transpose(a: Any, axes: Any = None) -> Any:
    return PERMUTE(a, axes=None if axes is None else as_integers("transpose", "axes", axes))


def _probe_axes(function: Callable[..., Any]) -> Callable[..., Any]:
    """A rule for a function that permutes axes, learnt from what it does to an empty array."""
    return lambda a, first, second: PERMUTE(
        a, axes=function(np.empty(range(a.ndim)), first, second).shape
    )


def _expand_dims(a: Any, axis: Any) -> Any:
    axes = as_integers("expand_dims", "axis", axis)
    axes = normalize_axis_tuple(axes, a.ndim + len(axes))
    return index(a, tuple(None if i in axes else WHOLE for i in range(a.ndim + len(axes))))


def _squeeze(a: Any, axis: Any = None) -> Any:
    return RESHAPE(a, shape=np.broadcast_to(0, a.shape).squeeze(axis).shape)


def _concatenate(arrays: Sequence[Any], axis: Any = 0) -> Any:
    if axis is None or any(type(x) in SCALARS for x in arrays):
        raise Refusal("joining flattened arrays")
    return CONCATENATE(*map(_array, arrays), axis=axis)


def _stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    return _concatenate([_expand_dims(_array(x), axis) for x in arrays], axis)


def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    axis = normalize_axis_index(axis, ary.ndim)
    runs = np.split(np.arange(ary.shape[axis]), indices_or_sections)
    bounds = [slice(run[0], run[-1] + 1) if run.size else slice(0) for run in runs]
    return [index(ary, (*[WHOLE] * axis, bound)) for bound in bounds]


def _take(a: Any, indices: Any, axis: Any = None) -> Any:
    if _array(indices).dtype.kind not in "iu":
        raise Refusal("indices that are not integers")
    return TAKE(_reshape(a, -1) if axis is None else a, indices, axis=axis or 0)


def _cross(a: Any, b: Any, *, axis: Any = None) -> Any:
    axis = -1 if axis is None else axis
    if any(not -x.ndim <= axis < x.ndim or x.shape[axis] != 3 for x in map(_array, (a, b))):
        raise Refusal("vectors whose length is not 3")
    return cross(a, b, axis)


def _contiguous(a: Any) -> Any:
    return transpose(a, range(a.ndim)) if a.ndim else _reshape(astype(a, a.dtype), 1)


def _filled(value: int) -> Callable[..., Any]:
    return lambda a, dtype=None: np.full(a.shape, value, a.dtype if dtype is None else dtype)


def index(x: Any, key: Any) -> Any:
    """x[key], for basic indices, one array of integers, or arrays for the leading axes."""
    if (basic := basic_key(key)) is not None:
        return INDEX(x, key=basic)
    parts = list(key) if type(key) is tuple else [key]
    picks = [i for i, part in enumerate(parts) if type(part) is not slice or part != WHOLE]
    if any(parts[i] is None or parts[i] is ... or type(parts[i]) is slice for i in picks):
        raise Refusal("a mix of slices and arrays")
    arrays = [_array(parts[i]) for i in picks]
    if len(parts) > x.ndim or any(array.dtype.kind not in "iu" for array in arrays):
        raise Refusal("an index that is not of integers")
    if len(picks) == 1:
        return TAKE(x, arrays[0], axis=picks[0])
    if picks != list(range(len(picks))):
        raise Refusal("arrays of indices apart from each other")
    flat = FLAT_INDEX(*arrays, sizes=x.shape[: len(picks)])
    rows = math.prod(x.shape[: len(picks)])
    return TAKE(RESHAPE(x, shape=(rows, *x.shape[len(picks) :])), flat, axis=0)


# By name, so that SciPy's need no import.
UFUNCS: dict[str, Callable[..., Any]] = {
    **{op.name: op for op in (ADD, SUBTRACT, MULTIPLY, DIVIDE, SQRT, MATMUL)},
    **{op.name: op for op in (arithmetic.MAXIMUM, arithmetic.MINIMUM, arithmetic.NEGATIVE)},
    **{op.name: op for op in (logic.LESS, logic.LESS_EQUAL, logic.EQUAL, logic.NOT_EQUAL)},
    **{op.name: op for op in (activations.EXP, activations.LOG, activations.TANH)},
    **{op.name: op for op in (arithmetic.SIN, arithmetic.COS, arithmetic.LOG1P, arithmetic.EXPM1)},
    "absolute": arithmetic.ABS,
    "greater": logic.greater,
    "greater_equal": logic.greater_equal,
    "square": _square,
    "power": _power,
    "erf": activations.ERF,
    "expit": activations.SIGMOID,
}

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.sum: _reduction(reductions.sum),
    np.mean: _reduction(reductions.mean),
    np.max: _reduction(reductions.max),
    np.amax: _reduction(reductions.max),
    np.min: _reduction(reductions.min),
    np.amin: _reduction(reductions.min),
    np.var: _var,
    np.std: _std,
    np.linalg.norm: _norm,
    np.clip: lambda a, a_min, a_max: arithmetic.clip(a, a_min, a_max),
    np.where: lambda condition, x, y: logic.WHERE(condition, x, y),
    np.dot: contractions.dot,
    np.tensordot: contractions.tensordot,
    np.einsum: contractions.einsum,
    np.outer: lambda a, b: MULTIPLY(_reshape(a, (-1, 1)), _reshape(b, -1)),
    np.cross: _cross,
    np.reshape: _reshape,
    np.ravel: lambda a: _reshape(a, -1),
    np.transpose: _transpose,
    np.matrix_transpose: swap_last,
    np.swapaxes: _probe_axes(np.swapaxes),
    np.moveaxis: _probe_axes(np.moveaxis),
    np.expand_dims: _expand_dims,
    np.squeeze: _squeeze,
    np.broadcast_to: lambda array, shape: BROADCAST(
        array, shape=as_integers("broadcast_to", "sizes", shape)
    ),
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.split: _split,
    np.take: _take,
    np.astype: lambda x, dtype: astype(x, dtype),
    np.copy: lambda a: astype(a, a.dtype),
    np.ascontiguousarray: _contiguous,
    np.zeros_like: _filled(0),
    np.ones_like: _filled(1),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a: a.size,
}

_signature = cache(inspect.signature)


def call_function(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if function not in FUNCTIONS:
        raise Refusal("we have no such operator")
    try:
        _signature(FUNCTIONS[function]).bind(*args, **kwargs)
    except TypeError as error:
        raise Refusal(f"we have no operator for these arguments: {error}") from None
    return FUNCTIONS[function](*args, **kwargs)


def call_ufunc(ufunc: np.ufunc, method: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if method != "__call__" or kwargs or ufunc.__name__ not in UFUNCS:
        raise Refusal("we have no such operator")
    if ufunc is np.power and not hasattr(args[0], "dtype"):
        return POWER(*args)
    return UFUNCS[ufunc.__name__](*args)
