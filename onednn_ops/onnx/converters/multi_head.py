"""onnxruntime's attention for encoders and older decoders, and its rotary embedding."""

from functools import reduce
from typing import Literal

import numpy as np

from onednn_ops.base.dtypes import F32, Array
from onednn_ops.base.sizes import Dim
from onednn_ops.base.spec import Ints
from onednn_ops.onnx.converters.attention import by_head, heads_joined, rotated
from onednn_ops.onnx.converters.registry import (
    MICROSOFT,
    cast,
    check_floats,
    check_shape,
    converter,
    counting,
    part,
    reshape,
)
from onednn_ops.onnx.converters.shapes import ZERO
from onednn_ops.ops.arithmetic import ADD
from onednn_ops.ops.attention import ATTENTION
from onednn_ops.ops.indexing import CONCATENATE, TAKE
from onednn_ops.ops.logic import LESS, LESS_EQUAL, WHERE
from onednn_ops.ops.matmul import MATMUL
from onednn_ops.ops.sizes import as_values
from onednn_ops.ops.views import PERMUTE, cut, swap_last

LOWEST = np.array(np.finfo(F32).min)
MASK_FILTER = -10000.0


def scale_for(q: Array, scale: float) -> float:
    return scale or max(int(q.shape[-1]), 1) ** -0.5


def _unmasked(mask: Array, batch: Dim, queries: Dim, keys: Dim) -> Array:
    """The keys that may be seen, from a mask or from where each sequence ends and starts."""
    if mask.dtype.kind not in "iu":
        raise TypeError(f"the mask must be integers, got {mask.dtype}")
    if mask.ndim == 1:
        check_shape("the mask", mask, (batch, 2 * batch, 3 * batch + 2))
        ends, starts = (cut(mask, 0, i, i + batch)[:, None, None, None] for i in (0, batch))
        seen = LESS(counting(keys), ends)
        if mask.shape[0] != 2 * batch:
            return seen
        return np.logical_and(seen, LESS_EQUAL(starts, counting(keys)))
    if mask.ndim == 4:
        raise NotImplementedError(f"cannot honour a mask of shape {mask.shape}")
    if mask.ndim == 2:
        check_shape("the mask", mask, (batch, 1), (keys, 1))
        return LESS(0, mask[:, None, None])
    check_shape("the mask", mask, batch, queries, keys)
    return LESS(0, mask[:, None])


def _attended(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    bias: Array | None,
    past: Dim,
    causal: int,
    scale: float,
    filter_value: float,
) -> Array:
    """Each is (batch, heads, length, width). Masks are in fp32, whose range their values need."""
    (batch, heads, queries, depth), keys = q.shape, k.shape[2]
    check_shape("the keys", k, batch, heads, None, depth)
    check_shape("the values", v, batch, heads, keys, None)
    check_shape("attention_bias", bias, (batch, 1), (heads, 1), queries, keys)
    added = None
    if mask is not None:
        added = WHERE(_unmasked(mask, batch, queries, keys), ZERO, np.array(filter_value, F32))
    if causal and queries > 1:
        newest = ADD(counting(queries, 1), as_values(past))
        if keys > past + queries:  # in onnxruntime the last query always sees all
            newest = WHERE(LESS(newest, as_values(past + queries - 1)), newest, as_values(keys))
        earlier = LESS_EQUAL(counting(keys), newest)
        added = WHERE(earlier, ZERO if added is None else added, LOWEST)
    terms = [x for x in (added, bias) if x is not None]
    how = {"scale": scale_for(q, scale), "axis": -1, "zero_nan": False}
    y = ATTENTION(q, swap_last(k), v, reduce(ADD, terms) if terms else None, **how)
    return heads_joined(cast(y, q.dtype))


@part("Attention", results=2)
def _self_attention(
    qkv: Array,
    mask: Array | None,
    past: Array | None,
    bias: Array | None,
    *,
    heads: int,
    sizes: Ints,
    causal: int,
    scale: float,
    filter_value: float,
    outputs: int,
) -> tuple[Array, Array]:
    check_floats(qkv, past, bias)
    check_shape("the projected input", qkv, None, None, None)
    batch, length, total = qkv.shape
    widths = sizes or (total // 3,) * 3
    if len(widths) != 3 or sum(widths) != total or widths[0] != widths[1] or min(widths) < 0:
        raise ValueError(f"{total} columns do not make queries, keys and values of sizes {widths}")
    width = widths[0]
    bounds = (0, width), (width, 2 * width), (2 * width, total)
    q, k, v = (by_head(cut(qkv, 2, *bound), heads) for bound in bounds)
    present = k
    if past is not None or outputs > 1:
        if widths[2] != width:
            raise ValueError(f"keys and values of sizes {widths[1:]} cannot share a cache")
        check_shape("past", past, 2, batch, heads, None, q.shape[3])
        both = reshape(cut(qkv, 2, width, None), batch, length, 2, heads, q.shape[3])
        present = PERMUTE(both, axes=(2, 0, 3, 1, 4))
        present = present if past is None else CONCATENATE(past, present, axis=3)
        k, v = present[0], present[1]
    seen = k.shape[2] - length
    return _attended(q, k, v, mask, bias, seen, causal, scale, filter_value), present


def self_attention(
    qkv: Array,
    mask_index: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = MASK_FILTER,
    outputs: int = 1,
) -> tuple[Array, ...]:
    """Attention and its `present`, from queries, keys and values that lie side by side.

    It waits for shapes on its own, so the product before it is made and fused as the model loads.
    """
    how = {"causal": unidirectional, "scale": scale, "filter_value": mask_filter_value}
    operands = qkv, mask_index, past, attention_bias
    results = _self_attention(
        *operands, heads=num_heads, sizes=qkv_hidden_sizes, outputs=outputs, **how
    )
    return tuple(results)


@converter("Attention", domain=MICROSOFT, ranks=lambda *_: (3, 5))
def attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask_index: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    past_sequence_length: None = None,
    *,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = MASK_FILTER,
    num_heads: int,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,  # only do_rotary reads it
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: Literal[1, 2],
) -> tuple[Array, ...]:
    check_floats(x, weights, bias)
    check_shape("the weights", weights, None, None)
    check_shape("the bias", bias, weights.shape[1])
    qkv = MATMUL(x, weights)
    return self_attention(
        qkv if bias is None else ADD(qkv, bias),
        mask_index,
        past,
        attention_bias,
        num_heads=num_heads,
        qkv_hidden_sizes=qkv_hidden_sizes,
        unidirectional=unidirectional,
        scale=scale,
        mask_filter_value=mask_filter_value,
        outputs=outputs,
    )


