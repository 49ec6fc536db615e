"""The page's plots, as SVG. Errors are on a log scale."""

import html
import math
from collections.abc import Callable, Iterable, Sequence

from onednn_ops.base import output
from onednn_ops.precision.decisions import Judged, standing
from onednn_ops.precision.evidence import Estimate
from onednn_ops.precision.formats import Format
from onednn_ops.precision.nonfinite import Nonfinite
from onednn_ops.precision.survey import Step

_WIDTH, _LEFT, _RIGHT, _TOP = 1080, 48, 1068, 10
_DECADES = 8  # at most; smaller errors lie on the bottom line
_LINE = 15  # the height of a label


def escaped(value: object) -> str:
    return html.escape(output.printable(str(value)))


def _label(x: float, y: float, anchor: str, text: object, kind: str = "") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f'<text class="{kind}" {place}>{escaped(text)}</text>'


def _svg(height: int, about: str, parts: Iterable[str]) -> str:
    head = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{about}">'
    return f'<div class="scroll">{head}{"".join(parts)}</svg></div>'


class _Errors:
    """The vertical axis."""

    def __init__(self, errors: Iterable[float], bottom: int) -> None:
        powers = [math.log10(error) for error in errors if 0 < error < math.inf] or [-3.0]
        self._high, self._bottom = math.floor(max(powers)) + 1, bottom
        self._low = max(math.floor(min(powers)), self._high - _DECADES)

    def __call__(self, error: float) -> float:
        power = min(max(math.log10(error), self._low), self._high) if error > 0 else self._low
        share = (self._high - power) / (self._high - self._low)
        return round(_TOP + share * (self._bottom - _TOP), 1)

    def grid(self, *spans: tuple[int, int]) -> list[str]:
        parts = []
        for power in range(self._low, self._high + 1):
            y = self(10.0**power)
            parts += [f'<path class="grid" d="M{left} {y}H{right}"/>' for left, right in spans]
            parts.append(_label(_LEFT - 8, y + 4, "end", f"1e{power}"))
        return parts


def along_the_model(steps: Sequence[Step], nonfinite: Nonfinite | None) -> str:
    bottom, in_order = 210, sorted(enumerate(steps), key=lambda ranked: ranked[1].index)
    y = _Errors((e for n in steps for e in (n.accumulated_error, n.own_error, n.effect)), bottom)
    pitch = (_RIGHT - _LEFT) / max(len(steps), 1)
    parts = [_label((_LEFT + _RIGHT) / 2, bottom + 36, "middle", "step, in the order of the model")]
    parts += y.grid((_LEFT, _RIGHT))
    points = []
    for place, (rank, node) in enumerate(in_order):
        x = round(_LEFT + (place + 0.5) * pitch, 1)
        points.append(f"{x},{y(node.accumulated_error)}")
        if place % math.ceil(len(steps) / 12) == 0:
            parts.append(_label(x, bottom + 17, "middle", node.index))
        if nonfinite and nonfinite.name == node.name:
            parts.append(f'<path class="nonfinite" d="M{x} {_TOP}V{bottom}"/>')
        dots = "".join(
            f'<circle class="{kind}" cx="{x}" cy="{y(error)}" r="3"/>'
            for kind, error in (("own", node.own_error), ("effect", node.effect))
            if error
        )
        about = f"{node.name} ({node.op}): effect {node.effect:.2e}, own {node.own_error:.2e}"
        parts.append(
            f'<a href="#steps-{rank}" tabindex="-1"><title>{escaped(about)}</title>{dots}'
            f'<rect x="{x - pitch / 2:.1f}" y="{_TOP}" '
            f'width="{pitch:.2f}" height="{bottom - _TOP}"/></a>'
        )
    line = f'<polyline class="accumulated" points="{" ".join(points)}"/>'
    return _svg(bottom + 40, "Error along the model", [line, *parts])


