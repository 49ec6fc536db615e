"""Turns a graph with known shapes into the steps of one plan.

Layouts are strides: views cost nothing, and each lowering picks the order of its own result. A
result that is rounded to bf16 is stored as bf16, while the graph goes on calling it fp32.
"""

from collections.abc import Collection, Hashable, Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from onednn_ops.backends import native
from onednn_ops.backends.native.formula import Formula, Term
from onednn_ops.backends.onednn import library
from onednn_ops.base.dtypes import BF16, BOOL, F32, FLOATS, SCALARS, Array, DType, widened
from onednn_ops.base.errors import Refusal, named
from onednn_ops.base.sizes import all_same, sizes_in, with_values
from onednn_ops.base.spec import Shape, Spec, spec_of
from onednn_ops.compiler.explain import StepInfo
from onednn_ops.compiler.graph import FAULTS, Argument, Graph, Node, Value, blamed
from onednn_ops.core import reference, routing
from onednn_ops.core.tracer import Operand
from onednn_ops.ops.matmul import Activation
from onednn_ops.ops.rounding import ROUND
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.extension import lib
from onednn_ops.runtime.packed import Packed
from onednn_ops.runtime.tensor import TYPES, Buffer, Tensor, constant

# What one pass of the register machine takes on, well within its limits.
CHAIN_NODES, CHAIN_LEAVES = 24, 14


class Chain(NamedTuple):
    """Elementwise nodes that are yet to be emitted, since their reader may join them."""

    term: Term
    nodes: tuple[Node, ...]
    leaves: frozenset[Hashable]


def label(nodes: Sequence[Node]) -> str:
    """What explain() calls a step."""
    activation = nodes[-1].attrs.get("activation")
    ending = [activation.op.name] if isinstance(activation, Activation) else []
    return "+".join([*(node.op.name for node in nodes), *ending])


def _absorb_rounds(graph: Graph) -> set[Value]:
    """Leave each rounding to the store of the step before it. Returns the values stored as bf16."""
    rounds = [node for node in graph.nodes if node.op is ROUND]
    uses, absorbed = graph.uses() if rounds else {}, set()
    for node in rounds:
        (wide,), (narrow,) = node.inputs, node.outputs
        if (maker := wide.node) and not maker.op.view and uses[wide] == 1:
            maker.give([narrow if value is wide else value for value in maker.outputs])
            absorbed.add(node)
    graph.nodes = [node for node in graph.nodes if node not in absorbed]
    return {node.outputs[0] for node in rounds}


def _chained(graph: Graph) -> set[Value]:
    """Elementwise results that are read only on the way to one such result of their shape."""
    ends: dict[Value, Node | None] = {v: None for v in graph.outputs if type(v) is Value}
    for node in reversed(graph.nodes):
        result = node.outputs[0]
        end = (ends.get(result) or node) if node.op.formula else None
        for value in node.inputs:
            fits = end and all_same(value.shape, result.shape)
            ends[value] = end if fits and ends.get(value, end) is end else None
    return {value for value, end in ends.items() if end}


def _in_numpy(node: Node, sizes: Sequence[int], *arrays: Array) -> None:
    """The arrays are the node's results, and then those of its operands that are not constants."""
    outputs, given = arrays[: len(node.outputs)], iter(arrays[len(node.outputs) :])
    args = [next(given).astype(x.dtype, copy=False) if type(x) is Value else x for x in node.args]
    attrs = dict(with_values((*node.attrs.items(),), sizes)) if sizes else node.attrs
    try:
        with np.errstate(all="ignore"):
            for out, y in zip(
                outputs, reference.results(node.op, cast("list[Operand]", args), attrs), strict=True
            ):
                out[...] = y
    except FAULTS as error:
        raise blamed(node.names, named(node.op.name, error)) from error


