"""Runs a graph's functions once shapes are known, as far as that takes no values."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from onednn_ops.base.errors import named
from onednn_ops.base.sizes import Dim, Size, map_sizes, sizes_in, translated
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
from onednn_ops.core.op import Attrs, Op


class Unplanned(Enum):
    """Stands for a value that no plan can hold, such as a sequence or an array of strings."""

    VALUE = 0


Known = dict[Value, Argument | Unplanned]


class Stop(NamedTuple):
    """Where a stage ends, and why."""

    place: int
    why: str = ""
    resumes: bool = False  # the next stage can plan this node, given the values so far


class _Symbols(dict[int, Dim]):
    """Turns the sizes of a traced function into those of one plan."""

    def __call__(self, n: Size) -> Dim:
        return translated(n, self.__getitem__)


def _symbols(routine: Routine, known: Known) -> _Symbols:
    given = [(x.holds[0], known[x]) for x in routine.inputs if x.holds]
    return _Symbols({n.terms[0][0][0]: x.item() for n, x in given})  # type: ignore[union-attr]


def _is_settled(node: Node, args: Sequence[Argument | Unplanned]) -> bool:
    """Whether a node of fixed shapes would be replayed just as it is."""
    op = node.op
    plain = op.results == 1 and op.infer and (op.native or not op.expand)
    return bool(plain and Value in map(type, args) and 0 not in node.outputs[0].shape)


def _replay(
    graph: Graph, op: Op, given: Sequence[Argument | Unplanned], attrs: Attrs
) -> Sequence[Argument]:
    args = [arg for arg in given if not isinstance(arg, Unplanned)]
    if not op.infer and not op.expand:
        raise NotYetKnown("" if op.flow else "it runs on arrays")
    if len(args) < len(given):
        raise NotYetKnown("an operand is not an array of numbers")
    mark = len(graph.nodes)
    if not op.infer:
        results: Sequence[Argument] = graph.inline(op, args, attrs)
    elif is_foldable(op, args, attrs):
        results = as_results(op(*args, **attrs))
    else:  # the operands were checked when the node was made
        results = graph.call(op, args, attrs)
    if any(not new.op.infer for new in graph.nodes[mark:]):
        raise NotYetKnown("it runs on arrays")
    if op.listed and any(new.outputs[0].dtype.hasobject for new in graph.nodes[mark:]):
        raise NotYetKnown("its result is not an array of numbers")
    if any(type(y) in (list, dict) for y in results) and Value in map(type, args):
        raise NotYetKnown("its result is a sequence")
    return results


def specialize(routine: Routine, start: int, known: Known, graph: Graph) -> Stop:
    """Replay nodes into the receiving `graph`, adding their results to `known`."""
    symbols = _symbols(routine, known) if routine.traced else _Symbols()
    fixed = routine.traced and not symbols and not any(sizes_in(x.shape) for x in routine.inputs)
    for place in range(start, len(routine.nodes)):
        node = routine.nodes[place]
        args = [known[arg] if type(arg) is Value else arg for arg in node.args]
        graph.names, mark = node.names, len(graph.nodes)
        try:
            if fixed and _is_settled(node, args):
                (y,) = node.outputs
                known[y] = graph.add(node.op, args, node.attrs, y.dtype, y.shape)  # type: ignore[arg-type]
                if node.op.weights or routine.rounding.precision.narrows:
                    routine.adopt_constants(node, graph.nodes[mark:])
                continue
            attrs = (
                dict(map_sizes(symbols, (*node.attrs.items(),))) if routine.traced else node.attrs
            )
            results = _replay(graph, node.op, args, attrs)
        except NotYetKnown as reason:
            del graph.nodes[mark:]
            return Stop(place, str(reason), type(reason) is NotYetComputed and place > start)
        except FAULTS as error:
            raise blamed(node.names, named(node.op.name, error)) from error
        routine.adopt_constants(node, graph.nodes[mark:])
        known.update(zip(node.outputs, results, strict=False))
    return Stop(len(routine.nodes))
