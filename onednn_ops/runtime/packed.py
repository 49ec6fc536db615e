"""Frozen weights, kept in the layouts that kernels want."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import U8, Array, DType
from onednn_ops.base.spec import Shape, Spec


def aligned_empty(shape: Shape, dtype: DType) -> Array:
    """An array that starts on a cache line."""
    nbytes = Spec(shape, dtype).size * dtype.itemsize
    raw = np.empty(nbytes + 64, U8)
    start = -raw.__array_interface__["data"][0] % 64
    return raw[start : start + nbytes].view(dtype).reshape(shape)


class Packed(Spec):
    """Values that never change, so each layout of them is made once. It takes over `array`."""

    __slots__ = ("__weakref__", "_derived", "_forms", "_plain", "_restore", "token")

    def __init__(self, array: Array) -> None:
        super().__init__(array.shape, array.dtype)
        self.token = object()  # stands for us in cache keys without keeping us alive
        self._plain: Array | None = array
        self._forms: dict[Hashable, Array] = {}
        self._derived: dict[Hashable, Packed] = {}
        self._restore: Callable[[], Array]

    def array(self) -> Array:
        """The values, C-contiguous. They must not be written to or handed to a user."""
        self._plain = plain = np.require(self._values(), requirements=["C", "A"])
        return plain

    def form(
        self,
        key: Hashable,
        make: Callable[[Array], Array],
        undo: Callable[[Array], Array] | None = None,
    ) -> Array:
        """The layout that `make` gives. With an exact `undo`, the plain copy is let go."""
        if key not in self._forms:
            made = self._forms.setdefault(key, make(self._values()))
            if undo:
                self._restore = lambda: undo(made)
                self._plain = None
        return self._forms[key]

    def derived(self, key: Hashable, make: Callable[[Array], Array]) -> "Packed":
        """Other frozen values that follow from these, made once."""
        if key not in self._derived:
            self._derived.setdefault(key, Packed(make(self._values())))
        return self._derived[key]

    def _values(self) -> Array:
        plain = self._plain
        return self._restore() if plain is None else plain

    @property
    def nbytes(self) -> int:
        """The memory held, over all layouts."""
        return sum(a.nbytes for a in (self._plain, *self._forms.values()) if a is not None)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("pack: packed weights can only be read through a copy")
        return np.array(self._values(), dtype, order="C")

    def __reduce__(self) -> tuple[Any, ...]:
        # Layouts depend on the CPU, so only the values travel.
        return Packed, (self.__array__(),)

    def __repr__(self) -> str:
        return f"Packed({super().__repr__()})"
