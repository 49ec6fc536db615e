"""Passes that only remove work."""

import math
from collections.abc import Hashable

import numpy as np

from onednn_ops.base.dtypes import SCALARS
from onednn_ops.base.sizes import map_sizes, simplest
from onednn_ops.compiler.graph import Argument, Graph, Node, Value, as_results, is_foldable


def drop_dead(graph: Graph) -> None:
    needed = {value for value in graph.outputs if type(value) is Value}
    kept = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update([x for x in node.args if type(x) is Value])
            kept.append(node)
    graph.nodes = kept[::-1]


def fold_widened(graph: Graph) -> None:
    """Work out the weights that no step took narrow, and whatever follows from them alone."""
    folded: dict[Value, Argument] = {}
    kept = []
    for node in graph.nodes if any(node.op.widens for node in graph.nodes) else ():
        node.args = [folded.get(arg, arg) if type(arg) is Value else arg for arg in node.args]
        largest = max((arg.size for arg in node.args if type(arg) is np.ndarray), default=0)
        shapes = [y.known_shape for y in node.outputs]
        bounded = all(shape is not None and math.prod(shape) <= largest for shape in shapes)
        if bounded and is_foldable(node.op, node.args, node.attrs):
            with np.errstate(all="ignore"):
                results = as_results(node.op(*node.args, **node.attrs))
            folded.update(zip(node.outputs, results, strict=True))
        else:
            kept.append(node)
    if folded:
        graph.nodes = kept
        graph.outputs = [folded.get(y, y) if type(y) is Value else y for y in graph.outputs]


def _identity(arg: Argument) -> Hashable:
    """Arrays are told apart by their first items here, and by the rest only if that is needed."""
    if type(arg) is Value:
        return id(arg)
    if type(arg) is np.ndarray:
        return arg.shape, arg.dtype, arg.flat[:16].tobytes()
    return repr(arg) if type(arg) in SCALARS else id(arg)


def _same_constants(a: Node, b: Node) -> bool:
    pairs = zip(a.args, b.args, strict=True)
    arrays = ((x, y) for x, y in pairs if type(x) is np.ndarray and type(y) is np.ndarray)
    return all(x is y or x.tobytes() == y.tobytes() for x, y in arrays)


def merge_duplicates(graph: Graph) -> None:
    seen: dict[Hashable, list[Node]] = {}
    merged: dict[Value, Value] = {}
    kept, symbolic = [], graph.has_symbols
    for node in graph.nodes:
        node.args = [merged.get(arg, arg) if type(arg) is Value else arg for arg in node.args]
        op = node.op
        what = node if op.varies or not (op.infer or op.expand) else op
        attrs = (*node.attrs.items(),)
        attrs = map_sizes(simplest, attrs) if attrs and symbolic else attrs
        alike = seen.setdefault((what, attrs, node.outputs[0].fp16, *map(_identity, node.args)), [])
        first = next((x for x in alike if _same_constants(node, x)), None) if alike else None
        if first is None:
            alike.append(node)
            kept.append(node)
        else:
            merged.update(zip(node.outputs, first.outputs, strict=True))
            first.names = (*node.names, *first.names)
    graph.nodes = kept
    graph.outputs = [merged.get(v, v) if type(v) is Value else v for v in graph.outputs]
