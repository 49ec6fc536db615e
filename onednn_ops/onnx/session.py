"""InferenceSession: onnxruntime's interface to a compiled model."""

from __future__ import annotations

import contextvars
import copyreg
import logging
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from onednn_ops.base.cache import Cache
from onednn_ops.base.collector import paused
from onednn_ops.base.dtypes import Array
from onednn_ops.compiler.explain import Explanation
from onednn_ops.compiler.graph import Graph
from onednn_ops.compiler.passes import PASSES, prepare
from onednn_ops.compiler.passes.rounding import Precision
from onednn_ops.compiler.program import Program
from onednn_ops.onnx import options
from onednn_ops.onnx.examples import example_feeds
from onednn_ops.onnx.feeds import Input, NodeArg
from onednn_ops.onnx.importer import Imported, import_model
from onednn_ops.onnx.io_binding import IOBinding, let_bind_our_sessions
from onednn_ops.onnx.loader import Carried, Stamps, as_source, contents, unchanged
from onednn_ops.onnx.options import AnyOptions, ProviderOptions, Providers
from onednn_ops.onnx.ort_value import AnyValue, OrtValue
from onednn_ops.onnx.slow_nodes import is_mostly_slow, slow_operators
from onednn_ops.runtime import threads
from onednn_ops.runtime.extension import stop_check

UserData = TypeVar("UserData")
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


def _rereadable(names: Iterable[str] | None) -> Sequence[str] | None:
    """Output names are read more than once, which would use a generator up."""
    if not isinstance(names, Iterator):
        return cast("Sequence[str] | None", names)
    if not (listed := [*names]):
        raise ValueError("output_names is an iterator that gives no name; None asks for them all")
    return listed