def _unpacked(x: Array, count: int, heads: int) -> list[Array]:
    check_shape("a packed input", x, None, None, heads, count, None)
    return [PERMUTE(x[:, :, :, i], axes=(0, 2, 1, 3)) for i in range(count)]


def _with_biases(q: Array, k: Array, v: Array, bias: Array | None) -> tuple[Array, Array, Array]:
    """Keys and values that come by head are an earlier call's, and have theirs already."""
    check_shape("query", q, None, None, None)
    if k.ndim != v.ndim or k.ndim not in (3, 4):
        raise ValueError(f"keys of shape {k.shape} do not fit values of shape {v.shape}")
    if bias is None:
        return q, k, v
    width = q.shape[2]
    check_shape("the bias", bias, 2 * width + v.shape[-1] * (v.shape[1] if v.ndim == 4 else 1))
    if k.ndim == 3:
        k, v = ADD(k, bias[width : 2 * width]), ADD(v, bias[2 * width :])
    return ADD(q, bias[:width]), k, v


@converter("MultiHeadAttention", domain=MICROSOFT, ranks=lambda *_: (3, 4, 4))
def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    key_padding_mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_sequence_length: None = None,
    cache_indirection: None = None,
    *,
    mask_filter_value: float = MASK_FILTER,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: Literal[1, 2, 3],
) -> tuple[Array, Array, Array]:
    check_floats(query, key, value, bias, attention_bias, past_key, past_value)
    if bias is not None and (key is None or value is None):
        raise NotImplementedError("cannot honour a bias with packed inputs")
    if key is None:
        q, k, v = _unpacked(query, 3, num_heads)
    elif value is None:
        q, k, v = by_head(query, num_heads), *_unpacked(key, 2, num_heads)
    else:
        q, k, v = (by_head(x, num_heads) for x in _with_biases(query, key, value, bias))
    past = past_length(past_key, past_value, k, v)
    if past_key is not None and past_value is not None:
        k, v = CONCATENATE(past_key, k, axis=2), CONCATENATE(past_value, v, axis=2)
    masks = key_padding_mask, attention_bias
    return _attended(q, k, v, *masks, past, unidirectional, scale, mask_filter_value), k, v


def past_length(past_key: Array | None, past_value: Array | None, k: Array, v: Array) -> Dim:
    if past_key is None and past_value is None:
        return 0
    if past_key is None or past_value is None:
        raise ValueError("past_key and past_value must be given together")
    check_shape("past_key", past_key, *k.shape[:2], None, k.shape[3])
    check_shape("past_value", past_value, *v.shape[:2], past_key.shape[2], v.shape[3])
    return past_key.shape[2]


@converter("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Array,
    position_ids: Array,
    cos_cache: Array,
    sin_cache: Array,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,  # it only lifts a limit on the length
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # onnxruntime never reads it
) -> Array:
    check_floats(x, cos_cache, sin_cache)
    check_shape("cos_cache", cos_cache, None, None)
    check_shape("sin_cache", sin_cache, *cos_cache.shape)
    if x.ndim == 3 and not rotary_embedding_dim:
        num_heads = x.shape[2] // (2 * cos_cache.shape[1])
    heads = by_head(x, num_heads)
    batch, _, length, depth = heads.shape
    width = rotary_embedding_dim or depth
    if 2 * cos_cache.shape[1] != width:
        raise ValueError(f"a cache of shape {cos_cache.shape} cannot turn {width} items")
    if position_ids.ndim < 2 and position_ids.size == 1:
        positions = ADD(reshape(position_ids), counting(length))
    else:
        check_shape("position_ids", positions := position_ids, batch, length)
    cos, sin = (TAKE(table, positions, axis=0) for table in (cos_cache, sin_cache))
    y = rotated(heads, cos, sin, interleaved)
    return heads_joined(y) if x.ndim == 3 else y
