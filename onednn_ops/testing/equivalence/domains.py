"""What each input may hold, going by the example and by what the reference accepts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import F64, Array, is_float
from onednn_ops.testing.subject import is_array

Shape = tuple[int, ...]
Shapes = dict[int, Shape]  # of the arrays, by their place among the values
Axis = tuple[int, int]  # an array's place, and one of its axes
# The reference's results on some values, or None if it rejects them.
Probe = Callable[[Sequence[Any]], list[Array] | None]
Habit = Callable[[Array], Array]
FAR = 1 << 17  # a position past the reach of 16 bits


def _sorted(x: Array) -> Array:
    return np.sort(x, axis=-1)


def _summing_to_one(x: Array) -> Array:
    sizes = np.abs(x.astype(F64))
    sizes += sizes.sum(-1, keepdims=True) == 0
    total = sizes.sum(-1, keepdims=True)
    return np.where(np.isfinite(total), sizes / total, sizes).astype(x.dtype)


def _twin_halves(x: Array) -> Array:
    return x[..., np.arange(x.shape[-1]) % max(x.shape[-1] // 2, 1)]


def _twin_neighbours(x: Array) -> Array:
    return x[..., np.arange(x.shape[-1]) // 2 * 2]


def _symmetric(x: Array) -> Array:
    square = x.shape[-1] == x.shape[-2]
    return np.where(np.tri(x.shape[-1], dtype=bool), x, x.swapaxes(-1, -2)) if square else x


def _habits(x: Array, alone: bool) -> list[Habit]:
    """The patterns that the example has, and that a kernel may therefore rely on."""
    if not x.ndim or x.size < 4 or x.shape[-1] < 2 or (x == x.flat[0]).all():
        return []
    # A lone input that is sorted is more likely a lazy example than a promise.
    exactly: list[Habit] = [] if alone else [_sorted]
    if not is_float(x.dtype):
        return [habit for habit in exactly if np.array_equal(habit(x), x)]
    exactly += [_twin_halves, _twin_neighbours]
    if x.ndim > 1 and x.shape[-1] == x.shape[-2]:
        exactly += [_symmetric, np.tril, np.triu]
    found = [habit for habit in exactly if np.array_equal(habit(x), x)]
    total = x.astype(F64).sum(-1)
    if x.min() >= 0 and np.allclose(total, 1, 1e-4 if x.itemsize > 2 else 1e-2):
        found.append(_summing_to_one)
    return found


@dataclass
class Domain:
    """Values of which nothing is known but the example. Subclasses know more."""

    example: Array
    habits: list[Habit] = field(default_factory=list)
    # The axes that limit the values, with their lengths in the example.
    bounds: dict[Axis, int] = field(default_factory=dict, kw_only=True)

    def drawn(self, shape: Shape, shapes: Shapes, rng: np.random.Generator) -> Array:
        """New values like the example's, for a call whose arrays have `shapes`."""
        if not self.example.size:
            return np.zeros(shape, self.example.dtype)
        return self.example.ravel()[rng.integers(self.example.size, size=shape)]

    def allows(self, shape: Shape) -> bool:
        if {_twin_halves, _twin_neighbours} & {*self.habits} and shape[-1] % 2:
            return False
        return _symmetric not in self.habits or shape[-1] == shape[-2]

    def conformed(self, x: Array, shapes: Shapes) -> Array:
        """Changed values, brought back into the domain."""
        for habit in self.habits if x.size else ():
            x = np.ascontiguousarray(habit(x))
        return x