@cache
def _workers(process: int) -> ThreadPoolExecutor:
    """By process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(thread_name_prefix="onednn_ops")


class InferenceSession:
    """A model, given as a path, bytes or a ModelProto, compiled to run on any number of threads.

    Of onnxruntime's `sess_options`, `intra_op_num_threads` is this session's thread count,
    and ORT_DISABLE_ALL turns the compiler's passes off. Every provider means the CPU.
    Any other option, or keyword of onnxruntime's, warns once that it has no effect.
    """

    _threads = 0  # for the process's count
    _model_path: str | None
    _model_bytes: bytes | None

    def __init__(
        self,
        model: Any = None,
        sess_options: AnyOptions = None,
        providers: Sequence[Any] | None = None,
        provider_options: Any = None,
        *,
        precision: str = "fp32",
        keep_fp32: Collection[str] = (),
        device: str | None = None,
        path_or_bytes: str | os.PathLike[str] | bytes | None = None,
        **keywords: object,
    ) -> None:
        if (model is None) == (path_or_bytes is None):
            raise TypeError("give the model once: by position, as model or as path_or_bytes")
        model = path_or_bytes if model is None else model
        if isinstance(sess_options, str):
            sess_options, precision = None, sess_options
            keep_fp32, device = providers or keep_fp32, provider_options or device
            providers = provider_options = None
        elif sess_options is not None and not hasattr(sess_options, "intra_op_num_threads"):
            kind = type(sess_options).__name__
            raise TypeError(f"expected a precision or onnxruntime's sess_options, got {kind}")
        options.refuse_changes(sess_options)
        self._threads = options.thread_count(sess_options)
        disabled = (*PASSES,) if options.turns_passes_off(sess_options) else ()
        kept = (keep_fp32,) if isinstance(keep_fp32, str) else tuple(keep_fp32)
        self.__setstate__((as_source(model), precision, kept, device, disabled))
        self._remember(model, sess_options, keywords)
        self._choose(providers, provider_options)

    def _remember(
        self, model: object, sess_options: AnyOptions, keywords: Mapping[str, object]
    ) -> None:
        """Keep what libraries read back from onnxruntime's session, under its names."""
        if isinstance(model, str | os.PathLike):
            self._model_path = os.fspath(model)
        elif isinstance(self._source, bytes):
            self._model_bytes = self._source
        self._sess_options = sess_options
        # enable_fallback is about leaving a failed GPU for the CPU, where we are already.
        given = [name for name, value in keywords.items() if value and name != "enable_fallback"]
        options.say_once(options.without_effect(sess_options) + given)

    def _choose(self, providers: Providers, provider_options: ProviderOptions) -> None:
        others, ignored = options.read_providers(providers, provider_options)
        if others:
            options.warn(f"running on the CPU, not on {others}")
        else:
            options.say_once(ignored)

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
            "threads": self._threads,
        }
        return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]

    def __setstate__(self, state: tuple[Any, ...] | dict[str, Any]) -> None:
        """Takes what __getstate__ gives, or a pickle's state."""
        if isinstance(state, dict):
            self._threads, state = state.get("threads", 0), _unpickled(state)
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
        self._model_path = self._model_bytes = self._sess_options = None
        self._in_onednn_ops = True  # until install() hands it back to onnxruntime
        if theirs := getattr(sys.modules.get("onnxruntime"), "IOBinding", None):
            let_bind_our_sessions(theirs)

    def _import(self, fed: Collection[str] = ()) -> Imported:
        """The model read afresh: a graph that no pass has touched."""
        with unchanged(self._stamps), threads.limited(self._threads), paused():
            return import_model(self._source, fed)

    def _runnable(self, model: Imported) -> tuple[Program, dict[str, Input]]:
        inputs = {name: Input(name, kind) for name, kind in model.inputs.items()}
        settings = self._precision, self._keep_fp32, self._device, self._disabled
        scheme = Precision.checked(self._precision).scheme
        with threads.limited(self._threads), paused():
            self._review(graph := prepare(model.graph, self._disabled, scheme))
            return Program(graph, *settings, team=self._threads), inputs

    def _review(self, graph: Graph) -> None:
        if is_mostly_slow(graph):
            slow = ", ".join(slow_operators(graph))
            options.warn(
                f"this model will mostly run in onnx.reference ({slow}),"
                " which can be hundreds of times slower than onnxruntime"
            )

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
        output_names: Iterable[str] | None,
        feeds: Mapping[str, Any] | None = None,
        run_options: AnyOptions = None,
        *,
        input_feed: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them for None."""
        names = _rereadable(output_names)
        return self._run(names, input_feed if feeds is None else feeds, run_options)

    def _run(
        self, names: Sequence[str] | None, feeds: Mapping[str, Any] | None, run_options: AnyOptions
    ) -> list[Any]:
        if run_options is not None:
            options.check_run_options(run_options)
        if isinstance(names, str):
            raise TypeError(f"output_names must be a list of names, got {names!r}")
        if unknown := [name for name in names or () if name not in self._places]:
            raise ValueError(f"unknown output {unknown[0]!r}; the model gives {list(self._places)}")
        program, inputs = self._bind(feeds)
        heeding = run_options and stop_check.set(partial(options.stop_if_told, run_options))
        try:
            results = program(*inputs)
        except OverflowError as error:
            raise ValueError(f"an axis or size in the model is out of range: {error}") from None
        finally:
            if heeding:
                stop_check.reset(heeding)
        self._latest = program
        return [results[self._places[name]] for name in names] if names else results

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], UserData, str], object],
        user_data: UserData,
        run_options: AnyOptions = None,
    ) -> None:
        """Run on another thread, which then calls `callback(results, user_data, error)`.

        The error is a message, and is empty if the run succeeded.
        """
        if not callable(callback):
            raise TypeError(f"callback must be a function, got {type(callback).__name__}")
        names, feeds = _rereadable(output_names), dict(input_feed)
        for name, kind in self._types.items():
            if name not in feeds and not kind.HasField("optional_type"):
                raise ValueError(f"input {name!r} is missing from the feeds")

        def work() -> None:
            try:
                results, message = self._run(names, feeds, run_options), ""
            except Exception as error:
                results, message = [], str(error) or repr(error)
            try:
                callback(results, user_data, message)
            except Exception:
                logging.getLogger("onednn_ops").exception("the callback of run_async failed")

        _workers(os.getpid()).submit(contextvars.copy_context().run, work)

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, AnyValue],
        run_options: AnyOptions = None,
    ) -> list[AnyValue]:
        results = self._run(_rereadable(output_names), input_dict_ort_values, run_options)
        return [*map(self._as_value, results)]

    def _as_value(self, result: Array) -> AnyValue:
        return OrtValue(result)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: AnyOptions = None) -> None:
        if not isinstance(iobinding, IOBinding):
            raise TypeError(f"expected this session's io_binding(), got {type(iobinding)}")
        if not (names := list(iobinding._targets)):
            raise ValueError("no output is bound")
        iobinding._deliver(self._run(names, iobinding._feeds, run_options), self._as_value)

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
        return options.get_available_providers()

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {options.CPU: {}}

    def set_providers(
        self, providers: Providers = None, provider_options: ProviderOptions = None
    ) -> None:
        self._choose(providers, provider_options)

    def get_session_options(self) -> AnyOptions:
        return self._sess_options or options.SessionOptions()

    def enable_fallback(self) -> None:
        """There is no other provider to fall back from."""

    disable_fallback = enable_fallback

    def end_profiling(self) -> str:
        """The name of no file, as from onnxruntime with profiling off. See `explain`."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def get_modelmeta(self) -> Any:
        return SimpleNamespace(**deepcopy(self._metadata))
