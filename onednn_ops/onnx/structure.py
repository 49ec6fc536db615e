"""The structure of ONNX graphs: order, scopes and function bodies."""

import graphlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto

# How deep subgraphs and functions may nest, and how many nodes they may come to.
MAX_DEPTH = 30
MAX_NODES = 1_000_000
Functions = Mapping[tuple[str, str, str], FunctionProto]


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {domain_of(entry): entry.version for entry in imports}
    _check_text(opsets)
    for domain, version in opsets.items():
        if not 0 <= version < 2**31:
            raise ValueError(f"opset {version} of domain {domain or 'ai.onnx'!r} is out of range")
    return opsets


def _check_text(names: Iterable[str | bytes]) -> None:
    """Protobuf gives bytes for a string that it cannot decode."""
    for name in names:
        if type(name) is bytes:
            raise ValueError(f"the model is damaged: the name {name!r} is not UTF-8")


def domain_of(item: NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if item.domain == "ai.onnx" else item.domain


def subgraphs(node: NodeProto) -> dict[str, GraphProto]:
    # Here and elsewhere, slicing protobuf's lists is several times as quick as iterating them.
    return {a.name: a.g for a in node.attribute[:] if a.type == AttributeProto.GRAPH}


def check_nodes(nodes: Sequence[NodeProto], functions: Functions) -> None:
    """Refuse damaged names, or a model that would be past the limits with its functions inlined."""
    sizes: dict[tuple[object, int], int] = {}

    def count(nodes: Sequence[NodeProto], depth: int) -> int:
        if depth > MAX_DEPTH:
            raise ValueError(
                f"subgraphs or functions are recursive, or nest past the limit of {MAX_DEPTH}"
            )
        total = len(nodes)
        for node in nodes:
            _check_text((node.name, node.op_type, node.domain, *node.input[:], *node.output[:]))
            for graph in subgraphs(node).values():
                total += count(graph.node, depth + 1)
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if (key, depth) not in sizes:
                    sizes[key, depth] = count(functions[key].node, depth + 1)
                total += sizes[key, depth]
        return total

    if count(nodes, 0) > MAX_NODES:
        raise ValueError(f"with its functions inlined, the model is past {MAX_NODES} nodes")


def captures(node: NodeProto) -> list[str]:
    """The names that a node's subgraphs read from outside."""
    free: set[str] = set()
    for graph in subgraphs(node).values():
        read = {name for inner in graph.node for name in reads(inner)}
        read.update(output.name for output in graph.output)
        read.difference_update(name for inner in graph.node for name in inner.output)
        read.difference_update(sparse.values.name for sparse in graph.sparse_initializer)
        free |= read - {x.name for x in graph.input} - {x.name for x in graph.initializer}
    return sorted(free)


def reads(node: NodeProto) -> list[str]:
    return [name for name in (*node.input[:], *captures(node)) if name]


def in_order(nodes: Sequence[NodeProto]) -> Sequence[NodeProto]:
    """Each node after those that it reads; as written, if that will do."""
    nodes, writers = nodes[:], dict[str, int]()
    for i, node in enumerate(nodes):
        for name in filter(None, node.output[:]):
            if writers.setdefault(name, i) != i:
                raise ValueError(f"two nodes write {name!r}")
    needs = {i: [writers[x] for x in reads(n) if x in writers] for i, n in enumerate(nodes)}
    if all(earlier < i for i in needs for earlier in needs[i]):
        return nodes
    try:
        return [nodes[i] for i in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError as error:
        path = " -> ".join(nodes[i].name or nodes[i].op_type for i in error.args[1])
        raise ValueError(f"the graph has a cycle: {path}") from None


def schema_function(
    schema: onnx.defs.OpSchema, node: NodeProto, kinds: Sequence[onnx.TypeProto], version: int
) -> FunctionProto | None:
    """The operator written in others, if its schema does that for these inputs."""
    described: Any = schema  # its stubs leave out what concerns functions
    fixed, dependent = (
        [v for v in getattr(described, f"{kind}_opset_versions") if v <= version]
        for kind in ("function", "context_dependent_function")
    )
    typed = all(kind.WhichOneof("value") for x, kind in zip(node.input, kinds, strict=True) if x)
    if dependent and typed:
        data = described.get_context_dependent_function_with_opset_version(
            max(dependent), node.SerializeToString(), [kind.SerializeToString() for kind in kinds]
        )
    else:
        data = fixed and described.get_function_with_opset_version(max(fixed))
    if not data:
        return None
    function = FunctionProto.FromString(data)
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.type)
    return function


def function_body(function: FunctionProto, call: NodeProto) -> Sequence[NodeProto]:
    """Its nodes, with the caller's attributes in place of references to them."""
    given = {a.name: a for a in (*function.attribute_proto, *call.attribute)}

    def bind(nodes: Iterable[NodeProto]) -> None:
        for node in nodes:
            for graph in subgraphs(node).values():
                bind(graph.node)
            for attribute in [a for a in node.attribute if a.ref_attr_name]:
                if attribute.ref_attr_name in given:
                    name = attribute.name
                    attribute.CopyFrom(given[attribute.ref_attr_name])
                    attribute.name = name
                else:
                    node.attribute.remove(attribute)

    body = GraphProto(node=function.node).node
    bind(body)
    return body
