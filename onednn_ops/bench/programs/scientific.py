"""Scientific kernels that give a compiler little to gain or much to trace, after their inputs."""

from itertools import pairwise

import numpy as np

from onednn_ops.bench.programs import Doubles, Floats, Singles


def matrices(size: int, count: int) -> list[Doubles]:
    rng = np.random.default_rng(0)
    return [rng.normal(size=(size, size)) for _ in range(count)]


def wave_inputs(size: int, steps: int) -> tuple[Doubles, int]:
    return matrices(size, 1)[0], steps


def wave(start: Doubles, steps: int) -> Doubles:
    """A membrane that starts at rest, stepped in place by the leapfrog method."""
    height, speed = start.copy(), np.zeros_like(start)
    for _ in range(steps):
        around = height[:-2, 1:-1] + height[2:, 1:-1] + height[1:-1, :-2] + height[1:-1, 2:]
        speed[1:-1, 1:-1] += 0.25 * (around - 4 * height[1:-1, 1:-1])
        height[1:-1, 1:-1] += speed[1:-1, 1:-1]
    return height


def cheapest_paths(cost: Doubles) -> Doubles:
    """The least cost of reaching each cell from the top row, straight down or diagonally."""
    total = cost.copy()
    for i in range(1, len(total)):
        above = total[i - 1]
        total[i, 1:-1] += np.minimum(np.minimum(above[:-2], above[2:]), above[1:-1])
        total[i, 0] += np.minimum(above[0], above[1])
        total[i, -1] += np.minimum(above[-2], above[-1])
    return total


def oscillation_inputs(size: int) -> tuple[Doubles, Doubles, Doubles]:
    return np.zeros((size, size)), np.linspace(1, 20, size), np.linspace(0, 5, size)


def oscillations(out: Doubles, frequencies: Doubles, times: Doubles) -> Doubles:
    """Fill each row with a damped oscillation."""
    for i in range(len(frequencies)):
        out[i] = np.exp(-0.1 * frequencies[i] * times) * np.cos(frequencies[i] * times)
    return out


def least_squares_inputs(size: int, steps: int) -> tuple[Singles, Singles, int]:
    rng = np.random.default_rng(0)
    a = rng.standard_normal((size, size), np.float32) / np.float32(3 * size**0.5)
    return a, rng.standard_normal(size, np.float32), steps


def least_squares(a: Singles, b: Singles, steps: int) -> Singles:
    """Landweber's iteration, which converges as the norm of `a` is below one."""
    x = b @ a
    for _ in range(steps):
        x += (b - a @ x) @ a
    return x


def network_inputs(size: int, widths: tuple[int, int, int, int]) -> list[Singles]:
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(size, widths[0]))]
    for fan_in, fan_out in pairwise(widths):
        arrays += [rng.normal(0, fan_in**-0.5, (fan_in, fan_out)), rng.normal(0, 0.1, fan_out)]
    return [array.astype(np.float32) for array in arrays]


def network(
    x: Singles, w1: Singles, b1: Singles, w2: Singles, b2: Singles, w3: Singles, b3: Singles
) -> Singles:
    hidden = np.maximum(x @ w1 + b1, 0)
    hidden = np.maximum(hidden @ w2 + b2, 0)
    logits = hidden @ w3 + b3
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def product_chain(a: Doubles, b: Doubles, c: Doubles, d: Doubles) -> Doubles:
    return a @ b @ c @ d


def factor_and_sort(a: Doubles, b: Doubles) -> tuple[Floats, Floats, Floats]:
    return np.linalg.solve(a, b), np.linalg.inv(b), np.sort(a)


def series_inputs(size: int) -> tuple[Doubles, Doubles]:
    rng = np.random.default_rng(0)
    return rng.normal(size=size).cumsum(), rng.normal(size=size).cumsum()


def time_warping(a: Doubles, b: Doubles) -> Doubles:
    """The cost of aligning each start of one series with each start of the other."""
    cost = np.full((len(a) + 1, len(b) + 1), np.inf)
    cost[0, 0] = 0
    for i in range(len(a)):
        for j in range(len(b)):
            cost[i + 1, j + 1] = abs(a[i] - b[j]) + min(cost[i, j], cost[i, j + 1], cost[i + 1, j])
    return cost[1:, 1:]
