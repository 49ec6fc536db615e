"""Measures a precision one step at a time."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.compiler.explain import Source, Watch
from onednn_ops.precision.differences import Difference, is_real, leaves
from onednn_ops.precision.mixes import Mix
from onednn_ops.precision.models import Case
from onednn_ops.precision.nonfinite import INHERITED, Nonfinite, Seen, first_nonfinite
from onednn_ops.precision.scores import Score
from onednn_ops.precision.subject import Progress, Subject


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


def _watch(mix: Mix, case: Case, only: str | None = None) -> tuple[list[Any], Seen]:
    """A run's outputs and steps. The parts that one node became count as one step."""
    outputs = mix.watched(watch := Watch(only), case)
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

    def __init__(self, source: Source, effect: Score) -> None:
        self.source, self.precision = source, "fp32"
        self.own, self.accumulated, self.effect = Difference(1), Difference(1), effect
        self.low = self.high = math.nan
        self.alone: Mix | None = None  # rounds this step and no other, if the precision rounds it

    def widen_range(self, value: object) -> None:
        for x in leaves(value):
            if (is_real(x) or x.dtype.kind in "biu") and (x := x[np.isfinite(x)]).size:
                self.low = float(np.fmin(self.low, float(x.min())))
                self.high = float(np.fmax(self.high, float(x.max())))


class Survey:
    """Goes through the feeds once, and holds the activations of only one at a time."""

    def __init__(self, subject: Subject, mixed: Mix, progress: Progress) -> None:
        self._subject, self._mixed, self._progress = subject, mixed, progress
        every_op = mixed.precision.scheme.every_op  # whose steps are not the ones that fp32 fuses
        self._fp32 = subject.mix(mixed.precision.mode, subject.order) if every_op else subject.fp32
        self._tallies: dict[str, Tally] = {}
        self._nonfinite: Nonfinite | None = None
        for number, (case, reference) in enumerate(subject.cases()):
            self._add(number, case, reference)

        place = {name: i for i, name in enumerate(subject.order)}
        tallies = sorted(self._tallies.values(), key=lambda t: place.get(t.source.name, 0))
        titles = {
            t.source.name: subject.model.title(t.source.nodes, t.source.name) for t in tallies
        }
        steps = [
            Step(
                titles[t.source.name],
                t.source.op,
                t.source.nodes,
                index,
                t.own.relative_l2,
                t.accumulated.relative_l2,
                t.effect.error,
                t.low,
                t.high,
                t.precision,
            )
            for index, t in enumerate(tallies)
        ]
        by_harm = sorted(steps, key=lambda step: (-step.effect, -step.own_error))
        self.is_ranked = any(step.effect for step in steps)
        self.steps = by_harm if self.is_ranked else steps
        # Effects that are each too small to change a choice may still add up.
        self.suspects = [step.name for step in by_harm if tallies[step.index].alone]
        self.sources = [t.source for t in tallies]
        found = self._nonfinite
        self.nonfinite = found and found._replace(name=titles[found.name])

    def _add(self, number: int, case: Case, reference: list[Any]) -> None:
        subject, mode = self._subject, self._mixed.precision.mode
        fp32, mixed = (_watch(mix, case)[1] for mix in (self._fp32, self._mixed))
        changed = self._mixed.program(case).changed_nodes()
        labels = {
            s.name: s.precision for s in self._mixed.latest_steps(case) if s.precision != "fp32"
        }
        if self._nonfinite is None or self._nonfinite.cause == INHERITED:
            found = first_nonfinite(fp32, mixed, reference, partial(self._unrounded, case), mode)
            if found and (self._nonfinite is None or found.cause != INHERITED):
                self._nonfinite = found
        for done, (name, (source, value)) in enumerate(fp32.items(), 1):
            tally = self._tallies.setdefault(name, Tally(source, subject.new_score(detailed=False)))
            tally.widen_range(value)
            if name in mixed:
                tally.accumulated.add(value, mixed[name][1])
            outputs = reference
            if not changed.isdisjoint(source.nodes):
                tally.precision = labels.get(name, mode)
                tally.alone = tally.alone or self._only(source)
                outputs, seen = _watch(tally.alone, case, name)
                tally.own.add(value, seen.get(name, (source, value))[1])
            subject.add(tally.effect, case, reference, outputs)
            self._progress("steps", number * len(fp32) + done, len(subject.model.cases) * len(fp32))

    def _only(self, step: Source) -> Mix:
        precision = self._mixed.precision
        others = set(self._subject.order).difference(step.nodes)
        return self._subject.mix(precision.mode, others | precision.keep_fp32)

    def _unrounded(self, case: Case, name: str) -> list[Any]:
        precision = self._mixed.precision
        mix = self._subject.mix(precision.mode, {name, *precision.keep_fp32})
        return [value for _, value in _watch(mix, case, name)[1].values()]
