"""What onnxruntime.InferenceSession builds under install(), and its way back to onnxruntime."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.compiler.graph import Graph
from onednn_ops.onnx import options
from onednn_ops.onnx.blending import blend
from onednn_ops.onnx.io_binding import IOBinding
from onednn_ops.onnx.loader import as_source
from onednn_ops.onnx.options import AnyOptions, ProviderOptions, Providers
from onednn_ops.onnx.ort_value import AnyValue, OrtValue, contents_of
from onednn_ops.onnx.session import InferenceSession
from onednn_ops.onnx.slow_nodes import slow_operators
from onednn_ops.runtime import threads

# How we turn a model or a feed down. Any other error is a fault of ours, and is not hidden.
REFUSALS = (NotImplementedError, ValueError, TypeError, IndexError, OSError)
# Options whose effect the caller may count on.
_NEED_ONNXRUNTIME = (
    "enable_profiling",
    "optimized_model_filepath",
    "register_custom_ops_library",
    "add_free_dimension_override_by_name",
    "add_free_dimension_override_by_denotation",
)
# The private state of onnxruntime's session, which its own methods and some libraries read.
_THEIR_STATE = (
    "_sess", "_inputs_meta", "_outputs_meta", "_overridable_initializers", "_model_meta",
    "_providers", "_provider_options", "_fallback_providers", "_from_model_package",
    "_input_meminfos", "_output_meminfos", "_input_epdevices", "_captured_graph_bindings",
)  # fmt: skip
_log = logging.getLogger("onednn_ops")


class Request(NamedTuple):
    """The arguments of onnxruntime's constructor."""

    model: Any
    sess_options: AnyOptions
    providers: Providers
    provider_options: ProviderOptions
    keywords: dict[str, object]

    def build(self, session: object, initialise: Callable[..., None]) -> None:
        settings = options.for_onnxruntime(self.sess_options), *self[2:4]
        initialise(session, self.model, *settings, **self.keywords)

    def log(self, reason: object) -> None:
        name = os.fspath(self.model) if isinstance(self.model, str | os.PathLike) else "a model"
        _log.warning("onednn_ops: %s stays on onnxruntime: %s", name, " ".join(str(reason).split()))


class Hosted(InferenceSession):
    """A session that a library asked of onnxruntime, whose options were not chosen with us in mind.

    So it gets no more threads than the process has, and ORT_DISABLE_ALL leaves our passes on.
    """

    def __init__(self, request: Request, precision: str) -> None:
        model, sess_options, providers, provider_options, keywords = request
        options.refuse_changes(sess_options)
        self._threads = min(options.thread_count(sess_options), threads.count)
        self.__setstate__((as_source(model), precision, (), None, ()))
        self._remember(model, sess_options, keywords)
        self._choose(providers, provider_options)
        if options.turns_passes_off(sess_options):
            options.say_once(["graph_optimization_level"])


