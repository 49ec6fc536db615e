"""Runs a graph's functions once shapes are known, as far as that takes no values."""

from typing import Any

import numpy as np

from onednn_ops.base.errors import named
from onednn_ops.compiler.graph import Function, Graph, Node, NotYetKnown, Value
from onednn_ops.compiler.rounding import Rounding

SEQUENCES = frozenset([list, dict])


class AtRunTime:
    """Stands for a value that no plan can hold, such as a sequence or an array of strings."""


def blame(node: Node, error: Exception) -> Exception:
    return named(f"node {node.names[-1]!r}", error) if node.names else error


def _replay(graph: Graph, node: Node, args: list[Any]) -> list[Any]:
    op = node.op
    if type(op) is Function:
        if op.opaque:
            raise NotYetKnown("it runs on arrays")
        return graph.inline(op, args)
    if op.expand and not (op.native or op.onednn):  # so that its parts can fuse with others
        return [op.expand(*args, **node.attrs)]
    if Value in map(type, args):  # the operands were checked when the node was made
        return [graph.apply(op, args, node.attrs)]
    return [op(*args, **node.attrs)]


def specialize(
    nodes: list[Node], start: int, known: dict[Value, Any], graph: Graph, rounding: Rounding
) -> tuple[int, str]:
    """Replay nodes into the entered `graph`, adding their results to `known`.

    Returns the index of the first node that has to wait for values, and why.
    """
    for index in range(start, len(nodes)):
        node = nodes[index]
        args = [known[arg] if type(arg) is Value else arg for arg in node.args]
        if id(AtRunTime) in map(id, args):  # == would compare arrays
            return index, "an operand is not an array of numbers"
        graph.names, mark = node.names, len(graph.nodes)
        try:
            results = _replay(graph, node, args)
        except NotYetKnown as reason:
            return index, str(reason)
        except (TypeError, ValueError, IndexError) as error:
            raise blame(node, error) from error
        for new in graph.nodes[mark:]:
            if new.outputs[0].dtype.hasobject:
                del graph.nodes[mark:]
                return index, "its result is not an array of numbers"
        if not SEQUENCES.isdisjoint(map(type, results)) and Value in map(type, args):
            del graph.nodes[mark:]
            return index, "its result is a sequence"
        if rounding.precision.narrows:
            rounding.adopt_constants(node, graph.nodes[mark:])
        for value, result in zip(node.outputs, results, strict=False):
            empty = type(result) is Value and 0 in result.shape
            known[value] = np.empty(result.shape, result.dtype) if empty else result
    return len(nodes), ""
