"""Stand-ins for NumPy's functions, which choose between NumPy and our operators."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import BF16, F32, SCALARS, Array, bfloat16, rounds_to_bf16
from onednn_ops.base.errors import Refusal
from onednn_ops.base.settings import current
from onednn_ops.core.op import Op
from onednn_ops.tracing import rules

ndarray, float32 = np.ndarray, np.float32
# bf16 is slow in NumPy, so our kernels are ahead sooner.
LEAST_BF16 = 1 << 15
PLAIN = SCALARS | {str, tuple, type(None)}
QUIET = {"ignore", "warn"}


class Accelerated:
    """Passes for `function`: equal to it, an instance of its class, and with its attributes.

    Ours runs once an operand of a type in `floats` has `least` items and `wins(*operands,
    **options)`. `names` are the positional parameters after the `arity` operands, and `options`
    those that the rule takes. A function that `accumulates` does so in bf16 if left to NumPy.
    """

    def __init__(
        self,
        function: Any,
        arity: int,
        least: int,
        wins: Callable[..., bool],
        names: Sequence[str] = ("out",),
        options: Sequence[str] = (),
        floats: Sequence[type] = (float32,),
        accumulates: bool = False,
    ) -> None:
        self._numpy, self._arity, self._least, self._wins = function, arity, least, wins
        self._names, self._options, self._floats = names, frozenset(options), floats
        self._accumulates, self._is_ufunc = accumulates, isinstance(function, np.ufunc)
        functools.update_wrapper(self, function, updated=())
        self.__module__, self.__qualname__ = "onednn_ops.numpy", function.__name__
        with contextlib.suppress(ValueError):  # older NumPy has none for functions written in C
            self.__signature__ = inspect.signature(function)
        if self._is_ufunc:  # __getattr__ would add a microsecond to each call
            for method in ("reduce", "accumulate", "reduceat", "outer", "at"):
                setattr(self, method, getattr(function, method))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for x in args or kwargs.values():
            if type(x) is ndarray:
                kind = x.dtype.type
                if kind is bfloat16:
                    return self._with_bf16(args, kwargs)
                if x.size >= self._least and kind in self._floats:
                    return self._with_floats(args, kwargs)
            elif type(x) is bfloat16:
                return self._with_bf16(args, kwargs)
        if current().device != "auto":
            return self._with_floats(args, kwargs)
        return self._numpy(*args, **kwargs)

    def _with_floats(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        for x in args:
            if type(x) is bfloat16 or (type(x) is ndarray and x.dtype.type is bfloat16):
                return self._with_bf16(args, kwargs)
        result = self._by_rule(args, kwargs, False)
        return self._numpy(*args, **kwargs) if result is None else result

    def _with_bf16(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        large, alike = current().device != "auto", True
        for x in args[: self._arity]:
            if type(x) is ndarray:
                large = large or x.size >= LEAST_BF16
                alike = alike and x.dtype.type is bfloat16
            else:
                alike = False
        if large and (result := self._by_rule(args, kwargs, True)) is not None:
            return result
        if alike and not self._accumulates:  # ml_dtypes rounds a single operation once, as we do
            return self._numpy(*args, **kwargs)
        return self._widely(args, kwargs)

    def _named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """The arguments after the operands, by name; None if they do not fit the parameters."""
        named = dict(zip(self._names, args[self._arity :], strict=False), **kwargs)
        return named if len(named) == len(args) - self._arity + len(kwargs) else None

    def _by_rule(self, args: Sequence[Any], kwargs: dict[str, Any], narrow: bool) -> Any:
        """Our result, or None if the call is NumPy's."""
        operands, device = args[: self._arity], current().device
        named = self._named(args, kwargs) if kwargs or len(args) != self._arity else {}
        if named is None or device == "numpy":
            return None
        out = named.pop("out", None)
        if "dtype" in self._names and named.get("dtype") is None:
            named.pop("dtype", None)
        if not named.keys() <= self._options or not _are_plain(operands, self._floats):
            return None
        if not self._wins(narrow or device != "auto", *operands, **named):
            return None
        if not QUIET.issuperset(np.geterr().values()):  # only NumPy can raise on overflow
            return None
        try:
            if out is not None:
                return self._into(out, operands) if self._is_ufunc else None
            if self._is_ufunc:
                result = rules.call_ufunc(self._numpy, "__call__", operands, {})
            else:
                result = rules.FUNCTIONS[self._numpy](*operands, **named)
        except Refusal:
            return None
        if result.ndim > 1:
            return self._in_numpys_order(result, operands, named)
        return result if result.ndim or self._numpy is np.tensordot else result[()]

    def _into(self, out: Any, operands: Sequence[Any]) -> Any:
        """Only where the kernel writes straight into `out`: a copy would cost what we gain."""
        op, arrays = rules.UFUNCS[self._numpy.__name__], [x for x in operands if type(x) is ndarray]
        if type(op) is not Op or not op.formula or type(out) is not ndarray:
            return None
        if out.shape != np.broadcast(*operands).shape or not out.flags.carray:
            return None
        for x in arrays:
            apart = x is out or not np.may_share_memory(x, out)
            if x.dtype != out.dtype or not x.flags.c_contiguous or not apart:
                return None
        return op(*operands, out=out)

    def _in_numpys_order(self, result: Array, operands: Sequence[Any], named: Any) -> Array:
        """NumPy shows the memory order that it would choose on a corner of each operand."""
        ordered = all(type(x) is not ndarray or x.flags.c_contiguous for x in operands)
        if self._numpy is np.ascontiguousarray:
            return result
        if ordered and result.flags.c_contiguous and self._numpy not in (np.einsum, np.cross):
            return result
        corners = [x[(slice(3),) * x.ndim] if type(x) is ndarray else x for x in operands]
        options = {name: value for name, value in named.items() if name != "ddof"}
        with np.errstate(all="ignore"):
            function = self._numpy if self._numpy is not np.einsum else self._widely_called
            strides = function(*corners, **options).strides
        axes = sorted(range(result.ndim), key=lambda axis: -strides[axis])
        if result.transpose(axes).flags.c_contiguous:
            return result
        dense = rules.FUNCTIONS[np.ascontiguousarray](result.transpose(axes))
        return dense.transpose(np.argsort(axes))

    def _widely_called(self, *args: Any, **kwargs: Any) -> Any:
        return self._widely(args, kwargs)

    def _widely(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The bf16 rule round NumPy's own function: widen, compute, and round once."""
        out, wide, dtypes = None, [], []
        if kwargs or len(args) > self._arity:
            named = dict(zip(self._names, args[self._arity :], strict=False), **kwargs)
            out = named.get("out")
            out = out[0] if self._is_ufunc and type(out) is tuple and len(out) == 1 else out
            if named.get("dtype") is not None or (self._is_ufunc and named.keys() - {"out"}):
                return self._numpy(*args, **kwargs)
            if out is not None and type(out) is not ndarray:
                return self._numpy(*args, **kwargs)
        for x in args:
            if type(x) is ndarray or isinstance(x, np.generic):
                dtypes.append(x.dtype)
                x = x.astype(F32) if x.dtype.type is bfloat16 else x
            elif type(x) not in PLAIN and type(x) is not list:
                return self._numpy(*args, **kwargs)
            wide.append(x)
        if kwargs:
            given = [x for name, x in kwargs.items() if name != "out" and type(x) is ndarray]
            dtypes += [x.dtype for x in given]
            kwargs = {name: _widened(x) for name, x in kwargs.items()}
            if out is not None and "out" in kwargs:
                kwargs["out"] = _widened(out)
        result = self._numpy(*wide, **kwargs)
        if out is not None:
            if result is not out:
                np.copyto(out, result, casting="unsafe")
            return out
        narrow = getattr(result, "dtype", None) == F32 and rounds_to_bf16(dtypes)
        return result.astype(BF16) if narrow else result

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_numpy"], name)

    def __dir__(self) -> list[str]:
        return dir(self._numpy)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._numpy)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._numpy

    def __hash__(self) -> int:
        return hash(self._numpy)

    def __reduce__(self) -> str:
        return self._numpy.__name__

    def __repr__(self) -> str:
        return repr(self._numpy)


def _widened(x: Any) -> Any:
    return x.astype(F32) if type(x) is ndarray and x.dtype.type is bfloat16 else x


def _are_plain(operands: Sequence[Any], floats: Sequence[type]) -> bool:
    """Whether these are numbers and ordinary arrays of the types that our kernels read."""
    arrays = False
    for x in operands:
        if type(x) is ndarray:
            kind = x.dtype.type
            if not (kind in floats or kind is bfloat16 or kind is np.bool_):
                return False
            if not (x.size and x.ndim and x.dtype.isnative and x.flags.aligned):
                return False
            arrays = arrays or kind is not np.bool_
        elif type(x) not in (float, int, str, float32, bfloat16, type(None)):
            return False
    return arrays
