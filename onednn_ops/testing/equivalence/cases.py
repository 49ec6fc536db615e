"""Awkward cases derived from one example: sizes, values and layouts, alone and combined."""

import math
import zlib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.testing.equivalence.changes import Change, singled_out
from onednn_ops.testing.equivalence.costs import TOO_COSTLY
from onednn_ops.testing.equivalence.links import Example, Link, Sizes
from onednn_ops.testing.equivalence.scaling import Scaling
from onednn_ops.testing.forms import LAYOUTS
from onednn_ops.testing.subject import is_array, is_float_array

KINDS = (
    "layouts", "sizes", "long", "empty", "nan", "inf", "large", "tiny", "negative", "spikes",
    "ties", "integers", "masks", "indices",
)  # fmt: skip
# Below, at and past the widths of vectors and tiles; the tags choose changes to combine with.
LENGTHS = dict.fromkeys([1, 2, 3, 7, 31, 64, 67, 257, 331, 1024, 1031], "")
LENGTHS |= {67: "tail", 331: "blocks"}
LONG_LENGTHS = {2083: "", 4133: "long", 70001: "longest"}
# By tag: a spike in every lane, and ties that all fall to the scalar loop after a vector one.
ENDINGS = {"square": (131, 131), "few": (2, 7)}
COMBINATIONS = 24
# Where each new shape or stride is compiled anew, only these are tried.
FEW_LENGTHS = (67, 4133, 70001)
FEW_LAYOUTS = ("contiguous", "transposed", "sliced", "broadcast")
UNWRITABLE = ("read-only", "broadcast")


class Case(NamedTuple):
    kinds: tuple[str, ...]
    label: str
    sizes: Sizes
    change: Change | None = None
    layout: str = ""
    laid_out: Sequence[int] = ()
    left_out: str = ""  # why, if it is not to run
    share: float = 0  # of the most that one case may cost

    def inputs(self, values: Sequence[Any]) -> list[Any]:
        return [LAYOUTS[self.layout](x) if i in self.laid_out else x for i, x in enumerate(values)]


class OutOfRange(Exception):
    pass


def _holds(rounded: Array, exact: Array) -> bool:
    """Not if values overflow, or if an offset leaves nothing of their differences."""
    flattened = rounded.min() == rounded.max() != 0 and exact.min() < exact.max()
    return not flattened and np.isinf(rounded).sum() == np.isinf(exact).sum()


