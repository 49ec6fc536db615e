"""The tracers of `jit`. They have no public attribute that an array lacks, for code that probes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from onednn_ops.base import trees
from onednn_ops.core.tracer import Tracer
from onednn_ops.jitting.cells import Cell, Recorder
from onednn_ops.jitting.numbers import Number, map_slice, of_size, pinned
from onednn_ops.numpy_rules import RULES
from onednn_ops.numpy_rules.rule import Function, method


class Traced(Tracer, np.lib.mixins.NDArrayOperatorsMixin):
    """One of NumPy's scalars; and all that an array has in common with one."""

    __slots__ = ("_cell", "_recording")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, recording: Recorder, cell: Cell) -> None:
        self._recording, self._cell = recording, cell

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._cell.value)  # for isinstance(x, np.ndarray)

    @property
    def trace(self) -> Any:  # type: ignore[override]
        """The name is both ndarray's method and what operators ask of a tracer."""
        both: Any = partial(np.trace, self)
        both.level, both.apply = self._recording.level, self._recording.apply
        return both

    @property
    def shape(self) -> Any:  # type: ignore[override]
        if (cell := self._cell).ragged:
            self._recording.fail("it uses a shape that depends on data")
        if cell.dims:
            return tuple(of_size(self._recording, n) for n in cell.dims)
        return cell.value.shape

    dtype = property(lambda self: self._cell.value.dtype)
    ndim = property(lambda self: self._cell.value.ndim)
    itemsize = property(lambda self: self._cell.value.itemsize)
    size = property(lambda self: math.prod(self.shape))
    nbytes = property(lambda self: self.size * self.itemsize)
    T, mT = property(np.transpose), property(np.matrix_transpose)
    real, imag = property(np.real), property(np.imag)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        self._cell.root.lent = True
        return np.array(concrete(self, "it needs a plain array's values"), dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._recording.call(function, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._recording.call(function, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._recording.call(operator.getitem, (self, key), {})

    def __pow__(self, exponent: Any) -> Any:
        exponent, value = pinned(exponent), self._cell.value
        if not isinstance(exponent, Tracer) and value.dtype.kind in "bc":
            return self._recording.call(operator.pow, (self, exponent), {})
        root = type(exponent) is float and exponent == 0.5 and value.dtype.kind in "fV"
        if root and type(value) is not np.ndarray:  # which differs at -inf
            return self._recording.call(operator.pow, (self, exponent), {})
        return np.sqrt(self) if root else np.power(self, exponent)

    def __getattr__(self, name: str) -> Any:
        """What the array has and we do not."""
        if name.startswith("_") and name not in ("__dlpack__", "__dlpack_device__"):
            raise AttributeError(name)
        found = getattr(self._cell.value, name)
        if (rule := RULES.get(method(name))) is not None:
            lost = rule.role == "writes" and type(self) is Traced  # a scalar changes a temporary
            return found if lost else partial(_method(method(name)), self)
        if name != "device":
            self._cell.root.lent |= name not in ("item", "tolist")
            concrete(self, f"it uses an array's .{name}")
        return found

    def __copy__(self, memo: Any = None) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__


class TracedNd(Traced):
    __slots__ = ()

    def __len__(self) -> int:
        return int(length(self))

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._recording.call(operator.setitem, (self, key, value), {})


def tracer(recording: Recorder, cell: Cell) -> Traced:
    return (TracedNd if type(cell.value) is np.ndarray else Traced)(recording, cell)


def length(x: Any) -> Any:
    """len(x), which Python itself would insist on being a plain integer."""
    if type(x) is not TracedNd:
        return len(x)
    return x.shape[0] if x.ndim else len(x._cell.value)


def concrete(x: Traced, why: str) -> Any:
    if not x._cell.is_constant:
        x._recording.fail(why)
    return x._cell.value


def plain(x: Any) -> Any:
    """The value that the plain function would have had."""
    if (kind := type(x)) is TracedNd or kind is Traced:
        return x._cell.value
    return x._value if kind is Number else map_slice(plain, x) if kind is slice else x


def snapshot(tree: Any) -> Any:
    """The values that its tracers have now."""
    return trees.map_leaves(lambda x: plain(x).copy() if type(x) is TracedNd else plain(x), tree)


def _on_value(function: Function, why: str) -> Callable[..., Any]:
    return lambda self, *args: function(concrete(self, why), *args)


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    """As NumPy's mixin has it, but sooner than through `__array_ufunc__`."""

    def call(self: Traced, other: Any) -> Any:
        if getattr(type(other), "__array_ufunc__", call) is None:
            return NotImplemented
        return self._recording.call(ufunc, (other, self) if reflected else (self, other), {})

    return call


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda self, other: self._recording.call(ufunc, (self, other), {"out": (self,)})


def _method(function: Function) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self._recording.call(function, (self, *args), kwargs)


for _rule in RULES.values():
    if _rule.method and callable(_rule.function):
        setattr(Traced, _rule.function.__name__, _method(_rule.function))
for _name, _ufunc in {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "matmul": np.matmul, "pow": np.power},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
}.items():
    if _name != "pow":
        setattr(Traced, f"__{_name}__", _operator(_ufunc))
    setattr(Traced, f"__r{_name}__", _operator(_ufunc, reflected=True))
    # Python makes a new value where it gets NotImplemented, as it does for a scalar.
    setattr(Traced, f"__i{_name}__", lambda self, other: NotImplemented)
    setattr(TracedNd, f"__i{_name}__", _in_place(_ufunc))
_NEEDS: dict[str, Sequence[Function]] = {
    "it branches on data": [bool],
    "it turns data into text": [str, repr, format],
    "it turns data into a Python value": [
        *(int, float, complex, round, hash, math.trunc, operator.index, operator.contains)
    ],
}
for _why, _functions in _NEEDS.items():
    for _function in _functions:
        setattr(Traced, f"__{_function.__name__}__", _on_value(_function, _why))
Traced.__reduce_ex__ = _on_value(method("__reduce_ex__"), "it needs an array's values")  # type: ignore[method-assign]
