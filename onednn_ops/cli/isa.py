"""Repeat the device checks at each instruction-set level, and compare the levels.

oneDNN and our kernels choose their level once, as they load, so each gets a process.
"""

import json
import os
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from onednn_ops.backends.machine import info
from onednn_ops.base import output
from onednn_ops.ops.catalogue import every_operator
from onednn_ops.testing import samples
from onednn_ops.testing.samples import STATUSES, Outcome

# ONEDNN_MAX_CPU_ISA's values, lowest first, and the CPU features that each needs.
LEVELS = {
    "SSE41": "sse4_1",
    "AVX": "avx",
    "AVX2": "avx2",
    "AVX2_VNNI": "avx_vnni",
    "AVX512_CORE": "avx512bw avx512dq avx512vl",
    "AVX512_CORE_VNNI": "avx512_vnni",
    "AVX512_CORE_BF16": "avx512_bf16",
    "AVX512_CORE_FP16": "avx512_fp16",
    "AVX512_CORE_AMX": "amx_bf16",
    "AVX512_CORE_AMX_FP16": "amx_fp16",
}
PORTABLE = ("SSE41", "AVX")


class Selection(NamedTuple):
    ops: Sequence[str]
    devices: Sequence[str]


class Run(NamedTuple):
    level: str
    onednn: str | None  # the level that oneDNN says it used
    kernels: str | None
    outcomes: list[Outcome]
    error: str | None = None  # why the process gave no outcomes


def levels(machine: dict[str, Any]) -> list[str]:
    features = set(machine["cpu_features"])
    found = [level for level, needs in LEVELS.items() if features >= set(needs.split())]
    if not machine["onednn"]:  # our own kernels have two forms only
        found = [level for level in found if level in ("SSE41", "AVX2")]
    return found or ["ALL"]


def run_at(level: str, chosen: Selection) -> Run:
    kernels = "portable" if level in PORTABLE else "avx2" if "AVX2" in level else "auto"
    done = subprocess.run(
        [sys.executable, "-m", __name__, ",".join(chosen.devices), *chosen.ops],
        env=dict(os.environ, ONEDNN_MAX_CPU_ISA=level, ONEDNN_OPS_KERNELS=kernels),
        capture_output=True,
        text=True,
    )
    # The report has a line to itself, since ONEDNN_VERBOSE writes to stdout too.
    reports = [line for line in done.stdout.splitlines() if line.startswith("[")]
    if done.returncode or not reports:
        last = done.stderr.strip().rpartition("\n")[2]
        error = f"the process ended with status {done.returncode}. {last}"
        return Run(level, None, None, [], error.strip())
    onednn, kernels, outcomes = json.loads(reports[-1])
    return Run(level, onednn, kernels, [Outcome(*fields) for fields in outcomes])


def differences(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """For each operator, device and level, the cases that differ from the highest level's."""
    finished = [run for run in runs if not run.error]
    pairs = defaultdict(list)
    for run in finished[:-1]:
        for own, top in zip(run.outcomes, finished[-1].outcomes, strict=True):
            pairs[own.op, own.device, run.level].append((own, top))
    rows = []
    for (op, device, level), cases in pairs.items():
        passed = [(own, top) for own, top in cases if own.status == top.status == "passed"]
        counts = {
            "verdicts": sum(own.status != top.status for own, top in cases),
            "bits": sum(own.digest != top.digest for own, top in cases),
            "kernels": sum(own.detail != top.detail for own, top in passed),
        }
        swaps = {(own.detail, top.detail) for own, top in passed if own.detail != top.detail}
        if any(counts.values()):
            row = {"op": op, "device": device, "level": level, "against": finished[-1].level}
            rows.append(row | {"cases": len(cases)} | counts | {"kernel_pairs": sorted(swaps)})
    return rows


def compare(chosen: Selection, as_json: bool) -> int:
    runs = [run_at(level, chosen) for level in output.progress(levels(info()), str)]
    totals = [
        {"level": run.level, "onednn": run.onednn, "kernels": run.kernels}
        | {status: sum(o.status == status for o in run.outcomes) for status in STATUSES}
        for run in runs
    ]
    failures = [(run.level, o) for run in runs for o in run.outcomes if o.status == "failed"]
    errors = {run.level: run.error for run in runs if run.error}
    rows = differences(runs)
    if as_json:
        listed = [{"level": level} | o._asdict() for level, o in failures]
        output.print_json(
            {"levels": totals, "differences": rows, "failures": listed, "errors": errors}
        )
    else:
        output.show(output.table([*totals[0]], [[*total.values()] for total in totals]))
        if len(errors) < len(runs):
            _print_differences(rows)
        _print_failures(failures, errors)
    return 1 if failures or errors else 0


def _print_differences(rows: list[dict[str, Any]]) -> None:
    changed = [row for row in rows if row["verdicts"] or row["bits"]]
    if changed:
        output.show(f"\nCases whose verdict, bits or kernel differ from {rows[0]['against']}'s:")
        columns = ["op", "device", "level", "cases", "verdicts", "bits", "kernels"]
        cells = [
            [*(row[c] for c in columns), *map(" for ".join, row["kernel_pairs"][:1] or [()])]
            for row in sorted(changed, key=lambda row: (row["op"], row["device"]))
        ]
        output.show(output.table([*columns, "such as"], cells))
    else:
        output.show("\nNo verdict and no bit differs between the levels.")
    if same := {row["op"] for row in rows} - {row["op"] for row in changed}:
        output.show(f"Other kernels, the same bits: {', '.join(sorted(same))}")


def _print_failures(failures: list[tuple[str, Outcome]], errors: dict[str, str]) -> None:
    counts = Counter((level, o.op, o.device) for level, o in failures)
    for level, o in failures:
        if count := counts.pop((level, o.op, o.device), 0):
            output.show(
                f"FAILED at {level}: {o.op} on {o.device}, {count} cases; "
                f"{o.dtype} {o.case}: {o.detail}"
            )
    for level, error in errors.items():
        output.show(f"FAILED at {level}: {error}")


if __name__ == "__main__":
    _machine = info()
    _devices = tuple(sys.argv[1].split(","))
    _ops = [every_operator()[name] for name in sys.argv[2:]]
    _outcomes = [outcome for op in _ops for outcome in samples.check(op, _devices)]
    _used = _machine["onednn"] and _machine["onednn"]["isa"]
    print("\n" + json.dumps([_used, _machine["kernels"], _outcomes]))
