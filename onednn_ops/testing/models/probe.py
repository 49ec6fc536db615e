"""The experiments of a search: running links of two models, and shaking them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

from onednn_ops.compiler.passes.rounding import Precision
from onednn_ops.testing.models.alignment import Alignment, Trial
from onednn_ops.testing.models.matching import Observed
from onednn_ops.testing.models.pieces import Piece
from onednn_ops.testing.models.runtimes import Ours, Runtime, load
from onednn_ops.testing.models.shaking import shaken_runs
from onednn_ops.testing.models.tolerances import IN_FP32, Rounding, Tolerance, Values, between

_DRAWS = 6  # of noise, so that one is likely to tip a tie
_AMID_ROUNDING = 1e-3  # the least error that counts in one node of a model that rounds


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
        self._asked = between(*(runtime.precision for runtime in runtimes))
        self.rounding = whole.rounding(self._asked)
        self.aligned = Alignment(*map(observe, runtimes, (whole.candidate, whole.reference)))
        self.refusals: list[Exception] = []  # of pieces that would not run
        self._own_errors: dict[int, float] = {}
        self._overflows: set[frozenset[int]] = set()  # links that a precision makes infinite

    def _cost(self, trial: Trial) -> float:
        """What the sessions' precisions do to this piece, as the NumPy device has it."""
        total = 0.0
        for runtime, piece in zip(self.runtimes, (trial.candidate, trial.reference), strict=True):
            if runtime.precision.narrows:
                both = Ours(runtime.precision, "numpy"), Ours(Precision(), "numpy")
                rounded, exact = (load(each, piece)(trial.feeds) for each in both)
                total += Outcome(trial, rounded, exact, trial.rounding(IN_FP32)).error()
        return total

    def _allowance(self, links: Collection[int], found: Outcome) -> Rounding:
        """For one link it is far less than for the whole, and in most nodes next to nothing."""
        usual, error = found.rounding, found.error()
        if len(links) == 1:
            self._own_errors[min(links)] = error
            usual = found.trial.rounding(_AMID_ROUNDING) if self.rounding.is_coarse else usual
        if self._asked == IN_FP32 or error <= usual.relative:
            return usual
        if (cost := self._cost(found.trial)) < math.inf:
            return usual._replace(relative=max(usual.relative, 2 * cost))
        self._overflows.add(frozenset(links))
        return found.rounding

    def run(self, links: Collection[int]) -> Outcome | None:
        """Those links alone, both sides on the reference's inputs."""
        trial = self.aligned.trial(links)
        try:
            actual = load(self.runtimes[0], trial.candidate)(trial.feeds)
            expected = load(self.runtimes[1], trial.reference)(trial.feeds)
            outcome = Outcome(trial, actual, expected, trial.rounding(self._asked))
            return outcome._replace(rounding=self._allowance(links, outcome))
        except Exception as refusal:  # each runtime has its own kinds
            self.refusals.append(refusal)
            return None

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
        # A mask may overflow and do no harm, so that must show through the rounding of the rest.
        least = self.rounding.relative if {link} in self._overflows else IN_FP32
        return Outcome(self.whole, moved, still, self.rounding._replace(relative=least))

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
