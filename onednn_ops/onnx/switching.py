"""install(): make the libraries that build onnxruntime's sessions build ours."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from onednn_ops.compiler.passes.rounding import Precision
from onednn_ops.onnx import options
from onednn_ops.onnx.io_binding import IOBinding, let_bind_our_sessions
from onednn_ops.onnx.options import AnyOptions, ProviderOptions, Providers
from onednn_ops.onnx.ort_value import OrtValue
from onednn_ops.onnx.switched import Hosted, Request, switch

_lock = threading.Lock()
_active: list[Installation] = []  # the latest decides
_patches = ExitStack()


class Installation:
    """In force from its making until `undo()`, or the end of a `with` block."""

    def __init__(self, precision: str) -> None:
        self.precision = precision
        with _lock:
            if not _active:
                _patch()
            _active.append(self)

    def undo(self) -> None:
        """Sessions that were built meanwhile stay as they are."""
        with _lock:
            if self in _active:
                _active.remove(self)
            if not _active:
                _patches.close()

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def install(precision: str = "fp32") -> Installation:
    """From now on `onnxruntime.InferenceSession` builds ours, however and whenever it is imported.

    A model that onnxruntime serves better stays there, with a line on the logger "onednn_ops".
    Without onnxruntime, `import onnxruntime` gives a stand-in. A `with` block undoes it at its end.
    """
    Precision.checked(precision, ())
    return Installation(precision)


def onnxruntime_session(model: object, sess_options: AnyOptions, providers: Providers) -> Any:
    """One of onnxruntime's own, even under install()."""
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    session = object.__new__(InferenceSession)
    inspect.unwrap(InferenceSession.__init__)(session, model, sess_options, providers)
    return session


def _precision() -> str | None:
    return next((each.precision for each in _active[-1:]), None)


def _patch() -> None:
    """Classes are changed in place, which reaches every name for them and every subclass."""
    try:
        import onnxruntime
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
    except ImportError:
        _patches.enter_context(_standing_in())
        return
    let_bind_our_sessions(onnxruntime.IOBinding)
    _wrap(InferenceSession, "__init__", _switching)
    for ours in (options.SessionOptions, options.RunOptions):
        theirs = getattr(onnxruntime, ours.__name__)
        for name in vars(ours).keys() & vars(theirs).keys():
            if name.startswith(("add_", "register_")):
                _wrap(theirs, name, _watching)


def _wrap(owner: type, name: str, wrapper: Callable[[Any], Callable[..., None]]) -> None:
    _patches.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, wraps(original := getattr(owner, name))(wrapper(original)))


def _switching(original: Callable[..., None]) -> Callable[..., None]:
    def initialise(self: object, *args: Any, **kwargs: Any) -> None:
        if precision := _precision():
            switch(self, _request(*args, **kwargs), precision, original)
        else:
            original(self, *args, **kwargs)

    return initialise


def _request(
    path_or_bytes: object,
    sess_options: AnyOptions = None,
    providers: Providers = None,
    provider_options: ProviderOptions = None,
    **keywords: object,
) -> Request:
    return Request(path_or_bytes, sess_options, providers, provider_options, keywords)


def _watching(original: Callable[..., None]) -> Callable[..., None]:
    def method(self: object, *args: object, **kwargs: object) -> None:
        original(self, *args, **kwargs)
        options.watched.setdefault(self, []).append((original.__name__, args))

    return method


class _Alone(Hosted):
    """The stand-in's InferenceSession, which has no onnxruntime to leave a model to."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(_request(*args, **kwargs), _precision() or "fp32")


def _silent(*args: object) -> None:
    """We have no native log and no telemetry to turn off."""


@contextmanager
def _standing_in() -> Iterator[None]:
    module = ModuleType(name := "onnxruntime", "onednn_ops, standing in for onnxruntime.")
    shared = (
        options.SessionOptions,
        options.RunOptions,
        options.GraphOptimizationLevel,
        options.ExecutionMode,
        options.ExecutionOrder,
        options.get_available_providers,
        IOBinding,
        OrtValue,
    )
    vars(module).update(
        {each.__name__: each for each in shared},
        __spec__=ModuleSpec(name, None),
        __version__="1.20.0",  # for libraries that ask for a minimum
        InferenceSession=_Alone,
        get_all_providers=options.get_available_providers,
        get_device=lambda: "CPU",
        set_default_logger_severity=_silent,
        set_default_logger_verbosity=_silent,
        disable_telemetry_events=_silent,
    )
    before = {name: sys.modules[name]} if name in sys.modules else {}
    sys.modules[name] = module
    try:
        yield
    finally:
        sys.modules.pop(name, None)
        sys.modules.update(before)
