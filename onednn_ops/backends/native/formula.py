"""Elementwise formulas, for the register machine of map.h."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onednn_ops.base.dtypes import DType
from onednn_ops.base.spec import Shape, Spec
from onednn_ops.runtime.extension import lib
from onednn_ops.runtime.tensor import Tensor


class Formula:
    """An opcode or a ufunc, by its name or itself, applied to terms.

    It is computed in the dtype of the nearest `within` round it, or else in fp32, and its operands
    are cast to that.
    """

    __slots__ = ("dtype", "name", "operands", "working")

    def __init__(self, name: str | np.ufunc, *operands: Term) -> None:
        self.name, self.operands = name, operands
        self.working: DType | None = None  # these two belong to `within`
        self.dtype: DType | None = None


class Slot(NamedTuple):
    """Stands for one of the inputs of a `Fused`."""

    place: int
    dtype: DType


Term = Formula | Tensor | Slot | np.generic | complex | float | int


class Fused(Spec):
    """An array that is yet to be computed, by the step that reads it.

    Its term has slots and no tensors, so that one translation serves every trip of a loop.
    """

    __slots__ = ("inputs", "term")

    def __init__(self, shape: Shape, dtype: DType, term: Term, inputs: Sequence[Tensor]) -> None:
        self.shape, self.dtype, self.weak = shape, dtype, None
        self.term, self.inputs = term, inputs


def within(working: DType, term: Term, dtype: DType | None = None) -> Formula:
    """The term, computed in the `working` dtype, and then cast to that or to `dtype`."""
    typed = Formula("within", term)
    typed.working, typed.dtype = working, working if dtype is None else dtype
    return typed


def opcode(name: str) -> int:
    return getattr(lib, f"OP_{name.upper()}")


def select(condition: Term, yes: Term, no: Term) -> Formula:
    return Formula("select", condition, yes, no)


def less(a: Term, b: Term) -> Formula:
    return Formula("less", a, b)


def times(a: Term, b: Term) -> Formula:
    return Formula("multiply", a, b)


def clamp(x: Term, low: Term, high: Term) -> Formula:
    return Formula("minimum", Formula("maximum", x, low), high)


def unless_between(x: Term, bounds: tuple[float, float], outside: Term, inside: Term) -> Formula:
    """NaN is between no bounds."""
    return select(
        Formula("less_equal", x, bounds[1]), select(less(x, bounds[0]), outside, inside), outside
    )
