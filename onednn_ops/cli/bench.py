"""`onednn-ops bench`: our speed beside that of the peers, and whether it meets its targets."""

import argparse
import sys
from dataclasses import asdict

import onednn_ops as dnn
from onednn_ops.base.output import print_json, progress, show
from onednn_ops.base.settings import DEVICES
from onednn_ops.bench.case import OURS, Case, Suite
from onednn_ops.bench.limits import Limits
from onednn_ops.bench.measure import INPUTS, Row, judge, measure
from onednn_ops.bench.processes import Workers
from onednn_ops.bench.report import describe
from onednn_ops.bench.suites import SUITES
from onednn_ops.bench.suites.whole_models import own_model
from onednn_ops.cli.info import machine

MIN_ROUNDS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"{', '.join(SUITES)}, or all (default: those that download no model)",
    )
    add("--model", metavar="PATH", help="time an ONNX file of your own")
    add("--inputs", metavar="X.npz", help="the inputs of --model (default: made up)")
    add("-k", "--filter", default="", metavar="TEXT", help="run only rows whose name has TEXT")
    add("--list", action="store_true", help="name the chosen rows without running them")
    add(
        "--rounds", type=int, default=MIN_ROUNDS, metavar="N", help="default and least: %(default)s"
    )
    add("--threads", type=int, metavar="N", help="for every side (default: as `info` shows)")
    add(
        "--device",
        choices=DEVICES,
        default="auto",
        help="where our operators run (default: %(default)s)",
    )
    add("--json", action="store_true", help="print JSON instead of tables")


def _choose(names: list[str], text: str) -> list[tuple[Suite, list[Case]]]:
    chosen = []
    usual = [name for name, suite in SUITES.items() if not suite.only_when_named]
    asked = [each for name in names for each in (SUITES if name == "all" else [name])]
    for name in dict.fromkeys(asked or usual):
        if name not in SUITES:
            raise ValueError(f"unknown suite {name!r}; choose from {', '.join(SUITES)}")
        cases = [case for case in SUITES[name].cases if text.lower() in case.name.lower()]
        if why := SUITES[name].why_empty:
            if name in names:
                raise ValueError(f"suite {name!r} has no rows: {why}")
        elif any(case.device == "onednn" for case in cases) and not dnn.info()["onednn"]:
            if name in names:
                raise ValueError(f"suite {name!r} needs oneDNN, which is not loaded")
            print(f"skipping suite {name!r}: oneDNN is not loaded", file=sys.stderr)
        elif cases:
            chosen.append((SUITES[name], cases))
    if not chosen:
        raise ValueError(f"no row of these suites has {text!r} in its name; --list shows all rows")
    return chosen


def run(args: argparse.Namespace) -> int:
    if args.rounds < MIN_ROUNDS:
        raise ValueError(f"--rounds must be at least {MIN_ROUNDS}, got {args.rounds}")
    if args.threads is not None:
        if args.threads < 1:
            raise ValueError(f"--threads must be at least 1, got {args.threads}")
        dnn.set_num_threads(args.threads)
    if args.model is None:
        if args.inputs is not None:
            raise ValueError(f"--inputs {args.inputs} needs --model")
        chosen = _choose(args.suites or (["all"] if args.list else []), args.filter)
    else:
        chosen = _choose(args.suites, args.filter) if args.suites else []
        own = own_model(args.model, args.inputs, announce=True)
        chosen.append((own, [*own.cases]))
    if args.list:
        names = {suite.name: [case.name for case in cases] for suite, cases in chosen}
        if args.json:
            print_json({"suites": names})
        else:
            show("\n".join(f"{suite}: {row}" for suite, rows in names.items() for row in rows))
        return 0

    facts = {**machine(), "device": args.device}
    limits = Limits()
    if not args.json:
        onednn = f"oneDNN {facts['onednn']['version']}" if facts["onednn"] else "no oneDNN"
        show(f"{facts['cpu']}; {onednn}; device {args.device}; threads {facts['threads']}")
        show(str(limits))
        show(f"Medians of {args.rounds} rounds; the spread is the lowest and highest speedup.")
    results: list[tuple[Suite, list[Row]]] = []
    with Workers(facts["threads"], args.device) as workers:
        for suite, cases in chosen:
            shown = progress(cases, lambda case: case.name)
            rows = [measure(workers, suite, case, args.rounds) for case in shown]
            results.append((suite, rows))
            if not args.json:
                show(f"\n{describe(suite, rows)}")
    if args.json:
        suites = [
            {
                "name": suite.name,
                "summary": suite.summary,
                "rows": [asdict(row) for row in rows],
                "targets": [asdict(verdict) for verdict in judge(suite, rows)],
            }
            for suite, rows in results
        ]
        print_json(
            {"machine": facts, "limits": limits.as_json(), "rounds": args.rounds, "suites": suites}
        )
    # A missed target is a finding about the machine; only a wrong or failed row of ours is a fault.
    failed = {side for _, rows in results for row in rows for side in row.errors}
    return 1 if OURS.name in failed else 2 if INPUTS in failed else 0
