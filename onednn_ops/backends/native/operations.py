"""A formula as operations that the register machine has: typed, with every cast spelled out."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache

import numpy as np

from onednn_ops.backends.native.formula import Formula, Slot, Term, clamp, less, select, times
from onednn_ops.backends.native.ufuncs import find_loop
from onednn_ops.base.dtypes import BOOL, C128, F32, F64, INT32, INT64, NARROW, U8, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.runtime.extension import lib
from onednn_ops.runtime.tensor import TYPES, Tensor

_COMPARISONS = ("less", "less_equal", "equal", "not_equal")
# These give the same bits on signed and unsigned integers, which therefore share their loops.
_SIGNLESS = ("negate", "add", "subtract", "multiply", "equal", "not_equal")
_TWINS: dict[DType, DType] = {np.dtype("i1"): U8, np.dtype("u4"): INT32, np.dtype("u8"): INT64}


def _sigmoid(x: Term) -> Term:
    small = Formula("exp", Formula("negate", Formula("abs", x)))
    return Formula("divide", select(less(x, 0), small, 1), Formula("add", small, 1))


# For the dtypes in which an opcode has no loop.
_EXPANSIONS: dict[str | np.ufunc, Callable[..., Term]] = {
    "sigmoid": _sigmoid,
    "relu": lambda x: Formula("maximum", x, 0),
    "leaky_relu": lambda x, slope: select(less(0.0, x), x, times(x, slope)),
    "hard_swish": lambda x, offset, slope: times(
        x, clamp(times(Formula("add", x, offset), slope), 0.0, 1.0)
    ),
}


class Operation:
    """With no operands it is an input or a constant, and `value` is that."""

    __slots__ = ("data", "dtype", "name", "operands", "type", "value")

    def __init__(self, name: str, dtype: DType, *operands: Operation, type: int = 0) -> None:
        self.name, self.dtype, self.operands, self.type = name, dtype, operands, type
        self.value: Tensor | Slot | np.generic | None = None
        self.data = 0, 0


@cache
def loop_type(name: str | np.ufunc, dtype: DType) -> int | None:
    """The type under which loops.h has this opcode for the dtype, if it has."""
    if not isinstance(name, str):
        return None
    signless = name in _SIGNLESS or name.startswith("bitwise_")
    kind = TYPES.get(_TWINS.get(dtype, dtype) if signless else dtype)
    code = getattr(lib, f"OP_{name.upper()}", None)
    return kind if kind is not None and code is not None and lib.ops_has_loop(kind, code) else None


def as_item(number: object, dtype: DType) -> np.generic:
    """A Python number takes the dtype as it would in NumPy, and a NumPy scalar is cast."""
    try:
        with np.errstate(all="ignore"):
            item = np.array(number, dtype) if isinstance(number, int) else np.array(number)
            return item.astype(dtype).flat[0]
    except OverflowError:
        raise Refusal(f"{number} is out of range for {dtype}") from None


class Typist:
    """Translates the terms of one formula. Those that it meets again are shared."""

    def __init__(self) -> None:
        self._done: dict[Hashable, Operation] = {}

    def as_dtype(self, term: Term, working: DType, dtype: DType) -> Operation:
        if isinstance(term, Formula | Tensor | Slot):
            return self._cast(self.own(term, working), dtype)
        return self._leaf(as_item(as_item(term, working), dtype))

    def own(self, term: Term, working: DType) -> Operation:
        """The term in whichever dtype it comes."""
        if isinstance(term, Tensor | Slot):
            return self._leaf(term)
        if not isinstance(term, Formula):
            return self._leaf(term if isinstance(term, np.generic) else as_item(term, working))
        key = term, working if term.dtype is None else None
        if key not in self._done:
            self._done[key] = self._formula(term, working)
        return self._done[key]

    def _leaf(self, value: Tensor | Slot | np.generic) -> Operation:
        if value.dtype.itemsize not in (1, 2, 4, 8, 16) or not value.dtype.isnative:
            raise Refusal(f"no kernel reads {value.dtype}")
        key = (value.tobytes(), value.dtype) if isinstance(value, np.generic) else value
        if key not in self._done:
            self._done[key] = Operation("leaf", value.dtype)
            self._done[key].value = value
        return self._done[key]

    def _cast(self, x: Operation, dtype: DType) -> Operation:
        if x.dtype == dtype:
            return x
        if isinstance(x.value, np.generic):
            return self._leaf(as_item(x.value, dtype))
        unsigned = x.dtype.kind in "fV" and dtype.kind == "u" and dtype.itemsize > 2
        twice = x.dtype == F64 and dtype in NARROW  # by way of fp32 it would be rounded twice
        if unsigned or twice or x.dtype == C128 or x.dtype not in TYPES or dtype not in TYPES:
            raise Refusal(f"no kernel casts {x.dtype} to {dtype}")
        if (x.dtype in NARROW or dtype in NARROW) and F32 not in (x.dtype, dtype):
            x = self._cast(x, F32)
        x = self._cast(x, F64) if dtype == C128 else x
        return self._done.setdefault((x, dtype), Operation("cast", dtype, x, type=TYPES[dtype]))

    def _formula(self, term: Formula, working: DType) -> Operation:
        name, operands = term.name, term.operands
        if term.working is not None and term.dtype is not None:
            return self.as_dtype(operands[0], term.working, term.dtype)
        if name == "select":
            choices = [self.as_dtype(x, working, working) for x in operands[1:]]
            if getattr(operands[0], "weak", None) not in (None, bool):
                raise Refusal(f"a Python number as a condition may not survive a cast to {working}")
            condition = self.own(operands[0], BOOL if np.isscalar(operands[0]) else working)
            return Operation("select", working, self._cast(condition, BOOL), *choices)
        if isinstance(name, str) and (kind := loop_type(name, working)) is not None:
            typed = [self.as_dtype(x, working, working) for x in operands]
            return Operation(name, BOOL if name in _COMPARISONS else working, *typed, type=kind)
        if name in _EXPANSIONS and working.kind != "c":
            return self.own(_EXPANSIONS[name](*operands), working)
        loop = find_loop(name, working)
        typed = [self.as_dtype(x, working, loop.operand) for x in operands]
        exponent = typed[-1].value if name in ("power", np.power) and working.kind == "i" else 0
        if not isinstance(exponent, int | np.integer) or exponent < 0:
            raise Refusal("only NumPy can raise the error for a negative power of an integer")
        made = Operation("ufunc", loop.result, *typed)
        made.data = loop.data
        return made
