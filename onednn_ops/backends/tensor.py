"""Strided views of memory that a plan will have when it runs."""

from __future__ import annotations

from collections.abc import Sequence

from onednn_ops.backends.packed import Packed
from onednn_ops.base.cache import remembered
from onednn_ops.base.dtypes import Array, DType
from onednn_ops.base.layouts import collapse, dense_strides
from onednn_ops.base.spec import Shape, Spec


class Buffer:
    """Arena space (slot 0), one of a call's arrays (slot 1 and up), or a constant (slot -1)."""

    __slots__ = ("constant", "nbytes", "offset", "slot")

    def __init__(self, slot: int, nbytes: int = 0, constant: Array | Packed | None = None) -> None:
        self.slot, self.nbytes, self.constant, self.offset = slot, nbytes, constant, 0


class Tensor(Spec):
    """Strides count elements and the offset counts bytes."""

    __slots__ = ("buffer", "offset", "strides")

    def __init__(
        self, shape: Shape, dtype: DType, strides: Shape, buffer: Buffer, offset: int = 0
    ) -> None:
        self.shape, self.dtype, self.weak = shape, dtype, None
        self.strides, self.buffer, self.offset = strides, buffer, offset

    def view(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> Tensor:
        offset = self.offset + skip * self.dtype.itemsize
        return Tensor(tuple(shape), self.dtype, tuple(strides), self.buffer, offset)

    def permute(self, axes: Sequence[int]) -> Tensor:
        return self.view([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def narrow(self, axis: int, start: int, length: int) -> Tensor:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self.view(shape, self.strides, start * self.strides[axis])

    def broadcast(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        own = [0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True)]
        return self.view(shape, [0] * (len(shape) - self.ndim) + own)

    def reshaped(self, shape: Shape) -> Tensor | None:
        """A view with another shape, if the strides allow one."""
        if shape == self.shape:
            return self
        strides = _restrided(self.shape, self.strides, shape)
        return None if strides is None else self.view(shape, strides)

    def as_units(self, unit: DType) -> Tensor:
        """The same bytes as items of a smaller dtype, along one more axis."""
        parts = self.dtype.itemsize // unit.itemsize
        strides = (*(stride * parts for stride in self.strides), 1)
        return Tensor((*self.shape, parts), unit, strides, self.buffer, self.offset)

    @property
    def order(self) -> Shape:
        """The axes from the outermost in memory to the innermost. Unit axes keep their places."""
        return _order(self.shape, self.strides)

    def is_dense(self, order: Sequence[int] | None = None) -> bool:
        wanted = dense_strides(self.shape, order)
        return wanted == self.strides or all(
            n == 1 or a == b for n, a, b in zip(self.shape, self.strides, wanted, strict=True)
        )

    @property
    def packed(self) -> Packed | None:
        """The frozen weights that this is the whole of."""
        source = self.buffer.constant
        whole = isinstance(source, Packed) and source.shape == self.shape and self.is_dense()
        return source if whole else None  # type: ignore[return-value]


@remembered
def _restrided(old: Shape, old_strides: Shape, shape: Shape) -> Shape | None:
    sizes, steps = map(list, collapse(old, old_strides))
    strides, left, step = [], sizes.pop(), steps.pop()
    for size in reversed(shape):
        if left == 1 and sizes:
            left, step = sizes.pop(), steps.pop()
        if left % size:
            return None
        strides.append(step)
        left, step = left // size, step * size
    return tuple(strides[::-1])


@remembered
def _order(shape: Shape, strides: Shape) -> Shape:
    real = [axis for axis, size in enumerate(shape) if size > 1]
    ranked = iter(sorted(real, key=lambda axis: -abs(strides[axis])))
    return tuple(next(ranked) if size > 1 else axis for axis, size in enumerate(shape))
