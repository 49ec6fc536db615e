"""ONNX's types in NumPy's terms, and the types of a node's outputs."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import TypeGuard

import numpy as np
import onnx
from onnx import TypeProto, helper

from onednn_ops.base.dtypes import Array, DType
from onednn_ops.onnx.schemas import newest_schema

Dims = list[int | str | None]
UNKNOWN = TypeProto()
# Larger constants are weights, which say nothing about shapes.
SHAPE_DATA = 32
_SHAPED_BY_FLOATS = ("Resize", "Upsample", "Range", "OneHot")


def to_dtype(element: int) -> DType:
    try:
        return helper.tensor_dtype_to_np_dtype(element)
    except KeyError:
        raise ValueError(f"{element} is not an ONNX element type") from None


def dtype_of(kind: TypeProto) -> DType | None:
    element = kind.tensor_type.elem_type
    return to_dtype(element) if element else None


def dims_of(kind: TypeProto) -> Dims | None:
    """Each axis's size or name. Some exporters write -1 for a size that may vary."""
    if not kind.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in kind.tensor_type.shape.dim
    ]


def type_of(value: object) -> TypeProto:
    if type(value) is list and value:
        return helper.make_sequence_type_proto(without_shape(type_of(value[0])))
    if not isinstance(value, np.ndarray | np.generic):
        return UNKNOWN
    return _tensor_type(value.dtype, value.shape)


@lru_cache(maxsize=1024)
def _tensor_type(dtype: DType, shape: tuple[int, ...]) -> TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)


def may_give_shape(op_type: str, arg: object) -> TypeGuard[Array]:
    """Whether onnx's inference could read this input's values."""
    kinds = "if" if op_type in _SHAPED_BY_FLOATS else "i"
    return type(arg) is np.ndarray and arg.size <= SHAPE_DATA and arg.dtype.kind in kinds


def without_shape(kind: TypeProto) -> TypeProto:
    if kind.HasField("sequence_type"):
        return helper.make_sequence_type_proto(without_shape(kind.sequence_type.elem_type))
    element = kind.tensor_type.elem_type
    return helper.make_tensor_type_proto(element, None) if element else kind


def declared(info: onnx.ValueInfoProto) -> TypeProto:
    """A copy, since any part of a model keeps all of its weights in memory."""
    if element := info.type.tensor_type.elem_type:
        return helper.make_tensor_type_proto(element, dims_of(info.type))
    return TypeProto.FromString(info.type.SerializeToString())


def describe(kind: TypeProto) -> str:
    """As onnxruntime spells it: tensor(float), seq(tensor(int64))."""

    def name(element: int) -> str:
        return onnx.TensorProto.DataType.Name(element).lower()

    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({describe(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({describe(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({name(kind.map_type.key_type)},{describe(kind.map_type.value_type)})"
    return f"tensor({name(kind.tensor_type.elem_type)})"


def infer(
    schema: onnx.defs.OpSchema,
    node: onnx.NodeProto,
    args: Sequence[object],
    kinds: Sequence[TypeProto],
    opsets: dict[str, int],
) -> list[TypeProto]:
    """The outputs' types, as far as onnx can tell. Raises if the node breaks its schema."""
    if schema.deprecated:  # onnx refuses those, though their types follow the same rules
        schema = newest_schema(schema.name, schema.domain)
    types = {name: kind for name, kind in zip(node.input, kinds, strict=True) if name}
    found: dict[str, TypeProto] = {}
    if all(kind.WhichOneof("value") for kind in types.values()):
        data = {
            name: onnx.numpy_helper.from_array(arg)
            for name, arg in zip(node.input, args, strict=True)
            if may_give_shape(node.op_type, arg)
        }
        imports = [helper.make_opsetid(*item) for item in opsets.items()]
        run = onnx.shape_inference.infer_node_outputs
        try:
            with suppress(onnx.shape_inference.InferenceError):
                found = run(schema, node, types, data, opset_imports=imports)
            # Shapes that do not fit are no error in a branch that is never taken.
            with suppress(onnx.shape_inference.InferenceError):
                found = found or run(
                    schema, node, {x: without_shape(types[x]) for x in types}, opset_imports=imports
                )
        except onnx.checker.ValidationError as error:
            raise ValueError(str(error)) from None
    return [found.get(name, UNKNOWN) for name in node.output]
