"""Finds the first NaN or infinity in a run, and says what made it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.compiler.explain import Source
from onednn_ops.precision.differences import is_real, leaves

Seen = Mapping[str, tuple[Source, Any]]
INHERITED = "inherited from fp32, which has it too"


class Nonfinite(NamedTuple):
    name: str
    cause: str


def _anywhere(test: Callable[[Array, Array], Array], reference: object, actual: object) -> bool:
    pairs = zip(leaves(reference), leaves(actual), strict=False)
    return any(test(r, a).any() for r, a in pairs if is_real(r) and r.shape == a.shape)


def _is_new(r: Array, a: Array) -> Array:
    return (np.isfinite(r) & ~np.isfinite(a)) | (np.isnan(a) & ~np.isnan(r))


def _holds(test: Callable[[Array], Array], value: object) -> bool:
    return any(test(x).any() for x in leaves(value) if is_real(x))


def first_nonfinite(
    fp32: Seen, mixed: Seen, outputs: list[Any], unrounded: Callable[[str], object], mode: str
) -> Nonfinite | None:
    """One that rounding made comes before one that fp32 has too.

    `unrounded` gives a step's result when it is kept in fp32 and the others are not.
    """
    inherited, spreads = None, _holds(lambda x: ~np.isfinite(x), outputs)
    for name, (source, value) in mixed.items():
        if name in fp32 and _holds(lambda x: ~np.isfinite(x), value):
            if _anywhere(_is_new, fp32[name][1], value):
                return Nonfinite(name, _cause(source, fp32, mixed, unrounded(name), mode))
            # A minus infinity that leaves fp32's outputs finite is a mask.
            if spreads or _holds(lambda x: np.isnan(x) | (x == np.inf), value):
                inherited = inherited or Nonfinite(name, INHERITED)
    return inherited


def _cause(step: Source, fp32: Seen, mixed: Seen, unrounded: object, mode: str) -> str:
    if not _anywhere(_is_new, fp32[step.name][1], unrounded):
        return f"overflow on rounding: the result is finite in fp32, but too large for {mode}"
    faults: dict[str, Callable[[Array, Array], Array]] = {
        "division by, or logarithm of, a value rounded to zero": lambda r, a: (a == 0) & (r != 0),
        "root or logarithm of a value that rounding made negative": lambda r, a: (a < 0) & (r >= 0),
    }
    for fault, test in faults.items():
        for name in step.operands:
            if name in fp32 and name in mixed and _anywhere(test, fp32[name][1], mixed[name][1]):
                return f"{fault}, from {name}"
    return f"earlier rounding moved an operand beyond what {step.op} can take"
