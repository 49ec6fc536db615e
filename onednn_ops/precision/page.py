"""An audit as one HTML page that needs no network. Every text enters it escaped."""

import html
import json
import math
from collections.abc import Callable, Iterable, Sequence
from importlib import resources
from string import Template
from typing import Any, NamedTuple

from onednn_ops.base import output
from onednn_ops.precision import plots, text
from onednn_ops.precision.decisions import Decision, Judged, standing
from onednn_ops.precision.evidence import Estimate
from onednn_ops.precision.formats import Format
from onednn_ops.precision.logits import Accuracy
from onednn_ops.precision.nonfinite import Nonfinite
from onednn_ops.precision.plots import escaped
from onednn_ops.precision.scores import Metric
from onednn_ops.precision.survey import Step

MOST_FLIPS = 200  # that are listed; the JSON has all
_MOODS = {"too few samples": "unsure", "do not ship": "bad"}
_UNITS: dict[str, Callable[[float], object]] = {"seconds": output.duration, "bytes": output.size}
_STEP_COLUMNS = {"#": "d", "step": "", "op": "", "precision": "", "effect": ".2e", "own": ".2e"}
_STEP_COLUMNS |= {"accumulated": ".2e", "min": ".3g", "max": ".3g"}
_STEP_LEGEND = (
    '<p class="legend note"><span><b class="accumulated">&#9473;</b> accumulated so far</span> '
    '<span><b class="own">&#9679;</b> the step\'s own rounding</span> '
    '<span><b class="effect">&#9679;</b> its effect on the output</span></p>'
)


class Details(NamedTuple):
    """What only a report on one precision has."""

    outputs: Sequence[Sequence[Any]]
    steps: Sequence[Step]
    ranked: bool
    nonfinite: Nonfinite | None
    saturated: Sequence[tuple[str, float]]


def render(
    title: str,
    decision: Decision,
    remarks: Sequence[str],
    formats: Sequence[Format],
    judged: Judged,
    metric: Metric,
    details: Details | None,
) -> str:
    words, *reasons = decision.lines()
    sections = [_section("Evidence", *map(_paragraph, remarks))] if remarks else []
    sections.append(_formats(formats, judged, metric, decision))
    if accuracy := next(f.accuracy for f in formats if f.precision == decision.precision):
        sections.append(_flips(accuracy, decision.precision))
    if decision.code:
        sections.append(_section("In PyTorch", f"<pre>{html.escape(decision.code)}</pre>"))
    sections += _details(details) if details else ()
    template = resources.files("onednn_ops.precision").joinpath("page.html").read_text("utf-8")
    return Template(template).substitute(
        title=escaped(title),
        mood=_MOODS.get(decision.verdict, ""),
        decision=escaped(words),
        reasons="".join(map(_paragraph, reasons)),
        sections="\n".join(sections),
    )


def _section(heading: str, *parts: str) -> str:
    return f"<h2>{escaped(heading)}</h2>{''.join(parts)}"


def _paragraph(line: str, kind: str = "") -> str:
    return f'<p class="{kind}">{escaped(line)}</p>'


def _formats(formats: Sequence[Format], judged: Judged, metric: Metric, decision: Decision) -> str:
    chosen = decision.precision
    columns = {"mode": "", "budget": "", "latency": "seconds", "arithmetic": "", "weights": "bytes"}
    columns |= dict.fromkeys(text.estimates_of(formats[0]), "estimate")
    rows = [
        [f.precision, standing(judged[f.precision]), f.seconds, f.arithmetic, f.format_bytes,
         *text.estimates_of(f).values()]
        for f in formats
    ]  # fmt: skip
    rows[0][1] = "reference"
    about = (
        f"Upwards is the {judged[chosen][0].meaning}, with its interval. Grey formats miss a "
        "budget. A hollow latency is emulated: values are widened and computed in fp32, so "
        "hardware that has the format may be faster."
    )
    if decision.findings != judged[chosen]:
        about += " These figures are from before the decision's steps were kept in fp32."
    plot, table = plots.trade_offs(formats, judged, chosen), _table("modes", columns, rows)
    legend = text.legend(formats, metric)
    return _section("Formats", _paragraph(about, "note"), plot, table, _paragraph(legend, "note"))


def _flips(accuracy: Accuracy, mode: str) -> str:
    rows = [
        (f.feed, list(f.index), f.label, f.fp32, f.rounded) for f in accuracy.flips[:MOST_FLIPS]
    ]
    about = text.on_flips(accuracy)
    if len(rows) < len(accuracy.flips):
        about += f". The first {MOST_FLIPS} follow"
    table = _table("flips", {"feed": "d", "row": "", "label": "d", "fp32": "d", mode: "d"}, rows)
    return _section(f"Examples that flipped in {mode}", _paragraph(f"{about}.", "note"), table)


def _details(details: Details) -> list[str]:
    outputs = {"output": "", "relative L2": ".2e", "max error": ".2e", "cosine": ".6f"}
    if any(row[-1] is not None for row in details.outputs):
        outputs |= {"KL": ".2e", "top-1": ".2%"}
    steps = [
        (n.index, n.name, n.op, n.precision, n.effect, n.own_error, n.accumulated_error,
         n.low, n.high)
        for n in details.steps
    ]  # fmt: skip
    order = "The most harmful come first. Click a heading to sort."
    return [
        _section("Outputs against fp32", _table("outputs", outputs, details.outputs)),
        _section(
            "Error along the model",
            _STEP_LEGEND,
            plots.along_the_model(details.steps, details.nonfinite),
        ),
        _section(
            "Steps",
            _paragraph(order if details.ranked else text.UNRANKED, "note"),
            _table("steps", _STEP_COLUMNS, steps),
        ),
        _section(
            "Saturated constants",
            _table("saturated", {"read by": "", "value": ".8g"}, details.saturated),
        ),
    ]


def _table(name: str, formats: dict[str, str], rows: Iterable[Sequence[Any]]) -> str:
    """`formats` has each column's heading, and its format if it holds numbers."""
    body = "\n".join(
        f'<tr id="{name}-{i}">{"".join(map(_cell, row, formats.values()))}</tr>'
        for i, row in enumerate(rows)
    )
    if not body:
        return f'<p id="{name}" class="note">None.</p>'
    head = "".join(
        f'<th class="{"number" if spec else "text"}"><button>{heading}</button></th>'
        for heading, spec in formats.items()
    )
    table = f'<table id="{name}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
    return f'<div class="scroll">{table}</div>'


def _cell(value: Any, spec: str) -> str:
    if not spec:
        return f'<td class="text">{escaped(value)}</td>'
    if isinstance(value, Estimate):
        shown = f'{value.show(value.value)}<br><span class="note">{text.bracketed(value)}</span>'
        value = value.value
    elif spec in _UNITS:
        shown = str(_UNITS[spec](value))
    else:
        shown = "-" if value is None else format(value, spec) if value else "0"
    key = -math.inf if value is None else math.inf if math.isnan(value) else float(value)
    return f'<td class="number" data-value="{json.dumps(key)}">{shown}</td>'
