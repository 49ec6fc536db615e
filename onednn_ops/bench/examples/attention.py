"""A causal multi-head attention block with its residual connection and layer norm."""

import math
import timeit
from functools import partial

import numpy as np
from numpy.typing import NDArray

import onednn_ops as dnn

HEADS = 8


def softmax(x: NDArray) -> NDArray:
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(x: NDArray, gain: NDArray, shift: NDArray) -> NDArray:
    mean = x.mean(axis=-1, keepdims=True)
    variance = x.var(axis=-1, keepdims=True)
    return (x - mean) / np.sqrt(variance + 1e-5) * gain + shift


@dnn.jit
def attention(x: NDArray, p: dict[str, NDArray]) -> NDArray:
    batch, length, width = x.shape

    def heads(y: NDArray) -> NDArray:
        return y.reshape(batch, length, HEADS, -1).transpose(0, 2, 1, 3)

    q = heads(x @ p["wq"] + p["bq"])
    k = heads(x @ p["wk"] + p["bk"])
    v = heads(x @ p["wv"] + p["bv"])
    scores = q @ k.transpose(0, 1, 3, 2) / math.sqrt(width // HEADS)
    causal = np.tril(np.ones((length, length), bool))
    weights = softmax(np.where(causal, scores, -np.inf))
    mixed = (weights @ v).transpose(0, 2, 1, 3).reshape(batch, length, width)
    return layer_norm(x + mixed @ p["wo"] + p["bo"], p["gain"], p["shift"])


def inputs(
    batch: int = 4, length: int = 512, width: int = 512
) -> tuple[NDArray, dict[str, NDArray]]:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> NDArray:
        return rng.standard_normal(shape, np.float32)

    p = {"gain": 1 + 0.1 * normal(width), "shift": 0.1 * normal(width)}
    for letter in "qkvo":
        p[f"w{letter}"] = normal(width, width) / math.sqrt(width)
        p[f"b{letter}"] = 0.1 * normal(width)
    return normal(batch, length, width), p


if __name__ == "__main__":
    from onednn_ops.testing import assert_close

    args, plain = inputs(), attention.__wrapped__
    assert_close(attention(*args), plain(*args))
    for name, f in ("jit", attention), ("NumPy", plain):
        seconds = min(timeit.repeat(partial(f, *args), number=1, repeat=5))
        print(f"{name}: {1e3 * seconds:.2f} ms")
