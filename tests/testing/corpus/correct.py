"""Right kernels, each in another style than its reference."""

from functools import partial

import numpy as np
import scipy.special

from corpus import in_c
from corpus import references as ref
from corpus.references import F32, Entry, X, integers, normal


def online_softmax(x):
    top, total = np.full((len(x), 1), np.finfo(F32).min), F32(0)
    for start in range(0, x.shape[-1], 48):
        block = x[:, start : start + 48]
        old, top = top, np.maximum(top, block.max(-1, keepdims=True))
        total = total * np.exp(old - top) + np.exp(block - top).sum(-1, keepdims=True)
    return np.exp(x - top) / total


def flash_attention(q, k, v):
    """Causal, in tiles, and it never reads the keys that a tile of queries cannot see."""
    out, lead = np.zeros((len(q), v.shape[1]), F32), len(k) - len(q)
    for i in range(0, len(q), 128):
        rows = np.arange(i, min(i + 128, len(q)))[:, None]
        top, total, sums = np.full(rows.shape, np.finfo(F32).min), 0, 0
        for j in range(0, rows.max() + lead + 1, 256):
            s = ref.scores(q[i : i + 128], k[j : j + 256])
            s[j + np.arange(s.shape[1]) > rows + lead] = -np.inf
            old, top = top, np.maximum(top, s.max(-1, keepdims=True))
            weights, fade = np.exp(s - top), np.exp(old - top)
            total = total * fade + weights.sum(-1, keepdims=True)
            sums = sums * fade + weights @ v[j : j + 256]
        out[i : i + 128] = sums / total
    return out


def grouped_by_einsum(q, k, v):
    grouped = q.reshape(len(k), len(q) // len(k), *q.shape[1:])
    weights = ref.softmax(np.einsum("ghqd,gkd->ghqk", grouped, k) * q.shape[-1] ** -0.5)
    return np.einsum("ghqk,gkd->ghqd", weights, v).reshape(q.shape)


def complex_rotary(x, positions):
    half = x.shape[-1] // 2
    turns = np.exp(1j * ref.angles(positions, 2 * half).astype(F32))
    z = (x[:, :half] + 1j * x[:, half:]) * turns
    return np.concatenate([z.real, z.imag], -1)


def rotate_half(x, cos, sin):
    half = x.shape[-1] // 2
    return x * np.tile(cos, 2) + np.concatenate([-x[:, half:], x[:, :half]], -1) * np.tile(sin, 2)


def separable_max_pool(x):
    for axis in 2, 3:
        centres, last = np.arange(0, x.shape[axis], 2), x.shape[axis] - 1
        x = np.maximum.reduce([x.take((centres + n).clip(0, last), axis) for n in (-1, 0, 1)])
    return x


def quantise_by_reciprocal(x):
    top = np.abs(x).max(-1, keepdims=True)
    codes = np.rint(x * np.where(top == 0, 0, 127 / top)).astype(np.int8)
    return codes, np.where(top == 0, 1, top * F32(1 / 127))


def folded_batch_norm(x, mean, variance):
    scale = (variance + 1e-5) ** -0.5
    return x * scale[:, None, None] - (mean * scale)[:, None, None]


def in_float64(f):
    return lambda *xs: f(*(x.astype(float) for x in xs)).astype(F32)


def scaled_rows(x, factors):
    y = np.empty_like(x)
    for i in range(len(x)):
        y[i] = x[i] * factors[i]
    return y


def ragged_sums(x, lengths):
    return np.where(np.arange(x.shape[1]) < lengths[:, None], x, 0).sum(-1)


def divergence(p, q):
    return np.where(p > 0, p * np.log(p / q), 0).sum(-1)


CORRECT = {
    "softmax in C": Entry(in_c.softmax, ref.softmax, [X]),
    "softmax, online": Entry(online_softmax, ref.softmax, [X]),
    "softmax in float64, square": Entry(in_float64(ref.softmax), ref.softmax, [normal(16, 16)]),
    "layer norm by Welford in C": Entry(in_c.layer_norm, ref.layer_norm, ref.NORM),
    "RMS norm in C": Entry(in_c.rms_norm, ref.rms_norm, [normal(32, 32), normal(32)]),
    "batch norm, folded": Entry(
        folded_batch_norm, ref.batch_norm, [ref.IMAGES, normal(3), np.exp(normal(3))]
    ),
    "long sums in C": Entry(in_c.row_sums, lambda x: x.sum(-1), [np.abs(normal(2, 30000))]),
    "compensated sums in C": Entry(partial(in_c.row_sums, compensated=1), lambda x: x.sum(-1), [X]),
    "ragged sums in C": Entry(in_c.ragged_sums, ragged_sums, [X, integers(1, 60, 8)]),
    "rotary in C": Entry(in_c.rotary, ref.rotary, [ref.ROTARY[0], np.arange(3000, 3012)]),
    "rotary by complex numbers": Entry(complex_rotary, ref.rotary, ref.ROTARY),
    "rotary from tables": Entry(rotate_half, ref.rotated, ref.TABLES),
    "attention in C": Entry(in_c.attention, ref.attention, ref.QKV),
    "attention in tiles": Entry(flash_attention, ref.causal_attention, ref.QKV),
    "grouped attention by einsum": Entry(grouped_by_einsum, ref.grouped_attention, ref.GROUPED),
    "max pool, an axis at a time": Entry(separable_max_pool, ref.max_pool, [ref.IMAGES]),
    "quantise in C": Entry(in_c.quantise, ref.quantise, [X, 0.037]),
    "quantise rows by a reciprocal": Entry(quantise_by_reciprocal, ref.quantise_rows, [X]),
    "byte product in C": Entry(in_c.byte_product, ref.product, ref.BYTES),
    "gather in C": Entry(in_c.gather, lambda table, i: table[i], ref.LOOKUP),
    "rows times factors": Entry(scaled_rows, lambda x, f: x * f[:, None], [X, normal(8)]),
    "cross-entropy by SciPy": Entry(
        lambda x, y: -np.take_along_axis(scipy.special.log_softmax(x, -1), y[:, None], -1)[:, 0],
        ref.cross_entropy, [X, integers(0, 64, 8)],
    ),
    "divergence by SciPy": Entry(
        lambda p, q: scipy.special.rel_entr(p, q).sum(-1), divergence,
        [ref.softmax(X), ref.softmax(normal(8, 64))], {"skip": ["nan", "inf"]},
    ),
    "in place in C": Entry(in_c.doubled_in_place, lambda x: 2 * x, [X], {"writes": [0]}),
}  # fmt: skip
