"""Elementwise functions as oneDNN spells them, and how their results are judged."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from onednn_ops.backends.native.formula import Term
from onednn_ops.base.dtypes import F32, F64, Array
from onednn_ops.base.tolerance import Tolerance
from onednn_ops.runtime.tensor import Tensor

Eltwise = tuple[str, float, float]  # an algorithm, its alpha and its beta
Spelling = Eltwise | str  # a binary algorithm has only its name
COMMUTING = ("add", "mul")

_LARGEST = np.finfo(F32).max
_EDGES = np.array([0, 1e-40, 2.0**-126, 87, 87.5, 88.5, 89, 95, 103, 2e38, _LARGEST, np.inf])
_SIZES = np.concatenate([_EDGES, np.geomspace(1e-37, 1e37, 595), np.geomspace(1 / 16, 128, 7584)])
# What a probe tries: special values, and enough others to show an error that comes and goes.
VALUES = np.array([*np.sort([*-_SIZES, *_SIZES]), np.nan, -np.nan], F32)
# Second operands. Their number shares no factor with that of the values, so pairs vary.
OTHERS = np.array([1.5, np.nan, -0.3, np.inf, 0, -np.inf, 7], F32)


@dataclass(frozen=True, eq=False)
class Function:
    """Of a result, and for a binary one of an operand too."""

    formula: Callable[..., Term]
    spelling: Spelling | None = None
    exact: Callable[..., object] = np.positive  # on float64
    tolerance: Tolerance = Tolerance()  # noqa: RUF009
    # What the primitive by itself is allowed, on the device that forces it.
    forced_tolerance: Tolerance | None = None

    @property
    def commutes(self) -> bool:
        return self.spelling in COMMUTING

    def is_right(self, found: Array, forced: bool = False) -> Array:
        """For each result. A margin stands in for the values that were not tried."""
        expected = _expected(self)
        loose = self.forced_tolerance if forced else None
        ulps, absolute, _ = self.tolerance
        ulps, absolute, _ = loose or (ulps - ulps // 8, 0.8 * absolute, False)
        with np.errstate(all="ignore"):
            rounded = expected.astype(F32)
            slack = np.maximum(ulps * np.spacing(abs(rounded)), absolute)
            near = abs(found - expected) <= slack
        flushed = (found == 0) & (rounded != 0) & ((abs(VALUES) > 1) | (loose is None))
        return (found == rounded) | (np.isnan(found) & np.isnan(rounded)) | (near & ~flushed)


# Before Python 3.12, a `cached_property` takes a lock that a forked child may find held for good.
@lru_cache(maxsize=64)
def _expected(function: Function) -> Array:
    """At `VALUES`; or for a binary one, in a row for each of `OTHERS`."""
    with np.errstate(all="ignore"):
        others = [OTHERS[:, None].astype(F64)] if isinstance(function.spelling, str) else []
        return np.asarray(function.exact(VALUES.astype(F64), *others))


class PostOp(NamedTuple):
    function: Function
    operand: Tensor | None = None

    def formula(self, y: Term) -> Term:
        return self.function.formula(y, *[self.operand] * bool(self.operand))
