"""Turns an ONNX model into a graph of our operators."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto, TypeProto

from onednn_ops.base.errors import named
from onednn_ops.compiler.graph import FAULTS, Graph, Value, as_results, blamed
from onednn_ops.core.op import Op
from onednn_ops.onnx import coverage, loader, schemas, signatures, structure, types
from onednn_ops.onnx.budget import Budget
from onednn_ops.onnx.converters import find_converter, find_foreign
from onednn_ops.onnx.converters.control import Body, output_types
from onednn_ops.onnx.converters.registry import Foreign, in_range
from onednn_ops.onnx.fallback import REFERENCE, reference_op

_PLAIN_ATTRIBUTES = {
    getattr(AttributeProto, kind + s) for kind in ("INT", "FLOAT", "STRING") for s in ("", "S")
}
RANDOM = ("Random", "Multinomial", "Bernoulli")


class Imported(NamedTuple):
    """A model's graph, before any pass, and the types of its inputs and outputs by name."""

    graph: Graph
    inputs: dict[str, TypeProto]
    outputs: list[tuple[str, TypeProto]]
    overridable: dict[str, TypeProto]  # inputs that have an initializer, and were made constants
    node_names: frozenset[str]
    metadata: dict[str, Any]


class Typed(NamedTuple):
    value: Any  # a Value, a constant, or None for an input that was left out
    kind: TypeProto = types.UNKNOWN


@dataclass
class Scope:
    graph: Graph
    values: dict[str, Typed]
    opsets: dict[str, int]
    prefix: str = ""  # of the names of nodes in a model's own function
    owner: str = ""  # the node whose schema these nodes come from

    def __getitem__(self, name: str) -> Typed:
        if name and name not in self.values:
            raise ValueError(f"{name!r} is read, but no input, initializer or node gives it")
        return self.values[name] if name else Typed(None)


def import_model(source: loader.Source, fed: Collection[str] = ()) -> Imported:
    """Inputs that have an initializer become constants, except those named in `fed`."""
    model, raw = loader.read_model(source)
    opsets, newest = structure.opsets_of(model.opset_import), onnx.defs.onnx_opset_version()
    if opsets.get("", newest) > newest:
        raise NotImplementedError(
            f"the model has opset {opsets['']}, and onnx {onnx.__version__} ends at {newest}"
        )
    importer = Importer(model, source.parent if isinstance(source, Path) else None)
    structure.check_nodes(model.graph.node, importer.functions)
    importer.lacking = coverage.check_operators(model.graph.node, importer.functions, opsets)
    stored = {tensor.name for tensor in model.graph.initializer}.difference(fed)
    declared = {info.name: types.declared(info) for info in model.graph.input}
    inputs = {name: kind for name, kind in declared.items() if name not in stored}
    with Graph().receiving() as graph, np.errstate(all="ignore"):
        values = {name: _input(graph, kind) for name, kind in inputs.items()}
        results = importer.add_graph(model.graph, Scope(graph, values, opsets), fed, raw)
        graph.outputs, graph.names = [result.value for result in results], ()
    names = [info.name for info in model.graph.output]
    outputs = list(zip(names, _output_types(model.graph, results), strict=True))
    metadata = {
        "producer_name": model.producer_name,
        "graph_name": model.graph.name,
        "graph_description": model.graph.doc_string,
        "domain": model.domain,
        "description": model.doc_string,
        "version": model.model_version,
        "custom_metadata_map": {entry.key: entry.value for entry in model.metadata_props},
    }
    overridable = {name: kind for name, kind in declared.items() if name in stored}
    return Imported(graph, inputs, outputs, overridable, frozenset(importer.names), metadata)


def _output_types(proto: onnx.GraphProto, results: list[Typed]) -> list[TypeProto]:
    return [
        types.declared(info) if info.type.WhichOneof("value") else result.kind
        for info, result in zip(proto.output, results, strict=True)
    ]


def _input(graph: Graph, kind: TypeProto) -> Typed:
    value, dims = graph.input(), types.dims_of(kind)
    value.expected = None if dims is None else tuple(dims)
    return _typed(value, kind)


def _typed(value: Any, kind: TypeProto = types.UNKNOWN) -> Typed:
    if type(value) is np.ndarray:
        return Typed(value, types.type_of(value))
    if type(value) is Value:
        if value.known_dtype is None:
            value.known_dtype = types.dtype_of(kind)
        if value.known_ndim is None and kind.tensor_type.HasField("shape"):
            value.known_ndim = len(kind.tensor_type.shape.dim)
    return Typed(value, kind)


