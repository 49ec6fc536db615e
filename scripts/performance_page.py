"""Rewrites the tables in docs/performance.md from the output of `onednn-ops bench --json`."""

import json
import sys
from pathlib import Path

from onednn_ops.cli.bench.suites import SUITES

PAGE = Path(__file__).parents[1] / "docs/performance.md"
MARK = "<!-- scripts/performance_page.py writes what follows -->"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def section(suite: dict) -> list[str]:
    sides = list(dict.fromkeys(side for row in suite["rows"] for side in row["seconds"]))
    lines = [f"### {suite['name']}: {SUITES[suite['name']].summary}", ""]
    lines += [f"| Case | {' | '.join(sides)} | Speedup | Spread |", "|---" * (len(sides) + 3) + "|"]
    for row in suite["rows"]:
        times = " | ".join(duration(row["seconds"].get(side)) for side in sides)
        low, high = row["speedup_range"]
        lines.append(f"| {row['name']} | {times} | {row['speedup']:.2f} | {low:.2f}-{high:.2f} |")
    return [*lines, ""]


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    tables = [line for suite in results["suites"] for line in section(suite)]
    PAGE.write_text("\n".join([PAGE.read_text().partition(MARK)[0] + MARK, "", *tables]))