class _Engine(Hosted):
    """Refuses what onnxruntime does better, and asks onnxruntime about whatever a run refuses."""

    def __init__(self, request: Request, precision: str, initialise: Callable[..., None]) -> None:
        given = request.sess_options
        if others := options.read_providers(request.providers, request.provider_options)[0]:
            raise NotImplementedError(f"it asks for {others[0]}")
        if given is not None and not hasattr(given, "intra_op_num_threads"):
            raise TypeError(f"sess_options is a {type(given).__name__}")
        if hasattr(given, "has_providers") and given.has_providers():
            raise NotImplementedError("its options choose providers")
        if needed := [x for x in options.without_effect(given) if x in _NEED_ONNXRUNTIME]:
            raise NotImplementedError(f"its options use {needed[0]}")
        super().__init__(request, precision)
        found = str(self._source) if isinstance(self._source, Path) else self._source
        self._request, self._initialise = request._replace(model=found), initialise
        self._theirs: Any = None
        self._lock = threading.RLock()

    def _review(self, graph: Graph) -> None:
        if slow := slow_operators(graph):
            raise NotImplementedError(f"{', '.join(slow)} would run in onnx.reference")

    def theirs(self) -> Any:
        """onnxruntime's session for the same request, made when it is first needed."""
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

        with self._lock:
            if self._theirs is None:
                self._request.build(made := object.__new__(InferenceSession), self._initialise)
                self._theirs = made
            return self._theirs

    def hand_back(self, reason: object) -> Any:
        with self._lock:
            theirs = self.theirs()
            if self._in_onednn_ops:
                self._in_onednn_ops = False
                self._request.log(reason)
                # This frees our weights. A run that has just begun is refused, and follows.
                vars(self).update(_usual=None, _latest=None, _variants=None)
            return theirs

    def _run(
        self, names: Sequence[str] | None, feeds: Mapping[str, Any] | None, run_options: AnyOptions
    ) -> list[Any]:
        refusal = ""
        if self._in_onednn_ops:
            try:
                return super()._run(names, feeds, run_options)
            except REFUSALS as error:
                refusal = str(error)
        if isinstance(feeds, Mapping):
            feeds = {name: x.numpy() if type(x) is OrtValue else x for name, x in feeds.items()}
        # If the feeds are at fault, the caller gets the error that it knows, and we carry on.
        results = self.theirs().run(names, feeds, options.for_onnxruntime(run_options))
        self.hand_back(refusal)
        return results

    def _as_value(self, result: Array) -> AnyValue:
        """onnxruntime's own if it can be, since it may go on to a session that stayed there."""
        import onnxruntime

        if not (isinstance(result, np.ndarray) and result.dtype.char in "?bBhHiIlLqQefd"):
            return OrtValue(result)
        # A copy: over our memory, the array that its numpy() gives would not keep that alive.
        value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(result.shape, result.dtype)
        contents_of(value)[...] = result
        return value

    def io_binding(self) -> IOBinding:
        import onnxruntime

        return onnxruntime.IOBinding(self)

    def set_providers(
        self, providers: Providers = None, provider_options: ProviderOptions = None
    ) -> None:
        if others := options.read_providers(providers, provider_options)[0]:
            self.theirs().set_providers(providers, provider_options)
            self.hand_back(f"it asks for {others[0]}")
        else:
            super().set_providers(providers, provider_options)


def _forwarded(name: str) -> Callable[..., object]:
    @wraps(getattr(InferenceSession, name))
    def method(self: Switched, *args: object, **kwargs: object) -> object:
        engine = self._onednn_ops
        return getattr(engine if engine._in_onednn_ops else engine.theirs(), name)(*args, **kwargs)

    return method


class Switched(InferenceSession):
    """It holds only its engine, so that no attribute of a subclass can clash with one of ours."""

    _onednn_ops: _Engine
    _unblended: type

    def __init__(self, *args: object, **kwargs: object) -> None:
        """Reached by `type(session)(...)`, or when a session is initialised again."""
        _unswitch(self)
        _their_class(type(self)).__init__(self, *args, **kwargs)

    def __getattr__(self, name: str) -> object:
        if name == "_onednn_ops":
            raise AttributeError(name)
        if name in _THEIR_STATE:
            return getattr(self._onednn_ops.hand_back(f"its {name} is read"), name)
        return getattr(self._onednn_ops, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """onnxruntime's cannot be pickled, so some subclasses do it their own way."""
        if hasattr(self._unblended, "__setstate__"):
            return object.__new__, (self._unblended,), self.__getstate__()
        return object.__new__, (InferenceSession,), self._onednn_ops.__reduce__()[2]

    def run_with_iobinding(self, iobinding: Any, run_options: AnyOptions = None) -> None:
        """A binding goes with the side that made it."""
        engine = self._onednn_ops
        side = engine if isinstance(iobinding, IOBinding) else engine.theirs()
        side.run_with_iobinding(iobinding, run_options)


for _name in vars(InferenceSession).keys() - vars(Switched).keys():
    if not _name.startswith("_"):
        setattr(Switched, _name, _forwarded(_name))


def _their_class(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__.startswith("onnxruntime.capi"))


def _unswitch(session: object) -> None:
    if isinstance(session, Switched):
        vars(session).pop("_onednn_ops", None)
        session.__class__ = session._unblended


def switch(session: Any, request: Request, precision: str, initialise: Callable[..., None]) -> None:
    """Make a new object of onnxruntime's class ours, or else `initialise` it as theirs."""
    _unswitch(session)
    try:
        engine = _Engine(request, precision, initialise)
    except REFUSALS as error:
        reason = str(error)
    else:
        blend(session, _their_class(type(session)), Switched)
        session._onednn_ops = engine
        return
    request.build(session, initialise)
    request.log(reason)