def _with_all_inputs(node: NodeProto, foreign: Foreign) -> NodeProto:
    """A copy with just the inputs that its converter has, so that rules can count on them."""
    schema, copy = foreign.schema, NodeProto()
    schemas.check_foreign_node(node, schema, foreign.honoured_inputs)
    copy.CopyFrom(node)
    if len(node.input) >= schema.min_input and schema.max_input == len(schema.inputs):
        copy.input[:] = [*node.input, *[""] * schema.max_input][: schema.max_input]
    return copy


class _Reading(NamedTuple):
    """What was made of a node. It keeps the inputs' types alive, since its key has their ids."""

    function: Op
    results: list[TypeProto]
    inputs: list[TypeProto]


def _likeness(node: NodeProto, version: int, inputs: Sequence[Typed]) -> Hashable | None:
    """Equal for nodes that pass the same checks and get the same op and types, as a model's layers
    do. None for one with a tensor or a graph, which may be large."""
    op_type = node.op_type
    key: list[object] = [op_type, node.domain, version, tuple(map(bool, node.output[:]))]
    for attribute in node.attribute[:]:
        if attribute.type not in _PLAIN_ATTRIBUTES:
            return None
        key.append(attribute.SerializeToString())
    for value, kind in inputs:
        key += id(kind), value.tobytes() if types.may_give_shape(op_type, value) else type(value)
    return tuple(key)


