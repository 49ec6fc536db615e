"""Compares a run with a reference, allowing for what rounding alone can explain."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.base.dtypes import F32, F64, Array, is_float
from onednn_ops.testing import closeness, sensitivity
from onednn_ops.testing.closeness import (
    EPSILONS,
    Slack,
    epsilon,
    exact,
    is_inexact,
    magnitudes,
    typical_size,
)
from onednn_ops.testing.subject import Run, Subject, is_float_array, with_floats_as


class Leeway(NamedTuple):
    """What is known of a case's inputs, which widens or narrows the default tolerance."""

    scales: Sequence[float] = ()  # each result's usual size
    growth: Sequence[float] = ()  # how many times the size for which `atol` was chosen
    epsilons: float = EPSILONS  # how far a sum may stray
    may_overflow: bool = False
    drifts: bool = False  # angles grow less exact with their position; integers are rounded floats
    ties: int = 0  # if set, equal inputs stay equal, and so many misrounded values are a fault


@dataclass
class Judge:
    reference: Subject
    rtol: float | None = None
    atol: float | None = None
    # Whether the reference is also asked in float64, in case it is the less accurate side.
    second_opinion: bool = True

    @np.errstate(all="ignore")
    def problem(
        self, run: Run, expected: list[Array], inputs: Sequence[Any], leeway: Leeway | None = None
    ) -> str | None:
        """What is wrong with a run. The costlier allowances are worked out only when needed."""
        if run.written:
            return f"input {run.written[0]} was written to"
        leeway, actual = leeway or Leeway(), run.results
        if len(actual) == len(expected):
            expected = [_narrowed(e, a, inputs) for a, e in zip(actual, expected, strict=True)]

        def compare(wanted: list[Array], noise: Sequence[Slack] = ()) -> str | None:
            def one(i: int) -> str | None:
                slack = closeness.declared_slack(run.calls, wanted[i]) + (noise[i] if noise else 0)
                scale = leeway.scales[i] if i < len(leeway.scales) else 0
                atol = self.atol and self.atol * (leeway.growth[i] if leeway.growth else 1)
                return closeness.difference(actual[i], wanted[i], self.rtol, atol, slack, scale)

            return closeness.first_problem(actual, wanted, one, run.paths)

        problem = compare(expected)
        if not problem or sensitivity.shapes(actual) != sensitivity.shapes(expected):
            return problem
        slack = [_drift(e, leeway) for e in expected]
        if leeway.drifts and not compare(expected, slack):
            return None
        wide = nearer = expected
        if self.second_opinion:
            wide = sensitivity.ask(self.reference, with_floats_as(F64, inputs), expected) or wide
            answers = zip(actual, expected, wide, strict=True)
            nearer = [_nearer(*each, leeway.may_overflow) for each in answers]
            if not compare(nearer, slack):
                return None
        if self.rtol is not None or self.atol is not None:
            return problem
        noise = self._noise(inputs, expected, leeway)
        allowed = map(_evened, noise, expected) if leeway.drifts else noise
        slack = [a + b for a, b in zip(slack, allowed, strict=True)]
        if (problem := compare(expected, slack)) and compare(nearer, slack):
            return problem
        if not leeway.ties:
            return None

        def misrounded(i: int) -> str | None:
            return _misrounded(actual[i], expected[i], wide[i], noise[i], leeway.ties)

        return closeness.first_problem(actual, expected, misrounded, run.paths)

    def _noise(self, inputs: Sequence[Any], expected: list[Array], leeway: Leeway) -> list[Slack]:
        moved = partial(sensitivity.to_floats, self.reference, inputs, expected, leeway.epsilons)
        noise = moved(keep_ties=bool(leeway.ties))
        if leeway.ties:
            # Equal values leave a norm no variance, and it magnifies the rounding of their mean.
            for i, (n, scale) in enumerate(
                zip(moved(keep_ties=False), leeway.scales, strict=False)
            ):
                noise[i] = np.maximum(noise[i], np.minimum(n, scale / 100))
        if not leeway.drifts:
            return [n if is_inexact(e.dtype) else 0 for n, e in zip(noise, expected, strict=True)]
        angles = sensitivity.to_positions(self.reference, inputs, expected)
        # An index that jumps between items of nearly one value may land on any of them.
        return [
            n + angle if is_inexact(e.dtype) else np.where(n > 1, np.inf, n)
            for n, angle, e in zip(noise, angles, expected, strict=True)
        ]


