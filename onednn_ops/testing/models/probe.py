"""The experiments of a search: running links of two models, and shaking them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

from onednn_ops.testing.models.alignment import Alignment, Trial
from onednn_ops.testing.models.matching import Observed
from onednn_ops.testing.models.pieces import Piece
from onednn_ops.testing.models.runtimes import Runtime, load
from onednn_ops.testing.models.shaking import shaken_runs
from onednn_ops.testing.models.tolerances import IN_FP32, Rounding, Tolerance, Values, between

_DRAWS = 6  # of noise, so that one is likely to tip a tie


class Outcome(NamedTuple):
    trial: Trial
    actual: Values
    expected: Values
    rounding: Rounding

    def error(self) -> float:
        return max(self.rounding.error(self.actual[x], y) for x, y in self.expected.items())

    def problem(self, tolerance: Tolerance) -> str | None:
        found = tolerance.problems(self.actual, self.expected, self.rounding)
        return next(iter(found.values()), None)


class Probe:
    """It begins by looking at every tensor on both sides, which undoes most fusions."""

    def __init__(self, runtimes: tuple[Runtime, Runtime], whole: Trial) -> None:
        def observe(runtime: Runtime, model: Piece) -> Observed:
            return Observed(model, whole.feeds | load(runtime, model.exposed())(whole.feeds))

        self.runtimes, self.whole = runtimes, whole
        self.aligned = Alignment(*map(observe, runtimes, (whole.candidate, whole.reference)))
        self.errors = [
            Rounding().error(*self.aligned.observed(link)) for link in self.aligned.links
        ]
        self.refusals: list[Exception] = []  # of pieces that would not run
        self._own_errors: dict[int, float] = {}

    def outcome(self, trial: Trial, actual: Values, expected: Values) -> Outcome:
        asked = between(*(runtime.precision for runtime in self.runtimes))
        return Outcome(trial, actual, expected, trial.rounding(asked))

    def run(self, links: Collection[int]) -> Outcome | None:
        """Those links alone, both sides on the reference's inputs."""
        trial = self.aligned.trial(links)
        try:
            actual = load(self.runtimes[0], trial.candidate)(trial.feeds)
            expected = load(self.runtimes[1], trial.reference)(trial.feeds)
        except Exception as refusal:  # each runtime has its own kinds
            self.refusals.append(refusal)
            return None
        outcome = self.outcome(trial, actual, expected)
        if len(links) == 1:
            self._own_errors[min(links)] = outcome.error()
        return outcome

    def effect(self, link: int, own: Outcome, watched: Collection[int]) -> Outcome | None:
        """What the link's own difference does to the rest of the reference, if that can be told."""
        name, later = self.aligned.pairs[link].reference, self.aligned.after(link)
        trial = self.aligned.trial(later, also=watched)
        if name not in trial.feeds:
            return None
        (wrong,), (right,) = own.actual.values(), own.expected.values()
        try:
            run = load(self.runtimes[1], trial.reference)
            moved, still = (run(trial.feeds | {name: x}) for x in (wrong, right))
        except Exception:  # it is of another shape, say
            return None
        return self.outcome(self.whole, moved, still)

    def _moves(self, outcome: Outcome, noise: float) -> Iterator[float]:
        try:
            for runs in shaken_runs(self.runtimes[1], outcome.trial, self.aligned.values, noise):
                yield Outcome(outcome.trial, *runs, outcome.rounding).error()
        except Exception:  # the noise tipped a size, so that later nodes no longer fit
            yield math.inf

    def is_ill_conditioned(self, own: Outcome, tolerance: Tolerance) -> bool:
        """Whether one link's error is what its inputs' last digits are worth, as in a long sum.

        Large noise is scaled down, so that a jump, as of `Round` at a tie, does not excuse itself:
        on the same inputs it must give the same.
        """
        rounding = IN_FP32 if tolerance.is_given else own.rounding.relative
        noise = min(10 * rounding, 0.05)
        moved = next(self._moves(own, noise))
        return own.error() <= (moved * rounding / noise / 10 if moved < math.inf else 0)

    def is_rounding(self, links: Collection[int], together: Outcome) -> bool:
        """Whether noise after every node, as large as theirs, moves the outputs about as far."""
        seen = max(self._own_errors.get(link, 0) for link in links)
        noise = min(max(together.rounding.relative / 100, seen), together.rounding.relative)
        found = together.error()
        return any(found <= 10 * moved for moved in islice(self._moves(together, noise), _DRAWS))
