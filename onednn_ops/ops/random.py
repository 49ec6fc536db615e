"""Random numbers, drawn by NumPy on every call. With a seed, every call draws the same."""

import numpy as np

from onednn_ops.base.dtypes import BF16, BOOL, F32, Array, DType
from onednn_ops.base.spec import Ints, Shape, Spec
from onednn_ops.core.op import Op, Sample


def _drawn(shape: Shape, dtype: DType, **distribution: object) -> Spec:
    if any(size < 0 for size in shape):
        raise ValueError(f"no array has the shape {shape}")
    return Spec(shape, dtype)


def _draw(
    shape: Ints, dtype: DType, method: str, parameters: tuple[float, ...], seed: int | None
) -> Array:
    return getattr(np.random.default_rng(seed), method)(*parameters, shape).astype(dtype)


def _from_standard_draws(
    shape: Ints, dtype: DType, method: str, parameters: tuple[float, ...], seed: int
) -> Array:
    rng, (a, b) = np.random.default_rng(seed), parameters
    if method == "uniform":
        return (a + (b - a) * rng.random(shape)).astype(dtype)
    return (a + b * rng.standard_normal(shape)).astype(dtype)


# `method` is one of numpy.random.Generator's.
DRAW = Op(
    "draw",
    _drawn,
    _draw,
    varies=True,
    moves=True,
    restated=_from_standard_draws,
    samples=[
        Sample(shape=(5, 33), dtype=dtype, method=method, parameters=(-1.0, 3.0), seed=7)
        for method in ("uniform", "normal")
        for dtype in (F32, BF16)
    ],
)


def _dropout(x: Array, ratio: Array, training: Array, seed: int | None) -> tuple[Array, Array]:
    if not training:
        return x.copy(), np.ones(x.shape, BOOL)
    share = float(ratio.item())
    keep = np.asarray(np.random.RandomState(seed).uniform(0, 1, x.shape) >= share)
    return np.asarray(keep * x / (1 - share)).astype(x.dtype), keep


def _dropped_one_by_one(x: Array, ratio: Array, training: Array, seed: int) -> tuple[Array, Array]:
    rng, share = np.random.RandomState(seed), float(ratio) if training else 0.0
    y, keep = np.empty(x.shape, x.dtype), np.empty(x.shape, BOOL)
    for place, item in np.ndenumerate(x):
        keep[place] = kept = rng.random_sample() >= share
        y[place] = float(item) * kept / (1 - share)
    return y, keep


# x with a share of its items zeroed and the rest scaled up, if `training`; and which were kept.
DROPOUT = Op(
    "dropout",
    lambda x, ratio, training, seed: (Spec(x.shape, x.dtype), Spec(x.shape, BOOL)),
    _dropout,
    results=2,
    varies=True,
    moves=True,
    restated=_dropped_one_by_one,
    samples=[Sample((5, 33), np.array(0.75), np.array(on), seed=7) for on in (True, False)],
)
