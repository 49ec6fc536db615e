"""Arithmetic on shapes, done as a graph is planned.

A short array that follows from sizes alone has *items*: its values as integers and symbolic sizes.
A reshape can take them as its shape. So can it those of a short vector that a stage is given,
which each call then reads in C.
"""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral

import numpy as np

from onednn_ops.base.dtypes import BOOL, F32, F64, INT32, INT64, Array, DType
from onednn_ops.base.sizes import (
    LARGEST_SIZE,
    Dim,
    Size,
    Undecided,
    hint,
    is_fixed,
    simplest,
    within,
)
from onednn_ops.compiler.graph import Argument, Graph, Node, NotYetKnown, Value
from onednn_ops.core.op import Attrs, Op
from onednn_ops.ops.sizes import SIZES
from onednn_ops.runtime.numbers import Expected, Reader

MOST_ITEMS = 64
# The dtypes that may have items, each with the largest whole number that it holds as Python does.
_LARGEST = {INT64: (1 << 63) - 1, INT32: (1 << 31) - 1, F32: 1 << 24, F64: 1 << 53, BOOL: 1}


class NotYetComputed(NotYetKnown):
    """The items could be read, if the value were computed by an earlier stage."""


def _is_short(x: Value | Array) -> bool:
    return x.dtype in _LARGEST and is_fixed(*x.shape) and x.size <= MOST_ITEMS


def is_readable(x: Value | Array) -> bool:
    return x.dtype in (INT64, INT32) and x.ndim <= 1 and _is_short(x)


def _objects(items: Sequence[object], like: Value | Array) -> Array:
    array = np.empty(len(items), object)
    array[:] = items
    return array.reshape([*map(int, like.shape)])


def _constant_items(arg: Argument) -> Array | None:
    if not isinstance(arg, np.ndarray | int | float) or not _is_short(x := np.asarray(arg)):
        return None
    if x.dtype.kind != "f":
        return x.astype(object)
    whole = np.isfinite(x) & (x == np.floor(x))
    return _objects([*map(int, x.flat)], x) if whole.all() else None


def _as_item(n: object, dtype: DType) -> Dim:
    if not isinstance(n, Size | Integral | np.bool_):
        raise Undecided
    if dtype == BOOL:
        return bool(n)
    item = simplest(n if isinstance(n, Size) else int(n))
    if isinstance(item, Size) and dtype == INT64:
        fits = abs(hint(item)) < LARGEST_SIZE  # C holds every size to that
    else:
        fits = within(item, _LARGEST[dtype])
    if not fits:
        raise Undecided
    return item


class SymbolicGraph(Graph):
    """The graph of one stage. Its inputs' sizes are symbols, which `reader` takes from arrays."""

    def __init__(self, traced: bool = False) -> None:
        super().__init__()
        self.reader = Reader(traced)
        self.known_items: dict[Value, Array] = {}
        self._unread: dict[Value, Callable[[], list[Dim]]] = {}

    @property
    def has_symbols(self) -> bool:
        return bool(self.reader.scope.atoms)

    def offer_items(
        self, value: Value, position: int, array: Array, expected: Sequence[Expected]
    ) -> None:
        """An input's are read only if they are asked for, or were known to the stage before."""
        if array.dtype in (INT64, INT32) and array.ndim <= 1:
            self._unread[value] = partial(self.reader.items, position, array, expected)
            if expected:
                self.items_of(value)

    def call(self, op: Op, args: Sequence[Argument], attrs: Attrs) -> Sequence[Argument]:
        if (
            op.infer and op.expand and not (op.native or op.onednn)
        ):  # its parts have kernels, and fuse
            self._result_specs(op, args, attrs)
            return self.inline(op, args, attrs)
        results = super().call(op, args, attrs)
        if not op.infer or op.results > 1 or (op.fails and not op.native):
            return results
        node = self.nodes[-1]
        (result,) = node.outputs
        if 0 in (shape := result.shape) and is_fixed(*shape):
            self.nodes.pop()
            return [np.empty([*map(int, shape)], result.dtype)]
        if not (op.on_sizes and _is_short(result)):
            return results
        with self.reader.scope.guarding(False):
            items = self._work_out(node)
        if items is None or result.dtype.kind == "f":  # as items, -0.0 is 0
            return results
        if is_fixed(*items.flat):
            self.nodes.pop()
            return [items.astype(result.dtype)]
        if result.dtype == INT64:
            node.op, node.args, node.attrs = SIZES, [], {"values": (*items.flat,), "shape": shape}
        return results

    def items_of(self, value: Value) -> Array:
        waiting = [value]
        while waiting:
            last = waiting.pop()
            if last in self.known_items:
                continue
            if last in self._unread and last.size <= MOST_ITEMS:
                self.known_items[last] = _objects(self._unread[last](), last)
                continue
            node = last.node
            if not node or not node.op.on_sizes or not _is_short(last):
                break
            if needed := [x for x in node.inputs if x not in self.known_items]:
                if not all(map(self._may_have_items, needed)):
                    break
                waiting += [last, *needed]
            elif self._work_out(node) is None:
                break
        if value in self.known_items:
            return self.known_items[value]
        if is_readable(value):
            raise NotYetComputed("a size depends on values")
        return super().items_of(value)

    def _may_have_items(self, value: Value) -> bool:
        """A long or changing input is data: reading its items would make a plan for each."""
        return _is_short(value) and (value in self._unread or value.node is not None)

    def _work_out(self, node: Node) -> Array | None:
        assert node.op.on_sizes
        (result,), operands = node.outputs, []
        for arg in node.args:
            items = self.known_items.get(arg) if type(arg) is Value else _constant_items(arg)
            if items is None and arg is not None:
                return None
            operands.append(items)
        try:
            made = np.asarray(node.op.on_sizes(*operands, **node.attrs), object)
            items = _objects([_as_item(n, result.dtype) for n in made.flat], result)
        except (Undecided, TypeError, ZeroDivisionError):  # such as a true division of sizes
            return None
        self.known_items[result] = items
        return items
