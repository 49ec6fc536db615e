"""Where one program rounds to bf16: its weights, its constants and the results of its steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onednn_ops.backends.packed import Packed
from onednn_ops.base.dtypes import BF16, F32
from onednn_ops.base.settings import Settings, using
from onednn_ops.compiler.epilogues import RULES as EPILOGUES
from onednn_ops.compiler.graph import Function, Graph, Node, Value
from onednn_ops.compiler.weights import Precision, narrowed, place_of, saturated
from onednn_ops.ops.casts import ASTYPE

ndarray = np.ndarray


@dataclass
class Caller:
    """How a node that runs in Python rounds. Its subgraphs follow it."""

    precision: Precision
    exact: frozenset[int] = frozenset()  # the positions of results that are not rounded
    selects: bool = False  # whether those are also positions among its subgraphs' outputs
    callees: dict[Any, Rounding] = field(default_factory=dict)

    def rounded(self, args: Sequence[Any], results: list[Any]) -> list[Any]:
        # A subgraph has rounded its own steps, and taking from a sequence computes nothing.
        if self.precision.mode != "bf16" or self.callees or list in map(type, args):
            return results
        for i, y in enumerate(results):
            fits = type(y) is ndarray and y.dtype == F32 and i not in self.exact
            if fits and not any(type(x) is ndarray and np.may_share_memory(x, y) for x in args):
                with np.errstate(all="ignore"):
                    results[i] = y.astype(BF16).astype(F32)
        return results


CALLER: ContextVar[Caller] = ContextVar("caller")


def behind_views(value: Value) -> Value:
    while value.node and getattr(value.node.op, "view", None):
        value = value.node.args[0]
    return value


def _may_be_view(node: Node) -> bool:
    """What a function does is not known until it has shapes."""
    return not node.op.opaque if type(node.op) is Function else bool(node.op.view)


class Rounding:
    def __init__(self, precision: Precision, nodes: list[Node], exact: Sequence[Any]) -> None:
        """Narrows the weights of `nodes` in place. The values in `exact` are never rounded."""
        self.precision, self._nodes = precision, nodes
        self.exact = {value for value in exact if type(value) is Value}
        self.saturated: dict[str, float] = {}  # by node: its constant that is furthest out
        self._saturating: set[Node] = set()
        self._clamped: dict[int, Any] = {}
        self._frozen: dict[Hashable, Packed] = {}
        self._late: set[Packed] = set()
        self._callers: dict[Node | None, Caller] = {}
        if not precision.narrows:
            return
        undecided = self._look_ahead(nodes)
        for node in nodes:
            if getattr(node.op, "weights", ()):
                self._freeze(node, node.args)
                if node not in undecided:  # narrowing for good lets the fp32 weights go
                    self._narrow(node)
        self._frozen.clear()

    def _look_ahead(self, nodes: list[Node]) -> set[Node]:
        """Note what a node's readers ask of it.

        Returns the nodes that shapes may yet fuse with a kept node, as its product.
        """
        readers: dict[Value, list[Node]] = defaultdict(list)
        undecided: set[Node] = set()
        mode_of = self.precision.of
        for node in reversed(nodes):
            after = [reader for value in node.outputs for reader in readers[value]]
            for value in dict.fromkeys(node.inputs):
                readers[value].append(node)
            if getattr(node.op, "view", None) and node.outputs[0] in self.exact:
                self.exact.update(node.inputs)
            # A kept node's mask must survive the rounding of the step that reads it.
            if mode_of(node) == "bf16" or any(
                r in self._saturating if _may_be_view(r) else mode_of(r) == "bf16" for r in after
            ):
                self._saturating.add(node)
            if node.attrs.get("activation") or sum(type(r.op) is not Function for r in after) > 1:
                continue
            joining = [r for r in after if _may_be_view(r) or r.op in EPILOGUES]
            if any(mode_of(r) == "fp32" or r in undecided for r in joining):
                undecided.add(node)
        return undecided

    def _freeze(self, node: Node, stored: Sequence[Any]) -> None:
        """A weight is a constant of the model, not one that was worked out from shapes."""
        for i in node.op.weights:
            w = node.args[i]
            if type(w) is ndarray and any(
                type(c) is ndarray and np.may_share_memory(c, w) for c in stored
            ):
                node.args[i] = self._frozen.setdefault(place_of(w), Packed(w))

    def _narrow(self, node: Node) -> list[Packed]:
        made = []
        for i in node.op.weights if self.precision.of(node) != "fp32" else ():
            if type(w := node.args[i]) is Packed and w.dtype == F32:
                with using(Settings()):
                    node.args[i] = narrowed(w)
                made.append(node.args[i])
        return made

    def adopt_constants(self, node: Node, parts: Sequence[Node]) -> None:
        """Freeze the weights and saturate the constants of the parts that a node became."""
        for part in parts:
            self._freeze(part, node.args)
            if node in self._saturating:
                part.args = [self._saturate(node, arg) for arg in part.args]

    def _saturate(self, node: Node, arg: Any) -> Any:
        if type(arg) not in (float, ndarray):
            return arg
        if (clamped := self._clamped.get(id(arg))) is None:
            clamped = saturated(arg)
            if id(arg) in map(id, node.args):  # an embedding is too large to search for each shape
                self._clamped[id(arg)] = clamped
        if clamped is not arg:
            values = np.asarray(arg)
            finite = values[np.isfinite(values)]
            name = (node.names or (node.op.name,))[-1]
            self.saturated[name] = float(finite[np.abs(finite).argmax()])
        return clamped

    def mark(self, graph: Graph, exact: Sequence[Value]) -> None:
        """Settle a stage once its steps are fused, so that each is kept or rounded as a whole."""
        makers = {behind_views(value).node for value in exact}
        for node in graph.nodes:
            self._late.update(self._narrow(node))
            rounds = self.precision.of(node) == "bf16" and node.outputs[0].dtype == F32
            node.rounds = rounds and not node.op.view and node not in makers

    def round_fed(self, graph: Graph, fed: set[Value]) -> None:
        """Weights that are read afresh are rounded on every run, by a step of their own."""
        nodes = []
        for node in graph.nodes:
            for i in node.op.weights if self.precision.of(node) != "fp32" else ():
                w = node.args[i]
                if type(w) is Value and w.dtype == F32 and behind_views(w) in fed:
                    cast = graph.node(ASTYPE, [w], {"dtype": F32})
                    cast.names, cast.rounds, node.args[i] = node.names, True, cast.outputs[0]
                    nodes.append(cast)
            nodes.append(node)
        graph.nodes = nodes

    def caller(self, node: Node | None) -> Caller:
        if node not in self._callers:
            kept = node is None or self.precision.of(node) == "fp32"
            exact = [i for i, v in enumerate(node.outputs if node else ()) if v in self.exact]
            selects = bool(node and getattr(node.op, "selects", False))
            caller = Caller(Precision() if kept else self.precision, frozenset(exact), selects)
            self._callers.setdefault(node, caller)
        return self._callers[node]

    def weights(self) -> Iterator[Packed]:
        yield from (arg for node in self._nodes for arg in node.args if type(arg) is Packed)
        yield from (*self._frozen.values(), *self._late)

    def saturations(self) -> dict[str, float]:
        return {name: value for each in self.nested() for name, value in each.saturated.items()}

    def nested(self) -> Iterator[Rounding]:
        """This one, and those of the subgraphs that have run."""
        yield self
        for caller in (*self._callers.values(),):
            for callee in (*caller.callees.values(),):
                yield from callee.nested()
