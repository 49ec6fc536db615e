"""onnxruntime's normalisations, most of which add something up first."""

from functools import partial, reduce
from typing import Literal

import numpy as np

from onednn_ops.base.dtypes import F32, INT32, Array
from onednn_ops.compiler.graph import Graph, Value
from onednn_ops.onnx.converters import layers
from onednn_ops.onnx.converters.fused import biased, channels_first, channels_last
from onednn_ops.onnx.converters.registry import (
    MICROSOFT,
    cast,
    check_floats,
    check_shape,
    converter,
    part,
    reshape,
)
from onednn_ops.ops.activations import SILU
from onednn_ops.ops.arithmetic import ADD, MULTIPLY, SUBTRACT
from onednn_ops.ops.casts import ASTYPE
from onednn_ops.ops.indexing import TAKE
from onednn_ops.ops.logic import EQUAL
from onednn_ops.ops.normalization import LAYER_NORM, RMS_NORM
from onednn_ops.ops.reductions import MEAN, SUM
from onednn_ops.ops.views import BROADCAST, cut

# onnxruntime had these two before ONNX did, and put them in its domain.
converter("LayerNormalization", domain="", dtypes=lambda x, *_: (x.dtype, F32, F32))(
    layers.layer_normalization
)


@converter("SimplifiedLayerNormalization", domain="", dtypes=lambda x, weight: (weight.dtype, F32))
def simplified_layer_normalization(
    x: Array,
    weight: Array,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: layers.Stash = 1,
    outputs: Literal[1, 2],
) -> tuple[Array, Array]:
    check_floats(x)
    check_floats(weight)
    y = layers.rms_normalization(x, weight, axis=axis, epsilon=epsilon)
    return y, layers.inverse_root(cast(x, F32), axis, epsilon)


def _latest_first(a: Array, b: Array) -> tuple[Array, Array]:
    if isinstance(a, Value) and isinstance(graph := a.trace, Graph):
        made = (y for node in reversed(graph.nodes) for y in node.outputs if y is a or y is b)
        return (b, a) if next(made, a) is b else (a, b)
    return a, b


def _check_vectors(*vectors: Array | None) -> None:
    shapes = [x.shape for x in vectors if x is not None]
    if any(len(shape) != 1 or shape != shapes[0] for shape in shapes):
        raise ValueError(f"expected weights and biases of one length, got shapes {shapes}")


def _skip_norm(
    x: Array,
    skip: Array,
    weight: Array,
    shift: Array | None,
    bias: Array | None,
    epsilon: float,
    center: bool,
) -> tuple[Array, ...]:
    check_floats(x, skip, weight, shift, bias)
    _check_vectors(weight, shift, bias)
    # Either may be the product, which can take in the bias and then the other. It is made last.
    product, residual = _latest_first(x, skip)
    total = ADD(biased(product, bias), residual)
    y = (LAYER_NORM if center else RMS_NORM)(total, weight, shift, eps=epsilon, axis=-1)
    # The statistics are dropped with their nodes, if nothing reads them.
    wide = total if x.dtype == F32 else ASTYPE(total, dtype=F32, saturate=False)
    mean = MEAN(wide, axis=-1, keepdims=True)
    mean = mean if center else MULTIPLY(mean, 0.0)
    inverse = layers.inverse_root(SUBTRACT(wide, mean), -1, epsilon)
    return y, mean, inverse, total


_skipping = partial(
    converter,
    domain=MICROSOFT,
    dtypes=lambda x, *_: (x.dtype, F32, F32, x.dtype),
    ranks=lambda x, skip, *_: max(x.ndim, skip.ndim),
)


@_skipping("SkipLayerNormalization")
def skip_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: Literal[1, 2, 3, 4],
) -> tuple[Array, ...]:
    return _skip_norm(x, skip, gamma, beta, bias, epsilon, center=True)


@_skipping("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
    outputs: Literal[1, 2, 3, 4],
) -> tuple[Array, ...]:
    return _skip_norm(x, skip, gamma, None, bias, epsilon, center=False)


@part("EmbedLayerNormalization")
def _rows(table: Array, indices: Array | None, ids: Array) -> Array:
    """Those for each of `ids`. Without indices, the tokens are counted."""
    check_shape("input_ids", ids, None, None)
    batch, length = ids.shape
    if indices is not None:
        check_shape("the indices", indices, (1, batch), length)
        return TAKE(table, indices, axis=0)
    if length > table.shape[0]:
        raise ValueError(f"{length} tokens are more than the {table.shape[0]} positions")
    return cut(table, 0, 0, length)


@part("EmbedLayerNormalization")
def _lengths(mask: Array | None, ids: Array) -> Array:
    if mask is None:
        return BROADCAST(np.zeros((), INT32), shape=ids.shape[:1])
    check_shape("mask", mask, *ids.shape)
    return cast(SUM(cast(EQUAL(mask, 1), INT32), axis=1, keepdims=False), INT32)


@converter(
    "EmbedLayerNormalization",
    domain=MICROSOFT,
    dtypes=lambda ids, segment_ids, words, *_: (words.dtype, INT32, words.dtype),
    ranks=lambda *_: (3, 1, 3),
)
def embed_layer_normalization(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,  # only type inference reads it
    outputs: Literal[1, 2, 3],
) -> tuple[Array, Array, Array]:
    check_floats(words, positions, segments, gamma, beta)
    _check_vectors(gamma, beta)
    if (segment_ids is None) != (segments is None):
        raise ValueError("segment_ids and their embeddings must be given together")
    for table in words, positions, segments:
        check_shape("an embedding", table, None, gamma.shape[0])
    rows = [TAKE(words, ids, axis=0), _rows(positions, position_ids, ids)]
    rows += [] if segments is None else [_rows(segments, segment_ids, ids)]
    total = reduce(ADD, rows)
    y = LAYER_NORM(total, gamma, beta, eps=epsilon, axis=-1)
    return y, _lengths(mask, ids), total


def _group_norm(
    x: Array, gamma: Array, beta: Array, activation: int, last: int, epsilon: float, groups: int
) -> Array:
    check_floats(x)
    check_floats(gamma, beta)
    check_shape("x", x, None, None, None, None)
    first = channels_first(x) if last else x
    y = layers.group_normalization(first, gamma, beta, num_groups=groups, epsilon=epsilon)
    y = cast(SILU(y) if activation else y, x.dtype)
    return channels_last(y, 4) if last else y


@converter("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: Array,
    gamma: Array,
    beta: Array,
    *,
    activation: Literal[0, 1],
    channels_last: int = 1,
    epsilon: float = 1e-5,
    groups: int,
) -> Array:
    return _group_norm(x, gamma, beta, activation, channels_last, epsilon, groups)


@converter("SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    x: Array,
    gamma: Array,
    beta: Array,
    skip: Array,
    bias: Array | None = None,
    *,
    activation: Literal[0, 1],
    channels_last: Literal[1] = 1,
    epsilon: float = 1e-5,
    groups: int,
    outputs: Literal[1, 2],
) -> tuple[Array, Array]:
    check_floats(x, skip)
    skip = reshape(skip, skip.shape[0], 1, 1, skip.shape[1]) if skip.ndim == 2 else skip
    total = ADD(biased(x, bias), skip)
    return _group_norm(total, gamma, beta, activation, 1, epsilon, groups), total
