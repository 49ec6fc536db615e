"""What an audit found, and the search for the steps to keep in fp32."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

BF16_PRECISIONS = ("fp32", "bf16-weights", "bf16")
from onednn_ops.precision.subject import Progress, Subject

SHOWN_STEPS, TIMED_ROUNDS = 5, 5


class BudgetError(ValueError):
    """No set of steps in fp32 meets the budget."""


class OutputError(NamedTuple):
    name: str
    relative_l2: float
    max_error: float
    cosine: float
    kl: float | None  # these two are for logits only
    top1: float | None


class Step(NamedTuple):
    name: str
    op: str
    nodes: tuple[str, ...]
    index: int  # type: ignore[assignment]  # its position in the model
    own_error: float  # of its result, when it alone is rounded
    accumulated_error: float  # of its result, when all steps are
    effect: float  # the end-to-end error when it alone is rounded
    low: float  # of its finite fp32 values; NaN if it has none
    high: float
    precision: str


class Nonfinite(NamedTuple):
    name: str
    cause: str


class Saturated(NamedTuple):
    name: str
    value: float


class Mode(NamedTuple):
    precision: str
    seconds: float  # for one feed, on average
    weight_bytes: int
    error: float


@dataclass(eq=False, repr=False)
class Report:
    precision: str
    kept: tuple[str, ...]  # nodes that were in fp32 throughout; every mix includes them
    error: float
    outputs: list[OutputError]
    nodes: list[Step]  # most harmful first
    nonfinite: Nonfinite | None
    saturated: list[Saturated]
    _subject: Subject
    _progress: Progress
    _errors: dict[frozenset[str], float] = field(default_factory=dict)

    def error_with(self, keep_fp32: Iterable[str]) -> float:
        """The end-to-end error, measured with these nodes in fp32."""
        names = frozenset([*self.kept, *self._subject.checked(keep_fp32)])
        if names not in self._errors:
            self._errors[names] = self._subject.error(self._subject.program(self.precision, names))
        return self._errors[names]

    def keep_fp32(self, budget: float) -> list[str]:
        """A small set of nodes whose staying in fp32 was measured to meet the budget."""
        if isinstance(budget, bool) or not isinstance(budget, Real):
            raise TypeError(f"keep_fp32: the budget must be a number, got {budget!r}")
        if math.isnan(budget) or (budget < 0 and not self._subject.metric):
            raise ValueError(f"keep_fp32: the budget must be 0 or more, got {budget}")
        if self.error <= budget:
            return list(self.kept)
        chosen = self._shortest_prefix(budget)
        # A step may rank high and yet not be needed, once the others are kept.
        candidates = chosen[::-1]
        for done, name in enumerate(candidates, 1):
            if self.error_with(rest := [other for other in chosen if other != name]) <= budget:
                chosen = rest
            self._progress("pruning", done, len(candidates))
        return [*self.kept, *chosen]

    def _shortest_prefix(self, budget: float) -> list[str]:
        ranked = [step.name for step in self.nodes if step.name not in self.kept]
        failing, enough = 0, min(1, len(ranked))
        while (error := self.error_with(ranked[:enough])) > budget:
            if enough == len(ranked):
                raise BudgetError(
                    f"keep_fp32: no set meets a budget of {budget:g}; "
                    f"with every step in fp32 the error is {error:g}"
                )
            self._progress("searching", enough, len(ranked))
            failing, enough = enough, min(2 * enough, len(ranked))
        while enough - failing > 1:
            middle = (failing + enough) // 2
            meets = self.error_with(ranked[:middle]) <= budget
            failing, enough = (failing, middle) if meets else (middle, enough)
        self._progress("searching", len(ranked), len(ranked))
        return ranked[:enough]

    @cached_property
    def modes(self) -> list[Mode]:
        """Each precision's latency, weight memory and error, measured on first use."""
        subject = self._subject
        programs = [subject.program(mode, self.kept) for mode in BF16_PRECISIONS]
        errors = [*map(subject.error, programs)]  # which also compiles them
        rounds: list[list[float]] = [[] for _ in programs]
        for done in range(TIMED_ROUNDS):  # in turns, since machines drift
            for program, seconds in zip(programs, rounds, strict=True):
                start = perf_counter()
                for inputs in subject.inputs:
                    program(*inputs)
                seconds.append((perf_counter() - start) / len(subject.inputs))
            self._progress("timing", done + 1, TIMED_ROUNDS)
        return [
            Mode(mode, median(seconds), program.weight_bytes, error)
            for mode, seconds, program, error in zip(
                BF16_PRECISIONS, rounds, programs, errors, strict=True
            )
        ]

    def export(self, path: str | os.PathLike[str], keep_fp32: Iterable[str] = ()) -> None:
        """Write the mix as a standard ONNX model."""
        from onednn_ops.precision.export import export_mix

        subject = self._subject
        if subject.is_function:
            raise TypeError("export: only an ONNX model can be exported; give jit the keep_fp32")
        kept = (*self.kept, *subject.checked(keep_fp32))
        export_mix(subject.model, path, self.precision, kept, subject.first_feed)

    def to_json(self) -> dict[str, Any]:
        """Strict JSON: an infinite or undefined number is null."""
        fields = ("precision", "kept", "error", "outputs", "nodes", "nonfinite", "saturated")
        return {"version": 1} | {key: _plain(getattr(self, key)) for key in (*fields, "modes")}

    def __str__(self) -> str:
        measure = "by your metric" if self._subject.metric else "relative L2"
        verdict = f"error {self.error:.3g} against fp32 ({measure})"
        if math.isinf(self.error):
            verdict = "breaks the model: an output changes shape, or has new NaN or infinities"
        lines = [f"{self.precision}: {verdict}"]
        for y in self.outputs:
            lines.append(
                f"{y.name}: relative L2 {y.relative_l2:.3g}, largest error {y.max_error:.3g}, "
                f"cosine {y.cosine:.6f}"
                + ("" if y.top1 is None else f", KL {y.kl:.3g}, top-1 agreement {y.top1:.1%}")
            )
        if self.nonfinite:
            lines.append(f"first NaN or infinity: {self.nonfinite.name}: {self.nonfinite.cause}")
        lines += [f"saturated: {v:.8g} in {name}" for name, v in self.saturated[:SHOWN_STEPS]]
        if len(self.saturated) > SHOWN_STEPS:
            lines.append(f"saturated: constants in {len(self.saturated) - SHOWN_STEPS} more nodes")
        rows = [["effect", "own", "so far", "range", "op", "step"]]
        for step in self.nodes[:SHOWN_STEPS]:
            errors = (f"{e:.2e}" for e in (step.effect, step.own_error, step.accumulated_error))
            rows.append([*errors, f"{step.low:.3g} to {step.high:.3g}", step.op, step.name])
        # Names come from the model's file, and must not drive the terminal.
        lines += ["", *_table(rows)] if self.nodes else []
        return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)

    __repr__ = __str__


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        return {key: _plain(item) for key, item in value._asdict().items()}
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value
