"""A suite's measurements as text."""

from collections.abc import Sequence

from onednn_ops.base.output import duration, table
from onednn_ops.bench.case import OURS, Suite
from onednn_ops.bench.measure import Row, Verdict, judge

_MOST_KERNELS = 3  # a whole model has too many to list


def _speedup(ratio: float | None) -> str | None:
    return None if ratio is None else f"{ratio:.2f}x"


_MEASURES = {
    "mean_speedup": ("geometric mean", "least", _speedup),
    "floor_speedup": ("slowest row", "least", _speedup),
    "extra_seconds": ("largest extra time", "most", duration),
    "most_seconds": ("longest time", "most", duration),
    "memory_ratio": ("largest peak memory over the peer's", "most", _speedup),
}


def _rate(row: Row) -> str | None:
    work, unit = (row.flops, "GFLOP/s") if row.flops else (row.bytes_moved, "GB/s")
    seconds = row.seconds.get(OURS.name)
    return f"{work / seconds / 1e9:.1f} {unit}" if work and seconds else None


def _cells(row: Row, sides: Sequence[str]) -> dict[str, str | None]:
    kernels = [route["kernel"] for route in row.routes]
    return {
        "case": row.name if row.counts else f"{row.name} (no target)",
        **{side: duration(row.seconds.get(side)) for side in sides},
        **{
            f"{side} {row.unit}/s": f"{1 / row.seconds[side]:.1f}" if side in row.seconds else None
            for side in (sides if row.unit else ())
        },
        "speedup": _speedup(row.speedup),
        "spread": "{:.2f}-{:.2f}".format(*row.speedup_range) if row.speedup_range else None,
        "our rate": _rate(row),
        "of limit": None if row.share_of_limit is None else f"{row.share_of_limit:.0%}",
        **{
            f"{side} peak": f"{row.peak_bytes[side] / 1e6:.0f} MB"
            if side in row.peak_bytes
            else None
            for side in sides
        },
        "backend": ", ".join(dict.fromkeys(route["backend"] for route in row.routes)) or None,
        "kernel": ", ".join(kernels) if 0 < len(kernels) <= _MOST_KERNELS else None,
        "note": row.remark,
        "not installed": ", ".join(row.missing) or None,
    }


def _verdict(verdict: Verdict) -> str:
    label, bound, show = _MEASURES[verdict.measure]
    value = show(verdict.value) or "not measured"
    outcome = "met" if verdict.met else "MISSED"
    return f"{label} {value}, target at {bound} {show(verdict.target)}: {outcome}"


def describe(suite: Suite, rows: Sequence[Row]) -> str:
    sides = dict.fromkeys(side.name for case in suite.cases for side in case.sides)
    cells = [_cells(row, list(sides)) for row in rows]
    headers = [header for header in cells[0] if any(line.get(header) for line in cells)]
    part = f" ({len(rows)} of {len(suite.cases)} rows)" if len(rows) < len(suite.cases) else ""
    return "\n".join(
        [
            f"{suite.name}: {suite.summary}{part}",
            table(headers, [[line.get(header) for header in headers] for line in cells]),
            *(
                f"FAILED {row.name}, {side}: {why}"
                for row in rows
                for side, why in row.errors.items()
            ),
            *map(_verdict, judge(suite, rows)),
        ]
    )
