"""How far values are from their fp32 reference, summed up one feed at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import Array

Metric = Callable[[list[Any], list[Any]], float]
CHUNK = 1 << 16  # items that are widened to float64 at a time
MASK = -1e9  # this and below stands for minus infinity, and would drown every other error


def leaves(value: Any) -> list[Array]:
    """The arrays in an array, a sequence, a map or an optional value."""
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)]
    return [] if value is None else [np.asarray(value)]


def is_real(x: Array) -> bool:
    return x.dtype.kind == "f" or "float" in x.dtype.name


def _dot(a: Array, b: Array) -> float:
    return float(np.einsum("i,i", a, b))  # BLAS would start threads that fight ours


class Difference:
    """Masks, NaN and infinities that both sides have are left out. Any other is an infinite error.

    For integers, bools and strings the error is the share of items that differ.
    """

    def __init__(self) -> None:
        self.largest = self._squares = self._reference = self._actual = self._product = 0.0
        self._items = self._unequal = 0

    def add(self, reference: Any, actual: Any) -> None:
        expected, found = leaves(reference), leaves(actual)
        if [x.shape for x in expected] != [x.shape for x in found]:
            self.largest = math.inf
            return
        for r, a in zip(map(np.ravel, expected), map(np.ravel, found), strict=True):
            if not is_real(r):
                self._items += r.size
                self._unequal += int(np.count_nonzero(r != a))
            for i in range(0, r.size if is_real(r) or r.dtype.kind in "biu" else 0, CHUNK):
                with np.errstate(all="ignore"):
                    self._add(r[i : i + CHUNK].astype(float), a[i : i + CHUNK].astype(float))

    def _add(self, r: Array, a: Array) -> None:
        if not (r.min() > MASK and r.max() < math.inf):
            masks = (r <= MASK) & ((np.abs(a / r - 1) < 0.01) | (np.isinf(r) & (a <= MASK)))
            alike = masks | (np.isinf(r) & (r == a)) | (np.isnan(r) & np.isnan(a))
            r, a = r[~alike], a[~alike]
        error = a - r
        largest = float(np.abs(error).max(initial=0))
        if not math.isfinite(largest):
            self.largest = math.inf
            return
        self.largest = max(self.largest, largest)
        self._squares += _dot(error, error)
        self._reference += _dot(r, r)
        self._actual += _dot(a, a)
        self._product += _dot(r, a)

    @property
    def relative_l2(self) -> float:
        """Against a reference of all zeros, it is the absolute L2."""
        if math.isinf(self.largest):
            return math.inf
        if self._items and (self._unequal or not self._squares):
            return self._unequal / self._items
        return math.sqrt(self._squares / (self._reference or 1))

    @property
    def cosine(self) -> float:
        if math.isinf(self.largest):
            return math.nan
        norms = math.sqrt(self._reference) * math.sqrt(self._actual)
        return min(self._product / norms, 1.0) if norms else float(not self._squares)


def _log_softmax(x: Array) -> Array:
    shifted = x - x.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


class Agreement:
    """Mean KL divergence and top-1 agreement of logits, over the rows that fp32 can rank."""

    def __init__(self) -> None:
        self._rows, self._same, self._kl = 0, 0, 0.0

    def add(self, reference: Any, actual: Any) -> None:
        for r, a in zip(leaves(reference), leaves(actual), strict=False):
            if not (is_real(r) and r.ndim and r.size):
                continue
            if r.shape != a.shape:
                self._rows, self._kl = self._rows + r.size // r.shape[-1], math.inf
                continue
            r, a = r.reshape(-1, r.shape[-1]), a.reshape(-1, r.shape[-1])
            step = max(CHUNK // r.shape[-1], 1)
            for i in range(0, len(r), step):
                with np.errstate(all="ignore"):
                    self._add(r[i : i + step].astype(float), a[i : i + step].astype(float))

    def _add(self, r: Array, a: Array) -> None:
        ranked = np.isfinite(r.max(-1))
        r, a = r[ranked], a[ranked]
        p, q = _log_softmax(r), _log_softmax(a)
        kl = float(np.where(np.exp(p) > 0, np.exp(p) * (p - q), 0).sum())
        self._kl += math.inf if math.isnan(kl) else max(kl, 0)
        self._same += int(((r.argmax(-1) == a.argmax(-1)) & ~np.isnan(a).any(-1)).sum())
        self._rows += len(r)

    @property
    def means(self) -> tuple[float | None, float | None]:
        return (self._kl / self._rows, self._same / self._rows) if self._rows else (None, None)


class Score:
    """The end-to-end error: the worst output's relative L2, or the metric on its worst feed."""

    def __init__(self, metric: Metric | None) -> None:
        self._metric, self._worst = metric, -math.inf
        self._outputs: dict[int, Difference] = {}

    def add(self, reference: Sequence[Any], actual: Sequence[Any]) -> None:
        if self._metric is None:
            for i, pair in enumerate(zip(reference, actual, strict=True)):
                self._outputs.setdefault(i, Difference()).add(*pair)
            return
        found = self._metric(list(reference), list(actual))
        try:
            number = float(found)
        except (TypeError, ValueError):
            kind = type(found).__name__
            raise TypeError(f"audit: the metric must return one number, got {kind}") from None
        # A metric such as a count of changed labels could overlook a NaN.
        broken = math.isnan(number) or _count_nan(actual) > _count_nan(reference)
        self._worst = max(self._worst, math.inf if broken else number)

    @property
    def value(self) -> float:
        if self._metric:
            return self._worst
        return max((d.relative_l2 for d in self._outputs.values()), default=0.0)


def _count_nan(values: Any) -> int:
    return sum(int(np.isnan(x).sum()) for x in leaves(values) if is_real(x))