class Cases:
    def __init__(
        self,
        example: Example,
        changes: Sequence[Change],
        scaling: Scaling,
        names: Sequence[str],
        writes: Sequence[int],
        seed: int,
    ) -> None:
        self.example, self.changes, self.scaling = example, changes, scaling
        self.names, self.writes, self.seed = names, writes, seed
        self._resized = cache(self._resize)

    def _rng(self, label: str) -> np.random.Generator:
        """One for each case, so that skipping some leaves the others as they were."""
        return np.random.default_rng([self.seed, zlib.crc32(label.encode())])

    def _resize(self, sizes: tuple[tuple[Link, int], ...]) -> list[Any]:
        return self.example.resized(dict(sizes), self._rng(self._shapes(dict(sizes))))

    @np.errstate(all="ignore")
    def values(self, case: Case) -> list[Any]:
        values = list(self._resized(tuple(case.sizes.items())))
        if not case.change:
            return values
        changed = case.change.make(values, self._rng(case.label))
        for i, new in changed.items():
            old = values[i]
            values[i] = np.asarray(new).astype(old.dtype) if is_array(old) else type(old)(new)
            if is_float_array(old) and old.size and not _holds(values[i], np.asarray(new)):
                raise OutOfRange(f"{old.dtype} cannot hold the values")
        return self.example.conformed(values, [i for i in changed if is_array(values[i])])

    def _shapes(self, sizes: Sizes) -> str:
        shapes = [*map(str, self.example.shapes(sizes).values())]
        return f"shapes {', '.join(shapes[:12])}{', ...' * (len(shapes) > 12)}"

    def _can_take(self, i: int, layout: str) -> bool:
        if layout == "broadcast" and self.example.domains[i].habits:
            return False  # it repeats the first row, which would break the pattern
        return layout not in UNWRITABLE or i not in self.writes

    def _case(
        self,
        sizes: Sizes,
        kinds: tuple[str, ...] = (),
        change: Change | None = None,
        layout: str = "",
        laid_out: Sequence[int] = (),
    ) -> Case:
        labels = [change.label] if change else []
        if layout:
            laid_out = [i for i in laid_out if self._can_take(i, layout)]
            which = self.names[laid_out[0]] if len(laid_out) == 1 else "inputs"
            labels.append(f"{layout} {which}")
        if self.example.shapes(sizes) != self.example.shapes({}):
            labels.append(self._shapes(sizes))
        kinds = (*(change.kinds if change else ()), *kinds, *["layouts"] * bool(layout))
        return Case(kinds, ", ".join(labels), sizes, change, layout, laid_out)

    def all(self, compiles: bool) -> Iterator[Case]:
        """Single changes come first, so that a combination is blamed only when it is needed."""

        def sparing(case: Case, needed: bool) -> Case:
            spared = compiles and not needed
            return case._replace(left_out="spares a compilation") if spared else case

        yield Case((), "the example", {})
        base, arrays = self.scaling.base(), [*self.example.domains]
        for layout in LAYOUTS if arrays else ():
            for which in [arrays, *([i] for i in singled_out(arrays) if len(arrays) > 1)]:
                case = self._case(base, (), None, layout, which)
                if case.laid_out:
                    yield sparing(case, layout in FEW_LAYOUTS and which is arrays)
        for change in self.changes:
            yield self._case(base, (), change)
        for sizes, needed in self._short_sizes():
            yield sparing(self._case(sizes, ("sizes",)), needed)
        for link in self.scaling.links:
            empty = self._case(self.scaling.with_length(link, 0), ("empty", "sizes"))
            yield sparing(empty, link is self.scaling.links[0])
            for length, tag in {**LENGTHS, **LONG_LENGTHS}.items():
                for case in self._along(link, length, tag):
                    yield case if case.left_out else sparing(case, length in FEW_LENGTHS)
        for change in self.changes:
            if change.tag in ENDINGS:
                sizes = self.scaling.ending_in(change.places[0], ENDINGS[change.tag])
                yield sparing(self._case(sizes, ("sizes",), change), False)
        if len(self.scaling.links) > 1:
            tiles = self._case(self.scaling.tiled(), ("sizes",))
            affordable = self.scaling.affords(tiles.sizes)
            yield sparing(tiles, False) if affordable else tiles._replace(left_out=TOO_COSTLY)
        for case in self._combinations():
            yield sparing(case, False)
        yield Case((), "the example, after the other cases", {})

    def _short_sizes(self) -> Iterator[tuple[Sizes, bool]]:
        scaling = self.scaling
        # Unlike lengths all round, which also makes every size symbolic in one compilation.
        yield from ((scaling.all_near(n), True) for n in ([5, 7, 9, 11], [1]) if scaling.links)
        for link in scaling.links:
            next_odd = (link.length(link.size) + 1) | 1
            for length in next_odd, *(n for n in LENGTHS if n < 256):
                yield scaling.with_length(link, length), length in FEW_LENGTHS
        if len(scaling.links) > 1:
            yield scaling.all_near([37, 19, 35, 5]), False

    def _along(self, link: Link, length: int, tag: str) -> Iterator[Case]:
        """One length of one link, with the changes that are most likely to matter there."""
        sizes = self.scaling.with_length(link, length)
        kinds = ("long", "sizes") if length in LONG_LENGTHS else ("sizes",)
        arrays = {i for i, _ in link.axes}
        changes = [c for c in self.changes if tag in c.tag.split() and arrays & {*c.places}]
        plain: list[Change | None] = [None] if length >= 256 else []
        share = self.scaling.share(link, length) if length >= 256 else 0
        # The lesser long axis is for functions that cannot afford the next.
        if length == min(LONG_LENGTHS) and self.scaling.share(link, 2 * length) <= 1:
            return
        for n, change in enumerate([*plain, *changes]):
            case = self._case(sizes, kinds, change)._replace(share=share)
            affordable = share <= 1 and n * share <= 0.75
            yield case if affordable else case._replace(left_out=TOO_COSTLY)

    def _combinations(self) -> Iterator[Case]:
        rng, links = self._rng("combinations"), self.scaling.links
        changes = [
            change for change in self.changes if not {"ties", "nan", "inf"} & {*change.kinds}
        ]
        layouts = [*LAYOUTS][1:]
        for n in range(COMBINATIONS if changes else 0):
            sizes, kinds = self.scaling.base(), ("sizes",) * bool(links)
            if links:
                link, length = links[n % len(links)], int(rng.choice([5, 19, 67, 131, 1031]))
                cheap = length < 256 or self.scaling.share(link, length) < 0.05
                sizes = self.scaling.with_length(link, length if cheap else 131)
            change, layout = changes[rng.integers(len(changes))], layouts[n % len(layouts)]
            yield self._case(sizes, kinds, change, layout, [*self.example.domains])


def longest_sum(values: Sequence[Any], results: Sequence[Any] = ()) -> int:
    """How many terms may have gone into one result."""
    arrays = [x for x in values if is_array(x)]
    fewest = min((y.size for y in results if y.size), default=math.inf)
    return max((max((*x.shape, math.ceil(x.size / fewest))) for x in arrays), default=1)
