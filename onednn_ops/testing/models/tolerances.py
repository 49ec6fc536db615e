"""How far apart two runs of a model may be, given what they round."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onednn_ops.base.distance import relative_error
from onednn_ops.base.dtypes import BF16, F64, I8, NARROW, U8, Array, DType, is_float
from onednn_ops.compiler.passes.rounding import Precision
from onednn_ops.testing.closeness import difference, epsilon

Value = Array | list["Value"] | dict[int | str, float] | None  # whatever a model may give
Values = dict[str, Value]

IN_FP32 = 1e-4
# Near a tie two right routes round a whole step apart, and in a deep model that spreads until they
# differ by as much as the rounding itself costs.
PER_QUANTISER, AFTER_BYTES = 0.01, 0.25
_ONE_ITEM = 30  # how many times the tolerance a single item may be off
_TIES = 0.02  # the share of a quantiser's results that may be a step apart
_SIGMOID = 3e-7  # onnxruntime's is off by this much, however small its result


def after_rounding(dtype: DType | None) -> float:
    """In 16 bits, two right routes round a few values apart, and later steps carry that on."""
    return 8 * epsilon(dtype) if dtype is not None and dtype in NARROW else IN_FP32


def between(first: Precision, second: Precision) -> float:
    """The default for sessions in these precisions. Weights that both round alike cost nothing."""

    def of(precision: Precision) -> float:
        scheme = precision.scheme
        if scheme.fp8 or (scheme.integers and first != second):
            return AFTER_BYTES
        return after_rounding(precision.format if first == second else scheme.stored)

    return max(of(first), of(second))


def arrays_in(value: Value) -> Iterator[Array]:
    if isinstance(value, list):
        for item in value:
            yield from arrays_in(item)
    elif isinstance(value, dict):
        yield np.array([value[key] for key in sorted(value)])
    elif value is not None:
        yield np.asarray(value)


def _form(value: Value) -> str:
    """What must be the same on both sides, apart from the arrays."""
    if isinstance(value, list):
        return f"a sequence of {len(value)}" + "".join(
            f", each {form}" for form in dict.fromkeys(map(_form, value))
        )
    if isinstance(value, dict):
        return f"a map with the keys {sorted(value)}"
    return "nothing" if value is None else "a tensor"


def _pairs(actual: Value, expected: Value) -> Iterator[tuple[Array, Array]]:
    for got, wanted in zip(arrays_in(actual), arrays_in(expected), strict=True):
        if got.dtype == wanted.dtype and got.dtype.kind == "V" and got.dtype != BF16:  # fp8, int4
            got, wanted = got.astype(np.float32), wanted.astype(np.float32)
        yield got, wanted


def _typical(x: Array) -> float:
    """The root mean square, without masks such as -1e9, which would hide the rest."""
    x = x[np.isfinite(x)]
    kept = np.abs(x[x > -max(9e3, 256 * x.max(initial=0))])
    top = kept.max(initial=0)
    return float(top * np.sqrt(np.square(kept / top).mean())) if top else 0.0


@np.errstate(all="ignore")
def _worst_item(got: Array, wanted: Array) -> float:
    got, wanted = got.astype(F64), wanted.astype(F64)
    errors = np.abs(got - wanted) / (np.abs(wanted) + _typical(wanted))
    return float(np.nanmax(errors, initial=0))


class Rounding(NamedTuple):
    """What two sides may differ by, with neither at fault."""

    relative: float = IN_FP32
    quantised: bool = False  # bytes count as real numbers, and a few may be a step apart
    logistic: bool = False  # probabilities may come from a sigmoid

    @property
    def is_coarse(self) -> bool:
        """Whether it is enough to hide a faulty node."""
        return self.relative > IN_FP32

    def error(self, actual: Value, expected: Value) -> float:
        """The relative L2 error, raised if a few items are far off. Integers are right or wrong."""
        if _form(actual) != _form(expected):
            return np.inf
        return max((self._of_arrays(*pair) for pair in _pairs(actual, expected)), default=0.0)

    def _of_arrays(self, got: Array, wanted: Array) -> float:
        if got.shape != wanted.shape or is_float(got.dtype) != is_float(wanted.dtype):
            return np.inf
        if self.quantised and wanted.dtype in (I8, U8):
            steps = np.abs(got.astype(np.int16) - wanted)
            if steps.max(initial=0) <= 1 and np.count_nonzero(steps) <= 1 + _TIES * steps.size:
                return 0.0
            return relative_error(got, wanted)
        if wanted.dtype.kind in "biu":
            return 0.0 if np.array_equal(got, wanted) else np.inf
        whole = relative_error(got, wanted)
        if not (is_float(wanted.dtype) and 0 < whole < np.inf):
            return whole
        if self.logistic and 0 <= wanted.min() <= wanted.max() <= 1:
            got = np.where(np.abs(got - wanted) <= _SIGMOID, wanted, got)
            whole = relative_error(got, wanted)
        return max(whole, _worst_item(got, wanted) / _ONE_ITEM)


@dataclass(frozen=True)
class Tolerance:
    """What the user asked for. With nothing given, it follows from the rounding."""

    rtol: float | None = None
    atol: float | None = None
    l2: float | None = None

    @property
    def is_given(self) -> bool:
        return self != Tolerance()

    def limit(self, rounding: Rounding) -> float:
        return rounding.relative if self.l2 is None else self.l2

    def problems(self, actual: Values, expected: Values, rounding: Rounding) -> dict[str, str]:
        """How each of the expected values differs, if it does."""
        found = {x: self._of_values(actual[x], expected[x], rounding) for x in expected}
        return {name: problem for name, problem in found.items() if problem}

    def _of_values(self, actual: Value, expected: Value, rounding: Rounding) -> str | None:
        if (form := _form(actual)) != _form(expected):
            return f"{form}, expected {_form(expected)}"
        for i, (got, wanted) in enumerate(_pairs(actual, expected)):
            if found := self._of_arrays(got, wanted, rounding):
                return f"item {i}: {found}" if isinstance(expected, list) else found
        return None

    def _of_arrays(self, got: Array, wanted: Array, rounding: Rounding) -> str | None:
        if self.rtol is not None or self.atol is not None:
            return difference(got, wanted, self.rtol, self.atol)
        if got.dtype != wanted.dtype:
            return difference(got, wanted)
        whole = relative_error(got, wanted)
        if self.l2 is None:
            allowed = max(rounding.relative, after_rounding(got.dtype))
            found = rounding.error(got, wanted)
        else:
            allowed, found = self.l2, whole
        if found <= allowed:
            return None
        if not (is_float(got.dtype) and whole < np.inf):
            return difference(got, wanted, 0, 0)
        items = difference(got, wanted, allowed, allowed * _typical(wanted.astype(F64)))
        over = f"relative error {whole:.2g}, over {allowed:.2g}" if whole > allowed else None
        return "; ".join(filter(None, (over, items or difference(got, wanted, allowed))))
