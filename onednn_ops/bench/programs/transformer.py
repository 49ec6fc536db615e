"""A small decoder-only transformer, with the two usual ways to keep its keys and values."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from onednn_ops.bench.programs import Floats, Integers

Cache = list[tuple[Floats, Floats]]  # each layer's keys and values, as heads × positions × width

HEADS = 4
VOCABULARY = 1000


class Layer(NamedTuple):
    qkv: Floats
    out: Floats
    up: Floats
    down: Floats


class Model(NamedTuple):
    tokens: Floats
    positions: Floats
    layers: list[Layer]
    head: Floats


def random_model(layers: int, width: int, positions: int, dtype: DTypeLike) -> Model:
    rng = np.random.default_rng(0)

    def table(rows: int) -> Floats:
        return rng.normal(size=(rows, width)).astype(dtype)

    def weight(rows: int, columns: int) -> Floats:
        return rng.normal(0, rows**-0.5, (rows, columns)).astype(dtype)

    shapes = (width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)
    stack = [Layer(*(weight(*shape) for shape in shapes)) for _ in range(layers)]
    return Model(table(VOCABULARY), table(positions), stack, weight(width, VOCABULARY))


def blank_cache(model: Model, length: int) -> Cache:
    shape, dtype = (HEADS, length, model.tokens.shape[1] // HEADS), model.tokens.dtype
    return [(np.zeros(shape, dtype), np.zeros(shape, dtype)) for _ in model.layers]


def _norm(x: Floats) -> Floats:
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(axis=-1, keepdims=True) + 1e-5)


def _gelu(x: Floats) -> Floats:
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _queries_keys_values(layer: Layer, x: Floats) -> tuple[Floats, Floats, Floats]:
    heads = (_norm(x) @ layer.qkv).reshape(len(x), 3, HEADS, -1).transpose(1, 2, 0, 3)
    return heads[0], heads[1], heads[2]


def _attend_and_mix(layer: Layer, x: Floats, q: Floats, keys: Floats, values: Floats) -> Floats:
    scores = q @ keys.transpose(0, 2, 1) / math.sqrt(q.shape[-1])
    if len(x) > 1:  # the prompt, whose tokens must not see those after them
        scores = np.where(np.tri(len(x), dtype=bool), scores, -np.inf)
    odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
    attended = (odds / odds.sum(axis=-1, keepdims=True)) @ values
    x = x + attended.transpose(1, 0, 2).reshape(x.shape) @ layer.out
    return x + _gelu(_norm(x) @ layer.up) @ layer.down


def step_in_place(model: Model, tokens: Integers, cache: Cache, position: int) -> Floats:
    """The next token's logits. The cache has room for every position."""
    end = position + len(tokens)
    x: Floats = model.tokens[tokens] + model.positions[position:end]
    for layer, (keys, values) in zip(model.layers, cache, strict=True):
        q, k, v = _queries_keys_values(layer, x)
        keys[:, position:end] = k
        values[:, position:end] = v
        x = _attend_and_mix(layer, x, q, keys[:, :end], values[:, :end])
    return _norm(x[-1]) @ model.head


def step_growing(model: Model, tokens: Integers, cache: Cache) -> tuple[Floats, Cache]:
    """The next token's logits, and a cache that is longer by these tokens."""
    position = cache[0][0].shape[1]
    x: Floats = model.tokens[tokens] + model.positions[position : position + len(tokens)]
    grown = []
    for layer, (keys, values) in zip(model.layers, cache, strict=True):
        q, k, v = _queries_keys_values(layer, x)
        keys, values = np.concatenate([keys, k], axis=1), np.concatenate([values, v], axis=1)
        grown.append((keys, values))
        x = _attend_and_mix(layer, x, q, keys, values)
    return _norm(x[-1]) @ model.head, grown
