"""Attention and rotary embeddings.

Attention is spelled out in the form that the compiler fuses. Rarer forms come from its schema.
"""

import math
from typing import Literal

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.base.sizes import Dim, larger
from onednn_ops.onnx.converters.padding import padded_along
from onednn_ops.onnx.converters.registry import cast, converter, counting, in_fp32, reshape
from onednn_ops.onnx.converters.shapes import repeated
from onednn_ops.ops.arithmetic import ADD, MULTIPLY, SUBTRACT
from onednn_ops.ops.indexing import CONCATENATE, TAKE
from onednn_ops.ops.logic import LESS, LESS_EQUAL, MASK, NOT_EQUAL, WHERE
from onednn_ops.ops.matmul import MATMUL
from onednn_ops.ops.normalization import SOFTMAX
from onednn_ops.ops.reductions import MAX
from onednn_ops.ops.rotary import ROTARY
from onednn_ops.ops.sizes import as_values
from onednn_ops.ops.views import PERMUTE, cut, swap_last


def by_head(x: Array, heads: int | None) -> Array:
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads or heads < 0 or x.shape[2] % heads:
        raise ValueError(f"cannot split shape {x.shape} into {heads} heads")
    return PERMUTE(reshape(x, *x.shape[:2], heads, x.shape[2] // heads), axes=(0, 2, 1, 3))


def heads_joined(x: Array) -> Array:
    batch, heads, length, width = x.shape
    return reshape(PERMUTE(x, axes=(0, 2, 1, 3)), batch, length, heads * width)


def _bias(
    q: Array, keys: Dim, mask: Array | None, past: Dim, lengths: Array | None, causal: int
) -> Array | None:
    """What is added to the scores."""
    zero, never = np.zeros((), q.dtype), np.array(-np.inf, q.dtype)
    allowed, bias, offset = [], None, as_values(past)
    if mask is not None:
        bias = WHERE(mask, zero, never) if mask.dtype.kind == "b" else cast(mask, q.dtype)
        if bias.shape[-1] != keys:
            bias = padded_along(bias, -1, (0, larger(keys - bias.shape[-1], 0)), never)
    if lengths is not None:
        lengths = reshape(lengths, -1, 1, 1, 1)
        allowed.append(LESS(counting(keys), lengths))
        offset = SUBTRACT(lengths, as_values(q.shape[2]))
    if causal:
        allowed.append(LESS_EQUAL(counting(keys), ADD(counting(q.shape[2], 1), offset)))
    for condition in allowed:
        bias = WHERE(condition, zero if bias is None else bias, never)
    return bias


@converter("Attention")
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_k: Array | None = None,
    past_v: Array | None = None,
    lengths: Array | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    scale: float | None = None,
    softcap: Literal[0] = 0,
    softmax_precision: Literal[1] = 1,
    qk_matmul_output_mode: Literal[0] = 0,
    left_window_size: Literal[-1] = -1,
    right_window_size: Literal[-1] = -1,
    outputs: Literal[1, 2, 3],
) -> tuple[Array, Array, Array]:
    flat = q.ndim == 3
    q, k, v = by_head(q, q_num_heads), by_head(k, kv_num_heads), by_head(v, kv_num_heads)
    if (past_k is None) != (past_v is None):
        raise ValueError("past_key and past_value must be given together")
    if past_k is not None and past_v is not None:
        k, v = CONCATENATE(past_k, k, axis=2), CONCATENATE(past_v, v, axis=2)
    group, rest = divmod(q.shape[1], k.shape[1])
    if rest:
        raise ValueError(f"{q.shape[1]} query heads cannot share {k.shape[1]} key heads")
    bias = _bias(q, k.shape[2], mask, 0 if past_k is None else past_k.shape[2], lengths, is_causal)
    # Each side takes half of the scale, which keeps an fp16 product in range.
    scale = int(q.shape[3]) ** -0.5 if scale is None else scale
    half = math.sqrt(abs(scale))
    keys = MULTIPLY(swap_last(repeated(k, 1, group)), half)
    scores = MATMUL(MULTIPLY(q, math.copysign(half, scale)), keys)
    weights = SOFTMAX(scores if bias is None else ADD(scores, bias), axis=-1)
    y = cast(MATMUL(cast(weights, v.dtype), repeated(v, 1, group)), q.dtype)
    may_see_nothing = mask is not None or lengths is not None
    if may_see_nothing and bias is not None and bias.size:
        y = MASK(y, NOT_EQUAL(MAX(bias, axis=-1, keepdims=True), -np.inf))
    return heads_joined(y) if flat else y, k, v


def _transposed_rows(x: Array, rows: Dim, columns: Dim) -> Array:
    """The last axis, read as a matrix and transposed."""
    return reshape(swap_last(reshape(x, *x.shape[:-1], rows, columns)), *x.shape)


def rotated(x: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    """Turn as many of each head's first items as there are pairs in the rows of `cos` and `sin`."""
    half = cos.shape[-1]
    if cos.shape != sin.shape or not 0 < 2 * half <= x.shape[3]:
        raise ValueError(f"angles of shapes {cos.shape} and {sin.shape} cannot turn {x.shape}")
    y = cut(x, -1, 0, 2 * half)
    y = _transposed_rows(y, half, 2) if interleaved else y
    y = ROTARY(y, *(CONCATENATE(rows, rows, axis=-1)[..., None, :, :] for rows in (cos, sin)))
    y = _transposed_rows(y, 2, half) if interleaved else y
    return y if 2 * half == x.shape[3] else CONCATENATE(y, cut(x, -1, 2 * half, None), axis=-1)


@converter("RotaryEmbedding")
@in_fp32
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = by_head(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]

    def rows_of(table: Array) -> Array:
        rows = table if positions is None else TAKE(table, positions, axis=0)
        if rows.ndim != 3 or 2 * rows.shape[2] != width:
            raise ValueError(f"a cache of shape {table.shape} cannot turn {width} items")
        return rows

    y = rotated(heads, rows_of(cos), rows_of(sin), interleaved)
    return heads_joined(y) if x.ndim == 3 else y
