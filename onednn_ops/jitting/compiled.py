"""A finished trace: its guard, its program, and how results and writes reach the caller."""

from collections.abc import Collection
from enum import Enum
from typing import Any

import numpy as np

from onednn_ops.base import trees
from onednn_ops.base.spec import inverse
from onednn_ops.compiler.passes import prepare
from onednn_ops.compiler.program import Program
from onednn_ops.jitting.arrays import Number, Traced
from onednn_ops.jitting.reach import Path, Reach, is_value
from onednn_ops.jitting.recording import Recording
from onednn_ops.ops.views import PERMUTE


class Known(str):
    """A result that existed before the call, by the guard's variable for it."""


def _unchanged(reference: Any, contents: bytes) -> bool:
    array = reference()
    return array is None or array.tobytes() == contents


class Compiled:
    """`guard(f, args, kwargs)` gives the program's inputs, and then what `finish` needs."""

    program: Program

    @staticmethod
    def take_apart(result: Any, reach: Reach) -> tuple[list[Any], Any]:
        """A result's leaves and structure. A list or dict that the caller gave stays one leaf."""

        def marked(x: Any) -> Any:
            if not isinstance(x, Traced) and id(x) in reach.seen:
                return Known(reach.seen[id(x)][0])
            if type(x) is dict:
                return {key: marked(item) for key, item in x.items()}
            if type(x) in (list, tuple) or (issubclass(type(x), tuple) and hasattr(x, "_make")):
                return getattr(type(x), "_make", type(x))(map(marked, x))
            return x

        return trees.flatten(marked(result))

    def __init__(
        self,
        recording: Recording,
        reach: Reach,
        leaves: list[Any],
        structure: Any,
        tallies: list[Path],
    ) -> None:
        self.graph, self.places = recording.graph, recording.places
        self._extras: list[str] = []
        self._scope: dict[str, Any] = {"unflatten": trees.unflatten, "structure": structure}
        self._lines: list[str] = []
        self._named: dict[int, str] = {}
        # A constant that is returned is as new on each call as any other result.
        arrays = {id(x): Traced(recording, x) for x in leaves if type(x) is np.ndarray}
        if any(x.value.base is not None for x in arrays.values()) and len(arrays) > 1:
            recording.fail("it returns constants that may share memory")
        for x in arrays.values():
            recording.read(x.value)
        leaves = [arrays.get(id(x), x) for x in leaves]
        self._returned = {id(x): x for x in leaves if type(x) is Traced}
        results = [self._result(recording, x) for x in leaves]
        # For an audit: by name, each result that is computed.
        labels = structure[1] if structure and not any(structure[2]) else None
        self.outputs = {
            str(labels[i]) if labels else f"output{i}": recording.read(x)
            for i, x in enumerate(leaves)
            if type(x) is Traced and (not x.root.source or x.root.version)
        }
        written = [root for root, _ in recording.backups]
        for root in written:
            new = self._output(recording, root)
            self.outputs[f"written{len(self.outputs)}"] = recording.read(root)
            self._lines.append(f"{self._extra(root.source)}[...] = {new}")
        # A NumPy step whose result is not used may be there for the error that it raises.
        uses = self.graph.uses()
        for node in self.graph.nodes:
            if not node.op.infer and not any(uses[value] for value in node.outputs):
                self.graph.outputs.append(node.outputs[0])
        joined = ", ".join(results)
        self._lines.append(
            f"return unflatten(structure, [{joined}])" if structure else f"return {joined}"
        )
        exec("\n ".join(["def finish(y, extras):", *self._lines]), self._scope)
        self.finish = self._scope["finish"]

        self.count = len(recording.inputs)
        sources = [x.source for x in recording.read_roots if type(x.value) is np.ndarray]
        self.written = [recording.inputs.index(root.source) for root in written]
        self.arrays = [*map(recording.inputs.index, sources)]
        self.weights = [
            recording.inputs.index(x.source)
            for x in recording.read_roots
            if x.captured and x.source in sources
        ]
        reach.constants |= {"array": np.array, "unchanged": _unchanged}
        for variable, value in recording.pinned.items():
            reach.require((), f"same({variable}, {reach.constant(value)})")
        for i in self.written:
            reach.require((), f"{recording.inputs[i]}.flags.writeable")
        # An array that came by a path we did not see, such as a cache, may outlive the call.
        for reference, contents in {id(r): (r, c) for r, c in recording.strangers}.values():
            if reference() is not None:
                reach.require((), f"unchanged(*{reach.constant((reference, contents))})")
        self.guard = reach.guard([*recording.inputs, *self._extras], tallies)
        self.names = {name for node in self.graph.nodes for name in node.names}
        del self._returned

    def build(self, precision: str, keep_fp32: Collection[str]) -> None:
        self.program = Program(prepare(self.graph), precision, keep_fp32, fed_weights=self.weights)
        self.graph.nodes.clear()  # and with them the fp32 weights
        self.outputs.clear()

    def _extra(self, expression: str) -> str:
        self._extras.append(expression)
        return f"extras[{len(self._extras) - 1}]"

    def _constant(self, value: Any) -> str:
        self._scope[name := f"c{len(self._scope)}"] = value
        return name

    def _result(self, recording: Recording, x: Any) -> str:
        """The expression for a result in `finish`."""
        if type(x) is Known:
            return self._extra(x)
        if type(x) is Number:
            return self._extra(x.code)
        if type(x) is not Traced:
            if not (is_value(x) or isinstance(x, Enum | type)):
                recording.fail(f"it returns an object of type {type(x).__name__}")
            return self._constant(x)
        if id(x) not in self._named:
            siblings = sum(other.root is x.root for other in self._returned.values())
            if x.parent is not None and (x.root.source or siblings > 1):
                if x.redo is None:
                    recording.fail("it returns a view whose position depends on data")
                made = f"{self._constant(x.redo)}({self._result(recording, x.parent)})"
            else:
                made = self._extra(x.source) if x.source else self._output(recording, x)
            self._named[id(x)] = f"r{len(self._named)}"
            self._lines.append(f"{self._named[id(x)]} = {made}")
        return self._named[id(x)]

    def _output(self, recording: Recording, x: Traced) -> str:
        """A new array, with its axes in the order in memory that NumPy gave them."""
        symbol, made, value = recording.read(x), f"y[{len(self.graph.outputs)}]", x.value
        if type(value) is not np.ndarray:
            made += "[()]"
        elif not (value.flags.c_contiguous or x.ragged or 0 in value.strides):
            order = tuple(sorted(range(value.ndim), key=lambda axis: -abs(value.strides[axis])))
            symbol, made = PERMUTE(symbol, axes=order), f"{made}.transpose({inverse(order)})"
        self.graph.outputs.append(symbol)
        return made

    def overlaps(self, values: list[Any]) -> bool:
        """Whether an array that is written to shares memory with another that is read."""
        pairs = ((values[i], values[j]) for i in self.written for j in self.arrays if i != j)
        return any(np.may_share_memory(a, b) for a, b in pairs)
