"""One traced call: stand-ins go into everything that the function can reach, and come out again."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from onednn_ops.base.errors import UnsupportedError
from onednn_ops.compiler.graph import Graph
from onednn_ops.jitting import library
from onednn_ops.jitting.arrays import Number, Traced
from onednn_ops.jitting.compiled import Compiled
from onednn_ops.jitting.reach import MISSING, Path, Reach, Slot, is_numeric, is_value, same
from onednn_ops.jitting.recording import ACTIVE, Place, Recording, plain

OUR_TYPES = ("Traced", "Number")
RANDOM = "it draws random numbers"


def home_of(f: Any) -> Place:
    f = inspect.unwrap(getattr(f, "func", f))
    code = getattr(f, "__code__", None) or getattr(type(f).__call__, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)


def _swap(slot: Slot, old: Any, new: Any) -> None:
    """What the function or another thread has stored or removed in the meantime stays so."""
    with suppress(LookupError, AttributeError, ValueError):
        if slot.get() is old:
            slot.put(new)


@contextmanager
def _patched(slots: list[Slot]) -> Iterator[None]:
    try:
        for slot in slots:
            _swap(slot, slot.original, slot.replacement)
        yield
    finally:
        for slot in slots:
            _swap(slot, slot.replacement, slot.original)


class Attempt:
    """Calls the function once. It leaves `compiled`, or else a `failure` and maybe a `result`."""

    def __init__(
        self, f: Callable[..., Any], args: Any, kwargs: Any, strict: bool, floats: dict[Path, Any]
    ) -> None:
        """`floats` holds the arguments' floats in earlier traces, and is brought up to date."""
        self.roots, self.floats = {"f": f, "args": args, "kwargs": kwargs}, floats
        self.compiled: Compiled | None = None
        self.result: Any = MISSING
        with Graph() as graph, Recording(graph, home_of(f), strict) as recording:
            self.recording = recording
            try:
                self._trace()
            except UnsupportedError:
                if not (strict and recording.failure):
                    raise
            finally:
                recording.thread = None
        recording.level = 1  # a tracer that was kept somewhere goes on acting as its value
        self.failure = recording.failure
        if strict and self.failure:
            recording.undo_writes()

    def _stand_in(self, x: Any, variable: str, path: Path) -> Any:
        given = path[0] != "f"
        if type(x) is float and given and not same(x, self.floats.setdefault(path, x)):
            self.floats[path] = None  # it varies
            return Number(self.recording, x, variable, {variable: x})
        if (type(x) is np.ndarray and is_numeric(x)) or (
            given and issubclass(type(x), np.floating)
        ):
            tracer = Traced(self.recording, x)
            tracer.source = variable
            tracer.captured = not given or str in map(type, path[1:])
            return tracer
        return library.stand_in(x)

    def _trace(self) -> None:
        recording = self.recording
        reach = Reach(self.roots, self._stand_in)
        if reach.obstacle or library.draws_unseen(reach):
            recording.fail(reach.obstacle or RANDOM)
            return
        states = library.random_states(reach)

        def on_entropy() -> None:
            if ACTIVE.get() is recording:
                recording.fail(RANDOM)

        f, args, kwargs = reach.roots.values()
        slots, token = [*reach.slots, *library.library_slots(on_entropy)], ACTIVE.set(recording)
        try:
            with _patched(slots):
                result = f(*args, **kwargs)
                outputs = Compiled.take_apart(result, reach)
        except TypeError as error:
            if error is recording.raised or not any(k in str(error) for k in OUR_TYPES):
                raise
            # Compiled code refused a tracer, so the function has to start again without any.
            recording.undo_writes()
            recording.fail(f"it needs a real array: {error}")
            return
        finally:
            ACTIVE.reset(token)
            after, kept = _without_tracers(self.roots)
        try:
            if states != library.random_states(reach):
                recording.fail(RANDOM)
            tallies = self._tallies(reach, after, kept)
            if not recording.failure:
                compiled = Compiled(recording, reach, *outputs, tallies)
                self.compiled = None if recording.failure else compiled
        finally:
            self.result = _without_tracers({"result": result})[0].roots["result"]

    def _tallies(self, before: Reach, after: Reach, kept: list[Path]) -> list[Path]:
        """Counters and logs that the function only adds to. Any other change ends the trace."""
        tallies = []
        for path in {**before.found, **after.found}:
            old, new = before.found.get(path, MISSING), after.found.get(path, MISSING)
            if old is MISSING and _is_in_library(path, before):
                continue
            if path in kept or not (same(old, new) or _is_remade(old, new)):
                end = max(i for i, part in enumerate(path) if type(part) is str) + 1
                name, holder = path[end - 1], path[:end]
                counts = is_value(old) and is_value(new) and old is not None
                logs = old is MISSING and type(before.found.get(holder)) is list
                held = before.found.get(holder)
                aliased = not is_value(held) and sum(x is held for x in before.found.values()) > 1
                used = end == 1 or aliased or name in before.read or name not in before.names
                if path in kept or used or not (counts or logs):
                    self.recording.fail(
                        f"it changes {name if end > 1 else 'an argument'}, which outlives the call"
                    )
                    break
                tallies.append(holder)
        return tallies


def _is_in_library(path: Path, before: Reach) -> bool:
    """The first walk did not go into the functions that it replaced."""
    holders = (before.found.get(path[:end]) for end in range(len(path)))
    return any(library.stand_in(x) is not x for x in holders)


def _is_remade(old: Any, new: Any) -> bool:
    """Some attributes are a new object each time; their parts are compared instead."""
    return type(old) is type(new) and (type(old) is tuple or inspect.ismethod(old))


def _without_tracers(roots: dict[str, Any]) -> tuple[Reach, list[Path]]:
    """Put values in the place of any tracers that the function stored, and say where those were."""
    kept = []

    def unwrapped(x: Any, variable: str, path: Path) -> Any:
        if isinstance(x, Traced):
            kept.append(path)
        return library.original(plain(x))

    reach = Reach(roots, unwrapped, every_attribute="result" in roots)
    for slot in reach.slots:
        _swap(slot, slot.original, slot.replacement)
    return reach, kept
