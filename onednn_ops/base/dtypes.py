"""The dtypes that we accelerate, and the one rule for promoting bf16."""

from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
DType = np.dtype[Any]

bfloat16 = ml_dtypes.bfloat16
BF16: DType = np.dtype(bfloat16)
F16: DType = np.dtype(np.float16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
C128: DType = np.dtype(np.complex128)
BOOL: DType = np.dtype(np.bool_)
U8: DType = np.dtype(np.uint8)
I8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOATS = (F32, BF16)
# The 16-bit floats, by their names. Kernels read and write them, and compute in fp32.
NARROW = {BF16: "bf16", F16: "fp16"}
KERNEL_FLOATS = (F32, *NARROW)

# Python numbers are weak: they take the dtype of the array they meet.
Number = bool | int | float | complex
SCALARS = frozenset({bool, int, float, complex})


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.type is bfloat16


def widened(dtype: DType) -> DType:
    """The dtype that arithmetic on `dtype` is done in."""
    return F32 if dtype.type is bfloat16 else dtype


def in_kernels(dtype: DType) -> DType:
    """As `widened`, where float16 need not be rounded as often as NumPy rounds it."""
    return F32 if dtype in NARROW else dtype


def rounds_to_bf16(dtypes: list[DType]) -> bool:
    """Whether an fp32 result of arrays of these dtypes is returned as bf16."""
    others = [dtype for dtype in dtypes if dtype.type is not bfloat16]
    return len(others) < len(dtypes) and all(dtype.itemsize == 1 for dtype in others)


def floating(dtype: DType) -> DType:
    """The dtype that numpy.exp would return."""
    if dtype.kind not in "biufc":
        raise TypeError(f"expected numbers, got dtype {dtype}")
    return np.result_type(dtype, np.float16)
