"""Python numbers that change from call to call, and the sizes of arrays that do."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from onednn_ops.base.sizes import Dim, Size, simplest
from onednn_ops.core.tracer import Tracer
from onednn_ops.jitting.cells import Recorder

_LONGEST_CODE = 200  # a loop could nest it without end


class Number(Tracer):
    """The guard works it out from its `code`. What needs its value pins it, for this trace.

    An integer is also a symbolic size, so that it can be an offset or a length.
    """

    __slots__ = ("_code", "_dim", "_parts", "_value", "trace")
    trace: Recorder

    def __init__(
        self, trace: Recorder, value: Any, code: str, parts: frozenset[str], dim: Dim | None = None
    ) -> None:
        self.trace, self._value, self._code, self._parts, self._dim = trace, value, code, parts, dim

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)  # for isinstance(n, int)

    @property
    def weak(self) -> type | None:  # type: ignore[override]
        return None if isinstance(self._value, np.generic) else type(self._value)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._value, "missing" if name.startswith("_") else name)
        return found if name in ("dtype", "shape", "ndim") else getattr(pinned(self), name)

    def __hash__(self) -> int:
        self.trace.fail("it hashes a number that changes")  # a cache would keep the stand-in
        return hash(self._value)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self.__array_function__(function, (), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(isinstance(x, Tracer) and type(x) is not Number for x in args):
            return NotImplemented
        return self.trace.call(function, args, kwargs)


def of_size(trace: Recorder, n: Dim) -> Any:
    if not isinstance(n := simplest(n), Size):
        return n
    return Number(trace, n.hint, trace.guard.code_of(n), frozenset(), n)


def code_of(x: Number) -> str:
    x.trace.used |= x._parts
    return x._code


def pinned(x: Any) -> Any:
    """The value of a number, which every call of this trace must then have."""
    if type(x) is not Number:
        return x
    if x._dim is None:
        x.trace.guard.require_same(code_of(x), x._value)
    else:
        int(as_size(x))
    return x._value


def map_slice(function: Callable[[Any], Any], x: slice) -> slice:
    return slice(function(x.start), function(x.stop), function(x.step))


def as_size(x: Any) -> Any:
    """An integer as a symbolic size, in a slice too. Any other number is pinned."""
    if type(x) is slice:
        return map_slice(as_size, x)
    if type(x) is not Number or x._dim is None:
        return pinned(x)
    code_of(x)
    return simplest(x._dim)


def _dim_of(x: Any) -> Dim | None:
    """None unless it is an integer whose arithmetic is a size's."""
    value = x._value if type(x) is Number else x
    if type(value) not in (int, np.int64):
        return None
    return x._dim if type(x) is Number else int(x)


def _operator(name: str, sign: str, reflected: bool) -> Callable[..., Any]:
    function = getattr(operator, name)

    def call(self: Number, other: Any) -> Any:
        trace, pair = self.trace, (other, self) if reflected else (self, other)
        if type(other) is not Number and isinstance(other, Tracer | np.ndarray):
            return NotImplemented  # the array's own method follows
        if type(other) is not Number and not isinstance(other, int | float | np.number):
            return function(*map(pinned, pair))
        value = function(*(x._value if type(x) is Number else x for x in pair))
        parts = frozenset[str]().union(*(x._parts for x in pair if type(x) is Number))
        codes = [x._code if type(x) is Number else trace.guard.constant(x) for x in pair]
        code, dim = f"({codes[0]} {sign} {codes[1]})", None
        if None not in (dims := [*map(_dim_of, pair)]) and name not in ("truediv", "pow"):
            dim = function(*dims) if dims[1] or name not in ("floordiv", "mod") else None
        if isinstance(value, bool | np.bool_):
            trace.used |= parts
            if dim is None:
                trace.guard.require(f"{code} == {bool(value)}")
            return value
        if name == "pow":
            trace.guard.require(f"type({code}) is {trace.guard.constant(type(value))}")
        code = trace.guard.code_of(dim) if dim is not None and type(value) is int else code
        number = Number(trace, value, code, parts, dim)
        return pinned(number) if isinstance(dim, int) or len(code) > _LONGEST_CODE else number

    return call


def _on_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(pinned(self), *map(pinned, args), **kwargs)


_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"}
for _name, _sign in (_ARITHMETIC | {"pow": "**"}).items():
    setattr(Number, f"__{_name}__", _operator(_name, _sign, False))
    setattr(Number, f"__r{_name}__", _operator(_name, _sign, True))
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    setattr(Number, f"__{_name}__", _operator(_name, _sign, False))
_function: Any
for _function in (
    *(int, float, complex, abs, round, repr, str, format, math.trunc, math.floor, math.ceil),
    *(operator.index, operator.pos, operator.invert),
):
    setattr(Number, f"__{_function.__name__}__", _on_value(_function))
_BITWISE = operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift
for _function in *_BITWISE, divmod:
    _name = _function.__name__.rstrip("_")
    setattr(Number, f"__{_name}__", _on_value(_function))
    setattr(Number, f"__r{_name}__", _on_value(lambda b, a, f=_function: f(a, b)))
for _name, _function in {
    "__neg__": lambda self: self * -1,
    "__bool__": lambda self: bool(self != 0),
    "__array__": _on_value(np.asarray),
    "__copy__": lambda self: self,
    "__deepcopy__": lambda self, memo: self,
    "__reduce_ex__": _on_value(lambda value, protocol: (type(value), (value,))),
}.items():
    setattr(Number, _name, _function)
