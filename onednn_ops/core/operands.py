"""What may be passed to an operator, and as its `out`."""

import ctypes
import sys
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import BF16, F16, SCALARS, Array, is_float, widened
from onednn_ops.base.errors import named
from onednn_ops.base.sizes import Size
from onednn_ops.base.spec import Spec, broadcast_shapes
from onednn_ops.core.tracer import Operand, Tracer
from onednn_ops.runtime.packed import Packed

# From dlpack.h: where the type's code lies in each kind of capsule, and two such codes.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
_DL_UINT, _DL_BFLOAT = 1, 4
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def as_operand(name: str, value: Any, keep_numbers: bool = False) -> Operand:
    """A plain array, if possible without a copy; or a tracer, packed weights, None or a number."""
    if value is None or isinstance(value, Packed | Tracer):
        return value
    if type(value) is Size:
        value = int(value)
    if keep_numbers and type(value) in SCALARS:
        return value
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError(f"{name}: a masked array would lose its mask; pass its .filled() values")
    try:
        return _foreign(value) if hasattr(value, "__dlpack__") else np.asarray(value)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise named(name, error) from None


def _foreign(value: Any) -> Array:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        tensor = value.detach().resolve_conj().resolve_neg()
        # Neither PyTorch's __array__ nor NumPy's DLPack import knows bf16.
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(BF16)
        return tensor.numpy()
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    try:  # first, because an __array__ may copy, or not know bf16
        exporter = _Relabelled(value)
        array = np.from_dlpack(exporter)
        return array.view(BF16) if exporter.is_bf16 else array
    except (TypeError, ValueError, RuntimeError, BufferError):
        if not hasattr(value, "__array__"):
            raise
    return np.asarray(value)


class _Relabelled:
    """Exports bf16 as uint16, which NumPy's DLPack import accepts."""

    def __init__(self, value: Any) -> None:
        self._value, self.is_bf16 = value, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._value.__dlpack__(**options)
        name = _capsule_name(capsule)
        if name in _CODE_OFFSETS:
            address = _capsule_pointer(capsule, name)
            # Another major version may lay its fields out differently.
            if name == b"dltensor" or ctypes.c_uint32.from_address(address).value == 1:
                kind = (ctypes.c_uint8 * 2).from_address(address + _CODE_OFFSETS[name])
                if (kind[0], kind[1]) == (_DL_BFLOAT, 16):
                    kind[0], self.is_bf16 = _DL_UINT, True
        return capsule

    def __dlpack_device__(self) -> Any:
        return self._value.__dlpack_device__()


def check_out(name: str, out: object, result: Spec) -> Array:
    """`out` as a plain array, if NumPy would let it receive the result."""
    if not isinstance(out, np.ndarray):
        raise TypeError(f"{name}: out must be an array, got {type(out).__name__}")
    if not out.flags.writeable:
        raise ValueError(f"{name}: out is read-only")
    if out.dtype != result.dtype:
        target = F16 if is_float(out.dtype) else out.dtype
        if not np.can_cast(widened(result.dtype), target, "same_kind"):
            raise TypeError(f"{name}: cannot cast the {result.dtype} result to out's {out.dtype}")
    if out.shape != result.shape:
        try:
            fits = broadcast_shapes(out.shape, result.shape) == out.shape
        except ValueError:
            fits = False
        if not fits:
            raise ValueError(f"{name}: out has shape {out.shape}, the result {result.shape}")
    return np.asarray(out)
