"""Awkward values to put in place of a case's ordinary ones."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from onednn_ops.base.dtypes import F64, Array
from onednn_ops.testing.equivalence.domains import Domain, Floats, Indices, Integers, Mask, Shapes

D = TypeVar("D", bound=Domain)
Changed = dict[int, Any]  # new values for some inputs, by their place
Rng = np.random.Generator
Recipe = Callable[[Array, Rng], Any]
MOST_SINGLED_OUT = 6  # inputs that also change on their own


class Change(NamedTuple):
    kinds: tuple[str, ...]
    label: str
    make: Callable[[Sequence[Any], Rng], Changed]
    places: Sequence[int]
    tag: str = ""  # which sizes it is worth combining with
    ties: int = 0  # see `Leeway`


def _rows(x: Array) -> Array:
    """The number of each row, in a shape that broadcasts."""
    return np.arange(math.prod(x.shape[:-1])).reshape((*x.shape[:-1], 1)[: x.ndim])


def _columns(x: Array) -> Array:
    """How far along its row each item is, from 0 up to 1."""
    return np.arange(x.shape[-1]) / x.shape[-1] if x.ndim else np.zeros(())


def _spread(x: Array) -> float:
    return float(max(1, np.abs(x[np.isfinite(x)]).max(initial=0) / 4))


def _planted(where: str, value: float) -> Recipe:
    def plant(x: Array, rng: Rng) -> Array:
        x = x.copy()
        at = {
            "first": [0] * x.ndim,
            "last": [n - 1 for n in x.shape],
            "middle": [n // 2 for n in x.shape],
            "tail": [max(n - 3, 0) for n in x.shape],
            "random": [rng.integers(n) for n in x.shape],
        }[where]
        x[tuple(at)] = value * _spread(x)
        return x

    return plant


def _diagonal(x: Array, _: Rng) -> Array:
    """A spike in each row, a lane further on each time."""
    width = x.shape[-1] if x.ndim else 1
    return np.where(_rows(x) % width / width == _columns(x), 1000 * _spread(x), x)


# Kinds, label, recipe, and whether all inputs change together, each alone, both, or a lone one.
# Far values come one input at a time, or their products would dwarf a mask of -1e9.
MAGNITUDES: list[tuple[str, str, Recipe, str]] = [
    ("large", "values times 100", lambda x, _: x * 100, "both"),
    ("large", "values plus 10000", lambda x, _: x + 1e4, "both"),
    ("large", "values times 1e6", lambda x, _: x * 1e6, "each"),
    ("large", "values times 8", lambda x, _: x * 8, "all"),
    ("large", "values plus 1000", lambda x, _: x + 1e3, "each"),
    ("large", "rows of unlike sizes", lambda x, _: x * 30.0 ** (_rows(x) % 3), "all"),
    ("large", "rising values", lambda x, _: x + 120 * _columns(x), "each"),
    ("tiny", "values times 1e-3", lambda x, _: x * 1e-3, "both"),
    ("tiny", "values times 1e-10", lambda x, _: x * 1e-10, "all"),
    ("tiny", "some values zero", lambda x, rng: x * rng.integers(2, size=x.shape), "all"),
    ("tiny", "a row of zeros", lambda x, _: x * (_rows(x) > 0), "each"),
    ("tiny", "only zeros", lambda x, _: np.zeros_like(x), "each"),
    ("negative", "only negative values", lambda x, _: -np.abs(x) - 0.5, "both"),
    ("negative", "only positive values", lambda x, _: np.abs(x) + 0.5, "all"),
    ("negative", "values of either sign", lambda x, rng: x * rng.choice([-1, 1], x.shape), "all"),
    ("negative large", "values minus 200", lambda x, _: x - 200, "each"),
    ("negative large", "values minus 30000", lambda x, _: x - 3e4, "each"),
    ("negative large", "values minus 1e6", lambda x, _: x - 1e6, "each"),
    ("negative large", "values below -1e10", lambda x, _: -1e10 * (1 + np.abs(x)), "lone"),
    ("ties", "constant rows", lambda x, _: 0 * x + x[(..., slice(1))[: 1 + x.ndim]], "each"),
]
# Scales and variances stay positive, and near enough to their size not to overflow a quotient.
KEEP_SIGN = ("values times 100", "values times 8", "values times 1e-3")
TAGS = {
    "only positive values": "long",
    "only negative values": "tail",
    "values minus 200": "tail",
    "rising values": "blocks",
}


def _halves(low: int, high: int, unit: float, ends: Sequence[float] = ()) -> Recipe:
    """Values halfway between integers, times `unit`. `ends` recur, so that each block has them."""

    def halves(x: Array, rng: Rng) -> Array:
        y = np.asarray(rng.integers(low, high, x.shape) + 0.5)
        if x.ndim:
            diagonal = (_rows(x) + np.arange(x.shape[-1])) % min(x.shape[-1], 8)
            for n, end in enumerate(ends):
                y[diagonal == n] = end
        return y * unit

    return halves


def _among(*options: float) -> Recipe:
    return lambda x, rng: rng.choice(options, x.shape)


def _between_floats(bits: int) -> Recipe:
    def between(x: Array, _: Rng) -> Array:
        fraction, exponent = np.frexp(x)
        return np.ldexp((np.floor(fraction * 2**bits) + 0.5) / 2**bits, exponent)

    return between


def _power_of_two(x: Array | float) -> float:
    size = float(np.median(np.abs(np.asarray(x, F64))))
    return 2.0 ** math.floor(math.log2(size)) if 0 < size < math.inf else 1.0


class Changes:
    def __init__(self, values: Sequence[Any], domains: dict[int, Domain], names: Sequence[str]):
        self.values, self.domains, self.names = values, domains, names

    def _of(self, sort: type[D]) -> dict[int, D]:
        return {i: domain for i, domain in self.domains.items() if isinstance(domain, sort)}

    def _signed(self) -> list[int]:
        return [i for i, domain in self._of(Floats).items() if domain.signed]

    def _floats(
        self, kinds: str, label: str, recipe: Recipe, places: list[int], tag: str = ""
    ) -> Change:
        def make(values: Sequence[Any], rng: Rng) -> Changed:
            return {i: recipe(values[i].astype(F64), rng) for i in places if values[i].size}

        if len(places) == 1 and (len(self.domains) > 1 or kinds in ("nan", "inf")):
            label += f" in {self.names[places[0]]}"
        return Change(tuple(kinds.split()), label, make, places, tag)

    def all(self) -> list[Change]:
        makers = self._special, self._magnitudes, self._spikes, self._ties
        others = self._integers, self._masks, self._indices
        return [change for maker in (*makers, *others) for change in maker()]

    def _special(self) -> Iterator[Change]:
        for kind, value in ("nan", np.nan), ("inf", np.inf), ("inf", -np.inf):
            for i in singled_out([*self._of(Floats)]):
                # A maximum may keep a NaN from one position only.
                for where in "first", "random", "last":
                    recipe = _planted(where, value)
                    tag = "tail" if (kind, where) == ("nan", "last") else ""
                    change = self._floats(kind, str(value), recipe, [i], tag)
                    yield change._replace(label=f"{change.label} ({where} item)")
        for i in singled_out(self._signed()):
            for label, recipe in [
                ("rows that start with -inf", lambda x, _: np.where(_columns(x) < 0.6, -np.inf, x)),
                ("a row of -inf", lambda x, _: np.where(_rows(x) == 0, -np.inf, x)),
            ]:
                yield self._floats("inf", label, recipe, [i], "blocks")

    def _magnitudes(self) -> Iterator[Change]:
        for kinds, label, recipe, how in MAGNITUDES:
            places = [*self._of(Floats)] if label in KEEP_SIGN else self._signed()
            if label == "some values zero":  # probabilities may be zero, where scales may not
                places = [i for i in self._of(Floats) if i in places or self.domains[i].habits]
            together = [places] if places and (how in ("all", "both") or len(places) == 1) else []
            alone = [
                [i] for i in singled_out(places) if how in ("each", "both") and len(places) > 1
            ]
            for chosen in *together, *alone:
                yield self._floats(kinds, label, recipe, chosen, TAGS.get(label, ""))

    def _spikes(self) -> Iterator[Change]:
        for i in singled_out(self._signed()):
            for where, factor, tag in [
                ("first", 1000, "long"),
                ("middle", 1000, "long"),
                ("last", 1000, "tail long longest"),
                ("tail", 1000, "tail"),
                ("random", 12, "blocks"),
                ("first", -1000, ""),
                ("last", -1000, "tail"),
            ]:
                label = f"a {'spike' if factor > 0 else 'negative spike'} in the {where} position"
                recipe = _planted(where, factor)
                yield self._floats("spikes large", label, recipe, [i], tag)
            yield self._floats("spikes large", "a spike in each row", _diagonal, [i], "square")

    def _ties(self) -> Iterator[Change]:
        """Ties must be exact, so whatever may be a scale becomes a power of two."""
        signed = self._signed()
        scales = {
            i: math.copysign(_power_of_two(x), np.max(x))
            for i, x in enumerate(self.values)
            if (isinstance(x, float | np.floating) and 0 < abs(float(x)) < math.inf)
            or (isinstance(self.domains.get(i), Floats) and i not in signed)
        }
        units = {2.0**-n for n in range(-1, 8)} | {u for s in scales.values() for u in (s, 1 / s)}
        recipes: list[tuple[str, Recipe, int]] = [
            ("few distinct values", _among(*range(-1, 4)), 3),
            ("whole numbers", _among(*range(-11, 14)), 3),
            *((f"odd multiples of {u / 2:g}", _halves(-6, 7, u), 3) for u in sorted(units)),
            *((f"halves up to {n}", _halves(1 - n, n - 1, 1, [n]), 3) for n in (7, 8, 127, 128)),
            *((f"halves from 0 to {n}", _halves(0, n, 1, [n, 0]), 3) for n in (15, 255)),
            *((f"ties for floats of {n} bits", _between_floats(n), 3) for n in (4, 8, 11)),
            *((f"values equal to {self.names[i]}", _among(-s, 0, s), 1) for i, s in scales.items()),
            *((f"values of 0 and {n}", _among(0, n), 1) for n in (1, -1, 3, -3, 6)),
        ]
        largest = sorted(signed, key=lambda i: -self.values[i].size)
        for n, (label, recipe, least) in enumerate(recipes if signed else ()):
            sizes = np.abs(recipe(np.ones(256), np.random.default_rng(0)))
            kinds = "ties" + " large" * bool(sizes.max() > 16) + " tiny" * bool(sizes.min() < 0.003)
            change = self._floats(kinds, label, recipe, signed if n < 2 else largest[:1])

            def make(values: Sequence[Any], rng: Rng, change: Change = change) -> Changed:
                exact = {i: np.full(np.shape(values[i]), scale) for i, scale in scales.items()}
                return {**exact, **change.make(values, rng)}

            tag = "tail blocks" if not n else "few" if n > 1 and least > 1 else ""
            yield change._replace(make=make, ties=least, tag=tag)

    def _integers(self) -> Iterator[Change]:
        domains = self._of(Integers)

        def change(label: str, choices: dict[int, list[int]], tag: str = "") -> Change:
            def make(values: Sequence[Any], rng: Rng) -> Changed:
                return {
                    i: rng.choice(np.array(options, values[i].dtype), values[i].shape)
                    for i, options in choices.items()
                }

            if len(choices) == 1 < len(self.domains):
                label += f" in {self.names[next(iter(choices))]}"
            return Change(("integers",), label, make, [*choices], tag)

        def powers(d: Integers, bits: int) -> list[int]:
            near = (sign * 2**n + k for n in range(bits) for sign in (1, -1) for k in (-1, 0, 1))
            return [n for n in near if d.low <= n <= d.high]

        if not domains:
            return
        # Past 32,768 terms, products of two bytes may overflow any correct 32-bit sum.
        long = "long longest" if len(domains) == 1 else "long"
        each = singled_out([*domains])
        yield change("the largest integers", {i: [d.high] for i, d in domains.items()}, long)
        yield change("the least integers", {i: [d.low] for i, d in domains.items()}, "tail long")
        for at in each if len(domains) > 1 else ():
            mixed = {i: [d.low if i == at else d.high] for i, d in domains.items()}
            yield change(f"the largest integers, and the least in {self.names[at]}", mixed)
        limits = {i: [d.low, d.low + 1, 0, d.high - 1, d.high] for i, d in domains.items()}
        yield change("integers at their limits", limits, "tail")
        high = {i: [*range(d.high - 30, d.high + 1)] for i, d in domains.items()}
        yield change("integers near the largest", high, long)
        for at in each:
            for bits in sorted(
                {min(n, domains[at].high.bit_length() + 1) for n in (8, 13, 26, 64)}
            ):
                yield change(f"powers of two below 2^{bits}", {at: powers(domains[at], bits)})
            yield change("only zeros", {at: [0]})

    def _masks(self) -> Iterator[Change]:
        patterns: list[tuple[str, Recipe, str]] = [
            ("all {on}", lambda x, _: True, "long"),
            ("all {off}", lambda x, _: False, ""),
            ("random", lambda x, rng: (rng.random(x.shape) < 0.5) | (_columns(x) == 0), "tail"),
            ("{off} in one row", lambda x, _: _rows(x) > 0, ""),
            ("{off} at the start of each row", lambda x, _: _columns(x) >= 0.6, "blocks"),
            ("{on} only at the start of each row", lambda x, _: _columns(x) == 0, ""),
        ]

        def make(i: int, mask: Mask, pattern: Recipe, values: Sequence[Any], rng: Rng) -> Changed:
            chosen = np.broadcast_to(pattern(values[i], rng), values[i].shape)
            return {i: np.where(chosen, mask.on, mask.off)}

        masks = self._of(Mask)
        for i in singled_out([*masks]):
            on, off = np.array([masks[i].on, masks[i].off], self.values[i].dtype)
            for label, pattern, tag in patterns:
                label = f"{self.names[i]} {label.format(on=on, off=off)}"
                yield Change(("masks",), label, partial(make, i, masks[i], pattern), [i], tag)

    def _indices(self) -> Iterator[Change]:
        patterns: list[tuple[str, Callable[[Indices, Array, Shapes, Rng], Any]]] = [
            ("other indices", lambda d, x, shapes, rng: d.drawn(x.shape, shapes, rng)),
            ("only the highest index", lambda d, x, shapes, _: d.top(shapes)),
            ("only the lowest index", lambda d, *_: min(d.low, d.example.min())),
            ("repeated indices", lambda d, x, _, rng: rng.choice(x.ravel()[-2:], x.shape)),
        ]
        indices = self._of(Indices)

        def make(i: int, pattern: Callable[..., Any], values: Sequence[Any], rng: Rng) -> Changed:
            shapes = {j: values[j].shape for j in self.domains}
            return {i: np.full(values[i].shape, pattern(indices[i], values[i], shapes, rng))}

        for i in singled_out([*indices]):
            for label, pattern in patterns:
                label = f"{label} in {self.names[i]}"
                yield Change(("indices",), label, partial(make, i, pattern), [i])


def singled_out(places: list[int]) -> list[int]:
    """Of many inputs, the first, the last and some between."""
    if len(places) <= MOST_SINGLED_OUT:
        return places
    return [places[round(n)] for n in np.linspace(0, len(places) - 1, MOST_SINGLED_OUT)]
