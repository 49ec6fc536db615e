"""Compiles an exported graph, with some of its inputs as constants."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx

from onednn_ops.base.dtypes import Array
from onednn_ops.base.errors import Refusal
from onednn_ops.base.formats import SCHEMES
from onednn_ops.base.settings import PLAIN, using
from onednn_ops.compiler.graph import Graph
from onednn_ops.compiler.passes import prepare
from onednn_ops.compiler.program import Program
from onednn_ops.onnx import importer, structure
from onednn_ops.onnx.converters.registry import in_fp32, part
from onednn_ops.onnx.slow_nodes import slow_operators
from onednn_ops.ops.elementwise import UFUNC
from onednn_ops.torch.translations import UFUNCS


class _Importer(importer.Importer):
    def __init__(self, model: onnx.ModelProto) -> None:
        super().__init__(model, None)
        self._kinds = {x.name: x.type for x in (*model.graph.value_info, *model.graph.output)}

    def unique_name(self, node: onnx.NodeProto, prefix: str) -> str:
        """The parts of one operator are one node to a precision."""
        return prefix + node.name

    def add_node(
        self, node: onnx.NodeProto, name: str, scope: importer.Scope
    ) -> list[importer.Typed]:
        if node.domain != UFUNCS:
            return super().add_node(node, name, scope)
        ufunc = getattr(np, node.op_type)
        op = part(node.op_type)(in_fp32(lambda *operands: UFUNC(*operands, ufunc=ufunc)))
        scope.graph.names = (name,)
        (y,) = scope.graph.call(op, [scope[x].value for x in node.input], {})
        return [importer._typed(y, self._kinds[node.output[0]])]


@using(PLAIN)  # folding constants is no part of the call that a user records
def imported(model: onnx.ModelProto, frozen: Mapping[int, Array]) -> Graph:
    """It takes the inputs whose positions are not `frozen`."""
    reader, values = _Importer(model), {}
    with Graph().receiving() as graph, np.errstate(all="ignore"):
        for i, info in enumerate(model.graph.input):
            if i in frozen:
                reader.budget.store(frozen[i])
                values[info.name] = importer.Typed(frozen[i], info.type)
            else:
                values[info.name] = importer._input(graph, info.type)
        scope = importer.Scope(graph, values, structure.opsets_of(model.opset_import))
        graph.outputs, graph.names = [y.value for y in reader.add_graph(model.graph, scope)], ()
    return graph


@using(PLAIN)
def compiled(
    model: onnx.ModelProto,
    precision: str,
    frozen: Mapping[int, Array],
    weights: Collection[int],
    arenas: list[Array],
) -> Program:
    """`weights` too go by position."""
    graph = prepare(imported(model, frozen), (), SCHEMES[precision])
    if slow := slow_operators(graph):
        raise Refusal(f"{', '.join(slow)} would run in onnx.reference")
    fed = [i for i in range(len(model.graph.input)) if i not in frozen]
    fed_weights = [place for place, i in enumerate(fed) if i in weights]
    return Program(graph, precision, fed_weights=fed_weights, arenas=arenas)
