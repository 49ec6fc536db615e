"""Measures whole formats side by side: their error, their memory and their latency."""

from collections.abc import Collection, Sequence
from itertools import count
from statistics import median
from time import perf_counter
from typing import NamedTuple

from onednn_ops.compiler.explain import Explanation
from onednn_ops.precision.evidence import Estimate
from onednn_ops.precision.logits import Accuracy
from onednn_ops.precision.mixes import Mix
from onednn_ops.precision.scores import KL, TOP1, Score
from onednn_ops.precision.subject import Progress, Subject

TIMED_ROUNDS = 5
SECONDS_TIMED = 0.5  # in each round, about; so a slow model is timed on its first feeds alone


class Format(NamedTuple):
    precision: str
    seconds: float  # for one feed, on average
    arithmetic: str  # "native", or "emulated" where values are widened and computed in fp32
    weight_bytes: int  # as they are held here
    format_bytes: int  # as the format would hold them
    error: float
    estimate: Estimate  # of the error, over all feeds
    kl: Estimate | None  # these two are for logits only
    top1: Estimate | None  # the share of choices that agree
    accuracy: Accuracy | None


def _arithmetic(mix: Mix, steps: Explanation) -> str:
    on_hardware = any("(native)" in step.precision for step in steps)
    return "native" if on_hardware or not mix.precision.narrows else "emulated"


def measure_formats(
    subject: Subject, modes: Sequence[str], kept: Collection[str], progress: Progress
) -> tuple[list[Format], list[Score]]:
    cases, mixes = subject.model.cases, [subject.mix(mode, kept) for mode in modes]
    first = cases[0]
    mixes = [mix if mix.precision.narrows else subject.fp32 for mix in mixes]
    for number, mix in enumerate(mixes, 1):  # apart, or it would swamp the estimate of the rest
        mix(first)
        progress("compiling", number, len(mixes))
    seconds = sum(step.seconds for step in subject.fp32.program(first).explain(*first.inputs))
    timed = cases[: int(SECONDS_TIMED / max(seconds, 1e-6)) + 1]
    done, total = count(1), len(mixes) * (len(cases) + TIMED_ROUNDS * len(timed))

    def tick() -> None:
        progress("formats", next(done), total)

    scores = subject.scores(mixes, tick)
    rounds: list[list[float]] = [[] for _ in mixes]
    for _ in range(TIMED_ROUNDS):  # in turns, since machines drift
        for mix, times in zip(mixes, rounds, strict=True):
            times.append(0.0)
            for case in timed:
                start = perf_counter()
                mix(case)
                times[-1] += (perf_counter() - start) / len(timed)
                tick()
    formats = [
        Format(
            mix.precision.mode,
            median(times),
            _arithmetic(mix, mix.latest_steps(first)),
            mix.held_bytes(),
            mix.format_bytes(first, subject.fp32),
            score.error,
            score.estimate(subject.metric),
            score.estimate(KL) if subject.logits else None,
            score.estimate(TOP1).complement() if subject.logits else None,
            subject.accuracy(score),
        )
        for mix, times, score in zip(mixes, rounds, scores, strict=True)
    ]
    return formats, scores
