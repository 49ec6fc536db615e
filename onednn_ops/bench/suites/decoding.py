"""Greedy decoding from a key-value cache, where every step meets a longer past."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from onednn_ops.bench import engines, exports, llama, models
from onednn_ops.bench.case import OURS, Case, Series, Side, Suite
from onednn_ops.bench.engines import ONNXRUNTIME, Session
from onednn_ops.bench.llama import LLAMA_CPP, Step

Start = Callable[[Path], Step]  # takes the ONNX file

WARM_UP, TOKENS = 4, 64
WIDTH = 64  # of SmolLM2's heads, which onnxruntime-genai's builder leaves open
# llama.cpp rounds activations to 16 bits, and a 4-bit file to 8, so those rows need a text that has
# no near ties.
_COUNTING = "<|im_start|>user\nCount from 1 to 40.<|im_end|>\n<|im_start|>assistant\n1, 2, 3, 4, 5,"
_STORY = (
    "The ferry leaves at seven, unless the fog comes back. Nobody had told the new clerk where "
    "the keys were kept, so he walked down to the harbour and"
)


def greedy(session: Session) -> Step:
    """Steps on a decoder that has optimum-onnx's names for its inputs and outputs."""
    past, names = {}, {x.name for x in session.get_inputs()}
    for x in session.get_inputs():
        if x.name.startswith("past_key_values."):
            heads, width = (*(n for n in (x.shape or ())[1:] if isinstance(n, int)), WIDTH)[:2]
            past[x.name] = np.zeros((1, heads, 0, width), np.float32)
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in past)]
    length = 0

    def step(tokens: Sequence[int]) -> int:
        nonlocal length
        length += len(tokens)
        feeds = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": np.arange(length - len(tokens), length)[None],
        }
        feeds = {name: x for name, x in feeds.items() if name in names}
        logits, *present = session.run(outputs, feeds | past)
        past.update(zip([*past], present, strict=True))
        return int(logits[0, -1].argmax())

    return step


def after_the_prompt(start: Start, path: Path, prompt: list[int]) -> Series:
    step = start(path)
    token = step(prompt)

    def advance() -> np.int64:
        nonlocal token
        token = step([token])
        return np.int64(token)

    for _ in range(WARM_UP):
        advance()
    return Series([advance] * TOKENS)


def _inputs(export: Callable[[str], Path], repository: str, text: str) -> tuple[Path, list[int]]:
    from tokenizers import Tokenizer

    folder = export(repository)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return folder / "model.onnx", tokenizer.encode(text).ids


def _case(
    label: str,
    repository: str,
    text: str,
    precision: str,
    peer: Side,
    export: Callable[[str], Path] = exports.with_past,
) -> Case:
    starts: dict[Side, Start] = {
        OURS: lambda path: greedy(engines.our_session(path, precision=precision)),
        ONNXRUNTIME: lambda path: greedy(engines.onnxruntime_session(path)),
        LLAMA_CPP: lambda path: llama.greedy(repository),
    }
    reference = partial(after_the_prompt, lambda path: greedy(engines.reference_session(path)))
    return Case(
        f"decode {label}",
        partial(_inputs, export, repository, text),
        {side: partial(after_the_prompt, starts[side]) for side in (OURS, peer)},
        reference=lambda *inputs: reference(*inputs)(),
        timing="unseen",
        unit="tokens",
    )


SUITES = [
    Suite(
        "decode",
        "a token of SmolLM2-135M in fp32, against onnxruntime",
        [_case("smollm2 fp32", exports.SMOLLM2, _STORY, "fp32", ONNXRUNTIME)],
        against=[ONNXRUNTIME],
        floor_speedup=1.8,
        only_when_named=True,
    ),
    Suite(
        "decode-fp32-weights",
        "a token of a decoder whose weights need all 32 bits, against onnxruntime",
        [_case("distilgpt2 fp32", models.EXPORTED["distilgpt2"][0], _STORY, "fp32", ONNXRUNTIME)],
        against=[ONNXRUNTIME],
        floor_speedup=1.1,
        only_when_named=True,
    ),
    Suite(
        "decode-bf16-weights",
        "a token of SmolLM2-135M with bf16 weights, against llama.cpp in bf16",
        [_case("smollm2 bf16-weights", exports.SMOLLM2, _COUNTING, "bf16-weights", LLAMA_CPP)],
        against=[LLAMA_CPP],
        floor_speedup=1.1,
        only_when_named=True,
    ),
    Suite(
        "decode-int4",
        "a token of SmolLM2-135M from onnxruntime-genai's builder, against onnxruntime",
        [_case("smollm2 int4", exports.SMOLLM2, _COUNTING, "fp32", ONNXRUNTIME, exports.in_4_bits)],
        against=[ONNXRUNTIME],
        floor_speedup=1.0,
        only_when_named=True,
    ),
]
