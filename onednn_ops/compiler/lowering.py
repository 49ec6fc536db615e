"""Turns a graph with known shapes into the steps of one plan.

Layouts are strides: views cost nothing, and each lowering picks the order of its own result. A
result that is rounded to bf16 or fp16 is stored so, while the graph goes on calling it fp32.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache, partial
from operator import attrgetter
from typing import cast

import numpy as np

from onednn_ops.backends import native
from onednn_ops.backends.native.formula import Fused
from onednn_ops.backends.onednn import library
from onednn_ops.base.dtypes import (
    BF16,
    BOOL,
    F16,
    F32,
    FLOATS,
    KERNEL_FLOATS,
    NARROW,
    Array,
    DType,
    widened,
)
from onednn_ops.base.errors import Refusal, named
from onednn_ops.base.sizes import sizes_in, with_values
from onednn_ops.base.spec import Spec, spec_of
from onednn_ops.compiler import regions
from onednn_ops.compiler.chains import Chain
from onednn_ops.compiler.explain import StepInfo
from onednn_ops.compiler.graph import FAULTS, Argument, Graph, Node, Value, blamed
from onednn_ops.compiler.memory import Memory
from onednn_ops.compiler.passes.halves import stored_as_fp16
from onednn_ops.compiler.schedule import Schedule
from onednn_ops.core import reference, routing
from onednn_ops.core.tracer import Operand
from onednn_ops.ops.buffers import STORE
from onednn_ops.ops.integer_products import INTEGER_CONV, INTEGER_LINEAR
from onednn_ops.ops.matmul import Activation
from onednn_ops.ops.rounding import ROUND, ROUND_FP8
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.extension import lib
from onednn_ops.runtime.packed import Packed
from onednn_ops.runtime.tensor import Buffer, Tensor, constant


def label(nodes: Sequence[Node]) -> str:
    """What explain() calls a step."""
    activation = nodes[-1].attrs.get("activation")
    ending = (
        [op.name for op, *_ in activation.calls()] if isinstance(activation, Activation) else []
    )
    return "+".join(
        [*[n.attrs["ufunc"].__name__ if "ufunc" in n.attrs else n.op.name for n in nodes], *ending]
    )


_name_of = cache(attrgetter("name"))  # NumPy works a dtype's name out each time


def _absorb_rounds(graph: Graph) -> dict[Value, DType]:
    """Leave each rounding to the store of the step before it. Returns each value's format."""
    rounds = [node for node in graph.nodes if node.op is ROUND]
    uses, absorbed = graph.uses() if rounds else {}, set()
    for node in rounds:
        (wide,), (narrow,) = node.inputs, node.outputs
        if (maker := wide.node) and not maker.op.view and uses[wide] == 1:
            maker.give([narrow if value is wide else value for value in maker.outputs])
            absorbed.add(node)
    graph.nodes = [node for node in graph.nodes if node not in absorbed]
    return {node.outputs[0]: node.attrs["format"] for node in rounds}


def _in_numpy(node: Node, *given: Array | tuple[int, ...]) -> None:
    """It is given any sizes, the node's results, and those operands that are not constants."""
    attrs, arrays = node.attrs, [x for x in given if isinstance(x, np.ndarray)]
    if isinstance(given[0], tuple):
        attrs = dict(with_values((*attrs.items(),), given[0]))
    outputs, rest = arrays[: len(node.outputs)], iter(arrays[len(node.outputs) :])
    args = [next(rest).astype(x.dtype, copy=False) if type(x) is Value else x for x in node.args]
    try:
        results = reference.results(node.op, cast("list[Operand]", args), attrs)
        for out, y in zip(outputs, results, strict=True):
            out[...] = y
    except FAULTS as error:
        raise blamed(node.names, named(node.op.name, error)) from error


def _needs_declared(node: Node, result: DType, operands: set[DType]) -> bool:
    """Whether a node's lowering cannot take its values in the dtypes that they are stored in."""
    op = node.op
    if op.moves:  # a copy needs its floats in the dtype of its result
        return any(dtype in KERNEL_FLOATS and dtype != result for dtype in operands)
    # Products aside, an op that chooses its own arithmetic would take fp16 for NumPy's.
    chooses = op.arithmetic is None and not op.weights and F16 in (result, *operands)
    return chooses or bool(op.host and not op.native)


