"""What may be passed to an operator, and as its `out`."""

import sys
from typing import Any

import numpy as np

from onednn_ops.backends.packed import Packed
from onednn_ops.base.dtypes import BF16, SCALARS, Array, is_float, widened
from onednn_ops.base.errors import named
from onednn_ops.base.spec import Spec, broadcast_shapes
from onednn_ops.core.tracer import Tracer


def as_operand(name: str, value: Any, keep_numbers: bool = False) -> Any:
    """A plain array, if possible without a copy; or a tracer, packed weights, None or a number."""
    if value is None or isinstance(value, Packed | Tracer):
        return value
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
    return np.asarray(value) if hasattr(value, "__array__") else np.from_dlpack(value)


def check_out(name: str, out: Any, result: Spec) -> Array:
    """`out` as a plain array, if NumPy would let it receive the result."""
    if not isinstance(out, np.ndarray):
        raise TypeError(f"{name}: out must be an array, got {type(out).__name__}")
    if not out.flags.writeable:
        raise ValueError(f"{name}: out is read-only")
    if out.dtype != result.dtype:
        target = np.dtype(np.float16) if is_float(out.dtype) else out.dtype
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
