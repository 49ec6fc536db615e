"""One step of gradient descent on a classifier of MNIST's size.

NumPy has no `grad`, so it is timed twice: undecorated, and with backpropagation written by hand.
"""

import timeit
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

import onednn_ops as dnn

Layers = list[tuple[NDArray, NDArray]]  # weights and biases

RATE = 0.1


def loss(layers: Layers, x: NDArray, labels: NDArray) -> np.floating:
    for w, b in layers[:-1]:
        x = np.maximum(x @ w + b, 0)
    w, b = layers[-1]
    logits = x @ w + b
    logits = logits - logits.max(axis=1, keepdims=True)
    log_p = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return -log_p[np.arange(len(labels)), labels].mean()


@dnn.jit
def mlp_step(layers: Layers, x: NDArray, labels: NDArray) -> tuple[Layers, np.floating]:
    gradients = dnn.grad(loss)(layers, x, labels)
    pairs = zip(layers, gradients, strict=True)
    return [(w - RATE * dw, b - RATE * db) for (w, b), (dw, db) in pairs], loss(layers, x, labels)


def by_hand(layers: Layers, x: NDArray, labels: NDArray) -> tuple[Layers, np.floating]:
    seen = [x]
    for w, b in layers[:-1]:
        seen.append(np.maximum(seen[-1] @ w + b, 0))
    w, b = layers[-1]
    logits = seen[-1] @ w + b
    p = np.exp(logits - logits.max(axis=1, keepdims=True))
    p /= p.sum(axis=1, keepdims=True)
    rows = np.arange(len(labels))
    value = -np.log(p[rows, labels]).mean()
    p[rows, labels] -= 1
    g, updated = p / len(labels), Layers()
    for (w, b), h in zip(reversed(layers), reversed(seen), strict=True):
        updated.insert(0, (w - RATE * (h.T @ g), b - RATE * g.sum(axis=0)))
        if h is not x:
            g = (g @ w.T) * (h > 0)
    return updated, value


def undecorated(layers: Layers, x: NDArray, labels: NDArray) -> tuple[Layers, np.floating]:
    with dnn.device("numpy"):
        return mlp_step.__wrapped__(layers, x, labels)


def inputs(
    batch: int = 128, widths: tuple[int, ...] = (784, 512, 256, 10)
) -> tuple[Layers, NDArray, NDArray]:
    rng = np.random.default_rng(0)
    layers = [
        (rng.standard_normal((m, n), np.float32) * (2 / m) ** 0.5, np.zeros(n, np.float32))
        for m, n in pairwise(widths)
    ]
    return layers, rng.random((batch, widths[0]), np.float32), rng.integers(0, widths[-1], batch)


if __name__ == "__main__":
    from onednn_ops.testing import assert_close

    args = inputs()
    layers, value = mlp_step(*args)
    for plain in undecorated, by_hand:
        expected_layers, expected_value = plain(*args)
        assert_close(value, expected_value)
        for layer, expected in zip(layers, expected_layers, strict=True):
            assert_close(layer, expected)
    for name, f in ("jit", mlp_step), ("NumPy", undecorated), ("NumPy by hand", by_hand):
        seconds = min(timeit.repeat(partial(f, *args), number=1, repeat=20))
        print(f"{name}: {1e3 * seconds:.2f} ms")
