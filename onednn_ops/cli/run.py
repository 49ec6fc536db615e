"""`onednn-ops run`: run an ONNX model, and look at its steps."""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

from onednn_ops.base.files import replacing
from onednn_ops.base.output import JSON_VERSION, duration, print_json, show, table
from onednn_ops.base.settings import DEVICES
from onednn_ops.cli import divergence
from onednn_ops.cli.model_options import (
    KEEP_FP32,
    files_to_write,
    kept_nodes,
    model_at,
    takes_stdout,
)
from onednn_ops.compiler.explain import Explanation, StepInfo
from onednn_ops.compiler.passes.rounding import PRECISIONS

if TYPE_CHECKING:  # the other commands run without onnx
    from onednn_ops.onnx import InferenceSession


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="an ONNX file")
    add("--inputs", metavar="X.npz", help="arrays named as the model's inputs (default: made up)")
    add("--outputs", metavar="Y.npz", help="write the outputs here")
    add("--precision", choices=PRECISIONS, default="fp32", help="default: %(default)s")
    add(
        KEEP_FP32,
        nargs="+",
        action="extend",
        default=[],
        metavar="NODE",
        help="nodes that stay in fp32, apart by spaces or commas",
    )
    add("--device", choices=DEVICES, help="where the steps run (default: as `info` shows)")
    add("--explain", action="store_true", help="list each step's nodes, backend and kernel")
    add(
        "--profile",
        nargs="?",
        const=True,
        metavar="FILE",
        help="show the time of each step; with FILE, also write a Chrome trace",
    )
    add("--trace", metavar="FILE", help="write a Chrome trace")
    add("--check", action="store_true", help="compare every step with the NumPy device")
    add(
        "--against",
        metavar="onnxruntime|openvino|OTHER.onnx",
        help="check against that runtime or file instead, and name the first node that diverges",
    )
    add(
        "--reproducer",
        metavar="FOLDER",
        help="where --against puts the model that shows a divergence (default: a temporary one)",
    )
    add(
        "--tolerance",
        type=float,
        metavar="E",
        help="the relative L2 error that --check allows (default: 1e-4, more after rounding)",
    )
    add("--json", action="store_true", help="print JSON instead of text")


def _settle(args: argparse.Namespace) -> None:
    """Work out what --profile's argument meant, and refuse options that do not go together."""
    if isinstance(args.profile, str):
        if args.model is None:  # run --profile MODEL
            args.model = args.profile
        elif args.trace not in (None, args.profile):
            raise ValueError(f"two trace files were given: {args.profile} and {args.trace}")
        else:
            args.trace = args.profile
        args.profile = True
    if args.model is None:
        raise ValueError("give a MODEL, the path of an ONNX file")
    args.check |= args.against is not None
    if args.reproducer is not None and args.against is None:
        raise ValueError("--reproducer needs --against")
    if args.tolerance is not None and not (args.check and args.tolerance >= 0):
        raise ValueError(f"--tolerance needs --check and a value from 0 up, got {args.tolerance}")


def _written_files(args: argparse.Namespace, model: Path | bytes) -> list[str]:
    options = {"--outputs": args.outputs, "the trace": args.trace, "--reproducer": args.reproducer}
    others = [] if args.against in (None, *divergence.RUNTIMES) else [Path(args.against)]
    read = [("the inputs", args.inputs)] if args.inputs else []
    return files_to_write(options, [model, *others], read, folders=["--reproducer"])


def run(args: argparse.Namespace) -> int:
    from onednn_ops.onnx import InferenceSession, npz

    _settle(args)
    model = model_at(args.model)
    written = _written_files(args, model)
    kept = kept_nodes(model, args.keep_fp32)
    load = partial(InferenceSession, model, precision=args.precision, keep_fp32=kept)
    session = load(device=args.device)
    feeds = npz.feeds_for(session, args.inputs)
    names = [output.name for output in session.get_outputs()]
    outputs = dict(zip(names, session.run(None, feeds), strict=True))
    steps = _timed_steps(session, feeds) if args.explain or args.profile or args.trace else None
    check, verdict = None, ""
    if args.against is not None:
        from onednn_ops.cli import against

        other = against.reference(session, args.model, args.against)
        check, verdict = against.check(session, other, feeds, args.tolerance, args.reproducer)
    elif args.check:
        check, verdict = divergence.check(session, load(device="numpy"), feeds, args.tolerance)
    if args.outputs:
        with replacing(args.outputs) as file:
            npz.write_arrays(file, outputs)
    if args.trace:
        with replacing(args.trace) as file:
            file.write_text(json.dumps(_chrome_trace(steps or ())))

    with redirect_stdout(sys.stderr if takes_stdout(written) else sys.stdout):
        if args.json:
            print_json(
                {
                    "model": args.model,
                    "precision": args.precision,
                    "made_up_inputs": args.inputs is None,
                    "inputs": _listed(feeds),
                    "outputs": _listed(outputs),
                    "steps": steps and [step._asdict() for step in steps],
                    "planning_seconds": None if steps is None else steps.planning_seconds,
                    "check": check and check | {"against": args.against, "message": verdict},
                }
            )
        else:
            parts = [table(["output", "value"], [(n, npz.describe(v)) for n, v in outputs.items()])]
            parts += [str(steps)] if args.explain else []
            parts += [_profile(steps)] if args.profile and steps is not None else []
            parts += [verdict] if check else []
            show("\n\n".join(parts))
    return 1 if check and not check["passed"] else 0


def _timed_steps(session: InferenceSession, feeds: Mapping[str, object]) -> Explanation:
    """The fastest of three runs: a thread that loses its core blurs one step into the next."""
    runs = (session.explain(feeds) for _ in range(3))
    return min(runs, key=lambda steps: sum(step.seconds for step in steps))


def _listed(values: Mapping[str, object]) -> list[dict[str, object]]:
    return [
        {
            "name": name,
            "dtype": str(getattr(value, "dtype", type(value).__name__)),
            "shape": getattr(value, "shape", None),
        }
        for name, value in values.items()
    ]


def _profile(steps: Explanation) -> str:
    total = sum(step.seconds for step in steps)

    def cost(seconds: float) -> list[str | None]:
        return [duration(seconds), f"{seconds / total:.1%}" if total else None]

    by_op: dict[str, float] = defaultdict(float)
    for step in steps:
        by_op[step.op] += step.seconds
    counts = Counter(step.op for step in steps)
    each = [
        [*cost(s.seconds), s.op, "x".join(map(str, s.shape)), s.backend, s.kernel, s.name]
        for s in steps
    ]
    sums = [[*cost(by_op[op]), counts[op], op] for op in sorted(by_op, key=lambda op: -by_op[op])]
    return "\n\n".join(
        [
            table(["time", "share", "step", "shape", "backend", "kernel", "node"], each),
            table(["time", "share", "count", "step"], [*sums, [*cost(total), len(steps), "all"]]),
            f"Planning took {duration(steps.planning_seconds)}, once, and is not counted above.",
        ]
    )


def _chrome_trace(steps: Sequence[StepInfo]) -> dict[str, object]:
    """The steps laid end to end, in microseconds."""
    starts = accumulate((step.seconds * 1e6 for step in steps), initial=0.0)
    events = [
        {"name": step.op, "cat": step.backend, "ph": "X", "pid": 0, "tid": 0}
        | {"ts": start, "dur": step.seconds * 1e6, "args": step._asdict()}
        for step, start in zip(steps, starts, strict=False)
    ]
    return {"version": JSON_VERSION, "traceEvents": events}
