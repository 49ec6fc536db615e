"""InferenceSession: onnxruntime's interface to a compiled model."""

from __future__ import annotations

import copyreg
import warnings
from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

from onednn_ops.base.cache import Cache
from onednn_ops.compiler.explain import Explanation
from onednn_ops.compiler.passes import PASSES, prepare
from onednn_ops.compiler.program import Program
from onednn_ops.onnx.examples import example_feeds
from onednn_ops.onnx.feeds import Input, NodeArg
from onednn_ops.onnx.importer import Imported, import_model
from onednn_ops.onnx.loader import Carried, Stamps, as_source, contents, unchanged
from onednn_ops.runtime.threads import set_num_threads

PROVIDER = "CPUExecutionProvider"
PICKLE_VERSION = 1


def _unpickled(state: dict[str, Any]) -> tuple[Any, ...]:
    if state.get("version") != PICKLE_VERSION:
        raise ValueError(
            f"the session was pickled in format {state.get('version')}, and this release reads"
            f" format {PICKLE_VERSION}; upgrade onednn_ops"
        )
    source, disabled = Carried(state["model"], state["external"]), (*PASSES,)
    settings = state["precision"], state["keep_fp32"], state["device"]
    return source, *settings, () if state["optimize"] else disabled


class InferenceSession:
    """A model, given as a path, bytes or a ModelProto, compiled to run on any number of threads.

    Of onnxruntime's `sess_options`, `intra_op_num_threads` sets the thread count of the whole
    process, and ORT_DISABLE_ALL turns the compiler's passes off. Every provider means the CPU.
    """

    def __init__(
        self,
        model: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Any = None,
        *,
        precision: str = "fp32",
        keep_fp32: Collection[str] = (),
        device: str | None = None,
    ) -> None:
        if isinstance(sess_options, str):
            sess_options, precision = None, sess_options
            keep_fp32, device = providers or keep_fp32, provider_options or device
        elif sess_options is not None and not hasattr(sess_options, "intra_op_num_threads"):
            kind = type(sess_options).__name__
            raise TypeError(f"expected a precision or onnxruntime's sess_options, got {kind}")
        elif others := [p for p in providers or () if PROVIDER not in p]:
            warnings.warn(f"running on the CPU, not on {others}", stacklevel=2)
        if threads := getattr(sess_options, "intra_op_num_threads", 0):
            set_num_threads(threads)
        plain = int(getattr(sess_options, "graph_optimization_level", 1)) == 0
        kept = (keep_fp32,) if isinstance(keep_fp32, str) else tuple(keep_fp32)
        self.__setstate__((as_source(model), precision, kept, device, (*PASSES,) if plain else ()))

    def __getstate__(self) -> tuple[Any, ...]:
        return self._source, self._precision, self._keep_fp32, self._device, self._disabled

    def __reduce__(self) -> tuple[Any, ...]:
        """The model is read again now, so that a live session holds its weights only once."""
        with unchanged(self._stamps):
            model, external = contents(self._source)
        state = {
            "version": PICKLE_VERSION,
            "model": model,
            "external": external,
            "precision": self._precision,
            "keep_fp32": self._keep_fp32,
            "device": self._device,
            "optimize": not self._disabled,
        }
        return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]

    def __setstate__(self, state: tuple[Any, ...] | dict[str, Any]) -> None:
        """Takes what __getstate__ gives, or a pickle's state."""
        state = _unpickled(state) if isinstance(state, dict) else state
        self._stamps: Stamps = {}
        self._source, self._precision, self._keep_fp32, self._device, self._disabled = state
        model = self._import()
        if unknown := set(self._keep_fp32) - model.node_names:
            raise ValueError(f"keep_fp32: the model has no node named {min(unknown)!r}")
        self._types, self._outputs, self._metadata = model.inputs, model.outputs, model.metadata
        self._overridable = model.overridable
        self._places = {name: i for i, (name, _) in enumerate(model.outputs)}
        self._usual = self._runnable(model)
        self._variants = Cache(4)  # by the initializers that feeds override
        self._latest: Program | None = None

    def _import(self, fed: Collection[str] = ()) -> Imported:
        """The model read afresh: a graph that no pass has touched."""
        with unchanged(self._stamps):
            return import_model(self._source, fed)

    def _runnable(self, model: Imported) -> tuple[Program, dict[str, Input]]:
        inputs = {name: Input(name, kind) for name, kind in model.inputs.items()}
        settings = self._precision, self._keep_fp32, self._device, self._disabled
        return Program(prepare(model.graph, self._disabled), *settings), inputs

    def _bind(self, feeds: Any) -> tuple[Program, list[Any]]:
        """The program for these feeds, and its checked inputs."""
        if not isinstance(feeds, Mapping):
            raise TypeError(f"feeds must be a dict of inputs by name, got {type(feeds).__name__}")
        program, inputs = self._usual
        if extra := frozenset(feeds.keys() - inputs.keys()):
            if unknown := [*(extra - self._overridable.keys())]:
                raise ValueError(f"unknown input {unknown[0]!r}; the model takes {list(inputs)}")
            variant = self._variants.get(extra)
            program, inputs = variant or self._variants.put(
                extra, self._runnable(self._import(extra))
            )
        return program, [check(feeds.get(name)) for name, check in inputs.items()]

    def run(
        self,
        output_names: Sequence[str] | None,
        feeds: Mapping[str, Any] | None = None,
        run_options: Any = None,
        *,
        input_feed: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them for None."""
        if isinstance(output_names, str):
            raise TypeError(f"output_names must be a list of names, got {output_names!r}")
        if unknown := [name for name in output_names or () if name not in self._places]:
            raise ValueError(f"unknown output {unknown[0]!r}; the model gives {list(self._places)}")
        program, inputs = self._bind(input_feed if feeds is None else feeds)
        try:
            results = program(*inputs)
        except OverflowError as error:
            raise ValueError(f"an axis or size in the model is out of range: {error}") from None
        self._latest = program
        return [results[self._places[name]] for name in output_names] if output_names else results

    def explain(self, feeds: Mapping[str, Any] | None = None) -> Explanation:
        """Each step, with its nodes, backend and kernel: for `feeds`, or else for the latest run.

        Before any run, inputs are made up.
        """
        if feeds is None and self._latest:
            return self._latest.explain()
        program, inputs = self._bind(example_feeds(self) if feeds is None else feeds)
        if not inputs:
            program()
        return program.explain(*inputs)

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg.of(*item) for item in self._types.items()]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg.of(*item) for item in self._outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [NodeArg.of(*item) for item in self._overridable.items()]

    def get_providers(self) -> list[str]:
        return [PROVIDER]

    def get_modelmeta(self) -> Any:
        return SimpleNamespace(**deepcopy(self._metadata))
