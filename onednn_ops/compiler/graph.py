"""A graph of operator calls, recorded by running Python functions on stand-in values.

Constants are plain arrays among a node's arguments. A call on constants alone simply runs, which
is all the constant folding there is. References that point backwards are weak, so a graph and its
weights go as soon as they are let go.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar, cast

import numpy as np

from onednn_ops.base.dtypes import Array, DType, Number
from onednn_ops.base.errors import named
from onednn_ops.base.settings import Settings, current, using
from onednn_ops.base.sizes import Dim, simplest, sizes_in
from onednn_ops.base.spec import Shape, Spec, spec_of
from onednn_ops.core.op import Attrs, Op
from onednn_ops.core.operands import as_operand
from onednn_ops.core.tracer import Trace
from onednn_ops.numpy_rules.array import TracedArray
from onednn_ops.ops.elementwise import UFUNC
from onednn_ops.runtime.numbers import Expected
from onednn_ops.runtime.packed import Packed

Self = TypeVar("Self", bound="Graph")
# The errors that bad input gives, which are told with the name of their node.
FAULTS = (TypeError, ValueError, IndexError, MemoryError, NotImplementedError)
_ENDED = Trace()


class NotYetKnown(BaseException):
    """A function asked for what a value does not have yet. No `except Exception` may hide it."""


class Value(TracedArray):
    """An array to come. Before a graph is specialised its shape is unknown, and maybe the rest."""

    __slots__ = (
        "_graph",
        "_node",
        "expected",
        "fp16",
        "holds",
        "known_dtype",
        "known_ndim",
        "known_shape",
    )
    __hash__ = object.__hash__  # == compares elementwise, but a dict tries identity first

    def __init__(
        self, graph: Graph, dtype: DType | None = None, shape: Shape | None = None
    ) -> None:
        self._graph = weakref.ref(graph)
        self._node: weakref.ref[Node] | None = None
        self.known_dtype, self.known_shape = dtype, shape
        self.known_ndim = None if shape is None else len(shape)
        self.expected: tuple[Expected, ...] | None = None  # an input's shape, as it is declared
        self.holds: Shape = ()  # for an input, the symbol of a traced function that it gives
        # For fp32 that a model has as fp16: see passes/halves.py. It is rounded if it is "stored";
        # if the model has "cast" it, also in the middle of a chain.
        self.fp16: Literal["", "stored", "cast"] = ""

    @property
    def trace(self) -> Trace:  # type: ignore[override]
        return self._graph() or _ENDED

    @property
    def node(self) -> Node | None:
        return self._node() if self._node else None

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        if self.known_shape is None:
            raise NotYetKnown("its shape is needed")
        for n in self.known_shape:
            if type(n) is not int:
                break
        else:
            return self.known_shape
        return tuple([n if type(n) is int else simplest(n) for n in self.known_shape])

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

    def items(self) -> Array:
        """Its values, as objects that are integers or sizes. Few values have them: see items.py."""
        graph = self._graph()
        assert graph
        return graph.items_of(self)

    def item(self) -> Dim:
        return self.items().item()

    def left_to_numpy(
        self,
        function: Callable[..., object],
        args: Sequence[object],
        kwargs: dict[str, object],
        why: str,
    ) -> Array:
        if type(function) is np.ufunc and function.nout == 1 and not (kwargs or function.signature):
            return UFUNC(*args, ufunc=function)
        raise NotYetKnown(f"{getattr(function, '__name__', function)} runs in NumPy: {why}")

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotYetKnown("it depends on the values of an input")

    __bool__ = __int__ = __index__ = __float__ = tolist = __array__

    def __repr__(self) -> str:
        return f"<value {self.known_dtype} {self.known_shape}>"


# Lists and dicts are a front end's sequences and maps.
Constant: TypeAlias = Array | Packed | Number | list[object] | dict[object, object] | None
Argument: TypeAlias = Value | Constant


class Node:
    """A call of an op. One that has subgraphs keeps them in the attribute `bodies`."""

    __slots__ = ("__weakref__", "args", "attrs", "names", "op", "outputs")

    def __init__(
        self,
        op: Op,
        args: Sequence[Argument],
        attrs: Attrs,
        names: tuple[str, ...],
        outputs: Sequence[Value] = (),
    ) -> None:
        self.op, self.args = op, list(args)
        # Their types are in the op's own signatures. Nodes may share them, so they never change.
        self.attrs = cast("dict[str, Any]", attrs)
        self.names = names  # of the source's nodes that it stands for; its own comes last
        self.outputs = outputs
        for value in outputs:
            value._node = weakref.ref(self)

    def give(self, outputs: Sequence[Value]) -> None:
        """Become the node that these come from."""
        self.outputs = outputs
        for value in outputs:
            value._node = weakref.ref(self)

    def copy(self) -> Node:
        """One with arguments of its own. The results go on coming from this one."""
        twin = Node(self.op, self.args, self.attrs, self.names)
        twin.outputs = self.outputs
        return twin

    @property
    def inputs(self) -> list[Value]:
        return [arg for arg in self.args if type(arg) is Value]

    @property
    def bodies(self) -> tuple[Graph, ...]:
        return self.attrs.get("bodies", ())

    @property
    def name(self) -> str:
        return self.names[-1] if self.names else self.op.name

    def __repr__(self) -> str:
        return f"{self.op.name}{self.args}"


class Graph(Trace):
    """Enter it, make its inputs, call operators on them, and set `outputs`."""

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.outputs: list[Argument] = []
        self.traced = False  # its shapes are known, in sizes of its own: see specialize.py
        self.names: tuple[str, ...] = ()  # given to new nodes
        # A model's layers repeat the same calls.
        self._specs: dict[Hashable, tuple[Spec, ...]] = {}

    @contextmanager
    def receiving(self: Self) -> Iterator[Self]:
        """Enter it, and also take the calls that have no values but must not be folded."""
        with self, using(self.taking_calls(replace(current(), receiver=None))):
            yield self

    def taking_calls(self, outer: Settings) -> Settings:
        """The settings under which it takes every call, and folds constants under `outer`."""
        return replace(outer, receiver=partial(self._receive, outer))

    def _receive(
        self, outer: Settings, op: Op, args: Sequence[Argument], attrs: Attrs, out: object
    ) -> object:
        if not op.infer:
            return self.apply(op, args, attrs, out)
        if is_foldable(op, args, attrs) and not (op.widens and getattr(args[0], "ndim", 0) > 1):
            with using(outer):
                return op(*args, out=out, **attrs)
        numbers = bool(op.formula)
        operands = [a if type(a) is Value else as_operand(op.name, a, numbers) for a in args]
        return self.apply(op, cast("list[Argument]", operands), attrs, out)

    def input(self, dtype: DType | None = None, shape: Shape | None = None) -> Value:
        self.inputs.append(Value(self, dtype, shape))
        return self.inputs[-1]

    @property
    def has_symbols(self) -> bool:
        """Whether there may be sizes among its nodes' attributes."""
        return self.traced

    def items_of(self, value: Value) -> Array:
        raise NotYetKnown("it depends on the values of an input")

    def apply(  # type: ignore[override]
        self, op: Op, args: Sequence[Argument], attrs: Attrs, out: object = None
    ) -> Argument | tuple[Argument, ...]:
        if out is not None:
            raise NotYetKnown("it writes to an array")
        results = self.call(op, args, attrs)
        return tuple(results) if op.results > 1 else results[0]

    def call(self, op: Op, args: Sequence[Argument], attrs: Attrs) -> Sequence[Argument]:
        """The op's results. A front end's function is traced now if it can be."""
        if op.expand and not op.infer:
            try:
                return self.inline(op, args, attrs)
            except NotYetKnown:
                pass
        self.nodes.append(node := self.node(op, args, attrs))
        return node.outputs

    def inline(
        self, op: Op, args: Sequence[Argument], attrs: Mapping[str, object]
    ) -> list[Argument]:
        assert op.expand
        mark = len(self.nodes)
        try:
            return as_results(op.expand(*map(thawed, args), **attrs))
        except NotYetKnown:
            del self.nodes[mark:]
            raise

    def node(self, op: Op, args: Sequence[Argument], attrs: Attrs) -> Node:
        """A node with its results, which has no place among `nodes` yet."""
        if specs := op.infer and self._result_specs(op, args, attrs):
            outputs = [Value(self, spec.dtype, tuple(spec.shape)) for spec in specs]
        else:
            dtype = args[0].known_dtype if op.view and type(args[0]) is Value else None
            outputs = [Value(self, dtype) for _ in range(op.results)]
        return Node(op, args, attrs, self.names, outputs)

    def add(
        self, op: Op, args: Sequence[Argument], attrs: Attrs, dtype: DType, shape: Shape
    ) -> Value:
        """The quick way to a node's one result, for a caller that knows its spec."""
        result = Value(self, dtype, shape)
        self.nodes.append(Node(op, args, attrs, self.names, (result,)))
        return result

    def _result_specs(self, op: Op, args: Sequence[Argument], attrs: Attrs) -> tuple[Spec, ...]:
        key: list[object] = [op, *attrs.items()]
        for arg in args:
            if not isinstance(arg, Value):
                key.append((arg.shape, arg.dtype) if isinstance(arg, _ARRAYS) else type(arg))
            elif arg.known_shape is not None:
                key.append((arg.known_shape, arg.known_dtype))
            else:
                return ()
        specs = self._specs.get(signature := tuple(key))
        if specs is None:
            specs = self._specs[signature] = op.result_specs([*map(spec_of, args)], attrs)
        return specs

    def uses(self) -> Counter[Value]:
        """How many nodes read each value; being an output counts as one more."""
        read = [value for value in self.outputs if type(value) is Value]
        for node in self.nodes:
            read += {arg for arg in node.args if type(arg) is Value}
        return Counter(read)

    def nested(self) -> Iterator[Graph]:
        """It, and every subgraph within it."""
        yield self
        for node in self.nodes:
            for body in node.bodies:
                yield from body.nested()


_ARRAYS = (np.ndarray, Packed)


def is_foldable(op: Op, args: Sequence[Argument], attrs: Attrs) -> bool:
    return not (Value in map(type, args) or op.varies or sizes_in((*attrs.values(),)))


def thawed(arg: Argument) -> Argument:
    return arg.array() if type(arg) is Packed else arg


def as_results(made: object) -> list[Argument]:
    """What a function returns, as a list, with arrays in place of NumPy's scalars."""
    results = made if type(made) is tuple else (made,)
    return [np.asarray(x) if isinstance(x, np.generic | int | float) else x for x in results]


def behind_views(value: Value) -> Value:
    while (node := value.node) and node.op.view and type(source := node.args[0]) is Value:
        value = source
    return value


def blamed(names: Sequence[str], error: Exception) -> Exception:
    return named(f"node {names[-1]!r}", error) if names else error
