"""The public models that benchmarks and tests run: where each comes from, and inputs for it."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import Array

EXPORTERS = ("torchscript", "dynamo")
MINILM = "Xenova/all-MiniLM-L6-v2"
# These have no ONNX file of their own: each one's name on the hub, and its transformers class.
EXPORTED = {
    "resnet-50": ("microsoft/resnet-50", "AutoModelForImageClassification"),
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification"),
}


def path(name: str, exporter: str = EXPORTERS[0]) -> Path:
    """The model's file, downloaded or exported on first use. "light_*" come with onnx."""
    if name.startswith("light_"):
        import onnx

        return Path(onnx.__file__).parent / "backend/test/data/light" / f"{name}.onnx"
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onednn_ops/models"
    target = folder / ("minilm.onnx" if name == "minilm" else f"{name}-{exporter}.onnx")
    if not target.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            made = Path(scratch, target.name)
            _download_minilm(made) if name == "minilm" else _export(name, exporter, made)
            # The model goes last, so that it is never there without its external data.
            for file in sorted(made.parent.iterdir(), key=made.__eq__):
                file.replace(folder / file.name)
    return target


def _download_minilm(target: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(MINILM, "onnx/model.onnx"), target)


def _export(name: str, exporter: str, target: Path) -> None:
    import torch
    import transformers

    repository, kind = EXPORTED[name]
    example = feeds(name, batch=2, length=9)
    is_text = "input_ids" in example
    options = {"use_cache": False} if is_text else {}

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = getattr(transformers, kind).from_pretrained(repository)

        def forward(self, inputs: list[Any]) -> Any:
            return self.model(**dict(zip(example, inputs, strict=True)), **options).logits

    axes = {0: "batch", 1: "sequence"} if is_text else {0: "batch"}
    dynamic: dict[str, Any] = {"dynamic_shapes": ([axes] * len(example),)}
    if exporter == "torchscript":
        dynamic = {"dynamic_axes": dict.fromkeys([*example, "logits"], axes), "opset_version": 17}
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
    if name not in ("minilm", "distilgpt2"):
        return {"pixel_values": rng.standard_normal((batch, 3, 224, 224), np.float32)}
    tokens = rng.integers(1000, 30000, (batch, length))
    text = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    return text | {"token_type_ids": np.zeros_like(tokens)} if name == "minilm" else text
