"""Measures a model in bf16 against itself in fp32: as a whole, and one step at a time."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from onednn_ops.compiler.explain import Source, Watch
from onednn_ops.compiler.program import Program
from onednn_ops.precision.differences import Agreement, Difference, Metric, Score, is_real, leaves
from onednn_ops.precision.nonfinite import INHERITED, Seen, first_nonfinite
from onednn_ops.precision.report import (
    BF16_PRECISIONS,
    Nonfinite,
    OutputError,
    Report,
    Saturated,
    Step,
)
from onednn_ops.precision.subject import Progress, Subject


def audit(
    model: Any,
    feeds: Any,
    *,
    precision: str = "bf16",
    metric: Metric | None = None,
    keep_fp32: Iterable[str] = (),
    logits: Iterable[str] | None = None,
    progress: Progress | None = None,
) -> Report:
    """What `precision` does to a model on these feeds: one dict of inputs, or several.

    `model` is a path, bytes, a ModelProto, an InferenceSession, or a function that `jit` can trace,
    whose feed is a tuple of arguments or a dict of keywords. `metric(reference, outputs)`
    takes two lists of outputs and gives a number, lower being better; its worst feed counts.
    `logits` names the outputs that get KL and top-1 agreement: by default those with "logit" in
    their name. `progress(stage, done, total)` is called as the work goes on.
    """
    if not isinstance(precision, str) or precision not in BF16_PRECISIONS[1:]:
        raise ValueError(f"audit: precision must be bf16 or bf16-weights, got {precision!r}")
    for label, function in (("metric", metric), ("progress", progress)):
        if function is not None and not callable(function):
            raise TypeError(f"audit: {label} must be a function, got {function!r}")
    progress = progress or (lambda stage, done, total: None)
    subject = Subject(model, feeds, metric)
    kept = subject.checked(keep_fp32)
    mixed = subject.program(precision, kept)
    error, outputs = _end_to_end(subject, mixed, _logit_names(subject, logits), progress)
    saturated = [Saturated(*item) for item in mixed.saturations().items()]
    survey = Survey(subject, mixed, progress)
    steps = survey.steps()
    return Report(
        precision, kept, error, outputs, steps, survey.nonfinite, saturated, subject, progress
    )


def _logit_names(subject: Subject, logits: Iterable[str] | None) -> list[str]:
    known = subject.output_names
    if logits is None:
        return [name for name in known if "logit" in name.lower()]
    names = [logits] if isinstance(logits, str) else list(logits)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"audit: unknown output {unknown[0]!r} in logits; the model gives {known}")
    return names


def _end_to_end(
    subject: Subject, mixed: Program, logits: list[str], progress: Progress
) -> tuple[float, list[OutputError]]:
    score = Score(subject.metric)
    tallies = [(name, Difference(), Agreement()) for name in subject.output_names]
    for done, (inputs, reference) in enumerate(subject.cases(), 1):
        actual = mixed(*inputs)
        for (name, difference, agreement), r, a in zip(tallies, reference, actual, strict=True):
            difference.add(r, a)
            if name in logits:
                agreement.add(r, a)
        score.add(reference, actual)
        progress("outputs", done, len(subject.inputs))
    rows = [
        OutputError(name, d.relative_l2, d.largest, d.cosine, *a.means) for name, d, a in tallies
    ]
    return score.value, rows


def _watch(program: Program, inputs: list[Any], only: str | None = None) -> tuple[list[Any], Seen]:
    """A run's outputs and steps. The parts that one node became count as one step."""
    outputs = program.watched(watch := Watch(only), *inputs)
    seen: dict[str, tuple[Source, Any]] = {}
    for source, value in watch.seen:
        if source.name in seen:
            earlier = seen.pop(source.name)[0]
            source = Source(
                "+".join(dict.fromkeys([*earlier.op.split("+"), *source.op.split("+")])),
                source.name,
                (*dict.fromkeys(earlier.nodes + source.nodes),),
                earlier.operands + source.operands,
            )
        seen[source.name] = source, value
    return outputs, seen


class Tally:
    """One step's measurements over the feeds so far."""

    def __init__(self, source: Source, metric: Metric | None) -> None:
        self.source, self.precision = source, "fp32"
        self.own, self.accumulated, self.effect = Difference(), Difference(), Score(metric)
        self.low = self.high = math.nan
        self.alone: Program | None = None  # rounds this step and no other

    def widen_range(self, value: Any) -> None:
        for x in leaves(value):
            if (is_real(x) or x.dtype.kind in "biu") and (x := x[np.isfinite(x)]).size:
                self.low = float(np.fmin(self.low, float(x.min())))
                self.high = float(np.fmax(self.high, float(x.max())))


class Survey:
    """Goes through the feeds once, and holds the activations of only one at a time."""

    def __init__(self, subject: Subject, mixed: Program, progress: Progress) -> None:
        self.subject, self.mixed, self.progress = subject, mixed, progress
        self.tallies: dict[str, Tally] = {}
        self.nonfinite: Nonfinite | None = None
        for number, (inputs, reference) in enumerate(subject.cases()):
            self._add(number, inputs, reference)

    def _add(self, number: int, inputs: list[Any], reference: list[Any]) -> None:
        subject = self.subject
        fp32, mixed = (_watch(program, inputs)[1] for program in (subject.fp32, self.mixed))
        narrow = {s.name: s.precision for s in self.mixed.latest_steps() if "bf16" in s.precision}
        changed = {*narrow, *self.mixed.saturations()}
        if self.nonfinite is None or self.nonfinite.cause == INHERITED:
            found = first_nonfinite(fp32, mixed, reference, partial(self._unrounded, inputs))
            if found and (self.nonfinite is None or found.cause != INHERITED):
                self.nonfinite = found
        for done, (name, (source, value)) in enumerate(fp32.items(), 1):
            tally = self.tallies.setdefault(name, Tally(source, subject.metric))
            tally.precision = narrow.get(name, tally.precision)
            tally.widen_range(value)
            if name in mixed:
                tally.accumulated.add(value, mixed[name][1])
            if changed.isdisjoint(source.nodes):
                same = subject.lent(reference) if subject.metric else []
                tally.effect.add(same, subject.lent(same))
            else:
                tally.alone = tally.alone or self._only(source)
                outputs, seen = _watch(tally.alone, inputs, name)
                tally.own.add(value, seen.get(name, (source, value))[1])
                tally.effect.add(subject.lent(reference), outputs)
            self.progress("steps", number * len(fp32) + done, len(subject.inputs) * len(fp32))

    def _only(self, step: Source) -> Program:
        precision = self.mixed.precision
        others = set(self.subject.order).difference(step.nodes)
        return self.subject.program(precision.mode, others | precision.keep_fp32)

    def _unrounded(self, inputs: list[Any], name: str) -> Any:
        precision = self.mixed.precision
        program = self.subject.program(precision.mode, {name, *precision.keep_fp32})
        return [value for _, value in _watch(program, inputs, name)[1].values()]

    def steps(self) -> list[Step]:
        """Most harmful first."""
        place = {name: i for i, name in enumerate(self.subject.order)}
        in_order = sorted(self.tallies.values(), key=lambda t: place.get(t.source.name, 0))
        steps = [
            Step(
                t.source.name,
                t.source.op,
                t.source.nodes,
                index,
                t.own.relative_l2,
                t.accumulated.relative_l2,
                t.effect.value,
                t.low,
                t.high,
                t.precision,
            )
            for index, t in enumerate(in_order)
        ]
        return sorted(steps, key=lambda step: (-step.effect, -step.own_error))
