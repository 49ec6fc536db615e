"""Check one case on every side, time it in alternating rounds, and judge a suite's targets."""

import statistics
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from typing import Any

from onednn_ops.base.distance import relative_error
from onednn_ops.bench.case import OURS, Case, Ran, Side, Suite
from onednn_ops.bench.processes import SideError, Workers
from onednn_ops.bench.worker import evidence

INPUTS = "inputs"  # in place of a side, for a row whose model or reference could not be had
_TURN_SECONDS = 0.06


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
    limit: float | None = None  # the machine's, in flops or else bytes a second
    share_of_limit: float | None = None
    unit: str | None = None  # what a time is for one of, such as tokens
    counts: bool = True  # towards the suite's targets
    remark: str | None = None

    def set_limit(self, limit: float | None) -> None:
        if limit and (seconds := self.seconds.get(OURS.name)):
            self.limit = limit
            self.share_of_limit = (self.flops or self.bytes_moved) / seconds / limit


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


def _prepare(case: Case, row: Row) -> Any:
    """Count the row's flops, and give the evidence that a right result has."""
    with redirect_stdout(sys.stderr):  # an exporter's chatter must not end up in our JSON
        inputs = case.inputs()
    if callable(case.flops):
        with suppress(Exception):  # a model that cannot be counted can still be timed
            row.flops = case.flops(*inputs)
    else:
        row.flops = case.flops
    return evidence(case, case.reference(*inputs)) if case.reference else None


def measure(workers: Workers, suite: Suite, case: Case, rounds: int) -> Row:
    row = Row(case.name, 0, case.bytes_moved, unit=case.unit, counts=case.counts)
    row.missing = [side.name for side in case.sides if not side.installed]
    try:
        expected = _prepare(case, row)
    except Exception as error:  # such as a download that failed; the other rows still run
        row.errors[INPUTS] = " ".join(f"{type(error).__name__}: {error}".split())
        return row
    address = suite.name, suite.own, case.name
    times: dict[Side, list[float]] = {}
    peaks: dict[Side, list[int]] = {}
    ran: dict[str, Ran] = {}
    for side in (side for side in case.sides if side.installed):
        try:
            actual, routes = workers.ask(side, "load", *address)
            ran[side.name] = routes
            if side == OURS:
                row.routes = [{"backend": backend, "kernel": kernel} for backend, kernel in routes]
            if expected is not None and (side == OURS or actual is not None):
                check_result(case, actual, expected)
            times[side] = []
        except SideError as error:
            row.errors[side.name] = str(error)

    is_series = case.timing in ("unseen", "first-extra")
    for number in range(rounds):
        # All load before any is timed, which leaves the machine less time to drift between turns.
        for side in list(times) if is_series else ():
            try:
                workers.end(side)
                workers.ask(side, "prepare", *address)
            except SideError as error:
                row.errors[side.name] = str(error)
                del times[side]
        for side in list(reversed(times) if number % 2 else times):
            try:
                if case.shared:
                    seconds = workers.ask(OURS, "time_side", side.name, _TURN_SECONDS)
                elif is_series:
                    seconds = workers.ask(side, "time_series", case.timing == "first-extra")
                elif case.timing == "repeated":
                    seconds = workers.ask(side, "time", _TURN_SECONDS)
                else:
                    workers.end(side)
                    seconds, peak = workers.ask(side, "first", *address)
                    peaks.setdefault(side, []).append(peak)
                times[side].append(seconds)
            except SideError as error:
                row.errors[side.name] = str(error)
                del times[side]

    row.seconds = {side.name: statistics.median(values) for side, values in times.items()}
    row.remark = case.remark(ran, row.seconds) if case.remark else None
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