def _drift(expected: Array, leeway: Leeway) -> Slack:
    """The error that grows with the length of a sum, and with the position of a row."""
    if not (leeway.drifts and is_inexact(expected.dtype) and expected.size):
        return 0
    size = magnitudes(expected)
    usual = typical_size(expected)
    epsilons = (leeway.epsilons - EPSILONS) * (size + usual)
    if expected.ndim > 1:
        # An angle of p radians is off by about p epsilons, which turns the whole row.
        position = sum(np.indices(expected.shape, sparse=True)[:-1])
        epsilons += 2 * position * np.minimum(sensitivity.row_maxima(size), 1e4 * usual)
    return epsilons * epsilon(closeness.working_dtype(expected.dtype))


def _evened(noise: Slack, expected: Array) -> Slack:
    """A few random moves leave some items still by chance; most say what to expect of those."""
    usual = np.median(np.nan_to_num(noise, posinf=0)) if np.size(noise) else 0
    # Moves that are as large as the results have levelled off, and errors may go further.
    drowned = usual > typical_size(expected) / 2 > 0
    return np.maximum(noise, usual) * (8 if drowned else 1)


def _nearer(actual: Array, expected: Array, wide: Array, may_overflow: bool) -> Array:
    """For each item, whichever of the reference's two answers is nearer."""
    if not sensitivity.is_numeric(actual.dtype) or not sensitivity.is_numeric(expected.dtype):
        return expected
    if may_overflow and is_inexact(wide.dtype):
        # A textbook softmax overflows even in float64, and so has no answer there.
        wide = np.where(np.isfinite(wide), wide, exact(actual))
    wide, got = wide.astype(expected.dtype), exact(actual)
    first = np.abs(got - exact(expected)) < np.nan_to_num(np.abs(got - exact(wide)), nan=np.inf)
    return np.where(first | (np.isnan(got) & np.isnan(exact(expected))), expected, wide)


def _misrounded(
    actual: Array, expected: Array, wide: Array, noise: Slack, least: int
) -> str | None:
    """An item on a step of the reference may fall either way, but a rule for ties shows in many."""
    if not np.any(noise):
        return None
    got, wanted, second = exact(actual), exact(expected), exact(wide.astype(expected.dtype))
    step = np.where(np.isfinite(noise), noise, 0)
    on_step = step > EPSILONS * epsilon(F32) * np.abs(wanted)
    error = np.abs(got - wanted)
    wrong = on_step & (error > step / 2) & (error < 2 * step)
    # If float64 breaks them otherwise, they are ties only by accident of rounding.
    true_ties = (on_step & (np.abs(wanted - second) > step / 2)).sum() <= on_step.sum() / 20
    many = on_step.mean() >= 1 / 4 and wrong.sum() >= on_step.sum() / 3
    if true_ties and many and np.unique(wanted[wrong]).size >= least:
        return closeness.worst("break a tie the other way", wrong, error, actual, expected)
    return None


def _narrowed(expected: Array, actual: Array, inputs: Sequence[Any]) -> Array:
    """A reference may answer in more precision than a result that keeps its inputs' dtype."""
    floats = [x.dtype for x in inputs if is_float_array(x)]
    widest = [d.type for d in floats if d.itemsize == max(d.itemsize for d in floats)]
    wider = is_float(expected.dtype) and expected.itemsize > actual.itemsize
    return expected.astype(actual.dtype) if wider and actual.dtype.type in widest else expected
