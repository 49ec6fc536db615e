"""A model, or some of its nodes, as a graph that can be cut up and saved."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import onnx
from onnx import NodeProto, TensorProto, TypeProto, helper, numpy_helper

from onednn_ops.base.dtypes import BF16, F16, Array, DType
from onednn_ops.onnx import loader, structure, types
from onednn_ops.onnx.structure import reads
from onednn_ops.precision.editing import Draft, nested

_MAX_INLINE = 1 << 30  # bytes of weights; protobuf ends at twice that
_LARGE = 1 << 10  # items; a runtime may need the values of a smaller constant to infer shapes
_SIXTEEN_BITS = {TensorProto.FLOAT16: F16, TensorProto.BFLOAT16: BF16}


def name_of(node: NodeProto) -> str:
    """As a session names it."""
    return node.name or f"{node.op_type}_{node.output[0]}"


def renamed(node: NodeProto, names: Mapping[str, str]) -> NodeProto:
    """A copy, with other names for these tensors."""
    copy = NodeProto()
    copy.CopyFrom(node)
    for each in nested([copy]):
        each.input[:] = [names.get(x, x) for x in each.input]
        each.output[:] = [names.get(x, x) for x in each.output]
        for graph in structure.subgraphs(each).values():
            for info in (*graph.input, *graph.initializer, *graph.value_info, *graph.output):
                info.name = names.get(info.name, info.name)
    return copy


def fresh(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _rounds_to_bytes(node: NodeProto) -> bool:
    """Or may do so: some runtimes quantise what meets a dequantised weight."""
    rough = any(a.name == "accuracy_level" and a.i > 1 for a in node.attribute)  # of MatMulNBits
    return rough or bool(re.search(r"[Qq]uantize|^Q[A-Z]", node.op_type))


def same_array(a: Array, b: Array) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return a is b or (a.tolist() == b.tolist() if a.dtype.hasobject else a.tobytes() == b.tobytes())


def _appended(name: str, array: Array, path: Path) -> TensorProto:
    """Not by onnx's own means, which copy a tensor three times and end at 2 GB."""
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % 64))
        place = {"location": path.name, "offset": file.tell(), "length": array.nbytes}
        file.write(array.tobytes())  # tofile hides why a write failed
    return TensorProto(
        name=name,
        dims=array.shape,
        data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
        data_location=TensorProto.EXTERNAL,
        external_data=[{"key": key, "value": str(value)} for key, value in place.items()],
    )


class Cone(NamedTuple):
    nodes: list[NodeProto]
    reads: list[str]  # from outside


