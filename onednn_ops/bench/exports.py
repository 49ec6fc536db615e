"""Language models exported with a key-value cache, by optimum-onnx or onnxruntime-genai.

The first holds transformers to old releases, so it gets an environment of its own.
scripts/export-chat-model runs this file with nothing installed: import only the standard library.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Without accelerate, tied weights are written twice.
_REQUIREMENTS = ("optimum-onnx[onnxruntime]==0.1.*", "torch==2.13.0", "accelerate")


def cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onednn_ops/models"


def made_once(target: Path, make: Callable[[Path], None]) -> Path:
    """`make` writes a file of that name elsewhere, and maybe others beside it."""
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            try:
                make(made := Path(scratch, target.name))
            except OSError as error:  # a full disk's names no file
                raise OSError(f"cannot make {target}: {error}") from error
            # The model goes last, so that it is never there without the rest.
            for file in sorted(made.parent.iterdir(), key=made.__eq__):
                file.replace(target.parent / file.name)
    return target


def usual_folder(repository: str) -> Path:
    return cache() / f"{repository.rpartition('/')[2]}-with-past"


def _run(*command: str | Path) -> None:
    # The caller's packages must not be seen, and its standard output may be JSON.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(command, check=True, stdout=2, env=environment)


def _exporter() -> Path:
    home = cache() / "optimum-venv"
    stamp, wanted = home / "installed", " ".join([sys.version, *_REQUIREMENTS])
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing optimum-onnx into {home}", file=sys.stderr)
        _run(sys.executable, "-m", "venv", "--clear", home)
        _run(home / "bin/python", "-m", "pip", "install", "-qq", *_REQUIREMENTS)
        stamp.write_text(wanted)
    return home / "bin/optimum-cli"


def with_past(repository: str, folder: Path | None = None) -> Path:
    """The folder that holds model.onnx and tokenizer.json, which are exported on first use."""

    def export(model: Path) -> None:
        task = "text-generation-with-past"
        _run(_exporter(), "export", "onnx", "--model", repository, "--task", task, model.parent)

    return made_once((folder or usual_folder(repository)) / "model.onnx", export).parent


def in_4_bits(repository: str) -> Path:
    """The same from onnxruntime-genai's builder."""

    def build(model: Path) -> None:
        with tempfile.TemporaryDirectory() as downloads:
            builder = sys.executable, "-m", "onnxruntime_genai.models.builder"
            what = "-m", repository, "-p", "int4", "-e", "cpu", "--extra_options", "hf_token=false"
            subprocess.run(
                [*builder, "-o", model.parent, "-c", downloads, *what], check=True, stdout=2
            )

    return made_once(cache() / f"{repository.rpartition('/')[2]}-int4/model.onnx", build).parent
