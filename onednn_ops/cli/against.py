"""`run --against`: comparing a session with another runtime, or another version of its model."""

import os
from collections.abc import Iterable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from onednn_ops.bench import engines
from onednn_ops.cli.divergence import RUNTIMES
from onednn_ops.compiler.passes.rounding import Precision
from onednn_ops.onnx import InferenceSession
from onednn_ops.testing.models.agreement import Comparison
from onednn_ops.testing.models.pieces import Piece
from onednn_ops.testing.models.runtimes import Ours, Run, Side, side_of
from onednn_ops.testing.models.tolerances import Tolerance, Values
from onednn_ops.testing.models.verdicts import Agreement, Divergence, one_line


class OpenVino:
    label = "OpenVINO"
    precision = Precision()

    def against(self) -> str:
        return "openvino"

    def load(self, path: Path, piece: Piece) -> Run:
        return _in_openvino(path, piece.outputs)


def _in_openvino(path: Path, outputs: Iterable[str]) -> Run:
    model = engines.ENGINES[engines.OPENVINO](path)
    # Copies, since it writes the next run's results over these.
    return lambda feeds: dict(zip(outputs, map(np.array, model(feeds)), strict=True))


def _version(ours: Side, path: str) -> Side:
    """The other file, run just as the first is. It may lack some of the nodes kept in fp32."""
    if not os.path.exists(path):
        raise FileNotFoundError(f"--against takes onnxruntime, openvino or a file; {path} is none")
    runtime = ours.runtime
    assert isinstance(runtime, Ours)
    kept = runtime.kept(Piece.read(Path(path), ())) if runtime.precision.keep_fp32 else ()
    session = InferenceSession(
        path, precision=runtime.precision.mode, keep_fp32=kept, device=runtime.device
    )
    return replace(side_of(session), runtime=runtime)


def reference(session: InferenceSession, model: str, against: str) -> Side:
    ours = side_of(session)
    if against not in RUNTIMES:
        return _version(ours, against)
    if find_spec(against) is None:
        raise ImportError(f"--against {against} needs that package: pip install {against}")
    try:
        if against == "onnxruntime":
            return side_of(engines.onnxruntime_session(Path(model)))
        run = _in_openvino(Path(model), [output.name for output in session.get_outputs()])
        return replace(ours, runtime=OpenVino(), run=run)
    except Exception as error:  # each has its own kinds
        raise ValueError(f"{against} cannot load {model}: {one_line(error)}") from error


def check(
    session: InferenceSession, other: Side, feeds: Values, l2: float | None, folder: str | None
) -> tuple[dict[str, object], str]:
    """The verdict, for JSON and in words."""
    comparison = Comparison(side_of(session), other, Tolerance(l2=l2), folder)
    verdict = comparison.run([feeds])
    if isinstance(verdict, Agreement):
        text = (
            f"Check passed: the outputs agree with the reference ({other.runtime.label};"
            f" values: {verdict.values}, largest relative error: {verdict.largest_error:.2g})."
        )
    else:
        text = "Check FAILED: " + "\n".join(verdict.lines)
    return {
        "passed": isinstance(verdict, Agreement),
        "steps": 0,
        "largest_error": comparison.largest_error,
        "first_divergence": _listed(verdict) if isinstance(verdict, Divergence) else None,
    }, text


def _listed(found: Divergence) -> dict[str, object]:
    files = found.reproducer and found.reproducer._asdict()
    entries = vars(found) | {"backend": None, "kernel": None, "reproducer": files}
    del entries["lines"]
    return entries
