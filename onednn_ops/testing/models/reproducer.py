"""Writing a failing trial as files, with the command that runs them."""

import os
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from onednn_ops.base.files import naming
from onednn_ops.onnx import npz
from onednn_ops.testing.models.pieces import Piece
from onednn_ops.testing.models.runtimes import OnnxRuntime, Ours, Runtime
from onednn_ops.testing.models.search import Fault
from onednn_ops.testing.models.tolerances import Tolerance

Folder = str | os.PathLike[str] | None

_SCRIPT = """\
from pathlib import Path

import onednn_ops.onnx
from onednn_ops import testing
from onednn_ops.onnx.npz import read_feeds

here = Path(__file__).parent
{}
{}
feeds = read_feeds(here / "feed.npz", here / {!r})
testing.assert_models_agree(candidate, reference, feeds{})
"""


class Reproducer(NamedTuple):
    model: str
    reference_model: str  # the same file, unless the two versions of the piece differ
    feed: str
    command: str


def _flags(runtime: Ours, piece: Piece) -> list[str]:
    flags = [f"--precision={runtime.precision.mode}"] * (runtime.precision.mode != "fp32")
    flags += [f"--keep-fp32={name}" for name in runtime.kept(piece)]
    return flags + [f"--device={runtime.device}"] * (runtime.device != "auto")


def _arguments(runtimes: tuple[Runtime, Runtime], fault: Fault, files: Reproducer) -> list[str]:
    """Those of `onednn-ops`, if it can set both sides up as they were."""
    (ours, theirs), trial, tolerance = runtimes, fault.outcome.trial, fault.tolerance
    if not isinstance(ours, Ours) or not ours.optimise or tolerance != Tolerance(l2=tolerance.l2):
        return []
    one_file = trial.candidate is trial.reference
    against = files.reference_model if ours == theirs else theirs.against() if one_file else None
    flags = _flags(ours, trial.candidate) + [f"--tolerance={tolerance.l2}"] * tolerance.is_given
    if against is None:
        return []
    return ["run", files.model, "--inputs", files.feed, "--check", "--against", against, *flags]


def _session_code(role: str, runtime: Runtime, piece: Piece, path: str) -> str:
    file = f"here / {os.path.basename(path)!r}"
    if isinstance(runtime, Ours):
        settings = [f"precision={runtime.precision.mode!r}", f"device={runtime.device!r}"]
        settings += [f"keep_fp32={runtime.kept(piece)!r}"]
        if not runtime.optimise:
            settings += ["sess_options=onednn_ops.onnx.SessionOptions(graph_optimization_level=0)"]
        return f"{role} = onednn_ops.onnx.InferenceSession({', '.join([file, *settings])})"
    assert isinstance(runtime, OnnxRuntime)
    lines = [
        "import onnxruntime",
        "options = onnxruntime.SessionOptions()",
        f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{runtime.level}",
        *(f"options.add_session_config_entry{entry!r}" for entry in runtime.entries.items()),
        f"{role} = onnxruntime.InferenceSession({file}, options, {runtime.providers!r})",
    ]
    return "\n".join(lines)


def _script(runtimes: tuple[Runtime, Runtime], fault: Fault, files: Reproducer) -> str:
    trial, tolerance = fault.outcome.trial, fault.tolerance
    given = {"tolerance": tolerance.l2, "rtol": tolerance.rtol, "atol": tolerance.atol}
    return _SCRIPT.format(
        _session_code("candidate", runtimes[0], trial.candidate, files.model),
        _session_code("reference", runtimes[1], trial.reference, files.reference_model),
        os.path.basename(files.model),
        "".join(f", {key}=float('{value}')" for key, value in given.items() if value is not None),
    )


def write(runtimes: tuple[Runtime, Runtime], fault: Fault, parent: Folder) -> Reproducer:
    """Into a new folder, so that no file is ever replaced."""
    if parent is not None:
        os.makedirs(parent, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="divergence-", dir=parent)).absolute()
    trial = fault.outcome.trial
    names = ["model"] * 2 if trial.candidate is trial.reference else ["candidate", "reference"]
    model, other = (folder / f"{name}.onnx" for name in names)
    files = Reproducer(str(model), str(other), str(feed := folder / "feed.npz"), "")
    try:
        with naming(folder):
            for path, piece in {model: trial.candidate, other: trial.reference}.items():
                piece.save(path)
            npz.write_arrays(feed, trial.feeds)
            if arguments := _arguments(runtimes, fault, files):
                return files._replace(command=shlex.join(["onednn-ops", *arguments]))
            (script := folder / "reproduce.py").write_text(_script(runtimes, fault, files), "utf-8")
        return files._replace(command=shlex.join(["python", str(script)]))
    except BaseException:
        shutil.rmtree(folder)
        raise
