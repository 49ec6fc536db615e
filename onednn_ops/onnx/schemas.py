"""Holds a node to its operator's schema, so that converters and onnx's C++ can trust it."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import AttributeProto, NodeProto
from onnx.defs import OpSchema

OLDEST_OPSET = 7
MAX_RANK = 64  # NumPy's
# How values are held: the word for each in a schema's types, and in a message.
FORMS: dict[type, tuple[str, str]] = {
    np.ndarray: ("tensor", "a tensor"),
    list: ("seq", "a sequence"),
    dict: ("map", "a map"),
    type(None): ("optional", "left out"),
}


_formals: dict[tuple[str, str, int], list[tuple[str, set[type]]]] = {}


def standard_schema(op_type: str, domain: str, version: int) -> OpSchema | None:
    if not domain and version < OLDEST_OPSET:
        raise NotImplementedError(
            f"opset {version} is older than {OLDEST_OPSET}; onnx.version_converter can update it"
        )
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


def newest_schema(op_type: str, domain: str) -> OpSchema:
    """Of those that are not deprecated."""
    schema = onnx.defs.get_schema(op_type, domain)
    while schema.deprecated:
        schema = onnx.defs.get_schema(op_type, schema.since_version - 1, domain)
    return schema


def check_foreign_node(node: NodeProto, schema: OpSchema, honoured_inputs: Sequence[bool]) -> None:
    """Such operators gain inputs and attributes with no new opset, so more of them is no fault."""
    variadic = schema.max_input > len(honoured_inputs)
    for i, name in enumerate(node.input):
        if name and i >= len(honoured_inputs) and not variadic:
            raise NotImplementedError(f"it cannot take {i + 1} inputs")
        if name and i < len(honoured_inputs) and not honoured_inputs[i]:
            raise NotImplementedError(f"cannot honour the input {schema.inputs[i].name!r}")
    if unknown := [a.name for a in node.attribute if a.name not in schema.attributes]:
        raise NotImplementedError(f"cannot honour the attribute {unknown[0]!r}")


def check_node(node: NodeProto, schema: OpSchema, version: int) -> None:
    if not schema.min_input <= len(node.input) <= schema.max_input:
        raise ValueError(f"it cannot take {len(node.input)} inputs")
    if not min(schema.min_output, 1) <= len(node.output) <= schema.max_output:
        raise ValueError(f"it cannot give {len(node.output)} outputs")
    known, given = schema.attributes, {attribute.name for attribute in node.attribute}
    if unknown := [a.name for a in node.attribute if a.name not in known]:
        raise ValueError(f"unknown attribute {unknown[0]!r} in opset {version}")
    if missing := {name for name in known if known[name].required} - given:
        raise ValueError(f"the attribute {min(missing)!r} is missing")
    for a in node.attribute:
        if a.type != int(wanted := known[a.name].type):
            got = AttributeProto.AttributeType.Name(a.type)
            raise ValueError(f"the attribute {a.name!r} must be {wanted.name}, got {got}")
        if a.name.endswith(("axis", "axes", "perm")) and max(map(abs, (a.i, *a.ints))) > MAX_RANK:
            raise ValueError(f"{a.name} {list(a.ints) or a.i} is out of range")


def check_inputs(schema: OpSchema, args: Sequence[object]) -> None:
    """Refuse a gap, or a sequence for a tensor: where types are unknown, inference cannot."""
    key = schema.domain, schema.name, schema.since_version
    formals = _formals.get(key) or _formals.setdefault(key, _refused_forms(schema))
    for i, arg in enumerate(args):
        name, refused = formals[min(i, len(formals) - 1)]
        if type(arg) in refused:
            raise ValueError(f"its input {name!r} cannot be {FORMS[type(arg)][1]}")


def _refused_forms(schema: OpSchema) -> list[tuple[str, set[type]]]:
    def refused(formal: OpSchema.FormalParameter) -> set[type]:
        kinds = {word for kind in formal.types for word in _outer_words(kind)}
        kinds |= {"optional"} if formal.option.name == "Optional" else set()
        return {form for form, (word, _) in FORMS.items() if word not in kinds}

    return [(x.name, refused(x)) for x in schema.inputs]


def _outer_words(kind: str) -> list[str]:
    """What a value of a type such as optional(seq(tensor(float))) may be: optional, or seq."""
    return kind.split("(")[: 1 + kind.startswith("optional")]
