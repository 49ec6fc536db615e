"""OrtValue: an array behind onnxruntime's interface, and arrays over a caller's memory."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from onednn_ops.base.dtypes import Array, DType
from onednn_ops.onnx import types

AnyValue: TypeAlias = Any  # ours or onnxruntime's
Element: TypeAlias = DTypeLike | int  # NumPy's type, or ONNX's number for it


def check_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise ValueError(f"the only device is 'cpu', got {device_type!r}")


def _dtype(element: Element) -> DType:
    return types.to_dtype(element) if isinstance(element, int) else np.dtype(element)


def array_at(address: int, element: Element, shape: Sequence[int]) -> Array:
    """A view of memory that its owner must keep alive."""
    dtype, sizes = _dtype(element), [*map(operator.index, shape)]
    if dtype.hasobject or not dtype.itemsize or min(sizes, default=0) < 0:
        raise ValueError(f"a buffer cannot hold {dtype} of shape {sizes}")
    if not (nbytes := math.prod(sizes) * dtype.itemsize):
        return np.empty(sizes, dtype)
    if operator.index(address) <= 0:
        raise ValueError(f"buffer_ptr must be an address, got {address}")
    memory = (ctypes.c_char * nbytes).from_address(operator.index(address))
    return np.frombuffer(memoryview(memory), dtype).reshape(sizes)


def is_value(x: object) -> bool:
    return hasattr(x, "is_tensor_sequence")


def contents_of(value: AnyValue) -> Array:
    """Its very memory, valid while it lives. onnxruntime's `numpy()` may copy, and lacks bf16."""
    if isinstance(value, OrtValue):
        return value.numpy()
    if not is_value(value):
        raise TypeError(f"expected an OrtValue, got {type(value).__name__}")
    if not value.is_tensor():
        raise NotImplementedError(f"onnxruntime's OrtValue holds a {value.data_type()}")
    check_cpu(value.device_name())
    return array_at(value.data_ptr(), value.element_type(), value.shape())


class OrtValue:
    """As onnxruntime's, on the CPU. It shares the memory of the array that it is made from."""

    def __init__(self, held: Any = None) -> None:
        self._held = held  # an array, a model's sequence or map, or nothing yet

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        check_cpu(device_type)
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> OrtValue:
        if (dtype := types.to_dtype(onnx_element_type)).itemsize != data.itemsize:
            raise TypeError(f"an array of {data.dtype} cannot be read as {dtype}")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Element,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        return cls.ortvalue_from_numpy(np.from_dlpack(data))

    def numpy(self) -> Array:
        return self._held

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self._held, dtype, copy=copy)

    def __dlpack__(self, **options: object) -> object:
        return self._held.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._held.__dlpack_device__()

    def update_inplace(self, data: Array | AnyValue) -> None:
        write("the OrtValue", self._held, contents_of(data) if is_value(data) else data)

    def data_ptr(self) -> int:
        return self._held.ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def shape(self) -> list[int]:
        return list(self._held.shape)

    def data_type(self) -> str:
        return types.describe(types.type_of(self._held))

    def element_type(self) -> int:
        return types.type_of(self._held).tensor_type.elem_type

    def tensor_size_in_bytes(self) -> int:
        return self._held.nbytes

    def has_value(self) -> bool:
        return self._held is not None

    def is_tensor(self) -> bool:
        return isinstance(self._held, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._held, list)


def write(label: str, target: Array, data: Array) -> None:
    """With no broadcasting and no cast."""
    if not isinstance(data, np.ndarray):
        raise TypeError(f"{label} cannot take a {type(data).__name__}")
    if (target.dtype, target.shape) != (data.dtype, data.shape):
        room, given = (f"{x.dtype} of shape {list(x.shape)}" for x in (target, data))
        raise ValueError(f"{label} holds {room}, and cannot take {given}")
    target[...] = data
