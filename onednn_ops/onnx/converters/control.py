"""Branches and loops, which are called as the model loads; sequences and optional values."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from onnx import TypeProto, helper

from onednn_ops.base.dtypes import BOOL, F32, INT64, Array
from onednn_ops.base.spec import Ints, Spec
from onednn_ops.compiler import control
from onednn_ops.compiler.graph import Argument, Graph, Node, Value, as_results
from onednn_ops.core.op import Op
from onednn_ops.onnx import types
from onednn_ops.onnx.converters.registry import converter, ints
from onednn_ops.ops.indexing import TAKE
from onednn_ops.ops.sizes import as_values
from onednn_ops.ops.views import BROADCAST, PERMUTE, cut

Results = tuple[Argument, ...]


class Body(NamedTuple):
    """A subgraph. Its inputs are its own, and then the outer values that it has captured."""

    graph: Graph
    captured: tuple[Value, ...]
    kinds: list[TypeProto]  # of its outputs

    def taking(self, count: int) -> Graph:
        if count != (own := len(self.graph.inputs) - len(self.captured)):
            raise ValueError(f"its subgraph takes {own} inputs, but is given {count}")
        return self.graph

    def rows(self, first: int) -> control.Rows:
        """Its outputs from `first` on, as a loop's scans."""
        if first > len(self.kinds):
            raise ValueError(f"its subgraph must give {first} outputs, but gives {len(self.kinds)}")
        specs, complete = [], True
        for kind in self.kinds[first:]:
            dims = types.dims_of(kind)
            complete &= dims is not None and all(type(n) is int for n in dims)
            shape = tuple(n if type(n) is int else 0 for n in dims or ())
            specs.append(Spec(shape, types.dtype_of(kind) or F32))
        return control.Rows(tuple(specs), complete)


def output_types(op_type: str, body: Body) -> list[TypeProto]:
    kinds = [*map(types.without_shape, body.kinds)]
    if op_type == "SequenceMap":
        return [*map(helper.make_sequence_type_proto, kinds)]
    return kinds[1:] if op_type == "Loop" else kinds


def _results(op: Op, *args: Argument, **attrs: object) -> Results:
    return tuple(as_results(op(*args, **attrs)))


@converter("If")
def branch(condition: Array, *, then_branch: Body, else_branch: Body, outputs: int) -> Results:
    bodies = then_branch.taking(0), else_branch.taking(0)
    for body in bodies:
        del body.outputs[outputs:]
    return _results(
        control.branch_op("If", outputs), condition, *then_branch.captured, bodies=bodies
    )


@converter("Loop")
def loop(
    trip_count: Array | None,
    condition: Array | None = None,
    *state: Argument,
    body: Body,
    outputs: int,
) -> Results:
    graph, rows = body.taking(2 + len(state)), body.rows(1 + len(state))
    op = control.loop_op("Loop", len(graph.outputs) - 1)
    args = trip_count, condition, *state, *body.captured
    return _results(op, *args, bodies=(graph,), carried=len(state), rows=rows)


def _as_loop_body(body: Body, carried: int, scanned: int) -> Graph:
    """A scan's body, changed to take its rows from whole arrays by the trip's number."""
    graph = body.taking(carried + scanned)
    trip, going = Value(graph, INT64, ()), Value(graph, BOOL, ())
    for i, row in enumerate(graph.inputs[carried : carried + scanned], carried):
        graph.inputs[i] = Value(graph, row.known_dtype)
        graph.nodes.insert(0, Node(TAKE, [graph.inputs[i], trip], {"axis": 0}, (), [row]))
    graph.inputs[:0], graph.outputs[:0] = (trip, going), (going,)
    return graph


def _moved(x: Array, source: int, target: int) -> Array:
    source, target = (normalize_axis_index(axis, x.ndim) for axis in (source, target))
    axes = [axis for axis in range(x.ndim) if axis != source]
    return x if source == target else PERMUTE(x, axes=(*axes[:target], source, *axes[target:]))


def _each(
    arrays: Sequence[Array], axes: Ints, directions: Ints
) -> Iterator[tuple[Array, int, int]]:
    zeros = (0,) * len(arrays)
    return zip(arrays, axes or zeros, directions or zeros, strict=True)


def _backwards(x: Array, wanted: int) -> Array:
    return cut(x, 0, None, None, -1) if wanted else x


def _scanned(axes: Ints, directions: Ints, *arrays: Array) -> tuple[Array, ...]:
    """The number of trips, and the arrays with a row for each."""
    stacks = [
        _backwards(_moved(x, axis, 0), back) for x, axis, back in _each(arrays, axes, directions)
    ]
    length, *others = (x.shape[0] for x in stacks)
    if any(other != length for other in others):
        raise ValueError(f"the scanned inputs must have one length, got {[length, *others]}")
    if not length:  # a trial trip needs a row
        stacks = [BROADCAST(np.zeros((), x.dtype), shape=(1, *x.shape[1:])) for x in stacks]
    return as_values(length), *stacks


def _stacked(axes: Ints, directions: Ints, *arrays: Array) -> Results:
    return tuple(
        _moved(_backwards(y, back), 0, axis) for y, axis, back in _each(arrays, axes, directions)
    )


