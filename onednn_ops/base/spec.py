"""What is known of an array without its values, and arithmetic on shapes and axes."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from onednn_ops.base.cache import remembered
from onednn_ops.base.dtypes import SCALARS, DType, widened
from onednn_ops.base.sizes import Dim

Shape = tuple[Dim, ...]
Ints = tuple[int, ...]  # axes, and sizes that are never symbolic


class Spec:
    """A shape and a dtype. `weak` is the type of the Python number that it stands for, if any."""

    __slots__ = ("dtype", "shape", "weak")

    def __init__(self, shape: Shape, dtype: DType, weak: type | None = None) -> None:
        self.shape, self.dtype, self.weak = shape, dtype, weak

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def spec_of(value: Any) -> Any:
    """The spec of an array or a Python number; None for an operand that was left out."""
    if type(value) in SCALARS:
        return Spec((), np.dtype(type(value)), type(value))
    return None if value is None else Spec(value.shape, value.dtype, getattr(value, "weak", None))


def arithmetic_dtype(specs: Iterable[Spec | None]) -> DType:
    """The dtype in which NumPy, with bf16 widened, would combine these operands."""
    return _combined(*[(s.weak, s.dtype) for s in specs if s])


def all_integers(*specs: Spec | None) -> bool:
    """Booleans count, and so do Python's integers, however they are held."""
    return all(s.weak in (int, bool) if s.weak else s.dtype.kind in "biu" for s in specs if s)


@remembered
def _combined(*kinds: tuple[type | None, DType]) -> DType:
    return np.result_type(*(weak(1) if weak else widened(dtype) for weak, dtype in kinds))


@remembered
def broadcast_shapes(*shapes: Shape) -> Shape:
    """numpy.broadcast_shapes, at a fraction of its cost and for any rank."""
    result = [*max(shapes, key=len)]
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                listed = " ".join(map(str, shapes))
                raise ValueError(f"operands could not be broadcast together with shapes {listed}")
    return tuple(result)


@dataclass(frozen=True)
class Trailing:
    """Every axis from `start` on, for graphs that are built before ranks are known."""

    start: int


Axes = int | tuple[int, ...] | Trailing | None


def as_axes(name: str, axis: Any) -> Axes:
    """A user's axis argument in a form fit for a cache key, where 1.0 would pass for 1."""
    if axis is None or type(axis) is int:
        return axis
    items = axis if isinstance(axis, tuple) else (axis,)
    if not all(hasattr(item, "__index__") and not isinstance(item, bool) for item in items):
        raise TypeError(f"{name}: axis must be an integer or a tuple of integers, got {axis!r}")
    return tuple(map(operator.index, items)) if items is axis else operator.index(axis)


def as_integer(name: str, what: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: {what} must be an integer, got {value!r}") from None


def as_integers(name: str, what: str, values: Any) -> Ints:
    """One integer or a sequence of them, as a tuple."""
    try:
        return tuple(map(operator.index, values if np.iterable(values) else (values,)))
    except TypeError:
        raise TypeError(f"{name}: {what} must be integers, got {values!r}") from None


def as_float(name: str, what: str, value: Any) -> float:
    try:
        return float(value + 0)  # the sum keeps out strings, which float() would parse
    except (TypeError, ValueError):
        raise TypeError(f"{name}: {what} must be a real number, got {value!r}") from None


def distinct_axes(axes: int | Ints, ndim: int) -> Ints:
    normal = normalize_axis_tuple(axes, ndim, allow_duplicate=True)
    if len(set(normal)) < len(normal):
        raise ValueError(f"axes {axes} name an axis twice")
    return normal


def normalize_axes(axis: Axes, ndim: int) -> Ints:
    """The chosen axes, non-negative and sorted."""
    if axis is None or (ndim == 0 and axis in (0, -1)):
        return tuple(range(ndim))
    if isinstance(axis, Trailing):
        return tuple(range(normalize_axis_index(axis.start, max(ndim, axis.start + 1)), ndim))
    return tuple(sorted(distinct_axes(axis, ndim)))


def permutation(axes: Ints | None, ndim: int) -> Ints:
    if axes is None:
        return tuple(reversed(range(ndim)))
    if len(axes) != ndim:
        raise ValueError(f"expected an array with the {len(axes)} axes {axes}, got {ndim}")
    return distinct_axes(axes, ndim)


def inverse(order: Sequence[int]) -> Ints:
    """The permutation that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))
