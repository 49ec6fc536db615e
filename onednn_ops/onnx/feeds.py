"""Checking what a user feeds a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TypeProto

from onednn_ops.base.dtypes import Array, DType
from onednn_ops.core.operands import as_operand
from onednn_ops.onnx import types
from onednn_ops.onnx.ort_value import contents_of, is_value


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as onnxruntime describes it."""

    name: str
    shape: types.Dims
    type: str

    @classmethod
    def of(cls, name: str, kind: TypeProto) -> "NodeArg":
        return cls(name, types.dims_of(kind) or [], types.describe(kind))


class Input:
    """Called on a feed, it gives the value to run on, or says how the feed does not fit."""

    def __init__(self, name: str, kind: TypeProto) -> None:
        self.label, self.optional = f"input {name!r}", kind.HasField("optional_type")
        kind = kind.optional_type.elem_type if self.optional else kind
        self.form = kind.WhichOneof("value")
        self.dtype, self.dims = types.dtype_of(kind), types.dims_of(kind)
        self.fixed = [(axis, n) for axis, n in enumerate(self.dims or ()) if type(n) is int]
        if self.form == "sequence_type":
            self.item = Input(name, types.without_shape(kind.sequence_type.elem_type))

    def __call__(self, feed: Any) -> Any:
        if type(feed) is not np.ndarray and is_value(feed):
            feed = contents_of(feed)
        if feed is None:
            if self.optional:
                return None
            raise ValueError(f"{self.label} is missing from the feeds")
        if self.form == "sequence_type":
            if not isinstance(feed, list | tuple):
                raise TypeError(f"{self.label} must be a list, got {type(feed).__name__}")
            return [*map(self.item, feed)]
        if self.form == "map_type":
            if not isinstance(feed, Mapping):
                raise TypeError(f"{self.label} must be a dict, got {type(feed).__name__}")
            return dict(feed)
        x = feed if type(feed) is np.ndarray else np.asarray(as_operand(self.label, feed))
        if self.dtype is not None and x.dtype != self.dtype:
            x = self._converted(feed, x, self.dtype)
        if self.dims is not None and (
            x.ndim != len(self.dims) or any(x.shape[axis] != n for axis, n in self.fixed)
        ):
            raise ValueError(f"{self.label} must have shape {self.dims}, got {list(x.shape)}")
        return x

    def _converted(self, feed: object, x: Array, dtype: DType) -> Array:
        """`x` is NumPy's reading of the feed. A list or a Python number has no dtype of its own."""
        is_loose = not hasattr(feed, "dtype")
        is_text = dtype.hasobject and x.dtype.kind in "UT"  # NumPy has many kinds of string
        if is_text or np.can_cast(x.dtype, dtype, "equiv") or (is_loose and not x.size):
            return x.astype(dtype)
        complaint = f"{self.label} must have dtype {dtype}, got {x.dtype}"
        if not is_loose or dtype.hasobject:
            raise TypeError(complaint)
        if dtype.kind in "biu" and x.dtype.kind in "biuf":
            limits = None if dtype.kind == "b" else np.iinfo(dtype)
            least, most = (limits.min, limits.max) if limits else (0, 1)
            for value in np.array(feed, object).flat:  # as given: `x` may have rounded them
                if not least <= value <= most or value % 1:
                    raise TypeError(f"{complaint} with the value {value}")
        elif not np.can_cast(x.dtype, dtype, "same_kind"):
            raise TypeError(complaint)
        return np.array(feed, dtype)
