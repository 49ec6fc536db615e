"""IOBinding: inputs and outputs that stay attached to a session from run to run."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any, Protocol

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.onnx.blending import blend
from onednn_ops.onnx.feeds import NodeArg
from onednn_ops.onnx.ort_value import (
    AnyValue,
    Element,
    OrtValue,
    array_at,
    check_cpu,
    contents_of,
    write,
)


class Described(Protocol):
    def get_inputs(self) -> list[NodeArg]: ...
    def get_outputs(self) -> list[NodeArg]: ...
    def get_overridable_initializers(self) -> list[NodeArg]: ...


class IOBinding:
    """As onnxruntime's, on the CPU. Inputs are read where they are, at each run."""

    def __init__(self, session: Described) -> None:
        inputs = session.get_inputs() + session.get_overridable_initializers()
        self._names = {
            "input": dict.fromkeys(arg.name for arg in inputs),
            "output": dict.fromkeys(arg.name for arg in session.get_outputs()),
        }
        self._feeds: dict[str, Array | AnyValue] = {}
        self._targets: dict[str, AnyValue | None] = {}  # None where each run makes a new array
        self._results: dict[str, AnyValue] = {}

    def _known(self, side: str, name: str) -> str:
        if name not in self._names[side]:
            raise ValueError(f"unknown {side} {name!r}; the model has {list(self._names[side])}")
        return name

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._feeds[self._known("input", name)] = arr_on_cpu

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Element,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        check_cpu(device_type)
        self._feeds[self._known("input", name)] = array_at(buffer_ptr, element_type, shape)

    def bind_ortvalue_input(self, name: str, ortvalue: AnyValue) -> None:
        self._feeds[self._known("input", name)] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Element | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        check_cpu(device_type)
        if buffer_ptr is None:
            self._aim(name, None)
        elif element_type is None or shape is None:
            raise ValueError(f"the buffer of output {name!r} needs an element_type and a shape")
        else:
            self._aim(name, OrtValue(array_at(buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: AnyValue) -> None:
        contents_of(ortvalue)
        self._aim(name, ortvalue)

    def _aim(self, name: str, target: AnyValue | None) -> None:
        self._targets[self._known("output", name)] = target
        self._results[name] = OrtValue() if target is None else target

    def _deliver(self, results: Sequence[Array], as_value: Callable[[Array], AnyValue]) -> None:
        for (name, target), result in zip(self._targets.items(), results, strict=True):
            if target is None:
                self._results[name] = as_value(result)
            else:
                write(f"the buffer of output {name!r}", contents_of(target), result)

    def get_outputs(self) -> list[AnyValue]:
        """In the order in which they were bound."""
        return list(self._results.values())

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Array]:
        if waiting := [name for name, value in self._results.items() if not value.has_value()]:
            raise ValueError(f"output {waiting[0]!r} has no value; call run_with_iobinding first")
        held = map(contents_of, self._results.values())
        return [x.copy() if isinstance(x, np.ndarray) else x for x in held]

    def clear_binding_inputs(self) -> None:
        self._feeds.clear()

    def clear_binding_outputs(self) -> None:
        self._targets.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """On the CPU there is nothing to wait for."""

    synchronize_outputs = synchronize_inputs


@cache
def let_bind_our_sessions(theirs: Any) -> None:
    """optimum calls `onnxruntime.IOBinding(session)`, which would fail on a session of ours.

    This is never undone, as sessions outlive install(). It changes nothing for onnxruntime's own.
    """
    original = theirs.__init__

    @wraps(original)
    def initialise(self: Any, session: Any) -> None:
        if not getattr(session, "_in_onednn_ops", False):
            return original(self, session)
        blend(self, theirs, IOBinding)
        IOBinding.__init__(self, session)

    if theirs is not IOBinding:
        theirs.__init__ = initialise
