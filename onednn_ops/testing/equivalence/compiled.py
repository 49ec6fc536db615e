"""Makes sure that code under `torch.compile` runs compiled, wherever in a call it is.

Dynamo runs a function eagerly, and for good, once it has compiled eight forms of it. It has no
public way to tell, so this module leans on its internals as of PyTorch 2.13. Where those are
missing it lifts the limit all the same, and owns that it could not watch.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from types import CodeType
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")
NO_LIMITS = {"cache_size_limit": 1 << 20, "accumulated_cache_size_limit": 1 << 20}
INTERNALS = attrgetter(
    "eval_frame._callback_from_stance",
    "eval_frame.remove_from_cache",
    "eval_frame.set_fullgraph_compiled_frame_count",
    "convert_frame.register_bytecode_hook",
    "pgo.get_code_state",
    "reset_code_caches",
)


def _dynamo() -> Any:
    """None unless it is loaded, and has what we need."""
    dynamo = sys.modules.get("torch._dynamo")
    try:
        return dynamo if INTERNALS(dynamo) else None
    except AttributeError:
        return None


def _frames_compiled() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return int(utils.counters["frames"]["total"]) if utils else 0


class Compilations:
    """As a context, it takes back what the check compiled, which would use up the user's limit."""

    def __init__(self) -> None:
        self.entries = 0  # into compiled functions, by the last call
        self.unwatched = False  # whether something was compiled, but never by `run`
        self._codes: set[CodeType] = set()
        self._shapes_seen: dict[Any, Any] | None = None
        self._was_reset = False
        self._frames = _frames_compiled()
        self._limits = ExitStack()

    def __enter__(self) -> "Compilations":
        if dynamo := sys.modules.get("torch._dynamo"):
            self._limits.enter_context(dynamo.config.patch(**NO_LIMITS))
        return self

    def __exit__(self, *_: object) -> None:
        self._limits.close()
        if self._shapes_seen is None:
            self.unwatched = _frames_compiled() > self._frames
            return
        dynamo = _dynamo()
        for code in self._codes:
            dynamo.eval_frame.remove_from_cache(code)
        # Or sizes that only the check varied would stay symbolic.
        dynamo.pgo.get_code_state().clear()
        dynamo.pgo.get_code_state().update(self._shapes_seen)

    @contextmanager
    def _counting_entries(self) -> Iterator[None]:
        frames = _dynamo().eval_frame
        usual, self.entries = frames._callback_from_stance, 0

        def on_entry(compiler: Any) -> Any:
            self.entries += bool(compiler)
            return usual(compiler)

        with mock.patch.object(frames, "_callback_from_stance", on_entry):
            yield

    def eagerly(self, call: Callable[[], T]) -> T:
        """For calls that only ask what a function accepts, and are worth no compilation."""
        if not _dynamo():
            result = call()
            if not _dynamo():  # a function that calls torch.compile itself loads it
                return result
        with self._counting_entries(), sys.modules["torch"].compiler.set_stance("force_eager"):
            return call()

    def run(self, call: Callable[[], T]) -> tuple[T, bool]:
        """The result, and whether each compiled function that was entered ran compiled."""
        dynamo = _dynamo()
        if self._shapes_seen is None:
            self._shapes_seen = copy.deepcopy(dict(dynamo.pgo.get_code_state()))
        count_frames = dynamo.eval_frame.set_fullgraph_compiled_frame_count
        with (
            self._counting_entries(),
            dynamo.config.patch(**NO_LIMITS, suppress_errors=False),
            dynamo.convert_frame.register_bytecode_hook(lambda code, _: self._codes.add(code)),
        ):
            count_frames(0)
            try:
                result = call()
            finally:
                compiled = count_frames(-1) >= self.entries
        if compiled or self._was_reset:
            return result, compiled
        # The function may have met the limit before the check, and only a reset undoes that.
        self._was_reset = True
        dynamo.reset_code_caches()
        return self.run(call)
