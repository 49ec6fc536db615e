"""Plain references, and ordinary examples for them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

F32 = np.float32
_rng = np.random.default_rng(0)


class Entry(NamedTuple):
    kernel: Any
    reference: Any
    inputs: list
    options: dict = {}  # noqa: RUF012


def normal(*shape):
    return _rng.standard_normal(shape, F32)


def integers(low, high, shape, dtype=np.int64):
    return _rng.integers(low, high, shape, dtype)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def layer_norm(x, gain, bias):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias


def rms_norm(x, gain):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain


def batch_norm(x, mean, variance):
    return (x - mean[:, None, None]) / np.sqrt(variance[:, None, None] + 1e-5)


def rotated(x, cos, sin):
    a, b = np.split(x, 2, -1)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def angles(positions, d):
    return positions[:, None] * 10000.0 ** (-np.arange(0, d, 2) / d)


def rotary(x, positions):
    theta = angles(positions, x.shape[-1])
    return rotated(x, np.cos(theta), np.sin(theta))


def scores(q, k):
    return q @ k.swapaxes(-1, -2) / F32(np.sqrt(q.shape[-1]))


def attention(q, k, v):
    return softmax(scores(q, k)) @ v


def masked_attention(q, k, v, mask):
    """A query that may see nothing gets zeros."""
    weights = softmax(np.where(mask, scores(q, k), -np.inf))
    return np.where(mask.any(-1, keepdims=True), weights, 0) @ v


def causal_attention(q, k, v):
    """The queries are the last of the sequence."""
    n, m = q.shape[-2], k.shape[-2]
    return softmax(np.where(np.tri(n, m, m - n, bool), scores(q, k), -np.inf)) @ v


def grouped_attention(q, k, v):
    return attention(q, *(np.repeat(x, len(q) // len(k), 0) for x in (k, v)))


def windows(x, size, pad=0, fill=0):
    """Square windows at a stride of 2."""
    x = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=fill)
    return sliding_window_view(x, (size, size), (2, 3))[:, :, ::2, ::2]


def max_pool(x):
    return windows(x, 3, 1, -np.inf).max((-1, -2))


def average_pool(x):
    """2x2, where a window that overhangs the edge averages what it covers."""
    edges = [(0, 0), (0, 0), (0, x.shape[2] % 2), (0, x.shape[3] % 2)]
    total, count = (windows(np.pad(y, edges), 2).sum((-1, -2)) for y in (x, np.ones_like(x)))
    return total / count


def quantise(x, scale):
    return np.clip(np.rint(x / scale), -128, 127).astype(np.int8)


def row_scales(x):
    top = np.abs(x).max(-1, keepdims=True)
    return np.where(top == 0, 1, top / 127)


def quantise_rows(x):
    return quantise(x, row_scales(x)), row_scales(x)


def product(a, b):
    return a.astype(np.int32) @ b.astype(np.int32)


def scatter_add(x, indices, updates):
    y = x.copy()
    np.add.at(y, indices, updates)
    return y


def cross_entropy(logits, labels):
    shifted = logits - logits.max(-1, keepdims=True)
    return np.log(np.exp(shifted).sum(-1)) - shifted[np.arange(len(labels)), labels]


X = normal(8, 64)
NORM = [X, 1 + normal(64) / 10, normal(64) / 10]
ROTARY = [normal(12, 32), np.arange(12)]
TABLES = [ROTARY[0], *(f(angles(np.arange(12), 32)).astype(F32) for f in (np.cos, np.sin))]
QKV = [normal(16, 8) for _ in range(3)]
MASKED = [*QKV, np.tri(16, dtype=bool)]
GROUPED = [normal(4, 16, 8), normal(2, 16, 8), normal(2, 16, 8)]
IMAGES = normal(2, 3, 8, 8)
BYTES = [integers(0, 16, (4, 32), np.uint8), integers(-8, 8, (32, 6), np.int8)]
LOOKUP = [normal(50, 8), integers(0, 50, 12)]
