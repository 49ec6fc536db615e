"""A finished trace: its guard, its program, and how results reach the caller."""

from enum import Enum
from types import EllipsisType
from typing import Any

import numpy as np

from onednn_ops.base import trees
from onednn_ops.base.dtypes import BOOL, INT64, Array
from onednn_ops.base.sizes import Dim, Size, map_sizes, simplest
from onednn_ops.base.spec import inverse
from onednn_ops.compiler.explain import Explanation
from onednn_ops.compiler.graph import Value
from onednn_ops.compiler.passes import prepare
from onednn_ops.compiler.passes.rounding import Precision
from onednn_ops.compiler.program import Program
from onednn_ops.jitting import steps, worth
from onednn_ops.jitting.arrays import Traced
from onednn_ops.jitting.cells import Cell, is_array
from onednn_ops.jitting.copying import Copier
from onednn_ops.jitting.guard import is_value
from onednn_ops.jitting.numbers import Number, code_of
from onednn_ops.jitting.recording import Recording
from onednn_ops.ops.buffers import STORE
from onednn_ops.ops.views import BROADCAST, PERMUTE, Key, Slice


class _Known(str):
    """A result that existed before the call, by the guard's variable for it."""


def _unchanged(reference: Any, contents: bytes) -> bool:
    array = reference()
    return array is None or array.tobytes() == contents


class _Finisher:
    """Writes the function that makes a call's result from the program's outputs, `y`."""

    def __init__(self, recording: Recording, copier: Copier, result: Any) -> None:
        self.recording, self.copier = recording, copier
        self.extras: list[str] = []  # the guard's code for what else it needs
        self._lines: list[str] = []
        self._named: dict[Cell, str] = {}
        leaves, structure = trees.flatten(self._marked(result))
        self._scope: dict[str, Any] = {"unflatten": trees.unflatten, "structure": structure}
        # A constant that is returned is as new on each call as any other result.
        arrays = {id(x): Cell(x) for x in leaves if type(x) is np.ndarray and is_array(x)}
        if any(x.value.base is not None for x in arrays.values()) and len(arrays) > 1:
            recording.fail("it returns constants that may share memory")
        for x in arrays.values():
            recording.read_stranger(x.value)
        leaves = [x._cell if issubclass(type(x), Traced) else arrays.get(id(x), x) for x in leaves]
        self._returned = {x for x in leaves if type(x) is Cell}
        joined = ", ".join(map(self._result, leaves))
        self._lines.append(
            f"return unflatten(structure, [{joined}])" if structure else f"return {joined}"
        )
        exec("\n ".join(["def finish(y, values):", *self._lines]), self._scope)
        self.finish = self._scope.pop("finish")
        form: Any = structure
        labels = form[1] if form and not any(form[2]) else None
        self.computed = {
            str(labels[i]) if labels else f"output{i}": self._read(x)
            for i, x in enumerate(leaves)
            if type(x) is Cell and (not x.root.source or x.root.version)
        }

    def _marked(self, x: Any) -> Any:
        """A list, a dict or an object that the caller gave stays one leaf."""
        originals, kind = self.copier.originals, type(x)
        if id(x) in originals and not issubclass(kind, Traced):
            return _Known(originals[id(x)][0])
        if kind is dict:
            if any(id(key) in originals or type(key) is Number for key in x):
                self.recording.fail("it returns a dict with objects as keys")
            return {key: self._marked(item) for key, item in x.items()}
        if kind in (list, tuple) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            own: Any = originals.get(id(kind), ("", kind))[1]
            return getattr(own, "_make", own)(map(self._marked, x))
        return x

    def _extra(self, code: str) -> str:
        self.extras.append(code)
        return f"values[{-len(self.extras)}]"

    def _constant(self, value: Any) -> str:
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def _read(self, x: Cell) -> Any:
        return steps.as_array(self.recording.graph, self.recording.read(x))

    def _index(self, key: Key) -> str:
        def text(part: Slice | Dim | EllipsisType | None) -> str:
            if isinstance(part, tuple):
                return f"slice({', '.join(map(text, part))})"
            return self.recording.guard.code_of(part) if isinstance(part, Size) else str(part)

        return self._extra(f"({''.join(f'{text(part)}, ' for part in key)})")

    def _result(self, x: Any) -> str:
        if type(x) is _Known:
            return self._extra(x)
        if type(x) is Number:
            return self._extra(code_of(x))
        if type(x) is not Cell:
            if not (is_value(x) or isinstance(x, Enum | type)):
                self.recording.fail(f"it returns an object of type {type(x).__name__}")
            return self._constant(x)
        if x not in self._named:
            if x.parent is None or not self._is_shared(x.root):
                made = self._extra(x.source) if x.source else self._output(x)
            elif x.key is not None:
                made = f"{self._result(x.parent)}[{self._index(x.key)}]"
            else:
                if x.redo is None:
                    self.recording.fail("it returns a view whose position depends on data")
                made = f"{self._constant(x.redo)}({self._result(x.parent)})"
            self._named[x] = f"r{len(self._named)}"
            self._lines.append(f"{self._named[x]} = {made}")
        return self._named[x]

    def _is_shared(self, root: Cell) -> bool:
        """Whether the caller can reach its memory by more than one result."""
        return bool(root.source) or sum(y.root is root for y in self._returned) > 1

    def _output(self, x: Cell) -> str:
        """A new array, with its axes in the order in memory that NumPy gave them."""
        graph = self.recording.graph
        symbol, made = steps.lifted(graph, self._read(x)), f"y[{len(graph.outputs)}]"
        shape, dtype = symbol.shape, symbol.dtype
        if type(x.value) is not np.ndarray:
            made += "[()]"
        elif not x.ragged and (order := steps.order_of(x.value)):
            symbol = graph.add(
                PERMUTE, [symbol], {"axes": order}, dtype, (*(shape[i] for i in order),)
            )
            made += f".transpose({inverse(order)})"
        if not symbol.node:  # the copy of an input is made before anything is written to that
            symbol = graph.add(BROADCAST, [symbol], {"shape": shape}, dtype, shape)
        graph.outputs.append(symbol)
        return made