class Importer:
    def __init__(self, model: onnx.ModelProto, folder: Path | None) -> None:
        self.folder = folder
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.names: Counter[str] = Counter()
        self.budget = Budget()
        self.lacking: list[coverage.Operator] = []
        self._readings: dict[Hashable, _Reading] = {}
        self._kinds: dict[bytes, TypeProto] = {}  # so that equal types are one object

    def add_graph(
        self, proto: onnx.GraphProto, scope: Scope, keep: Collection[str] = (), raw: Any = None
    ) -> list[Typed]:
        stored: list[tuple[str, Any]] = [(tensor.name, tensor) for tensor in proto.initializer]
        stored += [(sparse.values.name, sparse) for sparse in proto.sparse_initializer]
        for i, (name, tensor) in enumerate(stored):
            if name not in keep:
                data = raw.pop(i, None) if raw else None
                scope.values[name] = _typed(array := loader.read_tensor(tensor, self.folder, data))
                self.count_stored(array, scope, sparse=i >= len(proto.initializer))
        if not all(output.name for output in proto.output):
            raise ValueError(f"an output of the graph {proto.name!r} has no name")
        return self.add_nodes(proto.node, [output.name for output in proto.output], scope)

    def count_stored(self, value: Any, scope: Scope, sparse: bool) -> None:
        """A function's constants are made again at every call, so they count as computed."""
        if sparse or scope.prefix:
            self.budget.spend([value])
        else:
            self.budget.store(value)

    def add_nodes(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: Scope
    ) -> list[Typed]:
        for node in structure.in_order(nodes):
            name = scope.owner or self.unique_name(node, scope.prefix)
            try:
                with in_range():
                    results = self.add_node(node, name, scope)
            except FAULTS as error:
                raise blamed([name], named(node.op_type, error)) from None
            scope.values.update(zip(node.output[:], results, strict=False))
        return [scope[name] for name in outputs]

    def unique_name(self, node: NodeProto, prefix: str) -> str:
        name = stem = prefix + (node.name or f"{node.op_type}_{next(iter(node.output), '')}")
        while name in self.names:
            self.names[stem] += 1
            name = f"{stem}_{self.names[stem]}"
        self.names[name] = 1
        return name

    def add_node(self, node: NodeProto, name: str, scope: Scope) -> list[Typed]:
        inputs = [scope[x] for x in node.input[:]]
        if local := self.functions.get((node.domain, node.op_type, node.overload)):
            return self.inline(local, node, inputs, replace(scope, prefix=f"{name}/"))
        version = scope.opsets.get(domain := structure.domain_of(node), 0)
        likeness = _likeness(node, version, inputs)
        if reading := self._readings.get(likeness):
            return self.call(reading.function, node, name, inputs, reading.results, scope)
        if foreign := find_foreign(domain, node.op_type, version):
            node, likeness = _with_all_inputs(node, foreign), None
            inputs = [scope[x] for x in node.input]
        schema = (
            foreign.schema if foreign else schemas.standard_schema(node.op_type, domain, version)
        )
        if schema is None:
            raise coverage.refusal(self.lacking or [(node.op_type, domain, version)])
        schemas.check_node(node, schema, version)
        args, kinds = [x.value for x in inputs], [x.kind for x in inputs]
        schemas.check_inputs(schema, args)
        graphs = structure.subgraphs(node)
        attrs = {
            a.name: graphs[a.name] if a.name in graphs else loader.read_attribute(a, self.folder)
            for a in node.attribute
        }
        count = max((i + 1 for i, output in enumerate(node.output) if output), default=1)
        function = find_converter(schema, attrs, count)
        if function and graphs:
            return self.add_control_flow(function, node, name, inputs, scope)
        if function and function.expand and node.op_type == "Constant":
            (constant,) = as_results(function.expand())
            self.count_stored(constant, scope, sparse="sparse_value" in attrs)
            return [_typed(constant)]
        if foreign:
            results = signatures.result_types(foreign.dtypes, foreign.ranks, args, len(node.output))
        else:
            results = types.infer(schema, node, args, kinds, scope.opsets)
        results = [self._kinds.setdefault(kind.SerializeToString(), kind) for kind in results]
        if function and likeness:
            self._readings[likeness] = _Reading(function, results, kinds)
        if function is None:
            if body := structure.schema_function(schema, node, kinds, version):
                inlined = self.inline(body, node, inputs, replace(scope, owner=name))
                return [
                    x if x.kind.WhichOneof("value") else _typed(x.value, kind)
                    for x, kind in zip(inlined, results, strict=False)
                ]
            function = reference_op(node, results, scope.opsets)
        return self.call(function, node, name, inputs, results, scope)

    def call(
        self,
        function: Op,
        node: NodeProto,
        name: str,
        inputs: Sequence[Typed],
        results: Sequence[TypeProto],
        scope: Scope,
    ) -> list[Typed]:
        args = [x.value for x in inputs]
        if folds := Value not in map(type, args) and not node.op_type.startswith(RANDOM):
            self.budget.expect(results, args)
        scope.graph.names = (name,)
        if folds and function.reference and function.fallback == REFERENCE:
            values: Sequence[Any] = as_results(function.reference(*args))
        else:
            values = scope.graph.call(function, args, {})
        self.budget.spend(values, args)
        return [*map(_typed, values, results)]

    def inline(
        self, function: onnx.FunctionProto, call: NodeProto, inputs: list[Typed], scope: Scope
    ) -> list[Typed]:
        values = dict.fromkeys(function.input, Typed(None))
        values.update(zip(function.input, inputs, strict=False))
        opsets = scope.opsets | structure.opsets_of(function.opset_import)
        body = structure.function_body(function, call)
        absent = {name for name, x in values.items() if x.value is None}
        for node in body:
            node.input[:] = ["" if name in absent else name for name in node.input]
        inner = replace(scope, values=values, opsets=opsets)
        self.add_nodes(body, [], inner)
        pairs = zip(function.output, call.output, strict=False)
        return [inner[name if wanted else ""] for name, wanted in pairs]

    def add_control_flow(
        self, op: Op, node: NodeProto, name: str, inputs: list[Typed], scope: Scope
    ) -> list[Typed]:
        graphs, outer = structure.subgraphs(node), {x: scope[x] for x in structure.captures(node)}
        if node.op_type == "If" and type(condition := inputs[0].value) is np.ndarray:
            branch = graphs["then_branch" if condition.item() else "else_branch"]
            return self.add_graph(branch, replace(scope, values=outer))
        bodies = {key: self.body(graph, inputs, outer, scope) for key, graph in graphs.items()}
        kinds = min((output_types(node.op_type, body) for body in bodies.values()), key=len)
        if len(kinds) < len(node.output):
            raise ValueError(
                f"it has {len(node.output)} outputs, but its subgraph gives {len(kinds)}"
            )
        scope.graph.names = (name,)
        values = scope.graph.inline(op, [x.value for x in inputs], bodies)
        return [*map(_typed, values, kinds)]

    def body(
        self, proto: onnx.GraphProto, given: list[Typed], outer: dict[str, Typed], scope: Scope
    ) -> Body:
        """Its inputs are its own, then the values that it captures. Constants stay constants."""
        stored = {tensor.name for tensor in proto.initializer}
        own = [info for info in proto.input if info.name not in stored]
        with Graph().receiving() as graph:
            values = {}
            for info, x in zip(own, ([Typed(None)] * len(own) + given)[len(given) :], strict=True):
                # Shapes may change from trip to trip, whatever is declared.
                kind = info.type if info.type.WhichOneof("value") else x.kind
                values[info.name] = _input(graph, types.without_shape(kind))
            captured = {
                name: _input(graph, x.kind) if type(x.value) is Value else x
                for name, x in outer.items()
            }
            results = self.add_graph(proto, replace(scope, graph=graph, values=captured | values))
            graph.outputs, graph.names = [result.value for result in results], ()
        handed = tuple(x.value for x in outer.values() if type(x.value) is Value)
        return Body(graph, handed, _output_types(proto, results))
