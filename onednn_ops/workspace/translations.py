"""Operator types as functions: inputs are their positional arguments, attributes their keywords."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from onednn_ops import ops
from onednn_ops.base.errors import named
from onednn_ops.base.spec import as_integer, as_integers
from onednn_ops.core.op import OPERATORS
from onednn_ops.ops import logic
from onednn_ops.ops.cross import cross
from onednn_ops.ops.movement import flatten

SPELLINGS = {
    "NCHW2NHWC": "nchw_to_nhwc",
    "NHWC2NCHW": "nhwc_to_nchw",
    "Add": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "MatMul": "matmul",
    "Relu": "relu",
    "Flatten": "flatten",
    "Flatten2": "flatten2",
    "Cross": "cross",
}
# The numbers of Caffe2's TensorProto.DataType.
CAFFE2_DTYPES = {
    1: "float32", 2: "int32", 5: "bool", 6: "uint8", 7: "int8", 8: "uint16", 9: "int16",
    10: "int64", 12: "float16", 13: "float64",
}  # fmt: skip
PADDLE_NO_DIM = 9


def _flatten2(x: Any, axis: int = 1) -> tuple[Any, Any]:
    return flatten(x, axis), np.empty((0, *x.shape), x.dtype)


def _cross(a: Any, b: Any, dim: int | None = None, *, axis: int | None = None) -> Any:
    if dim is not None and axis is not None:
        raise TypeError(f"cross: give dim or axis, not both; got {dim} and {axis}")
    dim = axis if dim is None else as_integer("cross", "dim", dim)
    if dim is None or (dim == PADDLE_NO_DIM and a.ndim <= dim):
        if 3 not in a.shape:
            raise ValueError(f"cross: no axis has length 3 in shape {a.shape}")
        dim = a.shape.index(3) - a.ndim  # from the end, as broadcasting lines axes up
    return cross(a, b, dim)


def _constant_fill(
    like: Any = None, /, *, shape: Any = None, value: Any = 0, dtype: Any = np.float32
) -> Any:
    if like is not None and shape is not None:
        raise TypeError(f"ConstantFill: give an input or a shape, not both; got shape {shape}")
    if like is not None:
        shape = like.shape
    shape = () if shape is None else as_integers("ConstantFill", "shape", shape)
    dtype = CAFFE2_DTYPES.get(dtype, dtype) if type(dtype) is int else dtype
    try:
        return np.full(shape, np.array(value, dtype))
    except (TypeError, ValueError, OverflowError) as error:
        raise named("ConstantFill", error) from None


@cache
def functions() -> dict[str, Callable[..., Any]]:
    """Ours are the functions of `ops` that bear an Op's name, so a new one needs no entry here."""
    found = pkgutil.iter_modules(ops.__path__, f"{ops.__name__}.")
    modules = [importlib.import_module(module.name) for module in found]
    table: dict[str, Callable[..., Any]] = {
        name: function
        for module in modules
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if name in OPERATORS and function.__module__ == module.__name__
    }
    table |= {
        "flatten2": _flatten2,
        "cross": _cross,
        "ConstantFill": _constant_fill,
        "LT": lambda a, b, /: logic.LESS(a, b),
        "GT": lambda a, b, /: logic.greater(a, b),
        "EQ": lambda a, b, /: logic.EQUAL(a, b),
    }
    return table | {spelling: table[name] for spelling, name in SPELLINGS.items()}
