"""Made-up inputs, to look at a model without real ones."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from onnx import TypeProto

from onednn_ops.onnx import types

TOKENS, PIXELS, SAMPLES = 16, 224, 16000


class HasInputs(Protocol):
    @property
    def _types(self) -> Mapping[str, TypeProto]: ...


def example_feeds(session: HasInputs, seed: int = 0) -> dict[str, Any]:
    """One sample for each input, guessed from names: ones for masks, small integers for ids."""
    rng, sizes = np.random.default_rng(seed), dict[str, int]()
    return {name: _example(name.lower(), kind, sizes, rng) for name, kind in session._types.items()}


def _example(name: str, kind: TypeProto, sizes: dict[str, int], rng: np.random.Generator) -> Any:
    if kind.HasField("optional_type"):
        return _example(name, kind.optional_type.elem_type, sizes, rng)
    if kind.HasField("sequence_type"):
        return [_example(name, kind.sequence_type.elem_type, sizes, rng)]
    dtype, dims = types.dtype_of(kind), types.dims_of(kind)
    if dtype is None:
        raise ValueError(f"cannot make up the input {name!r}, a {types.describe(kind)}")
    dims, shape = [None] if dims is None else dims, []
    for axis, dim in enumerate(dims):
        if not isinstance(dim, int):
            guess = _size((dim or "").lower(), axis, len(dims), dtype.kind == "f", name)
            dim = sizes.setdefault(dim, guess) if dim else guess
        shape.append(dim)
    if dtype.hasobject:
        return np.full(shape, "example", object)
    if "mask" in name or dtype.kind == "b":
        return np.full(shape, "cache" not in name, dtype)
    if dtype.kind not in "iu":
        return np.asarray(rng.standard_normal(shape)).astype(dtype)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1]), shape).astype(dtype)
    if "type" in name or "segment" in name:
        return np.zeros(shape, dtype)
    return np.asarray(rng.integers(1, 100 if "ids" in name else 2, shape, dtype))


def _size(label: str, axis: int, rank: int, real: bool, name: str) -> int:
    if "batch" in label or (axis == 0 and rank > 1):
        return 1
    if "past" in label and "+" not in label:
        return 0
    if "channel" in label or (rank == 4 and axis == 1 and real and not label):
        return 3
    if rank == 4 and real and "seq" not in label:
        return PIXELS
    audio = any(word in f"{name} {label}" for word in ("input_values", "audio", "wave", "samples"))
    return SAMPLES if audio else TOKENS
