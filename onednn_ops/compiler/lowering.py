"""Turns a graph with known shapes into the steps of one plan.

Layouts are strides: views cost nothing, and each lowering picks the order of its own result. A
result that is rounded to bf16 is stored as bf16, while the graph goes on calling it fp32.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.backends import library, native
from onednn_ops.backends.formula import Formula, Term
from onednn_ops.backends.packed import Packed
from onednn_ops.backends.plan import Builder, constant
from onednn_ops.backends.tensor import Tensor
from onednn_ops.base.dtypes import BF16, BOOL, F32, FLOATS, SCALARS, DType, widened
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Shape, Spec, spec_of
from onednn_ops.compiler.explain import StepInfo
from onednn_ops.compiler.graph import Graph, Node, Value
from onednn_ops.compiler.specialize import blame
from onednn_ops.core import reference, routing

# What one pass of the register machine takes on, well within its limits.
CHAIN_NODES, CHAIN_LEAVES = 24, 14


class Chain(NamedTuple):
    """Elementwise nodes that are yet to be emitted, since their reader may join them."""

    term: Term
    nodes: tuple[Node, ...]
    leaves: frozenset[Any]


def _chained(graph: Graph) -> set[Value]:
    """Elementwise results that are read only on the way to one such result of their shape."""
    ends: dict[Value, Any] = {v: None for v in graph.outputs if type(v) is Value}
    for node in reversed(graph.nodes):
        result = node.outputs[0]
        end = (ends.get(result) or node) if node.op.formula else None
        for value in node.inputs:
            fits = end and value.known_shape == result.known_shape
            ends[value] = end if fits and ends.get(value, end) is end else None
    return {value for value, end in ends.items() if end}


def _in_numpy(node: Node, dtypes: list[Any], out: Any, *args: Any) -> None:
    values = [
        a if d is None else a.astype(d, copy=False) for a, d in zip(args, dtypes, strict=True)
    ]
    try:
        with np.errstate(all="ignore"):
            out[...] = reference.evaluate(node.op, values, node.attrs)
    except (TypeError, ValueError, IndexError) as error:
        raise blame(node, error) from error


class Lowering:
    def __init__(self, b: Builder, device: str, chain: bool) -> None:
        self.b, self.device = b, device
        self.chain = chain and device in ("auto", "native")
        self.values: dict[Value, Tensor | Chain] = {}
        self.steps: list[tuple[StepInfo, range]] = []

    def run(self, graph: Graph) -> None:
        chained = _chained(graph) if self.chain else set()
        for node in graph.nodes:
            result = node.outputs[0]
            if not result.size:  # inside a function, where nothing folded it
                self.values[result] = constant(np.empty(result.shape, result.dtype))
            elif node.op.view:
                self._view(node)
            elif not (self.chain and node.op.formula and self._join(node)):
                self._emit(node)
            elif result not in chained:
                self.tensor(result)

    def tensor(self, arg: Any, order: Sequence[int] | None = None) -> Any:
        """An argument as a tensor, emitting its chain if that is still to do."""
        if type(arg) is not Value:
            if type(arg) not in SCALARS:
                return None if arg is None else constant(arg)
            with np.errstate(over="ignore"):
                number = constant(np.array(arg.real, F32))
            number.weak = type(arg)
            return number
        found = self.values[arg]
        if isinstance(found, Chain):
            first, nodes = len(self.b.steps), found.nodes
            tensor = self._evaluate(found.term, arg.shape, _stored(nodes[-1]), order)
            self._note(nodes, first, routing.Choice("native", self.b.kernel_name(first), ""))
            found = self.values[arg] = tensor
        return found

    def declared(self, arg: Any) -> Any:
        """The same, widened if it was only stored as bf16."""
        tensor = self.tensor(arg)
        if type(arg) is Value and tensor.dtype != arg.dtype:
            return native.evaluate(self.b, tensor, arg.shape, arg.dtype)
        return tensor

    def _evaluate(self, term: Term, shape: Shape, dtype: DType, order: Any = None) -> Tensor:
        if isinstance(term, Formula) and term.name == "round_bf16" and dtype == BF16:
            term = term.operands[0]  # the store rounds
        if isinstance(term, Tensor) and (term.shape, term.dtype) == (shape, dtype):
            return term
        try:
            return native.evaluate(self.b, term, shape, dtype, order)
        except Refusal:
            if not isinstance(term, Formula) or Formula not in map(type, term.operands):
                raise
            parts = [
                self._evaluate(t, shape, F32) if type(t) is Formula else t for t in term.operands
            ]
            return native.evaluate(self.b, Formula(term.name, *parts), shape, dtype, order)

    def _join(self, node: Node) -> bool:
        """Extend the operands' chains with an elementwise node, if the register machine has it."""
        result, specs = node.outputs[0], [*map(spec_of, node.args)]
        readable = all(s is None or s.weak or s.dtype in native.TYPES for s in specs)
        if not readable or result.ndim > native.MAX_DIMS:
            return False
        try:
            routing.require_kernel_dtypes(node.op, spec_of(result), specs)
            chains = [c for v in node.inputs if isinstance(c := self.values[v], Chain)]
            nodes = (*dict.fromkeys(n for c in chains for n in c.nodes), node)
            leaves = frozenset().union(*(c.leaves for c in chains))
            if len(nodes) > CHAIN_NODES or len(leaves) + len(node.args) > CHAIN_LEAVES:
                for value in node.inputs:
                    self.tensor(value)
                nodes, leaves = (node,), frozenset()
            terms = [*map(self._term, node.args)]
            term = node.op.formula(*terms, **node.attrs)
        except Refusal:
            return False
        if _stored(node) == BF16:
            term = Formula("round_bf16", term)
        fresh = (t for t in terms if not isinstance(t, Formula))
        self.values[result] = Chain(term, nodes, leaves.union(fresh))
        return True

    def _term(self, arg: Any) -> Any:
        if type(arg) is Value:
            found = self.values[arg]
            return found.term if isinstance(found, Chain) else found
        if type(arg) in SCALARS or (type(arg) is np.ndarray and arg.size == 1):
            with np.errstate(over="ignore"):
                return np.asarray(arg).astype(F32).item()
        return self.tensor(arg)

    def _view(self, node: Node) -> None:
        x, first = self.tensor(node.args[0]), len(self.b.steps)
        self.values[node.outputs[0]] = node.op.view(self.b, node.outputs[0], x, **node.attrs)
        if len(self.b.steps) > first:
            choice = routing.Choice("native", self.b.kernel_name(first), "its strides need a copy")
            self._note([node], first, choice)

    def _emit(self, node: Node) -> None:
        op, result, b = node.op, node.outputs[0], self.b
        for value in node.inputs:
            self.tensor(value)
        first, out = len(b.steps), Spec(result.shape, _stored(node))
        lowerable = self.device != "numpy" and (op.native or op.onednn)
        # A copy needs its operands in the dtype of its result.
        widen = op.moves and any(t and t.dtype != out.dtype for t in map(self.tensor, node.args))
        tensors = [*map(self.declared if widen else self.tensor, node.args)] if lowerable else []
        wanted = spec_of(result) if widen else out
        tensor, choice = routing.lower(
            op, b, self.device, wanted, tensors, node.attrs, planned=True
        )
        if tensor is None and lowerable and op.expand and result.dtype in FLOATS:
            self._expand(node)
            return
        if tensor is None:
            tensor = b.empty(out.shape, out.dtype)
            operands = [self.values[a] if type(a) is Value else a for a in node.args]
            dtypes = [a.dtype if type(a) is Value else None for a in node.args]
            b.emit_host(partial(_in_numpy, node, dtypes), [tensor, *operands])
        self.values[result] = native.convert(b, tensor, out.shape, out.dtype)
        self._note([node], first, choice)

    def _expand(self, node: Node) -> None:
        """Lower the op's parts instead, in fp32, and round only the last."""
        with Graph() as parts:
            parts.names, args = node.names, []
            for arg in node.args:
                if arg is not None and type(arg) not in SCALARS:
                    tensor, arg = self.tensor(arg), parts.input(widened(arg.dtype), arg.shape)
                    self.values[arg] = tensor
                args.append(arg)
            parts.outputs = [last := node.op.expand(*args, **node.attrs)]
        last.node.rounds = _stored(node) == BF16
        self.run(parts)
        self.values[node.outputs[0]] = self.tensor(last)

    def _note(self, nodes: Sequence[Node], first: int, choice: routing.Choice) -> None:
        last = nodes[-1]
        narrow = any(type(arg) is Packed and arg.dtype == BF16 for arg in last.args)
        precision = "bf16" if _stored(last) == BF16 else "bf16-weights" if narrow else "fp32"
        if last.outputs[0].dtype not in (*FLOATS, BOOL):
            precision = last.outputs[0].dtype.name
        elif precision != "fp32":
            operands = [self.values.get(a) if type(a) is Value else a for a in last.args[:2]]
            in_bf16 = all(getattr(t, "dtype", BF16) == BF16 for t in operands)
            hardware = library.NATIVE_BF16 and choice.backend == "onednn" and in_bf16
            precision += " (native)" if hardware else " (emulated)"
        op = "+".join(node.op.name for node in nodes)
        if activation := last.attrs.get("activation"):
            op += f"+{activation.op.name}"
        names = tuple(dict.fromkeys(name for node in nodes for name in node.names))
        name, shape = (last.names or (op,))[-1], last.outputs[0].shape
        info = StepInfo(
            op, name, names, choice.backend, choice.kernel, choice.reason, precision, shape
        )
        self.steps.append((info, range(first, len(self.b.steps))))


def _stored(node: Node) -> DType:
    return BF16 if node.rounds else node.outputs[0].dtype
