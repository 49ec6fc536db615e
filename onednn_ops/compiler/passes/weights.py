"""Freezes weights, so that each is packed once for all its uses."""

from collections.abc import Hashable

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.compiler.graph import Graph
from onednn_ops.runtime.packed import Packed


def place_of(w: Array) -> Hashable:
    """Each use of a transposed weight is a view of its own, of the same memory."""
    return w.__array_interface__["data"][0], w.shape, w.strides, w.dtype


def freeze_weights(graph: Graph) -> None:
    frozen: dict[Hashable, Packed] = {}
    for node in (node for each in graph.nested() for node in each.nodes):
        for i in node.op.weights:
            if type(w := node.args[i]) is np.ndarray:
                node.args[i] = frozen.setdefault(place_of(w), Packed(w))
