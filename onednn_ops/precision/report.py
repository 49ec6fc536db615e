"""What an audit found."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from onednn_ops.base import output
from onednn_ops.base.formats import SCHEMES
from onednn_ops.compiler.explain import Source
from onednn_ops.precision import page, text
from onednn_ops.precision.decisions import Decision, decide_format, decide_steps
from onednn_ops.precision.formats import Format, measure_formats
from onednn_ops.precision.limits import Finding, Limit, findings, limits_for, on_error
from onednn_ops.precision.nonfinite import Nonfinite as Nonfinite  # pickles name these here
from onednn_ops.precision.scores import KL, TOP1, Score
from onednn_ops.precision.search import small_set
from onednn_ops.precision.subject import Progress, Subject
from onednn_ops.precision.survey import Step as Step
from onednn_ops.precision.survey import Survey

_WITH_BF16 = ("fp32", "bf16-weights", "bf16")


class BudgetError(ValueError):
    """No set of steps in fp32 meets the budget."""


class OutputError(NamedTuple):
    name: str
    relative_l2: float
    max_error: float
    cosine: float
    kl: float | None  # these two are for logits only
    top1: float | None


class Saturated(NamedTuple):
    name: str
    value: float


class Mode(NamedTuple):
    precision: str
    seconds: float  # for one feed, on average
    weight_bytes: int
    error: float


class Audit:
    """What a report on one precision and a comparison of all have in common."""

    def __init__(
        self, subject: Subject, precision: str, kept: tuple[str, ...], progress: Progress
    ) -> None:
        self.precision, self.kept = precision, kept  # every mix has those nodes in fp32
        self.logits = [subject.model.output_names[i] for i in subject.logits]
        self._subject, self._progress = subject, progress
        self._sources: Sequence[Source] = ()  # of the steps, if they were surveyed
        self._formats: list[Format] = []
        self._scores: dict[tuple[str, frozenset[str]], Score] = {}

    @property
    def formats(self) -> list[Format]:
        """Each precision's error, memory and latency, measured on first use."""
        return self._formats or self._measure_formats()

    def _measure_formats(self) -> list[Format]:
        modes = compared_with(self.precision)
        self._formats, scores = measure_formats(self._subject, modes, self.kept, self._progress)
        for mode, score in zip(modes, scores, strict=True):
            self._scores.setdefault((mode, frozenset(self.kept)), score)
        return self._formats

    @property
    def modes(self) -> list[Mode]:
        return [Mode(f.precision, f.seconds, f.weight_bytes, f.error) for f in self.formats]

    def decide(
        self, budget: float | None = None, *, kl: float | None = None, top1: float | None = None
    ) -> Decision:
        """Whether to ship, with this budget for the error, or for the KL divergence or the share
        of changed top-1 choices over all feeds. With none, the usual ones hold."""
        decision = self._decide(limits_for(self._subject, budget, kl, top1))
        usual = ["No budget was given, so these are the usual ones."]
        notes = [*decision.notes, *usual * (budget is None and kl is None and top1 is None)]
        ships = decision.verdict != "do not ship"
        code = self._code(decision.precision, decision.keep_fp32) if ships else None
        return decision._replace(notes=notes, code=code)

    def _decide(self, limits: Sequence[Limit]) -> Decision:
        raise NotImplementedError

    def _code(self, mode: str, kept: Sequence[str]) -> str | None:
        return self._subject.model.code(self._subject.mix(mode, kept).precision, self._sources)

    def to_html(
        self, decision: Decision | None = None, title: str = "Audit", notes: Sequence[str] = ()
    ) -> str:
        """One page that needs no network: the decision, and then the evidence."""
        remarks = [*self._summary(), *notes]
        decision, metric = decision or self.decide(), self._subject.metric
        judged = self._judged([finding.limit for finding in decision.findings])
        return page.render(title, decision, remarks, self.formats, judged, metric, self._details())

    def _judged(self, limits: Sequence[Limit]) -> dict[str, list[Finding]]:
        modes, kept = [each.precision for each in self.formats], frozenset(self.kept)
        return {mode: findings(self._scores[mode, kept], limits) for mode in modes}

    def _summary(self) -> list[str]:
        return text.on_logits(self._subject)

    def _details(self) -> page.Details | None:
        return None

    def to_json(self) -> dict[str, Any]:
        """Strict JSON: an infinite or undefined number is null."""
        facts = {"precision": self.precision, "kept": self.kept, "logits": self.logits}
        return {"version": output.JSON_VERSION, **text.plain(facts | {"modes": self.formats})}

    def __repr__(self) -> str:
        return str(self)


def compared_with(precision: str) -> Sequence[str]:
    """The formats that an audit of this precision measures whole."""
    if precision == "all":
        return (*SCHEMES,)
    return _WITH_BF16 if precision in _WITH_BF16 else ("fp32", precision)


