"""Whether to ship a precision, in words."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from onednn_ops.base import output
from onednn_ops.base.formats import SCHEMES
from onednn_ops.precision.formats import Format
from onednn_ops.precision.limits import Finding
from onednn_ops.precision.search import small_set
from onednn_ops.precision.subject import Progress

Verdict = Literal["ship", "ship with fp32 steps", "too few samples", "do not ship"]
Judged = Mapping[str, list[Finding]]  # by format
A_FEW = 3  # so many steps in fp32 are never too many, unless they are all there are
CLEARLY_FASTER = 0.8  # of the time
NAMED = 5  # steps in a sentence


class Decision(NamedTuple):
    verdict: Verdict
    precision: str  # the one to ship, or else the one that came nearest
    keep_fp32: list[str]
    words: str
    findings: list[Finding]  # with those steps in fp32
    notes: Sequence[str] = ()
    code: str | None = None  # that applies it to a PyTorch module

    def lines(self) -> list[str]:
        return [self.words, *map(str, self.findings), *self.notes]

    def __str__(self) -> str:
        said = "\n".join(map(output.printable, self.lines()))
        return f"{said}\n\n{self.code}" if self.code and self.keep_fp32 else said


def _met(findings: Sequence[Finding]) -> bool:
    return all(finding.is_met for finding in findings)


def _supported(findings: Sequence[Finding]) -> bool:
    return all(finding.is_supported for finding in findings)


def standing(findings: Sequence[Finding]) -> str:
    return "holds" if _supported(findings) else "too few samples" if _met(findings) else "misses"


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - NAMED} more" if len(names) > NAMED else ""
    return ", ".join(names[:NAMED]) + more


def _decision(
    mode: str, kept: Sequence[str], findings: list[Finding], why_not: str = ""
) -> Decision:
    mix = f"in {mode}" + f" with these steps in fp32: {_listed(kept)}" * bool(kept)
    if not _met(findings):
        return Decision("do not ship", mode, [*kept], f"Do not ship it {why_not}.", findings)
    if not _supported(findings):
        words = f"Do not ship it yet: the sample is too small to tell. So far it holds {mix}."
        return Decision("too few samples", mode, [*kept], words, findings)
    verdict: Verdict = "ship with fp32 steps" if kept else "ship"
    return Decision(verdict, mode, [*kept], f"Ship it {mix}.", findings)


def decide_steps(
    mode: str,
    kept: Sequence[str],
    suspects: Sequence[str],
    judge: Callable[[Sequence[str]], list[Finding]],
    progress: Progress,
) -> Decision:
    """`judge` measures the mix that has some steps in fp32 besides those that are `kept`."""
    as_it_is = judge(())
    if _met(as_it_is):
        return _decision(mode, kept, as_it_is)
    # With more than half of its steps in fp32, a model gains too little.
    affordable = suspects[: min(max(len(suspects) // 2, A_FEW), len(suspects) - 1)]
    for test in _supported, _met:
        if found := small_set(affordable, lambda names: test(judge(names)), progress):  # noqa: B023
            without = [f"Without those steps: {each}" for each in as_it_is if not each.is_met]
            return _decision(mode, [*kept, *found], judge(found))._replace(notes=without)
    most = f"{len(affordable)} most harmful of its {len(suspects)} rounded steps"
    even = f", even with the {most} in fp32" if affordable else ""
    return _decision(mode, kept, as_it_is, f"in {mode}: it misses the budget{even}")


def decide_format(formats: Sequence[Format], kept: Sequence[str], judged: Judged) -> Decision:
    """The narrowest that is shown to hold, and among equally narrow ones the most accurate.

    If none is shown to, the one that comes nearest.
    """
    fp32, *narrow = formats

    def strain(each: Format) -> float:
        return max(found.value / (found.budget or 1e-30) for found in judged[each.precision])

    by_width = sorted(narrow, key=lambda each: (SCHEMES[each.precision].bits, strain(each)))
    held = [each for each in by_width if _met(judged[each.precision])]
    shown = [each for each in held if _supported(judged[each.precision])]
    best = shown[0] if shown else min(held or narrow, key=strain)
    mode = best.precision
    why_not = f"in any of these formats: the nearest, {mode}, misses the budget"
    notes = [
        f"Its weights take {output.size(best.format_bytes)} and a feed "
        f"{output.duration(best.seconds)} ({best.arithmetic}), where fp32 takes "
        f"{output.size(fp32.format_bytes)} and {output.duration(fp32.seconds)}."
    ]
    fastest = min(shown, key=lambda each: each.seconds, default=best)
    if fastest.seconds < CLEARLY_FASTER * best.seconds:
        latency = f"{output.duration(fastest.seconds)} ({fastest.arithmetic})"
        notes.append(f"For speed, {fastest.precision} holds too, and a feed takes {latency}.")
    if held and held[0] is not best:
        notes.append(f"{held[0].precision} may hold too, but the sample is too small to show it.")
    if not held:
        notes.append(f"An audit of {mode} alone looks for steps to keep in fp32.")
    return _decision(mode, kept, judged[mode], why_not)._replace(notes=notes)
