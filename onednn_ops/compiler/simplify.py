"""Passes that only remove work."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from onednn_ops.compiler.graph import Function, Graph, Node, Value


def drop_dead(graph: Graph) -> None:
    needed = {value for value in graph.outputs if type(value) is Value}
    kept = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    graph.nodes = kept[::-1]


def _identity(arg: Any) -> Hashable:
    if type(arg) is np.ndarray and arg.size <= 16:
        return arg.shape, arg.dtype, arg.tobytes()
    return repr(arg) if type(arg) in (bool, int, float, complex) else id(arg)


def merge_duplicates(graph: Graph) -> None:
    seen: dict[Hashable, Node] = {}
    merged: dict[Value, Value] = {}
    kept = []
    for node in graph.nodes:
        node.args = [merged.get(arg, arg) if type(arg) is Value else arg for arg in node.args]
        what = node.op
        if type(what) is Function:
            what = node if what.opaque or what.key is None else (what.key, len(node.outputs))
        first = seen.setdefault((what, *node.attrs.items(), *map(_identity, node.args)), node)
        if first is node:
            kept.append(node)
        else:
            merged.update(zip(node.outputs, first.outputs, strict=True))
            first.names = (*node.names, *first.names)
    graph.nodes = kept
    graph.outputs = [merged.get(v, v) if type(v) is Value else v for v in graph.outputs]
