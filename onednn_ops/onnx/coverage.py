"""Finds all the operators that a model has and we lack, before any work is done on it."""

from collections.abc import Iterable
from typing import Any

from onnx import NodeProto

from onednn_ops.onnx import structure
from onednn_ops.onnx.converters import find_foreign, has_converter
from onednn_ops.onnx.fallback import has_reference
from onednn_ops.onnx.schemas import standard_schema

Operator = tuple[str, str, int]  # its name, its domain and that domain's opset


def check_operators(
    nodes: Iterable[NodeProto], functions: structure.Functions, opsets: dict[str, int]
) -> list[Operator]:
    """Returns what is lacking if it is all in branches, which may turn out never to be taken."""
    used: set[tuple[Operator, bool]] = set()
    called: set[object] = set()

    def visit(nodes: Iterable[NodeProto], opsets: dict[str, int], surely: bool) -> None:
        for node in nodes:
            for graph in structure.subgraphs(node).values():
                visit(graph.node, opsets, surely and node.op_type != "If")
            if (key := (node.domain, node.op_type, node.overload)) not in functions:
                domain = structure.domain_of(node)
                used.add(((node.op_type, domain, opsets.get(domain, 0)), surely))
            elif (key, surely) not in called:
                called.add((key, surely))
                function = functions[key]
                visit(function.node, opsets | structure.opsets_of(function.opset_import), surely)

    visit(nodes, opsets, True)
    lacking = [operator for operator in sorted(dict(used)) if not _can_run(*operator)]
    if any((operator, True) in used for operator in lacking):
        raise refusal(lacking)
    return lacking


def refusal(lacking: list[Operator]) -> NotImplementedError:
    by_opset: dict[str, list[str]] = {}
    for op_type, domain, version in lacking:
        where = f"domain {domain or 'ai.onnx'!r}, opset {version}"
        by_opset.setdefault(where, []).append(repr(op_type))
    lists = "; ".join(f"{', '.join(names)} in {where}" for where, names in by_opset.items())
    return NotImplementedError(f"unknown operator{'s' * (len(lacking) > 1)} {lists}")


def _can_run(op_type: str, domain: str, version: int) -> bool:
    if find_foreign(domain, op_type, version):
        return True
    schema: Any = standard_schema(op_type, domain, version)  # its stubs leave out functions
    return schema is not None and (
        has_converter(schema)
        or schema.has_function
        or schema.has_context_dependent_function
        or has_reference(schema)
    )
