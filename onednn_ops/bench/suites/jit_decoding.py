"""Greedy decoding by a NumPy transformer whose jitted step meets a new position every time."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

import onednn_ops as dnn
from onednn_ops.bench.case import NUMPY, OURS, Case, Series, Suite
from onednn_ops.bench.programs import Floats, Integers, transformer
from onednn_ops.bench.programs.transformer import Model

Step = Callable[[Integers], Floats]  # from the new tokens to the next one's logits
Start = Callable[[Model, bool], Step]  # takes whether to use `jit`

PROMPT, TOKENS = 16, 64


def _in_place(model: Model, jitted: bool) -> Step:
    forward = dnn.jit(transformer.step_in_place) if jitted else transformer.step_in_place
    cache, position = transformer.blank_cache(model, len(model.positions)), 0

    def step(tokens: Integers) -> Floats:
        nonlocal position
        logits = forward(model, tokens, cache, position)
        position += len(tokens)
        return logits

    return step


def _growing(model: Model, jitted: bool) -> Step:
    forward = dnn.jit(transformer.step_growing) if jitted else transformer.step_growing
    cache = transformer.blank_cache(model, 0)

    def step(tokens: Integers) -> Floats:
        nonlocal cache
        logits, cache = forward(model, tokens, cache)
        return logits

    return step


def _after_the_first_token(
    start: Start, jitted: bool, model: Model, prompt: Integers, tokens: int
) -> Series:
    step = start(model, jitted)
    logits = step(prompt)

    def advance() -> Floats:
        nonlocal logits
        logits = step(np.array([logits.argmax()]))
        return logits

    advance()
    return Series([advance] * tokens)


def _inputs(
    dtype: DTypeLike, layers: int = 4, width: int = 256, tokens: int = TOKENS
) -> tuple[Model, Integers, int]:
    prompt = np.random.default_rng(0).integers(transformer.VOCABULARY, size=PROMPT)
    return transformer.random_model(layers, width, PROMPT + 1 + tokens, dtype), prompt, tokens


def _case(name: str, start: Start, dtype: DTypeLike, tolerance: float) -> Case:
    plain = partial(_after_the_first_token, start, False)
    return Case(
        name,
        partial(_inputs, dtype),
        {OURS: partial(_after_the_first_token, start, True), NUMPY: plain},
        reference=lambda *inputs: plain(*inputs)(),
        tolerance=tolerance,
        timing="unseen",
        unit="tokens",
    )


SUITES = [
    Suite(
        "jit-decode",
        "a token of a NumPy transformer of 4 layers and width 256, against NumPy",
        [
            _case(f"transformer {label}, {cache}", start, dtype, tolerance)
            for cache, start in [("cache in place", _in_place), ("growing cache", _growing)]
            for label, dtype, tolerance in [("fp32", "float32", 1e-4), ("float64", "float64", 1e-9)]
        ],
        against=[NUMPY],
        floor_speedup=1.0,
    ),
]
