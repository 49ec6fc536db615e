"""Replaces a node and the nodes that lead to it with one node that means the same."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onednn_ops.compiler.graph import Graph, Node, Value
from onednn_ops.compiler.simplify import drop_dead
from onednn_ops.core.op import Op

Replacement = tuple[Op, Sequence[Any], dict[str, Any]]


class NoMatch(Exception):
    pass


def require(condition: Any) -> None:
    if not condition:
        raise NoMatch


class Match:
    """One attempt at a rule. It notes the nodes and constants that the rule would absorb."""

    def __init__(self, root: Node, uses: Counter[Value]) -> None:
        self.root, self.uses = root, uses
        self.absorbed: list[Node] = []
        self.constant_rank = 0

    def peek(self, value: Any, *ops: Op, uses: int = 1) -> Node | None:
        """The node that makes `value`, if it is one of `ops` and only the pattern reads it."""
        node = value.node if type(value) is Value else None
        return node if node and node.op in ops and self.uses[value] <= uses else None

    def take(self, value: Any, *ops: Op, uses: int = 1) -> Node:
        node = self.peek(value, *ops, uses=uses)
        if node is None:
            raise NoMatch
        self.absorbed.append(node)
        return node

    def number(self, arg: Any) -> Any:
        """The value of a constant with one item, or None."""
        if type(arg) is np.ndarray and arg.size == 1 and arg.dtype.kind in "iufV":
            self.constant_rank = max(self.constant_rank, arg.ndim)
            return arg.item()
        return arg if type(arg) in (int, float) else None

    def either(self, node: Node, attempt: Callable[[Any, Any], Any]) -> Any:
        """Try a commutative node's operands in both orders."""
        mark = len(self.absorbed)
        try:
            return attempt(*node.args)
        except NoMatch:
            del self.absorbed[mark:]
            return attempt(*node.args[::-1])

    def is_legal(self, source: Any) -> bool:
        """Absorbed constants must not have promoted the dtype or added axes."""
        if type(source) is not Value:
            return False
        before, after = source.known_dtype, self.root.outputs[0].known_dtype
        same_dtype = before is None or after is None or before == after
        return same_dtype and self.constant_rank <= (source.known_ndim or 0)


Rule = Callable[[Match, Node], Replacement]


def rewrite(graph: Graph, rules: Mapping[Op, Sequence[Rule]]) -> None:
    """Apply the first rule that fits each node, by its op. The node keeps its place and result."""
    uses = graph.uses()
    for node in graph.nodes:
        for rule in rules.get(node.op, ()):
            match = Match(node, uses)
            try:
                op, args, attrs = rule(match, node)
            except NoMatch:
                continue
            if match.is_legal(args[0]):
                gone = {*match.absorbed, node}
                uses.subtract(value for old in gone for value in set(old.inputs))
                names = [name for old in (*match.absorbed[::-1], node) for name in old.names]
                node.op, node.args, node.attrs = op, list(args), attrs
                node.names = tuple(reversed(dict.fromkeys(reversed(names))))
                uses.update(set(node.inputs))
                for old in match.absorbed:
                    if uses[old.outputs[0]]:  # read from outside the pattern, so it stays
                        uses.update(set(old.inputs))
                    else:
                        old.args = []  # let its weights go now
                break
    drop_dead(graph)
