"""Axes that change together, and the example in other shapes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onednn_ops.base.sizes import ceil_div
from onednn_ops.testing.equivalence.domains import Axis, Domain, Mask, Shapes

NUMBER = -1  # in place of an axis, for an integer argument that gives a length


@dataclass(frozen=True)
class Link:
    """Axes whose lengths are multiples of one size."""

    axes: tuple[Axis, ...]
    factors: tuple[int, ...]
    size: int  # in the example
    step: int = 1  # the reference takes only multiples of this
    # A link that this one never outgrows, as causal queries never outnumber their keys.
    within: "Link | None" = field(default=None, compare=False)

    def near(self, length: int) -> int:
        """The least size that makes the longest of these axes at least `length`."""
        return ceil_div(length, self.length(self.step)) * self.step

    def length(self, size: int) -> int:
        return size * max(self.factors)


Sizes = Mapping[Link, int]


class Example:
    """The example's values, and others like them in other shapes."""

    def __init__(self, values: Sequence[Any], domains: dict[int, Domain]) -> None:
        self.values, self.domains = values, domains

    def shapes(self, sizes: Sizes) -> Shapes:
        shapes = {i: [*self.values[i].shape] for i in self.domains}
        for link, size in sizes.items():
            for (i, axis), factor in zip(link.axes, link.factors, strict=True):
                if axis != NUMBER:
                    shapes[i][axis] = factor * size
        return {i: tuple(shape) for i, shape in shapes.items()}

    def resized(self, sizes: Sizes, rng: np.random.Generator) -> list[Any]:
        values, shapes = _with_numbers(self.values, sizes), self.shapes(sizes)
        for i, domain in self.domains.items():
            if any(shapes[j] != self.values[j].shape for j in (i, *(j for j, _ in domain.bounds))):
                drawn = np.asarray(domain.drawn(shapes[i], shapes, rng))
                values[i] = domain.conformed(drawn, shapes)
        return values

    def cut(self, values: Sequence[Any], link: Link, start: int, stop: int) -> list[Any]:
        """`values` with only a part of each of a link's axes."""
        values = _with_numbers(values, {link: stop - start})
        for (i, axis), factor in zip(link.axes, link.factors, strict=True):
            if axis != NUMBER:
                part = (*[slice(None)] * axis, slice(factor * start, factor * stop))
                values[i] = values[i][part].copy(order="A")
        return self.conformed(values, self.domains)

    def allows(self, sizes: Sizes) -> bool:
        return all(self.domains[i].allows(shape) for i, shape in self.shapes(sizes).items())

    def unmasked(self, values: Sequence[Any]) -> list[Any]:
        """With the first item of each row of each mask let through."""
        values = list(values)
        for i, domain in self.domains.items():
            if isinstance(domain, Mask):
                values[i] = values[i].copy()
                values[i][..., :1] = domain.on
        return values

    def conformed(self, values: list[Any], which: Iterable[int]) -> list[Any]:
        shapes = {i: values[i].shape for i in self.domains}
        changed = {i: self.domains[i].conformed(values[i], shapes) for i in which}
        return [changed.get(i, x) for i, x in enumerate(values)]


def _with_numbers(values: Sequence[Any], sizes: Sizes) -> list[Any]:
    numbers = {
        i: factor * size
        for link, size in sizes.items()
        for (i, axis), factor in zip(link.axes, link.factors, strict=True)
        if axis == NUMBER
    }
    return [type(x)(numbers[i]) if i in numbers else x for i, x in enumerate(values)]


def length_of(values: Sequence[Any], axis: Axis) -> int:
    return int(values[axis[0]] if axis[1] == NUMBER else values[axis[0]].shape[axis[1]])
