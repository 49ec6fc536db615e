"""An audit as one HTML page that needs no network. Every text enters it through `_text`."""

import html
import json
import math
from collections.abc import Iterable, Sequence
from importlib import resources
from string import Template
from typing import Any

from onednn_ops.precision.report import Report

_WIDTH, _HEIGHT = 1080, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 1068, 10, 210  # of the plot inside its axes
_DECADES = 8  # at most; smaller errors lie on the bottom line


def printable(text: str) -> str:
    """With control characters written out, so that a name cannot steer what displays it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def render(report: Report, title: str, notes: Sequence[str] = (), failed: bool = False) -> str:
    """`notes` follow the report's own verdict."""
    verdict = [str(report).partition("\n")[0], *notes]
    if report.nonfinite:
        name, cause = report.nonfinite
        verdict.append(f"The first NaN or infinity is at {name}: {cause}")
    outputs = {"output": "", "relative L2": ".2e", "max error": ".2e", "cosine": ".6f"}
    if any(output.kl is not None for output in report.outputs):
        outputs |= {"KL": ".2e", "top-1": ".1%"}
    modes = [(m.precision, m.seconds * 1e3, m.weight_bytes / 1e6, m.error) for m in report.modes]
    steps = [
        (n.index, n.name, n.op, n.precision, n.effect, n.own_error, n.accumulated_error,
         n.low, n.high)
        for n in report.nodes
    ]  # fmt: skip
    columns = {"#": "d", "step": "", "op": "", "precision": ""}
    columns |= {"effect": ".2e", "own": ".2e", "accumulated": ".2e", "min": ".3g", "max": ".3g"}
    template = resources.files("onednn_ops.precision").joinpath("page.html").read_text("utf-8")
    return Template(template).substitute(
        title=_text(title),
        mood="bad" if failed or not math.isfinite(report.error) else "",
        verdict="".join(f"<p>{_text(line)}</p>" for line in verdict),
        outputs=_table("outputs", outputs, report.outputs),
        modes=_table(
            "modes", {"mode": "", "ms": ".3f", "weights, MB": ".2f", "error": ".2e"}, modes
        ),
        plot=_plot(report),
        steps=_table("steps", columns, steps),
        saturated=_table("saturated", {"read by": "", "value": ".8g"}, report.saturated),
    )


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
        return f'<td class="text">{_text(value)}</td>'
    key = -math.inf if value is None else math.inf if math.isnan(value) else float(value)
    shown = "-" if value is None else format(value, spec) if value else "0"
    return f'<td class="number" data-value="{json.dumps(key)}">{shown}</td>'


def _plot(report: Report) -> str:
    """The errors on a log scale, with the steps in the model's order."""
    steps = sorted(enumerate(report.nodes), key=lambda ranked: ranked[1].index)
    errors = [e for n in report.nodes for e in (n.accumulated_error, n.own_error, n.effect)]
    powers = [math.log10(error) for error in errors if 0 < error < math.inf] or [-3.0]
    high = math.floor(max(powers)) + 1
    low = max(math.floor(min(powers)), high - _DECADES)
    pitch = (_RIGHT - _LEFT) / max(len(steps), 1)

    def height(power: float) -> float:
        return round(_TOP + (high - max(power, low)) / (high - low) * (_BOTTOM - _TOP), 1)

    def y(error: float) -> float:
        return height(low if error <= 0 else math.log10(error) if error < math.inf else high)

    def label(x: float, y: float, anchor: str, text: object) -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>'

    parts = [label((_LEFT + _RIGHT) / 2, _HEIGHT - 4, "middle", "step, in the order of the model")]
    for power in range(low, high + 1):
        parts.append(f'<path class="grid" d="M{_LEFT} {height(power)}H{_RIGHT}"/>')
        parts.append(label(_LEFT - 8, height(power) + 4, "end", f"1e{power}"))
    points = []
    for place, (rank, node) in enumerate(steps):
        x = round(_LEFT + (place + 0.5) * pitch, 1)
        points.append(f"{x},{y(node.accumulated_error)}")
        if place % math.ceil(len(steps) / 12) == 0:
            parts.append(label(x, _BOTTOM + 17, "middle", node.index))
        if report.nonfinite and report.nonfinite[0] == node.name:
            parts.append(f'<path class="nonfinite" d="M{x} {_TOP}V{_BOTTOM}"/>')
        dots = "".join(
            f'<circle class="{kind}" cx="{x}" cy="{y(error)}" r="3"/>'
            for kind, error in (("own", node.own_error), ("effect", node.effect))
            if error
        )
        about = f"{node.name} ({node.op}): effect {node.effect:.2e}, own {node.own_error:.2e}"
        parts.append(
            f'<a href="#steps-{rank}" tabindex="-1"><title>{_text(about)}</title>{dots}'
            f'<rect x="{x - pitch / 2:.1f}" y="{_TOP}" '
            f'width="{pitch:.2f}" height="{_BOTTOM - _TOP}"/></a>'
        )
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error along the model">'
        f'<polyline class="accumulated" points="{" ".join(points)}"/>{"".join(parts)}</svg>'
    )
