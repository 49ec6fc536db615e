"""Arithmetic, logic, activations and casts."""

from collections.abc import Callable
from functools import reduce
from typing import Any, Literal

import numpy as np
import onnx

from onednn_ops import numpy_rules
from onednn_ops.base.dtypes import F16, F32, F64, Array, DType, is_float
from onednn_ops.onnx.converters.registry import cast, converter, in_fp32
from onednn_ops.onnx.types import to_dtype
from onednn_ops.ops import activations, arithmetic, logic
from onednn_ops.ops.activations import ELU, ERF, GELU, LEAKY_RELU, SIGMOID, SOFTPLUS, TANH
from onednn_ops.ops.arithmetic import ABS, ADD, CLIP, DIVIDE, MULTIPLY, POWER, SUBTRACT
from onednn_ops.ops.elementwise import UFUNC
from onednn_ops.ops.logic import LESS, MASK, WHERE

LARGEST_F32 = float(np.finfo(F32).max)
Rounding = Literal["up", "down", "nearest"]
SPELLINGS = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
OPERATORS: dict[str, Callable[..., Array]] = {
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


def _without_attributes(function: Callable[..., Array], **fixed: np.ufunc) -> Callable[..., Array]:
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
converter("Mish")(in_fp32(lambda x: MULTIPLY(x, TANH(SOFTPLUS(x)))))
converter("PRelu")(lambda x, slope: WHERE(LESS(x, 0), MULTIPLY(x, slope), x))


@converter("Div")
def divide(a: Array, b: Array) -> Array:
    if a.dtype.kind not in "iu":
        return DIVIDE(a, b)
    return np.floor_divide(SUBTRACT(a, np.fmod(a, b)), b)  # towards zero


@converter("Mod")
def mod(a: Array, b: Array, *, fmod: int = 0) -> Array:
    return UFUNC(a, b, ufunc=np.fmod if fmod else np.remainder)


@converter("Pow")
def power(x: Array, exponent: Array) -> Array:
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
def bit_shift(x: Array, y: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    return UFUNC(x, y, ufunc=np.left_shift if direction == "LEFT" else np.right_shift)


@converter("IsInf")
def is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    x = x if x.dtype == F64 else cast(x, F32)
    low, high = -np.inf if detect_negative else np.nan, np.inf if detect_positive else np.nan
    return np.logical_or(logic.EQUAL(x, low), logic.EQUAL(x, high))


@converter("Clip")
def clip_by_attributes(x: Array, *, min: float = -LARGEST_F32, max: float = LARGEST_F32) -> Array:
    return CLIP(x, min, max)


@converter("Clip", since=11)
def clip_to_finite(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    if not is_float(x.dtype):
        return clip(x, low, high)
    largest = np.asarray(np.finfo(x.dtype).max)
    return clip(x, np.asarray(-largest) if low is None else low, largest if high is None else high)


@converter("Clip", since=13)
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    """From this opset the schema has a function, in which a missing bound lets infinity pass."""
    return CLIP(x, _number(low), _number(high))


def _number(x: Array | None) -> Array | float | None:
    """A bound that is a number can be fused into the step before."""
    return float(x.item()) if type(x) is np.ndarray and x.size == 1 and is_float(x.dtype) else x


@converter("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return LEAKY_RELU(x, alpha=alpha)


@converter("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return ELU(x, alpha=alpha)


@converter("Softsign")
@in_fp32
def softsign(x: Array) -> Array:
    return DIVIDE(x, ADD(ABS(x), 1.0))


@converter("Celu")
@in_fp32
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return WHERE(LESS(x, 0.0), MULTIPLY(arithmetic.EXPM1(DIVIDE(x, alpha)), alpha), x)


@converter("Selu")
@in_fp32
def selu(
    x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Array:
    return MULTIPLY(ELU(x, alpha=alpha), gamma)


@converter("Gelu")
def gelu(x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    return GELU(x, approximate=approximate, cancels=True)


@converter("Swish")
@in_fp32
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return activations.SILU(x) if alpha == 1 else MULTIPLY(x, SIGMOID(MULTIPLY(x, alpha)))


@converter("HardSigmoid")
@in_fp32
def hard_sigmoid(x: Any, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return CLIP(ADD(MULTIPLY(x, alpha), beta), 0.0, 1.0)


converter("HardSwish")(in_fp32(lambda x: MULTIPLY(x, hard_sigmoid(x, alpha=1 / 6))))


@converter("ThresholdedRelu")
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return MASK(x, LESS(alpha, x))


# Those that an attribute can name, each with the names of its parameters in their order.
ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Affine": (lambda x, alpha=1.0, beta=0.0: alpha * x + beta, ("alpha", "beta")),
    "Clip": (clip_by_attributes, ("min", "max")),
    "Elu": (elu, ("alpha",)),
    "HardSigmoid": (hard_sigmoid, ("alpha", "beta")),
    "LeakyRelu": (leaky_relu, ("alpha",)),
    "Relu": (activations.RELU, ()),
    "ScaledTanh": (lambda x, alpha=1.0, beta=1.0: alpha * TANH(beta * x), ("alpha", "beta")),
    "Selu": (selu, ("alpha", "gamma")),
    "Sigmoid": (SIGMOID, ()),
    "Softplus": (SOFTPLUS, ()),
    "Softsign": (softsign, ()),
    "Tanh": (TANH, ()),
    "ThresholdedRelu": (thresholded_relu, ("alpha",)),
}


@converter("Cast")
def cast_to(x: Array, *, to: int, saturate: int = 1, round_mode: Rounding = "up") -> Array:
    return convert(x, to_dtype(to), saturate, round_mode)


@converter("CastLike")
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: Rounding = "up") -> Array:
    return convert(x, like.dtype, saturate, round_mode)


def _as_text(x: Array) -> Array:
    """Numbers that a cast reads back exactly."""
    plain = x if x.dtype.kind in "iu" or x.dtype in (F16, F64) else x.astype(F32)
    words = plain.astype(str).ravel().tolist()
    spelled = [SPELLINGS.get(word, word.removesuffix(".0")) for word in words]
    return np.array(spelled, object).reshape(x.shape)


def _as_integers(words: Array) -> Array:
    """Fractions are dropped, and so are the bits beyond 64."""

    def whole(word: str) -> int:
        try:
            return int(word)  # a float would lose digits
        except ValueError:
            return int(float(word))

    bits = np.array([whole(word) % 2**64 for word in words.flat], np.uint64)
    return bits.view(np.int64).reshape(words.shape)


def convert(x: Array, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Array:
    if x.dtype == dtype:
        return x
    if dtype.hasobject:
        return _as_text(np.asarray(x))
    if x.dtype.hasobject:
        x = _as_integers(np.asarray(x)) if "int" in dtype.name else np.asarray(x).astype(F64)
    if dtype.itemsize > 1 or dtype.kind in "biu":
        return cast(x, dtype)
    x = np.asarray(x)
    if dtype.name == "float8_e8m0fnu":
        return onnx.numpy_helper.to_float8e8m0(x, bool(saturate), round_mode).astype(dtype)
    if saturate and dtype.name.startswith("float8"):
        return onnx.numpy_helper.saturate_cast(x, dtype)
    return x.astype(dtype)
