"""How far values are from their fp32 reference, as sums for each piece of each feed."""

import math
from collections.abc import Iterator

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.compiler.passes.saturation import MASK
from onednn_ops.precision.evidence import Count, Estimate, jackknife, mean, share

CHUNK = 1 << 16  # items that are widened to float64 at a time
MOST_PIECES = 256  # of one feed's examples
RUN = 32  # neighbouring positions of an example are alike, so this many make one piece


def leaves(value: object) -> list[Array]:
    """The arrays in an array, a sequence, a map or an optional value."""
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)]
    return [] if value is None else [np.asarray(value)]


def is_real(x: Array) -> bool:
    return x.dtype.kind == "f" or "float" in x.dtype.name


def _dot(a: Array, b: Array) -> float:
    return float(np.einsum("i,i", a, b))  # BLAS would start threads that fight ours


SQUARES, REFERENCE, ACTUAL, PRODUCT, UNEQUAL, ITEMS, LARGEST = range(7)


def _sums(r: Array, a: Array) -> Array:
    sums, r, a = np.zeros(LARGEST + 1), r.ravel(), a.ravel()
    if not is_real(r):
        sums[[UNEQUAL, ITEMS]] = np.count_nonzero(r != a), r.size
    for i in range(0, r.size if is_real(r) or r.dtype.kind in "biu" else 0, CHUNK):
        x, y = r[i : i + CHUNK].astype(float), a[i : i + CHUNK].astype(float)
        if not (x.min() > -MASK and x.max() < math.inf):
            masks = (x <= -MASK) & (y <= np.finfo(np.float16).min)
            alike = masks | (np.isinf(x) & (x == y)) | (np.isnan(x) & np.isnan(y))
            x, y = x[~alike], y[~alike]
        error = y - x
        sums[LARGEST] = np.maximum(sums[LARGEST], np.abs(error).max(initial=0))
        sums[:UNEQUAL] += _dot(error, error), _dot(x, x), _dot(y, y), _dot(x, y)
    return sums


def _relative_l2(sums: Array) -> Array:
    """Against a reference of all zeros, it is the absolute L2."""
    squares, reference = sums[..., SQUARES], sums[..., REFERENCE]
    return np.sqrt(np.maximum(squares, 0) / np.where(reference > 0, reference, 1))


def _cosine_distance(sums: Array) -> Array:
    norms = np.sqrt(sums[..., REFERENCE]) * np.sqrt(sums[..., ACTUAL])
    cosine = np.where(norms > 0, sums[..., PRODUCT] / np.where(norms > 0, norms, 1), 0)
    return np.where(sums[..., SQUARES] > 0, np.maximum(1 - cosine, 0), 0)


class Difference:
    """Masks, NaN and infinities that both sides have are left out. Any other is an infinite error.

    For integers, bools and strings the error is the share of items that differ. The examples lie
    along the first axis.
    """

    def __init__(self, most_pieces: int = MOST_PIECES) -> None:
        self._most_pieces, self._examples, self._broken = most_pieces, 0, False
        self._feeds: list[Array] = []  # a row of sums for each piece

    @np.errstate(all="ignore")
    def add(self, reference: object, actual: object) -> None:
        expected, found = leaves(reference), leaves(actual)
        if [x.shape for x in expected] != [x.shape for x in found]:
            self._broken, found = True, expected
        rows: list[Array] = []
        for r, a in zip(map(np.atleast_1d, expected), map(np.atleast_1d, found), strict=True):
            count = min(len(r), self._most_pieces) if r.size else 0
            self._examples += len(r) if count else 0
            rows += map(_sums, *(np.array_split(x, count) for x in (r, a))) if count else ()
        self._feeds.append(sums := np.reshape(rows, (-1, LARGEST + 1)))
        self._broken |= not np.isfinite(sums[:, LARGEST]).all()

    def estimate(self, measure: str, feeds: slice = slice(None)) -> Estimate:
        """Of "l2", "cosine" (1 minus it) or "max", which is that of a piece, on average."""
        sums = np.concatenate([np.empty((0, LARGEST + 1)), *self._feeds[feeds]])
        count = Count(self._examples, "example", len(sums))
        if self._broken:
            return Estimate(math.inf, math.inf, math.inf, count)
        if measure == "max":
            return jackknife(mean, np.column_stack([sums[:, LARGEST], np.ones(len(sums))]), count)
        if measure == "cosine":
            return jackknife(_cosine_distance, sums, count)
        if sums[:, ITEMS].any() and (sums[:, UNEQUAL].any() or not sums[:, SQUARES].any()):
            return share(sums[:, UNEQUAL], sums[:, ITEMS], count)
        return jackknife(_relative_l2, sums, count)

    @property
    def relative_l2(self) -> float:
        return self.estimate("l2").value

    @property
    def cosine(self) -> float:
        return math.nan if self._broken else 1 - self.estimate("cosine").value

    @property
    def largest(self) -> float:
        sizes = (float(sums[:, LARGEST].max(initial=0)) for sums in self._feeds)
        return math.inf if self._broken else max(sizes, default=0.0)