class _Across:
    """A horizontal axis from 0."""

    def __init__(self, values: Iterable[float], left: int, right: int) -> None:
        self.span, most = (left, right), max(values) or 1
        unit = 10 ** math.floor(math.log10(most / 4))
        step = next(unit * n for n in (1, 2, 5, 10) if most / (unit * n) <= 5)
        self._ticks = [i * step for i in range(math.floor(most / step) + 2)]

    def __call__(self, value: float) -> float:
        left, right = self.span
        return round(left + (right - left) * value / self._ticks[-1], 1)

    def labels(self, y: int, title: str, show: Callable[[float], object]) -> list[str]:
        ticks = [_label(self(t), y + 17, "middle", show(t) if t else 0) for t in self._ticks]
        return [*ticks, _label(sum(self.span) / 2, y + 36, "middle", title)]

    def line(self, kind: str, y: float) -> str:
        return f'<path class="{kind}" d="M{self.span[0]} {y}H{self.span[1]}"/>'


def _apart(heights: Sequence[float], lowest: float) -> list[float]:
    """Labels as near these rising heights as they can be, without overlapping."""
    spread: list[float] = []
    for y in heights:
        spread.append(min(y, spread[-1] - _LINE if spread else lowest))
    return [max(y, _TOP + (len(spread) - 1 - i) * _LINE) for i, y in enumerate(spread)]


def trade_offs(formats: Sequence[Format], judged: Judged, chosen: str) -> str:
    """Each format's error, against its memory on the left and its latency on the right."""
    bottom, budget = 270, judged[chosen][0].budget
    errors = {mode: findings[0].estimate for mode, findings in judged.items()}
    shown = [budget, *(x for e in errors.values() for x in (e.value, e.high))]
    y, zero = _Errors(shown, bottom - 30), bottom - 8
    memory = _Across((each.format_bytes for each in formats), _LEFT, 460)
    latency = _Across((each.seconds for each in formats), 630, _RIGHT - 24)
    inner, outer = memory.span[1], latency.span[0]

    def height(error: float) -> float:
        return y(error) if error > 0 else zero

    def mark(x: float, error: Estimate, style: str = "") -> str:
        return (
            f'<path class="interval" d="M{x} {height(error.low)}V{height(error.high)}"/>'
            f'<circle class="{style}" cx="{x}" cy="{height(error.value)}" r="4.5"/>'
        )

    parts = [*y.grid(memory.span, latency.span), _label(_LEFT - 8, zero + 4, "end", 0)]
    parts += memory.labels(bottom, "memory for weights", output.size)
    parts += latency.labels(bottom, "latency of a feed", output.duration)
    for axis in memory, latency:
        parts += axis.line("grid", zero), axis.line("budget", height(budget))
    parts.append(_label(inner, height(budget) - 5, "end", "budget"))
    rising = sorted(formats, key=lambda each: errors[each.precision].value)
    levels = [height(errors[each.precision].value) for each in rising]
    for each, level, at in zip(rising, levels, _apart(levels, bottom), strict=True):
        mode, size, time = each.precision, memory(each.format_bytes), latency(each.seconds)
        kind = "own" if standing(judged[mode]) == "misses" else "accumulated"
        costs = output.size(each.format_bytes), output.duration(each.seconds), each.arithmetic
        about = f"{mode}: {errors[mode]}; {', '.join(map(str, costs))}"
        leads = f"M{size} {level}H{inner}l33 {at - level}M{time} {level}H{outer}l-33 {at - level}"
        parts.append(
            f'<g class="{"effect" if mode == chosen else kind}"><title>{escaped(about)}</title>'
            f'<path class="lead" d="{leads}"/>{mark(size, errors[mode])}'
            f"{mark(time, errors[mode], each.arithmetic)}"
            f"{_label((inner + outer) / 2, at + 4, 'middle', mode, 'name')}</g>"
        )
    return _svg(bottom + 44, "Error against memory and latency", parts)
