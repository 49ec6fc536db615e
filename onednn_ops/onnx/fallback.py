"""Operators that we lack, run by onnx.reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onednn_ops.core.op import Op
from onednn_ops.onnx.structure import domain_of
from onednn_ops.onnx.types import dtype_of

# onnx.reference loops in Python over counts that attributes give, and would never finish.
MAX_COUNT = 1 << 24


def has_reference(schema: onnx.defs.OpSchema) -> bool:
    from onnx.reference import ReferenceEvaluator  # slow to import

    node = helper.make_node(schema.name, ["x"], ["y"], domain=schema.domain)
    opsets = {"": onnx.defs.onnx_opset_version(), schema.domain: schema.since_version}
    try:
        ReferenceEvaluator(helper.make_graph([node], schema.name, [], []), opsets=opsets)
    except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError) as error:
        return not isinstance(error, NotImplementedError)  # the others miss its attributes
    return True


def reference_op(
    node: onnx.NodeProto, kinds: Sequence[onnx.TypeProto], opsets: dict[str, int]
) -> Op:
    """`kinds` are the outputs' types, which onnx.reference does not always keep to."""
    from onnx.reference import ReferenceEvaluator  # slow to import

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
        evaluator = ReferenceEvaluator(graph, opsets=opsets)
    except (NotImplementedError, RuntimeError):
        raise NotImplementedError("neither we nor onnx.reference can run this operator") from None
    except (AssertionError, AttributeError, KeyError) as error:
        raise ValueError(f"onnx.reference refuses its attributes: {error!r}") from error
    dtypes = [dtype_of(kind) for kind in kinds]

    def code(*args: Any) -> tuple[Any, ...]:
        feeds = {name: arg for name, arg in zip(inputs, args, strict=True) if name}
        try:
            results = iter(evaluator.run(None, feeds))
        except (ImportError, IndexError, MemoryError, NotImplementedError):
            raise
        except Exception as error:  # it checks little, so bad input fails in any way
            raise ValueError(f"onnx.reference failed: {error!r}") from error
        pairs = zip(wanted, dtypes, strict=True)
        return tuple(_typed(next(results), dtype) if used else None for used, dtype in pairs)

    return Op(node.op_type, reference=code, results=len(wanted), fallback="onnx.reference")


def _typed(result: Any, dtype: Any) -> Any:
    return result if dtype is None else np.asarray(result).astype(dtype, copy=False)
