"""Rewrites docs/performance.md's tables and the chart from `onednn-ops bench --json`."""

import json
import re
import sys
from html import escape
from pathlib import Path

from onednn_ops.base.files import replacing

PAGE = Path(__file__).parents[1] / "docs/performance.md"
MARK = "<!-- scripts/performance_page.py writes what follows -->"
COLOURS = {"onednn_ops": "#1667c9", "onnxruntime": "#8793a3", "OpenVINO": "#c9ced6"}
MOST_ROWS = 8  # a longer table is cut down to the rows that inform a choice
SUMMED_UP = {"npbench", "npbench-first", "routes"}  # in the page's own words, with no table
WIDTH, LEFT, LONGEST, BAR, TOP = 760, 190, 490, 13, 62


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if abs(seconds) >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if abs(seconds) >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def cells(row: dict, sides: list[str]) -> dict[str, str]:
    share, peaks = row["share_of_limit"], row["peak_bytes"]
    notes = [f"{side} failed" for side in row["errors"]]
    notes += [f"{side} not installed" for side in row["missing"]]
    notes += [row["remark"]] if row.get("remark") else []
    notes += [] if row.get("counts", True) else ["no target"]
    rates = {side: f"{1 / seconds:.1f}" for side, seconds in row["seconds"].items() if seconds}
    return {
        "Case": row["name"],
        **{side: duration(row["seconds"].get(side)) for side in sides},
        **{f"{s}, {row['unit']}/s": rates.get(s, "") for s in sides if row.get("unit")},
        "Speedup": f"{row['speedup']:.2f}" if row["speedup"] else "",
        "Spread": "{:.2f}-{:.2f}".format(*row["speedup_range"]) if row["speedup_range"] else "",
        "Share of limit": f"{share:.0%} of {'FMA' if row['flops'] else 'memory'}" if share else "",
        **{f"Peak, {s}": f"{peaks[s] / 1e6:.0f} MB" if s in peaks else "" for s in sides},
        "Note": ", ".join(notes),
    }


def kind_of(row: dict) -> str:
    """Its name without its sizes."""
    return re.sub(r"(?<!\w)\d[\dx]*", "", row["name"])


def informative(rows: list[dict]) -> list[dict]:
    """Each row that we lose or that has a note, the worst win of each kind, and the best win."""
    if len(rows) <= MOST_ROWS:
        return rows
    kept = [row for row in rows if (row["speedup"] or 0) < 1 or row["errors"] or row.get("remark")]
    won = sorted((row for row in rows if row not in kept), key=lambda row: -row["speedup"])
    kept += {kind_of(row): row for row in won}.values()
    return [row for row in rows if row in kept or row in won[:1]]


def left_out(rows: list[dict], shown: list[dict]) -> list[str]:
    speedups = [row["speedup"] for row in rows if row not in shown]
    if not speedups:
        return []
    span = f"{min(speedups):.2f} to {max(speedups):.2f}"
    return [f"Not shown: {len(speedups)} of {len(rows)} rows, with speedups of {span}.", ""]


def section(suite: dict) -> list[str]:
    sides = list(dict.fromkeys(side for row in suite["rows"] for side in row["seconds"]))
    shown = informative(suite["rows"])
    rows = [cells(row, sides) for row in shown]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    header, *body = (
        f"| {' | '.join(line)} |" for line in [columns, *([r[c] for c in columns] for r in rows)]
    )
    title = f"### {suite['name']}: {suite['summary']}"
    return [
        title,
        "",
        header,
        "|---" * len(columns) + "|",
        *body,
        "",
        *left_out(suite["rows"], shown),
    ]


def tables(runs: list[dict]) -> list[str]:
    """Of suites that several runs have, the last run's is shown."""
    limits, threads = runs[-1]["limits"], runs[-1]["machine"]["threads"]
    copies = " and ".join(
        f"{copy['bytes_per_second'] / 1e9:.0f} GB/s over {copy['bytes_moved'] >> 20} MiB"
        for copy in limits["copy"]
    )
    suites = {suite["name"]: suite for run in runs for suite in run["suites"]}
    return [
        f"At a thread count of {threads}: FMA {limits['peak_flops'] / 1e9:.0f} GFLOP/s; "
        f"copy {copies}.",
        "A row's [limit](cli.md#the-share-of-the-limit) is measured in its own rounds.",
        "A long table has every row that we lose, the worst win of each kind, and the best.",
        "",
        *(line for name in suites if name not in SUMMED_UP for line in section(suites[name])),
    ]


def text(x: float, y: float, words: str, extra: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {extra}>{escape(words)}</text>'


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR - 2}" fill="{colour}"/>'


def chart(rows: list[dict], hardware: str) -> str:
    """Each model's bars are scaled to its slowest side."""
    parts = [text(12, 22, f"Time for one fp32 run; shorter is better. {hardware}")]
    for i, (side, colour) in enumerate(COLOURS.items()):
        parts += [box(LEFT + 130 * i, 35, 22, colour), text(LEFT + 130 * i + 28, 45, side)]
    y = TOP
    for row in rows:
        parts.append(text(LEFT - 10, y + 1.8 * BAR, row["name"], 'text-anchor="end"'))
        for side, colour in COLOURS.items():
            seconds = row["seconds"][side]
            width = LONGEST * seconds / max(row["seconds"].values())
            label = text(LEFT + width + 6, y + BAR - 3, f"{seconds * 1e3:.3g} ms", 'font-size="11"')
            parts += [box(LEFT, y, width, colour), label]
            y += BAR
        y += 10
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" '
            'font-family="sans-serif" font-size="13" fill="#1c2128">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(f"usage: {sys.argv[0]} RESULTS.json [MORE.json ...]")
    runs = [json.loads(Path(name).read_text()) for name in sys.argv[1:]]
    lines = tables(runs)
    head = PAGE.read_text("utf-8").partition(MARK)[0]
    with replacing(PAGE) as page:
        page.write_text("\n".join([head + MARK, "", *lines]), "utf-8")
    found = {suite["name"]: suite["rows"] for run in runs for suite in run["suites"]}
    if rows := [*found.get("models", ()), *found.get("more-models", ())]:
        machine = runs[-1]["machine"]
        hardware = f"{machine['cpu']}, {machine['threads']} threads."
        with replacing(PAGE.with_name("models.svg")) as picture:
            picture.write_text(chart(rows, hardware), "utf-8")
