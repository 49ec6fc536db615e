"""How far a result is from the expected one, and where two runs of a model first part."""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from onednn_ops.base.dtypes import is_float


class Comparison(NamedTuple):
    kind: str  # "step" or "output"
    name: str
    error: float
    tolerance: float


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


def _default_tolerance(expected: Any, precision: str) -> float:
    """In 16 bits, two right routes round a few values apart, and later steps carry that on."""
    dtype = getattr(expected, "dtype", None)
    if precision == "bf16":
        dtype = np.dtype(ml_dtypes.bfloat16)
    if dtype is not None and is_float(dtype) and dtype.itemsize == 2:
        return 8 * float(ml_dtypes.finfo(dtype).eps)
    return 1e-4


def compare(
    session: Any, reference: Any, feeds: dict[str, Any], tolerance: float | None
) -> list[Comparison]:
    """Every step that both sessions have, in order, and then the outputs of an ordinary run.

    The outputs are needed too: steps are observed with their elementwise chains taken apart.
    """

    def results(of: Any) -> dict[tuple[str, str], Any]:
        program, inputs = of._bind(feeds)
        steps = {("step", name): value for name, value in program.observe(*inputs).items()}
        outputs = zip(of.get_outputs(), of.run(None, feeds), strict=True)
        return steps | {("output", output.name): value for output, value in outputs}

    actual, expected = results(session), results(reference)
    return [
        Comparison(
            *key,
            relative_error(value, expected[key]),
            _default_tolerance(value, session._precision) if tolerance is None else tolerance,
        )
        for key, value in actual.items()
        if key in expected
    ]