class Lowering:
    def __init__(self, b: Builder, device: str, chain: bool) -> None:
        self.b, self.device = b, device
        self.chain = chain and device != "numpy"
        self.memory = Memory(b)
        self.steps: list[tuple[StepInfo, range]] = []
        self._formats: dict[Value, DType] = {}  # of the fp32 values that are rounded

    def run(self, graph: Graph, from_sizes: Collection[Value] = ()) -> None:
        """What is computed `from_sizes` is the plan's own business, and no device is held to it."""
        halves = stored_as_fp16(graph)
        self._formats |= _absorb_rounds(graph) | {y: F16 for y in halves if y.fp16 == "cast"}

        def device_for(node: Node) -> str:
            ours = node.op.rounds or node.outputs[0] in from_sizes
            return "auto" if ours and self.device != "numpy" else self.device

        def is_ours(node: Node) -> bool:
            if device_for(node) == "onednn":
                return node.outputs[0].dtype in FLOATS or regions.in_fp32(node)
            return device_for(node) != "numpy"

        ends_in_steps = self.chain and self.device != "onednn"
        schedule = Schedule(graph, self._stored, is_ours, self.chain, ends_in_steps)
        self._formats |= {y: F16 for y in halves if y.node not in schedule.absorbed}
        stored = [node.args[0] for node in graph.nodes if node.op is STORE]
        targets = {x: self.memory[x] for x in stored if type(x) is Value}
        for place, node in enumerate(graph.nodes):
            result, op = node.outputs[0], node.op
            if node in schedule.absorbed:
                continue
            if stored and place > schedule.last_failure:  # an error finds the inputs unchanged
                self.memory.writable.update(t.buffer for t in targets.values())
                stored.clear()
            first = len(self.b.steps)
            if chain := schedule.chains.get(result):
                self._emit_chain(chain, device_for(node), schedule)
            elif op.view and 0 not in result.shape:
                self.memory[result] = op.view(
                    self.b, result, self._operand(node.args[0]), **node.attrs
                )
                if len(self.b.steps) > first:
                    self._note([node], first, "native", "its strides need a copy")
            elif op is STORE:
                values, nodes = self._fusable(node.args[1], schedule, place)
                target = targets[node.inputs[0]]
                self.memory.vacate(target.buffer, schedule.last_read, place)
                native.assign(self.b, target, values)
                self.memory[result] = self.b.empty((), BOOL)
                if len(self.b.steps) > first:
                    self._note([*nodes, node], first, "native")
            elif not (op.fails and not op.native) and not any(y.size for y in node.outputs):
                for y in node.outputs:
                    self.memory[y] = self.b.empty(y.shape, y.dtype)
            elif not (op.in_place and self._update(node, schedule, place)):
                self._emit(node, device_for(node), schedule, place)

    def outputs(self, values: Sequence[Argument], any_order: bool) -> list[Tensor]:
        """The values, each in a buffer of its own."""
        outputs: dict[Buffer, Tensor] = {}
        for value in values:
            assert type(value) is Value
            tensor = self._declared(value)
            whole = tensor.fills_arena_buffer or tensor.is_as_made
            if tensor.buffer in outputs or not (whole and (any_order or tensor.is_dense())):
                tensor = native.copy(self.b, tensor)
            outputs[tensor.buffer] = tensor
        return [*outputs.values()]

    def _operand(self, arg: Argument) -> Tensor | None:
        if isinstance(arg, Value):
            return self.memory[arg]
        if isinstance(arg, np.ndarray | Packed):
            return constant(arg)
        if not isinstance(arg, int | float | complex):
            return None
        # Only oneDNN is given numbers as arrays, and computes in fp32.
        number = constant(np.array(arg.real, F32))
        number.weak = type(arg)
        return number

    def _fused(self, chain: Chain) -> Fused:
        inputs: list[Tensor] = []

        def dtype_of(leaf: Argument) -> DType:
            tensor = self._operand(leaf)
            assert tensor
            inputs.append(tensor)
            return tensor.dtype

        result = chain.links[0][0].outputs[0]
        return Fused(chain.shape, self._stored(result), chain.term(dtype_of), inputs)

    def _fusable(
        self, arg: Argument, schedule: Schedule, place: int
    ) -> tuple[Tensor | Fused, list[Node]]:
        """An array, which may be left for its reader to compute, and the nodes that do that."""
        chain = schedule.chains.get(arg) if type(arg) is Value else None
        if chain and chain.place == place:
            return self._fused(chain), chain.nodes
        tensor = self._declared(arg) if type(arg) is Value else self._operand(arg)
        assert tensor
        return tensor, []

    def _declared(self, value: Value) -> Tensor:
        """Widened, if it was only stored in 16 bits."""
        tensor = self.memory[value]
        if tensor.dtype != value.dtype:
            return native.evaluate(self.b, tensor, value.shape, value.dtype)
        return tensor

    def _stored(self, value: Value) -> DType:
        return self._formats.get(value, value.dtype)

    def _emit_chain(self, chain: Chain, device: str, schedule: Schedule) -> None:
        first, (head, *others), backend = len(self.b.steps), chain.nodes, "native"
        if not others and self._asks_onednn(head, device):
            self._emit(head, device, schedule, -1)
            return
        rest = chain
        if device == "onednn" and (count := self._begin_in_onednn(chain.nodes)):
            rest, backend = chain.after(count), "onednn"
        if rest.links:
            x = self._fused(rest)
            self.memory[chain.nodes[-1].outputs[0]] = native.evaluate(self.b, x, x.shape, x.dtype)
        self._note(chain.nodes, first, backend)

    def _asks_onednn(self, node: Node, device: str) -> bool:
        if device != "auto" or not node.op.onednn:
            return device == "onednn"
        result = Spec(node.outputs[0].shape, self._stored(node.outputs[0]))
        tensors = [*map(self._operand, node.args)]
        row = routing.row_of(node.op, self.b, result, tensors, node.attrs)
        return row.backends(planned=True)[0] == "onednn"

    def _begin_in_onednn(self, nodes: Sequence[Node]) -> int:
        """Returns how many of a chain's nodes a primitive has computed."""
        if not library.LIBRARY:
            return 0
        b, head, found = self.b, nodes[0], None
        with suppress(Refusal):
            found = b.attempt(regions.with_post_ops, b, nodes, self._operand, self._stored)
        if not found:
            wanted = Spec(head.outputs[0].shape, self._stored(head.outputs[0]))
            tensors = [*map(self._operand, head.args)]
            made, _ = self._route(head, "onednn", (wanted,), tensors)
            if not made:
                return 0
            found = made[0], 1
        y, result = found[0], nodes[found[1] - 1].outputs[0]
        self.memory[result] = native.convert(b, y, y.shape, self._stored(result))
        return found[1]

    def _update(self, node: Node, schedule: Schedule, place: int) -> bool:
        """Change the first operand where it lies, or else a copy of it."""
        assert node.op.in_place
        (result,), first, nodes = node.outputs, len(self.b.steps), []
        kinds = {x.dtype for x in node.args}  # type: ignore[union-attr]
        if node.op.native and (self.device not in ("auto", "native") or len(kinds) > 1):
            return False
        operands = []
        for arg in node.args:
            operand, more = self._fusable(arg, schedule, place)
            operands.append(operand)
            nodes += more
        assert isinstance(operands[0], Tensor)
        order = next(
            (t.order for t in operands[1:] if type(t) is Tensor and t.ndim == result.ndim), None
        )
        x = self.memory.claim(operands[0], order, schedule.last_read, place)
        node.op.in_place(self.b, x, *operands[1:], **node.attrs)
        self.memory[result] = native.convert(self.b, x, x.shape, self._stored(result))
        self._note([*nodes, node], first, "native" if node.op.native else "numpy", node.op.remark)
        return True

    def _emit(self, node: Node, device: str, schedule: Schedule, place: int) -> None:
        op, b, nodes = node.op, self.b, [node]
        first = len(b.steps)
        wanted = stored = tuple(Spec(y.shape, self._stored(y)) for y in node.outputs)
        tensors: list[Tensor | Fused | None] = []
        for arg in node.args:
            chain = schedule.chains.get(arg) if type(arg) is Value else None
            if chain and chain.place == place:
                tensors.append(self._fused(chain))
                nodes[:0] = chain.nodes
            else:
                tensors.append(self._operand(arg))
        if _needs_declared(node, stored[0].dtype, {t.dtype for t in tensors if t}):
            pairs = zip(node.args, tensors, strict=True)
            tensors = [
                self._declared(x) if type(t) is Tensor and type(x) is Value else t for x, t in pairs
            ]
            wanted = tuple(map(spec_of, node.outputs))
        made, choice = self._route(node, device, wanted, tensors)
        if not made:
            for i, x in enumerate(tensors):
                if isinstance(x, Fused):
                    tensors[i] = self.memory[cast(Value, node.args[i])] = native.evaluate(
                        b, x, x.shape, x.dtype
                    )
                    self._note(nodes[:-1], first, "native")
                    first, nodes = len(b.steps), [node]
            lowerable = device != "numpy" and (op.native or op.onednn)
            if lowerable and op.expand and node.outputs[0].dtype in FLOATS:
                del b.steps[first:]
                self._expand(node)
                return
            made = self._in_python(node, stored, tensors)
        for value, tensor, spec in zip(node.outputs, made, stored, strict=True):
            self.memory[value] = native.convert(b, tensor, spec.shape, spec.dtype)
        self._note(nodes, first, choice.backend, op.remark or choice.reason, choice.kernel)

    def _route(
        self,
        node: Node,
        device: str,
        wanted: tuple[Spec, ...],
        tensors: Sequence[Tensor | Fused | None],
    ) -> tuple[tuple[Tensor, ...], routing.Choice]:
        declared = [*map(spec_of, (node.outputs[0], *node.args))]
        return routing.lower(node.op, self.b, device, wanted, tensors, node.attrs, True, declared)

    def _in_python(
        self, node: Node, stored: Sequence[Spec], tensors: Sequence[Tensor | Fused | None]
    ) -> tuple[Tensor, ...]:
        op, b = node.op, self.b
        if op.host:
            specs = tuple(map(spec_of, node.outputs))
            with suppress(Refusal):
                found = op.host(b, specs if op.results > 1 else specs[0], *tensors, **node.attrs)
                return found if isinstance(found, tuple) else (found,)
        made = tuple(b.empty(spec.shape, spec.dtype) for spec in stored)
        given = [self.memory[x] for x in node.inputs]
        b.emit_host(partial(_in_numpy, node), [*made, *given], sizes_in((*node.attrs.items(),)))
        return made

    def _expand(self, node: Node) -> None:
        """Lower the op's parts instead, in fp32, and round only the last."""
        (result,), args = node.outputs, []
        with Graph().receiving() as parts:
            parts.names = node.names
            for arg in node.args:
                if isinstance(arg, Value | np.ndarray | Packed) and (tensor := self._operand(arg)):
                    arg = parts.input(widened(arg.dtype), arg.shape)
                    self.memory[arg] = tensor
                args.append(arg)
            (last,) = parts.outputs = parts.inline(node.op, args, node.attrs)
        assert type(last) is Value
        if (format := self._stored(result)) in NARROW:
            self._formats[last] = format
        assert not any(part.op.in_place for part in parts.nodes), "its readers are not known here"
        self.run(parts)
        self.memory[result] = self.memory[last]

    def _note(
        self, nodes: Sequence[Node], first: int, backend: str, reason: str = "", kernel: str = ""
    ) -> None:
        result = last.inputs[0] if (last := nodes[-1]).op is STORE else last.outputs[0]
        weights = [NARROW[x.dtype] for x in last.args if type(x) is Packed and x.dtype in NARROW]
        precision = NARROW.get(self._stored(result), f"{weights[0]}-weights" if weights else "fp32")
        codings = [x.coding for x in last.args if type(x) is Packed and x.coding]
        if any(x.node and x.node.op is ROUND_FP8 for x in (*last.inputs, *last.outputs)):
            precision = "fp8 (emulated)"
        elif codings:
            precision = f"int{codings[0].bits}-weights" + ", int8 inputs" * bool(codings[0].span)
        elif last.op in (INTEGER_LINEAR, INTEGER_CONV):
            precision = "int8"
        elif result.dtype not in (*FLOATS, BOOL):
            precision = _name_of(result.dtype)
        elif precision != "fp32":
            sources = [s.operands[0] for s in self.b.steps[first:] if s.kernel == lib.K_ONEDNN]
            hardware = library.NATIVE_BF16 and any(t and t.dtype == BF16 for t in sources)
            precision += " (native)" if hardware else " (emulated)"
        op, names = (
            label(nodes),
            tuple(dict.fromkeys(name for node in nodes for name in node.names)),
        )
        how = backend, kernel or self.b.kernel_name(first), reason
        info = StepInfo(op, (last.names or (op,))[-1], names, *how, precision, result.shape)
        self.steps.append((info, range(first, len(self.b.steps))))
