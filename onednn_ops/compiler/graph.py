"""A graph of operator calls, recorded by running Python functions on stand-in values.

Constants are plain arrays among a node's arguments. A call on constants alone simply runs, which
is all the constant folding there is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from onednn_ops.backends.packed import Packed
from onednn_ops.base.dtypes import DType
from onednn_ops.base.spec import Shape, Spec, spec_of
from onednn_ops.core.op import Op
from onednn_ops.core.operands import as_operand
from onednn_ops.core.tracer import Trace
from onednn_ops.ops.elementwise import UFUNC
from onednn_ops.tracing.array import TracedArray

ARRAYS = (np.ndarray, Packed)


class NotYetKnown(BaseException):
    """A function asked for what a value does not have yet. No `except Exception` may hide it."""


class Value(TracedArray):
    """An array to come. Before a graph is specialised its shape is unknown, and maybe the rest."""

    __slots__ = ("known_dtype", "known_ndim", "known_shape", "node", "trace")
    __hash__ = object.__hash__  # == compares elementwise, but a dict tries identity first

    def __init__(
        self,
        graph: Graph,
        dtype: DType | None = None,
        shape: Shape | None = None,
        node: Node | None = None,
    ) -> None:
        self.trace, self.known_dtype, self.known_shape, self.node = graph, dtype, shape, node
        self.known_ndim = None if shape is None else len(shape)

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        if self.known_shape is None:
            raise NotYetKnown("its shape is needed")
        return self.known_shape

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        if self.known_dtype is None:
            raise NotYetKnown("its dtype is needed")
        return self.known_dtype

    @property
    def ndim(self) -> int:
        if self.known_ndim is None:
            raise NotYetKnown("its rank is needed")
        return self.known_ndim

    def left_to_numpy(self, function: Any, args: Any, kwargs: Any, why: str) -> Any:
        if type(function) is np.ufunc and function.nout == 1 and not (kwargs or function.signature):
            return UFUNC(*args, ufunc=function)
        raise NotYetKnown(f"{getattr(function, '__name__', function)} runs in NumPy: {why}")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotYetKnown("it depends on the values of an input")

    __bool__ = __int__ = __index__ = __float__ = item = tolist = __array__

    def __repr__(self) -> str:
        return f"<value {self.known_dtype} {self.known_shape}>"


@dataclass(frozen=True, eq=False)
class Function:
    """Python code in a graph: called on values once their shapes are known, or else on arrays."""

    name: str
    code: Callable[..., Sequence[Any]]
    opaque: bool = False  # only ever called on arrays, on every run
    backend: str = "numpy"  # what to report when it is called on arrays
    key: Hashable = None  # functions with equal keys are the same function
    selects: bool = False  # its results are those of one run of one subgraph


class Node:
    __slots__ = ("args", "attrs", "names", "op", "outputs", "rounds")

    def __init__(
        self, op: Any, args: Sequence[Any], attrs: dict[str, Any], names: tuple[str, ...]
    ) -> None:
        self.op = op  # an Op or a Function
        self.args, self.attrs = list(args), attrs
        self.names = names  # of the source's nodes that it stands for; its own comes last
        self.outputs: list[Value] = []
        self.rounds = False  # whether the fp32 result is rounded to bf16

    @property
    def inputs(self) -> list[Value]:
        return [arg for arg in self.args if type(arg) is Value]

    def __repr__(self) -> str:
        return f"{self.op.name}{self.args}"


class Graph(Trace):
    """Enter it, make its inputs, call operators and functions on them, and set `outputs`."""

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.outputs: list[Any] = []  # values or constants
        self.names: tuple[str, ...] = ()  # given to new nodes
        self._specs: dict[Hashable, Spec] = {}  # a model's layers repeat the same calls

    def input(self, dtype: DType | None = None, shape: Shape | None = None) -> Value:
        self.inputs.append(Value(self, dtype, shape))
        return self.inputs[-1]

    def apply(self, op: Op, args: Sequence[Any], attrs: dict[str, Any], out: Any = None) -> Value:
        if out is not None:
            raise NotYetKnown("it writes to an array")
        self.nodes.append(self.node(op, args, attrs))
        return self.nodes[-1].outputs[0]

    def node(self, op: Op, args: Sequence[Any], attrs: dict[str, Any]) -> Node:
        """A node with its result, which has no place among `nodes` yet."""
        node = Node(op, args, attrs, self.names)
        key: list[Any] = [op, *attrs.items()]
        for arg in args:
            if type(arg) is not Value:
                key.append((arg.shape, arg.dtype) if type(arg) in ARRAYS else type(arg))
            elif arg.known_shape is not None:
                key.append((arg.known_shape, arg.known_dtype))
            else:
                node.outputs = [Value(self, args[0].known_dtype if op.view else None, None, node)]
                return node
        spec = self._specs.get(signature := tuple(key))
        if spec is None:
            spec = self._specs[signature] = op.result_spec([*map(spec_of, args)], attrs)
        node.outputs = [Value(self, spec.dtype, spec.shape, node)]
        return node

    def call(self, function: Function, args: Sequence[Any], count: int) -> Sequence[Any]:
        """The function's `count` results: traced now if it can be, and else a node for later."""
        if not function.opaque:
            try:
                return self.inline(function, args)
            except NotYetKnown:
                pass
        node = Node(function, args, {}, self.names)
        node.outputs = [Value(self, node=node) for _ in range(count)]
        self.nodes.append(node)
        return node.outputs

    def inline(self, function: Function, args: Sequence[Any]) -> list[Any]:
        mark = len(self.nodes)
        try:
            return [*map(_as_result, function.code(*map(thawed, args)))]
        except NotYetKnown:
            del self.nodes[mark:]
            raise

    def clear(self) -> None:
        """Undo the reference cycles, so that the nodes go at once and cost no collection."""
        for node in self.nodes:
            node.outputs = []
        self.inputs, self.nodes, self.outputs = [], [], []

    def uses(self) -> Counter[Value]:
        """How many nodes read each value; being an output counts as one more."""
        read = [value for value in self.outputs if type(value) is Value]
        for node in self.nodes:
            read += {arg for arg in node.args if type(arg) is Value}
        return Counter(read)


def thawed(arg: Any) -> Any:
    return arg.array() if type(arg) is Packed else arg


def _as_result(value: Any) -> Any:
    """Lists and dicts stand for a front end's sequences and maps."""
    return value if type(value) in (Value, np.ndarray, list, dict) else as_operand("graph", value)
