"""Reading a model, and the tensors and attributes in it."""

import io
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import AttributeProto, TensorProto

from onednn_ops.base.dtypes import U8, Array
from onednn_ops.base.errors import advice_on
from onednn_ops.base.file_kinds import LFS_POINTER, ONNX, START_BYTES, refuse_other_kinds
from onednn_ops.onnx import wire
from onednn_ops.onnx.budget import check_constant_size
from onednn_ops.onnx.types import to_dtype

Stamps = dict[Path, tuple[int, int]]  # each file's size and time of change
Place = tuple[str, int, int]  # an external tensor's file, offset and unpacked size
_stamps: ContextVar[Stamps | None] = ContextVar("onednn_ops_stamps", default=None)
_CONTENTS = "a model or its weights"


class Spooled:
    """Bytes that are seldom read again, kept in a nameless file if there is room for one."""

    def __init__(self, data: bytes) -> None:
        self._data: bytes | None = data
        try:
            with tempfile.TemporaryFile() as file:
                file.write(data)
                file.flush()
                self._descriptor = os.dup(file.fileno())
        except OSError:
            return
        weakref.finalize(self, os.close, self._descriptor)
        self._data = None if data else data

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        if self._data is not None:
            return self._data[start:stop]
        with mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ) as mapped:
            return mapped[start:stop]


class Carried:
    """A model that came in a pickle, with the data of its external tensors."""

    def __init__(self, model: bytes, external: dict[Place, bytes]) -> None:
        self.model, self._external = Spooled(model), Spooled(b"".join(external.values()))
        ends = np.cumsum([0, *map(len, external.values())]).tolist()
        self.spans = {place: ends[i : i + 2] for i, place in enumerate(external)}

    def data(self, place: Place) -> bytes:
        return self._external.read(*self.spans[place])


Source = Path | bytes | Carried


@contextmanager
def unchanged(stamps: Stamps) -> Iterator[None]:
    """Note each file that is read in `stamps`, and refuse one that differs from its note."""
    token = _stamps.set(stamps)
    try:
        yield
    finally:
        _stamps.reset(token)


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    def check() -> None:
        status, stamps = os.fstat(file.fileno()), _stamps.get()
        stamp = status.st_size, status.st_mtime_ns
        if stamps is not None and file.seekable() and stamps.setdefault(path, stamp) != stamp:
            raise ValueError(f"{path} has changed since the session loaded it; load it again")

    with path.open("rb") as file:
        check()
        yield file
        check()


def contents(source: Source) -> tuple[bytes, dict[Place, bytes]]:
    """What another machine needs to make a `Carried` of the model."""
    if isinstance(source, bytes):
        return source, {}
    if isinstance(source, Carried):
        return source.model.read(), {place: source.data(place) for place in source.spans}
    if not source.is_file():
        raise FileNotFoundError(f"a pickled session carries its model, and {source} is gone")
    external = {}
    for tensor in _external_tensors(read_model(source)[0]):
        place = _place(tensor)
        external[place] = _external_data(tensor, source.parent, place[2]).tobytes()
    with _opened(source) as file:
        return file.read(), external


def files_of(*sources: Source) -> Iterator[tuple[str, Path]]:
    """Every file that these models consist of, used or not, as `refuse_overwriting` takes them."""
    for source in sources:
        if isinstance(source, Path) and source.is_file():
            yield _CONTENTS, source
            for location in {_location(x) for x in _external_tensors(read_model(source)[0])}:
                yield _CONTENTS, source.parent / location


def _external_tensors(message: Message) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        if message.data_location == TensorProto.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _external_tensors(part)


def _entries(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _location(tensor: TensorProto) -> str:
    return _entries(tensor).get("location", "")


def _place(tensor: TensorProto) -> Place:
    size = math.prod(tensor.dims) * to_dtype(tensor.data_type).itemsize
    return _location(tensor), int(_entries(tensor).get("offset", 0)), size


def _read_carried(source: Carried) -> tuple[onnx.ModelProto, dict[int, Array]]:
    def taken(tensor: TensorProto) -> bytes:
        data = source.data(_place(tensor))
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
        return data

    model, raw = read_model(source.model.read())
    if source.spans:
        for i, tensor in enumerate(model.graph.initializer):  # apart, as protobuf ends at 2 GB
            if tensor.data_location == TensorProto.EXTERNAL:
                raw[i] = np.frombuffer(taken(tensor), U8)
        for tensor in _external_tensors(model):
            tensor.raw_data = taken(tensor)
    return model, raw


def as_source(model: object) -> Source:
    """A model in a form that its owner cannot change."""
    if isinstance(model, Carried):
        return model
    if isinstance(model, onnx.ModelProto):
        return model.SerializeToString()
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if isinstance(model, str | os.PathLike):
        return Path(model).absolute()
    kind = type(model).__name__
    raise TypeError(
        f"the model must be a path, bytes or a ModelProto, got {kind}{advice_on(model)}"
    )


def read_model(source: Source) -> tuple[onnx.ModelProto, dict[int, Array]]:
    """The model, and the raw data of its large initializers by their positions."""
    if isinstance(source, Carried):
        return _read_carried(source)
    name = source if isinstance(source, Path) else "the model"
    with _opened(source) if isinstance(source, Path) else io.BytesIO(source) as opened:
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        start = file.read(START_BYTES)
        try:
            model, raw = wire.parse_model(file)
        except DecodeError as error:
            fault = f"truncated, nested too deeply or not an ONNX model: {error}"
        else:
            if model.HasField("graph") and model.opset_import:
                return model, raw
            part = "opset" if model.HasField("graph") else "graph"
            fault = f"truncated or not an ONNX model: it has no {part}"
    refuse_other_kinds(name, start, ONNX)
    raise ValueError(f"{name} is {fault}")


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
    entries, location = _entries(tensor), _location(tensor)
    if folder is None:
        raise ValueError(f"its external data {location!r} needs the model to be given as a path")
    path = (folder / location).resolve()
    if not any(path.is_relative_to(home) for home in _homes(folder)) or _climbs(location):
        raise ValueError(f"its external data {location!r} is outside the model's folder")
    if not path.is_file():
        raise FileNotFoundError(f"tensor {tensor.name!r}: its external data {path} is missing")
    offset, available = int(entries.get("offset", 0)), path.stat().st_size
    with _opened(path) as file:
        if LFS_POINTER.begins(file.read(START_BYTES)):
            raise LFS_POINTER.refusal(path, "the weights")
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