def _are_probabilities(x: Array) -> bool:
    with np.errstate(all="ignore"):
        return bool(x.min() >= 0 and np.allclose(x.sum(-1, dtype=float), 1, rtol=0, atol=0.01))


def _as_logits(x: Array, probabilities: bool) -> Array:
    """In float64. A lone score is for the second of two classes."""
    x = x.astype(float)
    if x.shape[-1] == 1:
        x = np.concatenate([1 - x if probabilities else np.zeros_like(x), x], -1)
    return np.log(np.maximum(x, 1e-30)) if probabilities else x


def _compared_rows(r: Array, a: Array) -> tuple[Array, Array, Array]:
    """Each row's KL divergence, whether its top choice changes, and whether fp32 can rank it."""
    top = r.max(-1, keepdims=True)
    changed = (r.argmax(-1) != a.argmax(-1)) | np.isnan(highest := a.max(-1))
    r, a = r - top, a - highest[:, None]
    weights = np.exp(r)
    total = weights.sum(-1)
    kl = np.einsum("ij,ij->i", weights, np.where(weights > 0, r - a, 0)) / total
    kl += np.log(np.exp(a).sum(-1) / total)
    return np.where(np.isnan(kl), math.inf, np.maximum(kl, 0)), changed, np.isfinite(top[:, 0])


class Agreement:
    """KL divergence and changed top-1 choices of logits, over the rows that fp32 can rank."""

    def __init__(self, after_sigmoid: bool = False) -> None:
        self._after_sigmoid = after_sigmoid
        self._feeds: list[Array] = []  # for each piece: its KL, its rows and those that changed
        self._unit = "example"

    def add(self, reference: object, actual: object, unpadded: Array | None = None) -> None:
        pairs = zip(leaves(reference), leaves(actual), strict=False)
        pieces = [
            self._pieces(r, a, unpadded) for r, a in pairs if is_real(r) and r.ndim and r.size
        ]
        self._feeds.append(np.concatenate([np.empty((0, 3)), *pieces]))

    def _pieces(self, r: Array, a: Array, unpadded: Array | None) -> Array:
        shape, length = r.shape[:-1], math.prod(r.shape[1:-1])
        self._unit = "position" if length > 1 else self._unit
        kl, changed, counted = map(np.concatenate, zip(*self._rows(r, a), strict=True))
        if unpadded is not None and unpadded.shape == shape:
            counted &= unpadded.ravel()
        example, position = np.divmod(np.flatnonzero(counted), length)
        piece = np.unique(example * length + position // RUN, return_inverse=True)[1]
        columns = kl[counted], None, changed[counted]
        return np.column_stack([np.bincount(piece, column) for column in columns])

    def _rows(self, r: Array, a: Array) -> Iterator[tuple[Array, Array, Array]]:
        a = a if r.shape == a.shape else np.broadcast_to(np.nan, r.shape)
        width = r.shape[-1]
        probabilities = self._after_sigmoid if width == 1 else _are_probabilities(r)
        r, a, step = r.reshape(-1, width), a.reshape(-1, width), CHUNK // width + 1
        for i in range(0, len(r), step):
            with np.errstate(all="ignore"):
                rows = _compared_rows(*(_as_logits(x[i : i + step], probabilities) for x in (r, a)))
            yield rows

    def estimate(self, measure: str, feeds: slice = slice(None)) -> Estimate:
        """Of "kl", or of "top1": the share of choices that change."""
        sums = np.concatenate([np.empty((0, 3)), *self._feeds[feeds]])
        count = Count(int(sums[:, 1].sum()), self._unit, len(sums))
        if measure == "kl":
            return jackknife(mean, sums, count)
        return share(sums[:, 2], sums[:, 1], count)
