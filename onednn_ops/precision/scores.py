"""A mix's end-to-end error, by each measure that there is."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.precision.differences import MOST_PIECES, Agreement, Difference, is_real, leaves
from onednn_ops.precision.evidence import Count, Estimate, jackknife, mean

Function = Callable[[list[Any], list[Any]], float]


class Measure(NamedTuple):
    name: str
    meaning: str
    of_logits: bool = False


Metric = Measure | Function
L2 = Measure("l2", "relative L2")
KL = Measure("kl", "mean KL divergence", of_logits=True)
TOP1 = Measure("top1", "share of changed top-1 choices", of_logits=True)
LARGEST = Measure("max", "largest absolute difference")
COSINE = Measure("cosine", "cosine distance")
MEASURES = {measure.name: measure for measure in (L2, LARGEST, COSINE, KL, TOP1)}


def meaning_of(metric: Metric) -> str:
    return metric.meaning if isinstance(metric, Measure) else "value of your metric"


def _count_nan(values: object) -> int:
    return sum(int(np.isnan(x).sum()) for x in leaves(values) if is_real(x))


def _by_function(metric: Function, reference: Sequence[Any], actual: Sequence[Any]) -> float:
    found = metric(list(reference), list(actual))
    try:
        number = float(found)
    except (TypeError, ValueError):
        kind = type(found).__name__
        raise TypeError(f"audit: the metric must return one number, got {kind}") from None
    # A metric such as a count of changed labels could overlook a NaN.
    return math.inf if math.isnan(number) or _count_nan(actual) > _count_nan(reference) else number


class Score:
    """Outputs go by their places. One that is not `detailed` is good only for its `error`."""

    def __init__(
        self,
        metric: Metric,
        outputs: int,
        logits: Collection[int],
        sigmoids: Collection[int],
        detailed: bool,
    ) -> None:
        self.metric, self._by_feed = metric, list[float]()
        of_logits = isinstance(metric, Measure) and metric.of_logits
        of_values = isinstance(metric, Measure) and not of_logits
        pieces = MOST_PIECES if detailed else 1
        self.differences = {i: Difference(pieces) for i in range(outputs) if detailed or of_values}
        self.agreements = {i: Agreement(i in sigmoids) for i in logits if detailed or of_logits}
        self.choices: list[Array] = []  # for each feed, if there are labels

    def add(self, reference: Sequence[Any], actual: Sequence[Any], unpadded: Array | None) -> None:
        """A user's metric comes last, since it may write to what it is given."""
        for i, difference in self.differences.items():
            difference.add(reference[i], actual[i])
        for i, agreement in self.agreements.items():
            agreement.add(reference[i], actual[i], unpadded)
        if not isinstance(self.metric, Measure):
            self._by_feed.append(_by_function(self.metric, reference, actual))
        elif self.metric is LARGEST:
            self._by_feed.append(max((d.largest for d in self.differences.values()), default=0))
        elif self.metric is not L2:
            latest = self._each(self.metric, None, slice(-1, None))
            self._by_feed.append(max((each.value for each in latest), default=0))

    def _each(
        self, measure: Measure, among: Collection[int] | None, feeds: slice
    ) -> list[Estimate]:
        tallies = self.agreements if measure.of_logits else self.differences
        return [tallies[i].estimate(measure.name, feeds) for i in (among or tallies)]

    def estimate(self, metric: Metric, among: Collection[int] | None = None) -> Estimate:
        """Over all the feeds, for the output that has the highest interval."""
        if isinstance(metric, Measure):
            nothing = Estimate(0.0, 0.0, math.inf, Count(0, "example", 0))
            each = [x for x in self._each(metric, among, slice(None)) if x.count.samples or x.value]
            worst = max(each, key=lambda found: found.value, default=nothing)
            return worst._replace(high=max(found.high for found in [worst, *each]))
        sums = np.column_stack([self._by_feed, np.ones(n := len(self._by_feed))])
        return jackknife(mean, sums, Count(n, "feed", n))

    @property
    def error(self) -> float:
        """The worst output's relative L2 over all feeds, or another metric on its worst feed."""
        return self.estimate(L2).value if self.metric is L2 else max(self._by_feed)

    @property
    def is_broken(self) -> bool:
        return any(math.isinf(each.largest) for each in self.differences.values())
