"""Makes sure that code under `torch.compile` runs compiled, wherever in a call it is.

Dynamo runs a function eagerly, and for good, once it has compiled eight forms of it. It has no
public way to tell, so this module leans on its internals as of PyTorch 2.13.
"""

import copy
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import CodeType
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")
NO_LIMITS = {"recompile_limit": 1 << 20, "accumulated_recompile_limit": 1 << 20}


class EntersCompiledCode(BaseException):
    """No `Exception`, so that the code under test does not catch it."""


def _dynamo() -> Any:
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo if dynamo and sys.modules["torch"].__version__ >= "2.13" else None


def _on_entry(notice: Callable[[], None]) -> AbstractContextManager[Any]:
    """Every compiled function asks this one question as it is entered, before it changes state."""
    if not _dynamo():
        return nullcontext()
    frames = _dynamo().eval_frame
    usual = frames.is_jit_tracing
    return mock.patch.object(frames, "is_jit_tracing", lambda: notice() or usual())


def until_compiled(call: Callable[[], T]) -> T:
    """Raises `EntersCompiledCode` in place of running any."""

    def stop() -> None:
        raise EntersCompiledCode

    with _on_entry(stop):
        return call()


def eagerly(call: Callable[[], T]) -> T:
    """For calls that only ask what the reference accepts, and are worth no compilation."""
    with sys.modules["torch"].compiler.set_stance("force_eager"):
        return call()


class Compilations:
    """As a context, it takes back what the check compiled, which would use up the user's limit."""

    def __init__(self) -> None:
        self.codes: set[CodeType] = set()
        self.shapes_seen: dict[Any, Any] | None = None
        self.was_reset = False

    def __enter__(self) -> "Compilations":
        return self

    def __exit__(self, *_: object) -> None:
        for code in self.codes:
            _dynamo().eval_frame.remove_from_cache(code)
        if self.shapes_seen is not None:
            # Or sizes that only the check varied would stay symbolic.
            _dynamo().pgo.get_code_state().clear()
            _dynamo().pgo.get_code_state().update(self.shapes_seen)

    def run(self, call: Callable[[], T]) -> tuple[T, bool]:
        """The result, and whether each compiled function that was entered ran compiled."""
        dynamo, entries = _dynamo(), []
        if self.shapes_seen is None:
            self.shapes_seen = copy.deepcopy(dict(dynamo.pgo.get_code_state()))
        count_frames = dynamo.eval_frame.set_fullgraph_compiled_frame_count
        with (
            _on_entry(lambda: entries.append(None)),
            dynamo.config.patch(**NO_LIMITS, suppress_errors=False),
            dynamo.convert_frame.register_bytecode_hook(lambda code, _: self.codes.add(code)),
        ):
            count_frames(0)
            try:
                result = call()
            finally:
                compiled = count_frames(-1) >= len(entries)
        if compiled or self.was_reset:
            return result, compiled
        # The function may have met the limit before the check, and only a reset undoes that.
        self.was_reset = True
        dynamo.reset_code_caches()
        return self.run(call)
