"""Cuts a failing input down for as long as it fails in the same way."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from onednn_ops.testing.equivalence.cases import longest_sum
from onednn_ops.testing.equivalence.links import Example, Link, length_of
from onednn_ops.testing.equivalence.trial import Failure, Skip, Trial

TRIES = 150
TRIES_WHEN_COMPILING = 6


def _size(values: Sequence[Any], link: Link) -> int:
    return length_of(values, link.axes[0]) // link.factors[0]


def _smaller(values: list[Any], example: Example, links: Sequence[Link]) -> Iterator[list[Any]]:
    """The values with some axes cut, halves first."""
    for parts in 2, 8, 0:
        for link in links:
            size = _size(values, link)
            cut = max(size // link.step // parts if parts else 0, 1) * link.step
            for start, stop in ((0, size - cut), (cut, size)) if cut < size else ():
                less = example.cut(values, link, start, stop)
                if all(_size(less, x) <= _size(less, x.within) for x in links if x.within):
                    yield less


def shrunk(failure: Failure, trial: Trial, links: Sequence[Link], compiles: bool) -> Failure:
    example = trial.example
    options = _smaller(failure.values, example, links)
    tries: float = TRIES_WHEN_COMPILING if compiles else TRIES
    longest = longest_sum(failure.values)
    while tries > 0 and (values := next(options, None)) is not None:
        tries -= 1 + TRIES * failure.case.share * longest_sum(values) / longest
        with suppress(Skip):
            found = trial.failure(failure.case, values)
            if found and type(found.error) is type(failure.error):
                failure = failure._replace(values=values, problem=found.problem, error=found.error)
                options = _smaller(values, example, links)
    return failure
