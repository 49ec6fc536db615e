"""Saying what a file is, once its reader has refused it: "truncated" is often not the cause."""

import re
from typing import NamedTuple

START_BYTES = 512  # enough to tell each kind


class FileKind(NamedTuple):
    name: str
    start: bytes  # a regular expression
    advice: str = ""

    def begins(self, data: bytes) -> bool:
        return re.match(self.start, data[:START_BYTES], re.DOTALL) is not None

    def refusal(self, file: object, expected: str) -> ValueError:
        advice = f"; {self.advice}" if self.advice else ""
        return ValueError(f"{file} is {self.name}, not {expected}{advice}")


LFS_POINTER = FileKind(
    "a Git LFS pointer", rb"version https://git-lfs", "fetch the real file with `git lfs pull`"
)
SAFETENSORS = FileKind("a safetensors file", rb".{4}\0{4}\{", "read it with onednn_ops.load")
NPZ = FileKind("an .npz file", rb"PK\x03\x04.{26}[^\0]*\.npy", "read it with numpy.load")
NPY = FileKind("a single .npy array", rb"\x93NUMPY")
ONNX = FileKind("an ONNX model", rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]")
_KINDS = (
    LFS_POINTER,
    SAFETENSORS,
    FileKind("a PyTorch checkpoint", rb"PK\x03\x04.{26}[^\0]*data\.pkl", "read it with torch.load"),
    NPZ,
    NPY,
    FileKind("a model in onnxruntime's own format", rb".{4}ORTM", "give the .onnx file it is from"),
    FileKind("a TensorFlow Lite model", rb".{4}TFL3"),
    FileKind("a GGUF file", rb"GGUF"),
    FileKind("an HDF5 file", rb"\x89HDF\r\n"),
    FileKind("a gzip archive", rb"\x1f\x8b\x08", "unpack it first"),
    FileKind("a pickle", rb"\x80[\x02-\x05][\x8a\x95c}\]]"),
    FileKind(
        "the index of a checkpoint in shards",
        rb'\s*\{\s*".*(?:weight_map|total_size)"',
        'read each file that its "weight_map" names',
    ),
    FileKind("JSON text", rb'\s*\{\s*"'),
    FileKind("a web page", rb"(?i)\s*<(?:!doctype )?html", "download the file that it shows"),
    ONNX,
)


def refuse_other_kinds(file: object, start: bytes, expected: FileKind) -> None:
    """Raise if these first bytes of a file are those of another kind."""
    found = next((kind for kind in _KINDS if kind.begins(start)), expected)
    if found != expected:
        raise found.refusal(file, expected.name)
