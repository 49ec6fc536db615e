"""`onednn-ops audit`: which precision an ONNX model can ship in, and what to keep in fp32."""

import argparse
import math
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple

from onednn_ops.base import output
from onednn_ops.base.dtypes import Array
from onednn_ops.base.files import replacing
from onednn_ops.cli.model_options import (
    KEEP_FP32,
    files_to_write,
    keeping,
    kept_nodes,
    model_at,
    takes_stdout,
)
from onednn_ops.precision import audit, text
from onednn_ops.precision.auditing import AUDITED
from onednn_ops.precision.decisions import Decision
from onednn_ops.precision.report import BudgetError, Comparison, Report
from onednn_ops.precision.scores import MEASURES


class Budget(NamedTuple):
    """Whether it is met on these feeds, however few they are and whatever has to stay in fp32."""

    limit: float
    met: bool
    supported: bool  # by enough samples
    keep_fp32: Sequence[str] | None = None
    error: float | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("model", nargs="?", metavar="MODEL", help="an ONNX file")
    add("--inputs", **many, metavar="X.npz", help="one feed in each file (default: made up)")
    add("--precision", choices=AUDITED, default="bf16", help="default: %(default)s")
    add(KEEP_FP32, **many, metavar="NODE", help="nodes in fp32, apart by spaces or commas")
    add("--budget", type=float, metavar="E", help="find nodes to keep in fp32 for this error")
    add("--metric", choices=[*MEASURES], default="l2", help="default: %(default)s")
    add("--logits", **many, metavar="OUTPUT", help="outputs that get KL and top-1 agreement")
    add("--labels", **many, metavar="Y.npy", help="a class for each row of the logits, in order")
    add("--json", nargs="?", const=True, metavar="FILE", help="print JSON, or write it to FILE")
    add("--html", metavar="FILE", help="write a page with the decision, plots and tables")
    add("--export", metavar="FILE", help="write the chosen mix as a standard ONNX model")


def _settle(args: argparse.Namespace) -> None:
    """Work out what --json's argument meant, and refuse options that do not go together."""
    if args.model is None and isinstance(args.json, str):  # audit --json MODEL
        args.model, args.json = args.json, True
    if args.model is None:
        raise ValueError("give a MODEL, the path of an ONNX file, before the options")
    if args.budget is not None and not 0 <= args.budget < math.inf:
        raise ValueError(f"--budget must be a finite number from 0 up, got {args.budget}")
    if args.export:
        from onednn_ops.precision.export import require_exportable

        require_exportable(args.precision)
    if args.labels and not args.inputs:
        raise ValueError("--labels needs the --inputs that they belong to")


def _written_files(args: argparse.Namespace, model: Path | bytes) -> list[str]:
    options = {"--json": args.json, "--html": args.html, "--export": args.export}
    read = [
        (f"the {role}", path) for role in ("inputs", "labels") for path in vars(args)[role] or ()
    ]
    return files_to_write(options, [model], read)


def _feeds(model: Path | bytes, paths: Sequence[str | None]) -> list[dict[str, object]]:
    from onednn_ops.onnx import InferenceSession, npz

    session = InferenceSession(model)
    return [npz.feeds_for(session, path) for path in paths]


def _labels_in(path: str) -> Array:
    from onednn_ops.onnx import npz

    arrays = npz.read_arrays(path, lone_name="labels")
    if len(arrays) != 1 and "labels" not in arrays:
        raise ValueError(f"{path} must have one array, or one named labels; it has {[*arrays]}")
    return arrays.get("labels", next(iter(arrays.values())))


def _budget(report: Report | Comparison, decision: Decision, limit: float) -> Budget:
    (finding,) = decision.findings
    if finding.is_met:
        return Budget(limit, True, finding.is_supported, decision.keep_fp32, finding.value)
    with suppress(BudgetError):
        if isinstance(report, Report):
            kept = report.keep_fp32(limit)
            return Budget(limit, True, finding.is_supported, kept, report.error_with(kept))
    return Budget(limit, False, finding.is_supported)


def _notes(
    args: argparse.Namespace, kept: Sequence[str], decision: Decision, budget: Budget | None
) -> list[str]:
    notes = [] if args.inputs else ["The inputs were made up: real ones may fare differently."]
    if kept:
        notes.append(f"In fp32 throughout: {keeping(kept)}")
    if budget and not budget.met and args.precision != "all":
        skipped = ", so nothing is exported" if args.export else ""
        notes.append(f"No set of steps in fp32 meets the budget of {args.budget:g}{skipped}.")
    elif budget and budget.met:
        names, count = budget.keep_fp32, decision.findings[0].estimate.count
        how = f"with {keeping(names)}" if names else "with nothing kept in fp32"
        stands = "is met" if budget.supported else "is not shown to hold, though it is met"
        notes.append(
            f"The budget of {args.budget:g} {stands} on {count}, at {budget.error:.3g}, {how}"
        )
    elif decision.keep_fp32 != [*kept]:
        notes.append(f"To keep those steps: {keeping(decision.keep_fp32)}")
    return notes


def run(args: argparse.Namespace) -> int:
    _settle(args)
    model = model_at(args.model)
    written = _written_files(args, model)
    feeds = _feeds(model, args.inputs or [None])
    labels = args.labels and [*map(_labels_in, args.labels)]
    with output.ProgressBar() as progress:
        report: Report | Comparison = audit(
            model,
            feeds,
            precision=args.precision,
            metric=MEASURES[args.metric],
            keep_fp32=kept_nodes(model, args.keep_fp32 or ()),
            logits=args.logits,
            labels=labels,
            progress=progress,
        )
        decision = report.decide(args.budget)
        budget = None if args.budget is None else _budget(report, decision, args.budget)
        parts = [str(report)]
        if isinstance(report, Report):
            parts.append(text.table_of(report.formats, MEASURES[args.metric]))
    failed = not budget.met if budget else isinstance(report, Report) and math.isinf(report.error)
    notes = _notes(args, report.kept, decision, budget)
    facts = {"model": args.model, "inputs": args.inputs or [], "made_up_inputs": not args.inputs}
    facts |= {"metric": args.metric, "budget": budget and budget._asdict()}
    facts |= {"decision": text.plain(decision), **report.to_json()}

    if args.html:
        title = f"Audit of {os.path.basename(args.model)}"
        with replacing(args.html) as temporary:
            temporary.write_text(report.to_html(decision, title, notes), "utf-8")
    if isinstance(args.json, str):
        with replacing(args.json) as temporary:
            temporary.write_text(output.as_json(facts) + "\n")
    with redirect_stdout(sys.stderr if takes_stdout(written) else sys.stdout):
        if args.json is True:
            output.print_json(facts)
        else:
            ending = "\n".join([str(decision), *map(output.printable, notes)])
            output.show("\n\n".join([*parts, ending]))
    # Last, so that a model which cannot be exported still gets its report.
    if args.export and isinstance(report, Report) and not (budget and failed):
        with warnings.catch_warnings(record=True) as caught:
            report.export(args.export, (budget and budget.keep_fp32) or ())
        for warning in caught:
            print(f"onednn-ops audit: {warning.message}", file=sys.stderr)
    return int(failed)