class Lowering:
    def __init__(self, b: Builder, device: str, chain: bool) -> None:
        self.b, self.device = b, device
        self.chain = chain and device in ("auto", "native")
        self.values: dict[Value, Tensor | Chain] = {}
        self.steps: list[tuple[StepInfo, range]] = []
        self._narrow: set[Value] = set()

    def run(self, graph: Graph, from_sizes: Collection[Value] = ()) -> None:
        """What is computed `from_sizes` is the plan's own business, and no device is held to it."""
        self._narrow |= _absorb_rounds(graph)
        chained = _chained(graph) if self.chain else set()
        for node in graph.nodes:
            result = node.outputs[0]
            if not any(y.size for y in node.outputs):
                self.values |= {y: self.b.empty(y.shape, y.dtype) for y in node.outputs}
            elif node.op.view:
                self._view(node)
            elif not (self.chain and node.op.formula and self._join(node)):
                ours = self.device != "numpy" and (result in from_sizes or node.op is ROUND)
                self._emit(node, "auto" if ours else self.device)
            elif result not in chained:
                self.tensor(result)

    def outputs(self, values: Sequence[Argument], any_order: bool) -> list[Tensor]:
        """The values, each in a buffer of its own."""
        outputs: dict[Buffer, Tensor] = {}
        for value in values:
            assert type(value) is Value
            tensor = self._declared(value)
            fits = tensor.fills_arena_buffer and (any_order or tensor.is_dense())
            if tensor.buffer in outputs or not fits:
                tensor = native.copy(self.b, tensor)
            outputs[tensor.buffer] = tensor
        return [*outputs.values()]

    def tensor(self, value: Value) -> Tensor:
        """Emits its chain, if that is still to do."""
        found = self.values[value]
        if isinstance(found, Chain):
            first, nodes = len(self.b.steps), found.nodes
            tensor = self._evaluate(found.term, value.shape, self._stored(value))
            self._note(nodes, first, routing.Choice("native", self.b.kernel_name(first), ""))
            found = self.values[value] = tensor
        return found

    def _operand(self, arg: Argument) -> Tensor | None:
        if isinstance(arg, Value):
            return self.tensor(arg)
        if isinstance(arg, np.ndarray | Packed):
            return constant(arg)
        if not isinstance(arg, int | float | complex):
            return None
        number = constant(np.array(arg.real, F32))
        number.weak = type(arg)
        return number

    def _declared(self, value: Value) -> Tensor:
        """Widened, if it was only stored as bf16."""
        tensor = self.tensor(value)
        if tensor.dtype != value.dtype:
            return native.evaluate(self.b, tensor, value.shape, value.dtype)
        return tensor

    def _stored(self, value: Value) -> DType:
        return BF16 if value in self._narrow else value.dtype

    def _evaluate(self, term: Term, shape: Shape, dtype: DType) -> Tensor:
        if isinstance(term, Formula) and term.name == "round_bf16" and dtype == BF16:
            term = term.operands[0]  # the store rounds
        try:
            return native.convert(self.b, term, shape, dtype)
        except Refusal:
            if not isinstance(term, Formula) or Formula not in map(type, term.operands):
                raise
            parts = [
                self._evaluate(t, shape, F32) if type(t) is Formula else t for t in term.operands
            ]
            return native.evaluate(self.b, Formula(term.name, *parts), shape, dtype)

    def _join(self, node: Node) -> bool:
        """Extend the operands' chains with an elementwise node, if the register machine has it."""
        assert node.op.formula
        result, specs = node.outputs[0], [*map(spec_of, node.args)]
        readable = all(s is None or s.weak or s.dtype in TYPES for s in specs)
        if not readable or result.ndim > lib.MAX_DIMS:
            return False
        try:
            routing.require_float_arithmetic(node.op, spec_of(result), specs)
            chains = [c for v in node.inputs if isinstance(c := self.values[v], Chain)]
            nodes = (*dict.fromkeys(n for c in chains for n in c.nodes), node)
            leaves = frozenset[Hashable]().union(*(c.leaves for c in chains))
            if len(nodes) > CHAIN_NODES or len(leaves) + len(node.args) > CHAIN_LEAVES:
                for value in node.inputs:
                    self.tensor(value)
                nodes, leaves = (node,), frozenset()
            terms = [*map(self._term, node.args)]
            term = node.op.formula(*terms, **node.attrs)
        except Refusal:
            return False
        if self._stored(result) == BF16:
            term = Formula("round_bf16", term)
        fresh = (t for t in terms if not isinstance(t, Formula))
        self.values[result] = Chain(term, nodes, leaves.union(fresh))
        return True

    def _term(self, arg: Argument) -> Term | None:
        if type(arg) is Value:
            found = self.values[arg]
            return found.term if isinstance(found, Chain) else found
        if type(arg) in SCALARS or (type(arg) is np.ndarray and arg.size == 1):
            return float(np.asarray(arg).astype(F32).item())
        return self._operand(arg)

    def _view(self, node: Node) -> None:
        assert node.op.view
        x, (result,), first = self._operand(node.args[0]), node.outputs, len(self.b.steps)
        self.values[result] = node.op.view(self.b, spec_of(result), x, **node.attrs)
        if len(self.b.steps) > first:
            choice = routing.Choice("native", self.b.kernel_name(first), "its strides need a copy")
            self._note([node], first, choice)

    def _emit(self, node: Node, device: str) -> None:
        op, b = node.op, self.b
        given = [*map(self.tensor, node.inputs)]
        first = len(b.steps)
        wanted = stored = tuple(Spec(y.shape, self._stored(y)) for y in node.outputs)
        lowerable = device != "numpy" and (op.native or op.onednn)
        tensors = [*map(self._operand, node.args)] if lowerable else []
        # A copy needs its floats in the dtype of its result.
        if op.moves and any(
            t and t.dtype in FLOATS and t.dtype != stored[0].dtype for t in tensors
        ):
            tensors = [
                self._declared(x) if type(x) is Value else self._operand(x) for x in node.args
            ]
            wanted = tuple(map(spec_of, node.outputs))
        made, choice = routing.lower(op, b, device, wanted, tensors, node.attrs, planned=True)
        if not made and lowerable and op.expand and node.outputs[0].dtype in FLOATS:
            del b.steps[first:]
            self._expand(node)
            return
        if not made:
            del b.steps[first:]
            made = tuple(b.empty(spec.shape, spec.dtype) for spec in stored)
            b.emit_host(partial(_in_numpy, node), [*made, *given], sizes_in((*node.attrs.items(),)))
        for value, tensor, spec in zip(node.outputs, made, stored, strict=True):
            self.values[value] = native.convert(b, tensor, spec.shape, spec.dtype)
        self._note([node], first, choice)

    def _expand(self, node: Node) -> None:
        """Lower the op's parts instead, in fp32, and round only the last."""
        (result,), args = node.outputs, []
        with Graph().receiving() as parts:
            parts.names = node.names
            for arg in node.args:
                if isinstance(arg, Value | np.ndarray | Packed) and (tensor := self._operand(arg)):
                    arg = parts.input(widened(arg.dtype), arg.shape)
                    self.values[arg] = tensor
                args.append(arg)
            (last,) = parts.outputs = parts.inline(node.op, args, node.attrs)
        assert type(last) is Value
        if self._stored(result) == BF16:
            self._narrow.add(last)
        self.run(parts)
        self.values[result] = self.tensor(last)

    def _note(self, nodes: Sequence[Node], first: int, choice: routing.Choice) -> None:
        last, result = nodes[-1], nodes[-1].outputs[0]
        narrow = any(type(arg) is Packed and arg.dtype == BF16 for arg in last.args)
        precision = "bf16" if self._stored(result) == BF16 else "bf16-weights" if narrow else "fp32"
        if result.dtype not in (*FLOATS, BOOL):
            precision = result.dtype.name
        elif precision != "fp32":
            sources = [s.operands[0] for s in self.b.steps[first:] if s.kernel == lib.K_ONEDNN]
            hardware = library.NATIVE_BF16 and any(t and t.dtype == BF16 for t in sources)
            precision += " (native)" if hardware else " (emulated)"
        op, names = (
            label(nodes),
            tuple(dict.fromkeys(name for node in nodes for name in node.names)),
        )
        info = StepInfo(op, (last.names or (op,))[-1], names, *choice, precision, result.shape)
        self.steps.append((info, range(first, len(self.b.steps))))
