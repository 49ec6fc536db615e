"""onnxruntime's attention for decoders, whose cache may be longer than what is in it.

The shortest and the longest sequence of a batch are read as sizes. Only what lies between them
needs indices and masks, so a token of one sequence is slices, one copy of the cache and attention.
"""

from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from onednn_ops.base.dtypes import F32, Array
from onednn_ops.base.sizes import Dim, larger
from onednn_ops.onnx.converters.attention import by_head, heads_joined, rotated
from onednn_ops.onnx.converters.multi_head import past_length, scale_for
from onednn_ops.onnx.converters.registry import (
    MICROSOFT,
    cast,
    check_floats,
    check_shape,
    converter,
    counting,
    part,
    reshape,
    single,
)
from onednn_ops.onnx.converters.shapes import ZERO
from onednn_ops.ops.activations import TANH
from onednn_ops.ops.arithmetic import ADD, MINIMUM, MULTIPLY, SUBTRACT
from onednn_ops.ops.attention import ATTENTION
from onednn_ops.ops.indexing import CONCATENATE, TAKE
from onednn_ops.ops.logic import LESS, LESS_EQUAL, WHERE
from onednn_ops.ops.matmul import MATMUL
from onednn_ops.ops.normalization import SOFTMAX
from onednn_ops.ops.reductions import MAX, MIN
from onednn_ops.ops.sizes import as_values
from onednn_ops.ops.views import BROADCAST, cut, swap_last

NEVER = np.array(-np.inf, F32)


class Places(NamedTuple):
    """Where a batch's new tokens go in the cache."""

    new: Dim  # how many each sequence has
    first: Dim  # the earliest place that any sequence's tokens start at
    last: Dim  # the latest
    starts: Array  # each sequence's own, (batch, 1, 1, 1); or one for all
    lasts: Array | None  # the place of each sequence's last token, unless none is padded
    is_prompt: bool
    capacity: Dim

    @property
    def end(self) -> Dim:
        return self.last + self.new


def _places(
    last_tokens: Array, least: Array, most: Array, total: Dim, count: Dim, past: Dim
) -> Places:
    shortest, longest, capacity = single(least) + 1, single(most) + 1, larger(total, past)
    is_prompt = count == total  # only this may be padded
    first, last = (0, 0) if is_prompt else (shortest - count, longest - count)
    if total < count or shortest < 1 or first < 0 or last > past or longest > capacity:
        raise ValueError(
            f"seqlens_k from {shortest - 1} to {longest - 1} do not fit {count} new tokens, "
            f"a past of {past} and a total_sequence_length of {total}"
        )
    if count > 1 and first != last:
        raise ValueError(f"sequences of different lengths take one token each, got {count}")
    lasts = reshape(last_tokens, -1, 1, 1, 1)
    starts = as_values(first) if first == last else lasts
    padded = shortest != last + count
    return Places(count, first, last, starts, lasts if padded else None, is_prompt, capacity)


def _appended(past: Array | None, new: Array, at: Places) -> Array:
    """Each sequence's past, its new token or tokens, and zeros."""
    batch, heads, _, width = new.shape
    zero = np.zeros((), new.dtype)

    def zeros(length: Dim) -> Array:
        return BROADCAST(zero, shape=(batch, heads, length, width))

    past = zeros(0) if past is None else past
    if at.first != at.last:  # there is one new token, somewhere in this stretch
        places = ADD(counting(at.end - at.first, 1), as_values(at.first))
        old = CONCATENATE(cut(past, 2, at.first, at.last), zeros(1), axis=2)
        new = WHERE(LESS(places, at.starts), old, WHERE(LESS(at.starts, places), zero, new))
    parts = cut(past, 2, 0, at.first), new, zeros(at.capacity - at.end)
    return CONCATENATE(*(x for x in parts if x.shape[2] or x is new), axis=2)


