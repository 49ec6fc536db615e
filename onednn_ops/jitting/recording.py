"""Runs each call on real values, as NumPy would, and adds it to a graph.

NumPy's own result settles shapes, dtypes, errors and what is a view of what. Once something cannot
be recorded, the calls only run, so the function still ends with the right answer.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from onednn_ops.base import trees
from onednn_ops.base.dtypes import F32, F64, SCALARS
from onednn_ops.base.errors import UnsupportedError
from onednn_ops.base.settings import current, using
from onednn_ops.compiler.graph import Graph, Value
from onednn_ops.core.op import Attrs, Op
from onednn_ops.jitting import steps
from onednn_ops.jitting.arrays import Number, Recorder, Traced
from onednn_ops.jitting.reach import is_library, is_numeric
from onednn_ops.ops.views import BROADCAST

ACTIVE: ContextVar[Recording | None] = ContextVar("onednn_ops_jit", default=None)
Place = tuple[str, int]
MOST_NODES = 20_000
THREADS = "another thread uses its arrays"


def _is_array(x: Any) -> bool:
    return (type(x) is np.ndarray or issubclass(type(x), np.generic)) and is_numeric(x)


def plain(x: Any) -> Any:
    return x.value if isinstance(x, Traced) else x


class Recording(Recorder):
    def __init__(self, graph: Graph, home: Place, strict: bool) -> None:
        self.graph, self.home, self.strict = graph, home, strict
        self.thread: int | None = threading.get_ident()
        self.modes = current().device, np.geterr()
        self.failure: tuple[Place, str] | None = None
        self.inputs: list[str] = []  # the guard's expression for each of the graph's inputs
        self.read_roots: list[Traced] = []
        self.backups: list[tuple[Traced, Any]] = []  # the caller's arrays before their first write
        self.pinned: dict[str, float] = {}
        self.strangers: list[tuple[Any, Any]] = []  # plain arrays that were met, and their copies
        self.places: dict[str, Place] = {}
        self.raised: BaseException | None = None
        self._counts: Counter[str] = Counter()

    @property
    def is_live(self) -> bool:
        return self.failure is None and self.thread == threading.get_ident()

    def place(self) -> Place:
        """The line of the user's code that is running."""
        frame: Any = sys._getframe()
        while frame and frame.f_globals.get("__name__") != "onednn_ops.jitting.tracing":
            if not is_library(frame.f_globals.get("__name__")):
                return frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        return self.home

    def fail(self, why: str) -> None:
        if self.thread is not None and self.failure is None:
            ours = self.thread == threading.get_ident()
            self.failure = self.place(), why if ours else THREADS
            if self.strict and ours:
                raise UnsupportedError(why)

    def name_nodes(self, what: str) -> None:
        file, line = place = self.place()
        self._counts[name := f"{os.path.basename(file)}:{line}:{what}"] += 1
        name += f"#{self._counts[name]}" if self._counts[name] > 1 else ""
        self.graph.names, self.places[name] = (name,), place

    def buffer(self, array: Any) -> Any:
        """An array that the function made itself, and may yet fill with traced values."""
        return Traced(self, array) if self.is_live and _is_array(array) else array

    def read(self, x: Any) -> Any:
        """What stands for x in the graph, as x is now."""
        if not isinstance(x, Traced):
            if type(x) is not np.ndarray:
                return x
            owner = x.base if type(x.base) is np.ndarray else x
            self.strangers.append((weakref.ref(owner), owner.tobytes()))
            return x.copy()
        if x.is_constant:
            return x.concrete("") if type(x) is Number else x.value.copy()
        if x.parent is not None and (x.symbol is None or x.version != x.root.version):
            x.symbol, x.version = x.replay(self.read(x.parent)), x.root.version
        elif x.symbol is None:
            x.symbol = self.graph.input(x.dtype, x.shape)
            self.inputs.append(x.source if type(x.value) is np.ndarray else f"array({x.source})")
            self.read_roots.append(x)
        return x.symbol

    def _symbols(self, leaves: list[Any], elementwise: bool) -> list[Any]:
        """A varying float becomes an input, in the dtype that it takes from the array it meets."""
        others = [plain(x) for x in leaves if type(x) is not Number and type(x) not in SCALARS]
        dtypes = {getattr(x, "dtype", None) for x in others}
        if not elementwise or dtypes not in ({F32}, {F64}):
            return [*map(self.read, leaves)]
        (dtype,), symbols = dtypes, []
        for x in leaves:
            if type(x) is Number:
                self.inputs.append(f"array({x.code}, '{dtype}')")
            symbols.append(self.graph.input(dtype, ()) if type(x) is Number else self.read(x))
        return symbols

    def _admits(self, leaves: list[Any], kwargs: dict[str, Any]) -> bool:
        """Whether a call on these has to be recorded, and can be."""
        tracers = [x for x in leaves if isinstance(x, Traced)]
        if self.thread != threading.get_ident():
            self.fail(THREADS)
        if not self.is_live or all(x.is_constant for x in tracers):
            for x in tracers:
                if type(x) is Number:
                    x.concrete()
            return False
        if any(x.recording is not self for x in tracers):
            self.fail("it uses an array that was kept from an earlier call")
        elif any(type(x) in (FunctionType, MethodType) for x in leaves):
            self.fail("it hands NumPy a function to call")
        elif any(type(x) is not np.ndarray and issubclass(type(x), np.ndarray) for x in leaves):
            self.fail("it uses a subclass of ndarray")
        elif kwargs.get("overwrite_input"):
            self.fail("it lets NumPy overwrite an array")
        elif current().device != self.modes[0]:
            self.fail("it changes the device")
        elif np.geterr() != self.modes[1] and {*np.geterr().values()} - {"ignore", "warn"}:
            self.fail("it asks for floating-point errors to be raised")
        elif len(self.graph.nodes) > MOST_NODES:
            self.fail(f"it takes more than {MOST_NODES} steps")
        return self.is_live

    def _run(self, function: Any, structure: Any, leaves: list[Any], recorded: bool) -> Any:
        args, kwargs = trees.unflatten(structure, map(plain, leaves))
        if not recorded:
            return function(*args, **kwargs)
        try:
            with using(replace(current(), recorders=(), strict=False)):
                return function(*args, **kwargs)
        except Exception as error:
            self.raised, self.failure = error, self.failure or (self.place(), "it handles an error")
            raise

    def apply(self, op: Op, args: Sequence[Any], attrs: Attrs, out: Any = None) -> Any:
        def call(*operands: Any, out: Any = None) -> Any:
            return op(*operands, out=out, **attrs)

        call.__name__ = op.name
        kwargs = {} if out is None else {"out": out}
        return self.call(call, args, kwargs, lambda y, *operands: call(*operands), bool(op.formula))

    def call(
        self, function: Any, args: Any, kwargs: Any, rule: Any = None, elementwise: bool = False
    ) -> Any:
        if function in steps.METADATA or function in steps.LIKE:
            first = args[0] if args else None
            if isinstance(first, Traced) and not first.ragged and type(first) is not Number:
                result = function(first.value, *args[1:], **kwargs)
                return self.buffer(result) if type(result) is np.ndarray else result
        leaves, structure = trees.flatten((tuple(args), kwargs))
        if not self._admits(leaves, kwargs):
            result = self._run(function, structure, leaves, False)
            return self._wrapped(function, structure, leaves, result, None, None)
        name = getattr(function, "__name__", "")
        self.name_nodes(name)
        if outs := [out for out in trees.flatten(kwargs.get("out"))[0] if out is not None]:
            if len(outs) > 1 or "where" in kwargs:
                self.fail("it has out= with where=, or several of them")
            self._before_write(outs[0])
            kwargs = {key: value for key, value in kwargs.items() if key != "out"}
        operands, form = trees.flatten((tuple(args), kwargs))
        symbols = self._symbols(
            operands, elementwise or (type(function) is np.ufunc and not kwargs)
        )
        pure = self._run(function, form, operands, True) if outs else None
        result = self._run(function, structure, leaves, True)
        results = trees.flatten(pure if outs else result)[0]
        orders = [x for x in operands if type(x) is str and x.upper() in ("K", "A")]
        returned = type(result) is np.ndarray and any(result is plain(x) for x in operands)
        if not results or not all(map(_is_array, results)):
            self.fail(f"{name} gives something other than arrays of numbers")
        elif orders and name in ("ravel", "flatten", "reshape"):
            self.fail("it reads an array in memory order")
        elif name not in steps.UNCHANGING.split() and not outs and returned:
            self.fail(f"{name} may have written to its argument")
        if not self.is_live:
            return outs[0] if len(outs) == 1 else result
        ragged = steps.is_ragged(function, operands)
        scalars = [issubclass(type(plain(x)), np.generic) for x in operands]
        names = self.graph.names

        def record(symbols: list[Any]) -> list[Any]:
            self.graph.names = names
            made = not ragged and steps.by_rule(
                function, rule, trees.unflatten(form, symbols), results
            )
            return made or steps.in_numpy(
                self.graph, function, form, symbols, scalars, results, ragged
            )

        if outs:
            same = operands[0] is outs[0] and results[0].dtype == outs[0].dtype
            if ragged and same and not any(map(np.ndim, operands[1:])):
                self._write(outs[0], record(symbols)[0])
            elif ragged:
                self.fail("it writes values whose shape depends on data")
            else:
                new = steps.cast(record(symbols)[0], outs[0].dtype)
                shape = outs[0].shape
                self._write(outs[0], new if new.shape == shape else BROADCAST(new, shape=shape))
            return outs[0]
        return self._wrapped(function, form, operands, result, record, symbols, ragged)

    def _wrapped(
        self,
        function: Any,
        form: Any,
        operands: list[Any],
        result: Any,
        record: Any,
        symbols: Any,
        ragged: bool = False,
    ) -> Any:
        """The results as tracers, each knowing which operand it is a view of, if any."""
        if not self.is_live:
            return result
        results, structure = trees.flatten(result)
        made = record(symbols) if record else [None] * len(results)
        tracers = [(i, x) for i, x in enumerate(operands) if isinstance(x, Traced)]
        fixed = [None if isinstance(x, Traced) else x for x in operands]

        def wrap(k: int, y: Any) -> Any:
            shared = [(i, x) for i, x in tracers if _shares(y, x.value)]
            if not shared:
                if record and any(_shares(y, x) for x in operands):
                    self.fail("it takes a view of an array that is not traced")
                tracer = Traced(self, y, made[k]) if record else y
            elif y is shared[0][1].value:
                return shared[0][1]
            else:
                (i, parent), tracer = shared[0], Traced(self, y, made[k])
                tracer.parent, tracer.owner, tracer.version = (
                    parent,
                    parent.root,
                    parent.root.version,
                )

                def redo(x: Any) -> Any:
                    args, kwargs = trees.unflatten(form, [*fixed[:i], x, *fixed[i + 1 :]])
                    return trees.flatten(function(*args, **kwargs))[0][k]

                def replay(symbol: Any) -> Any:
                    if record:
                        return record([*symbols[:i], symbol, *symbols[i + 1 :]])[k]
                    # The parent began as a constant, and holds traced values by this point.
                    parent_now = Traced(self, parent.value, symbol)
                    args, kwargs = trees.unflatten(form, [*fixed[:i], parent_now, *fixed[i + 1 :]])
                    return trees.flatten(self.call(function, args, kwargs))[0][k].symbol

                tracer.replay, tracer.redo = replay, redo if len(tracers) == 1 else None
                if parent.is_constant and len(tracers) > 1:
                    self.fail("it takes a view of a constant at a traced position")
            if isinstance(tracer, Traced):
                tracer.ragged = ragged and y.ndim > 0
            return tracer

        return trees.unflatten(structure, [wrap(k, y) for k, y in enumerate(results)])

    def mutate(self, function: Any, args: Any, kwargs: Any) -> None:
        """A call that writes to its first argument, as one that gives a changed copy of it."""
        target = args[0]
        leaves, structure = trees.flatten((tuple(args), kwargs))
        if not self._admits(leaves, kwargs) or steps.is_stored_already(function, args):
            self._run(function, structure, leaves, False)
            return
        self.name_nodes(function.__name__)
        self._before_write(target)
        symbols = [*map(self.read, leaves)]
        self._run(function, structure, leaves, True)
        if not self.is_live:
            return

        def changed(x: Any, *args: Any, **kwargs: Any) -> Any:
            function(x := x.copy(), *args, **kwargs)
            return x

        changed.__name__, results = function.__name__, [target.value]
        made = None
        if not any(isinstance(x, Traced) and x.ragged for x in leaves):
            made = steps.by_rule(function, None, trees.unflatten(structure, symbols), results)
        scalars = [issubclass(type(plain(x)), np.generic) for x in leaves]
        made = made or steps.in_numpy(
            self.graph, changed, structure, symbols, scalars, results, target.ragged
        )
        self._write(target, made[0])

    def _before_write(self, x: Any) -> None:
        if not isinstance(x, Traced) or (x.root.lent and x.is_constant):
            self.fail("it writes traced values to an array that is not traced")
        elif x.root.source and not any(root is x.root for root, _ in self.backups):
            self.read(x.root)
            if x.root.value.flags.writeable:
                self.backups.append((x.root, x.root.value.copy()))
        elif x.is_constant:  # it stops being one, and its views need a place in the graph
            x.root.symbol = self._lifted(x.root.value.copy())

    def _lifted(self, x: Any) -> Any:
        return x if type(x) is Value else self.graph.apply(BROADCAST, [x], {"shape": x.shape})

    def _write(self, x: Traced, new: Any) -> None:
        new = self._lifted(new)
        while x.parent is not None:
            new, x = steps.written_back(self.read(x), self.read(x.parent), new), x.parent
            if new is None:
                self.fail("it writes through a kind of view that cannot be traced")
                return
        x.symbol, x.version = new, x.version + 1

    def undo_writes(self) -> None:
        for root, before in reversed(self.backups):
            root.value[...] = before


def _shares(y: Any, x: Any) -> bool:
    return type(y) is type(x) is np.ndarray and (y is x or np.may_share_memory(y, x))
