"""`onednn-ops audit`: what bf16 does to an ONNX model, and what to keep in fp32."""

import argparse
import math
import os
import shlex
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import Any

from onednn_ops.base import output
from onednn_ops.base.files import is_descriptor, replacing
from onednn_ops.precision import audit, page
from onednn_ops.precision.differences import Agreement, Difference, Metric
from onednn_ops.precision.report import BF16_PRECISIONS, BudgetError, Report

# For each: what it means, what adds it up, and how to read that so that lower is better.
METRICS: dict[str, tuple[str, Any, Callable[[Any], float]]] = {
    "max": ("the largest absolute difference", Difference, lambda d: d.largest),
    "cosine": ("1 minus the cosine", Difference, lambda d: 1 - d.cosine),
    "kl": ("the mean KL divergence", Agreement, lambda a: a.means[0]),
    "top1": ("the share of changed top-1 choices", Agreement, lambda a: 1 - a.means[1]),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("model", nargs="?", metavar="MODEL", help="an ONNX file")
    add("--inputs", **many, metavar="X.npz", help="one feed in each file (default: made up)")
    add("--precision", choices=BF16_PRECISIONS[1:], default="bf16", help="default: %(default)s")
    add("--keep-fp32", **many, metavar="NODE", help="nodes in fp32, apart by spaces or commas")
    add("--budget", type=float, metavar="E", help="find nodes to keep in fp32 for this error")
    add("--metric", choices=["l2", *METRICS], default="l2", help="default: %(default)s")
    add("--logits", **many, metavar="OUTPUT", help="outputs that get KL and top-1 agreement")
    add("--json", nargs="?", const=True, metavar="FILE", help="print JSON, or write it to FILE")
    add("--html", metavar="FILE", help="write a page with a plot and a sortable table")
    add("--export", metavar="FILE", help="write the chosen mix as a standard ONNX model")


class _Abandon(Exception):
    pass


def _settle(args: argparse.Namespace) -> list[str]:
    """The paths to be written. Refuses what would fail after the work, or lose a file."""
    if args.model is None and isinstance(args.json, str):  # audit --json MODEL
        args.model, args.json = args.json, True
    if args.model is None:
        raise ValueError("give a MODEL, the path of an ONNX file, before the options")
    if args.budget is not None and not 0 <= args.budget < math.inf:
        raise ValueError(f"--budget must be a finite number from 0 up, got {args.budget}")
    roles = {os.path.realpath(path): "the inputs" for path in args.inputs or ()}
    roles[os.path.realpath(args.model)] = "the model"
    written = {"--json": args.json, "--html": args.html, "--export": args.export}
    written = {role: path for role, path in written.items() if isinstance(path, str)}
    for role, path in written.items():
        if path != os.devnull and (first := roles.setdefault(os.path.realpath(path), role)) != role:
            raise ValueError(f"{path} is given as both {first} and {role}")
        with suppress(_Abandon), replacing(path):
            raise _Abandon
    return [*written.values()]


def _read(args: argparse.Namespace) -> tuple[list[dict[str, Any]], list[str]]:
    """The feeds and the names of the outputs."""
    from onednn_ops.onnx import InferenceSession, npz

    session = InferenceSession(args.model)
    feeds = [npz.feeds_for(session, path) for path in args.inputs or [None]]
    return feeds, [y.name for y in session.get_outputs()]


def _metric(name: str, outputs: list[str], logits: list[str] | None) -> Metric:
    _, kind, read = METRICS[name]
    logits = logits or [y for y in outputs if "logit" in y.lower()]
    if kind is Agreement and not logits:
        raise ValueError(f"--metric {name} needs --logits, with one of the outputs {outputs}")

    def worst(reference: list[Any], actual: list[Any]) -> float:
        errors = []
        for y, *pair in zip(outputs, reference, actual, strict=True):
            if kind is Difference or y in logits:
                (tally := kind()).add(*pair)
                if kind is Agreement and None in tally.means:
                    raise ValueError(f"--metric {name}: the output {y!r} holds no logits")
                errors.append(math.inf if math.isnan(error := read(tally)) else error)
        return max(errors, default=0.0)

    return worst


def _search(report: Report, budget: float) -> dict[str, Any]:
    try:
        kept = report.keep_fp32(budget)
    except BudgetError:
        return {"limit": budget, "met": False, "keep_fp32": None, "error": None}
    return {"limit": budget, "met": True, "keep_fp32": kept, "error": report.error_with(kept)}


def _notes(args: argparse.Namespace, report: Report, budget: dict[str, Any] | None) -> list[str]:
    notes = [] if args.inputs else ["The inputs were made up: real ones may fare differently."]
    if args.metric in METRICS:
        notes.append(f"The metric is {METRICS[args.metric][0]}, on the worst feed.")
    if report.kept:
        notes.append(f"In fp32 throughout: {shlex.join(report.kept)}")
    if budget and not budget["met"]:
        skipped = ", so nothing is exported" if args.export else ""
        notes.append(f"No set of steps in fp32 meets the budget of {args.budget:g}{skipped}.")
    elif budget:
        kept = budget["keep_fp32"]
        how = f"with --keep-fp32 {shlex.join(kept)}" if kept else "with nothing kept in fp32"
        notes.append(f"The budget of {args.budget:g} is met, at {budget['error']:.3g}, {how}")
    return notes


def run(args: argparse.Namespace) -> int:
    written = _settle(args)
    feeds, outputs = _read(args)
    with output.status() as show:
        report = audit(
            args.model,
            feeds,
            precision=args.precision,
            metric=_metric(args.metric, outputs, args.logits) if args.metric in METRICS else None,
            keep_fp32=[name for names in args.keep_fp32 or () for name in names.split(",") if name],
            logits=args.logits,
            progress=lambda stage, done, total: show(f"[{done}/{total}] {stage}"),
        )
        budget = None if args.budget is None else _search(report, args.budget)
        modes = [
            [m.precision, output.duration(m.seconds), f"{m.weight_bytes:,} B", f"{m.error:.2e}"]
            for m in report.modes
        ]
    failed = not budget["met"] if budget else math.isinf(report.error)
    notes = _notes(args, report, budget)
    facts = {"model": args.model, "inputs": args.inputs or [], "made_up_inputs": not args.inputs}
    facts |= {"metric": args.metric, "budget": budget, **report.to_json()}

    if args.html:
        title = f"Audit of {os.path.basename(args.model)}"
        with replacing(args.html) as temporary:
            temporary.write_text(page.render(report, title, notes, failed), "utf-8")
    if isinstance(args.json, str):
        with replacing(args.json) as temporary, temporary.open("w") as file, redirect_stdout(file):
            output.print_json(facts)
    taken = any(is_descriptor(path, 1) for path in written) and not is_descriptor(os.devnull, 1)
    with redirect_stdout(sys.stderr if taken else sys.stdout):
        if args.json is True:
            output.print_json(facts)
        else:
            parts = [str(report), output.table(["mode", "latency", "weights", "error"], modes)]
            print("\n\n".join(filter(None, [*parts, "\n".join(map(page.printable, notes))])))
    # Last, so that a model which cannot be exported still gets its report.
    if args.export and not (budget and failed):
        with warnings.catch_warnings(record=True) as caught:
            report.export(args.export, budget["keep_fp32"] if budget else ())
        for warning in caught:
            print(f"onednn-ops audit: {warning.message}", file=sys.stderr)
    return int(failed)
