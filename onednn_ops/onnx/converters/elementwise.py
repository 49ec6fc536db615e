"""Arithmetic, logic, activations and casts."""

from collections.abc import Callable
from functools import reduce
from typing import Any, Literal

import numpy as np
import onnx

from onednn_ops import numpy_rules
from onednn_ops.base.dtypes import F16, F32, F64, DType, is_float
from onednn_ops.onnx.converters.registry import cast, converter, in_fp32
from onednn_ops.onnx.types import to_dtype
from onednn_ops.ops import activations, arithmetic, logic
from onednn_ops.ops.activations import ELU, ERF, GELU, LEAKY_RELU, SIGMOID, SOFTPLUS, TANH
from onednn_ops.ops.arithmetic import ABS, ADD, CLIP, DIVIDE, MULTIPLY, POWER, SUBTRACT
from onednn_ops.ops.elementwise import UFUNC
from onednn_ops.ops.logic import LESS, MASK, WHERE

Rounding = Literal["up", "down", "nearest"]
OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": ABS,
    "Add": ADD,
    "Cos": arithmetic.COS,
    "Equal": logic.EQUAL,
    "Exp": activations.EXP,
    "Expm1": arithmetic.EXPM1,
    "Greater": logic.greater,
    "GreaterOrEqual": logic.greater_equal,
    "Less": LESS,
    "LessOrEqual": logic.LESS_EQUAL,
    "Log": activations.LOG,
    "Log1p": arithmetic.LOG1P,
    "Mul": MULTIPLY,
    "Neg": arithmetic.NEGATIVE,
    "Relu": activations.RELU,
    "Sigmoid": SIGMOID,
    "Sin": arithmetic.SIN,
    "Softplus": SOFTPLUS,
    "Sqrt": arithmetic.SQRT,
    "Sub": SUBTRACT,
    "Tanh": TANH,
    "Where": WHERE,
}
UFUNCS: dict[str, np.ufunc] = {
    "Acos": np.arccos,
    "Acosh": np.arccosh,
    "And": np.logical_and,
    "Asin": np.arcsin,
    "Asinh": np.arcsinh,
    "Atan": np.arctan,
    "Atanh": np.arctanh,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseNot": np.invert,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Ceil": np.ceil,
    "Cosh": np.cosh,
    "Floor": np.floor,
    "IsNaN": np.isnan,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Round": np.rint,
    "Sign": np.sign,
    "Sinh": np.sinh,
    "Tan": np.tan,
    "Xor": np.logical_xor,
}


def _without_attributes(function: Callable[..., Any], **fixed: Any) -> Callable[..., Any]:
    return lambda *args: function(*args, **fixed)


for _name, _op in OPERATORS.items():
    converter(_name)(_without_attributes(_op))
for _name, _ufunc in UFUNCS.items():
    converter(_name)(_without_attributes(UFUNC, ufunc=_ufunc))
converter("Max")(lambda *args: reduce(arithmetic.MAXIMUM, args))
converter("Min")(lambda *args: reduce(arithmetic.MINIMUM, args))
converter("Sum")(lambda *args: reduce(ADD, args))
converter("Mean")(in_fp32(lambda *args: DIVIDE(reduce(ADD, args), len(args))))
converter("Reciprocal")(lambda x: DIVIDE(1.0, x))
converter("Erf")(lambda x: ERF(x) if is_float(x.dtype) else cast(ERF(x), x.dtype))
converter("Softsign")(in_fp32(lambda x: DIVIDE(x, ADD(ABS(x), 1.0))))
converter("Mish")(in_fp32(lambda x: MULTIPLY(x, TANH(SOFTPLUS(x)))))
converter("PRelu")(lambda x, slope: WHERE(LESS(x, 0), MULTIPLY(x, slope), x))


@converter("Div")
def divide(a: Any, b: Any) -> Any:
    if a.dtype.kind not in "iu":
        return DIVIDE(a, b)
    return np.floor_divide(SUBTRACT(a, np.fmod(a, b)), b)  # towards zero


@converter("Mod")
def mod(a: Any, b: Any, *, fmod: int = 0) -> Any:
    return UFUNC(a, b, ufunc=np.fmod if fmod else np.remainder)


