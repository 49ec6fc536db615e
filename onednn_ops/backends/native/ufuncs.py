"""NumPy's own inner loops, which the register machine calls for what it has no opcode for."""

import sys
from functools import cache
from typing import NamedTuple

import numpy as np

from onednn_ops.base.dtypes import DType
from onednn_ops.base.errors import Refusal
from onednn_ops.runtime.extension import ffi, lib

_NUMBERS = frozenset(np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?")
_UFUNCS = {"negate": "negative", "abs": "absolute"}


class Loop(NamedTuple):
    operand: DType
    result: DType
    data: tuple[int, int]  # as in `instruction`


def is_known(ufunc: np.ufunc) -> bool:
    """Whether it is NumPy's or SciPy's, whose loops need no GIL and keep no state."""
    homes = (np, np._core.umath, sys.modules.get("scipy.special"))  # type: ignore[attr-defined]
    return any(getattr(home, ufunc.__name__, None) is ufunc for home in homes)


def as_operation(ufunc: np.ufunc) -> str | np.ufunc:
    """The name of a ufunc that may have an opcode of our own."""
    name = ufunc.__name__
    shared = name in ("rint", "floor", "ceil", "bitwise_and", "bitwise_or", "bitwise_xor")
    return name if shared and is_known(ufunc) else ufunc


@cache
def find_loop(operation: str | np.ufunc, dtype: DType) -> Loop:
    """The loop that NumPy would run on operands that all have this dtype."""
    name = operation if isinstance(operation, str) else operation.__name__
    ufunc = getattr(np, _UFUNCS.get(name, name), None) if operation is name else operation
    if isinstance(ufunc, np.ufunc) and is_known(ufunc) and ufunc.nout == 1 and ufunc.nin <= 3:
        loops = [types[: ufunc.nin] for types in ufunc.types]
        mixed = any(len({*each} - {*"qQ"}) > 1 for each in loops if _NUMBERS.issuperset(each))
        try:
            *operands, result = ufunc.resolve_dtypes((*[dtype] * ufunc.nin, None))
            index = ufunc.types.index(f"{operands[0].char * ufunc.nin}->{result.char}")
        except (TypeError, ValueError):
            pass
        else:
            found = ffi.new("uint64_t[2]")
            if not mixed and lib.ops_ufunc_loop(id(ufunc), index, found):
                return Loop(operands[0], result, (found[0], found[1]))
    raise Refusal(f"{name} has no kernel for {dtype}")
