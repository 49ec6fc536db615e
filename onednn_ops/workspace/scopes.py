"""Workspaces, and how operators and nets run in them."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import F32
from onednn_ops.base.settings import checked_device, current, device
from onednn_ops.base.spec import Spec, as_integer
from onednn_ops.core.operands import as_operand
from onednn_ops.ops.control import loop
from onednn_ops.workspace import caffe2
from onednn_ops.workspace.conventions import checked_call
from onednn_ops.workspace.nets import Net, Operator, nearest
from onednn_ops.workspace.translations import functions


class Workspace:
    """Arrays by name, called blobs. They go in and come out as copies."""

    def __init__(self) -> None:
        self._blobs: ChainMap[str, Any] = ChainMap()
        # For each ONNXWhile that ran here with save_scopes, the scope of each of its last trips.
        self.scopes: dict[Operator, list[Workspace]] = {}

    def feed(self, name: str, array: Any, device: str | None = None) -> None:
        """Caffe2 names a `device`; here every device reads the same blobs."""
        if device is not None:
            checked_device(device, "feed")
        if not isinstance(name, str) or not name:
            raise TypeError(f"feed: a blob's name must be a non-empty string, got {name!r}")
        value = as_operand("feed", array)
        if value is None or (type(value) is np.ndarray and value.dtype.hasobject):
            raise TypeError(f"feed: {name!r} must be an array, got {type(array).__name__}")
        self._blobs[name] = _copy(value)

    def fetch(self, name: str) -> Any:
        return _copy(self._read("fetch", [name])[0])

    def run(self, operator_or_net: Operator | Net) -> None:
        """Run an operator or a net. If it fails or is interrupted, nothing has changed."""
        net = operator_or_net
        if isinstance(net, Operator):
            net = Net([net])
        if not isinstance(net, Net):
            raise TypeError(f"run: expected an Operator or a Net, got {type(net).__name__}")
        # No operator writes into an array, so remembering the names is enough.
        blobs, scopes = dict(self._blobs.maps[0]), dict(self.scopes)
        try:
            self._run_net("Net", net)
        except BaseException:
            self.reset()
            self._blobs.update(blobs)
            self.scopes.update(scopes)
            raise

    def reset(self) -> None:
        """Forget this workspace's own blobs and saved scopes."""
        self._blobs.clear()
        self.scopes.clear()

    def child(self) -> Workspace:
        """A scope that reads this one's blobs, and keeps what is written in it to itself."""
        child = Workspace()
        child._blobs = self._blobs.new_child()
        return child

    def _read(self, reader: str, names: Sequence[str]) -> list[Any]:
        for name in names:
            if name not in self._blobs:
                raise KeyError(f"{reader}: no blob named {name!r}{nearest(name, self._blobs)}")
        return [self._blobs[name] for name in names]

    def _write(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self._blobs.update(pair for pair in zip(names, values, strict=True) if pair[0])

    def _run_net(self, label: str, net: Net) -> list[Any]:
        self._read(f"{label} input", [name for name in net.inputs if name])
        for op in net.operators:
            inputs = [self._read(op.type, [name])[0] if name else None for name in op.inputs]
            with device(op.device, current().strict) if op.device else nullcontext():
                self._write(op.outputs, _evaluate(op, self, inputs))
        return self._read(f"{label} output", net.outputs)


def _copy(value: Any) -> Any:
    """Packed weights are frozen, and need none."""
    return value.copy(order="K") if type(value) is np.ndarray else value


def as_function(operator: Operator) -> Callable[..., tuple[Any, ...]]:
    """The operator from its inputs, arrays or tracers, to its outputs, on the device in force."""
    names = [name for name in operator.inputs if name]

    def function(*arrays: Any) -> tuple[Any, ...]:
        if len(arrays) != len(names):
            raise TypeError(f"{operator.type}: expected the inputs {names}, got {len(arrays)}")
        values = [as_operand(operator.type, array) for array in arrays]
        scope, given = Workspace(), iter(values)
        scope._write(names, values)
        return _evaluate(operator, scope, [next(given) if n else None for n in operator.inputs])

    return function


def _evaluate(op: Operator, scope: Workspace, inputs: Sequence[Any]) -> tuple[Any, ...]:
    function = IN_SCOPE.get(op.type) or functions().get(op.type)
    if function is None:
        hint = nearest(op.type, [*IN_SCOPE, *functions()])
        raise ValueError(f"unknown operator type {op.type!r}{hint}")
    args = (op, scope, *inputs) if op.type in IN_SCOPE else inputs
    attrs = {name: x for name, x in op.attrs.items() if name not in caffe2.HINTS}
    result = checked_call(op.type, function, args, attrs, op.inputs)
    results = result if isinstance(result, tuple) else (result,)
    # Outputs after the first, such as an XShape, may go unnamed.
    if not min(len(results), 1) <= len(op.outputs) <= len(results):
        raise ValueError(f"{op.type}: gives {len(results)} outputs, but {op.outputs} are named")
    return results[: len(op.outputs)]


def _print(op: Operator, scope: Workspace, /, *values: Any) -> tuple[()]:
    for name, value in zip(op.inputs, values, strict=True):
        print(f"{name}: {value!r}")
    return ()


def _onnx_while(
    op: Operator,
    scope: Workspace,
    trip_count: Any,
    condition: Any,
    /,
    *values: Any,
    body: Net,
    has_trip_count: bool = False,
    has_cond: bool = False,
    save_scopes: bool = False,
    disable_scopes: bool = False,
    num_loop_carried_deps: int = -1,
) -> tuple[Any, ...]:
    if not has_trip_count and not has_cond:
        raise ValueError("ONNXWhile: set has_trip_count or has_cond, or the loop would never end")
    if (has_trip_count and trip_count is None) or (has_cond and condition is None):
        raise ValueError(f"ONNXWhile: an input that stops the loop is left out of {op.inputs}")
    if save_scopes and disable_scopes:
        raise ValueError("ONNXWhile: save_scopes and disable_scopes cannot both be set")
    # Inputs beyond the carried ones only declare outer blobs that the body reads.
    count = as_integer("ONNXWhile", "num_loop_carried_deps", num_loop_carried_deps)
    if not -1 <= count <= len(values):
        raise ValueError(f"ONNXWhile: num_loop_carried_deps is {count}, with {len(values)} values")
    count = len(values) if count == -1 else count
    _check_body(op, body, count)
    shared, saved = scope if disable_scopes else scope.child(), []

    def trip(*inputs: Any) -> list[Any]:
        inner = scope.child() if save_scopes else shared
        if save_scopes:
            saved.append(inner)
        inner._write(body.inputs, inputs)
        return inner._run_net("ONNXWhile body", body)

    results = loop(
        trip,
        trip_count if has_trip_count else None,
        condition if has_cond else None,
        values[:count],
        scans=[Spec((), F32)] * (len(op.outputs) - count),
    )
    if save_scopes:
        scope.scopes[op] = saved
    return (*results[:count], *(y[:, 0] if y.shape[1:] == (1,) else y for y in results[count:]))


def _check_body(op: Operator, body: Net, count: int) -> None:
    if not isinstance(body, Net):
        raise TypeError(f"ONNXWhile: body must be a Net, got {type(body).__name__}")
    if len(body.inputs) != 2 + count:
        raise ValueError(
            f"ONNXWhile: the body must take the iteration, the condition and {count} carried "
            f"values, got {body.inputs}"
        )
    if len(op.outputs) < count:
        raise ValueError(f"ONNXWhile: {count} values are carried, but the outputs are {op.outputs}")
    if len(body.outputs) != 1 + len(op.outputs):
        raise ValueError(
            f"ONNXWhile: the body must give the condition and a value for each of {op.outputs}, "
            f"got {body.outputs}"
        )


# These take the operator and its workspace before the inputs.
IN_SCOPE: dict[str, Callable[..., Any]] = {"Print": _print, "ONNXWhile": _onnx_while}
