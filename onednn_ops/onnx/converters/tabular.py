"""The domain ai.onnx.ml: scaling and encoding of features, and linear models."""

from collections.abc import Hashable, Iterable, Sequence
from statistics import NormalDist
from typing import Literal

import numpy as np

from onednn_ops.base.dtypes import F32, F64, INT64, Array, is_float
from onednn_ops.base.spec import Ints
from onednn_ops.onnx.converters.reductions import lp_norm
from onednn_ops.onnx.converters.registry import Floats, Strings, cast, converter
from onednn_ops.ops.activations import SIGMOID
from onednn_ops.ops.arithmetic import ADD, DIVIDE, MULTIPLY, SUBTRACT
from onednn_ops.ops.indexing import CONCATENATE, TAKE
from onednn_ops.ops.logic import EQUAL, LESS, NOT_EQUAL, WHERE
from onednn_ops.ops.matmul import MATMUL
from onednn_ops.ops.normalization import SOFTMAX
from onednn_ops.ops.reductions import ARGMAX, MAX, SUM

Transform = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
TEXT = np.dtype(object)


def _real(x: Array) -> Array:
    return x if x.dtype == F64 else cast(x, F32)


def _for_features(name: str, values: Array, x: Array) -> Array:
    if values.size == 1:
        return values.reshape(())
    if x.shape[-1:] != values.shape:
        raise ValueError(f"{name} has {values.size} values, which do not fit shape {x.shape}")
    return values


def _only(name: str, *choices: Array | None) -> Array:
    """Of the attributes that give the same thing in different dtypes, the one that is set."""
    given = [x for x in choices if x is not None and x.size]
    if len(given) != 1:
        raise ValueError(f"expected one list of {name}, got {len(given)}")
    return given[0]


