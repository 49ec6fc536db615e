"""Chooses sizes that the reference accepts and that can be afforded."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import is_float
from onednn_ops.testing.equivalence import costs
from onednn_ops.testing.equivalence.domains import Probe
from onednn_ops.testing.equivalence.links import NUMBER, Example, Link, Sizes

USUAL_ITEMS = 1 << 14  # a larger example is cut down for most cases
USUAL_LINES = 10_000
MOST_ITEMS = 1 << 16  # that a case has before its other axes shrink


class Scaling:
    def __init__(
        self,
        example: Example,
        links: Sequence[Link],
        probe: Probe,
        cost: Callable[[Sequence[Any]], costs.Cost | None],
    ) -> None:
        self.example, self.links, self.probe, self.cost = example, links, probe, cost
        self.forecasts: dict[Link, costs.Forecast] = {}
        # Before Python 3.12, cached_property would run the user's code under a lock of the class.
        self.base, self._small = cache(self._find_base), cache(self._find_small)

    def _values(self, sizes: Sizes) -> list[Any]:
        return self.example.resized(sizes, np.random.default_rng(0))

    def _items(self, sizes: Sizes) -> int:
        return max(map(math.prod, self.example.shapes(sizes).values()), default=0)

    def _with(self, sizes: Sizes, link: Link, size: int) -> Sizes:
        changed = {**sizes, link: size}
        for short in self.links:
            if short.within and changed[short] > changed[short.within]:
                leader = short if short == link else short.within
                changed[short] = changed[short.within] = changed[leader]
        return changed

    def _first_accepted(self, sizes: Sizes, link: Link, lengths: Sequence[int]) -> Sizes:
        for size in dict.fromkeys(map(link.near, lengths)):
            changed = self._with(sizes, link, size)
            if size == sizes[link] or self.probe(self._values(changed)):
                return changed
        return sizes

    def _find_base(self) -> Sizes:
        """The example's sizes, with leading axes cut until it is quick to run."""
        sizes: Sizes = {link: link.size for link in self.links}
        for least in 4, 64:
            for link in self.links if least == 64 else self.links[:-1]:
                excess = self._items(sizes) / USUAL_ITEMS
                sizes = self._cut(sizes, link, excess, least if self._leads(link) else 32)
        # Loops in Python are slow long before the arrays are large.
        for least in 16, 4:
            for link in self.links:
                cost = self.cost(self._values(sizes))
                if not cost or cost.lines <= USUAL_LINES:
                    return sizes
                shortest = least // 2 if self._leads(link) else least * 2
                sizes = self._cut(sizes, link, cost.lines / USUAL_LINES, shortest)
        return sizes

    def _cut(self, sizes: Sizes, link: Link, excess: float, least: int) -> Sizes:
        now = link.length(sizes[link])
        length = max(int(now / excess), least) if excess > 1 else now
        return self._first_accepted(sizes, link, [length]) if length < now else sizes

    def _leads(self, link: Link) -> bool:
        return all(axis < np.ndim(self.example.values[i]) - 1 for i, axis in link.axes)

    def _find_small(self) -> Sizes:
        """Short axes to go beside a long one."""
        sizes = self.base()
        for link in self.links:
            i, axis = link.axes[0]
            outer = 0 <= axis < np.ndim(self.example.values[i]) - 2
            lengths = [
                n for n in (1, 2, 3, 4, 8, 16, 32)[not outer :] if n < link.length(sizes[link])
            ]
            sizes = self._first_accepted(sizes, link, lengths)
        return sizes

    def with_length(self, link: Link, length: int) -> Sizes:
        size = link.near(length)
        sizes = self._with(self.base(), link, size)
        roomy = length < 256 and self._items(sizes) <= MOST_ITEMS
        return (
            sizes
            if roomy or size == link.size + link.step
            else self._with(self._small(), link, size)
        )

    def ending_in(self, place: int, lengths: Sequence[int]) -> Sizes:
        """With those lengths for the last axes of one array."""
        sizes, ndim = self._small(), self.example.values[place].ndim
        for axis, length in enumerate(lengths, ndim - len(lengths)):
            for link in self.links:
                if axis >= 0 and (place, axis) in link.axes:
                    sizes = self._with(sizes, link, link.near(length))
        return sizes

    def all_near(self, lengths: Sequence[int]) -> Sizes:
        """Every link changed, as far as the reference allows: the last gets the first length."""
        sizes = self._small()
        for n, link in enumerate(reversed(self.links)):
            length = lengths[n] if n < len(lengths) else min(lengths[-1], 3)
            sizes = self._first_accepted(sizes, link, [length, length + 1])
        return sizes

    def tiled(self) -> Sizes:
        """The last three links all past two tiles of 64. The reference may not accept them."""
        sizes = self._small()
        for link, length in zip(reversed(self.links), (131, 139, 149), strict=False):
            sizes = self._with(sizes, link, link.near(length))
        return sizes

    def affords(self, sizes: Sizes) -> bool:
        """For several long axes at once, going by the cost of a quarter of each."""
        if self._items(sizes) > MOST_ITEMS:
            return False
        less = {link: min(n, link.near(max(link.length(n) // 4, 16))) for link, n in sizes.items()}
        growth = math.prod(sizes[link] / less[link] for link in sizes)
        cost = self.cost(self._values(less))
        return bool(cost and cost.share() * growth <= 1)

    def share(self, link: Link, length: int) -> float:
        """How much of the budget for one case that length takes."""
        if link not in self.forecasts:
            self.forecasts[link] = costs.Forecast(
                lambda n: self.cost(self._values(self._with(self._small(), link, link.near(n)))),
                self._mixes(link),
                len({i for i, _ in link.axes}),
            )
        items = self._items(self.with_length(link, length))
        return max(
            self.forecasts[link].share(length), costs.BYTES_PER_ITEM * items / costs.MOST_BYTES
        )

    def _mixes(self, link: Link) -> bool:
        """Whether the link is a sequence whose every item has a say in the results of the others.

        Along the last axis of floats, that is a softmax or a norm, and takes linear work.
        """
        size = link.near(48)
        values = self._values(self._with(self._small(), link, size))
        axes = [(i, axis) for i, axis in link.axes if axis != NUMBER]
        first, axis = values[axes[0][0]], axes[0][1]
        if link.within or (axis == first.ndim - 1 and is_float(first.dtype)):
            return bool(link.within)
        changed = list(values)
        for i, axis in axes:  # the first half repeats the middle item
            length = values[i].shape[axis]
            changed[i] = values[i].take(np.maximum(np.arange(length), length // 2), axis)
        return any(
            y.take(-1, axis).tobytes() != other.take(-1, axis).tobytes()
            for y, other in zip(self.probe(values) or (), self.probe(changed) or (), strict=False)
            for axis, length in enumerate(y.shape)
            if length == link.length(size) and y.shape == other.shape and is_float(y.dtype)
        )
