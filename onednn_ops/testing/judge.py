"""Compares a run with a reference, allowing for what rounding alone can explain."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import F32, F64, Array, is_float
from onednn_ops.testing import closeness
from onednn_ops.testing.closeness import EPSILONS, epsilon, exact, is_inexact
from onednn_ops.testing.subject import Run, Subject, is_float_array, with_floats_as


@dataclass
class Judge:
    reference: Subject
    rtol: float | None = None
    atol: float | None = None
    # Whether the reference is also asked in float64, in case it is the less accurate side.
    second_opinion: bool = True

    @np.errstate(all="ignore")
    def problem(
        self,
        run: Run,
        expected: list[Array],
        inputs: Sequence[Any],
        scales: Sequence[float] = (),
        may_overflow: bool = False,
    ) -> str | None:
        """What is wrong with a run. The costlier allowances are worked out only when needed."""
        if run.written:
            return f"input {run.written[0]} was written to"
        actual = run.results
        if len(actual) == len(expected):
            expected = [_narrowed(e, a, inputs) for a, e in zip(actual, expected, strict=True)]

        def compare(wanted: list[Array], noise: Sequence[Any] = ()) -> str | None:
            def one(i: int) -> str | None:
                slack = closeness.declared_slack(run.calls, wanted[i]) + (noise[i] if noise else 0)
                scale = scales[i] if i < len(scales) else 0
                return closeness.difference(
                    actual[i], wanted[i], self.rtol, self.atol, slack, scale
                )

            return closeness.first_problem(actual, wanted, one)

        if not compare(expected):
            return None
        noise = self._noise(inputs, expected) if self.rtol is None and self.atol is None else ()
        problem = compare(expected, noise)
        if not problem or not self.second_opinion or _shapes(actual) != _shapes(expected):
            return problem
        wide = self._ask(with_floats_as(F64, inputs), expected)
        if wide is None:
            return problem
        for i, (a, e, w) in enumerate(zip(actual, expected, wide, strict=True)):
            if may_overflow and is_inexact(w.dtype) and is_inexact(a.dtype):
                # A textbook softmax overflows even in float64, and so has no answer there.
                w = np.where(np.isfinite(w), w, exact(a))
            wide[i] = w.astype(e.dtype)
        return problem if compare(wide, noise) else None

    def _ask(self, inputs: Sequence[Any], like: list[Array]) -> list[Array] | None:
        try:
            results = self.reference.run(inputs).results
        except Exception:
            return None
        return results if _shapes(results) == _shapes(like) else None

    def _noise(self, inputs: Sequence[Any], expected: list[Array]) -> Sequence[Any]:
        """How far each result moves when the inputs move by a rounding error.

        A sum that cancels is small beside its terms, and only this shows how large they were.
        """
        rng = np.random.default_rng(0)
        inputs = with_floats_as(F32, inputs)

        def shaken(x: Array) -> Array:
            factor = 1 + EPSILONS * epsilon(x.dtype) * rng.uniform(-1, 1, x.shape)
            return np.asarray(x * factor, x.dtype)

        centre = self._ask(inputs, expected)
        if centre is None:
            return ()
        noise: list[Any] = [0] * len(expected)
        for _ in range(6):
            moved = self._ask([shaken(x) if is_float_array(x) else x for x in inputs], expected)
            for i, y in enumerate(moved or ()):
                if is_inexact(y.dtype):
                    shift = np.nan_to_num(np.abs(exact(y) - exact(centre[i])), posinf=0)
                    noise[i] = np.maximum(noise[i], shift)
        return noise


def _shapes(arrays: list[Array]) -> list[tuple[int, ...]]:
    return [x.shape for x in arrays]


def _narrowed(expected: Array, actual: Array, inputs: Sequence[Any]) -> Array:
    """A reference may answer in more precision than a result that keeps its inputs' dtype."""
    floats = [x.dtype for x in inputs if is_float_array(x)]
    widest = [d.type for d in floats if d.itemsize == max(d.itemsize for d in floats)]
    wider = is_float(expected.dtype) and expected.itemsize > actual.itemsize
    return expected.astype(actual.dtype) if wider and actual.dtype.type in widest else expected
