"""Replaces a node and the nodes that lead to it with one node that means the same."""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from typing import TypeGuard, TypeVar

import numpy as np

from onednn_ops.base.dtypes import FLOATS, Array, DType
from onednn_ops.compiler.graph import Argument, Graph, Node, Value, is_foldable, thawed
from onednn_ops.compiler.passes.simplify import drop_dead
from onednn_ops.core.op import Attrs, Op
from onednn_ops.runtime.packed import Packed

Replacement = tuple[Op, Sequence[Argument], Attrs]
Found = TypeVar("Found")
# The most nodes in a pattern. Without a bound, each node of a long product would search it all.
LARGEST_PATTERN = 32


class NoMatch(Exception):
    pass


def require(condition: object) -> None:
    if not condition:
        raise NoMatch


def as_value(arg: Argument) -> Value:
    if not isinstance(arg, Value):
        raise NoMatch
    return arg


def as_shaped(arg: Argument) -> Value | Array | Packed:
    if not isinstance(arg, Value | np.ndarray | Packed):
        raise NoMatch
    return arg


def as_constant(arg: Argument) -> Array:
    if not isinstance(arg, np.ndarray):
        raise NoMatch
    return arg


class Match:
    """One attempt at a rule. It notes the nodes and constants that the rule would absorb."""

    def __init__(self, graph: Graph, root: Node, uses: Counter[Value]) -> None:
        self.graph, self.root, self.uses = graph, root, uses
        self.absorbed: list[Node] = []
        self.added: list[Node] = []
        self.constant_rank = 0

    def peek(self, value: Argument, *ops: Op, uses: int = 1) -> Node | None:
        """The node that makes `value`, if it is one of `ops` and only the pattern reads it."""
        if not isinstance(value, Value) or not (node := value.node) or node.op not in ops:
            return None
        return node if self.uses[value] <= uses and len(self.absorbed) < LARGEST_PATTERN else None

    def take(self, value: Argument, *ops: Op, uses: int = 1) -> Node:
        node = self.peek(value, *ops, uses=uses)
        if node is None:
            raise NoMatch
        self.absorbed.append(node)
        return node

    def add(self, op: Op, *args: Argument, **attrs: Hashable) -> Value | Array:
        """The result of a new node, which goes in before the root if the rule is applied."""
        if is_foldable(op, args, attrs):
            return op(*map(thawed, args), **attrs)
        self.added.append(self.graph.node(op, args, attrs))
        return self.added[-1].outputs[0]

    @staticmethod
    def is_array(arg: Argument, dtype: DType | None = None) -> TypeGuard[Value | Array]:
        return isinstance(arg, Value | np.ndarray) and (dtype is None or arg.dtype == dtype)

    def number(self, arg: Argument) -> float | None:
        """The value of a constant with one item, or None."""
        if type(arg) is np.ndarray and arg.size == 1 and arg.dtype.kind in "iufV":
            self.constant_rank = max(self.constant_rank, arg.ndim)
            return arg.item()
        return arg if type(arg) is int or type(arg) is float else None

    def either(self, node: Node, attempt: Callable[[Argument, Argument], Found]) -> Found:
        """Try a commutative node's operands in both orders."""
        mark = len(self.absorbed)
        try:
            return attempt(*node.args)
        except NoMatch:
            del self.absorbed[mark:]
            return attempt(*node.args[::-1])

    def is_legal(self, source: Argument) -> bool:
        """Absorbed constants must not have promoted the dtype or added axes."""
        if type(source) is not Value:
            return False
        before, after = source.known_dtype, self.root.outputs[0].known_dtype
        same_dtype = before is None or after is None or before == after
        return same_dtype and self.constant_rank <= (source.known_ndim or 0)


Rule = Callable[[Match, Node], Replacement]


def _may_fuse(node: Node) -> bool:
    """Other dtypes have no fused kernels, so a rule could only change their bits or their range."""
    dtype = node.outputs[0].known_dtype
    return dtype is None or dtype in FLOATS


def _follows(node: Node, ops: Container[Op]) -> bool:
    return any(type(x) is Value and (maker := x.node) and maker.op in ops for x in node.args)


def rewrite(
    graph: Graph,
    rules: Mapping[Op, Sequence[Rule]],
    keeps_dtype: bool = True,
    after: Container[Op] | None = None,
) -> None:
    """Apply the first rule that fits each node, by its op. The node keeps its place and result.

    Rules that go between floats and integers answer for dtypes and ranks themselves. If every
    pattern's last node reads one of the ops in `after`, saying so spares trying the rest.
    """
    uses, nodes, changed = None, [], False
    for node in graph.nodes:
        tried = node.op in rules and (after is None or _follows(node, after))
        for rule in rules[node.op] if tried and (_may_fuse(node) or not keeps_dtype) else ():
            uses = graph.uses() if uses is None else uses
            match = Match(graph, node, uses)
            try:
                replacement = rule(match, node)
            except NoMatch:
                continue
            if not keeps_dtype or match.is_legal(replacement[1][0]):
                _replace(match, replacement)
                nodes += match.added
                changed = True
                break
        nodes.append(node)
    if changed:
        graph.nodes = nodes
        drop_dead(graph)


def _replace(match: Match, replacement: Replacement) -> None:
    root, uses, absorbed = match.root, match.uses, dict.fromkeys(match.absorbed)
    uses.subtract(value for old in (*absorbed, root) for value in set(old.inputs))
    names = [name for old in (*reversed(absorbed), root) for name in old.names]
    root.op, root.args, root.attrs = replacement[0], [*replacement[1]], {**replacement[2]}
    for new in (*match.added, root):
        new.names = tuple(reversed(dict.fromkeys(reversed(names))))
        uses.update(set(new.inputs))
    # What is read from outside the pattern stays, and so does all that it is made from.
    while staying := [old for old in absorbed if uses[old.outputs[0]]]:
        for old in staying:
            uses.update(set(old.inputs))
            del absorbed[old]
    for old in absorbed:
        old.args = []  # let its weights go now
