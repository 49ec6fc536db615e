"""Stand-ins for arrays, through which gradients and graphs see the operators that are called."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from onednn_ops.core.op import Op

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

    def apply(self, op: Op, args: Sequence[Any], attrs: dict[str, Any], out: Any = None) -> Any:
        raise NotImplementedError


class Tracer:
    __slots__ = ()
    trace: Trace
    weak: type | None = None  # as in Spec


def innermost(name: str, values: Sequence[Any]) -> Trace | None:
    """The trace that a call on these values belongs to, if any."""
    found = None
    for value in values:
        if isinstance(value, Tracer):
            if not value.trace.level:
                raise TypeError(f"{name}: a traced array was kept after its grad or jit call ended")
            if found is None or value.trace.level > found.level:
                found = value.trace
    return found
