"""Runs a graph's functions once shapes are known, as far as that takes no values."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from onednn_ops.base.errors import named
from onednn_ops.compiler.graph import (
    FAULTS,
    Argument,
    Graph,
    Node,
    NotYetKnown,
    Value,
    as_results,
    blamed,
    is_foldable,
)
from onednn_ops.compiler.items import NotYetComputed
from onednn_ops.compiler.routine import Routine


class Unplanned(Enum):
    """Stands for a value that no plan can hold, such as a sequence or an array of strings."""

    VALUE = 0


Known = dict[Value, Argument | Unplanned]


class Stop(NamedTuple):
    """Where a stage ends, and why."""

    place: int
    why: str = ""
    resumes: bool = False  # the next stage can plan this node, given the values so far


def _replay(graph: Graph, node: Node, given: Sequence[Argument | Unplanned]) -> Sequence[Argument]:
    op, args = node.op, [arg for arg in given if not isinstance(arg, Unplanned)]
    if not op.infer and not op.expand:
        raise NotYetKnown("" if op.flow else "it runs on arrays")
    if len(args) < len(given):
        raise NotYetKnown("an operand is not an array of numbers")
    mark = len(graph.nodes)
    if not op.infer:
        results: Sequence[Argument] = graph.inline(op, args, node.attrs)
    elif is_foldable(op, args, node.attrs):
        results = as_results(op(*args, **node.attrs))
    else:  # the operands were checked when the node was made
        results = graph.call(op, args, node.attrs)
    if any(not new.op.infer for new in graph.nodes[mark:]):
        raise NotYetKnown("it runs on arrays")
    if any(new.outputs[0].dtype.hasobject for new in graph.nodes[mark:]):
        raise NotYetKnown("its result is not an array of numbers")
    if any(type(y) in (list, dict) for y in results) and Value in map(type, args):
        raise NotYetKnown("its result is a sequence")
    return results


def specialize(routine: Routine, start: int, known: Known, graph: Graph) -> Stop:
    """Replay nodes into the receiving `graph`, adding their results to `known`."""
    for place in range(start, len(routine.nodes)):
        node = routine.nodes[place]
        args = [known[arg] if type(arg) is Value else arg for arg in node.args]
        graph.names, mark = node.names, len(graph.nodes)
        try:
            results = _replay(graph, node, args)
        except NotYetKnown as reason:
            del graph.nodes[mark:]
            return Stop(place, str(reason), type(reason) is NotYetComputed and place > start)
        except FAULTS as error:
            raise blamed(node.names, named(node.op.name, error)) from error
        routine.adopt_constants(node, graph.nodes[mark:])
        known.update(zip(node.outputs, results, strict=False))
    return Stop(len(routine.nodes))
