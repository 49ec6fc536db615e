"""Random numbers, drawn on every run. With a seed, every run draws the same."""

import numpy as np
from onnx import TensorProto

from onednn_ops.base.dtypes import F32, F64, Array, DType
from onednn_ops.base.spec import Ints, Shape
from onednn_ops.onnx.converters.registry import cast, converter, is_constant
from onednn_ops.onnx.types import to_dtype
from onednn_ops.ops.arithmetic import ADD
from onednn_ops.ops.logic import EQUAL, LESS
from onednn_ops.ops.random import DRAW, DROPOUT
from onednn_ops.ops.reductions import ARGMAX
from onednn_ops.ops.views import PERMUTE


def _draw(method: str, *parameters: float, shape: Shape, dtype: DType, seed: float | None) -> Array:
    bits = None if seed is None else int(np.float32(seed).view(np.uint32))
    return DRAW(shape=shape, dtype=dtype, method=method, parameters=parameters, seed=bits)


def _result(like: Array | None, shape: Ints, dtype: int) -> tuple[Shape, DType]:
    if like is None:
        return shape, to_dtype(dtype) if dtype else F32
    return like.shape, to_dtype(dtype) if dtype else like.dtype


@converter("RandomNormal", "RandomNormalLike", varies=True)
def normal(
    like: Array | None = None,
    *,
    mean: float = 0.0,
    scale: float = 1.0,
    shape: Ints = (),
    dtype: int = 0,
    seed: float | None = None,
) -> Array:
    sizes, kind = _result(like, shape, dtype)
    return _draw("normal", mean, scale, shape=sizes, dtype=kind, seed=seed)


@converter("RandomUniform", "RandomUniformLike", varies=True)
def uniform(
    like: Array | None = None,
    *,
    low: float = 0.0,
    high: float = 1.0,
    shape: Ints = (),
    dtype: int = 0,
    seed: float | None = None,
) -> Array:
    sizes, kind = _result(like, shape, dtype)
    return _draw("uniform", low, high, shape=sizes, dtype=kind, seed=seed)


@converter("Bernoulli", varies=True)
def bernoulli(chances: Array, *, dtype: int = 0, seed: float | None = None) -> Array:
    """The schema's function has the comparison the wrong way round."""
    shape, kind = _result(chances, (), dtype)
    return cast(LESS(_draw("uniform", 0, 1, shape=shape, dtype=F64, seed=seed), chances), kind)


@converter("Multinomial", varies=True)
def multinomial(
    logits: Array,
    *,
    dtype: int = TensorProto.INT32,
    sample_size: int = 1,
    seed: float | None = None,
) -> Array:
    noise = _draw("gumbel", 0, 1, shape=(sample_size, *logits.shape), dtype=F64, seed=seed)
    classes = ARGMAX(ADD(cast(logits, F64), noise), axis=-1, keepdims=False)
    return cast(PERMUTE(classes, axes=None), to_dtype(dtype))


@converter("Dropout", varies=True)
def dropout(
    x: Array,
    ratio: Array | float | None = None,
    training: Array | None = None,
    *,
    seed: int | None = None,
    outputs: int,
) -> Array | tuple[Array, ...]:
    if training is None or is_constant(training, 0):
        # The mask is seldom read, and making it from the shape would stop fusion.
        return (x, np.logical_or(EQUAL(x, x), True)) if outputs > 1 else x
    return tuple(DROPOUT(x, np.array(0.5) if ratio is None else ratio, training, seed=seed))
