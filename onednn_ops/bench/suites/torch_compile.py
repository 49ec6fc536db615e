"""Hugging Face's modules through torch.compile, beside eager PyTorch and Inductor."""

import os
from collections.abc import Callable
from functools import partial

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.bench import models
from onednn_ops.bench.case import OURS, Call, Case, Series, Side, Suite
from onednn_ops.bench.engines import Feeds

Runs = tuple[str, list[Feeds], list[Feeds]]  # a model, the feeds to warm it up, and those timed

EAGER, INDUCTOR = Side("PyTorch", "torch"), Side("Inductor", "torch")
_BACKENDS = {OURS: "onednn_ops", EAGER: None, INDUCTOR: "inductor"}
_MODULES = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "resnet-50": models.EXPORTED["resnet-50"],
}


def _warmed_up(backend: str | None, name: str, warm_up: list[Feeds], timed: list[Feeds]) -> Call:
    import torch
    import transformers
    from torch._inductor import config

    if threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))  # MKL may have chosen fewer
    transformers.logging.disable_progress_bar()
    repository, kind = _MODULES[name]
    module = getattr(transformers, kind).from_pretrained(repository).eval()
    if backend:
        torch.compiler.reset()  # or the last row's shapes would make this one's dynamic
        config.freezing, config.compile_threads = backend == "inductor", 1
        module = torch.compile(module, backend=backend)

    def call_on(feeds: Feeds) -> Call:
        tensors = {key: torch.from_numpy(x).clone() for key, x in feeds.items()}

        def call() -> Array:
            with torch.inference_mode():
                return module(**tensors)[0].numpy()

        return call

    for feeds in warm_up:
        call_on(feeds)()
    return Series([*map(call_on, timed)]) if len(timed) > 1 else call_on(*timed)


def _case(label: str, inputs: Callable[[], Runs], changing: bool = False) -> Case:
    return Case(
        f"torch {label}",
        inputs,
        {side: partial(_warmed_up, backend) for side, backend in _BACKENDS.items()},
        reference=lambda name, _, timed: _warmed_up(None, name, [], timed)(),
        tolerance=1e-4,
        timing="unseen" if changing else "repeated",
    )


def _fixed(name: str, batch: int, length: int = 0) -> Case:
    def inputs() -> Runs:
        runs = [models.feeds(name, batch, length)]
        return name, runs, runs

    return _case(f"{name} {batch}x{length}" if length else f"{name} batch {batch}", inputs)


def _lengths() -> Runs:
    """The second length makes torch.compile trace a graph for any length."""
    lengths = np.random.default_rng(0).permutation(range(8, 129))[:63].tolist()
    runs = [models.feeds("minilm", 1, n, seed=n) for n in lengths]
    return "minilm", runs[:3], runs[3:]


SUITES = [
    Suite(
        "torch-compile",
        "modules through torch.compile, against the faster of eager PyTorch and Inductor",
        [
            _fixed("minilm", 1, 16),
            _fixed("minilm", 8, 128),
            _case("minilm, 8 to 128 tokens", _lengths, changing=True),
            _fixed("resnet-50", 1),
            _fixed("resnet-50", 8),
        ],
        against=[EAGER, INDUCTOR],
        mean_speedup=1.15,
        only_when_named=True,
    ),
]
