"""Writes a formula as a program for the register machine of map.h."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from onednn_ops.backends.native.formula import Formula, Slot, Term, opcode
from onednn_ops.backends.native.operations import Operation, Typist
from onednn_ops.base.dtypes import F32, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.runtime.extension import ffi, lib
from onednn_ops.runtime.tensor import TYPES, Tensor

# The same operation with its operands the other way round.
_SWAPPED = {"add": "add", "multiply": "multiply", "subtract": "deduct"}


class Assembled(NamedTuple):
    inputs: list[Tensor | Slot]
    options: object  # a `map_options`


def _in_order(last: Operation, found: dict[Operation, None]) -> dict[Operation, None]:
    """Add each distinct operation, after its operands."""
    if last not in found:
        for operand in last.operands:
            _in_order(operand, found)
        found[last] = None
    return found


def _pair(operations: dict[Operation, None]) -> None:
    """Join an operation with its only reader, wherever one opcode does both."""
    readers = Counter(operand for each in operations for operand in each.operands)
    for each in [each for each in operations if len(each.operands) == 2]:
        for outer, i in (each.name, 0), (_SWAPPED.get(each.name), 1):
            inner, name = each.operands[i], f"{each.operands[i].name}_{outer}"
            code = getattr(lib, f"OP_{name.upper()}", None) if inner.name in _SWAPPED else None
            if code and readers[inner] == 1 and lib.ops_has_loop(each.type, code):
                each.name, each.operands = name, (*inner.operands, each.operands[1 - i])
                del operations[inner]
                break


def _words(item: np.generic) -> list[int]:
    return np.frombuffer(item.tobytes().ljust(16, b"\0"), np.uint64).tolist()


def _instruction(each: Operation, register: dict[Operation, int]) -> tuple[object, ...]:
    sources = (each.operands * 3)[:3]
    return (
        opcode(each.name) if sources else lib.OP_FILL,
        each.type,
        TYPES.get(sources[0].dtype, 0) if sources else 0,
        len(each.operands),
        register[each],
        [register[x] for x in sources],
        each.dtype.itemsize,
        [x.dtype.itemsize for x in sources],
        _words(each.value) if isinstance(each.value, np.generic) else each.data,
    )


def _identity(reduction: str, dtype: DType) -> np.generic:
    if reduction in ("add", "multiply"):
        return dtype.type(reduction == "multiply")
    limits = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return dtype.type(limits[reduction == "minimum"])


def assemble(term: Term, dtype: DType, reduction: str = "none") -> Assembled:
    """The program that gives the term as `dtype`, and may then reduce it by an opcode."""
    result = Typist().as_dtype(term, F32 if isinstance(term, Formula) else dtype, dtype)
    _pair(operations := _in_order(result, {}))
    inputs = {each: x for each in operations if isinstance(x := each.value, Tensor | Slot)}
    constants = [each for each in operations if isinstance(each.value, np.generic)]
    steps = [each for each in operations if each.operands]
    last_use = {operand: each for each in steps for operand in each.operands}
    register = {each: i for i, each in enumerate([*inputs, *constants])}
    count, free = len(register), list[int]()
    for each in steps:
        done = [x for x in dict.fromkeys(each.operands) if x.operands and last_use[x] is each]
        # Only our own loops may write over an operand, and only over one of the same size.
        early = [x for x in done if x.dtype.itemsize == each.dtype.itemsize and not each.data[0]]
        free += [register[x] for x in early]
        register[each], count = (free.pop(), count) if free else (count, count + 1)
        free += [register[x] for x in done if x not in early]
    if len(inputs) >= lib.MAX_OPERANDS or count > lib.REGISTERS:
        raise Refusal("the formula is too long for one pass")
    options = {
        "constants": len(constants),
        "length": len(constants) + len(steps),
        "result": register[result],
        "registers": count,
        "widest": max(each.dtype.itemsize for each in operations),
        "reduction": opcode(reduction),
        "identity": 0 if reduction == "none" else _words(_identity(reduction, dtype))[0],
        "code": [_instruction(each, register) for each in (*constants, *steps)],
    }
    return Assembled([*inputs.values()], ffi.new("map_options *", options))


# For the terms of `Fused` arrays, which keep no tensor alive.
assemble_once = lru_cache(maxsize=1024)(assemble)
