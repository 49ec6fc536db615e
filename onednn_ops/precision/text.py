"""An audit's figures as lines of text, and as JSON."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from onednn_ops.base import output
from onednn_ops.precision.evidence import FEWEST_PIECES, Estimate
from onednn_ops.precision.formats import Format
from onednn_ops.precision.limits import Finding
from onednn_ops.precision.logits import Accuracy
from onednn_ops.precision.scores import KL, TOP1, Measure, Metric, Score, meaning_of
from onednn_ops.precision.subject import HOW_TO_NAME, Subject
from onednn_ops.precision.survey import Step

SHOWN = 5  # rows of any long list
UNRANKED = "No step is ranked: rounding any one of them alone has no effect on the error."


def _verdict(mode: str, metric: Metric, score: Score) -> list[str]:
    estimate = score.estimate(metric)
    if math.isinf(score.error):
        how = "an output changes shape, or has new NaN or infinities"
        return [f"{mode}: breaks the model: {how} (from {estimate.count})"]
    measure = metric.meaning if isinstance(metric, Measure) else "by your metric"
    if not math.isclose(score.error, estimate.value):
        measure += f", at worst; {estimate.value:.3g} on average"
    spread = f"95% interval {estimate.low:.3g} to {estimate.high:.3g}, from {estimate.count}"
    lines = [f"{mode}: error {score.error:.3g} against fp32 ({measure}; {spread})"]
    if estimate.count.pieces < FEWEST_PIECES:
        lines.append(
            f"The sample is too small to support a budget for that: it is {estimate.count}."
        )
    return lines


def summary(mode: str, subject: Subject, score: Score, accuracy: Accuracy | None) -> list[str]:
    lines = _verdict(mode, subject.metric, score)
    for i, name in enumerate(subject.model.output_names):
        difference = score.differences[i]
        lines.append(
            f"{name}: relative L2 {difference.relative_l2:.3g}, "
            f"largest error {difference.largest:.3g}, cosine {difference.cosine:.6f}"
        )
        if i in score.agreements and (changed := score.estimate(TOP1, [i])).count.samples:
            lines.append(f"{name}: KL {score.estimate(KL, [i])}")
            lines.append(f"{name}: top-1 agreement {changed.complement()}")
    return [*lines, *on_logits(subject), *(_on_accuracy(mode, accuracy) if accuracy else ())]


def on_logits(subject: Subject) -> list[str]:
    if not subject.guessed:
        return []
    if not subject.logits:
        return [f"No output looks like logits. For KL and top-1 agreement, {HOW_TO_NAME}."]
    name = subject.model.output_names[subject.logits[0]]
    return [f"{name} is taken as logits, by its shape and place. If others are, {HOW_TO_NAME}."]


def on_flips(accuracy: Accuracy) -> str:
    return (
        f"{len(accuracy.flips)} flipped: {accuracy.lost} from right to wrong, "
        f"and {accuracy.gained} from wrong to right"
    )


def _on_accuracy(mode: str, accuracy: Accuracy) -> list[str]:
    flips = accuracy.flips
    lines = [f"accuracy in fp32: {accuracy.fp32}", f"accuracy in {mode}: {accuracy.rounded}"]
    lines.append(on_flips(accuracy))
    for feed, index, label, old, new in flips[:SHOWN]:
        lines.append(f"flipped: feed {feed}, row {list(index)}: from {old} to {new}, label {label}")
    return lines + [f"flipped: {len(flips) - SHOWN} more"] * (len(flips) > SHOWN)


def on_saturated(saturated: Sequence[tuple[str, float]]) -> list[str]:
    more = [f"saturated: constants in {len(saturated) - SHOWN} more nodes"]
    lines = [f"saturated: {value:.8g} in {name}" for name, value in saturated[:SHOWN]]
    return lines + more * (len(saturated) > SHOWN)


def on_steps(steps: Sequence[Step], ranked: bool) -> list[str]:
    if not ranked:
        return [UNRANKED] if steps else []
    rows = [
        [
            *(f"{e:.2e}" for e in (step.effect, step.own_error, step.accumulated_error)),
            f"{step.low:.3g} to {step.high:.3g}",
            step.op,
            output.printable(step.name),
        ]
        for step in steps[:SHOWN]
        if step.effect
    ]
    return output.table(["effect", "own", "so far", "range", "op", "step"], rows).splitlines()


def estimates_of(each: Format) -> dict[str, Estimate]:
    """By the heading of their columns."""
    accuracy = each.accuracy and each.accuracy.rounded
    found = {"error": each.estimate, "KL": each.kl, "top-1 agreement": each.top1}
    return {key: x for key, x in (found | {"accuracy": accuracy}).items() if x}


def legend(formats: Sequence[Format], metric: Metric) -> str:
    counts = {str(x.count): None for x in estimates_of(formats[0]).values()}
    return (
        "The weights are those of products and convolutions. "
        f"The error is the {meaning_of(metric)}, over all feeds. "
        f"In brackets are 95% intervals, from {' and '.join(counts)}."
    )


def bracketed(x: Estimate) -> str:
    return f"[{x.span()}]" if x.value or x.is_share else ""


def table_of(formats: Sequence[Format], metric: Metric) -> str:
    rows = [
        [
            each.precision,
            output.duration(each.seconds),
            each.arithmetic,
            output.size(each.format_bytes),
            *(f"{x.show(x.value)} {bracketed(x)}" for x in estimates_of(each).values()),
        ]
        for each in formats
    ]
    headings = ["mode", "latency", "", "weights", *estimates_of(formats[0])]
    return f"{output.table(headings, rows)}\n{legend(formats, metric)}"


def plain(value: Any) -> Any:
    """As JSON has it, with None for what is not finite."""
    if isinstance(value, Estimate):
        value = value.to_json()
    elif isinstance(value, Finding):
        value = {
            "measure": value.meaning,
            "budget": value.budget,
            "value": value.value,
            "estimate": value.estimate,
            "met": value.is_met,
            "supported": value.is_supported,
        }
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value
