"""Finds what a traced function stored in its private copy, which would have outlived the call.

Counters and lists that it only adds to are let pass: they are *tallies*. Whether it reads them too
shows in a second attempt, which has stand-ins for them.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from onednn_ops.base import trees
from onednn_ops.jitting.cells import Recorder
from onednn_ops.jitting.guard import is_value, same
from onednn_ops.jitting.library import Refused
from onednn_ops.jitting.numbers import Number

Path = tuple[Any, ...]  # names are strings; an item's key or index is inside a tuple
MISSING: Any = object()


class Holder(NamedTuple):
    """A copy that the function could store into: a container, or something with named parts."""

    path: Path
    contents: Callable[[], Mapping[Any, Any]]
    given: dict[Any, Any]  # what we put there
    put: Callable[[Any, Any], object]  # stores into the original
    named: bool = True


class _Log(Refused):
    """Stands for a list that may be added to, and not read."""

    def __getattribute__(self, name: Any = "", *args: Any, **kwargs: Any) -> Any:
        if name in ("append", "extend"):
            return getattr(object.__getattribute__(self, "added"), name)
        return super().__getattribute__(name)


class Changes:
    def __init__(self, recording: Recorder, tallies: set[Path]) -> None:
        self.recording, self.tallies = recording, tallies
        self.learnt = False  # whether it found a new tally
        self._logs: list[tuple[Path, list[Any], list[Any]]] = []
        self._counters: dict[str, Path] = {}

    def stand_in(self, x: Any, v: str, path: Path) -> Any:
        """For a tally; anything else stays as it is."""
        if path not in self.tallies or type(x) not in (list, int, float):
            return x
        self.recording.guard.require(f"type({v}) is {type(x).__name__}")
        if type(x) is not list:
            self._counters[v] = path
            return Number(self.recording, x, v, frozenset([v]))
        log, added = _Log(partial(self._refuse, path)), list[Any]()
        object.__setattr__(log, "added", added)
        self._logs.append((path, added, x))
        return log

    def find(self, holders: list[Holder]) -> list[Callable[[], object]]:
        """What is to be done to the original tallies. Any other change ends the trace."""
        effects: list[Callable[[], object]] = []
        found: set[Path] = set()
        for holder in holders:
            now, given = holder.contents(), holder.given
            for key in {**given, **now}:
                old, new = given.get(key, MISSING), now.get(key, MISSING)
                if old is new or (is_value(old) and same(old, new)):
                    continue
                path = (*holder.path, key if holder.named else (key,))
                own = type(old) is type(new) is Number and new._parts == old._parts
                if own and path in self.tallies:
                    effects.append(partial(holder.put, key, new._value))
                elif isinstance(old, int | float) and isinstance(new, int | float):
                    found.add(path)
                elif old is MISSING and not holder.named and _name_in(holder.path):
                    found.add(holder.path)
                else:
                    self._refuse(path)
        for path, added, real in self._logs:
            if not all(is_value(x) or type(x) is type for x in trees.flatten(added)[0]):
                self._refuse(path)
            effects.append(partial(real.extend, added))
        if found:
            self.learnt = not found <= self.tallies
            self.tallies |= found
            self._refuse(next(iter(found)))
        return effects

    def check_unread(self) -> None:
        for variable in self.recording.used.intersection(self._counters):
            self._refuse(self._counters[variable])

    def _refuse(self, path: Path) -> None:
        self.recording.fail(
            f"it changes {_name_in(path) or 'an argument'}, which outlives the call"
        )


def _name_in(path: Path) -> str | None:
    return next((part for part in path[:0:-1] if type(part) is str), None)
