"""What a trace knows of each array, and what its tracers ask of it."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from onednn_ops.base.dtypes import BF16, Array
from onednn_ops.base.spec import Shape
from onednn_ops.core.tracer import Trace
from onednn_ops.jitting.guard import Guard
from onednn_ops.numpy_rules.rule import Function
from onednn_ops.ops.views import Key


class GaveUp(BaseException):
    """Ends a trace. No `except Exception` in the traced function may hide it."""


class Recorder(Trace, ABC):
    guard: Guard
    used: set[str]  # the guard's variables for the changing numbers that anything depends on

    @abstractmethod
    def call(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...

    @abstractmethod
    def fail(self, why: str) -> None:
        """Raises GaveUp, unless the trace has ended or is another thread's."""


def is_array(x: Any) -> bool:
    """Whether it is a plain array of numbers, or one of NumPy's scalars."""
    plain = type(x) is np.ndarray or issubclass(type(x), np.generic)
    return plain and (x.dtype.kind in "biufc" or x.dtype == BF16) and x.dtype.isnative


class Cell:
    """An array or a NumPy scalar. A view has a `parent`, and is read through it."""

    value: Any  # as the plain function would have had it
    symbol: Any  # in the graph; a root without one or a `source` is a constant
    dims: Shape | None = None  # its shape, if that has symbols
    source = ""  # the guard's variable, for an argument or a captured array
    captured = False  # whether it is the latter
    version = 0  # of a root, its count of writes; of a view, the count when it was last read
    ragged = False  # whether its shape depends on data
    lent = False  # whether a plain array may share a constant's memory
    blank = False  # whether it is a constant whose values were never set
    frozen: tuple[int, Array] | None = None  # a constant's values at some version
    views: list[weakref.ref[Cell]] | None = None  # kept until the caller's array is first written

    parent: Cell | None = None
    owner: Cell | None = None  # the last of its parents
    key: Key | None = None  # for parent[key]
    replay: Callable[[Any], Any] | None = None  # or else from the parent's symbol to this one's
    redo: Callable[[Array], Array] | None = None  # and the same on arrays, if that can be done
    slack: Shape = ()  # where these are 0, a slice of changing length is a whole axis

    def __init__(self, value: Any, symbol: Any = None) -> None:
        self.value, self.symbol = value, symbol

    @property
    def root(self) -> Cell:
        return self.owner or self

    @property
    def is_constant(self) -> bool:
        root = self.owner or self
        return root.symbol is None and not root.source

    def become_view(self, parent: Cell) -> None:
        self.parent, self.owner = parent, (root := parent.owner or parent)
        self.version, self.slack = root.version, parent.slack
        if root.views is not None:
            root.views.append(weakref.ref(self))

    def detach(self) -> None:
        """Move the caller's array and its views to memory of our own, for writing to."""
        low, high = byte_bounds(self.value)
        memory, given = np.empty(high - low, np.uint8), self.value
        for cell in filter(None, (self, *(view() for view in self.views or ()))):
            if (x := cell.value).size:
                offset = x.__array_interface__["data"][0] - low
                cell.value = np.ndarray(x.shape, x.dtype, memory, offset, x.strides)
                cell.value.flags.writeable = x.flags.writeable
        self.value[...], self.views = given, None

    def freeze(self) -> Array:
        """A constant's values as they are now. One that only repeats is kept once."""
        if not self.frozen or self.frozen[0] != self.root.version or self.root.lent:
            self.frozen = self.root.version, compact(self.value)
        return self.frozen[1]


def compact(x: Array) -> Array:
    if x.size > 1 and x.itemsize <= 8:
        bits = x.view(f"u{x.itemsize}")
        if bits.flat[0] == bits.flat[-1] and (bits == bits.flat[0]).all():
            return np.broadcast_to(x.flat[0], x.shape)
    return x.copy()
