"""Turns a model's fp16 arithmetic into fp32 arithmetic whose results are stored as fp16.

The other passes then fuse it as they do fp32, and only what leaves a step is rounded. NumPy rounds
after every operator, so a traced function's float16 is left as it is.
"""

from collections.abc import Sequence

import numpy as np

from onednn_ops.base.dtypes import F16, F32, Array
from onednn_ops.base.layouts import unrepeated
from onednn_ops.compiler.graph import Argument, Graph, Node, Value, behind_views
from onednn_ops.ops.attention import ATTENTION
from onednn_ops.ops.casts import ASTYPE
from onednn_ops.ops.normalization import SOFTMAX
from onednn_ops.ops.rounding import AS_FP16, AS_FP32


def _is_fp16(arg: Argument) -> bool:
    return getattr(arg, "dtype", None) == F16


def _light_in_fp32(constant: Array) -> Array:
    """Numbers and vectors are widened once. Tables stay at half size."""
    distinct = unrepeated(constant)
    if not constant.size or distinct.size > max(distinct.shape, default=1):
        return constant
    return np.broadcast_to(distinct.astype(F32), constant.shape)


class _Widening:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.uses = graph, graph.uses()
        self.nodes: list[Node] = []
        self._twins: dict[Value, Value] = {}  # what stands for a value in fp32

    def twin(self, arg: Argument) -> Argument:
        return self._twins.get(arg, arg) if type(arg) is Value else arg

    def _widened(self, arg: Argument) -> Argument:
        if not (isinstance(arg, Value | np.ndarray) and arg.dtype == F16):
            return arg
        self.nodes.append(node := self.graph.node(AS_FP32, [arg], {}))
        (wide,) = node.outputs
        wide.fp16 = "stored"
        if type(arg) is Value:
            self._twins[arg] = wide
        return wide

    def _operand(self, arg: Argument, is_weights: bool) -> Argument:
        if type(arg) is np.ndarray and arg.dtype == F16 and not is_weights:
            return _light_in_fp32(arg)
        return self._widened(self.twin(arg)) if type(arg) is Value else arg

    def _results(self, node: Node) -> Sequence[Value]:
        return self.graph.node(node.op, node.args, node.attrs).outputs

    def add(self, node: Node) -> None:
        self.graph.names, first = node.names, node.args[0] if node.args else None
        node.args = [self._operand(x, i in node.op.weights) for i, x in enumerate(node.args)]
        if node.op is ASTYPE and type(first) is Value and not node.attrs.get("saturate"):
            self._cast(node, first)
            return
        if any(map(_is_fp16, node.outputs)):
            # Other ops keep their tables as constants, provided that some operand promotes them.
            if node.op.formula or any(map(_is_fp16, self._results(node))):
                node.args = [*map(self._widened, node.args)]
            for value, wide in zip(node.outputs, self._results(node), strict=True):
                if value.dtype == F16 and wide.dtype == F32:
                    value.known_dtype, value.fp16 = F32, "stored"
        self.nodes.append(node)

    def _cast(self, node: Node, written: Value) -> None:
        """A cast between fp16 and fp32 goes if it can: it would hide the pattern that it is in."""
        (x,), (y,) = node.inputs, node.outputs
        is_computed = x.dtype == F32 and x.node and not x.node.op.view
        if x.fp16 and y.dtype in (F16, F32):
            self._twins[y] = x
        elif y.dtype == F16 and is_computed and self.uses[written] == 1:
            self._twins[y], x.fp16 = x, "cast"
        else:
            if y.dtype == F16 and x.dtype.type is not np.float64:  # which would be rounded twice
                node.attrs, y.known_dtype, y.fp16 = node.attrs | {"dtype": F32}, F32, "cast"
            self.nodes.append(node)


def widen_fp16(graph: Graph) -> None:
    """On a stage. Its inputs and outputs keep their dtypes."""
    if not any(_is_fp16(x) for node in graph.nodes for x in (*node.args, *node.outputs)):
        return
    widening, narrow = _Widening(graph), [*map(_is_fp16, graph.outputs)]
    for node in graph.nodes:
        widening.add(node)
    graph.nodes = widening.nodes
    outputs = zip(map(widening.twin, graph.outputs), narrow, strict=True)
    graph.outputs = [as_fp16(graph, y) if was_narrow else y for y, was_narrow in outputs]


def as_fp16(graph: Graph, value: Argument) -> Argument:
    """The value in the dtype that the model gave it, before it was widened."""
    if type(value) is not Value or not value.fp16:
        return value
    graph.names = value.node.names if value.node else ()
    return graph.add(AS_FP16, [value], {}, F16, value.shape)


def in_fp16(graph: Graph) -> set[Value]:
    """The results of steps. A pattern may have put a new node behind a view."""
    return {behind_views(y) for node in graph.nodes for y in node.outputs if y.fp16}


def _beside_softmaxes(graph: Graph) -> set[Value]:
    """The masks, the scores and the weights, with the elementwise work on them."""
    scores: set[Value] = set()
    weights: set[Value] = set()
    for node in graph.nodes:
        goes_on = (node.op.formula or node.op.view) and not weights.isdisjoint(node.inputs)
        if node.op is SOFTMAX or goes_on:
            weights.update(node.outputs)
    for node in reversed(graph.nodes):
        if node.op is SOFTMAX or ((node.op.formula or node.op.view) and node.outputs[0] in scores):
            scores.update(node.inputs)
        elif node.op is ATTENTION and type(mask := node.args[3]) is Value:
            scores.add(mask)
    return scores | weights


def stored_as_fp16(graph: Graph) -> set[Value]:
    """Those that are rounded, should they be written to memory.

    An attention is one step even in a form that is not fused: a mask of -65504 leaves its scores
    no room, and small weights would be lost.
    """
    if not (marked := in_fp16(graph)):
        return marked
    results = {behind_views(y) for y in graph.outputs if type(y) is Value}
    return marked - {y for y in _beside_softmaxes(graph) - results if y.fp16 != "cast"}
