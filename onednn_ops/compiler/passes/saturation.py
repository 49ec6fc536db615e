"""Keeps finite constants finite, where they are rounded to 16 bits or meet results that are."""

from typing import TypeVar

import ml_dtypes
import numpy as np

from onednn_ops.base.dtypes import F32, DType

Kind = TypeVar("Kind")
MASK = 1e9  # a constant of this size or more stands for infinity


def _largest(format: DType) -> float:
    return float(ml_dtypes.finfo(format.type).max)


def saturates(constant: object, format: DType, least: float = MASK) -> bool:
    """Whether it has a finite value that the format lacks, and that is no smaller than `least`.

    A smaller one, such as a factor of 1e5 beside fp16, is meant as it is.
    """
    if type(constant) is not float and not (type(constant) is np.ndarray and constant.dtype == F32):
        return False
    values, top = np.asarray(constant), _largest(format)
    if values.min(initial=0) >= -top and values.max(initial=0) <= top:
        return False
    sizes = np.abs(values[np.isfinite(values)])
    return bool(((sizes > top) & (sizes >= least)).any())


def saturated(constant: Kind, format: DType, least: float = MASK) -> Kind:
    if not saturates(constant, format, least):
        return constant
    values, top = np.asarray(constant), _largest(format)
    clamps = np.isfinite(values) & (np.abs(values) >= least)
    clamped = np.where(clamps, np.clip(values, -top, top), values)
    return float(clamped) if type(constant) is float else clamped  # type: ignore[return-value]