@dataclass
class Floats(Domain):
    signed: bool = True  # false for scales, variances and probabilities

    def drawn(self, shape: Shape, shapes: Shapes, rng: np.random.Generator) -> Array:
        known = np.sort(self.example.ravel()[:: 1 + self.example.size // 4099].astype(F64))
        if known.size > 1 and known[0] == known[-1] and np.isfinite(known[0]):
            # A gain of ones and a bias of zeros, as a new layer has them, hide most mistakes.
            return ((known[0] or 1) * rng.uniform(0.5, 1, shape)).astype(self.example.dtype)
        if known.size < 2 or not np.isfinite(known).all() or (known == np.rint(known)).all():
            return super().drawn(shape, shapes, rng)
        # Between the example's values, since repeats would be ties.
        at = rng.random(shape) * (known.size - 1)
        below = at.astype(np.intp)
        return (known[below] + (at - below) * np.diff(known)[below]).astype(self.example.dtype)


@dataclass
class Mask(Domain):
    on: float = 1  # lets an item through
    off: float = 0

    def drawn(self, shape: Shape, shapes: Shapes, rng: np.random.Generator) -> Array:
        """Stretched, so that padding stays at the end and a triangle stays one."""
        picks = [
            np.arange(n) * old // max(n, 1)
            for n, old in zip(shape, self.example.shape, strict=True)
        ]
        return self.example[np.ix_(*picks)]


@dataclass
class Integers(Domain):
    """Numbers to compute with, from `low` to `high`."""

    low: int = 0
    high: int = FAR


@dataclass
class Indices(Domain):
    """Indices or lengths. They reach `high` in the example's shapes, and follow `bounds`."""

    low: int = 0
    high: int = 0

    def top(self, shapes: Shapes) -> int:
        tops = []
        for (i, axis), old in self.bounds.items():
            new, gap = shapes[i][axis], old - self.high
            tops.append(new - gap if gap <= 1 else (self.high + 1) * new // old - 1)
        return min(max(min(tops, default=self.high), 0), int(np.iinfo(self.example.dtype).max))

    def drawn(self, shape: Shape, shapes: Shapes, rng: np.random.Generator) -> Array:
        top = self.top(shapes)
        x = rng.integers(min(self.low, top), top + 1, shape, self.example.dtype)
        if x.size > 1:
            x.flat[-1] = top
        old = super().drawn(shape, shapes, rng)
        return np.where(old < 0, old, x)

    def conformed(self, x: Array, shapes: Shapes) -> Array:
        top = self.top(shapes)
        x = np.asarray(np.minimum(x, top))
        if self.example.min() < 0:  # from the end, unless it is a marker such as -100
            x = np.where(x < -self.high - 1, x, np.maximum(x, -top - 1))
        x = super().conformed(x, shapes)
        ends = self.example.flat[0], self.example.flat[-1]
        if self.habits and x.size and ends[0] == 0 and ends[1] in self.bounds.values():
            x[..., 0], x[..., -1] = 0, top  # offsets, which cover their axis
        return x


def _mask(x: Array) -> Mask | None:
    if not x.ndim or not x.size:
        return None
    if x.dtype.kind == "b" or (x.size > 1 and ((x == 0) | (x == 1)).all()):
        inverted = not x.flat[0] and np.count_nonzero(x) < x.size / 2
        return Mask(x, on=0, off=1) if inverted else Mask(x)
    if is_float(x.dtype) and x.min() <= -1e4 and ((x == 0) | (x == x.min())).all():
        return Mask(x, on=0, off=x.min())
    return None


def same(a: list[Array] | None, b: list[Array] | None) -> bool:
    if a is None or b is None or len(a) != len(b):
        return False
    return all(x.shape == y.shape and x.tobytes() == y.tobytes() for x, y in zip(a, b, strict=True))


def _integers(values: Sequence[Any], at: int, main: bool, probe: Probe) -> Domain:
    """Indices, if the reference rejects large values or no longer tells them apart."""
    x, limits = values[at], np.iinfo(values[at].dtype)
    least, most = int(x.min()), int(x.max())
    axes = {(i, a): n for i, v in enumerate(values) if is_array(v) for a, n in enumerate(v.shape)}
    longest, usual = max(axes.values(), default=1), probe(values) or []

    def answer(value: int) -> list[Array] | None:
        filled = np.full(x.shape, min(value, limits.max), x.dtype)
        if value > longest and x.size > 1:
            filled.flat[::2] -= value % 5 + 1  # some functions see only differences
        results = probe([*values[:at], filled, *values[at + 1 :]])
        alike = results and [y.shape for y in results] == [y.shape for y in usual]
        return results if alike else None

    # The nearer value comes first, in case the reference makes an array of that length.
    near = answer(min(max(longest, most) + 9, limits.max - 7))
    far = near and answer(FAR + 2 * longest)
    could_index = most <= longest and (least >= -longest or (x[x < 0] == least).all())
    if far and not (could_index and same(near, far)):
        counts = least < 0 or not any(is_float(y.dtype) for y in usual)
        if x.itemsize <= 2 or (main and counts):
            return Integers(
                x, low=limits.min if least < 0 or x.itemsize <= 2 else 0, high=limits.max
            )
        reach = min(max(FAR, most, -least), limits.max)
        return Integers(x, low=-reach if least < 0 else 0, high=reach)

    def beyond(value: int) -> bool:
        results = answer(value)
        return results is None or same(results, far)

    low = 0 if least <= 0 or not far else 1  # a length of 0 is a matter for empty cases
    for length in sorted({n for n in axes.values() if n >= most}):
        if beyond(length):
            last_counts = not beyond(length - 1)
            if last_counts or most >= length - 1 or (far and not beyond(length - 2)):
                bounds = {axis: n for axis, n in axes.items() if n == length}
                others = {axis: n for axis, n in bounds.items() if axis[0] != at}
                high = max(most, length - 1) if last_counts else most
                return Indices(x, low=low, high=high, bounds=others or bounds)
            break
    return Indices(x, low=low, high=max(most, 0))


def inferred(values: Sequence[Any], probe: Probe) -> dict[int, Domain]:
    arrays = {i: x for i, x in enumerate(values) if is_array(x)}
    largest = max((x.size for x in arrays.values()), default=0)
    domains: dict[int, Domain] = {}
    for i, x in arrays.items():
        if not x.size or not (is_float(x.dtype) or x.dtype.kind in "biu"):
            domains[i] = Domain(x)
            continue
        habits, main, mask = _habits(x, len(arrays) == 1), x.size == largest, _mask(x)
        if is_float(x.dtype):
            shares = _summing_to_one in habits
            signed = not shares and (main or not (x > 0).all())
            weights = x.ndim == 1 and x.min() == x.max()
            may_mask = not shares and not weights and len(arrays) > 1
            domains[i] = mask if mask and may_mask else Floats(x, habits, signed)
        elif x.dtype.kind == "b":
            domains[i] = mask or Domain(x)
        else:
            domain = _integers(values, i, main, probe)
            domain.habits = habits
            indexes = domain.bounds and x.ndim == 1 and x.min() == 0
            domains[i] = mask if mask and not indexes else domain
    return domains
