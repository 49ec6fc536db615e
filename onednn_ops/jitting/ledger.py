"""Keeps a trace's arrays and its graph in step: what stands for each, as it is read and written."""

import os
import sys
import threading
import weakref
from types import FrameType
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import Array, DType
from onednn_ops.compiler.graph import Graph, Value
from onednn_ops.jitting import steps
from onednn_ops.jitting.cells import Cell, GaveUp, Recorder
from onednn_ops.jitting.guard import Guard
from onednn_ops.jitting.numbers import Number, code_of
from onednn_ops.ops.views import INDEX
from onednn_ops.runtime.plan import is_regular

Place = tuple[str, int]
Failure = tuple[Place, str]  # where a trace ended, and why
LIBRARIES = {"numpy", "scipy", "ml_dtypes", "torch", "jax", "onednn_ops", "pytest", "_pytest"}
UNTRACED_TARGET = "it writes traced values to an array that is not traced"


def is_library(module: object) -> bool:
    """Libraries are taken to hold no state that a result depends on, but for random streams."""
    top, _, rest = str(module).partition(".")
    programs = top == "onednn_ops" and rest.startswith(("cli", "bench"))
    return (top in LIBRARIES and not programs) or top in sys.stdlib_module_names


class Ledger(Recorder):
    def __init__(self, home: Place) -> None:
        self.graph, self.guard, self.used, self.home = Graph(), Guard(), set(), home
        self.graph.traced = True
        self.thread: int | None = threading.get_ident()  # None once it has ended or failed
        self.failure: Failure | None = None
        self.scopes: set[int] = set()  # the private globals, by their ids
        self.inputs: list[str] = []  # the guard's code for each of the graph's inputs
        self.read_roots: list[Cell] = []
        self.written: dict[Cell, Value] = {}  # the caller's arrays, each with its input
        self.strangers: dict[int, tuple[weakref.ref[Array], bytes]] = {}
        self.places: dict[str, Place] = {}
        self._fed: dict[tuple[str, DType], Value] = {}
        self._counts: dict[tuple[Place, str], int] = {}

    def place(self) -> Place:
        """The line of the user's code that is running."""
        frame: FrameType | None = sys._getframe(2)
        while frame and id(frame.f_globals) not in self.scopes:
            frame = frame.f_back
        return (frame.f_code.co_filename, frame.f_lineno) if frame else self.home

    def fail(self, why: str) -> None:
        ours, live, self.thread = self.thread == threading.get_ident(), self.thread, None
        if live:
            self.failure = self.place(), why if ours else "another thread uses its arrays"
        if ours:
            raise GaveUp

    def name_nodes(self, what: str) -> None:
        key = (place := self.place()), what
        count = self._counts[key] = self._counts.get(key, 0) + 1
        name = f"{place[0].rpartition(os.sep)[2]}:{place[1]}:{what}{f'#{count}' * (count > 1)}"
        self.graph.names, self.places[name] = (name,), place

    def read(self, x: Cell) -> Any:
        """What stands for x in the graph, as x is now."""
        root = x.owner or x
        if x.symbol is not None and (x is root or x.version == root.version):
            return x.symbol
        if root.symbol is None and not root.source:
            return x.freeze()
        shape = x.dims or x.value.shape
        if x.parent is None:
            x.symbol = self.graph.input(x.value.dtype, shape)
            self.inputs.append(x.source if type(x.value) is np.ndarray else f"array({x.source})")
            self.read_roots.append(x)
        elif x.replay:
            x.symbol, x.version = x.replay(self.read(x.parent)), root.version
        else:
            parent = [self.read(x.parent)]
            x.symbol = self.graph.add(INDEX, parent, {"key": x.key}, x.value.dtype, shape)
            x.version = root.version
        return x.symbol

    def read_stranger(self, x: Array) -> Array:
        """A plain array that came by a path we did not see, such as a cache, may change later."""
        owner = x.base if type(x.base) is np.ndarray else x
        self.strangers[id(owner)] = weakref.ref(owner), owner.tobytes()
        return x.copy()

    def feed(self, x: Number, dtype: DType) -> Value:
        """A changing number, as an input of the graph."""
        if (key := (code_of(x), dtype)) not in self._fed:
            self.inputs.append(f"array({key[0]}, {self.guard.constant(dtype)})")
            self._fed[key] = self.graph.input(dtype, ())
        return self._fed[key]

    def before_write(self, x: Cell) -> None:
        root = x.root
        if root.views is not None and root.value.flags.writeable:
            if not (root.value.flags.aligned and is_regular(root.value)):
                self.fail("it writes to an array that is not aligned")
            self.written[root] = self.read(root)
            root.detach()
        elif x.is_constant:  # it stops being one, and its views need a place in the graph
            if root.lent:
                self.fail(UNTRACED_TARGET)
            root.symbol = steps.buffer(self.graph, root.value, root.blank and not root.version)

    def write(self, x: Cell, new: Any) -> None:
        new, root = steps.lifted(self.graph, new), x.root
        if x is not root:
            new = steps.written_back(self.graph, self.read(x), root.symbol, new)
            if new is None:
                self.fail("it writes through a kind of view that cannot be traced")
        root.symbol, root.version = new, root.version + 1
