"""Random numbers, drawn on every run. With a seed, every run draws the same."""

from typing import Any

import numpy as np
from onnx import TensorProto

from onednn_ops.base.dtypes import Array
from onednn_ops.onnx.converters.registry import Ints, converter
from onednn_ops.onnx.types import to_dtype


def _draw(method: str, bounds: Any, like: Any, shape: Ints, dtype: int, seed: Any) -> Array:
    rng = np.random.default_rng(None if seed is None else np.float32(seed).view(np.uint32))
    values = getattr(rng, method)(*bounds, shape if like is None else like.shape)
    if dtype or like is None:
        return values.astype(to_dtype(dtype or TensorProto.FLOAT))
    return values.astype(like.dtype)


@converter("RandomNormal", "RandomNormalLike", opaque=True)
def normal(
    like: Any = None,
    *,
    mean: float = 0.0,
    scale: float = 1.0,
    shape: Ints = (),
    dtype: int = 0,
    seed: float | None = None,
) -> Any:
    return _draw("normal", (mean, scale), like, shape, dtype, seed)


@converter("RandomUniform", "RandomUniformLike", opaque=True)
def uniform(
    like: Any = None,
    *,
    low: float = 0.0,
    high: float = 1.0,
    shape: Ints = (),
    dtype: int = 0,
    seed: float | None = None,
) -> Any:
    return _draw("uniform", (low, high), like, shape, dtype, seed)


@converter("Multinomial", opaque=True)
def multinomial(
    logits: Any, *, dtype: int = TensorProto.INT32, sample_size: int = 1, seed: float | None = None
) -> Any:
    shape = (sample_size, *logits.shape)
    noise = _draw("gumbel", (0, 1), None, shape, TensorProto.DOUBLE, seed)
    return (logits.astype(float) + noise).argmax(-1).T.astype(to_dtype(dtype))