@converter("Scan", since=9)
def scan(
    *args: Argument,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    outputs: int,
) -> Results:
    carried = _carried(args, num_scan_inputs)
    graph, rows = _as_loop_body(body, carried, num_scan_inputs), body.rows(carried)
    before = partial(_scanned, scan_input_axes, scan_input_directions)
    length, *stacks = _results(
        Op("Scan", expand=before, results=1 + num_scan_inputs), *args[carried:]
    )
    operands = length, None, *args[:carried], *stacks, *body.captured
    op = control.loop_op("Scan", len(body.kinds))
    results = _results(op, *operands, bodies=(graph,), carried=carried, rows=rows)
    if not rows.specs:
        return results
    after = partial(_stacked, scan_output_axes, scan_output_directions)
    return results[:carried] + _results(
        Op("Scan", expand=after, results=len(rows.specs)), *results[carried:]
    )


def _carried(args: Sequence[Argument], scanned: int) -> int:
    if not 0 < scanned <= len(args):
        raise ValueError(f"num_scan_inputs={scanned} does not fit {len(args)} inputs")
    return len(args) - scanned


@converter("Scan", since=8)
def batched_scan(
    lengths: Array | None,
    *args: Argument,
    body: Body,
    num_scan_inputs: int,
    directions: Ints = (),
    outputs: int,
) -> Results:
    carried, own = _carried(args, num_scan_inputs), len(args)
    graph, rows = _as_loop_body(body, carried, num_scan_inputs), body.rows(carried)

    def run(lengths: Array | None, *args: Array, bodies: Sequence[control.Body]) -> Results:
        longest, items = args[own - 1].shape[1], []
        for b in range(len(args[own - 1])):
            length = longest if lengths is None else int(lengths[b])
            count, *stacks = _scanned((), directions, *(x[b, :length] for x in args[carried:own]))
            operands = *(x[b, ...] for x in args[:carried]), *stacks, *args[own:]
            results = control.run_loop(
                count, None, *operands, bodies=bodies, carried=carried, rows=rows
            )
            gap = (0, longest - length)
            rest = [np.pad(y, [gap] + [(0, 0)] * (y.ndim - 1)) for y in results[carried:]]
            items.append((*results[:carried], *rest))
        return tuple(map(np.stack, zip(*items, strict=True)))

    op = Op("Scan", reference=run, results=len(body.kinds))
    return _results(op, lengths, *args, *body.captured, bodies=(graph,))


@converter("SequenceMap")
def sequence_map(*args: Argument, body: Body, outputs: int) -> Results:
    own = len(args)

    def run(*args: Any, bodies: Sequence[control.Body]) -> Results:
        columns = (x if type(x) is list else [x] * len(args[0]) for x in args[:own])
        results = [bodies[0](*row, *args[own:]) for row in zip(*columns, strict=True)]
        return tuple([row[i] for row in results] for i in range(outputs))

    op = Op("SequenceMap", reference=run, results=outputs)
    return _results(op, *args, *body.captured, bodies=(body.taking(own),))


def _position(items: list[Array], position: Array, end: int) -> int:
    if not -len(items) <= (i := position.item()) < end:
        raise IndexError(f"position {i} is out of range for a sequence of {len(items)}")
    return i + len(items) if i < 0 else i


@converter("SequenceInsert", opaque=True)
def sequence_insert(items: list[Array], x: Array, position: Array | None = None) -> list[Array]:
    i = len(items) if position is None else _position(items, position, len(items) + 1)
    return [*items[:i], x, *items[i:]]


@converter("SequenceErase", opaque=True)
def sequence_erase(items: list[Array], position: Array | None = None) -> list[Array]:
    i = _position(items, np.array(-1) if position is None else position, len(items))
    return items[:i] + items[i + 1 :]


@converter("SplitToSequence", opaque=True)
def split_to_sequence(
    x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Array]:
    length = x.shape[axis]
    if split is None or split.ndim == 0:
        bounds = [*range(0, length, 1 if split is None else split.item()), length]
    elif (bounds := [0, *itertools.accumulate(ints(split))])[-1] != length:
        raise ValueError(f"cannot split an axis of {length} into sizes {ints(split)}")
    parts = [cut(x, axis, *bound) for bound in itertools.pairwise(bounds)]
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]


@converter("ConcatFromSequence", opaque=True)
def concat_from_sequence(items: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    return np.stack(items, axis) if new_axis else np.concatenate(items, axis)


@converter("OptionalGetElement", opaque=True)
def optional_get_element(x: Argument) -> Argument:
    if x is None:
        raise ValueError("the optional value is empty")
    return x


converter("SequenceAt", opaque=True)(lambda items, i: items[_position(items, i, len(items))])
converter("SequenceConstruct", opaque=True)(lambda *items: list(items))
converter("SequenceLength", opaque=True)(lambda items: np.array(len(items), np.int64))
converter("OptionalHasElement", opaque=True)(lambda x=None: np.array(x is not None))
# Their attributes only declare the type of a value that holds nothing.
converter("SequenceEmpty", opaque=True)(lambda dtype=None: [])
converter("Optional", opaque=True)(lambda x=None, type=None: x)
