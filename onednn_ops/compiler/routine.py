"""A prepared graph, or one of its subgraphs, at one precision."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.base.layouts import owner_of
from onednn_ops.compiler.graph import Graph, Node, Value
from onednn_ops.compiler.passes.rounding import Precision, Rounding
from onednn_ops.compiler.passes.weights import place_of
from onednn_ops.runtime.packed import Packed

_HEAVY_BYTES = 1 << 24


class Routine:
    """It has nodes of its own, so that the graph and its fp32 weights can go."""

    def __init__(
        self,
        graph: Graph,
        precision: Precision,
        disabled: frozenset[str],
        exact: Collection[int],
        fed: Collection[int] = (),
        inside: str = "",
    ) -> None:
        """`exact` gives the positions of the outputs that are not rounded, and `fed` those of
        the inputs that are, as in `Rounding`. It is a body of the node `inside`."""
        self.disabled, self.inside = disabled, inside
        self.inputs, self.outputs = [*graph.inputs], [*graph.outputs]
        copies = precision.narrows or not graph.traced  # nothing else changes a traced one
        self.nodes = [node.copy() for node in graph.nodes] if copies else graph.nodes[:]
        self.traced = graph.traced
        self.last_use = {
            value: i
            for i, node in enumerate(self.nodes)
            for value in node.args
            if type(value) is Value
        }
        self.last_use |= {v: len(self.nodes) for v in self.outputs if type(v) is Value}

        self._frozen: dict[Hashable, Packed] = {}
        if precision.narrows:  # even with the passes off
            for node in self.nodes:
                self._freeze(node, node.args)
            self._frozen.clear()
        unrounded = [y for i, y in enumerate(self.outputs) if i in exact and type(y) is Value]
        self.rounding = Rounding(precision, self.nodes, unrounded, [self.inputs[i] for i in fed])

        self.bodies = {node: self._bodies(node) for node in self.nodes if "bodies" in node.attrs}
        for node in self.bodies:
            node.attrs = {name: x for name, x in node.attrs.items() if name != "bodies"}
        args = [x for node in self.nodes for x in node.args if isinstance(x, np.ndarray | Packed)]
        self._stored = {id(owner_of(x)) for x in args if isinstance(x, np.ndarray)}
        # Whether what is freed as its weights are packed, or let go, is worth handing back.
        self.heavy = sum(x.nbytes for x in args) >= _HEAVY_BYTES

    def _bodies(self, node: Node) -> list[Routine]:
        precision = self.rounding.precision
        precision = precision if precision.of(node).narrows else Precision()
        # A branch's results are the node's. A loop reads its own again, so they are all rounded.
        exact = self.rounding.exact_among(node.outputs) if node.op.flow == "branch" else ()
        # A body's last inputs are the node's last operands.
        handed = enumerate(node.args[1:], 1 - len(node.args))
        fed = [i for i, x in handed if type(x) is Value and x in self.rounding.fed]
        return [
            Routine(body, precision, self.disabled, exact, fed, node.name) for body in node.bodies
        ]

    def stores(self, array: Array) -> bool:
        """Whether this is a constant of the model, and not one that was worked out from shapes."""
        return id(owner_of(array)) in self._stored

    def adopt_constants(self, node: Node, parts: Sequence[Node]) -> None:
        """Freeze the weights, and saturate the constants, of the parts that a node became."""
        if self.rounding.precision.narrows or "pack_weights" not in self.disabled:
            for part in parts:
                self._freeze(part, node.args)
        self.rounding.saturate(node, parts)

    def _freeze(self, node: Node, stored: Sequence[object]) -> None:
        for i in node.op.weights:
            w = node.args[i]
            if type(w) is np.ndarray and any(
                type(c) is np.ndarray and np.may_share_memory(c, w) for c in stored
            ):
                node.args[i] = self._frozen.setdefault(place_of(w), Packed(w))

    def weights(self) -> Iterator[Packed]:
        yield from (arg for node in self.nodes for arg in node.args if type(arg) is Packed)
        yield from (*self._frozen.values(), *self.rounding.narrowed_late)

    def nested(self) -> Iterator[Routine]:
        yield self
        for bodies in self.bodies.values():
            for body in bodies:
                yield from body.nested()
