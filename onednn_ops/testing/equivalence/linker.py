"""Finds which axes must change together, by asking the reference about other shapes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, combinations, islice
from typing import TypeVar

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.testing.closeness import difference, typical_size
from onednn_ops.testing.equivalence.domains import Axis, Mask, Probe, same
from onednn_ops.testing.equivalence.links import NUMBER, Example, Link, length_of
from onednn_ops.testing.subject import is_array

T = TypeVar("T")
GUESSES = 48  # of each sort, for one link


def _subsets(items: Sequence[T]) -> Iterator[tuple[T, ...]]:
    every = chain.from_iterable(combinations(items, n) for n in range(len(items) + 1))
    return islice(every, GUESSES)


class Linker:
    def __init__(self, example: Example, probe: Probe) -> None:
        self.example, self.values, self.probe = example, example.values, probe
        self.usual = probe(self.values) or []
        self.tried: dict[frozenset[Axis], Link | None] = {}

    def _length(self, axis: Axis) -> int:
        return length_of(self.values, axis)

    def _place(self, axis: Axis) -> tuple[int, int]:
        """Axes of one length, as far from the end, are aligned."""
        return self._length(axis), axis[1] - np.ndim(self.values[axis[0]])

    def _answer(self, link: Link, size: int) -> list[Array] | None:
        if not self.example.allows({link: size}):
            return None
        return self.probe(self.example.resized({link: size}, np.random.default_rng(0)))

    def _unchecked(self, axes: Iterable[Axis]) -> Link:
        axes = sorted(axes)
        size = math.gcd(*map(self._length, axes))
        return Link(tuple(axes), tuple(self._length(axis) // size for axis in axes), size)

    def _link(self, axes: Iterable[Axis]) -> Link | None:
        """The link of these axes, if they can both grow and shrink.

        A reference that slices allows only one of those, and a length of 1 may just broadcast.
        """
        key = frozenset(axes)
        if key not in self.tried:
            link = self._unchecked(key)
            self.tried[key], size = None, link.size
            if self._answer(link, size + 1):
                step = 1
            elif size > 1 and self._answer(link, 2 * size):
                steps = [n for n in range(2, size) if size % n == 0]
                step = next((n for n in steps if self._answer(link, size + n)), size)
            else:
                return None
            if size - step < 2 or self._answer(link, size - step):
                self.tried[key] = replace(link, step=step)
        return self.tried[key]

    def _is_length(self, at: int) -> bool:
        """A number may equal a length by chance, as a zero point of 128 does. One more tells."""
        results = self.probe([x + 1 if i == at else x for i, x in enumerate(self.values)])
        return results is None or same(results, self.usual)

    def _guesses(self, seed: Axis, free: list[Axis]) -> Iterator[Sequence[Axis]]:
        """Sets of axes that may go with `seed`, the likelier first."""
        length = self._length(seed)
        equal = [axis for axis in free if self._length(axis) == length]
        numbers = [
            (i, NUMBER)
            for i, x in enumerate(self.values)
            if isinstance(x, int | np.integer) and x == length and self._is_length(i)
        ]
        if numbers:
            yield [*equal, *numbers]
        places: dict[tuple[int, int], list[Axis]] = {}
        for axis in free:
            places.setdefault(self._place(axis), []).append(axis)
        aligned = places.pop(self._place(seed))
        yield aligned
        for others in _subsets([axis for axis in equal if axis[0] != seed[0]]):
            yield [seed, *others]
        yield equal
        related = [axes for (n, _), axes in places.items() if math.gcd(n, length) > 1]
        for groups in _subsets(related):
            yield [*aligned, *chain.from_iterable(groups)]
        for others in _subsets([*chain.from_iterable(related)]):
            yield [seed, *others]

    def _free_axes(self) -> list[Axis]:
        arrays = {i: x for i, x in enumerate(self.values) if is_array(x) and x.size}
        # Kernels are written for one size of window.
        windows = [i for i, x in [*arrays.items()][1:] if x.ndim > 3 and max(x.shape[-2:]) <= 3]
        return [
            (i, axis)
            for i, x in arrays.items()
            for axis, length in enumerate(x.shape[: -2 if i in windows else None])
            if length > 1
        ]

    def inferred(self) -> list[Link]:
        free, links = self._free_axes(), []
        for seed in [*free]:
            if seed in free and (
                link := next(filter(None, map(self._link, self._guesses(seed, free))), None)
            ):
                links += self._parts(link)
                free = [axis for axis in free if axis not in link.axes]
        return self._ordered([*self._lone_batch(), *links])

    def completed(self, groups: list[tuple[list[Axis], int]], mentioned: set[int]) -> list[Link]:
        """The declared links, with the axes that they need of arrays that `axes=` left out."""
        free, links = [axis for axis in self._free_axes() if axis[0] not in mentioned], []
        for group, value in groups:
            equal = [axis for axis in free if self._length(axis) == self._length(group[0])]
            guesses = ([*group, *others] for others in _subsets(equal))
            link = next(filter(None, map(self._link, guesses)), self._unchecked(group))
            # The name stands for a whole number, so "8*k" stays a multiple of 8.
            step = math.lcm(link.step, link.size // math.gcd(link.size, value))
            links.append(replace(link, step=step))
            free = [axis for axis in free if axis not in links[-1].axes]
        return self._ordered(links)

    def fixed(self, links: Sequence[Link], names: Sequence[str]) -> str:
        """In words, the axes that no link changes."""
        linked = {axis for link in links for axis in link.axes}
        left = [(i, axis) for i, axis in self._free_axes() if (i, axis) not in linked]
        return ", ".join(f"axis {axis} of {names[i]}" for i, axis in left)

    def _lone_batch(self) -> list[Link]:
        """A batch of one, unless the inputs have other axes of 1 and so may be broadcasting."""
        arrays = {i: self.values[i] for i in self.example.domains}
        rank = max((x.ndim for x in arrays.values()), default=0)
        batched = [i for i, x in arrays.items() if x.ndim == rank > 1 and x.shape[0] == 1]
        if not batched or any(1 in arrays[i].shape[1:] for i in batched):
            return []
        matrices = {x.shape for x in arrays.values() if x.ndim == 2}
        if rank == 2 and len(matrices) > len(batched):
            return []
        link = self._link((i, 0) for i in batched)
        grown = link and self._answer(link, 2)
        return [link] if link and grown and self._result_axes(grown) else []

    def _result_axes(self, results: list[Array]) -> list[Axis]:
        """Which axes of the results differ in length from the example's."""
        return [
            (i, axis)
            for i, (y, usual) in enumerate(zip(results, self.usual, strict=False))
            for axis, (new, old) in enumerate(zip(y.shape, usual.shape, strict=False))
            if new != old
        ]

    def _parts(self, link: Link) -> list[Link]:
        """Aligned axes part only where the reference seems meant for that.

        A plain attention takes values of any width, yet few kernels for it do.
        """
        if len(link.axes) < 2 or len({*map(self._place, link.axes)}) > 1:
            return [link]
        domains = [self.example.domains.get(i) for i, _ in link.axes]
        if not all(domains) or all(isinstance(domain, Mask) for domain in domains[1:]):
            return [link]
        first = self._link(link.axes[:1])
        rest = first and self._link(link.axes[1:])
        if not first or not rest:
            return [link]
        ours, theirs = (
            {i for i, _ in self._result_axes(self._answer(part, part.size + part.step) or [])}
            for part in (first, rest)
        )
        return [first, rest] if ours & theirs or self._minds_position(first) else [link]

    def _minds_position(self, link: Link) -> bool:
        """Whether rows get other results when their neighbours are cut, as causal queries do."""
        kept = link.size - link.step
        for start in (0, link.step) if kept > 0 and max(link.factors) == 1 else ():
            results = self.probe(self.example.cut(self.values, link, start, start + kept)) or []
            for i, axis in self._result_axes(results)[:1]:
                if self.usual[i].shape[axis] == link.size:
                    rows = self.usual[i].take(range(start, start + kept), axis)
                    if difference(results[i], rows, rtol=0.02, atol=0.02 * typical_size(rows)):
                        return True
        return False

    def _ordered(self, links: list[Link]) -> list[Link]:
        def ends(link: Link) -> set[tuple[int, int]]:
            return {(axis, np.ndim(self.values[i])) for i, axis in link.axes}

        def beside(link: Link) -> Callable[[Link], bool]:
            arrays = {i for i, _ in link.axes}
            return lambda other: (
                other.size >= link.size
                and bool(ends(other) & ends(link))
                and other.axes[0][0] not in arrays
                and other.axes > link.axes
            )

        ordered = []
        for link in links:
            longer = next(filter(beside(link), links), None)
            within = longer if longer and self._minds_position(link) else None
            ordered.append(replace(link, within=within))
        return ordered
