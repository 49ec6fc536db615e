"""What a precision is held to, and how a score stands against that."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

from onednn_ops.precision.evidence import Estimate
from onednn_ops.precision.scores import KL, L2, TOP1, Measure, Metric, Score, meaning_of
from onednn_ops.precision.subject import Subject

# For a decision that is given no budget. A relative L2 of 0.02 is a cosine of 0.9998.
USUAL_KL, USUAL_TOP1, USUAL_L2 = 0.01, 0.05, 0.02


class Limit(NamedTuple):
    metric: Metric
    budget: float
    outputs: Sequence[int] | None = None  # or else all that the metric applies to
    is_error: bool = False  # it is on the report's own error, which may be that of the worst feed


class Finding(NamedTuple):
    limit: Limit
    value: float  # what is held to the budget
    estimate: Estimate  # over all feeds

    @property
    def budget(self) -> float:
        return self.limit.budget

    @property
    def meaning(self) -> str:
        return meaning_of(self.limit.metric)

    @property
    def is_met(self) -> bool:
        return self.value <= self.budget

    @property
    def is_supported(self) -> bool:
        return self.is_met and self.estimate.supports(self.budget)

    def __str__(self) -> str:
        show = self.estimate.show
        figure, budget = f"The {self.meaning} is {self.estimate}", f"the budget of {self.budget:g}"
        if not math.isclose(self.value, self.estimate.value):
            figure += f" on average, and {show(self.value)} at worst"
        if self.is_supported or not self.is_met:
            return f"{figure}: {'within' if self.is_met else 'over'} {budget}."
        if self.estimate.high <= self.budget:
            figure += ", but an interval from so few is unsure"
        if (needed := self.estimate.needed(self.budget)) is None:
            return f"{figure}: the sample is too small to support {budget}, as any would be."
        more = self.estimate.count._replace(samples=needed)
        return f"{figure}: the sample is too small to support {budget}; that takes about {more}."


def checked_budget(who: str, what: str, budget: float, may_be_negative: bool = False) -> float:
    if isinstance(budget, bool) or not isinstance(budget, Real):
        raise TypeError(f"{who}: {what} must be a number, got {budget!r}")
    if math.isnan(budget) or (budget < 0 and not may_be_negative):
        raise ValueError(f"{who}: {what} must be 0 or more, got {budget}")
    return float(budget)


def on_error(who: str, subject: Subject, budget: float) -> Limit:
    is_own = not isinstance(subject.metric, Measure)
    return Limit(subject.metric, checked_budget(who, "the budget", budget, is_own), is_error=True)


def limits_for(
    subject: Subject, budget: float | None, kl: float | None, top1: float | None
) -> list[Limit]:
    """Those that are given, or else the usual ones."""
    limits = [] if budget is None else [on_error("decide", subject, budget)]
    for measure, given in (KL, kl), (TOP1, top1):
        if given is not None:
            subject.require_logits(f"the {measure.meaning}")
            limits.append(Limit(measure, checked_budget("decide", measure.name, given)))
    if limits:
        return limits
    # Softmax ignores an offset that may swamp the L2 of logits. A guess is held to both.
    everything = range(len(subject.model.output_names))
    others = [i for i in everything if subject.guessed or i not in subject.logits]
    usual = [Limit(KL, USUAL_KL), Limit(TOP1, USUAL_TOP1)] if subject.logits else []
    return usual + ([Limit(L2, USUAL_L2, others)] if others or not usual else [])


def findings(score: Score, limits: Sequence[Limit]) -> list[Finding]:
    found = []
    for limit in limits:
        estimate = score.estimate(limit.metric, limit.outputs)
        value = score.error if limit.is_error else estimate.value
        found.append(Finding(limit, math.inf if score.is_broken else value, estimate))
    return found
