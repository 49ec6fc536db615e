"""Limits on the constants that a model has us compute as it loads."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import TypeProto

from onednn_ops.onnx import types

MAX_CONSTANT_BYTES = 1 << 31
MAX_TOTAL_BYTES = 1 << 33
# Added to the total for each stored byte: 4-bit weights may be widened, then moved about.
BYTES_PER_STORED = 32


def check_constant_size(shape: Any, itemsize: int) -> int:
    if (size := math.prod(shape) * itemsize) > MAX_CONSTANT_BYTES:
        raise ValueError(
            f"a constant of shape {tuple(shape)} is over the limit of {MAX_CONSTANT_BYTES} bytes"
        )
    return size


class Budget:
    """What one model's computed constants come to. A broadcast counts in full, as it is copied."""

    def __init__(self) -> None:
        self.limit, self.spent = MAX_TOTAL_BYTES, 0

    def store(self, array: Any) -> None:
        self.limit += BYTES_PER_STORED * array.nbytes

    def expect(self, kinds: Sequence[TypeProto]) -> None:
        """Refuse, before any work, constants of these types that would not fit."""
        self._check(self.spent + sum(map(_size, kinds)))

    def spend(self, values: Iterable[Any]) -> None:
        self.spent += sum(x.nbytes for x in values if type(x) is np.ndarray)
        self._check(self.spent)

    def _check(self, total: int) -> None:
        if total > self.limit:
            raise ValueError(f"computed constants are over the limit of {self.limit} bytes in all")


def _size(kind: TypeProto) -> int:
    dims, dtype = types.dims_of(kind), types.dtype_of(kind)
    if dims and dtype is not None and all(type(size) is int for size in dims):
        return check_constant_size(dims, dtype.itemsize)
    return 0
