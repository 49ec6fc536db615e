"""Runs one case on both sides, and says whether it passed, failed or shows nothing."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.base.dtypes import F64, Array
from onednn_ops.testing import sensitivity
from onednn_ops.testing.closeness import EPSILONS, is_inexact, typical_size
from onednn_ops.testing.equivalence import costs, domains, excuses
from onednn_ops.testing.equivalence.cases import Case, longest_sum
from onednn_ops.testing.equivalence.links import Example
from onednn_ops.testing.equivalence.sides import Side
from onednn_ops.testing.judge import Judge, Leeway
from onednn_ops.testing.subject import Run, is_array, with_floats_as
from onednn_ops.testing.trees import DifferentKeys

RAN_EAGERLY = "torch.compile ran it eagerly"
# Errors that show a limit of NumPy or PyTorch, and no fault of the kernel.
LIMITS = (
    "negative strides",
    "reshape array of size 0",
    "reshape tensor of 0 elements",
    "need at least one array",
    "divisible by num_groups",
    "Expected more than 1",
)
# Inputs like the example's own, on which the tolerances that the caller gave are the last word.
PLAIN_KINDS = {"layouts", "sizes", "nan", "inf", "large", "tiny"}


class Failure(NamedTuple):
    case: Case
    values: list[Any]
    problem: str
    error: Exception | None = None


class Skip(Exception):
    """The case can show nothing, for the reason given."""


def _has_nan(values: Sequence[Any]) -> bool:
    return any(is_array(x) and is_inexact(x.dtype) and np.isnan(x).any() for x in values)


def _has_finite(y: Array) -> bool:
    return bool(np.isfinite(y).any() if is_inexact(y.dtype) else y.size and y.dtype != object)


def _has_items(run: Run) -> bool:
    return any(y.size for y in run.results)


class Trial:
    def __init__(
        self, candidate: Side, reference: Side, usual: Run, rtol: float | None, atol: float | None
    ) -> None:
        self.candidate, self.reference, self.usual = candidate, reference, usual
        self.judge = Judge(reference, rtol, atol)
        self.scales = [*map(typical_size, usual.results)]
        self.compared_finite = False
        values = reference.arguments.values
        items = sum(x.size for x in [*values, *usual.results] if is_array(x))
        self.most_items = costs.MOST_BYTES // costs.BYTES_PER_ITEM + 2 * items
        reference.room = 2 * costs.MOST_BYTES + 256 * items
        self.example = Example(values, domains.inferred(values, self.probe))

    def probe(self, values: Sequence[Any]) -> list[Array] | None:
        """The reference's results, if it has any for these values."""
        try:
            run = self.reference.run(values)
        except Exception:
            return None
        answers = self.reference.fits(run, values) and _has_items(run)
        return run.results if answers else None

    def cost(self, values: Sequence[Any]) -> costs.Cost | None:
        """That of the costlier side. JAX's counts would be those of its compiler."""
        sides = [self.reference] * (self.reference.framework != "jax")
        sides += [self.candidate] * (not self.candidate.compiles)
        try:
            # Unmeasured first, since a first call may build or plan something.
            if not (results := self.probe(values)):
                return None
            for side in sides:
                side.run(values)
            found = [costs.measured(partial(side.run, values)) for side in sides]
        except Exception:
            return None
        comparing = costs.Cost(costs.BYTES_PER_ITEM * sum(y.size for y in results), 0, False)
        return costs.Cost(*(max(counts) for counts in zip(comparing, *found, strict=True)))

    def _expected(self, case: Case, inputs: list[Any]) -> tuple[Run, bool]:
        try:
            run, compiled = self.reference.run_compiled(inputs, bounded=bool(case.kinds))
        except Exception as error:
            if not case.kinds and self.probe(inputs):  # it fails only when compiled
                raise
            raise Skip(f"the reference raised {error!r:.120}") from None
        if not case.kinds:
            return run, compiled
        if sum(y.size for y in run.results) > self.most_items:
            raise Skip(costs.TOO_COSTLY)
        if not self.reference.fits(run, inputs):
            raise Skip("the reference's results do not fit the written inputs")
        if "empty" not in case.kinds and not _has_items(run):
            raise Skip("the reference's results are empty")
        narrow = any(y.dtype.kind in "iu" and y.itemsize <= 2 for y in run.results)
        if (run.undefined and not self.usual.undefined) or (narrow and _has_nan(inputs)):
            raise Skip("the reference makes an integer of a value that has none")
        if _has_nan(run.results) and not _has_nan([*inputs, *self.usual.results]):
            wide = sensitivity.ask(self.reference, with_floats_as(F64, inputs), run.results)
            if wide is None or _has_nan(wide):
                raise Skip("the reference gives NaN, so the values are outside its domain")
        return run, compiled

    def failure(self, case: Case, values: list[Any]) -> Failure | None:
        """Raises `Skip` if the case shows nothing."""
        inputs = case.inputs(values)
        expected, reference_compiled = self._expected(case, inputs)
        try:
            run, compiled = self.candidate.run_compiled(inputs)
        except Exception as error:
            if case.kinds and _may_refuse(case, error, inputs, expected):
                raise Skip(f"the candidate raised {error!r:.120}") from None
            return Failure(case, values, f"the candidate raised {error!r}", error)
        one_sided = "empty" in case.kinds and _has_items(expected) != _has_items(run)
        if one_sided and not _is_empty_batch(inputs, expected):
            raise Skip("one side gives nothing for an empty axis, as PyTorch's convolution does")
        if problem := self._problem(case, inputs, run, expected):
            return Failure(case, values, problem)
        self.compared_finite |= any(map(_has_finite, expected.results))
        if not (compiled and reference_compiled):
            raise Skip(RAN_EAGERLY)
        return None

    def _problem(self, case: Case, inputs: list[Any], run: Run, reference: Run) -> str | None:
        names = self.candidate.arguments.names
        if run.written:
            return f"{names[run.written[0]]} was written to; if that is meant, list it in writes="
        if run.overrun:
            return f"memory beside the items of {names[run.overrun[0]]} was written to"
        try:
            run = run.beside(reference)
        except DifferentKeys as error:
            return str(error)
        expected, leeway = reference.results, self._leeway(case, inputs, reference.results)
        problem = self.judge.problem(run, expected, inputs, leeway)
        if problem and {"nan", "inf", "masks"} & set(case.kinds):
            if "masks" in case.kinds:
                opened = self.example.unmasked(inputs)
                expected = excuses.in_masked_rows(self.reference, opened, run.results, expected)
            else:
                expected = excuses.beside_nonfinite(self.reference, inputs, run.results, expected)
            problem = self.judge.problem(run, expected, inputs, leeway)
        if problem and (self.judge.rtol or self.judge.atol) and set(case.kinds) - PLAIN_KINDS:
            by_default = replace(self.judge, rtol=None, atol=None)
            return by_default.problem(run, expected, inputs, leeway) and problem
        return problem

    def _leeway(self, case: Case, inputs: list[Any], expected: list[Array]) -> Leeway:
        terms = longest_sum(inputs, expected)
        # A few values say little about the size of the data; the example says more.
        # A short axis can also magnify rounding, as when a layer norm has no variance.
        short = "sizes" in case.kinds and terms < 256
        factor = 0 if case.kinds[:1] == ("tiny",) else 16 if short else 1
        # Rounding errors cancel in a sum of ordinary terms, and add up where terms are alike.
        drift = terms / 2 if case.change else terms / 16 if "sizes" in case.kinds else 0
        return Leeway(
            scales=[scale * factor for scale in self.scales],
            growth=[
                max(1, typical_size(y) / scale) if scale and self.judge.atol else 1
                for y, scale in zip(expected, chain(self.scales, repeat(0)), strict=False)
            ],
            epsilons=max(EPSILONS + drift, 2 * math.sqrt(terms)),
            may_overflow="large" in case.kinds,
            drifts=True,
            ties=case.change.ties if case.change else int(not case.kinds),
        )


def _is_empty_batch(inputs: list[Any], expected: Run) -> bool:
    first = next(filter(is_array, inputs))
    return first.shape[:1] == (0,) and not all(y.size for y in expected.results)


def _may_refuse(case: Case, error: Exception, inputs: list[Any], expected: Run) -> bool:
    """Of empty inputs, a kernel has to take only an empty batch."""
    may_be_empty = "empty" in case.kinds and not _is_empty_batch(inputs, expected)
    return may_be_empty or any(limit in str(error) for limit in LIMITS)
