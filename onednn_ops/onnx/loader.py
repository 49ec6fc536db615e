"""Reading a model, and the tensors and attributes in it."""

import io
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto

from onednn_ops.base.dtypes import Array
from onednn_ops.onnx import wire
from onednn_ops.onnx.types import to_dtype

Source = Path | bytes
LFS_POINTER = b"version https://git-lfs"
# The most bytes in a constant that is computed rather than stored.
MAX_CONSTANT_BYTES = 1 << 31


def as_source(model: Any) -> Source:
    """A model in a form that pickles, and that its owner cannot change."""
    if isinstance(model, onnx.ModelProto):
        return model.SerializeToString()
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if isinstance(model, str | os.PathLike):
        return Path(model).absolute()
    raise TypeError(f"the model must be a path, bytes or a ModelProto, got {type(model).__name__}")


def read_model(source: Source) -> tuple[onnx.ModelProto, dict[int, Array]]:
    """The model, and the raw data of its large initializers by their positions."""
    name = source if isinstance(source, Path) else "the model"
    try:
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as opened:
            file = opened if opened.seekable() else io.BytesIO(opened.read())
            _refuse_pointer(name, file.read(len(LFS_POINTER)))
            model, raw = wire.parse_model(file)
    except DecodeError as error:
        raise ValueError(
            f"{name} is truncated, nested too deeply or not an ONNX model: {error}"
        ) from None
    for part, present in (("graph", model.HasField("graph")), ("opset", model.opset_import)):
        if not present:
            raise ValueError(f"{name} is truncated or not an ONNX model: it has no {part}")
    return model, raw


def _refuse_pointer(name: object, data: bytes) -> None:
    if data.startswith(LFS_POINTER):
        raise ValueError(f"{name} is a Git LFS pointer; fetch the real file with `git lfs pull`")


def check_constant_size(shape: Any, itemsize: int) -> None:
    if math.prod(shape) * itemsize > MAX_CONSTANT_BYTES:
        raise ValueError(
            f"a constant of shape {tuple(shape)} is over the limit of {MAX_CONSTANT_BYTES} bytes"
        )


def read_tensor(
    tensor: TensorProto | onnx.SparseTensorProto, folder: Path | None, raw: Array | None = None
) -> Array:
    if isinstance(tensor, onnx.SparseTensorProto):
        values, places = read_tensor(tensor.values, folder), read_tensor(tensor.indices, folder)
        check_constant_size(tensor.dims, values.itemsize)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense.put(
            places if places.ndim == 1 else np.ravel_multi_index(places.T, dense.shape), values
        )
        return dense
    try:
        dtype = to_dtype(tensor.data_type)
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        if tensor.data_location == TensorProto.EXTERNAL:
            raw = _external_data(tensor, folder, math.prod(tensor.dims) * dtype.itemsize)
        if raw is None:
            return onnx.numpy_helper.to_array(tensor)
        if dtype.itemsize > 1:
            return np.frombuffer(raw.data.toreadonly(), dtype).reshape(tuple(tensor.dims))
        # Only onnx knows which of the small types are packed.
        inline = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw.tobytes())
        return onnx.numpy_helper.to_array(inline)
    except (TypeError, ValueError) as error:
        raise ValueError(f"tensor {tensor.name!r} of shape {tensor.dims}: {error}") from None


def _external_data(tensor: TensorProto, folder: Path | None, size: int) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if folder is None:
        raise ValueError(f"its external data {location!r} needs the model to be given as a path")
    path = (folder / location).resolve()
    if not any(path.is_relative_to(home) for home in _homes(folder)) or _climbs(location):
        raise ValueError(f"its external data {location!r} is outside the model's folder")
    if not path.is_file():
        raise FileNotFoundError(f"tensor {tensor.name!r}: its external data {path} is missing")
    offset, available = int(entries.get("offset", 0)), path.stat().st_size
    with path.open("rb") as file:
        _refuse_pointer(path, file.read(len(LFS_POINTER)))
        length = int(entries.get("length", min(size, max(available - offset, 0))))
        if min(offset, length) < 0 or offset + length > available:
            raise ValueError(f"its external data {path} is truncated, at {available} bytes")
        file.seek(offset)
        return wire.read_bytes(file, length)


def _climbs(location: str) -> bool:
    return os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == ".."


def _homes(folder: Path) -> list[Path]:
    """Where links may lead. Hugging Face's cache links a snapshot's files to `blobs` beside it."""
    folder = folder.resolve()
    return [folder, *(up.parent / "blobs" for up in folder.parents if up.name == "snapshots")]


def read_attribute(attribute: AttributeProto, folder: Path | None) -> Any:
    """A number, a string, an array, a tuple of those, or a type's bytes."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(plain, value))
        if isinstance(value, TensorProto | onnx.SparseTensorProto):
            return read_tensor(value, folder)
        if isinstance(value, onnx.TypeProto):
            return value.SerializeToString()
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return plain(onnx.helper.get_attribute_value(attribute))
