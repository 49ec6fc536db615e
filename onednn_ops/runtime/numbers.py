"""A plan's sizes: where a call's arrays give them, and the arithmetic that C does on them."""

from collections.abc import Hashable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from onednn_ops.base.dtypes import Array
from onednn_ops.base.layouts import dense_strides
from onednn_ops.base.sizes import (
    Dim,
    Monomial,
    Scope,
    Size,
    Terms,
    hint,
    is_fixed,
    simplest,
)
from onednn_ops.base.spec import Shape
from onednn_ops.runtime.extension import lib
from onednn_ops.runtime.tensor import memory_order

# What is known of an axis beforehand: its size, a name that it shares with others, or nothing.
Expected = Dim | str | None
_GUARDS = {"zero": lib.GUARD_EQUAL, "nonzero": lib.GUARD_UNEQUAL, "nonnegative": lib.GUARD_AT_LEAST}


class Reading(NamedTuple):
    source: int
    input: int
    place: int  # the axis, or the item
    value: Dim


class Reader:
    """Turns what one call's arrays say into sizes, noting where each came from."""

    def __init__(self, traced: bool = False) -> None:
        """A `traced` function gives integers that may be 0 or 1, and has a steady scope."""
        self.scope = Scope(steady=traced)
        self.readings: list[Reading] = []
        self._named: dict[str, Dim] = {}

    def layout(
        self, input: int, array: Array, expected: Sequence[Expected] | None
    ) -> tuple[Shape, Shape]:
        """An input's shape and strides."""
        if expected is None or len(expected) != array.ndim:
            expected = [None] * array.ndim
        axes = enumerate(zip(array.shape, expected, strict=True))
        shape = tuple(self._read(lib.READ_SIZE, input, axis, *pair) for axis, pair in axes)
        if self._read(lib.READ_CONTIGUOUS, input, 0, int(array.flags.c_contiguous)):
            return shape, dense_strides(shape)
        actual = tuple(stride // array.itemsize for stride in array.strides)
        # Fixed sizes come with fixed strides. Others are most likely dense in some order.
        usual = (
            actual if is_fixed(*shape) else dense_strides(shape, memory_order(array.shape, actual))
        )
        return shape, tuple(
            0 if n == 1 else self._read(lib.READ_STRIDE, input, axis, actual[axis], usual[axis])
            for axis, n in enumerate(array.shape)
        )

    def items(self, input: int, array: Array, expected: Sequence[Expected] = ()) -> list[Dim]:
        """Those of a vector or scalar of int32 or int64."""
        pairs = enumerate(zip_longest(array.ravel().tolist(), expected))
        return [self._read(lib.READ_ITEM, input, i, *pair) for i, pair in pairs]

    def _read(self, source: int, input: int, place: int, n: int, expected: Expected = None) -> Dim:
        like = self._named.get(expected) if isinstance(expected, str) else expected
        new = (
            self.scope.count if self.scope.steady and source == lib.READ_ITEM else self.scope.symbol
        )
        value = like if like is not None and hint(like) == n else new(n)
        if like is not None:
            self.scope.settle(value - like)
        if isinstance(expected, str):
            self._named.setdefault(expected, value)
        self.readings.append(Reading(source, input, place, value))
        return value


class Numbers:
    """The numbers of a plan, by index, and the lines of csrc/runtime/api.h that work them out."""

    def __init__(self) -> None:
        self.values: list[int] = []  # the constants; 0 for the rest
        self.readings: list[tuple[int, int, int, int]] = []
        self.lines: list[tuple[int, int, int, int]] = []
        self._indices: dict[Hashable, int] = {}
        self._atoms: dict[int, int] = {}

    def read(self, reader: Reader) -> None:
        """Take the readings and guards, which come first so that another plan's call fails fast."""
        scope = self._scope = reader.scope
        for source, input, place, value in reader.readings:
            number = self._new()
            self.readings.append((number, source, input, place))
            atom = value.terms[-1][0][-1] if isinstance(value, Size) else None
            if atom is None or atom in self._atoms or scope.atoms[atom].kind != "symbol":
                self._guard(lib.GUARD_EQUAL, number, self._as_written(value))
            else:
                self._atoms[atom] = number
                self._guard(lib.GUARD_AT_LEAST, number, self[scope.atoms[atom].low])
                self._guard(lib.GUARD_AT_LEAST, self[scope.atoms[atom].high], number)
        for relation, terms in scope.guards:
            self._guard(_GUARDS[relation], self._sum(terms), self[0])

    def __getitem__(self, n: Dim) -> int:
        index = self._indices.get(n)
        if index is None:
            index = self._indices[n] = self._as_written(simplest(n))
        return index

    def _as_written(self, n: Dim) -> int:
        if isinstance(n, Size):
            return self._sum(n.terms)
        if n not in self._indices:
            if not -(1 << 63) <= n < 1 << 63:
                raise OverflowError(f"a size of {n} does not fit 64 bits")
            self._indices[n] = self._new(n)
        return self._indices[n]

    def _new(self, value: int = 0) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def _guard(self, opcode: int, a: int, b: int) -> None:
        self.lines.append((opcode, a, b, self[0]))

    def _line(self, opcode: int, a: int, b: int) -> int:
        key = opcode, a, b
        if key not in self._indices:
            self._indices[key] = self._new()
            self.lines.append((*key, self._indices[key]))
        return self._indices[key]

    def _sum(self, terms: Terms) -> int:
        total = None
        for monomial, coefficient in reversed(terms):
            term = self._product(monomial, coefficient)
            total = term if total is None else self._line(lib.SIZE_ADD, total, term)
        return self[0] if total is None else total

    def _product(self, monomial: Monomial, coefficient: int) -> int:
        factors = [*map(self._atom, monomial)]
        product, *rest = factors if factors and coefficient == 1 else [*factors, self[coefficient]]
        for factor in rest:
            product = self._line(lib.SIZE_MULTIPLY, product, factor)
        return product

    def _atom(self, i: int) -> int:
        if i not in self._atoms:
            atom = self._scope.atoms[i]
            opcode = lib.SIZE_DIVIDE if atom.kind == "divide" else lib.SIZE_MAXIMUM
            self._atoms[i] = self._line(opcode, *map(self._sum, atom.operands))
        return self._atoms[i]
