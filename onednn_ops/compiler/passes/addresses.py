"""Finds the nodes that stay in fp32 in every mode.

bf16 holds whole numbers only up to 256. That is harmless in a feature, and ruinous in a size, an
index, or the angle that stands for a position.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from onednn_ops.base.dtypes import is_float
from onednn_ops.compiler.graph import Argument, Graph, Node, Value
from onednn_ops.ops.casts import ASTYPE
from onednn_ops.runtime.packed import Packed


def _is_real(value: Value) -> bool:
    return value.known_dtype is None or is_float(value.known_dtype)


def _is_index(value: Value) -> bool:
    return value.known_dtype in (np.int32, np.int64)


def _is_matrix(arg: Argument) -> bool:
    if not isinstance(arg, np.ndarray | Packed):
        return False
    return is_float(arg.dtype) and sum(n > 1 for n in arg.shape) > 1


def _operands(node: Node, positions: Iterable[int]) -> list[Value]:
    return [x for i in positions if i < len(node.args) and type(x := node.args[i]) is Value]


def _crossings(node: Node) -> Iterator[tuple[Argument, Argument]]:
    """Each value that is only handed into a body, out of it or round a loop, after its source."""
    for body in node.bodies:
        handed = node.args[1:]  # a trip count is not the trip's number
        yield from zip(handed[::-1], body.inputs[::-1], strict=False)
        yield from zip(body.outputs[::-1], node.outputs[::-1], strict=False)
        if node.op.flow == "loop":
            yield from zip(body.outputs[: 1 + node.attrs["carried"]], body.inputs[1:], strict=False)


def _reached(roots: Iterable[Value], edges: dict[Value, list[Value]]) -> set[Value]:
    found, waiting = set(), list(roots)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += edges[value]
    return found


def real_addresses(nodes: Sequence[Node]) -> dict[Value, str]:
    """The floats that nodes take as sizes or indices, with the name of each one's reader."""
    return {x: n.name for n in nodes for x in _operands(n, n.op.addresses) if _is_real(x)}


def fragile_parts(graph: Graph) -> tuple[set[Value], set[str]]:
    """The values, and the names of the nodes, in the graph and its subgraphs."""
    nodes = [node for each in graph.nested() for node in each.nodes]
    sources: dict[Value, list[Value]] = defaultdict(list)
    for node in nodes:
        for source, result in _crossings(node):
            if type(source) is Value and type(result) is Value:
                sources[result].append(source)
        for result in () if node.bodies else node.outputs:
            # An argmax or a comparison turns features into integers: what they read is no address.
            whole = _is_real(result) or node.op is ASTYPE
            sources[result] += [x for x in node.inputs if whole or not _is_real(x)]

    readers: dict[Value, list[Value]] = defaultdict(list)
    for result, operands in sources.items():
        for operand in operands if _is_real(result) else ():
            readers[operand].append(result)
    weighted = (y for node in nodes if any(map(_is_matrix, node.args)) for y in node.outputs)
    features = _reached(weighted, readers)

    roots: list[Value] = []
    for node in nodes:
        roots += _operands(node, node.op.addresses)
        roots += [x for x in _operands(node, node.op.angles) if x not in features]
        read = _operands(node, [0]) if node.bodies else node.inputs
        roots += [x for x in read if _is_index(x) and not node.op.formula]
    fragile = {value for value in _reached(roots, sources) if _is_real(value)}
    own = (node for node in nodes if not node.bodies and not fragile.isdisjoint(node.outputs))
    return fragile, {node.name for node in own}
