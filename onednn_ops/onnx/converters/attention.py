"""Attention, spelled out in the form that the compiler fuses. Rarer forms come from its schema."""

import math
from typing import Any, Literal

import numpy as np

from onednn_ops.onnx.converters.layers import matmul
from onednn_ops.onnx.converters.reductions import softmax
from onednn_ops.onnx.converters.registry import cast, converter, reshape
from onednn_ops.onnx.converters.shapes import padded, repeated
from onednn_ops.ops.arithmetic import ADD, MULTIPLY, SUBTRACT
from onednn_ops.ops.indexing import CONCATENATE
from onednn_ops.ops.logic import LESS, LESS_EQUAL, MASK, NOT_EQUAL, WHERE
from onednn_ops.ops.reductions import MAX
from onednn_ops.ops.views import PERMUTE, swap_last


def _by_head(x: Any, heads: int | None) -> Any:
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads:
        raise ValueError(f"cannot split shape {x.shape} into {heads} heads")
    return PERMUTE(reshape(x, *x.shape[:2], heads, x.shape[2] // heads), axes=(0, 2, 1, 3))


def _bias(q: Any, keys: int, mask: Any, past: int, lengths: Any, causal: int) -> Any:
    """What is added to the scores, or None."""
    zero, never = np.zeros((), q.dtype), np.array(-np.inf, q.dtype)
    allowed, bias, offset = [], None, past
    if mask is not None:
        bias = WHERE(mask, zero, never) if mask.dtype.kind == "b" else cast(mask, q.dtype)
        short = max(keys - bias.shape[-1], 0)
        bias = padded(bias, [(0, 0)] * (bias.ndim - 1) + [(0, short)], never)
    if lengths is not None:
        lengths = reshape(lengths, -1, 1, 1, 1)
        allowed.append(LESS(np.arange(keys), lengths))
        offset = SUBTRACT(lengths, q.shape[2])
    if causal:
        allowed.append(LESS_EQUAL(np.arange(keys) - np.arange(q.shape[2])[:, None], offset))
    for condition in allowed:
        bias = WHERE(condition, zero if bias is None else bias, never)
    return bias


@converter("Attention")
def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    past_k: Any = None,
    past_v: Any = None,
    lengths: Any = None,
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
) -> Any:
    flat = q.ndim == 3
    q, k, v = _by_head(q, q_num_heads), _by_head(k, kv_num_heads), _by_head(v, kv_num_heads)
    if (past_k is None) != (past_v is None):
        raise ValueError("past_key and past_value must be given together")
    if past_k is not None:
        k, v = CONCATENATE(past_k, k, axis=2), CONCATENATE(past_v, v, axis=2)
    group, rest = divmod(q.shape[1], k.shape[1])
    if rest:
        raise ValueError(f"{q.shape[1]} query heads cannot share {k.shape[1]} key heads")
    bias = _bias(q, k.shape[2], mask, 0 if past_k is None else past_k.shape[2], lengths, is_causal)
    # Each side takes half of the scale, which keeps an fp16 product in range.
    scale = q.shape[3] ** -0.5 if scale is None else scale
    half = math.sqrt(abs(scale))
    keys = MULTIPLY(swap_last(repeated(k, 1, group)), half)
    scores = matmul(MULTIPLY(q, math.copysign(half, scale)), keys)
    weights = softmax(scores if bias is None else ADD(scores, bias))
    y = cast(matmul(cast(weights, v.dtype), repeated(v, 1, group)), q.dtype)
    if (mask is not None or lengths is not None) and bias.size:  # a query may see no key at all
        y = MASK(y, NOT_EQUAL(MAX(bias, axis=-1, keepdims=True), -np.inf))
    if flat:
        batch, heads, queries, width = y.shape
        y = reshape(PERMUTE(y, axes=(0, 2, 1, 3)), batch, queries, heads * width)
    return y, k, v
