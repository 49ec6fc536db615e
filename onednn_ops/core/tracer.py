"""Stand-ins for arrays, through which gradients and graphs see the operators that are called."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TypeVar

from onednn_ops.base.dtypes import Array, DType, Number
from onednn_ops.base.spec import Shape
from onednn_ops.core.op import Attrs, Op
from onednn_ops.runtime.packed import Packed

_depth = ContextVar("onednn_ops_traces", default=0)
Self = TypeVar("Self", bound="Trace")


class Trace:
    """Receives the calls on its tracers while it is entered. Inner traces go first."""

    level = 0  # 0 once it has ended

    def __enter__(self: Self) -> Self:
        self.level = _depth.get() + 1
        self._token = _depth.set(self.level)
        return self

    def __exit__(self, *exception: object) -> None:
        self.level = 0
        _depth.reset(self._token)

    def apply(self, op: Op, args: Sequence[Operand], attrs: Attrs, out: object = None) -> object:
        raise NotImplementedError


class Tracer:
    __slots__ = ()
    trace: Trace
    shape: Shape
    dtype: DType
    weak: type | None = None  # as in Spec


# What an operator takes, once `as_operand` has converted it.
Operand = Array | Packed | Tracer | Number | None


def innermost(name: str, values: Sequence[object]) -> Trace | None:
    """The trace that a call on these values belongs to, if any."""
    found = None
    for value in values:
        if isinstance(value, Tracer):
            if not value.trace.level:
                raise TypeError(f"{name}: a traced array was kept after its grad or jit call ended")
            if found is None or value.trace.level > found.level:
                found = value.trace
    return found
