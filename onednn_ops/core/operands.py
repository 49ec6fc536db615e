"""What may be passed to an operator, and as its `out`."""

from typing import Any

import numpy as np

from onednn_ops.backends.packed import Packed
from onednn_ops.base.dtypes import SCALARS, Array, is_float, widened
from onednn_ops.base.errors import named
from onednn_ops.base.spec import Spec, broadcast_shapes


def as_operand(name: str, value: Any, keep_numbers: bool = False) -> Any:
    """A plain array, without a copy where possible; or packed weights, None or a number."""
    if value is None or type(value) is Packed or (keep_numbers and type(value) in SCALARS):
        return value
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError(f"{name}: a masked array would lose its mask; pass its .filled() values")
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise named(name, error) from None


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
