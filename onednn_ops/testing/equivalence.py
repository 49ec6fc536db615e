"""Looks for an input on which a candidate and its reference disagree."""

from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.testing import cases
from onednn_ops.testing.cases import KINDS, Case
from onednn_ops.testing.closeness import check_tolerances, typical_size
from onednn_ops.testing.judge import Judge
from onednn_ops.testing.subject import Subject, as_inputs

SHRINKING_TRIES = 200


class Failure(NamedTuple):
    case: Case
    problem: str
    error: Exception | None = None


class Search:
    def __init__(self, candidate: Subject, judge: Judge, example: list[Any]) -> None:
        self.candidate, self.judge = candidate, judge
        # The reference has to accept the example itself, so this error is not caught.
        self.scales = [*map(typical_size, judge.reference.run(example).results)]

    def failure(self, case: Case) -> Failure | None:
        inputs = case.inputs()
        try:
            expected = self.judge.reference.run(inputs).results
        except Exception:
            return None
        try:
            run = self.candidate.run(inputs)
        except Exception as error:
            if case.layout == "reversed" and "negative strides" in str(error):
                return None  # torch.from_numpy, in a wrapper: PyTorch has no such tensors
            return Failure(case, f"the candidate raised {error!r}", error)
        # A few values say little about the size of the data; the example says more.
        # A short axis can also magnify rounding, as when a layer norm has no variance.
        scales = [scale * {"tiny": 0, "sizes": 16}.get(case.kind, 1) for scale in self.scales]
        problem = self.judge.problem(run, expected, inputs, scales, case.kind == "large")
        return Failure(case, problem) if problem else None

    def shrunk(self, failure: Failure) -> Failure:
        options = cases.smaller(failure.case)
        for _ in range(SHRINKING_TRIES):
            if (case := next(options, None)) is None:
                break
            found = self.failure(case)
            if found and type(found.error) is type(failure.error):
                failure, options = found, cases.smaller(case)
        return failure


def assert_equivalent(
    candidate: Any,
    reference: Any,
    inputs: Sequence[Any],
    *,
    skip: Collection[str] = (),
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
) -> None:
    """Fail unless two functions agree on `inputs` and on awkward cases derived from them.

    `skip` names kinds of case to leave out: "layouts", "sizes", "nan", "inf", "large", "tiny".
    A case that the reference rejects is left out too. A failure ends with the smallest failing
    input that was found, as code.
    """
    __tracebackhide__ = True
    name = "assert_equivalent"
    check_tolerances(name, rtol=rtol, atol=atol)
    skipped = [skip] if isinstance(skip, str) else list(skip)
    if unknown := [kind for kind in skipped if kind not in KINDS]:
        raise ValueError(f"{name}: cannot skip {unknown[0]!r}; choose from {', '.join(KINDS)}")
    example = as_inputs(name, inputs)
    search = Search(Subject(candidate), Judge(Subject(reference), rtol, atol), example)
    if not search.scales:
        raise AssertionError(f"{name}: the reference returns nothing to compare")

    awkward = cases.derived(example, np.random.default_rng(seed))
    for case in chain([Case("", "the example", example)], awkward):
        if case.kind not in skipped and (failure := search.failure(case)):
            smallest = search.shrunk(failure)
            advice = f' (skip=["{case.kind}"] leaves such cases out)' if case.kind else ""
            raise AssertionError(
                f"{name}: fails on {case.label}{advice}\n{smallest.problem}\n"
                f"Smallest failing input:\n{cases.source(smallest.case.inputs())}"
            ) from smallest.error
