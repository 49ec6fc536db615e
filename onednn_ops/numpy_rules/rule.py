"""The record of one NumPy function."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import numpy as np

from onednn_ops.backends.native.ufuncs import is_known
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import Dim, Size
from onednn_ops.base.spec import Shape

Function = Callable[..., Any]
NEVER = sys.maxsize
RULES: dict[Function | str, "Rule"] = {}


@dataclass(frozen=True, slots=True)
class Payoff:
    """When one call, by itself, is clearly faster in our operators: for `onednn_ops.numpy`."""

    arity: int
    # Ours runs once an operand has `least` items and `wins(always, *operands, **options)`.
    least: int
    wins: Callable[..., bool]
    names: Sequence[str] = ("out",)  # the positional parameters after the operands
    options: frozenset[str] = frozenset()  # the parameters that the translation takes
    dtypes: Sequence[type] = (np.float32,)
    # A quick first test of the arguments, where NumPy may be done at once with large operands.
    promising: Callable[[Sequence[Any]], bool] = bool
    # Below this size ml_dtypes keeps the bf16 rule, and is quickest, if all operands are bf16.
    bf16_in_numpy: int = NEVER
    # NumPy is slow at it, so that we gain even with no result to allocate.
    costly: bool = False


@dataclass(slots=True)
class Rule:
    """`function` is NumPy's, or the name of one of SciPy's ufuncs, which then needs no import."""

    function: Function | str
    # The same in our operators. It takes NumPy's own parameters, as far as we support them, and
    # may raise Refusal. Any other error is our mistake, unless NumPy raises one too.
    translation: Function | None = None
    # What it does with its first argument, if it does not simply read it.
    #   describes: reads its shape and dtype alone, and gives no array
    #   makes: gives a new array, from sizes or from another's shape and dtype
    #   converts: takes any array-like, so NumPy does not show the call to a tracer
    #   writes: changes it; the translation gives the changed array
    role: Literal["describes", "makes", "converts", "writes"] | None = None
    # Arrays have a method of its name, with the same parameters.
    method: bool = False
    # Its operands broadcast, and may be Python numbers.
    elementwise: bool = False
    # The shape of its result depends on values.
    ragged: bool = False
    # Whether it gives its argument, a view or a copy depends on strides.
    may_share: bool = False
    # It raises no error on any values.
    total: bool = False
    payoff: Payoff | None = None
    listed: bool = True  # among RULES
    _signature: inspect.Signature | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.listed:
            RULES[self.function] = self

    def translate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.translation is None:
            raise Refusal("we have no such operator")
        if type(self.function) in (np.ufunc, str):
            if kwargs:
                raise Refusal(f"we have no operator for {min(kwargs)}=")
            return self.translation(*args)
        self._signature = self._signature or inspect.signature(self.translation)
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise Refusal(f"we have no operator for these arguments: {error}") from None
        return self.translation(*args, **kwargs)


_UNKNOWN = Rule("", listed=False)


def rule_for(function: Function) -> Rule:
    """For a function that we do not know, one that refuses."""
    if rule := RULES.get(function):
        return rule
    if type(function) is np.ufunc and is_known(function):
        return RULES.get(function.__name__, _UNKNOWN)
    return _UNKNOWN


@cache
def method(name: str) -> Function:
    """Stands for a method of arrays that is not just NumPy's function of that name."""

    def call(x: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, name)(*args, **kwargs)

    call.__name__ = name
    return call


def as_array(x: Any) -> Any:
    """An array, or what stands for one."""
    if hasattr(x, "shape") and not issubclass(type(x), np.generic):
        return x
    if (array := np.asarray(x)).dtype.hasobject:
        raise Refusal("an operand is not an array of numbers")
    return array


def as_dim(n: Any) -> Dim:
    if type(n) is Size:
        return n
    if not isinstance(n, int | np.integer):
        raise Refusal(f"{type(n).__name__} is no plain integer")
    return int(n)


def as_dims(sizes: Any) -> Shape:
    """One integer or several, as a tuple."""
    return tuple(map(as_dim, sizes if isinstance(sizes, tuple | list | range) else (sizes,)))


def as_ints(axes: Any) -> tuple[int, ...]:
    return tuple(map(int, as_dims(axes)))
