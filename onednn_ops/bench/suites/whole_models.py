"""ONNX models beside onnxruntime and OpenVINO. A model is fetched only when its row is run."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onednn_ops.bench import engines, models
from onednn_ops.bench.case import OURS, Call, Case, Side, Suite
from onednn_ops.bench.engines import ENGINES, ONNXRUNTIME, OPENVINO, Feeds, Load

Inputs = Callable[[], tuple[Path, list[Feeds]]]  # the model, and the feeds of each run

PEERS = (ONNXRUNTIME, OPENVINO)
OURS_FP32 = Side("ours in fp32", "onednn_ops")
SENTENCES = 1000


def _warm(load: Load, path: Path, runs: list[Feeds]) -> Call:
    return partial(load(path, runs[0]), runs[0])


def _in_turn(load: Load, path: Path, runs: list[Feeds]) -> Call:
    model = load(path)
    return lambda: [model(feeds)[0].mean(axis=1) for feeds in runs]  # pooled, as embeddings are


def _load_and_run(load: Load, path: Path, runs: list[Feeds]) -> Call:
    if load is engines.ours:  # the peers' imports are not timed either
        importlib.import_module("onednn_ops.onnx")
    kept = []  # so that unloading is not timed

    def call() -> Any:
        kept.append(load(path))
        return kept[-1](runs[0])

    return call


def _case(
    name: str,
    inputs: Inputs,
    setup: Callable[..., Call] = _warm,
    peers: Sequence[Side] = PEERS,
    flops: int | Callable[..., int] = engines.count_flops,
    **options: Any,
) -> Case:
    return Case(
        name,
        inputs,
        {side: partial(setup, ENGINES[side]) for side in (OURS, *peers)},
        reference=lambda path, runs: setup(engines.reference, path, runs)(),
        tolerance=1e-4,
        flops=flops,
        **options,
    )


def _narrow(precision: str, name: str, inputs: Inputs, others: dict[Side, Load]) -> Case:
    """Ours at a lower precision beside others in fp32, which it only has to come near."""
    loads: dict[Side, Load] = {OURS: partial(engines.ours, precision=precision), **others}
    sides = {side: partial(_warm, load) for side, load in loads.items()}
    return replace(_case(f"{name} {precision}", inputs), sides=sides, tolerance=0.05, flops=0)


def _from_file(path: Path, inputs: str | None = None, announce: bool = False) -> Any:
    from onednn_ops.onnx import InferenceSession, npz

    return path, [npz.feeds_for(InferenceSession(path), inputs, announce)]


def _known(name: str, batch: int = 1, length: int = 0) -> tuple[str, Inputs]:
    label = f"{name} {batch}x{length}" if length else f"{name} batch {batch}"
    if name.startswith("light_") or name in models.DEEP:
        return label, lambda: _from_file(models.path(name))
    return label, lambda: (models.path(name), [models.feeds(name, batch, length)])


def _sentences() -> tuple[Path, list[Feeds]]:
    """Log-normal lengths, as in prose: half are under about 20 tokens, and a few pass 100."""
    lengths = np.random.default_rng(0).lognormal(np.log(22), 0.65, SENTENCES).clip(4, 256)
    runs = [models.feeds("minilm", 1, int(n), seed) for seed, n in enumerate(lengths)]
    return models.path("minilm"), runs


def own_model(path: str, inputs: str | None, announce: bool = False) -> Suite:
    """The suite of `bench --model`. It raises if the model or its inputs cannot be read."""
    loaded = _from_file(Path(path), inputs, announce)
    case = _case(Path(path).name, lambda: loaded)
    return Suite("model", "your model, against the faster peer", [case], PEERS, own=(path, inputs))


_MINILM, _RESNET = _known("minilm", 1, 128), _known("resnet-50")
_GPT = _known("distilgpt2", 1, 128)

SUITES = [
    Suite(
        "models",
        "whole models in fp32, against the faster peer",
        [
            _case(*row)
            for row in (
                _known("minilm", 1, 16),
                _MINILM,
                _known("minilm", 8, 128),
                _known("distilbert", 1, 128),
                _RESNET,
                _known("resnet-50", 8),
                _known("light_densenet121"),
                _known("mobile"),
            )
        ],
        against=PEERS,
        mean_speedup=1.35,
        floor_speedup=1.15,
        only_when_named=True,
    ),
    Suite(
        "more-models",
        "other kinds of model in fp32, against the faster peer",
        [_case(*row) for row in (_known("vit"), _GPT, _known("light_shufflenet"))],
        against=PEERS,
        mean_speedup=1.0,
        floor_speedup=0.9,
        only_when_named=True,
    ),
    Suite(
        "bf16-weights",
        "bf16 weights on a short input, against the faster peer in fp32",
        [_narrow("bf16-weights", *_known("minilm", 1, 8), {p: ENGINES[p] for p in PEERS})],
        against=PEERS,
        floor_speedup=1.4,
        only_when_named=True,
    ),
    Suite(
        "bf16",
        "whole models in bf16, against our own fp32",
        [
            _narrow("bf16", *row, {OURS_FP32: engines.ours})
            for row in (_known("minilm", 1, 8), _MINILM, _known("minilm", 8, 128), _RESNET, _GPT)
        ],
        against=[OURS_FP32],
        floor_speedup=0.85,
        only_when_named=True,
    ),
    Suite(
        "cold",
        "mixed lengths, one at a time on a session just loaded, against the faster peer",
        [_case(f"minilm {SENTENCES} sentences", _sentences, _in_turn, timing="first")],
        against=PEERS,
        floor_speedup=1.0,
        only_when_named=True,
    ),
    Suite(
        "startup",
        "load plus first run in a new process, and its peak memory, against onnxruntime",
        [
            _case(f"load {label}", inputs, _load_and_run, [ONNXRUNTIME], timing="first", flops=0)
            for label, inputs in (_MINILM, _RESNET, _GPT)
        ],
        against=[ONNXRUNTIME],
        most_seconds=2.0,
        memory_ratio=1.5,
        only_when_named=True,
    ),
    Suite(
        "deep-graphs",
        "load plus first run of 5,000 small nodes in a new process, against onnxruntime",
        [
            _case(
                f"load {name}",
                _known(name)[1],
                _load_and_run,
                [ONNXRUNTIME],
                timing="first",
                flops=0,
            )
            for name in models.DEEP
        ],
        against=[ONNXRUNTIME],
        floor_speedup=0.5,
        only_when_named=True,
    ),
]
