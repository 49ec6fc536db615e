"""How far a figure from a sample can be trusted: 95% confidence intervals."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from onednn_ops.base.dtypes import Array

Z = NormalDist().inv_cdf(0.975)
FEWEST_PIECES = 10  # with fewer, the spread that an interval rests on is itself a guess


class Count(NamedTuple):
    samples: int
    unit: str  # "example", "position" or "feed"
    pieces: int  # the groups of samples that are taken to be independent

    def __str__(self) -> str:
        return f"{self.samples:,} {self.unit}{'s' * (self.samples != 1)}"


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    count: Count  # type: ignore[assignment]
    is_share: bool = False

    def supports(self, budget: float) -> bool:
        return self.high <= budget and self.count.pieces >= FEWEST_PIECES

    def needed(self, budget: float) -> int | None:
        """About how many samples would support the budget, should they be like these."""
        room, (samples, _, pieces) = budget - self.value, self.count
        if room <= 0 and self.high > budget:
            return None
        enough = [samples * FEWEST_PIECES / max(pieces, 1)]
        if budget < self.high < math.inf:
            shrink = (self.high - self.value) / room
            wilson = Z * Z * budget * (1 - budget) / room**2
            enough += [wilson, samples * shrink] if self.is_share else [samples * shrink**2]
        return math.ceil(max(enough))

    def complement(self) -> "Estimate":
        return self._replace(value=1 - self.value, low=1 - self.high, high=1 - self.low)

    def show(self, number: float) -> str:
        """Only all of the samples make 100%, and only none make 0%."""
        if not self.is_share:
            return f"{number:.3g}"
        return f"{min(max(number, 1e-4), 1 - 1e-4) if 0 < number < 1 else number:.2%}"

    def span(self) -> str:
        return f"{self.show(self.low)} to {self.show(self.high)}"

    def __str__(self) -> str:
        return f"{self.show(self.value)} (95% interval {self.span()}, from {self.count})"

    def to_json(self) -> dict[str, object]:
        facts = {"value": self.value, "interval": [self.low, self.high], "confidence": 0.95}
        return facts | {"samples": self.count.samples, "unit": self.count.unit}


def _student(freedom: int) -> float:
    """The 97.5% point of Student's t: exact at first, and then by Fisher's series."""
    if freedom < 3:
        return 12.706 if freedom == 1 else 4.303
    terms = (
        (Z**3 + Z) / 4,
        (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96,
        (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384,
    )
    return Z + sum(term / freedom**power for power, term in enumerate(terms, 1))


def share(hits: Array, sizes: Array, count: Count) -> Estimate:
    """Wilson's interval, from each piece's counts. Hits that come in clusters count for less."""
    if not (n := float(sizes.sum())):
        return Estimate(0.0, 0.0, 1.0, count, is_share=True)
    p = float(hits.sum()) / n
    if 0 < p < 1:
        n /= max(float(((hits - p * sizes) ** 2).sum()) / (n * p * (1 - p)), 1)
    centre, half = p + Z * Z / (2 * n), Z * math.sqrt(p * (1 - p) / n + Z * Z / (4 * n * n))
    low, high = ((centre + sign * half) / (1 + Z * Z / n) for sign in (-1, 1))
    return Estimate(p, low if p else 0.0, high if p < 1 else 1.0, count, is_share=True)


@np.errstate(all="ignore")
def jackknife(figure: Callable[[Array], Array], sums: Array, count: Count) -> Estimate:
    """The interval of a figure that follows from the totals of the pieces' `sums`."""
    total, n = sums.sum(0), len(sums)
    value = float(figure(total))
    if not math.isfinite(value):
        return Estimate(value, value, value, count)
    if n < 2:
        return Estimate(value, 0.0 if value >= 0 else -math.inf, math.inf, count)
    without_each = figure(total - sums)
    half = _student(n - 1) * math.sqrt((n - 1) * float(without_each.var()))
    if value <= 0 or without_each.min() < 0:
        return Estimate(value, value - half, value + half, count)
    factor = float(np.exp(half / value))  # errors are skewed, and their logarithms less so
    return Estimate(value, value / factor, value * factor, count)


def mean(sums: Array) -> Array:
    """Of sums that are (total, count)."""
    return sums[..., 0] / np.maximum(sums[..., 1], 1)
