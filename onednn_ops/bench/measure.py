"""Check one case on every side, time it in alternating rounds, and judge a suite's targets."""

import statistics
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from typing import Any

import onednn_ops as dnn
from onednn_ops.base.distance import relative_error
from onednn_ops.bench.case import OURS, Case, Ran, Side, Suite
from onednn_ops.bench.limits import has_limit
from onednn_ops.bench.processes import SideError, Workers
from onednn_ops.bench.worker import evidence

INPUTS = "inputs"  # in place of a side, for a row whose model or reference could not be had
_TURN_SECONDS = 0.06
_OF_A_SERIES = ("unseen", "first-extra")


@dataclass
class Row:
    """The measurements of one case. Times are medians over the rounds, by the name of the side."""

    name: str
    flops: int
    bytes_moved: int
    routes: list[dict[str, str]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    speedup: float | None = None  # the median of each round's own ratio, which cancels drift
    speedup_range: tuple[float, float] | None = None
    extra_seconds: float | None = None
    errors: dict[str, str] = field(default_factory=dict)  # a side listed here has no time
    missing: list[str] = field(default_factory=list)  # peers that are not installed
    peak_bytes: dict[str, float] = field(default_factory=dict)  # above that after the imports
    memory_ratio: float | None = None
    limit: float | None = None  # the machine's best in these rounds, in flops or bytes a second
    share_of_limit: float | None = None
    unit: str | None = None  # what a time is for one of, such as tokens
    counts: bool = True  # towards the suite's targets
    remark: str | None = None

    def set_limit(self, limit: float) -> None:
        rate = (self.flops or self.bytes_moved) / self.seconds[OURS.name]
        if rate <= limit:
            self.limit, self.share_of_limit = limit, rate / limit
        else:
            beyond = f"no limit is known: {rate / limit:.2f}x the best that was measured"
            self.remark = f"{self.remark}; {beyond}" if self.remark else beyond


@dataclass(frozen=True)
class Verdict:
    """One target. It is not met while a row that should count has no measurement."""

    measure: str
    target: float
    value: float | None
    met: bool


def check_result(case: Case, actual: Any, expected: Any) -> None:
    """Compare two results of `evidence`."""
    if actual is None:
        raise SideError("gave no result")
    if not case.tolerance:
        if actual != expected:
            same = case.unit or "bits, shape and order"
            raise SideError(f"wrong result: not the same {same} as the reference")
    elif hasattr(expected, "shape") and actual.shape != expected.shape:
        raise SideError(f"wrong result: shape {actual.shape}, expected {expected.shape}")
    elif not (error := relative_error(actual, expected)) <= case.tolerance:
        raise SideError(f"wrong result: relative error {error:.2g} over {case.tolerance:.2g}")


def _prepare(case: Case, row: Row, device: str) -> object:
    """Count the row's flops, and give the evidence that a right result has."""
    with redirect_stdout(sys.stderr):  # an exporter's chatter must not end up in our JSON
        inputs = case.inputs()
    if callable(case.flops):
        # A model that cannot be counted can still be timed. The device decides its kernels.
        with suppress(Exception), dnn.device(device):
            row.flops = case.flops(*inputs)
    else:
        row.flops = case.flops
    return evidence(case, case.reference(*inputs)) if case.reference else None


@dataclass
class _Contest:
    """The sides of one case, and their times so far. A side that fails drops out."""

    workers: Workers
    suite: Suite
    case: Case
    row: Row
    times: dict[Side, list[float]] = field(default_factory=dict)
    peaks: dict[Side, list[int]] = field(default_factory=dict)
    ran: dict[str, Ran] = field(default_factory=dict)
    limits: list[float] = field(default_factory=list)

    @contextmanager
    def _turn_of(self, side: Side) -> Iterator[None]:
        try:
            yield
        except SideError as error:
            self.row.errors[side.name] = str(error)
            self.times.pop(side, None)

    def _set_up(self, side: Side, method: str) -> Any:
        return self.workers.ask(side, method, self.suite.name, self.suite.own, self.case.name)

    def enter(self, side: Side, expected: object) -> None:
        with self._turn_of(side):
            actual, self.ran[side.name] = self._set_up(side, "load")
            if expected is not None and (side == OURS or actual is not None):
                check_result(self.case, actual, expected)
            self.times[side] = []

    def play_round(self, backwards: bool) -> None:
        # All load before any is timed, which leaves the machine less time to drift between turns.
        for side in [*self.times] if self.case.timing in _OF_A_SERIES else ():
            with self._turn_of(side):
                self.workers.end(side)
                self._set_up(side, "prepare")
        for side in [*self.times][:: -1 if backwards else 1]:
            with self._turn_of(side):
                self.times[side].append(self._seconds(side))
                if side == OURS and has_limit(self.case, self.row.flops):
                    work = self.row.flops, self.row.bytes_moved
                    self.limits.append(self.workers.ask(OURS, "limit_now", *work))

    def _seconds(self, side: Side) -> float:
        ask, timing = self.workers.ask, self.case.timing
        if self.case.shared:
            return ask(OURS, "time_side", side.name, _TURN_SECONDS)
        if timing in _OF_A_SERIES:
            return ask(side, "time_series", timing == "first-extra")
        if timing == "repeated":
            return ask(side, "time", _TURN_SECONDS)
        self.workers.end(side)
        seconds, peak = self._set_up(side, "first")
        self.peaks.setdefault(side, []).append(peak)
        return seconds


def measure(workers: Workers, suite: Suite, case: Case, rounds: int) -> Row:
    row = Row(case.name, 0, case.bytes_moved, unit=case.unit, counts=case.counts)
    row.missing = [side.name for side in case.sides if not side.installed]
    try:
        expected = _prepare(case, row, workers.device)
    except Exception as error:  # such as a download that failed; the other rows still run
        row.errors[INPUTS] = " ".join(f"{type(error).__name__}: {error}".split())
        return row
    contest = _Contest(workers, suite, case, row)
    for side in (side for side in case.sides if side.installed):
        contest.enter(side, expected)
    for number in range(rounds):
        contest.play_round(backwards=number % 2 == 1)

    times, peaks, ran = contest.times, contest.peaks, contest.ran
    row.routes = [{"backend": name, "kernel": kernel} for name, kernel in ran.get(OURS.name, ())]
    row.seconds = {side.name: statistics.median(values) for side, values in times.items()}
    row.remark = case.remark(ran, row.seconds) if case.remark else None
    if OURS in times and contest.limits:
        row.set_limit(max(contest.limits))
    row.peak_bytes = {side.name: statistics.median(v) for side, v in peaks.items() if all(v)}
    theirs = [row.peak_bytes[side.name] for side in suite.against if side.name in row.peak_bytes]
    if theirs and OURS.name in row.peak_bytes:
        row.memory_ratio = row.peak_bytes[OURS.name] / min(theirs)
    peers = [times[side] for side in suite.against if side in times]
    if OURS in times and peers and not any(side.name in row.errors for side in suite.against):
        baselines = [suite.baseline(in_round) for in_round in zip(*peers, strict=True)]
        pairs = list(zip(times[OURS], baselines, strict=True))
        ratios = [baseline / ours for ours, baseline in pairs]
        row.speedup = statistics.median(ratios)
        row.speedup_range = min(ratios), max(ratios)
        row.extra_seconds = statistics.median(ours - baseline for ours, baseline in pairs)
    return row


def _counted_extra(suite: Suite, row: Row) -> float | None:
    """None of a row's extra time counts while it is within the suite's share."""
    within = suite.extra_share and row.speedup and 1 / row.speedup <= 1 + suite.extra_share
    return 0.0 if within else row.extra_seconds


def judge(suite: Suite, rows: Sequence[Row]) -> list[Verdict]:
    rows = [row for row in rows if row.counts]
    if not rows:
        return []
    speedups = [row.speedup for row in rows if row.speedup is not None]
    sound = not any(row.errors and row.speedup is None for row in rows)
    verdicts = []
    if target := suite.mean_speedup:
        value = statistics.geometric_mean(speedups) if speedups else None
        met = value is not None and value >= target
        verdicts.append(Verdict("mean_speedup", target, value, sound and met))
    if target := suite.floor_speedup:
        value = min(speedups, default=None)
        met = value is not None and value >= target
        verdicts.append(Verdict("floor_speedup", target, value, sound and met))
    ceilings = {
        "extra_seconds": [_counted_extra(suite, row) for row in rows],
        "most_seconds": [row.seconds.get(OURS.name) for row in rows],
        "memory_ratio": [row.memory_ratio for row in rows],
    }
    for name, values in ceilings.items():
        if target := getattr(suite, name):
            value = max((value for value in values if value is not None), default=None)
            met = value is not None and value <= target
            verdicts.append(Verdict(name, target, value, sound and met))
    return verdicts
