"""How much of a graph runs in onnx.reference."""

import numpy as np

from onednn_ops.compiler.graph import Graph, Node
from onednn_ops.onnx.fallback import REFERENCE
from onednn_ops.runtime.packed import Packed

# One such node is a whole model, walked in Python.
_WHOLE_MODELS = ("TreeEnsemble", "SVM")
_LIGHT_NODES_TO_A_LAYER = 10


def _nodes(graph: Graph) -> list[Node]:
    return [node for each in graph.nested() for node in each.nodes]


def _is_slow(node: Node) -> bool:
    return node.op.fallback == REFERENCE


def _has_weights(node: Node) -> bool:
    return any(isinstance(x, np.ndarray | Packed) and len(x.shape) > 1 for x in node.args)


def slow_operators(graph: Graph) -> list[str]:
    return sorted({node.op.name for node in _nodes(graph) if _is_slow(node)})


def is_mostly_slow(graph: Graph) -> bool:
    """A guess, since sizes are not known yet: a slow node costs as much as a layer of ours."""
    slow, layers = 0, 0.0
    for node in _nodes(graph):
        if not _is_slow(node):
            layers += 1 if _has_weights(node) else 1 / _LIGHT_NODES_TO_A_LAYER
        elif node.op.name.startswith(_WHOLE_MODELS):
            return True
        else:
            slow += 1
    return slow > layers
