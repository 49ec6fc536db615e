"""Arrays in safetensors files, which keep the dtypes that .npy loses."""

import os
import stat
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from onednn_ops.base.dtypes import U8, Array
from onednn_ops.base.file_kinds import SAFETENSORS, refuse_other_kinds
from onednn_ops.base.files import AnyPath, replacing
from onednn_ops.core.operands import as_operand

_FP4 = "float4_e2m1fn"  # one to a byte in NumPy, and two in a file
_DTYPES = {
    "BOOL": "bool", "C64": "complex64",
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
    "F8_E4M3": "float8_e4m3fn", "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E8M0": "float8_e8m0fnu",
    "F8_E5M2": "float8_e5m2", "F8_E5M2FNUZ": "float8_e5m2fnuz", "F4": _FP4,
}  # fmt: skip


def save(path: AnyPath, arrays: Mapping[str, object]) -> None:
    """Write arrays by name to a safetensors file. A failure leaves an existing file as it was."""
    import safetensors

    _check_path("save", path)
    if not isinstance(arrays, Mapping):
        raise TypeError(f"save: expected a dict of arrays by name, got {type(arrays).__name__}")
    stored = {name: _storable(name, value) for name, value in arrays.items()}  # owns the memory
    specs = {
        name: safetensors.TensorSpec(
            dtype=dtype, shape=x.shape, data_ptr=x.ctypes.data, data_len=x.nbytes
        )
        for name, (dtype, x) in stored.items()
    }
    with replacing(path) as temporary:
        mode = stat.S_IMODE(temporary.stat().st_mode)
        try:
            safetensors.serialize_file(specs, temporary)
        except safetensors.SafetensorError as error:
            raise OSError(f"save: cannot write {os.fspath(path)}: {error}") from None
        temporary.chmod(mode)  # the library puts a private file of its own in its place


def load(path: AnyPath) -> dict[str, Array]:
    """The arrays of a safetensors file, sorted by name. They are writable and outlive the file."""
    import safetensors

    _check_path("load", path)
    data, label = Path(path).read_bytes(), f"load: {os.fspath(path)}"
    try:
        tensors = dict(safetensors.deserialize(data))
    except safetensors.SafetensorError as error:
        refuse_other_kinds(label, data, SAFETENSORS)
        raise ValueError(f"{label} is truncated or not a safetensors file: {error}") from None
    return {name: _loaded(name, **tensors[name]) for name in sorted(tensors)}


def _check_path(caller: str, path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{caller}: the first argument must be a path, got {type(path).__name__}")


def _storable(name: object, value: object) -> tuple[str, Array]:
    """The library's name for the dtype, and the values as they lie in a file."""
    if not isinstance(name, str):
        raise TypeError(f"save: names must be strings, got {name!r}")
    if name == "__metadata__":
        raise ValueError(f"save: the name {name!r} is reserved by safetensors")
    if name.encode(errors="replace").decode() != name:
        raise ValueError(f"save: the name {name!r} is not valid Unicode")
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor) and "float8" in (kind := str(value.dtype)):
        value = np.asarray(as_operand("save", value.view(torch.uint8))).view(
            kind.removeprefix("torch.")
        )
    x = np.asarray(as_operand(f"save: {name!r}", value))
    if x.dtype.name not in _DTYPES.values():
        raise TypeError(f"save: {name!r} has dtype {x.dtype}, which safetensors cannot hold")
    if x.dtype.name != _FP4:
        return x.dtype.name, np.asarray(x, x.dtype.newbyteorder("<"), order="C")
    if not x.ndim or x.shape[-1] % 2:
        raise ValueError(f"save: {name!r} is {_FP4} and needs an even last axis, got {x.shape}")
    bits = x.view(U8) & 15
    return f"{_FP4}_x2", np.ascontiguousarray(bits[..., ::2] | bits[..., 1::2] << 4)


def _loaded(name: str, dtype: str, shape: list[int], data: bytearray) -> Array:
    if dtype not in _DTYPES:
        raise TypeError(f"load: {name!r} has the unsupported dtype {dtype}")
    bits, native = np.frombuffer(data, U8), np.dtype(_DTYPES[dtype])
    if native.name == _FP4:
        bits = np.stack([bits & 15, bits >> 4], axis=-1).ravel()
    if sys.byteorder == "big":
        bits.view(native).byteswap(inplace=True)
    return bits.view(native).reshape(shape)
