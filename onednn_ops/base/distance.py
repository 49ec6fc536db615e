"""How far a result is from the expected one."""

import math
from typing import Any

import numpy as np


def relative_error(actual: Any, expected: Any) -> float:
    """Relative L2 error; infinite if shapes, NaN or infinities differ. A list gives its worst."""
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return math.inf
        return max(map(relative_error, actual, expected), default=0.0)
    if isinstance(expected, dict):
        if not isinstance(actual, dict) or actual.keys() != expected.keys():
            return math.inf
        return relative_error(
            np.array([*map(actual.get, expected)]), np.array([*expected.values()])
        )
    got, wanted = np.asarray(actual), np.asarray(expected)
    if got.shape != wanted.shape:
        return math.inf
    if wanted.dtype.kind in "OSUT" or got.dtype.kind in "OSUT":
        return 0.0 if np.array_equal(got, wanted) else math.inf
    wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
    got, wanted = got.astype(wide), wanted.astype(wide)
    finite = np.isfinite(got) & np.isfinite(wanted)
    if not finite.all():
        if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
            return math.inf
        got, wanted = got[finite], wanted[finite]
    scale = np.abs(wanted).max(initial=0)
    if not scale:
        return math.inf if got.any() else 0.0
    # Not numpy.linalg.norm: its BLAS threads would spin through a benchmark's first round.
    with np.errstate(over="ignore"):
        distance, size = (np.square(np.abs(x / scale)).sum() for x in (got - wanted, wanted))
    return math.sqrt(distance / size)