@converter("Scaler")
def scaler(x: Array, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Array:
    centred = SUBTRACT(_real(x), _for_features("offset", np.array(offset, F32), x))
    return cast(MULTIPLY(centred, _for_features("scale", np.array(scale, F32), x)), F32)


@converter("Normalizer")
def normalizer(x: Array, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Array:
    x = _real(x)
    if norm == "MAX":
        divisor = MAX(x, axis=-1, keepdims=True)
    else:
        divisor = lp_norm(x, int(norm[1]), lambda terms: SUM(terms, axis=-1, keepdims=True))
    return cast(WHERE(EQUAL(divisor, 0.0), x, DIVIDE(x, divisor)), F32)


@converter("Binarizer")
def binarizer(x: Array, *, threshold: float = 0.0) -> Array:
    return cast(LESS(threshold, x), x.dtype)


@converter("Imputer")
def imputer(
    x: Array,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Array:
    values = _only("imputed values", np.array(imputed_value_floats), np.array(imputed_value_int64s))
    replaced = replaced_value_float if is_float(x.dtype) else replaced_value_int64
    missing = NOT_EQUAL(x, x) if np.isnan(replaced) else EQUAL(x, replaced)
    return WHERE(missing, _for_features("the imputed value", values.astype(x.dtype), x), x)


def _hashed(values: Array) -> Iterable[Hashable]:
    """Any NaN matches any other."""
    return (None if value != value else value for value in values.ravel().tolist())


def _looked_up(x: Array, keys: Array, values: Array, default: Array | float | str) -> Array:
    if keys.shape != values.shape:
        raise ValueError(f"there are {keys.size} keys and {values.size} values")
    if x.dtype.hasobject != keys.dtype.hasobject:
        raise TypeError(f"keys of dtype {keys.dtype} cannot match an input of dtype {x.dtype}")
    places = {key: place for place, key in enumerate(_hashed(keys))}
    choices = np.append(values, np.array(default, values.dtype))
    return choices[[places.get(key, -1) for key in _hashed(x)]].reshape(x.shape)


@converter("LabelEncoder", opaque=True)
def class_encoder(
    x: Array,
    *,
    classes_strings: Strings = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Array:
    words, numbers = np.array(classes_strings, TEXT), np.arange(len(classes_strings))
    if x.dtype.hasobject:
        return _looked_up(x, words, numbers, default_int64)
    return _looked_up(x, numbers, words, default_string)


@converter("LabelEncoder", since=2, opaque=True)
def label_encoder(
    x: Array,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_strings: Strings = (),
    keys_tensor: Array | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Strings = (),
    values_tensor: Array | None = None,
) -> Array:
    dtypes = F32, INT64, TEXT
    keys = _only(
        "keys", keys_tensor, *map(np.array, (keys_floats, keys_int64s, keys_strings), dtypes)
    )
    lists = map(np.array, (values_floats, values_int64s, values_strings), dtypes)
    values = _only("values", values_tensor, *lists)
    number = default_float if is_float(values.dtype) else default_int64
    default = default_string if values.dtype.hasobject else number
    return _looked_up(x, keys, values, default if default_tensor is None else default_tensor)


@converter("OneHotEncoder", opaque=True)
def one_hot_encoder(
    x: Array, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: int = 1
) -> Array:
    categories = _only("categories", np.array(cats_int64s), np.array(cats_strings, TEXT))
    columns = np.arange(categories.size)
    places = _looked_up(x if x.dtype.hasobject else x.astype(INT64), categories, columns, -1)
    if not zeros and (unknown := x[places < 0].tolist()):
        raise ValueError(f"{unknown[0]!r} is not one of the categories")
    return (places[..., None] == columns).astype(F32)


def _probit(p: float) -> float:
    return NormalDist().inv_cdf(p) if 0 < p < 1 else {0.0: -np.inf, 1.0: np.inf}.get(p, np.nan)


def transformed(scores: Array, how: Transform) -> Array:
    match how:
        case "SOFTMAX":
            return SOFTMAX(scores, axis=-1)
        case "SOFTMAX_ZERO":  # zeros take no part
            return SOFTMAX(WHERE(EQUAL(scores, 0.0), -np.inf, scores), axis=-1)
        case "LOGISTIC":
            return SIGMOID(scores)
        case "PROBIT":
            return np.vectorize(_probit, [F32])(np.asarray(scores))
    return scores


def labels_of(numbers: Sequence[int], words: Sequence[str]) -> Array:
    return _only("labels", np.array(numbers, INT64), np.array(words, TEXT))


def two_scores(second: Array, are_chances: bool) -> Array:
    """From the second class's alone. ONNX does not say how; this is onnxruntime's way."""
    return CONCATENATE(SUBTRACT(float(are_chances), second), second, axis=1)


def _scores(x: Array, coefficients: Floats, intercepts: Floats, count: int) -> Array:
    x = _real(x[None] if x.ndim == 1 else x)
    if x.ndim != 2 or len(coefficients) != count * x.shape[1] or len(intercepts) not in (0, count):
        raise ValueError(
            f"{len(coefficients)} coefficients and {len(intercepts)} intercepts"
            f" do not give {count} scores for shape {x.shape}"
        )
    y = MATMUL(x, np.array(coefficients, x.dtype).reshape(count, -1).T)
    return cast(ADD(y, np.array(intercepts, x.dtype)) if intercepts else y, F32)


@converter("LinearRegressor")
def linear_regressor(
    x: Array,
    *,
    coefficients: Floats = (),
    intercepts: Floats = (),
    post_transform: Transform = "NONE",
    targets: int = 1,
) -> Array:
    return transformed(_scores(x, coefficients, intercepts, targets), post_transform)


@converter("LinearClassifier")
def linear_classifier(
    x: Array,
    *,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    coefficients: Floats,
    intercepts: Floats = (),
    multi_class: int = 0,  # it says how the model was trained
    post_transform: Transform = "NONE",
    outputs: int,
) -> tuple[Array, Array]:
    labels = labels_of(classlabels_ints, classlabels_strings)
    binary = labels.size <= 2 and len(coefficients) == x.shape[-1]
    scores = _scores(x, coefficients, intercepts, 1 if binary else labels.size)
    if binary and labels.size == 2:
        best = cast(LESS(0.0, scores[:, 0]), INT64)
        scores = two_scores(scores, are_chances=post_transform in ("NONE", "PROBIT"))
    else:
        best = ARGMAX(scores, axis=1, keepdims=False)
    return TAKE(labels, best, axis=0), transformed(scores, post_transform)


@converter("ZipMap", opaque=True)
def zip_map(
    x: Array, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()
) -> list[dict[int | str, float]]:
    labels: Sequence[int | str] = classlabels_int64s or classlabels_strings
    return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(x).tolist()]