@dataclass(frozen=True, eq=False)
class Piece:
    ir_version: int
    opsets: Mapping[str, int]
    nodes: list[NodeProto]
    constants: Mapping[str, Array]
    inputs: Mapping[str, TypeProto]
    outputs: Mapping[str, TypeProto]
    elements: Mapping[str, int] = field(default_factory=dict)  # the types that onnx could infer

    @staticmethod
    def read(source: loader.Source, fed: Collection[str]) -> Piece:
        """A whole model, with its functions inlined and its nodes named as a session names them."""
        draft = Draft(source, fed)
        model, nodes = draft.model, [*draft.nodes.values()]
        stored = {name: array for name, array in draft.arrays.items() if name not in fed}
        return Piece(
            model.ir_version,
            structure.opsets_of(model.opset_import),
            nodes,
            stored,
            {x.name: types.declared(x) for x in model.graph.input if x.name not in stored},
            {x.name: types.declared(x) for x in model.graph.output},
            {x: draft.dtype(x, TensorProto.UNDEFINED) for node in nodes for x in node.output},
        )

    @cached_property
    def writers(self) -> dict[str, int]:
        return {name: i for i, node in enumerate(self.nodes) for name in node.output if name}

    @cached_property
    def operands(self) -> list[list[str]]:
        return [reads(node) for node in self.nodes]

    @cached_property
    def fixed(self) -> set[str]:
        """The tensors that follow from constants alone."""
        fixed = set(self.constants)
        for node, operands in zip(self.nodes, self.operands, strict=True):
            if fixed.issuperset(operands):
                fixed.update(node.output)
        return fixed

    @cached_property
    def names(self) -> set[str]:
        written = (name for node in nested(self.nodes) for name in node.output)
        return {*self.inputs, *self.constants, *written}

    def cone(self, results: Sequence[str], is_cut: Callable[[str], bool]) -> Cone:
        """What it takes to get `results` from the inputs and the tensors where the model is cut."""
        found: set[int] = set()
        waiting, read = list(results), dict.fromkeys(results)
        while waiting:
            i = None if is_cut(name := waiting.pop()) else self.writers.get(name)
            if i is not None and i not in found:
                found.add(i)
                waiting += self.operands[i]
                read |= dict.fromkeys(self.operands[i])
        outer = [x for x in read if self.writers.get(x) not in found and x not in self.constants]
        return Cone([self.nodes[i] for i in sorted(found)], outer)

    def exposed(self) -> Piece:
        """With every tensor that is read as an output, unless NumPy has no such dtype."""
        read = {name for operands in self.operands for name in operands}
        inner = {
            name: types.UNKNOWN
            for name in self.writers
            if name in read and self.elements.get(name, 0) < TensorProto.BFLOAT16
        }
        return replace(self, outputs=inner | dict(self.outputs))

    def branch_taken(self, feeds: Mapping[str, object]) -> Piece | None:
        """If it ends in an `If` whose condition is fed, the same with that branch in its place."""
        *nodes, last = self.nodes
        if last.op_type != "If" or last.input[0] not in feeds:
            return None
        graph = structure.subgraphs(last)["then_branch" if feeds[last.input[0]] else "else_branch"]
        taken = set(self.names)
        names = {name: fresh(name, taken) for name in last.output}  # which the branch may use too
        labels = {node.name for node in nodes}
        for node in structure.in_order(graph.node):
            nodes.append(renamed(node, names))
            nodes[-1].name = fresh(name_of(node), labels)
        for inner, outer in zip(graph.output, last.output, strict=True):
            source = names.get(inner.name, inner.name)
            nodes.append(helper.make_node("Identity", [source], [outer], fresh(last.name, labels)))
        stored = {names.get(x.name, x.name): numpy_helper.to_array(x) for x in graph.initializer}
        return replace(self, nodes=nodes, constants={**self.constants, **stored})

    @cached_property
    def quantisers(self) -> int:
        return sum(map(_rounds_to_bytes, nested(self.nodes)))

    @cached_property
    def narrow(self) -> set[DType]:
        """The 16-bit formats that it rounds to."""
        every = nested(self.nodes)
        elements = {a.i for node in every for a in node.attribute if a.name == "to"}
        elements.update(kind.tensor_type.elem_type for kind in self.inputs.values())
        stored = {array.dtype for array in self.constants.values()}
        return {dtype for key, dtype in _SIXTEEN_BITS.items() if key in elements or dtype in stored}

    def is_same(self, other: Piece) -> bool:
        return (
            (self.opsets, self.nodes, self.inputs) == (other.opsets, other.nodes, other.inputs)
            and self.outputs.keys() == other.outputs.keys()
            and self.constants.keys() == other.constants.keys()
            and all(same_array(x, other.constants[name]) for name, x in self.constants.items())
        )

    def save(self, path: Path, external: bool = False) -> None:
        """Large weights go into a file beside it if asked, which is faster, or if they must."""
        inputs, outputs = (
            [
                helper.make_value_info(name, kind) if kind.ByteSize() else {"name": name}
                for name, kind in declared.items()
            ]
            for declared in (self.inputs, self.outputs)
        )
        graph = onnx.GraphProto(name=path.stem, node=self.nodes, input=inputs, output=outputs)
        opsets = [helper.make_opsetid(*item) for item in self.opsets.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=self.ir_version)
        external |= sum(array.nbytes for array in self.constants.values()) > _MAX_INLINE
        for name, array in self.constants.items():
            unpacked = array.dtype.char in "bBhHiIlLqQefd" or array.dtype == BF16
            if external and unpacked and array.size >= _LARGE:
                tensor = _appended(name, array, path.with_name(f"{path.name}.data"))
            else:
                tensor = numpy_helper.from_array(array, name)
            model.graph.initializer.append(tensor)
        onnx.save(model, path)
