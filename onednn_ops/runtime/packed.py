"""Frozen weights, kept in the layout that a kernel wants."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from onednn_ops.base.dtypes import U8, Array, DType
from onednn_ops.base.spec import Shape, Spec

Conversion = Callable[[Array], Array]


def aligned_empty(shape: Shape, dtype: DType) -> Array:
    """An array that starts on a cache line."""
    nbytes = Spec(shape, dtype).size * dtype.itemsize
    raw = np.empty(nbytes + 64, U8)
    start = -raw.__array_interface__["data"][0] % 64
    return raw[start : start + nbytes].view(dtype).reshape(shape)


def _unchanged(array: Array) -> Array:
    return array


class Coding(NamedTuple):
    """The fields of `coding` in csrc/kernels/api.h."""

    bits: int
    block: int
    terms: int
    scale_type: int
    zero_type: int
    span: int


class Packed(Spec):
    """Values that never change, held in the one layout that was last asked for.

    It takes over `array`. An earlier layout lasts only while a plan still reads it. Weights that
    have a `coding` are always held as their codes.
    """

    __slots__ = (
        "__weakref__",
        "_beside",
        "_derived",
        "_held",
        "_layouts",
        "coding",
        "on_relayout",
        "token",
    )

    def __init__(self, array: Array) -> None:
        super().__init__(array.shape, array.dtype)
        self.token = object()  # stands for us in cache keys without keeping us alive
        self.on_relayout: Callable[[], None] | None = None
        self._held: tuple[Array, Conversion] = array, _unchanged
        self._layouts: WeakValueDictionary[Hashable, Array] = WeakValueDictionary()
        self._beside: dict[Hashable, Array] = {}
        self._derived: dict[Hashable, Packed] = {}
        self.coding: Coding | None = None

    @staticmethod
    def coded(like: Array, coding: Coding, codes: Array, decode: Conversion) -> "Packed":
        made = Packed(like)
        made._held, made.coding = (codes, decode), coding
        return made

    def codes(self) -> Array:
        assert self.coding
        return self._held[0]

    def array(self) -> Array:
        """The values, C-contiguous. They must not be written to or handed to a user."""
        return self.layout("plain", partial(np.require, requirements=["C", "A"]), _unchanged)

    def layout(self, key: Hashable, make: Conversion, undo: Conversion) -> Array:
        """Hold the values as `make` lays them out. `undo` must give every bit back."""
        made = self._layouts.get(key)
        if made is None:
            made = self._layouts.setdefault(key, make(self._values()))
        if self.coding:
            return made
        before, self._held = self._held[0], (made, undo)
        if before is not made and self.on_relayout:
            self.on_relayout()
        return made

    def beside(self, key: Hashable, make: Conversion) -> Array:
        """Something that follows from the values, made once and kept with them."""
        if key not in self._beside:
            self._beside.setdefault(key, make(self._values()))
        return self._beside[key]

    def derived(self, key: Hashable, make: "Callable[[Array], Array | Packed]") -> "Packed":
        """Other frozen values that follow from these, made once."""
        if key not in self._derived:
            made = make(self._values())
            self._derived.setdefault(key, made if isinstance(made, Packed) else Packed(made))
        return self._derived[key]

    @property
    def is_finite(self) -> bool:
        return bool(self.beside("finite", lambda array: np.array(np.isfinite(array).all())))

    def _values(self) -> Array:
        held, undo = self._held
        return undo(held)

    @property
    def nbytes(self) -> int:
        """The memory held."""
        arrays = self._held[0], *self._layouts.values(), *self._beside.values()
        return sum({id(array): array.nbytes for array in arrays if array.ndim}.values())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("pack: packed weights can only be read through a copy")
        return np.array(self._values(), dtype, order="C")

    def __reduce__(self) -> tuple[Any, ...]:
        # Layouts depend on the CPU, so only the values travel.
        return Packed, (self.__array__(),)

    def __repr__(self) -> str:
        return f"Packed({super().__repr__()})"