def _angles(table: Array, position_ids: Array | None, at: Places, batch: Dim) -> Array:
    check_shape("a rotary cache", table, None, None)
    if position_ids is not None:
        check_shape("position_ids", position_ids, batch, None if at.is_prompt else at.new)
        if at.is_prompt:  # onnxruntime reads only the first
            position_ids = ADD(position_ids[0, 0], counting(at.new))
        return TAKE(table, position_ids, axis=0)
    if at.end > table.shape[0]:
        raise ValueError(f"{at.end} positions do not fit a rotary cache of shape {table.shape}")
    if at.first == at.last:
        return cut(table, 0, at.first, at.end)
    return TAKE(table, reshape(at.starts, batch, 1), axis=0)


def _mask(at: Places, oldest: Dim, causal: int, window: int) -> Array | None:
    """For the keys from `oldest` on."""
    if at.lasts is None and (at.new == 1 or not causal):
        return None
    keys = ADD(counting(at.end - oldest), as_values(oldest))
    queries = ADD(counting(at.new, 1), at.starts)
    if at.lasts is not None:  # padding sees what its sequence's last token does
        queries = MINIMUM(queries, at.lasts)
    seen = LESS_EQUAL(keys, queries if causal else at.lasts)
    if window > 0:
        seen = np.logical_and(seen, LESS(SUBTRACT(queries, window), keys))
    return WHERE(seen, ZERO, NEVER)[..., None, :, :]


def _grouped(x: Array, groups: Dim) -> Array:
    """The heads that share their keys get an axis of their own."""
    heads = (1, 1) if x.shape[1] == 1 else (groups, x.shape[1] // groups)
    return reshape(x, x.shape[0], *heads, *x.shape[2:])


def _mixed(
    q: Array, k: Array, v: Array, mask: Array | None, sink: Array | None, scale: float, cap: float
) -> Array:
    """A `sink` is the score of one more key, whose value is zero."""
    if sink is None and cap <= 0:
        return ATTENTION(q, swap_last(k), v, mask, scale=scale, axis=-1, zero_nan=False)
    scores = MATMUL(cast(q, F32), swap_last(k))
    scores = (
        MULTIPLY(TANH(MULTIPLY(scores, scale / cap)), cap) if cap > 0 else MULTIPLY(scores, scale)
    )
    scores = scores if mask is None else ADD(scores, mask)
    if sink is not None:
        column = BROADCAST(cast(sink, F32), shape=(*scores.shape[:-1], 1))
        scores = CONCATENATE(scores, column, axis=-1)
    return MATMUL(cut(SOFTMAX(scores, axis=-1), -1, 0, k.shape[-2]), v)


def _split(
    query: Array, key: Array | None, value: Array | None, heads: int, groups: int
) -> list[Array]:
    if not 0 < groups <= heads or heads % groups:
        raise ValueError(f"{heads} query heads cannot share {groups} key heads")
    check_shape("query", query, None, None, None)
    if key is None and value is None:
        packed = by_head(query, heads + 2 * groups)
        return [cut(packed, 1, *ends) for ends in pairwise((0, heads, heads + groups, None))]
    if key is None or value is None:
        raise ValueError("key and value must be given together")
    q = by_head(query, heads)
    for name, x in ("key", key), ("value", value):
        check_shape(
            name, x, q.shape[0], (q.shape[2], 0) if x is key else key.shape[1], groups * q.shape[3]
        )
    return [q, by_head(key, groups), by_head(value, groups)]


@part("GroupQueryAttention", results=3)
def _attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    last_tokens: Array,
    least: Array,
    most: Array,
    total: Array,
    cos: Array | None,
    sin: Array | None,
    position_ids: Array | None,
    bias: Array | None,
    sink: Array | None,
    *,
    heads: int,
    groups: int,
    causal: int,
    window: int,
    interleaved: int,
    scale: float,
    softcap: float,
) -> tuple[Array, Array, Array]:
    q, k, v = _split(query, key, value, heads, groups)
    batch, _, count, _ = q.shape
    if last_tokens.size != batch:
        raise ValueError(f"seqlens_k of shape {last_tokens.shape} does not fit a batch of {batch}")
    past = past_length(past_key, past_value, k, v)
    at = _places(last_tokens, least, most, single(total), count, past)
    if cos is not None and sin is not None:
        angles = [_angles(table, position_ids, at, batch) for table in (cos, sin)]
        q, k = (rotated(x, angles[0], angles[1], interleaved) if x.size else x for x in (q, k))
    if k.shape[2] == count:
        keys, values = _appended(past_key, k, at), _appended(past_value, v, at)
    elif past_key is None or past_value is None or at.end > past:
        raise ValueError(f"with no new keys, a past of {past} must hold all {at.end}")
    else:  # the cache is another layer's, and has this step's keys already
        keys, values = past_key, past_value

    oldest = larger(at.first + 1 - window, 0) if window > 0 else 0
    mask = _mask(at, oldest, causal, window)
    if bias is not None:
        check_shape("attention_bias", bias, (batch, 1), (heads, 1), count, None)
        if bias.shape[3] < at.end:
            raise ValueError(f"attention_bias of shape {bias.shape} does not cover {at.end} keys")
        bias = _grouped(cut(bias, 3, oldest, at.end), groups)
        mask = bias if mask is None else ADD(mask, bias)
    check_shape("head_sink", sink, heads)
    y = _mixed(
        _grouped(q, groups),
        cut(keys, 2, oldest, at.end)[:, :, None],
        cut(values, 2, oldest, at.end)[:, :, None],
        mask,
        None if sink is None else reshape(sink, groups, -1, 1, 1),
        scale_for(q, scale),
        softcap,
    )
    return heads_joined(reshape(cast(y, q.dtype), *q.shape)), keys, values


