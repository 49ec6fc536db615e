"""The public models that benchmarks and tests run: where each comes from, and inputs for it."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.bench import exports, networks

EXPORTERS = ("torchscript", "dynamo")
MINILM = "Xenova/all-MiniLM-L6-v2"
# Each one's name on the hub, and its file there.
_DOWNLOADED = {
    "minilm": (MINILM, "onnx/model.onnx"),
    "minilm-int8": (MINILM, "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}
# These have no ONNX file of their own: each one's name on the hub, and its transformers class.
EXPORTED = {
    "resnet-50": ("microsoft/resnet-50", "AutoModelForImageClassification"),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
    ),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
}
DEEP = {f"{kind}-5000": partial(networks.deep, kind, 5000) for kind in get_args(networks.Layers)}
_BUILT: dict[str, Callable[[], bytes]] = {"mobile": networks.mobile, **DEEP}
ANY_SIZE_RESNET = "resnet-50-any-size"  # resnet-50, with the height and width left open


def path(name: str, exporter: str = EXPORTERS[0]) -> Path:
    """The model's file, downloaded or exported on first use. "light_*" come with onnx."""
    if name.startswith("light_"):
        import onnx

        return Path(onnx.__file__).parent / "backend/test/data/light" / f"{name}.onnx"
    if name in _BUILT:
        return exports.made_once(exports.cache() / f"{name}.onnx", partial(_build, name))
    if name in _DOWNLOADED:
        return exports.made_once(exports.cache() / f"{name}.onnx", partial(_download, name))
    return exports.made_once(
        exports.cache() / f"{name}-{exporter}.onnx", partial(_export, name, exporter)
    )


def _build(name: str, target: Path) -> None:
    target.write_bytes(_BUILT[name]())


def _download(name: str, target: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(*_DOWNLOADED[name]), target)


def _export(name: str, exporter: str, target: Path) -> None:
    import torch
    import transformers

    repository, kind = EXPORTED["resnet-50" if name == ANY_SIZE_RESNET else name]
    example = feeds(name, batch=2, length=9)
    is_text = "input_ids" in example
    options = {"use_cache": False} if name == "distilgpt2" else {}

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = getattr(transformers, kind).from_pretrained(repository)

        def forward(self, inputs: list[Any]) -> Any:
            return self.model(**dict(zip(example, inputs, strict=True)), **options).logits

    axes = {0: "batch", 1: "sequence"} if is_text else {0: "batch"}
    input_axes = axes | {2: "height", 3: "width"} if name == ANY_SIZE_RESNET else axes
    dynamic: dict[str, Any] = {"dynamic_shapes": ([input_axes] * len(example),)}
    if exporter == "torchscript":
        per_token = name == "distilgpt2"
        named = dict.fromkeys(example, input_axes) | {"logits": axes if per_token else {0: "batch"}}
        dynamic = {"dynamic_axes": named, "opset_version": 17}
    torch.onnx.export(
        Logits().eval(),
        ([*map(torch.from_numpy, example.values())],),
        str(target),
        input_names=[*example],
        output_names=["logits"],
        dynamo=exporter == "dynamo",
        verbose=False,
        **dynamic,
    )


def feeds(name: str, batch: int = 1, length: int = 128, seed: int = 0) -> dict[str, Array]:
    """Seeded inputs for MiniLM or an exported model: images, or tokens with no padding."""
    rng = np.random.default_rng(seed)
    if name not in ("minilm", "distilgpt2", "distilbert"):
        label = "image" if name == "mobile" else "pixel_values"
        return {label: rng.standard_normal((batch, 3, 224, 224), np.float32)}
    tokens = rng.integers(1000, 30000, (batch, length))
    text = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    return text | {"token_type_ids": np.zeros_like(tokens)} if name == "minilm" else text


def phonemes(count: int) -> dict[str, Array]:
    """Seeded inputs for the Piper voice. Its noise is off, so that results can be compared."""
    ids = np.zeros((1, 2 * count + 3), np.int64)  # a pad goes between every two
    ids[0, ::2] = [1, *np.random.default_rng(count).integers(14, 39, count), 2]  # start, a-z, end
    scales = np.array([0, 1, 0], np.float32)  # of the sound's noise, durations, and their noise
    return {"input": ids, "input_lengths": np.array([ids.size]), "scales": scales}