class Compiled:
    """`guard(f, args, kwargs)` gives the program's `count` inputs, and then what `finish` needs."""

    program: Program

    def __init__(self, recording: Recording, copier: Copier, result: Any) -> None:
        graph, guard, inputs = recording.graph, recording.guard, recording.inputs
        self.graph, self.places = graph, recording.places
        finisher = _Finisher(recording, copier, result)
        self.finish, self.outputs = finisher.finish, finisher.computed  # by name, for an audit
        stores = []
        for root, target in recording.written.items():
            self.outputs[f"written{len(self.outputs)}"] = root.symbol
            guard.require(f"{root.source}.flags.writeable and {root.source}.flags.aligned")
            graph.names = root.symbol.node.names if root.symbol.node else ()
            if root.value.size:
                stores.append(graph.add(STORE, [target, root.symbol], {}, BOOL, ()))
        graph.outputs += stores
        self._keep_failures()
        self.names = {name for node in graph.nodes for name in node.names}
        self.promotions = worth.promotions(graph)
        # Unless it is None, the function runs as written on `auto`, and these are its steps.
        self.as_written = worth.as_written(graph)

        for size, code in guard.symbols.items():
            if simplest(size) is size:
                inputs.append(f"array({code}, {guard.constant(INT64)})")
                graph.input(INT64, ()).holds = (size,)
        for node in graph.nodes if guard.symbols else ():
            node.attrs = dict(map_sizes(simplest, (*node.attrs.items(),)))
        self.count, self.symbolic = len(inputs), bool(guard.symbols)
        self.written = [inputs.index(root.source) for root in recording.written]
        arrays = [x for x in recording.read_roots if x.captured and type(x.value) is np.ndarray]
        self.weights = [inputs.index(x.source) for x in arrays]
        for stranger in recording.strangers.values():
            if stranger[0]() is not None:
                guard.require(f"{guard.constant(_unchanged)}(*{guard.constant(stranger)})")
        if len(copier.objects) > 1:
            ids = ", ".join(f"id({v})" for v in copier.objects)
            guard.require(f"len({{{ids}}}) == {len(copier.objects)}")
        self.guard = guard.compile([*inputs, *finisher.extras[::-1]])
        self.reused = self.ran = False  # the latter says whether the latest call ran the program

    def _keep_failures(self) -> None:
        """A step whose result is not used may be there for the error that it raises."""
        graph = self.graph
        needed = {value for value in graph.outputs if type(value) is Value}
        kept = []
        for node in reversed(graph.nodes):
            if node.op.fails and needed.isdisjoint(node.outputs):
                graph.outputs.append(node.outputs[0])
                needed.add(node.outputs[0])
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        graph.nodes = kept[::-1]

    def build(self, precision: Precision, arenas: list[Array]) -> None:
        if precision.narrows:  # it rounds where a model would, after the passes at its loading
            prepare(self.graph, (), precision.scheme)
        settings = precision.mode, precision.keep_fp32, None, ()
        self.program = Program(self.graph, *settings, self.weights, arenas)
        self.graph.nodes.clear()  # and with them the fp32 weights
        self.outputs.clear()

    def explain(self) -> Explanation:
        found = self.program.latest_steps() if self.ran else Explanation(self.as_written or ())
        for i, step in enumerate(found):
            for name in self.promotions.intersection(step.nodes):
                file, line = self.places[name]
                found[i] = found[i].remarked(f"fp32 is promoted to float64 at {file}, line {line}")
        return found
