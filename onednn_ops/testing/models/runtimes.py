"""One side of a comparison: a model, and a runtime that can run pieces of it in the same way."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from onednn_ops.base.settings import current
from onednn_ops.compiler.passes.rounding import Precision
from onednn_ops.onnx import InferenceSession, SessionOptions, loader
from onednn_ops.onnx.options import CPU, ON_THE_CPU, GraphOptimizationLevel
from onednn_ops.onnx.switched import Switched
from onednn_ops.onnx.switching import onnxruntime_session
from onednn_ops.precision.editing import nested
from onednn_ops.testing.models.pieces import Piece, name_of
from onednn_ops.testing.models.tolerances import Value, Values

Run = Callable[[Values], Values]

# onnxruntime cannot list a session's entries, so those that change results are asked for by name.
_ENTRIES = (
    "mlas.enable_gemm_fastmath_arm64_bfloat16",
    "optimization.disable_specified_optimizers",
    "optimization.enable_gelu_approximation",
    "session.disable_double_qdq_remover",
    "session.disable_quant_qdq",
    "session.enable_quant_qdq_cleanup",
    "session.qdq_matmulnbits_accuracy_level",
    "session.qdqisint8allowed",
    "session.set_denormal_as_zero",
    "session.x64quantprecision",
)


class Runtime(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def precision(self) -> Precision: ...

    def against(self) -> str | None:
        """Its name for `run --against`, if that configures it so."""

    def load(self, path: Path, piece: Piece) -> Run:
        """Load the file, which holds this piece."""


def _by_name(session: Any) -> Run:
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


@dataclass(frozen=True)
class Ours:
    precision: Precision
    device: str
    optimise: bool = True

    @property
    def label(self) -> str:
        notes = [self.precision.mode, self.device, "" if self.optimise else "passes off"]
        return ", ".join(["onednn_ops", *(x for x in notes if x not in ("fp32", "auto", ""))])

    def against(self) -> None:
        return None

    def kept(self, piece: Piece) -> list[str]:
        names = {name_of(node) for node in nested(piece.nodes)}
        return sorted(self.precision.keep_fp32 & names)

    def load(self, path: Path, piece: Piece) -> Run:
        off = SessionOptions(graph_optimization_level=GraphOptimizationLevel.ORT_DISABLE_ALL)
        session = InferenceSession(
            path,
            None if self.optimise else off,
            precision=self.precision.mode,
            keep_fp32=self.kept(piece),
            device=self.device,
        )
        return _by_name(session)


@dataclass(frozen=True)
class OnnxRuntime:
    session: Any
    label = "onnxruntime"
    precision = Precision()

    @property
    def level(self) -> str:
        return str(self.session.get_session_options().graph_optimization_level.name)

    @property
    def entries(self) -> dict[str, str]:
        found = {}
        for key in _ENTRIES:
            with suppress(RuntimeError):
                found[key] = self.session.get_session_options().get_session_config_entry(key)
        return found

    @property
    def providers(self) -> list[tuple[str, dict[str, str]]]:
        options = self.session.get_provider_options()
        return [(name, options.get(name, {})) for name in self.session.get_providers()]

    def against(self) -> str | None:
        plain = all(name in ON_THE_CPU and not options for name, options in self.providers)
        return self.label if plain and self.level == "ORT_ENABLE_ALL" and not self.entries else None

    def load(self, path: Path, piece: Piece) -> Run:
        with _quiet(self.session.get_session_options()) as options:
            return _by_name(onnxruntime_session(path, options, self.providers or [CPU]))


@contextmanager
def _quiet(options: Any) -> Iterator[Any]:
    """The options, for the while with no file to write and no log. They cannot be copied."""
    quiet = {"optimized_model_filepath": "", "enable_profiling": False, "log_severity_level": 4}
    before = {name: getattr(options, name) for name in quiet}
    try:
        for name, value in quiet.items():
            setattr(options, name, value)
        yield options
    finally:
        for name, value in before.items():
            setattr(options, name, value)


@dataclass(frozen=True)
class Side:
    runtime: Runtime
    source: loader.Source | None
    inputs: Collection[str]  # all that may be fed
    run: Run  # the whole model, as the user loaded it
    stamps: loader.Stamps | None = None

    def taken(self, feeds: Mapping[str, Value]) -> Values:
        return {name: value for name, value in feeds.items() if name in self.inputs}

    def read(self, feeds: Mapping[str, Value]) -> Piece:
        if self.source is None:
            raise ValueError(f"the session of {self.runtime.label} does not keep its model")
        with loader.unchanged(dict(self.stamps or {})):
            return Piece.read(self.source, self.taken(feeds))


def load(runtime: Runtime, piece: Piece) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        piece.save(path := Path(folder, "piece.onnx"), external=True)
        run = runtime.load(path, piece)
    return lambda feeds: run({name: feeds.get(name) for name in piece.inputs})


def side_of(session: Any) -> Side:
    """For one of our sessions, or one of onnxruntime's."""
    inputs = [x.name for x in (*session.get_inputs(), *session.get_overridable_initializers())]
    side = partial(Side, inputs=inputs, run=_by_name(session))
    if isinstance(session, InferenceSession):
        precision = Precision.checked(session._precision, session._keep_fp32)
        ours = Ours(precision, session._device or current().device, not session._disabled)
        return replace(side(ours, session._source), stamps=session._stamps)
    model = session._model_path or session._model_bytes
    return side(OnnxRuntime(session), model and loader.as_source(model))


def _session(role: str, given: object) -> Any:
    if isinstance(given, InferenceSession):
        handed_back = isinstance(given, Switched) and not given._onednn_ops._in_onednn_ops
        return given._onednn_ops.theirs() if handed_back else given  # type: ignore[attr-defined]
    if any(kind.__module__.startswith("onnxruntime.") for kind in type(given).__mro__):
        if hasattr(given, "_model_path"):
            return given
    elif isinstance(given, str | os.PathLike | bytes) or type(given).__name__ == "ModelProto":
        return InferenceSession(given)
    raise TypeError(
        f"assert_models_agree: the {role} must be a session, ours or onnxruntime's, or the path of"
        f" an ONNX file, got {type(given).__name__}"
    )


def sides_of(candidate: object, reference: object) -> tuple[Side, Side]:
    """Under install(), a session that was asked of onnxruntime is one of ours.

    To compare that with ours would prove nothing, so there onnxruntime itself is asked.
    """
    first, second = _session("candidate", candidate), _session("reference", reference)
    if isinstance(second, Switched):
        second = second._onednn_ops.theirs()
    if isinstance(first, Switched):
        engine = first._onednn_ops
        first = engine.theirs() if isinstance(second, InferenceSession) else engine
    return side_of(first), side_of(second)
