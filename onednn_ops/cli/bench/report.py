"""A suite's measurements as text."""

from collections.abc import Sequence

from onednn_ops.cli.bench.case import OURS, Suite
from onednn_ops.cli.bench.measure import Row, Verdict, judge
from onednn_ops.cli.output import table

_MEASURES = {
    "mean_speedup": "geometric mean",
    "floor_speedup": "slowest row",
    "extra_seconds": "largest extra time",
}


def _duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    scale, unit = (1e6, "us") if abs(seconds) < 1e-3 else (1e3, "ms")
    value = seconds * scale
    return f"{value:.{2 if abs(value) < 10 else 1 if abs(value) < 100 else 0}f} {unit}"


def _speedup(ratio: float | None) -> str | None:
    return None if ratio is None else f"{ratio:.2f}x"


def _rate(row: Row) -> str | None:
    work, unit = (row.flops, "GFLOP/s") if row.flops else (row.bytes_moved, "GB/s")
    seconds = row.seconds.get(OURS.name)
    return f"{work / seconds / 1e9:.1f} {unit}" if work and seconds else None


def _cells(row: Row, sides: Sequence[str]) -> dict[str, str | None]:
    return {
        "case": row.name,
        **{side: _duration(row.seconds.get(side)) for side in sides},
        "speedup": _speedup(row.speedup),
        "spread": "{:.2f}-{:.2f}".format(*row.speedup_range) if row.speedup_range else None,
        "our rate": _rate(row),
        "backend": ", ".join(route["backend"] for route in row.routes) or None,
        "kernel": ", ".join(route["kernel"] for route in row.routes) or None,
    }


def _verdict(verdict: Verdict) -> str:
    show, bound = (_duration, "most") if verdict.measure == "extra_seconds" else (_speedup, "least")
    value = show(verdict.value) or "not measured"
    outcome = "met" if verdict.met else "MISSED"
    return (
        f"{_MEASURES[verdict.measure]} {value}, target at {bound} {show(verdict.target)}: {outcome}"
    )


def describe(suite: Suite, rows: Sequence[Row]) -> str:
    sides = dict.fromkeys(side.name for case in suite.cases for side in case.sides)
    cells = [_cells(row, list(sides)) for row in rows]
    headers = [header for header in cells[0] if any(line[header] for line in cells)]
    part = f" ({len(rows)} of {len(suite.cases)} rows)" if len(rows) < len(suite.cases) else ""
    return "\n".join(
        [
            f"{suite.name}: {suite.summary}{part}",
            table(headers, [[line[header] for header in headers] for line in cells]),
            *(
                f"FAILED {row.name}, {side}: {why}"
                for row in rows
                for side, why in row.errors.items()
            ),
            *map(_verdict, judge(suite, rows)),
        ]
    )
