"""Looks for an input on which a candidate and its reference disagree."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onednn_ops.testing.closeness import check_tolerances
from onednn_ops.testing.equivalence import axis_names
from onednn_ops.testing.equivalence.arguments import Arguments
from onednn_ops.testing.equivalence.cases import KINDS, Case, Cases, OutOfRange
from onednn_ops.testing.equivalence.changes import Changes
from onednn_ops.testing.equivalence.compiled import Compilations
from onednn_ops.testing.equivalence.linker import Linker
from onednn_ops.testing.equivalence.scaling import Scaling
from onednn_ops.testing.equivalence.shrinking import shrunk
from onednn_ops.testing.equivalence.sides import Side, match_writes, returns_nothing
from onednn_ops.testing.equivalence.trial import RAN_EAGERLY, Failure, Skip, Trial
from onednn_ops.testing.subject import Checked

NAME = "assert_equivalent"


class Skipped(NamedTuple):
    case: str
    reason: str


@dataclass
class Report:
    """The cases on which the two sides agreed, and those that showed nothing."""

    run: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    def __str__(self) -> str:
        first = {reason: case for case, reason in reversed(self.skipped)}
        counts = Counter(reason for _, reason in self.skipped)
        lines = [f"  {n}: {reason} (such as {first[reason]})" for reason, n in counts.most_common()]
        return "\n".join([f"{len(self.run)} cases run, {len(self.skipped)} skipped", *lines])

    __repr__ = __str__


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _written(arguments: Arguments, writes: Collection[int | str]) -> list[int]:
    places = []
    for owner in _listed(writes):
        if not (arrays := arguments.arrays_in(owner, "writes")):
            raise ValueError(f"{NAME}: writes names {owner!r}, which holds no array")
        places += arrays
    return [*dict.fromkeys(places)]


def _trial(ours: Side, theirs: Side, rtol: float | None, atol: float | None) -> Trial:
    # The reference has to accept the example itself, so this error is not caught.
    usual = theirs.settle()
    if returns_nothing(usual) and not theirs.writes:
        raise AssertionError(f"{NAME}: the reference returns nothing to compare")
    with suppress(Exception):  # the example's own case reports it
        first = ours.settle()
        if ours.writes:
            match_writes(ours, first, theirs, usual)
    if theirs.writes:
        usual = theirs.run(theirs.arguments.values)
    return Trial(ours, theirs, usual, rtol, atol)


def _message(failure: Failure, smallest: Failure, arguments: Arguments) -> str:
    case = failure.case
    options = " or ".join(f'skip=["{kind}"]' for kind in case.kinds)
    advice = f" ({options} leaves such cases out)" if options else ""
    advice += "; axes= says which lengths may change" * ("sizes" in case.kinds)
    code = arguments.source(case.inputs(smallest.values))
    lines = f"fails on {case.label}{advice}", smallest.problem, "Smallest failing input:", code
    return f"{NAME}: " + "\n".join(lines)


def _outcomes(
    trial: Trial, cases: Cases, skip: Collection[str], compiles: bool
) -> Iterator[tuple[Case, Failure | str | None]]:
    """Each case with its failure, or the reason why it was skipped."""
    seen = set()
    for case in cases.all(compiles):
        if case.label in seen or not case.label:
            continue
        seen.add(case.label)
        unwanted = [f'skip=["{kind}"]' for kind in case.kinds if kind in skip]
        try:
            reason = unwanted[0] if unwanted else case.left_out
            yield case, reason or trial.failure(case, cases.values(case))
        except (Skip, OutOfRange) as why:
            yield case, str(why)


def assert_equivalent(
    candidate: Checked,
    reference: Checked,
    inputs: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    axes: Sequence[Any] | Mapping[int | str, Any] | None = None,
    writes: Collection[int | str] = (),
    *,
    skip: Collection[str] = (),
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
) -> Report:
    """Fail unless two functions agree on an example and on awkward cases derived from it.

    Both are called as `f(*inputs, **kwargs)`. `axes=["n d", "n"]` says which axes change
    together, in place of what the reference shows. `writes` gives the positions or keywords of the
    inputs that the candidate writes on purpose.

    `skip` names kinds of case to leave out: "layouts", "sizes", "long", "empty", "nan", "inf",
    "large", "tiny", "negative", "spikes", "ties", "integers", "masks", "indices". A case that the
    reference rejects is left out too. A failure ends with the smallest failing input that was
    found, as code. A pass returns the cases that were `run` and `skipped`.
    """
    __tracebackhide__ = True
    check_tolerances(NAME, rtol=rtol, atol=atol)
    skip = _listed(skip)
    if unknown := [kind for kind in skip if kind not in KINDS]:
        raise ValueError(f"{NAME}: cannot skip {unknown[0]!r}; choose from {', '.join(KINDS)}")
    arguments = Arguments(NAME, inputs, kwargs)
    values, written = arguments.values, _written(arguments, writes)
    declared = None if axes is None else axis_names.declared(arguments, axes)

    with Compilations() as compilations:
        ours, theirs = (Side(f, arguments, written, compilations) for f in (candidate, reference))
        trial = _trial(ours, theirs, rtol, atol)
        compiles = ours.compiles or theirs.compiles
        example = trial.example
        report, links = Report(), []
        if "sizes" in skip:
            report.skipped.append(Skipped("other shapes", 'skip=["sizes"]'))
        else:
            linker = Linker(example, trial.probe)
            links = linker.completed(*declared) if declared else linker.inferred()
            if fixed := linker.fixed(links, arguments.names):
                report.skipped.append(Skipped(f"other lengths of {fixed}", "the length is fixed"))
        changes = Changes(values, example.domains, arguments.names).all()
        scaling = Scaling(example, links, trial.probe, trial.cost)
        cases = Cases(example, changes, scaling, arguments.names, written, seed)
        for case, outcome in _outcomes(trial, cases, skip, compiles):
            if isinstance(outcome, Failure):
                smallest = shrunk(outcome, trial, links, compiles)
                raise AssertionError(_message(outcome, smallest, arguments)) from smallest.error
            if outcome:
                report.skipped.append(Skipped(case.label, outcome))
            else:
                report.run.append(case.label)

    if not trial.compared_finite:
        raise AssertionError(
            f"{NAME}: nothing finite was compared: the reference's results are empty, NaN or "
            "infinite in every case"
        )
    if eager := sum(reason == RAN_EAGERLY for _, reason in report.skipped):
        message = f"{NAME}: {eager} cases were not compiled: torch.compile ran them eagerly"
        warnings.warn(message, stacklevel=2)
    if compilations.unwatched:
        message = f"{NAME}: cannot tell with this PyTorch whether every case ran compiled"
        warnings.warn(message, stacklevel=2)
    return report