@converter("GroupQueryAttention", domain=MICROSOFT, ranks=lambda *_: (3, 4, 4))
def group_query_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    seqlens_k: Array,
    total_sequence_length: Array,
    cos_cache: Array | None = None,
    sin_cache: Array | None = None,
    position_ids: Array | None = None,
    attention_bias: Array | None = None,
    head_sink: Array | None = None,
    k_scale: None = None,
    v_scale: None = None,
    q_norm_weight: None = None,
    k_norm_weight: None = None,
    query_seqlens: None = None,
    *,
    causal: Literal[0, 1] = 1,
    do_rotary: Literal[0, 1] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Literal[0] = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    qk_norm_epsilon: float = 1e-6,  # only the norms read it
    qk_output: Literal[0] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
    outputs: Literal[1, 2, 3],
) -> tuple[Array, ...]:
    rotary = (cos_cache, sin_cache) if do_rotary else (None, None)
    check_floats(query, key, value, past_key, past_value, *rotary, attention_bias, head_sink)
    if not local_window_size or (local_window_size > 0 and not causal):
        raise ValueError(f"local_window_size={local_window_size} does not fit causal={causal}")
    if do_rotary and (cos_cache is None or sin_cache is None):
        raise ValueError("do_rotary needs cos_cache and sin_cache")
    if {seqlens_k.dtype.kind, total_sequence_length.dtype.kind} != {"i"}:
        raise TypeError(
            f"lengths must be integers, got {seqlens_k.dtype}, {total_sequence_length.dtype}"
        )
    if smooth_softmax == 1 and head_sink is None:
        head_sink = BROADCAST(ZERO, shape=(num_heads,))
    # All the layers share these, so they end only one stage.
    extremes = (op(seqlens_k, axis=None, keepdims=False) for op in (MIN, MAX))
    results = _attention(
        *(query, key, value, past_key, past_value, seqlens_k, *extremes, total_sequence_length),
        *(*rotary, position_ids, attention_bias, head_sink),
        heads=num_heads,
        groups=kv_num_heads,
        causal=causal,
        window=local_window_size,
        interleaved=rotary_interleaved,
        scale=scale,
        softcap=softcap,
    )
    return tuple(results)