@converter("Pow")
def power(x: Any, exponent: Any) -> Any:
    is_number = type(exponent) is np.ndarray and exponent.size == 1
    if is_number and is_float(x.dtype) and (not exponent.ndim or exponent.ndim <= x.ndim):
        if x.dtype == F16 and exponent.item() == 3:  # as gelu's pattern has it
            return MULTIPLY(MULTIPLY(x, x), x)
        return numpy_rules.elementwise.power(x, float(exponent.item()))
    if x.dtype.kind in "iu" and exponent.dtype.kind in "iu":  # NumPy refuses negative powers
        whole = cast(POWER(x, cast(ABS(exponent), x.dtype)), x.dtype)
        return WHERE(np.logical_and(LESS(exponent, 0), logic.NOT_EQUAL(ABS(x), 1)), 0, whole)
    return cast(POWER(x, exponent), x.dtype)


@converter("BitShift")
def bit_shift(x: Any, y: Any, *, direction: Literal["LEFT", "RIGHT"]) -> Any:
    return UFUNC(x, y, ufunc=np.left_shift if direction == "LEFT" else np.right_shift)


@converter("IsInf")
def is_inf(x: Any, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    x = x if x.dtype == F64 else cast(x, F32)
    low, high = -np.inf if detect_negative else np.nan, np.inf if detect_positive else np.nan
    return np.logical_or(logic.EQUAL(x, low), logic.EQUAL(x, high))


@converter("Clip")
def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    # Bounds that are numbers can be fused into the step before.
    return CLIP(x, *(_number(bound) for bound in (min, max)))


def _number(x: Any) -> Any:
    return float(x.item()) if type(x) is np.ndarray and x.size == 1 and is_float(x.dtype) else x


@converter("LeakyRelu")
def leaky_relu(x: Any, *, alpha: float = 0.01) -> Any:
    return LEAKY_RELU(x, alpha=alpha)


@converter("Elu")
def elu(x: Any, *, alpha: float = 1.0) -> Any:
    return ELU(x, alpha=alpha)


@converter("Selu")
@in_fp32
def selu(x: Any, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Any:
    return MULTIPLY(ELU(x, alpha=alpha), gamma)


@converter("Gelu")
def gelu(x: Any, *, approximate: Literal["none", "tanh"] = "none") -> Any:
    return GELU(x, approximate=approximate)


@converter("Swish")
@in_fp32
def swish(x: Any, *, alpha: float = 1.0) -> Any:
    return activations.SILU(x) if alpha == 1 else MULTIPLY(x, SIGMOID(MULTIPLY(x, alpha)))


@converter("HardSigmoid")
@in_fp32
def hard_sigmoid(x: Any, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return CLIP(ADD(MULTIPLY(x, alpha), beta), 0.0, 1.0)


converter("HardSwish")(in_fp32(lambda x: MULTIPLY(x, hard_sigmoid(x, alpha=1 / 6))))


@converter("ThresholdedRelu")
def thresholded_relu(x: Any, *, alpha: float = 1.0) -> Any:
    return MASK(x, LESS(alpha, x))


@converter("Cast")
def cast_to(x: Any, *, to: int, saturate: int = 1, round_mode: Rounding = "up") -> Any:
    return convert(x, to_dtype(to), saturate, round_mode)


@converter("CastLike")
def cast_like(x: Any, like: Any, *, saturate: int = 1, round_mode: Rounding = "up") -> Any:
    return convert(x, like.dtype, saturate, round_mode)


def convert(x: Any, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Any:
    if x.dtype == dtype:
        return x
    if dtype.hasobject:
        return np.asarray(x).astype(str).astype(object)
    if x.dtype.hasobject:
        x = np.asarray(x).astype(dtype if dtype.kind in "iu" else F64)
    if dtype.itemsize > 1 or dtype.kind in "biu":
        return cast(x, dtype)
    x = np.asarray(x)
    if dtype.name == "float8_e8m0fnu":
        return onnx.numpy_helper.to_float8e8m0(x, bool(saturate), round_mode).astype(dtype)
    if saturate and dtype.name.startswith("float8"):
        return onnx.numpy_helper.saturate_cast(x, dtype)
    return x.astype(dtype)
