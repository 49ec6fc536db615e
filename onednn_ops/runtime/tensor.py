"""Strided views of memory that a plan will have when it runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np

from onednn_ops.base.cache import remembered
from onednn_ops.base.dtypes import BF16, F16, F32, Array, DType
from onednn_ops.base.layouts import collapse, dense_strides, unrepeated
from onednn_ops.base.sizes import Dim, all_same, exact_quotient, same
from onednn_ops.base.spec import Ints, Shape, Spec
from onednn_ops.runtime.extension import lib
from onednn_ops.runtime.packed import Packed

# The dtypes that kernels know. Any other can only be copied.
TYPES: dict[DType, int] = {
    F32: lib.T_F32,
    BF16: lib.T_BF16,
    F16: lib.T_F16,
    np.dtype(np.bool_): lib.T_BOOL,
    np.dtype(np.uint8): lib.T_U8,
    np.dtype(np.int8): lib.T_I8,
    np.dtype(np.uint16): lib.T_U16,
    np.dtype(np.int16): lib.T_I16,
    np.dtype(np.uint32): lib.T_U32,
    np.dtype(np.int32): lib.T_I32,
    np.dtype(np.uint64): lib.T_U64,
    np.dtype(np.int64): lib.T_I64,
    np.dtype(np.float64): lib.T_F64,
    np.dtype(np.complex128): lib.T_C128,
}
ARENA, CONSTANT, MADE = 0, -1, -2


class Buffer:
    """Arena space, a constant, or one of a call's arrays: those are the slots from 1 up.

    What a step in Python makes has the slot MADE until its plan gives it one of those.
    """

    __slots__ = ("constant", "made", "nbytes", "overwritten", "slot")

    def __init__(
        self,
        slot: int,
        nbytes: Dim = 0,
        constant: Array | Packed | None = None,
        made: tuple[Shape, Shape] | None = None,
    ) -> None:
        self.slot, self.nbytes, self.constant = slot, nbytes, constant
        self.made = made  # the shape and strides with which it is made
        self.overwritten = False


class Tensor(Spec):
    """Strides count elements and the offset counts bytes."""

    __slots__ = ("buffer", "offset", "strides")

    def __init__(
        self, shape: Shape, dtype: DType, strides: Shape, buffer: Buffer, offset: Dim = 0
    ) -> None:
        self.shape, self.dtype, self.weak = shape, dtype, None
        self.strides, self.buffer, self.offset = strides, buffer, offset

    def view(self, shape: Sequence[Dim], strides: Sequence[Dim], skip: Dim = 0) -> Tensor:
        offset = self.offset + skip * self.dtype.itemsize
        return Tensor(tuple(shape), self.dtype, tuple(strides), self.buffer, offset)

    def dense_as(self, *shape: Dim) -> Tensor:
        """The items of a dense tensor in another shape."""
        return self.view(shape, dense_strides(shape))

    def permute(self, axes: Sequence[int]) -> Tensor:
        return self.view([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def narrow(self, axis: int, start: Dim, length: Dim) -> Tensor:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self.view(shape, self.strides, start * self.strides[axis])

    def broadcast(self, shape: Shape) -> Tensor:
        if shape is self.shape or all_same(shape, self.shape):
            return self
        own = [0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, [0] * (len(shape) - self.ndim) + own)

    def reshaped(self, shape: Shape) -> Tensor | None:
        """A view with another shape, if the strides allow one."""
        if all_same(shape, self.shape):
            return self
        if self.is_dense():
            return self.view(shape, dense_strides(shape))
        strides = _restrided(self.shape, self.strides, shape)
        return None if strides is None else self.view(shape, strides)

    def as_units(self, unit: DType) -> Tensor:
        """The same bytes as items of a smaller dtype, along one more axis."""
        parts = self.dtype.itemsize // unit.itemsize
        strides = (*(stride * parts for stride in self.strides), 1)
        return Tensor((*self.shape, parts), unit, strides, self.buffer, self.offset)

    @property
    def order(self) -> Ints:
        """The axes from the outermost in memory to the innermost. Unit axes keep their places."""
        return memory_order(self.shape, self.strides)

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        """Whether it has no gaps, at any size."""
        return _is_dense(self.shape, self.strides, None if order is None else tuple(order))

    @property
    def fills_arena_buffer(self) -> bool:
        """Then the buffer can become an output array, or a part of another buffer."""
        whole = same(self.buffer.nbytes, self.size * self.dtype.itemsize) and same(self.offset, 0)
        return self.buffer.slot == ARENA and whole and self.is_dense(self.order)

    @property
    def is_as_made(self) -> bool:
        """Then the array that a step in Python returns can be an output."""
        made = self.buffer.made
        return (
            made is not None
            and same(self.offset, 0)
            and all(map(all_same, made, (self.shape, self.strides)))
        )

    @property
    def packed(self) -> Packed | None:
        """The frozen weights that this is the whole of."""
        source = self.buffer.constant
        whole = type(source) is Packed and all_same(source.shape, self.shape) and self.is_dense()
        return cast(Packed, source) if whole else None

    @property
    def frozen(self) -> Packed | None:
        """The frozen weights that this is the whole of, in any shape and order."""
        source = self.buffer.constant
        whole = isinstance(source, Packed) and same(source.size, self.size)
        return cast(Packed, source) if whole and self.is_dense(self.order) else None


def constant(value: Array | Packed) -> Tensor:
    """Values that the plan keeps. What they only repeat is kept once."""
    shape = value.shape
    if not (isinstance(value, Packed) or (value.flags.c_contiguous and value.flags.aligned)):
        value = np.require(unrepeated(value), requirements=["C", "A"])
    whole = Tensor(value.shape, value.dtype, dense_strides(value.shape), Buffer(CONSTANT, 0, value))
    return whole.broadcast(shape)


@remembered
def _is_dense(shape: Shape, strides: Shape, order: Ints | None) -> bool:
    axes = zip(shape, strides, dense_strides(shape, order), strict=True)
    return all(same(stride, wanted) or n == 1 for n, stride, wanted in axes)


@remembered
def _restrided(old: Shape, old_strides: Shape, shape: Shape) -> Shape | None:
    sizes, steps = map(list, collapse(old, old_strides))
    strides, left, step = [], sizes.pop(), steps.pop()
    for size in reversed(shape):
        if same(left, 1) and sizes:
            left, step = sizes.pop(), steps.pop()
        if (rest := exact_quotient(left, size)) is None:
            return None
        strides.append(step)
        left, step = rest, step * size
    return tuple(strides[::-1])


@remembered
def memory_order(shape: Shape, strides: Shape) -> Ints:
    real = [axis for axis, size in enumerate(shape) if size > 1]
    ranked = iter(sorted(real, key=lambda axis: -abs(strides[axis])))
    return tuple(next(ranked) if size > 1 else axis for axis, size in enumerate(shape))
