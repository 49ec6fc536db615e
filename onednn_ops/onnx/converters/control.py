"""Branches, loops, sequences and optional values. All of them run on arrays."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from onnx import TypeProto, helper

from onednn_ops.base.dtypes import F32
from onednn_ops.base.spec import Spec
from onednn_ops.onnx import types
from onednn_ops.onnx.converters.registry import Ints, converter, cut, ints
from onednn_ops.ops import control


class Body(NamedTuple):
    """A compiled subgraph, with the outer values that it reads."""

    program: Callable[..., Sequence[Any]]
    arity: int
    kinds: list[TypeProto]  # of its outputs
    captured: Sequence[Any] = ()

    def __call__(self, *args: Any) -> Sequence[Any]:
        if len(args) != self.arity:
            raise ValueError(f"its subgraph takes {self.arity} inputs, but is given {len(args)}")
        return self.program(*args, *self.captured)

    def specs(self, first: int, *args: Any) -> list[Spec]:
        """Of the outputs from `first` on, for a loop of no trips. `args` serve for a trial."""
        kinds = self.kinds[first:]
        dims = [types.dims_of(kind) for kind in kinds]
        if not all(d is not None and all(type(size) is int for size in d) for d in dims):
            with suppress(ValueError, IndexError):
                return [Spec(y.shape, y.dtype) for y in self(*args)[first:]]
        return [
            Spec(tuple(n if type(n) is int else 0 for n in d or ()), types.dtype_of(kind) or F32)
            for d, kind in zip(dims, kinds, strict=True)
        ]


def output_types(op_type: str, body: Body) -> list[TypeProto]:
    kinds = [*map(types.without_shape, body.kinds)]
    if op_type == "SequenceMap":
        return [*map(helper.make_sequence_type_proto, kinds)]
    return kinds[1:] if op_type == "Loop" else kinds


@converter("If", opaque=True)
def branch(condition: Any, *, then_branch: Body, else_branch: Body, outputs: int) -> Any:
    if condition.size != 1:
        raise ValueError(f"the condition must be one bool, got shape {condition.shape}")
    return tuple((then_branch if condition.item() else else_branch)())


@converter("Loop", opaque=True)
def loop(trip_count: Any, condition: Any = None, *initial: Any, body: Body, outputs: int) -> Any:
    # The state is kept here, since it may hold sequences, which `control.loop` does not carry.
    state, count = list(initial), len(initial)

    def trip(iteration: Any, going: Any) -> list[Any]:
        going, *results = body(iteration, going, *state)
        state[:] = results[:count]
        return [going, *results[count:]]

    def specs() -> list[Spec]:
        return body.specs(1 + count, np.array(0, np.int64), np.array(True), *initial)

    condition = True if trip_count is None and condition is None else condition
    scans = control.loop(trip, trip_count, condition, (), specs)
    return (*state, *scans)


@converter("Scan", since=9, opaque=True)
def scan(
    *args: Any,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
    outputs: int,
) -> Any:
    def each(arrays: Sequence[Any], axes: Ints, directions: Ints) -> Any:
        zeros = (0,) * len(arrays)
        steps = [-1 if backwards else 1 for backwards in directions or zeros]
        return zip(arrays, axes or zeros, steps, strict=True)

    count = len(args) - num_scan_inputs
    scanned = each(args[count:], scan_input_axes, scan_input_directions)
    rows = [np.moveaxis(x, axis, 0)[::step] for x, axis, step in scanned]
    if len(lengths := {len(x) for x in rows}) != 1:
        raise ValueError(f"the scanned inputs must have one length, got {sorted(lengths)}")

    def trip(i: Any, going: Any, *state: Any) -> list[Any]:
        return [going, *body(*state, *(x[int(i), ...] for x in rows))]

    def specs() -> list[Spec]:
        return body.specs(count, *args[:count], *(np.zeros(x.shape[1:], x.dtype) for x in rows))

    results = control.loop(trip, lengths.pop(), None, args[:count], specs)
    stacked = each(results[count:], scan_output_axes, scan_output_directions)
    return (*results[:count], *(np.moveaxis(y[::step], 0, axis) for y, axis, step in stacked))


@converter("Scan", since=8, opaque=True)
def batched_scan(
    lengths: Any, *args: Any, body: Body, num_scan_inputs: int, directions: Ints = (), outputs: int
) -> Any:
    count, longest, items = len(args) - num_scan_inputs, args[-1].shape[1], []
    for b in range(len(args[-1])):
        length = longest if lengths is None else int(lengths[b])
        results = scan(
            *(x[b, ...] if i < count else x[b, :length] for i, x in enumerate(args)),
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
            outputs=outputs,
        )
        rest = [
            np.pad(y, [(0, longest - length)] + [(0, 0)] * (y.ndim - 1)) for y in results[count:]
        ]
        items.append((*results[:count], *rest))
    return tuple(map(np.stack, zip(*items, strict=True)))


@converter("SequenceMap", opaque=True)
def sequence_map(*args: Any, body: Body, outputs: int) -> Any:
    columns = (x if type(x) is list else [x] * len(args[0]) for x in args)
    results = [body(*row) for row in zip(*columns, strict=True)]
    return tuple([row[i] for row in results] for i in range(outputs))


def _position(items: list[Any], position: Any, end: int) -> int:
    if not -len(items) <= (i := position.item()) < end:
        raise IndexError(f"position {i} is out of range for a sequence of {len(items)}")
    return i + len(items) if i < 0 else i


@converter("SequenceInsert", opaque=True)
def sequence_insert(items: list[Any], x: Any, position: Any = None) -> Any:
    i = len(items) if position is None else _position(items, position, len(items) + 1)
    return [*items[:i], x, *items[i:]]


@converter("SequenceErase", opaque=True)
def sequence_erase(items: list[Any], position: Any = None) -> Any:
    i = _position(items, np.array(-1) if position is None else position, len(items))
    return items[:i] + items[i + 1 :]


@converter("SplitToSequence", opaque=True)
def split_to_sequence(x: Any, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    length = x.shape[axis]
    if split is None or split.ndim == 0:
        bounds = [*range(0, length, 1 if split is None else split.item()), length]
    elif (bounds := [0, *itertools.accumulate(ints(split))])[-1] != length:
        raise ValueError(f"cannot split an axis of {length} into sizes {ints(split)}")
    parts = [cut(x, axis, *bound) for bound in itertools.pairwise(bounds)]
    return parts if keepdims or split is not None else [part.squeeze(axis) for part in parts]


@converter("ConcatFromSequence", opaque=True)
def concat_from_sequence(items: list[Any], *, axis: int, new_axis: int = 0) -> Any:
    return np.stack(items, axis) if new_axis else np.concatenate(items, axis)


@converter("OptionalGetElement", opaque=True)
def optional_get_element(x: Any) -> Any:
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
