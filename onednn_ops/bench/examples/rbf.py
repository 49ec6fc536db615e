"""The RBF kernel between two sets of points, as kernel methods and Gaussian processes use it."""

import timeit
from functools import partial

import numpy as np
from numpy.typing import NDArray

import onednn_ops as dnn


@dnn.jit
def rbf(x: NDArray, y: NDArray, gamma: float) -> NDArray:
    squared = (x**2).sum(axis=1)[:, None] + (y**2).sum(axis=1)[None, :] - 2 * x @ y.T
    return np.exp(-gamma * np.maximum(squared, 0))


def inputs(points: int = 2000, features: int = 64) -> tuple[NDArray, NDArray, float]:
    x, y = np.random.default_rng(0).standard_normal((2, points, features), np.float32)
    return x, y, 1 / features


if __name__ == "__main__":
    from onednn_ops.testing import assert_close

    args, plain = inputs(), rbf.__wrapped__
    assert_close(rbf(*args), plain(*args))
    for name, f in ("jit", rbf), ("NumPy", plain):
        seconds = min(timeit.repeat(partial(f, *args), number=1, repeat=5))
        print(f"{name}: {1e3 * seconds:.2f} ms")
