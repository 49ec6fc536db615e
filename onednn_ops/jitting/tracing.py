"""One traced call, on a private copy. Nothing outside is changed until it is committed."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onednn_ops.base.sizes import is_fixed
from onednn_ops.jitting.arrays import tracer
from onednn_ops.jitting.cells import Cell, GaveUp, is_array
from onednn_ops.jitting.changes import Changes, Path
from onednn_ops.jitting.compiled import Compiled
from onednn_ops.jitting.copying import DIFFERENTIATED, Copier
from onednn_ops.jitting.guard import Args, Kwargs, same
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
    # The numbers and the sizes that were met. One that has had two values is None from then on.
    seen: dict[Path, Any] = field(default_factory=dict)
    tallies: set[Path] = field(default_factory=set)  # counters and lists that are added to
    symbolic: bool = True  # whether the function can do with stand-ins for those that change
    constructs: bool = False  # as in Library

    def varies(self, path: Path, value: Any) -> bool:
        if not same(value, self.seen.setdefault(path, value)):
            self.seen[path] = None
        return self.symbolic and self.seen[path] is None


class Attempt:
    """It leaves `compiled`, or else a `failure`."""

    def __init__(self, f: Callable[..., Any], args: Args, kwargs: Kwargs, history: History) -> None:
        self.history, self.recording = history, Recording(home_of(f), history.insists)
        self.library = Library(self.recording, history.constructs)
        self.changes = Changes(self.recording, history.tallies)
        self.compiled: Compiled | None = None
        self.error: Exception | None = None  # what the function raised
        self.symbolic = False  # whether it had stand-ins for changing numbers
        self._copier = Copier(self.library, self._stand_in)
        try:
            with self.recording:
                self._trace(f, args, kwargs)
        except Mistake as mistake:
            raise RuntimeError(*mistake.args) from mistake.__cause__
        except GaveUp:
            pass
        finally:  # a tracer that was kept somewhere goes on acting as its value
            self.recording.thread, self.recording.level = None, 1
        self.failure = self.recording.failure
        if self.failure:
            self.compiled = None
            self.release()

    def _trace(self, f: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
        recording, copy, state = self.recording, self._copier.copy, random_state()
        # Arguments come first, so that the guard of another shape fails soonest.
        args, kwargs = copy(args, "args", ("args",)), copy(kwargs, "kwargs", ("kwargs",))
        twin = copy(f, "f", ("f",))
        try:
            result = twin(*args, **kwargs)
        except Exception as error:
            if not recording.failure:
                self.error = error
                recording.failure = self._raised_at(error), f"it raised {error!r} on a stand-in"
        if recording.failure:
            return
        if state != random_state():
            recording.fail(RANDOM)
        self.library.effects += self.changes.find(self._copier.holders)
        self.compiled = Compiled(recording, self._copier, result)
        self.changes.check_unread()

    @property
    def has_own_error(self) -> bool:
        """An error that mentions no stand-in is most likely one that the function has anyway."""
        ours = ("Traced", "Number", "Proxy", "_Kind")
        return self.error is not None and not any(word in str(self.error) for word in ours)

    def _raised_at(self, error: Exception) -> Place:
        place, entry = self.recording.home, error.__traceback__
        while entry:
            if id(entry.tb_frame.f_globals) in self.recording.scopes:
                place = entry.tb_frame.f_code.co_filename, entry.tb_lineno
            entry = entry.tb_next
        return place

    def _stand_in(self, x: Any, v: str, path: Path) -> Any:
        recording, guard, kind = self.recording, self.recording.guard, type(x)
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
        if (tally := self.changes.stand_in(x, v, path)) is not x:
            return tally
        if kind in (*_INTEGERS, float, np.float64) and self.history.varies(path, x):
            guard.require(f"type({v}) is {guard.constant(kind)}")
            self.symbolic, dim = True, None
            if kind in _INTEGERS:
                dim = guard.symbol(guard.scope.count(int(x)), f"int({v})")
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

    def commit(self) -> None:
        for effect in self.library.effects:
            effect()

    def release(self) -> None:
        """Let the call's arrays go now: the copy is full of cycles, which would hold them."""
        self._copier.release()
        self.recording.read_roots.clear()
        self.recording.written.clear()
        self.library.effects.clear()


def trace(f: Callable[..., Any], args: Args, kwargs: Kwargs, history: History) -> Attempt:
    """Tries again for as long as a failure suggests another way."""
    symbolic, first = history.symbolic, None
    while (attempt := Attempt(f, args, kwargs, history)).failure:
        if attempt.changes.learnt:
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
