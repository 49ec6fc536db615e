"""The tracers of `jit`. Each carries the value that the plain function would have had."""

from __future__ import annotations

import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from onednn_ops.base import trees
from onednn_ops.core.tracer import Trace, Tracer
from onednn_ops.tracing.array import TracedArray

# Methods that take the parameters of NumPy's function of the same name.
LIKE_FUNCTIONS = "sum mean max min var std dot take squeeze swapaxes ravel nonzero repeat"
IN_PLACE = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
MUTATORS = {"sort", "fill", "put", "partition"}
PURE = (
    "all any argmax argmin argpartition argsort astype choose clip compress conj conjugate copy "
    "cumprod cumsum diagonal flatten prod round searchsorted view"
)


class Recorder(Trace, ABC):
    """What these tracers ask of the trace that they belong to."""

    thread: int | None
    pinned: dict[str, float]

    @abstractmethod
    def call(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], rule: Any = None
    ) -> Any: ...

    @abstractmethod
    def mutate(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None: ...

    @abstractmethod
    def fail(self, why: str) -> None: ...


class Traced(TracedArray):
    """An array or a NumPy scalar. A view has a `parent`, and is read through it."""

    __hash__ = None  # type: ignore[assignment]
    recording: Recorder

    def __init__(self, trace: Recorder, value: Any, symbol: Any = None) -> None:
        vars(self).update(recording=trace, value=value)
        self.value: Any
        self.symbol = symbol  # in the graph; a root without one or a `source` is a constant
        self.source = ""  # the guard's variable, for an argument or a captured array
        self.captured = False  # whether it is the latter
        self.version = 0  # of a root, its count of writes; of a view, the count when last read
        self.parent: Traced | None = None
        self.owner: Traced | None = None  # the last of its parents
        self.replay: Any = None  # from the parent's symbol to this one's
        self.redo: Any = None  # the same on arrays, if that needs no other traced value
        self.ragged = False  # whether its shape depends on data
        self.lent = False  # whether a plain array may share a constant's memory

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # for isinstance(x, np.ndarray)

    @property
    def trace(self) -> Any:  # type: ignore[override]
        """The name is both ndarray's method and what operators ask of a tracer."""
        both: Any = partial(np.trace, self)
        both.level, both.apply = self.recording.level, self.recording.apply
        return both

    @property
    def root(self) -> Traced:
        return self if self.owner is None else self.owner

    @property
    def is_constant(self) -> bool:
        return self.root.symbol is None and not self.root.source

    @property
    def shape(self) -> Any:  # type: ignore[override]
        if self.ragged:
            self.recording.fail("it uses a shape that depends on data")
        return np.shape(self.value)

    @property
    def dtype(self) -> Any:  # type: ignore[override]
        return np.result_type(self.value)

    @property
    def ndim(self) -> int:
        return np.ndim(self.value)

    def concrete(self, why: str) -> Any:
        if not self.is_constant:
            self.recording.fail(why)
        return self.value

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        self.root.lent = True
        return np.array(self.concrete("it needs a plain array's values"), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if self._is_outranked(args):
            return NotImplemented
        if method == "at":
            return self.recording.mutate(ufunc.at, args, kwargs)
        return self.recording.call(
            ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs
        )

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if self._is_outranked((args, kwargs)):
            return NotImplemented
        if function in (np.copyto, np.put, np.putmask, np.place, np.fill_diagonal) and args:
            return self.recording.mutate(function, args, kwargs)
        return self.recording.call(function, args, kwargs)

    def _is_outranked(self, args: Any) -> bool:
        leaves = trees.flatten(args)[0]
        return any(isinstance(x, Tracer) and not isinstance(x, Traced) for x in leaves)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self.recording.call(operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        self.recording.mutate(operator.setitem, (self, key, value), {})

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def __pow__(self, exponent: Any) -> Any:
        exponent = exponent.concrete() if type(exponent) is Number else exponent
        no_shortcuts = self.dtype.kind == "b" or type(self.value) is not np.ndarray
        if no_shortcuts and not isinstance(exponent, Tracer):
            return self.recording.call(operator.pow, (self, exponent), {})
        return super().__pow__(exponent)

    def __getattribute__(self, name: str) -> Any:
        """Code that probes, as in `getattr(x, "value", x)`, finds only what the real one has."""
        get = object.__getattribute__
        if name[:1] != "_" or name in ("__len__", "__iter__", "__getitem__"):
            ours = sys._getframe(1).f_globals.get("__name__", "").startswith("onednn_ops.")
            if not (ours or hasattr(get(self, "value"), name)):
                raise AttributeError(name)
        return get(self, name)

    def __getattr__(self, name: str) -> Any:
        """What ndarray has and we do not."""
        if name.startswith("_") and name not in ("__dlpack__", "__dlpack_device__"):
            raise AttributeError(name)
        found = getattr(self.value, name)
        if name in ("real", "imag"):
            return self.recording.call(getattr(np, name), (self,), {})
        if name in MUTATORS and type(self.value) is not np.ndarray:
            return found  # on a scalar, they change a temporary
        if name in MUTATORS:
            return lambda *args, **kwargs: self.recording.mutate(
                method(name), (self, *args), kwargs
            )
        if name == "nbytes":
            return self.size * self.dtype.itemsize
        if name not in ("itemsize", "device"):
            self.root.lent |= name not in ("item", "tolist")
            self.concrete(f"it uses an array's .{name}")
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("shape", "dtype", "strides", "flat", "real", "imag"):
            self.recording.fail(f"it sets an array's .{name}")
            setattr(self.value, name, value)
        else:
            vars(self)[name] = value

    def __copy__(self, memo: Any = None) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__

    def _for_text(self) -> Any:
        """Text may be printed or logged. Any other use of it would be frozen."""
        caller = sys._getframe(2)
        if "print" in caller.f_code.co_names or caller.f_globals.get("__name__") == "logging":
            return self.value
        return self.concrete("it turns data into text")

    def __repr__(self) -> str:
        return repr(self._for_text())

    def __str__(self) -> str:
        return str(self._for_text())

    def __format__(self, spec: str) -> str:
        return format(self.concrete("it formats a value"), spec)


class Number(Traced):
    """A Python float that varies between calls. What needs its value pins it for this trace."""

    weak = float

    def __init__(self, trace: Recorder, value: float, code: str, parts: dict[str, float]) -> None:
        super().__init__(trace, value)
        self.code, self.parts = code, parts  # for the guard: an expression, and its variables

    def concrete(self, why: str = "") -> Any:
        self.recording.pinned.update(self.parts)
        return self.value


@cache
def method(name: str) -> Callable[..., Any]:
    def call(x: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, name)(*args, **kwargs)

    call.__name__ = name
    return call


def _by_name(name: str) -> Callable[..., Any]:
    def call(self: Traced, *args: Any, **kwargs: Any) -> Any:
        if name in LIKE_FUNCTIONS.split():
            return getattr(np, name)(self, *args, **kwargs)
        return self.recording.call(method(name), (self, *args), kwargs)

    return call


def _on_value(function: Callable[..., Any], why: str) -> Callable[..., Any]:
    def call(self: Traced, *args: Any) -> Any:
        return function(self.concrete(why), *args)

    return call


def _in_place(name: str) -> Callable[..., Any]:
    def call(self: Traced, other: Any) -> Any:
        if type(self.value) is not np.ndarray or self._is_outranked(other):
            return NotImplemented  # Python then makes a new value, as it does for a scalar
        return getattr(TracedArray, name)(self, other)

    return call


def _arithmetic(name: str, sign: str | None, reflected: bool) -> Callable[..., Any]:
    function = getattr(operator, name, divmod)

    def call(self: Number, other: Any) -> Any:
        a, b = (other, self) if reflected else (self, other)
        if type(other) is not Number and isinstance(other, Tracer):
            return getattr(Traced, f"__{'r' * reflected}{name}__")(self, other)
        if not sign or not (
            type(other) in (Number, int) or (type(other) is float and other * 0 == 0)
        ):
            return function(*(x.concrete() if type(x) is Number else x for x in (a, b)))
        codes = [x.code if type(x) is Number else repr(x) for x in (a, b)]
        if sum(map(len, codes)) > 150:  # a loop could nest it without end
            return (
                function(self.concrete(), other) if a is self else function(other, self.concrete())
            )
        value = function(*(getattr(x, "value", x) for x in (a, b)))
        parts = self.parts | getattr(other, "parts", {})
        return Number(self.recording, value, f"({codes[0]} {sign} {codes[1]})", parts)

    return call


for _name in (*PURE.split(), *LIKE_FUNCTIONS.split()):
    setattr(Traced, _name, _by_name(_name))
_function: Any
for _function in (bool, int, float, complex, round, hash, operator.index, operator.contains):
    _why = "it branches on data" if _function is bool else "it turns data into a Python value"
    setattr(Traced, f"__{_function.__name__}__", _on_value(_function, _why))
for _name in ("trunc", "reduce_ex"):
    setattr(Traced, f"__{_name}__", _on_value(method(f"__{_name}__"), "it needs an array's values"))
for _name in IN_PLACE.split():
    setattr(Traced, f"__i{_name}__", _in_place(f"__i{_name}__"))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "divmod"):
    _sign = {"add": "+", "sub": "-", "mul": "*", "truediv": "/"}.get(_name)
    setattr(Number, f"__{_name}__", _arithmetic(_name, _sign, False))
    setattr(Number, f"__r{_name}__", _arithmetic(_name, _sign, True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Number, f"__{_name}__", _arithmetic(_name, None, False))
for _function in (abs, operator.pos, repr, str):
    setattr(Number, f"__{_function.__name__}__", _on_value(_function, ""))
Number.__neg__ = lambda self: self * -1  # type: ignore[method-assign]
