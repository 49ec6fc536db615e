"""The programs that Numba cannot compile as they are, with the loops that its users would write."""

import math

import numpy as np

from onednn_ops.bench.programs import Doubles, Integers, Singles


def black_scholes(
    spot: Doubles, strike: Doubles, years: Doubles, rate: float, volatility: float
) -> tuple[Doubles, Doubles]:
    call, put = np.empty_like(spot), np.empty_like(spot)
    for i in range(len(spot)):
        spread = volatility * math.sqrt(years[i])
        d1 = (math.log(spot[i] / strike[i]) + (rate + 0.5 * volatility**2) * years[i]) / spread
        d2 = d1 - spread
        n1 = 0.5 * (1 + math.erf(d1 / math.sqrt(2)))
        n2 = 0.5 * (1 + math.erf(d2 / math.sqrt(2)))
        discounted = strike[i] * math.exp(-rate * years[i])
        call[i] = spot[i] * n1 - discounted * n2
        put[i] = call[i] - spot[i] + discounted
    return call, put


def life(board: Integers, steps: int) -> Integers:
    rows, columns = board.shape
    for _ in range(steps):
        after = np.empty_like(board)
        for i in range(rows):
            above, row, below = board[i - 1], board[i], board[(i + 1) % rows]
            for j in range(columns):
                left, right = j - 1, j + 1 if j + 1 < columns else 0
                neighbours = above[left] + above[j] + above[right] + row[left] + row[right]
                neighbours += below[left] + below[j] + below[right]
                after[i, j] = (neighbours == 3) | ((row[j] == 1) & (neighbours == 2))
        board = after
    return board


def network(
    x: Singles, w1: Singles, b1: Singles, w2: Singles, b2: Singles, w3: Singles, b3: Singles
) -> Singles:
    hidden = np.maximum(x @ w1 + b1, np.float32(0))
    hidden = np.maximum(hidden @ w2 + b2, np.float32(0))
    out = hidden @ w3 + b3
    for i in range(len(out)):
        odds = np.exp(out[i] - out[i].max())
        out[i] = odds / odds.sum()
    return out
