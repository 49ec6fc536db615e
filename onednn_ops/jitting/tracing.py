"""One traced call, on a private copy. Nothing outside is changed until it is committed."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from onednn_ops.base import trees
from onednn_ops.base.sizes import is_fixed
from onednn_ops.jitting.arrays import tracer
from onednn_ops.jitting.cells import Cell, GaveUp, is_array
from onednn_ops.jitting.compiled import Compiled
from onednn_ops.jitting.copying import DIFFERENTIATED, MISSING, Copier, Holder, Path
from onednn_ops.jitting.guard import is_value, same
from onednn_ops.jitting.ledger import Place
from onednn_ops.jitting.library import RANDOM, Library, random_state
from onednn_ops.jitting.numbers import Number
from onednn_ops.jitting.recording import Mistake, Recording

_INTEGERS = (int, np.int64, np.int32)


def home_of(f: Any) -> Place:
    f = inspect.unwrap(getattr(f, "func", f))
    code = getattr(f, "__code__", None) or getattr(type(f).__call__, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("<unknown>", 0)


@dataclass
class History:
    """How to trace one form of arguments, with what earlier traces have taught."""

    insists: bool  # the function must not run as written
    prepares: bool = False  # it needs the passes that a model gets as it loads
    # The numbers and the sizes that were met. One that has had two values is None from then on.
    seen: dict[Path, Any] = field(default_factory=dict)
    tallies: set[Path] = field(default_factory=set)  # counters and lists that are added to
    symbolic: bool = True  # whether the function can do with stand-ins for those that change
    constructs: bool = False  # as in Library

    def varies(self, path: Path, value: Any) -> bool:
        if not same(value, self.seen.setdefault(path, value)):
            self.seen[path] = None
        return self.symbolic and self.seen[path] is None


class _Log:
    """Stands for a list that the function only appends to."""

    __class__ = property(lambda self: list)

    def __init__(self) -> None:
        self.added: list[Any] = []
        self.append, self.extend = self.added.append, self.added.extend

    def _read(self, *args: Any) -> Any:
        raise TypeError("it reads a list that it adds to")

    __bool__ = __eq__ = __repr__ = _read


class Attempt:
    """It leaves `compiled`; or else a `failure`, which is the function's own if it `raised`."""

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any, history: History) -> None:
        self.history, self.recording = history, Recording(home_of(f), history.insists)
        self.library = Library(self.recording, history.constructs)
        self.compiled: Compiled | None = None
        self.own_error: Exception | None = None
        self.raised = self.symbolic = self.learnt = False
        self._logs: list[tuple[Path, _Log, list[Any]]] = []
        self._counters: dict[str, Path] = {}
        recording, copier, state = (
            self.recording,
            Copier(self.library, self._stand_in),
            random_state(),
        )
        try:
            with recording:
                # Arguments come first, so that the guard of another shape fails soonest.
                args, kwargs = (
                    copier.copy(args, "args", ("args",)),
                    copier.copy(kwargs, "kwargs", ("kwargs",)),
                )
                result = copier.copy(f, "f", ("f",))(*args, **kwargs)
                if state != random_state():
                    recording.fail(RANDOM)
                self._find_changes(copier.holders)
                compiled = Compiled(recording, copier, result, history.prepares)
                for variable in recording.used.intersection(self._counters):
                    self._changed(self._counters[variable])
                self.compiled = None if recording.failure else compiled
        except Mistake as mistake:
            raise RuntimeError(*mistake.args) from mistake.__cause__
        except GaveUp:
            pass
        except Exception as error:
            self.raised = not recording.failure
            # An error that mentions no stand-in is most likely one that the function has anyway.
            ours = any(
                word in str(error) for word in ("Traced", "Number", "Proxy", "_Log", "_Kind")
            )
            self.own_error = error if self.raised and not ours else None
            recording.failure = recording.failure or (
                self._raised_at(error),
                f"it raised {error!r} on a stand-in",
            )
        finally:
            recording.thread, recording.level = None, 1  # a tracer that was kept acts as its value
        self.failure = recording.failure

    def _raised_at(self, error: Exception) -> Place:
        place, entry = self.recording.home, error.__traceback__
        while entry:
            if id(entry.tb_frame.f_globals) in self.recording.scopes:
                place = entry.tb_frame.f_code.co_filename, entry.tb_lineno
            entry = entry.tb_next
        return place

    def _stand_in(self, x: Any, v: str, path: Path) -> Any:
        recording, guard, history, kind = (
            self.recording,
            self.recording.guard,
            self.history,
            type(x),
        )
        given = path[0] != "f"
        if is_array(x) and (kind is np.ndarray or (given and issubclass(kind, np.floating))):
            cell = Cell(x)
            cell.source, cell.captured = v, not given or str in map(type, path[1:])
            if kind is np.ndarray:
                cell.views = []
                self._guard_array(cell, path)
            else:
                guard.require(f"type({v}) is {guard.constant(kind)}")
            return tracer(recording, cell)
        tally = path in history.tallies
        if kind is list and tally:
            guard.require(f"type({v}) is list")
            self._logs.append((path, _Log(), x))
            return self._logs[-1][1]
        if (kind in _INTEGERS or kind is float) and (tally or history.varies(path, x)):
            guard.require(f"type({v}) is {guard.constant(kind)}")
            self.symbolic |= not tally
            self._counters |= {v: path} if tally else {}
            dim = (
                None
                if tally or kind is float
                else guard.symbol(guard.scope.count(int(x)), f"int({v})")
            )
            return Number(recording, x, v, frozenset([v]), dim)
        return x

    def _guard_array(self, cell: Cell, path: Path) -> None:
        x, v, guard = cell.value, cell.source, self.recording.guard
        guard.require(f"type({v}) is ndarray and {v}.dtype == {guard.constant(x.dtype)}")
        changing = [
            self.history.varies((*path, axis), n) and n > 1 for axis, n in enumerate(x.shape)
        ]
        if not any(changing):
            guard.require(f"{v}.shape == {x.shape} and {v}.strides == {x.strides}")
            return
        # Layouts decide what is a view, and the order of a result's axes.
        flags = x.flags.c_contiguous, x.flags.f_contiguous
        guard.require(
            f"{v}.ndim == {x.ndim} and ({v}.flags.c_contiguous, {v}.flags.f_contiguous) == {flags}"
        )
        if not any(flags):
            guard.require(f"{v}.strides == {x.strides}")
        sizes = [
            guard.scope.symbol(n) if own else n for n, own in zip(x.shape, changing, strict=True)
        ]
        cell.dims = tuple(guard.symbol(n, f"{v}.shape[{axis}]") for axis, n in enumerate(sizes))
        self.symbolic |= not is_fixed(*cell.dims)

    def _changed(self, path: Path) -> None:
        name = next((part for part in path[:0:-1] if type(part) is str), "an argument")
        self.recording.fail(f"it changes {name}, which outlives the call")

    def _find_changes(self, holders: list[Holder]) -> None:
        """Counters and lists that the function only adds to are let pass. Any other change is not.

        Whether it reads them shows in another attempt, which has stand-ins for them.
        """
        effects, found = self.library.effects, set[Path]()
        for holder in holders:
            now, given = holder.contents(), holder.given
            for key in {**given, **now}:
                old, new = given.get(key, MISSING), now.get(key, MISSING)
                if old is new or (is_value(old) and same(old, new)):
                    continue
                path = next(
                    (
                        p
                        for p in ((*holder.path, key), (*holder.path, (key,)))
                        if p in self.history.seen or p in self.history.tallies
                    ),
                    (*holder.path, key),
                )
                if (
                    type(old) is type(new) is Number
                    and path in self.history.tallies
                    and new._parts == old._parts
                ):
                    effects.append(partial(holder.put, key, new._value))
                elif (
                    path in self.history.seen
                    and isinstance(old, int | float)
                    and isinstance(new, int | float)
                ):
                    found.add(path)
                elif (
                    old is MISSING
                    and type(key) is int
                    and len(holder.path) > 2 - (holder.path[0] == "f")
                ):
                    found.add(holder.path)
                else:
                    self._changed(path)
        for path, log, real in self._logs:
            if not all(is_value(x) or type(x) is type for x in trees.flatten(log.added)[0]):
                self._changed(path)
            effects.append(partial(real.extend, log.added))
        if found:
            self.learnt = not found <= self.history.tallies
            self.history.tallies |= found
            self._changed(next(iter(found)))

    def commit(self) -> None:
        for effect in self.library.effects:
            effect()


def trace(f: Callable[..., Any], args: Any, kwargs: Any, history: History) -> Attempt:
    """Tries again for as long as a failure suggests another way."""
    symbolic, first = history.symbolic, None
    while (attempt := Attempt(f, args, kwargs, history)).failure:
        if attempt.learnt:
            continue
        first = first if history.constructs and first else attempt
        if attempt.failure[1] in (DIFFERENTIATED, RANDOM):
            break
        if attempt.symbolic:
            history.symbolic = False
        elif attempt.library.met_ndarray and not history.constructs:
            history.constructs, history.symbolic = True, symbolic
        else:
            history.symbolic, history.constructs = symbolic, False  # neither was to blame
            return first
    return attempt
