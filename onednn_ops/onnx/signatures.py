"""Schemas and result types for the operators that onnx does not define, read off converters."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal, get_args, get_origin

from onnx import TypeProto, helper
from onnx.defs import OpSchema

from onednn_ops.compiler.graph import NotYetKnown

# (*inputs) -> one answer for all of a node's outputs, or a tuple with one for each.
Rule = Callable[..., object]
_ATTRIBUTE_TYPES = {int: "INT", float: "FLOAT", str: "STRING"}


def schema_of(code: Callable[..., object], op_type: str, domain: str) -> OpSchema:
    """It is not registered with onnx, and says nothing of dtypes."""
    options, inputs, attributes = OpSchema.FormalParameterOption, [], []
    for name, p in inspect.signature(code).parameters.items():
        if p.kind is not p.KEYWORD_ONLY:
            optional = p.default is None or type(None) in get_args(p.annotation)
            option = options.Optional if optional else options.Single
            option = options.Variadic if p.kind is p.VAR_POSITIONAL else option
            inputs.append(OpSchema.FormalParameter(name, "T", param_option=option))
        elif name != "outputs":
            kind = getattr(OpSchema.AttrType, _attribute_type(p.annotation))
            attributes.append(OpSchema.Attribute(name, kind, required=p.default is p.empty))
    return OpSchema(
        op_type,
        domain,
        1,
        inputs=inputs,
        outputs=[OpSchema.FormalParameter("y", "T", param_option=options.Variadic)],
        type_constraints=[("T", ["tensor(float)"], "")],
        attributes=attributes,
    )


def _attribute_type(annotation: type) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is None:
        return _ATTRIBUTE_TYPES[annotation]
    first = _attribute_type(type(parts[0]) if origin is Literal else parts[0])
    return first + "S" if origin is tuple else first


def result_types(dtypes: Rule, ranks: Rule, args: Sequence[object], count: int) -> list[TypeProto]:
    """As much as the rules can tell from what is known of the inputs."""

    def answers(rule: Rule) -> Sequence[Any]:
        found = None
        with suppress(NotYetKnown):
            found = rule(*args)
        return (*found, *[None] * count)[:count] if type(found) is tuple else [found] * count

    return [
        TypeProto()
        if dtype is None
        else helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(dtype), None if rank is None else [None] * rank
        )
        for dtype, rank in zip(answers(dtypes), answers(ranks), strict=True)
    ]
