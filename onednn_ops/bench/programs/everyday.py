"""Everyday programs in float64 and integers, each after the function that makes its inputs."""

import numpy as np

from onednn_ops.bench.programs import Doubles, Integers


def option_inputs(size: int) -> tuple[Doubles, Doubles, Doubles, float, float]:
    """For `options.black_scholes`."""
    rng = np.random.default_rng(0)
    spot, strike = rng.uniform(50, 150, size), rng.uniform(50, 150, size)
    return spot, strike, rng.uniform(0.1, 5, size), 0.02, 0.3


def reaction_inputs(size: int, steps: int) -> tuple[Doubles, Doubles, int]:
    rng = np.random.default_rng(0)
    return rng.uniform(0.5, 1, (size, size)), rng.uniform(0, 0.25, (size, size)), steps


def reaction_diffusion(u: Doubles, v: Doubles, steps: int) -> tuple[Doubles, Doubles]:
    """The Gray-Scott model, with fixed edges."""
    feed, kill = 0.035, 0.065
    u, v = u.copy(), v.copy()
    for _ in range(steps):
        inner_u, inner_v = u[1:-1, 1:-1], v[1:-1, 1:-1]
        laplace_u = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * inner_u
        laplace_v = v[:-2, 1:-1] + v[2:, 1:-1] + v[1:-1, :-2] + v[1:-1, 2:] - 4 * inner_v
        reaction = inner_u * inner_v * inner_v
        u[1:-1, 1:-1] += 0.16 * laplace_u - reaction + feed * (1 - inner_u)
        v[1:-1, 1:-1] += 0.08 * laplace_v + reaction - (feed + kill) * inner_v
    return u, v


def centre_inputs(size: int, centres: int, features: int) -> tuple[Doubles, Doubles]:
    rng = np.random.default_rng(0)
    return rng.normal(size=(size, features)), rng.normal(size=(centres, features))


def nearest_centres(points: Doubles, centres: Doubles) -> Integers:
    distances = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2)
    return distances.argmin(axis=1)


def point_inputs(size: int) -> tuple[Doubles]:
    return (np.random.default_rng(0).normal(size=(size, 3)),)


def pairwise_distances(points: Doubles) -> Doubles:
    differences = points[:, None, :] - points[None, :, :]
    return np.sqrt((differences**2).sum(axis=-1))


def life_inputs(size: int, steps: int) -> tuple[Integers, int]:
    return np.random.default_rng(0).integers(0, 2, (size, size)), steps


def life(board: Integers, steps: int) -> Integers:
    """Conway's game, on a torus."""
    for _ in range(steps):
        neighbours = np.zeros_like(board)
        for down in (-1, 0, 1):
            for right in (-1, 0, 1):
                if down or right:
                    neighbours += np.roll(np.roll(board, down, axis=0), right, axis=1)
        board = ((neighbours == 3) | ((board == 1) & (neighbours == 2))).astype(np.int64)
    return board


def regression_inputs(size: int, features: int, steps: int) -> tuple[Doubles, Doubles, float, int]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(size, features))
    labels = x[:, 0] - x[:, 1] + rng.normal(size=size) > 0
    return x, labels.astype(np.float64), 0.5, steps


def logistic_regression(x: Doubles, labels: Doubles, rate: float, steps: int) -> Doubles:
    """The weights after some steps of gradient descent."""
    weights = np.zeros(x.shape[1])
    for _ in range(steps):
        predicted = 1 / (1 + np.exp(-(x @ weights)))
        weights -= rate * (x.T @ (predicted - labels)) / len(labels)
    return weights
