"""A model's inputs and outputs as .npz files, without pickles.

The format has no bf16, fp8 or 4-bit types: they are written as float32, which holds them exactly,
and narrowed again on reading. A sequence is stored as the arrays NAME/0, NAME/1 and so on.
"""

import io
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TypeProto

from onednn_ops.base.dtypes import F32, Array, DType
from onednn_ops.base.file_kinds import NPY, NPZ, START_BYTES, refuse_other_kinds
from onednn_ops.onnx import loader, types
from onednn_ops.onnx.examples import example_feeds
from onednn_ops.onnx.session import InferenceSession


def feeds_for(session: InferenceSession, path: str | None, announce: bool = True) -> dict[str, Any]:
    """The session's inputs from a file; or, without one, made up, which stderr is told."""
    if path is None:
        feeds = example_feeds(session)
        if feeds and announce:
            listed = ", ".join(f"{name} {describe(value)}" for name, value in feeds.items())
            print(f"No --inputs given, so they are made up: {listed}", file=sys.stderr)
        return feeds
    feeds = _typed(read_arrays(path), session._overridable | session._types)
    try:
        session._bind(feeds)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
    return feeds


def read_feeds(path: Path, model: Path) -> dict[str, Any]:
    """The inputs of a model that has no session of ours. Reproducers that users keep call this."""
    inputs = loader.read_model(model)[0].graph.input
    return _typed(read_arrays(str(path)), {x.name: x.type for x in inputs})


def _typed(feeds: dict[str, Any], inputs: Mapping[str, TypeProto]) -> dict[str, Any]:
    for name, kind in inputs.items():
        kind = kind.optional_type.elem_type if kind.HasField("optional_type") else kind
        if name in feeds:
            feeds[name] = _narrowed(feeds[name], types.dtype_of(kind))
        elif kind.HasField("sequence_type"):
            keys = takewhile(feeds.__contains__, (f"{name}/{i}" for i in count()))
            dtype = types.dtype_of(kind.sequence_type.elem_type)
            if items := [_narrowed(feeds.pop(key), dtype) for key in keys]:
                feeds[name] = items
    return feeds


def describe(value: object) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return f"sequence of {len(value)}" if isinstance(value, list) else type(value).__name__


def read_arrays(path: str, lone_name: str | None = None) -> dict[str, Array]:
    """With `lone_name`, a single .npy array is read too, and gets that name."""
    with open(path, "rb") as file:
        source = file if file.seekable() else io.BytesIO(file.read())
        start = source.read(START_BYTES)
        source.seek(0)
        if NPY.begins(start) and lone_name:
            with _reading(path):
                return {lone_name: np.lib.format.read_array(source, allow_pickle=False)}
        if not NPY.begins(start):
            refuse_other_kinds(path, start, NPZ)
        if not start.startswith(b"PK"):
            what = NPY.name if NPY.begins(start) else f"not {NPZ.name}" if start else "empty"
            raise ValueError(f"{path} is {what}; write it with numpy.savez(path, name=array, ...)")
        with _reading(path):
            archive, arrays = zipfile.ZipFile(source), {}
        for member in archive.namelist():
            with _reading(f"{path}: {member!r}"), archive.open(member) as stream:
                array = np.lib.format.read_array(stream, allow_pickle=False)
            arrays[member.removesuffix(".npy")] = array
    return arrays


@contextmanager
def _reading(where: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zipfile, its codecs and NumPy's parser each have their own
        if "allow_pickle" in str(error):
            raise ValueError(f"{where} holds pickled objects, which are never loaded") from None
        raise ValueError(f"{where} is truncated, damaged or not NumPy's: {error}") from None


def _is_foreign(dtype: DType) -> bool:
    return dtype.type.__module__.startswith("ml_dtypes")


def _narrowed(x: Array, dtype: DType | None) -> Array:
    if dtype is None or not _is_foreign(dtype):
        return x
    if x.dtype == np.dtype(f"V{dtype.itemsize}"):  # what numpy.savez makes of such an array
        return x.view(dtype)
    if x.dtype == F32:
        with np.errstate(all="ignore"):
            narrow = x.astype(dtype)
        if np.array_equal(narrow.astype(F32), x, equal_nan=True):
            return narrow
    return x  # for the session to refuse: an input is never rounded unasked


def write_arrays(path: Path, values: Mapping[str, object]) -> None:
    """Not numpy.savez, which takes outputs named "file" or "allow_pickle" for its own arguments."""

    def add(name: str, value: object) -> None:
        if isinstance(value, list):
            for i, item in enumerate(value):
                add(f"{name}/{i}", item)
        elif isinstance(value, np.ndarray):
            stored = str if value.dtype.hasobject else F32 if _is_foreign(value.dtype) else None
            with archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, np.asarray(value, stored), allow_pickle=False)
        elif value is not None:
            raise TypeError(f"output {name!r} is a {type(value).__name__}, which .npz cannot hold")

    with zipfile.ZipFile(path, "w") as archive:
        for name, value in values.items():
            add(name, value)
