"""Limits on the constants that a model has us compute as it loads."""

import math
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from onnx import TypeProto

from onednn_ops.base.layouts import owner_of
from onednn_ops.compiler.graph import Value
from onednn_ops.onnx import types

MAX_CONSTANT_BYTES = 1 << 31
MAX_TOTAL_BYTES = 1 << 33
# One constant may be this many times all that is stored: 4-bit weights, widened to fp32.
MAX_WIDENING = 8
# Added to the total for each stored byte: 4-bit weights may be widened, then moved about.
BYTES_PER_STORED = 32


def check_constant_size(shape: Any, itemsize: int, stored: int = 0) -> int:
    limit = max(MAX_CONSTANT_BYTES, MAX_WIDENING * stored)
    if (size := math.prod(shape) * itemsize) > limit:
        raise ValueError(f"a constant of shape {tuple(shape)} is over the limit of {limit} bytes")
    return size


class Budget:
    """What one model's computed constants come to.

    Weights are the stored tensors, and what is made from one without more items, as by a cast.
    A view of weights is free. Any other view counts in full, since a broadcast gets copied.
    """

    def __init__(self) -> None:
        self.stored = self.spent = 0
        self._weights: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def store(self, array: Any) -> None:
        self.stored += array.nbytes
        self._add_weights(array)

    def expect(self, kinds: Sequence[TypeProto], args: Sequence[Any]) -> None:
        """Refuse, before any work, results of these types that would not fit."""
        size = sum(map(self._size, kinds))
        # What may turn out to be a view is left to `spend`.
        if not any(self._is_weights(x) and size <= x.nbytes for x in args):
            self._check(self.spent + size)

    def spend(self, values: Iterable[Any], args: Sequence[Any] = ()) -> None:
        for x in values:
            if type(x) is Value and x.known_shape and x.node and not x.node.op.view:
                # Widened weights, which a pass may fold.
                self.spent += int(x.size) * x.dtype.itemsize
            elif type(x) is np.ndarray and not self._is_weights(x):
                self.spent += x.nbytes
                if any(self._is_weights(arg) and x.size <= arg.size for arg in args):
                    self._add_weights(x)
        self._check(self.spent)

    def _add_weights(self, array: Any) -> None:
        owner = owner_of(array)
        self._weights[id(owner)] = owner

    def _is_weights(self, x: Any) -> bool:
        if type(x) is not np.ndarray:
            return False
        owner = owner_of(x)
        return id(owner) in self._weights and x.nbytes <= owner.nbytes

    def _size(self, kind: TypeProto) -> int:
        dims, dtype = types.dims_of(kind), types.dtype_of(kind)
        if dims and dtype is not None and all(type(size) is int for size in dims):
            return check_constant_size(dims, dtype.itemsize, self.stored)
        return 0

    def _check(self, total: int) -> None:
        if total > (limit := MAX_TOTAL_BYTES + BYTES_PER_STORED * self.stored):
            raise ValueError(f"computed constants are over the limit of {limit} bytes in all")
