"""Operators that we lack, run by onnx.reference."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper
from onnx.defs import OpSchema

from onednn_ops.base.dtypes import DType
from onednn_ops.core.op import Op
from onednn_ops.onnx.schemas import newest_schema
from onednn_ops.onnx.structure import domain_of
from onednn_ops.onnx.types import dtype_of

REFERENCE = "onnx.reference"
# onnx.reference loops in Python over counts that attributes give, and would never finish.
MAX_COUNT = 1 << 24


def has_reference(schema: OpSchema) -> bool:
    from onnx.reference import ReferenceEvaluator  # slow to import

    node = helper.make_node(schema.name, ["x"], ["y"], domain=schema.domain)
    opsets = {"": onnx.defs.onnx_opset_version(), schema.domain: schema.since_version}
    try:
        ReferenceEvaluator(helper.make_graph([node], schema.name, [], []), opsets=opsets)
    except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError) as error:
        return not isinstance(error, NotImplementedError)  # the others miss its attributes
    return True


def _keeps_meaning(old: OpSchema, new: OpSchema) -> bool:
    """The new version only adds: dtypes, text, and inputs or attributes that do nothing unset."""

    def defaults(schema: OpSchema) -> dict[str, bytes]:
        given = ((name, a.default_value) for name, a in schema.attributes.items())
        return {name: value.SerializeToString() for name, value in given if value.type}

    def begins(
        these: Sequence[OpSchema.FormalParameter], those: Sequence[OpSchema.FormalParameter]
    ) -> bool:
        return [x.name for x in these] == [x.name for x in those[: len(these)]]

    words = iter((new.doc or "").split())
    return (
        defaults(old) == defaults(new)
        and old.attributes.keys() <= new.attributes.keys()
        and begins(old.inputs, new.inputs)
        and begins(old.outputs, new.outputs)
        and all(word in words for word in (old.doc or "").split())
    )


def _check_version(node: onnx.NodeProto, opset: int, implementation: str) -> None:
    """onnx.reference applies a class to any opset, though it was written for one.

    That is the opset that ends the class's name, or else the newest.
    """
    domain = domain_of(node)
    own = onnx.defs.get_schema(node.op_type, opset, domain)
    newest = newest_schema(node.op_type, domain)
    suffix = implementation.partition("_")[2]
    known = onnx.defs.get_schema(node.op_type, int(suffix), domain) if suffix.isdigit() else newest
    if own.since_version < newest.since_version and not _keeps_meaning(own, known):
        given = ", ".join(map(helper.printable_attribute, node.attribute)) or "no attributes"
        raise NotImplementedError(
            f"with {given}, it needs onnx.reference, which has the operator of opset"
            f" {known.since_version} and not that of opset {opset};"
            " onnx.version_converter may be able to update the model"
        )


def reference_op(
    node: onnx.NodeProto, kinds: Sequence[onnx.TypeProto], opsets: dict[str, int]
) -> Op:
    """`kinds` are the outputs' types, which onnx.reference does not always keep to."""
    from onnx.reference import ReferenceEvaluator  # slow to import

    from onednn_ops.onnx.corrections import CORRECTED

    for a in node.attribute:
        if abs(a.i) > MAX_COUNT and not domain_of(node):
            raise ValueError(f"{a.name}={a.i} is over the limit of {MAX_COUNT}")
    inputs, wanted = list(node.input), [bool(name) for name in node.output]
    graph = helper.make_graph(
        [node],
        node.op_type,
        [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(inputs) if name],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    try:
        evaluator = ReferenceEvaluator(graph, opsets=opsets, new_ops=CORRECTED)
    except (NotImplementedError, RuntimeError):
        raise NotImplementedError("neither we nor onnx.reference can run this operator") from None
    except (AssertionError, AttributeError, KeyError) as error:
        raise ValueError(f"onnx.reference refuses its attributes: {error!r}") from error
    _check_version(node, opsets[domain_of(node)], type(evaluator.rt_nodes_[0]).__name__)
    dtypes = [dtype_of(kind) for kind in kinds]

    def code(*args: object) -> tuple[object, ...]:
        feeds = {name: arg for name, arg in zip(inputs, args, strict=True) if name}
        try:
            results = iter(evaluator.run(None, feeds))
        except (ImportError, IndexError, MemoryError, NotImplementedError):
            raise
        except Exception as error:  # it checks little, so bad input fails in any way
            raise ValueError(f"onnx.reference failed: {error!r}") from error
        pairs = zip(wanted, dtypes, strict=True)
        return tuple(_typed(next(results), dtype) if used else None for used, dtype in pairs)

    return Op(node.op_type, reference=code, results=len(wanted), fallback=REFERENCE)


def _typed(result: object, dtype: DType | None) -> object:
    return result if dtype is None else np.asarray(result).astype(dtype, copy=False)
