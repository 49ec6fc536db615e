"""Sizes that are known only when a plan runs: polynomials over the sizes of its inputs.

A `Size` acts as the integer that it is in the call being planned, its hint. Arithmetic stays
symbolic. A comparison that bounds cannot settle goes by the hints and records a guard, and `int()`
records that the size is just that number. So code written for integers is right for every call that
passes the guards. Where either answer would be right, ask `same` or `at_most`, which record none.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Literal, NamedTuple, TypeAlias, TypeVar, overload

# A product of atoms, by their numbers in the scope; and a sum of those, with coefficients.
Monomial = tuple[int, ...]
Terms = tuple[tuple[Monomial, int], ...]
Relation = Literal["zero", "nonzero", "nonnegative"]
Tree = TypeVar("Tree")

LARGEST_SYMBOL = 1 << 48
LARGEST_SIZE = 1 << 62  # a call in which any size is larger passes no guards


class Undecided(Exception):
    """The answer needs a guard, and the scope is not taking any."""


class Atom(NamedTuple):
    kind: Literal["symbol", "divide", "maximum"]
    operands: tuple[Terms, ...]
    hint: int
    low: int
    high: int
    symbols: frozenset[int]  # the atoms that it is worked out from


class Scope:
    """The symbols of one plan, and the guards under which that plan is right."""

    def __init__(self, steady: bool = False) -> None:
        """A `steady` plan takes the routes that it would take at fixed sizes, for the same bits."""
        self.steady = steady
        self.atoms: list[Atom] = []
        self.guards: dict[tuple[Relation, Terms], None] = {}
        self._solved: dict[int, Terms] = {}  # symbols that a guard equates with something else
        self._sizes: dict[Terms, Size] = {}
        self._products: dict[tuple[Terms, Terms], Dim] = {}
        self._derived: dict[tuple[str, Terms, Terms], Dim] = {}
        self._guarding = True

    def symbol(self, hint: int) -> Dim:
        """A new size. 0 and 1 change what broadcasts and what is empty, so they stay numbers."""
        if not 1 < abs(hint) <= LARGEST_SYMBOL:
            return hint
        low, high = (2, LARGEST_SYMBOL) if hint > 0 else (-LARGEST_SYMBOL, -2)
        return self._atom(Atom("symbol", (), hint, low, high, frozenset([len(self.atoms)])))

    def count(self, hint: int) -> Dim:
        """A new integer that is no array's size, and so may be 0 or 1 too."""
        if not 0 <= hint <= LARGEST_SYMBOL:
            return self.symbol(hint)
        return self._atom(Atom("symbol", (), hint, 0, LARGEST_SYMBOL, frozenset([len(self.atoms)])))

    @contextmanager
    def guarding(self, allowed: bool) -> Iterator[None]:
        before, self._guarding = self._guarding, allowed
        try:
            yield
        finally:
            self._guarding = before

    def settle(self, n: Dim) -> None:
        """Serve only calls in which `n` is zero, or is not, as in this one."""
        _is_zero(simplest(n))

    def _atom(self, atom: Atom) -> Dim:
        self.atoms.append(atom)
        return self._size({(len(self.atoms) - 1,): 1})

    def _size(self, coefficients: dict[Monomial, int]) -> Dim:
        terms = tuple(sorted([term for term in coefficients.items() if term[1]]))
        if not terms or not terms[-1][0]:
            return terms[0][1] if terms else 0
        size = self._sizes.get(terms)
        if size is None:
            size = self._sizes[terms] = Size(self, terms)
        return size

    def _product(self, a: Terms, b: Terms) -> Dim:
        """Remembered, since each step of a deep model asks for the same few."""
        if (product := self._products.get((a, b))) is None:
            total: dict[Monomial, int] = {}
            for left, x in a:
                for right, y in b:
                    monomial = tuple(sorted(left + right))
                    total[monomial] = total.get(monomial, 0) + x * y
            product = self._products[a, b] = self._size(total)
        return product

    def _derive(self, kind: Literal["divide", "maximum"], a: Dim, b: Dim) -> Dim:
        key = kind, _terms(a), _terms(b)
        if key not in self._derived:
            (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
            if kind == "maximum":
                value, low, high = max(hint(a), hint(b)), max(a_low, b_low), max(a_high, b_high)
            else:
                ends = [x // y for x in (a_low, a_high) for y in (max(b_low, 1), b_high)]
                value, low, high = hint(a) // hint(b), min(ends), max(ends)
            parts = (self.atoms[i].symbols for terms in key[1:] for m, _ in terms for i in m)
            atom = Atom(kind, key[1:], value, low, high, frozenset().union(*parts))
            self._derived[key] = low if low == high else self._atom(atom)
        return self._derived[key]

    def _guard(self, relation: Relation, size: Size) -> None:
        if (relation, size.terms) in self.guards:
            return
        if not self._guarding:
            raise Undecided
        self.guards[relation, size.terms] = None
        if relation == "zero":
            self._solve(size.terms)

    def _solve(self, terms: Terms) -> None:
        """Write one symbol in terms of the others from now on, so that equal sizes are the same."""
        choices = []
        for monomial, factor in terms:
            if len(monomial) == 1 and self.atoms[monomial[0]].kind == "symbol":
                rest = [term for term in terms if term[0] != monomial]
                tangled = any(monomial[0] in self.atoms[i].symbols for m, _ in rest for i in m)
                if not tangled and not any(c % factor for _, c in rest):
                    value = tuple((m, -c // factor) for m, c in rest)
                    choices.append((all(c > 0 for _, c in value), monomial[0], value))
        if choices:
            _, symbol, self._solved[symbol] = max(choices)

    def _rewritten(self, terms: Terms) -> Dim:
        def atom(i: int) -> Dim:
            if self.atoms[i].symbols.isdisjoint(self._solved):
                return self._size({(i,): 1})
            if i in self._solved:
                return self._rewritten(self._solved[i])
            return _worked_out(self.atoms[i], self._rewritten)

        with self.guarding(True):
            return _summed(terms, atom)


class Size:
    """Equal polynomials of one scope are one object."""

    __slots__ = ("_latest", "_solved", "high", "hint", "low", "scope", "terms")

    def __init__(self, scope: Scope, terms: Terms) -> None:
        self.scope, self.terms = scope, terms
        self._latest: Dim = self
        self._solved = len(scope._solved)  # how many had been solved when `_latest` was found
        self.hint = low = high = 0
        for monomial, coefficient in terms:
            value = least = most = coefficient
            for atom in map(scope.atoms.__getitem__, monomial):
                ends = least * atom.low, least * atom.high, most * atom.low, most * atom.high
                value, least, most = value * atom.hint, min(ends), max(ends)
            self.hint, low, high = self.hint + value, low + least, high + most
        limit = max(LARGEST_SIZE, abs(self.hint))
        self.low, self.high = max(low, -limit), min(high, limit)

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other, 1) if isinstance(other, _NUMBERS) else NotImplemented

    def __sub__(self, other: Dim) -> Dim:
        return _add(self, other, -1) if isinstance(other, _NUMBERS) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return _add(other, self, -1) if isinstance(other, _NUMBERS) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if isinstance(other, _NUMBERS) else NotImplemented

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other) if isinstance(other, _NUMBERS) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self) if isinstance(other, _NUMBERS) else NotImplemented

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __divmod__(self, other: Dim) -> tuple[Dim, Dim]:
        return self // other, self % other

    def __rshift__(self, bits: int) -> Dim:
        return self // (1 << bits)

    def __neg__(self) -> Dim:
        return self * -1

    def __abs__(self) -> Dim:
        return self if self >= 0 else -self

    __radd__, __rmul__ = __add__, __mul__

    def __eq__(self, other: object) -> bool:
        if type(other) is int and not self.low <= other <= self.high:
            return False
        if not isinstance(other, _NUMBERS):
            return False
        return self is other or _is_zero(self - (other if isinstance(other, Size) else int(other)))

    def __ge__(self, other: Dim) -> bool:
        return (type(other) is int and self.low >= other) or _is_nonnegative(self - other)

    def __gt__(self, other: Dim) -> bool:
        return self >= other + 1

    def __le__(self, other: Dim) -> bool:
        return not self >= other + 1

    def __lt__(self, other: Dim) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        _is_zero(self - self.hint)
        return self.hint

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return str(self.hint)  # messages speak of the call at hand


Dim: TypeAlias = int | Size
_NUMBERS = (int, Size, Integral)


def simplest(n: Dim) -> Dim:
    """The size with what the guards so far have shown: an `int`, if it can have only one value."""
    if not isinstance(n, Size):
        return int(n)
    if n._solved != len(n.scope._solved):
        n._solved = len(n.scope._solved)
        n._latest = n.scope._rewritten(n.terms)
    return n._latest


def _summed(terms: Terms, atom: Callable[[int], Dim]) -> Dim:
    return sum(math.prod(map(atom, monomial), start=c) for monomial, c in terms)


def _worked_out(atom: Atom, value: Callable[[Terms], Dim]) -> Dim:
    a, b = map(value, atom.operands)
    return a // b if atom.kind == "divide" else larger(a, b)


def hint(n: Dim) -> int:
    """Its value in the call being planned: for messages, and never for a decision."""
    return n.hint if isinstance(n, Size) else n


def _terms(n: Dim) -> Terms:
    return n.terms if isinstance(n, Size) else (((), n),) if n else ()


def _bounds(n: Dim) -> tuple[int, int]:
    return (n.low, n.high) if isinstance(n, Size) else (n, n)


def _scope(a: Dim, b: Dim) -> Scope:
    found = a if isinstance(a, Size) else b
    assert isinstance(found, Size)
    return found.scope


def _add(a: Dim, b: Dim, sign: int) -> Dim:
    a, b = simplest(a), simplest(b)
    if isinstance(b, int) and (isinstance(a, int) or not b):
        return a + sign * b if b else a
    total = dict(_terms(a))
    for monomial, coefficient in _terms(b):
        total[monomial] = total.get(monomial, 0) + sign * coefficient
    return _scope(a, b)._size(total)


def _multiply(a: Dim, b: Dim) -> Dim:
    a, b = simplest(a), simplest(b)
    if isinstance(b, int) and (isinstance(a, int) or b == 1):
        return a if b == 1 else a * b
    if isinstance(a, int) and a == 1:
        return b
    return _scope(a, b)._product(_terms(a), _terms(b))


def _leading(n: Dim) -> tuple[Monomial, int]:
    return max(_terms(n), key=lambda term: (len(term[0]), term[0][::-1]))


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """a / b, if that is whole whatever the sizes."""
    a, b = simplest(a), simplest(b)
    if isinstance(b, int) and (not b or isinstance(a, int)):
        return None if not b or a % b else a // b
    scope = _scope(a, b)
    if isinstance(b, int):
        whole = not any(c % b for _, c in _terms(a))
        return scope._size({monomial: c // b for monomial, c in _terms(a)}) if whole else None
    divisor, factor = _leading(b)
    quotient: Dim = 0
    while isinstance(a, Size) or a:
        monomial, coefficient = _leading(a)
        left = list(monomial)
        if coefficient % factor or any(monomial.count(i) < divisor.count(i) for i in divisor):
            return None
        for i in divisor:
            left.remove(i)
        part = scope._size({tuple(left): coefficient // factor})
        a, quotient = a - part * b, quotient + part
    return quotient


def _divide(a: Dim, b: Dim) -> Dim:
    a, b = simplest(a), simplest(b)
    if not b:
        raise ZeroDivisionError("integer division by zero")
    if (whole := exact_quotient(a, b)) is not None:
        return whole
    if b < 0:
        return -a // -b
    if isinstance(b, Size):
        return b.scope._derive("divide", a, b)
    if isinstance(a, int):
        return a // b
    # Whole multiples come out, so that each quotient has one spelling.
    common = math.gcd(b, *(c for monomial, c in a.terms if monomial))
    rest = a.scope._size({monomial: c % b // common for monomial, c in a.terms})
    outside = a.scope._size({monomial: c // b for monomial, c in a.terms})
    if isinstance(rest, int):
        return outside
    return outside + a.scope._derive("divide", rest, b // common)


def _is_zero(n: Dim) -> bool:
    if isinstance(n, int):
        return not n
    if n.low <= 0 <= n.high:
        n.scope._guard("nonzero" if n.hint else "zero", n)
    return not n.hint


def _is_nonnegative(n: Dim) -> bool:
    if isinstance(n, Size) and n.low < 0 <= n.high:
        held = n if n.hint >= 0 else -1 - n
        assert isinstance(held, Size)
        n.scope._guard("nonnegative", held)
    return hint(n) >= 0


def larger(a: Dim, b: Dim) -> Dim:
    """max(a, b) with no guard, for where the answer changes from size to size."""
    if type(a) is type(b) is int:
        return max(a, b)
    a, b = simplest(a), simplest(b)
    low, high = _bounds(a - b)
    return a if low >= 0 else b if high <= 0 else _scope(a, b)._derive("maximum", a, b)


def smaller(a: Dim, b: Dim) -> Dim:
    return -larger(-a, -b)


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Dim, b: Dim) -> Dim: ...
def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b whatever the sizes."""
    return a <= b if type(a) is type(b) is int else _bounds(simplest(b - a))[0] >= 0


def same(a: Dim, b: Dim) -> bool:
    """Whether a == b whatever the sizes."""
    if type(a) is type(b) is int:
        return a == b
    a, b = simplest(a), simplest(b)
    return a is b or (type(a) is type(b) is int and a == b)


def all_same(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return a is b or (len(a) == len(b) and all(map(same, a, b)))


def is_fixed(*sizes: Dim) -> bool:
    return all(isinstance(simplest(n), int) for n in sizes)


def varies(*sizes: Dim) -> bool:
    """Whether a route should be one that needs nothing made for each size."""
    return any(isinstance(m := simplest(n), Size) and not m.scope.steady for n in sizes)


def translated(n: Dim, symbol: Callable[[int], Dim]) -> Dim:
    """The same expression of other values, which `symbol` gives by the numbers of its atoms."""
    if not isinstance(n := simplest(n), Size):
        return n
    atoms = n.scope.atoms

    def value(terms: Terms) -> Dim:
        return _summed(
            terms,
            lambda i: symbol(i) if atoms[i].kind == "symbol" else _worked_out(atoms[i], value),
        )

    return value(n.terms)


def within(n: Dim, limit: int) -> bool:
    """abs(n) <= limit, for limits so wide that the guard all but always holds."""
    if not isinstance(n, Size):
        return abs(n) <= limit
    with n.scope.guarding(True):
        return -limit <= n <= limit


def sizes_in(tree: object) -> list[Size]:
    """Those in nested tuples, in order."""
    if isinstance(tree, tuple):
        return [size for part in tree for size in sizes_in(part)]
    return [tree] if isinstance(tree, Size) else []


def map_sizes(function: Callable[[Size], Dim], tree: Tree) -> Tree:
    made: object = function(tree) if isinstance(tree, Size) else tree
    if isinstance(tree, tuple):
        parts = [map_sizes(function, part) for part in tree]
        made = getattr(type(tree), "_make", tuple)(parts)
    return made  # type: ignore[return-value]


def with_values(tree: Tree, values: Sequence[int]) -> Tree:
    """The tree with each of `sizes_in(tree)` replaced by its value."""
    supply = iter(values)
    return map_sizes(lambda size: next(supply), tree)
