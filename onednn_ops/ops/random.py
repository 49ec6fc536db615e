"""Random numbers, drawn by NumPy on every call. With a seed, every call draws the same."""

import numpy as np

from onednn_ops.base.dtypes import BOOL, Array, DType
from onednn_ops.base.spec import Ints, Shape, Spec
from onednn_ops.core.op import Op


def _drawn(shape: Shape, dtype: DType, **distribution: object) -> Spec:
    if any(size < 0 for size in shape):
        raise ValueError(f"no array has the shape {shape}")
    return Spec(shape, dtype)


def _draw(
    shape: Ints, dtype: DType, method: str, parameters: tuple[float, ...], seed: int | None
) -> Array:
    return getattr(np.random.default_rng(seed), method)(*parameters, shape).astype(dtype)


# `method` is one of numpy.random.Generator's.
DRAW = Op("draw", _drawn, _draw, varies=True, moves=True)


def _dropout(x: Array, ratio: Array, training: Array, seed: int | None) -> tuple[Array, Array]:
    if not training:
        return x.copy(), np.ones(x.shape, BOOL)
    share = float(ratio.item())
    keep = np.asarray(np.random.RandomState(seed).uniform(0, 1, x.shape) >= share)
    return np.asarray(keep * x / (1 - share)).astype(x.dtype), keep


# x with a share of its items zeroed and the rest scaled up, if `training`; and which were kept.
DROPOUT = Op(
    "dropout",
    lambda x, ratio, training, seed: (Spec(x.shape, x.dtype), Spec(x.shape, BOOL)),
    _dropout,
    results=2,
    varies=True,
    moves=True,
)
