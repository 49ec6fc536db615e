"""Check one case on every side, time it in alternating rounds, and judge a suite's targets."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onednn_ops.cli.bench.case import OURS, Case, Side, Suite
from onednn_ops.cli.bench.processes import SideError, Workers
from onednn_ops.cli.bench.worker import evidence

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
            raise SideError("wrong result: not the same bits, shape and order as the reference")
    elif actual.shape != expected.shape:
        raise SideError(f"wrong result: shape {actual.shape}, expected {expected.shape}")
    else:
        # Not numpy.linalg.norm: its BLAS threads would spin through the first round.
        error = np.sqrt(np.square(actual - expected).sum() / np.square(expected).sum())
        if not error <= case.tolerance:
            raise SideError(f"wrong result: relative error {error:.2g} over {case.tolerance:.2g}")


def measure(workers: Workers, suite: Suite, case: Case, rounds: int) -> Row:
    row = Row(case.name, case.flops, case.bytes_moved)
    expected = evidence(case, case.reference(*case.inputs())) if case.reference else None
    times: dict[Side, list[float]] = {}
    for side in (side for side in case.sides if side.installed):
        try:
            actual, routes = workers.ask(side, "load", suite.name, case.name)
            if side == OURS:
                row.routes = [{"backend": backend, "kernel": kernel} for backend, kernel in routes]
            if expected is not None and (side == OURS or actual is not None):
                check_result(case, actual, expected)
            times[side] = []
        except SideError as error:
            row.errors[side.name] = str(error)

    for number in range(rounds):
        for side in list(reversed(times) if number % 2 else times):
            try:
                times[side].append(workers.ask(side, "time", _TURN_SECONDS))
            except SideError as error:
                row.errors[side.name] = str(error)
                del times[side]

    row.seconds = {side.name: statistics.median(values) for side, values in times.items()}
    peers = [times[side] for side in suite.against if side in times]
    if OURS in times and peers and not any(side.name in row.errors for side in suite.against):
        baselines = [suite.baseline(in_round) for in_round in zip(*peers, strict=True)]
        pairs = list(zip(times[OURS], baselines, strict=True))
        ratios = [baseline / ours for ours, baseline in pairs]
        row.speedup = statistics.median(ratios)
        row.speedup_range = min(ratios), max(ratios)
        row.extra_seconds = statistics.median(ours - baseline for ours, baseline in pairs)
    return row


def judge(suite: Suite, rows: Sequence[Row]) -> list[Verdict]:
    speedups = [row.speedup for row in rows if row.speedup is not None]
    extras = [row.extra_seconds for row in rows if row.extra_seconds is not None]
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
    if target := suite.extra_seconds:
        value = max(extras, default=None)
        met = value is not None and value <= target
        verdicts.append(Verdict("extra_seconds", target, value, sound and met))
    return verdicts
