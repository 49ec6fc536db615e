"""An ONNX model opened for editing, with its nodes named as a session names them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper, version_converter

from onednn_ops.base.dtypes import Array
from onednn_ops.onnx import loader, structure
from onednn_ops.onnx.importer import Importer

MAX_BYTES = (1 << 31) - 1  # protobuf's limit
_SMALL = 256  # items; shape inference may need the values of such a constant


def nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in structure.subgraphs(node).values():
            yield from nested(graph.node)


def tensors_of(node: NodeProto) -> Iterator[TensorProto]:
    """The tensors in a node's attributes and subgraphs."""
    for each in nested([node]):
        yield from (attribute.t for attribute in each.attribute if attribute.HasField("t"))
        for graph in structure.subgraphs(each).values():
            yield from graph.initializer


class Draft:
    """Constants are held apart as arrays, and the model's own functions are inlined."""

    def __init__(self, source: loader.Source, fed: Collection[str] = ()) -> None:
        self.model, raw = loader.read_model(source)
        self._folder = source.parent if isinstance(source, Path) else None
        graph = self.model.graph
        self.arrays: dict[str, Array] = {
            tensor.name: loader.read_tensor(tensor, self._folder, raw.get(i))
            for i, tensor in enumerate(graph.initializer)
        }
        for sparse in graph.sparse_initializer:
            self.arrays[sparse.values.name] = loader.read_tensor(sparse, self._folder)
        self._inputs = [x for x in graph.input if x.name in fed or x.name not in self.arrays]
        self._taken = {*self.arrays, *(x.name for x in graph.input)}
        self._taken.update(name for node in nested(graph.node) for name in node.output)
        self._importer = Importer(self.model, self._folder)
        self.nodes: dict[str, NodeProto] = {}
        self._added: list[NodeProto] = []
        self._add(graph.node, "", None)
        opsets = {}
        for owner in (*self.model.functions, self.model):
            opsets.update(structure.opsets_of(owner.opset_import))
        for field in ("functions", "opset_import"):
            self.model.ClearField(field)
        self.model.opset_import.extend(helper.make_opsetid(*item) for item in opsets.items())
        self._opset = opsets.get("", 0)
        self.model.ir_version = max(self.model.ir_version, 7)
        typed = onnx.shape_inference.infer_shapes(self._skeleton()).graph
        infos = (*typed.input, *typed.value_info, *typed.output)
        self._dtypes = {info.name: info.type.tensor_type.elem_type for info in infos}
        self._dtypes |= {tensor.name: tensor.data_type for tensor in typed.initializer}
        for output, inferred in zip(graph.output, typed.output, strict=True):
            if not output.type.tensor_type.HasField("shape"):  # the checker asks for one
                output.CopyFrom(inferred)

    def _add(self, nodes: Sequence[NodeProto], prefix: str, values: dict[str, str] | None) -> None:
        """`values` gives the outer names of a function's inputs and outputs."""
        for original in structure.in_order(nodes):
            node = NodeProto()
            node.CopyFrom(original)
            node.name = self._importer.unique_name(node, prefix)
            _, *inner = nested([node])
            for each in inner:  # they use up names too
                self._importer.unique_name(each, prefix)
            if values is not None:
                values |= {x: self.fresh(prefix + x) for x in node.output if x and x not in values}
                for each in (node, *inner):
                    each.input[:] = [values.get(x, x) for x in each.input]
                node.output[:] = [values.get(x, x) for x in node.output]
            for tensor in tensors_of(node):
                if tensor.data_location == TensorProto.EXTERNAL:
                    array = loader.read_tensor(tensor, self._folder)
                    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
            if function := self._importer.functions.get((node.domain, node.op_type, node.overload)):
                outer = dict.fromkeys(function.input, "")
                outer.update(zip(function.input, node.input, strict=False))
                outer |= {a: b for a, b in zip(function.output, node.output, strict=False) if b}
                self._add(structure.function_body(function, node), f"{node.name}/", outer)
            elif node.op_type == "Constant" and node.attribute[0].name == "value":
                self.arrays[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
            elif node.op_type == "Constant" and node.attribute[0].name.startswith("value_float"):
                value = helper.get_attribute_value(node.attribute[0])
                self.arrays[node.output[0]] = np.array(value, np.float32)
            else:
                self.nodes[node.name] = node

    def dtype(self, value: str, default: int = TensorProto.FLOAT) -> int:
        return self._dtypes.get(value) or default

    def fresh(self, name: str) -> str:
        while name in self._taken or name in self.nodes:
            name += "_"
        self._taken.add(name)
        return name

    def constant(self, name: str, array: Array) -> str:
        self.arrays[name := self.fresh(name)] = array
        return name

    def cast(self, value: str, to: int, result: str = "") -> str:
        stem = f"{value}_to_{TensorProto.DataType.Name(to).lower()}"
        return self.append("Cast", value, stem, result, to=to)

    def append(self, op: str, value: str, name: str, result: str = "", **attrs: int) -> str:
        """Add a node of one operand, and give the name of its result."""
        name = self.fresh(name)
        self._added.append(helper.make_node(op, [value], [result or name], name, **attrs))
        return result or name

    def _skeleton(self) -> onnx.ModelProto:
        """What the outputs need, with large constants as inputs: onnx's tools copy a model."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        graph = model.graph
        for field in ("node", "input", "initializer", "sparse_initializer", "value_info"):
            graph.ClearField(field)
        needed, nodes = {x.name for x in (*graph.output, *self._inputs)}, []
        for node in reversed(structure.in_order([*self.nodes.values(), *self._added])):
            if not needed.isdisjoint(node.output):
                needed.update(structure.reads(node))
                nodes.append(node)
        graph.node.extend(reversed(nodes))
        graph.input.extend(self._inputs)
        declared = {x.name for x in self._inputs}
        for name, array in self.arrays.items():
            if name in declared or (name in needed and array.size <= _SMALL):
                graph.initializer.append(numpy_helper.from_array(array, name))
            elif name in needed:
                kind = helper.np_dtype_to_tensor_dtype(array.dtype)
                graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))
        return model

    def serialized(self, oldest_opset: int) -> bytes:
        """One self-contained file."""
        model = self._skeleton()
        large = [x.name for x in model.graph.input[len(self._inputs) :]]
        size = model.ByteSize() + sum(self.arrays[name].nbytes + 64 for name in large)
        if size > MAX_BYTES:
            raise ValueError(
                f"export: the model would take {size:,} bytes; an ONNX file holds 2 GB"
            )
        if self._opset and self._opset < oldest_opset:
            try:
                model = version_converter.convert_version(model, oldest_opset)
            except (RuntimeError, version_converter.ConvertError) as error:
                raise ValueError(
                    f"export: cannot raise opset {self._opset} to {oldest_opset}: {error}"
                ) from None
            model.graph.ClearField("value_info")
        del model.graph.input[len(self._inputs) :]
        model.graph.initializer.extend(numpy_helper.from_array(self.arrays[x], x) for x in large)
        return bytes(model.SerializeToString())
