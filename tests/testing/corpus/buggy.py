"""Wrong kernels. All but the `OVERT` ones agree with their reference on the example."""

from functools import partial

import ml_dtypes
import numpy as np

from corpus import in_c
from corpus import references as ref
from corpus.references import F32, Entry, X, integers, normal


def away(x):
    return np.sign(x) * np.floor(np.abs(x) + 0.5)


def away_in_the_tail(x):
    return np.where(np.arange(x.shape[-1]) < x.shape[-1] // 8 * 8, np.rint(x), away(x))


def saturated(x):
    return np.clip(x, -128, 127).astype(np.int8)


def softmax_by_global_maximum(x):
    e = np.exp(x - x.max(initial=-np.inf))
    return e / e.sum(-1, keepdims=True)


def softmax_without_rescaling(x):
    top, total = np.full((len(x), 1), np.finfo(F32).min), F32(0)
    for start in range(0, x.shape[-1], 256):
        block = x[:, start : start + 256]
        top = np.maximum(top, block.max(-1, keepdims=True))
        total = total + np.exp(block - top).sum(-1, keepdims=True)
    return np.exp(x - top) / total


def softmax_ignoring_strides(x):
    y = np.zeros(x.shape, F32)
    in_c.raw("softmax", x, y, *x.shape, 0)
    return y


def norm_with(variance):
    def norm(x, gain, bias):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(variance(x)) * gain + bias

    return norm


def rms_norm_summed_in_half(x, gain):
    squares = np.square(x.astype(F32)).sum(-1, keepdims=True)
    squares[squares > np.finfo(np.float16).max] = np.inf
    return (x / np.sqrt(squares / x.shape[-1] + 1e-6) * gain).astype(x.dtype)


def rms_norm_of_halves(x, gain):
    return ref.rms_norm(x.astype(F32), gain).astype(x.dtype)


def rotary_at(position):
    return lambda x, positions: ref.rotary(x, position(positions).astype(np.int64))


def rotary_with_stale_tables():
    tables = {}

    def rotary(x, positions):
        theta = tables.setdefault(x.shape, ref.angles(positions, x.shape[-1]))
        return ref.rotated(x, np.cos(theta), np.sin(theta))

    return rotary


def causal_with(mask):
    def attention(q, k, v):
        return ref.softmax(np.where(mask(len(q), len(k)), ref.scores(q, k), -np.inf)) @ v

    return attention


def masked_with(fill):
    return lambda q, k, v, mask: ref.softmax(np.where(mask, ref.scores(q, k), F32(fill))) @ v


def flash_without_rescaling_values(q, k, v):
    top, total, out = np.full((len(q), 1), np.finfo(F32).min), 0, 0
    for start in range(0, len(k), 128):
        s = ref.scores(q, k[start : start + 128])
        old, top = top, np.maximum(top, s.max(-1, keepdims=True))
        total = total * np.exp(old - top) + np.exp(s - top).sum(-1, keepdims=True)
        out = out + np.exp(s - top) @ v[start : start + 128]
    return out / total


def grouped_with(head):
    def attention(q, k, v):
        heads = head(np.arange(len(q)), len(k))
        return ref.attention(q, k[heads], v[heads])

    return attention


def pool_counting_padding(x):
    edges = [(0, 0), (0, 0), (0, x.shape[2] % 2), (0, x.shape[3] % 2)]
    return ref.windows(np.pad(x, edges), 2).mean((-1, -2))


def rows_quantised(scales=ref.row_scales, rounded=np.rint):
    return lambda x: (saturated(rounded(x / scales(x))), scales(x))


def product_of_edge_tiles(a, b):
    y = a @ b
    y[128:, 128:] = 0
    return y


def assigned(x, indices, updates):
    y = x.copy()
    y[indices] += updates
    return y


def in_c_with(kernel, faults, reference, inputs, **options):
    return {
        f"{kernel.__name__} in C: {name}": Entry(
            partial(kernel, fault=n), reference, inputs, options
        )
        for n, name in enumerate(faults, 1)
    }


HALVES = [X.astype(np.float16), ref.NORM[1].astype(np.float16)]
SIGNED = [integers(-9, 9, (4, 32), np.int8), ref.BYTES[1]]
CHANNEL_SCALES = np.abs(normal(64)) / 50 + F32(0.03)

OVERT = {
    "norm: unbiased variance": Entry(
        norm_with(lambda x: x.var(-1, keepdims=True, ddof=1) + 1e-5), ref.layer_norm, ref.NORM
    ),
    "attention: the causal mask is off by one": Entry(
        causal_with(lambda n, m: np.tri(n, m, m - n + 1, bool)), ref.causal_attention, ref.QKV
    ),
    "attention: heads take turns at the groups": Entry(
        grouped_with(np.mod), ref.grouped_attention, ref.GROUPED
    ),
}

HIDDEN = {
    **in_c_with(
        in_c.softmax,
        ["the maximum starts at 0", "the maximum starts at -1e4", "the maximum skips a tail",
         "the sum stops at 2,048", "a 16-bit count"],
        ref.softmax, [X],
    ),
    "softmax: one maximum for all rows": Entry(softmax_by_global_maximum, ref.softmax, [X]),
    "softmax: blocks are not rescaled": Entry(softmax_without_rescaling, ref.softmax, [X]),
    "softmax: strides are ignored": Entry(softmax_ignoring_strides, ref.softmax, [X]),
    "softmax: clamps its input": Entry(lambda x: ref.softmax(x.clip(-80, 80)), ref.softmax, [X]),
    **in_c_with(in_c.layer_norm, ["one-pass variance", "eps outside the root"],
                ref.layer_norm, [2 * X, *ref.NORM[1:]]),
    **in_c_with(in_c.rms_norm, ["skips a tail", "the sum stops at 4,096"],
                ref.rms_norm, ref.NORM[:2]),
    "norm: no eps": Entry(norm_with(lambda x: x.var(-1, keepdims=True)), ref.layer_norm, ref.NORM),
    "norm: forgets its bias": Entry(
        lambda x, gain, bias: ref.layer_norm(x, gain, 0), ref.layer_norm,
        [X, np.ones(64, F32), np.zeros(64, F32)],
    ),
    "norm: adds its bias before the gain": Entry(
        lambda x, gain, bias: (ref.layer_norm(x, 1, 0) + bias) * gain, ref.layer_norm,
        [X, np.ones(64, F32), np.zeros(64, F32)], {"skip": ["nan", "inf"]},
    ),
    "norm: squares in fp16": Entry(rms_norm_summed_in_half, rms_norm_of_halves, HALVES),
    **in_c_with(in_c.rotary, ["16-bit positions", "counts rows for positions"],
                ref.rotary, ref.ROTARY),
    "rotary: positions in fp16": Entry(
        rotary_at(lambda p: p.astype(np.float16)), ref.rotary, ref.ROTARY
    ),
    "rotary: positions in bf16": Entry(
        rotary_at(lambda p: p.astype(ml_dtypes.bfloat16)), ref.rotary, ref.ROTARY
    ),
    "rotary: tables cached by shape": Entry(rotary_with_stale_tables(), ref.rotary, ref.ROTARY),
    **in_c_with(in_c.attention, ["the maximum starts at 0"], ref.attention, ref.QKV),
    "attention: the causal mask starts top left": Entry(
        causal_with(lambda n, m: np.tri(n, m, 0, bool)), ref.causal_attention, ref.QKV
    ),
    "attention: masks with -1e4": Entry(masked_with(-1e4), ref.masked_attention, ref.MASKED),
    "attention: NaN for a masked row": Entry(
        masked_with(-np.inf), ref.masked_attention, ref.MASKED
    ),
    "attention: tiles are not rescaled": Entry(
        flash_without_rescaling_values, ref.attention, ref.QKV
    ),
    "attention: divides heads by the number of groups": Entry(
        grouped_with(lambda heads, groups: heads // groups % groups),
        ref.grouped_attention, ref.GROUPED,
    ),
    "pool: pads with 0": Entry(
        lambda x: ref.windows(x, 3, 1).max((-1, -2)), ref.max_pool, [np.abs(ref.IMAGES)]
    ),
    "pool: no ceil mode": Entry(
        lambda x: ref.windows(x, 2).mean((-1, -2)), ref.average_pool, [ref.IMAGES]
    ),
    "pool: counts the padding": Entry(pool_counting_padding, ref.average_pool, [ref.IMAGES]),
    **in_c_with(in_c.quantise, ["ties away from zero", "ties upward", "no saturation"],
                ref.quantise, [X, 0.037]),
    "quantise: ties, in the tail alone": Entry(
        rows_quantised(rounded=away_in_the_tail), ref.quantise_rows, [X]
    ),
    "quantise: ties, with a float result": Entry(
        lambda x: away(x / 0.1) * 0.1, lambda x: np.rint(x / 0.1) * 0.1, [X]
    ),
    "quantise: ties, by channel": Entry(
        lambda x, scale: saturated(away(x / scale)), ref.quantise, [X, CHANNEL_SCALES]
    ),
    "quantise: ties, scale by keyword": Entry(
        lambda x, scale: saturated(away(x / scale)), ref.quantise, [X], {"kwargs": {"scale": 0.07}}
    ),
    "quantise: ties, scale built in": Entry(
        lambda x: saturated(away(x / 0.05)), lambda x: ref.quantise(x, 0.05), [X]
    ),
    "quantise: ties, scale from the maximum": Entry(
        rows_quantised(rounded=away), ref.quantise_rows, [X]
    ),
    "quantise: a scale of 0 for a row of zeros": Entry(
        rows_quantised(lambda x: np.abs(x).max(-1, keepdims=True) / 127), ref.quantise_rows, [X]
    ),
    **in_c_with(in_c.byte_product, ["a 16-bit sum", "pairs saturate", "drops an odd term"],
                ref.product, ref.BYTES),
    "product: loses the tiles off both edges": Entry(
        product_of_edge_tiles, np.matmul, [normal(8, 32), normal(32, 16)]
    ),
    "product: sums in fp32": Entry(
        lambda a, b: (a.astype(F32) @ b.astype(F32)).astype(np.int32), ref.product, SIGNED
    ),
    "product: moves a sign with abs": Entry(
        lambda a, b: (np.abs(a).astype("i4")[..., None] * np.sign(a)[..., None] * b).sum(1, "i4"),
        ref.product, SIGNED,
    ),
    **in_c_with(in_c.gather, ["16-bit indices"], lambda table, i: table[i], ref.LOOKUP),
    "scatter: repeats are lost": Entry(
        assigned, ref.scatter_add, [normal(20, 4), np.array([7, 2, 11, 5, 19]), normal(5, 4)]
    ),
    "argmax: takes the last tie": Entry(
        lambda x: x.shape[-1] - 1 - x[:, ::-1].argmax(-1), lambda x: x.argmax(-1), [X],
        {"skip": ["nan"]},
    ),
    "argmax: a 16-bit index": Entry(
        lambda x: x.argmax(-1).astype(np.uint16).astype(np.intp), lambda x: x.argmax(-1), [X]
    ),
    "sum: drops a last full block": Entry(
        lambda x: x[:, : None if x.shape[1] % 512 else -512].sum(-1), lambda x: x.sum(-1), [X]
    ),
    "sort: reverses ties": Entry(
        lambda x: x.argsort(-1, "stable")[:, ::-1], lambda x: (-x).argsort(-1, "stable"), [X],
        {"skip": ["nan"]},
    ),
    **in_c_with(in_c.doubled_in_place, ["writes past the end"], lambda x: 2 * x, [X], writes=[0]),
}  # fmt: skip