class Comparison(Audit):
    """Every format, with no look at single steps."""

    def __init__(
        self, subject: Subject, precision: str, kept: tuple[str, ...], progress: Progress
    ) -> None:
        super().__init__(subject, precision, kept, progress)
        self._measure_formats()

    def _decide(self, limits: Sequence[Limit]) -> Decision:
        return decide_format(self.formats, self.kept, self._judged(limits))

    def __str__(self) -> str:
        table = text.table_of(self.formats, self._subject.metric)
        return "\n".join([table, *map(output.printable, self._summary())])


@dataclass(init=False, eq=False, repr=False)
class Report(Audit):
    """One precision, as a whole and step by step."""

    precision: str
    kept: tuple[str, ...]
    error: float
    outputs: list[OutputError]
    nodes: list[Step]  # most harmful first; but in the model's order if all effects are zero
    nonfinite: Nonfinite | None
    saturated: list[Saturated]

    def __init__(
        self, subject: Subject, precision: str, kept: tuple[str, ...], progress: Progress
    ) -> None:
        super().__init__(subject, precision, kept, progress)
        mixed, feeds = subject.mix(precision, kept), len(subject.model.cases)
        done = iter(range(1, feeds + 1))
        (score,) = subject.scores([mixed], lambda: progress("outputs", next(done), feeds))
        self._scores[precision, frozenset(kept)] = self._score = score
        self.error, self.estimate = score.error, score.estimate(subject.metric)
        self.outputs = [_output(score, *each) for each in enumerate(subject.model.output_names)]
        self.accuracy = subject.accuracy(score)
        self.saturated = [Saturated(*item) for item in mixed.saturations().items()]
        survey = Survey(subject, mixed, progress)
        self.nodes, self.ranked, self.nonfinite = survey.steps, survey.is_ranked, survey.nonfinite
        self._suspects, self._sources = survey.suspects, survey.sources

    def _score_with(self, keep_fp32: Iterable[str]) -> Score:
        key = self.precision, frozenset([*self.kept, *self._subject.checked(keep_fp32)])
        if key not in self._scores:
            (self._scores[key],) = self._subject.scores([self._subject.mix(*key)])
        return self._scores[key]

    def error_with(self, keep_fp32: Iterable[str]) -> float:
        """The end-to-end error, measured with these nodes in fp32."""
        return self._score_with(keep_fp32).error

    def keep_fp32(self, budget: float) -> list[str]:
        """A small set of nodes whose staying in fp32 was measured to meet the budget."""
        if self.error <= (budget := on_error("keep_fp32", self._subject, budget).budget):
            return list(self.kept)
        others = [step.name for step in self.nodes if step.name not in self.kept]
        ranked = [*dict.fromkeys([*self._suspects, *others])]
        found = small_set(ranked, lambda names: self.error_with(names) <= budget, self._progress)
        if found is None:
            raise BudgetError(
                f"keep_fp32: no set meets a budget of {budget:g}; "
                f"with every step in fp32 the error is {self.error_with(ranked):g}"
            )
        return [*self.kept, *found]

    def _decide(self, limits: Sequence[Limit]) -> Decision:
        return decide_steps(
            self.precision,
            self.kept,
            self._suspects,
            lambda names: findings(self._score_with(names), limits),
            self._progress,
        )

    def pytorch_code(self, keep_fp32: Iterable[str] = ()) -> str:
        """Python that gives the module called `model` this precision, with these steps in fp32."""
        code = self._code(self.precision, [*self.kept, *self._subject.checked(keep_fp32)])
        if code is None:
            raise TypeError("pytorch_code: the audit was not of a PyTorch module")
        return code

    def export(self, path: str | os.PathLike[str], keep_fp32: Iterable[str] = ()) -> None:
        """Write the mix as a standard ONNX model."""
        kept = (*self.kept, *self._subject.checked(keep_fp32))
        self._subject.model.export(path, self.precision, kept)

    def _summary(self) -> list[str]:
        lines = text.summary(self.precision, self._subject, self._score, self.accuracy)
        if self.nonfinite:
            lines.append(f"The first NaN or infinity is at {': '.join(self.nonfinite)}")
        return lines

    def _details(self) -> page.Details:
        return page.Details(self.outputs, self.nodes, self.ranked, self.nonfinite, self.saturated)

    def to_json(self) -> dict[str, Any]:
        fields = "error", "estimate", "outputs", "accuracy", "nodes", "ranked", "nonfinite"
        facts = {key: getattr(self, key) for key in (*fields, "saturated")}
        return super().to_json() | text.plain(facts)

    def __str__(self) -> str:
        lines = [*self._summary(), *text.on_saturated(self.saturated)]
        steps = text.on_steps(self.nodes, self.ranked)
        return "\n".join(map(output.printable, [*lines, *([""] if steps else []), *steps]))


def _output(score: Score, place: int, name: str) -> OutputError:
    difference, kl, top1 = score.differences[place], None, None
    if place in score.agreements and (changed := score.estimate(TOP1, [place])).count.samples:
        kl, top1 = score.estimate(KL, [place]).value, 1 - changed.value
    errors = difference.relative_l2, difference.largest, difference.cosine
    return OutputError(name, *errors, kl, top1)
