"""Which outputs are logits, and how their choices fare against labels."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.compiler.explain import StepInfo
from onednn_ops.core.op import OPERATORS
from onednn_ops.precision.differences import is_real, leaves
from onednn_ops.precision.evidence import Count, Estimate, share

_HEADS = ("softmax", "log_softmax")


def named_logits(outputs: Sequence[str], logits: Iterable[str] | None) -> list[int]:
    if logits is None:
        return [i for i, name in enumerate(outputs) if "logit" in name.lower()]
    names = [logits] if isinstance(logits, str) else list(logits)
    if unknown := [name for name in names if name not in outputs]:
        raise ValueError(
            f"audit: unknown output {unknown[0]!r} in logits; the model gives {outputs}"
        )
    return [i for i, name in enumerate(outputs) if name in names]


def _ends_a_head(step: StepInfo) -> bool:
    """A product with no activation, or a softmax."""
    return step.op in _HEADS or bool(step.op in OPERATORS and OPERATORS[step.op].weights)


def guessed_logits(
    outputs: Sequence[Any], inputs: Sequence[Any], steps: Sequence[StepInfo]
) -> list[int]:
    """The first output of floats, if it has a row of scores for each example or position.

    A hidden state ends in a norm or a pooling, and a reconstruction has an input's shape.
    """
    for i, y in enumerate(outputs):
        if type(y) is np.ndarray and is_real(y):
            makers = [step for step in steps if math.prod(step.shape) == y.size]
            rows = 2 <= y.ndim <= 3 and y.shape[-1] > 1
            is_new = all(x.shape != y.shape for x in leaves(inputs) if is_real(x))
            last_node = (step for step in makers if step.name == makers[-1].name)
            return [i] if rows and is_new and any(map(_ends_a_head, last_node)) else []
    return []


@np.errstate(invalid="ignore")
def may_follow_sigmoid(y: object) -> bool:
    """Whether each row is one score from 0 to 1."""
    if not (isinstance(y, np.ndarray) and is_real(y) and y.shape[-1:] == (1,)):
        return False
    return not ((y < 0) | (y > 1)).any()


class Flip(NamedTuple):
    feed: int
    index: tuple[int, ...]  # type: ignore[assignment]  # of the row, within that feed's output
    label: int
    fp32: int
    rounded: int


class Accuracy(NamedTuple):
    fp32: Estimate
    rounded: Estimate
    flips: list[Flip]  # the labelled examples whose choice changed

    @property
    def lost(self) -> int:
        return sum(flip.fp32 == flip.label for flip in self.flips)

    @property
    def gained(self) -> int:
        return sum(flip.rounded == flip.label for flip in self.flips)


def _whole_numbers(labels: Any) -> Array:
    given = [*labels] if isinstance(labels, Iterable) and not hasattr(labels, "shape") else labels
    flat = np.concatenate([np.empty(0, int), *(x.ravel() for x in leaves(given))])
    if flat.dtype.kind not in "biuf" or not np.all(np.isfinite(flat) & (flat == np.rint(flat))):
        odd = flat[flat != np.rint(flat)] if flat.dtype.kind == "f" else flat
        found = (odd if odd.size else flat)[:1].tolist()[0]
        raise ValueError(f"audit: labels must be the numbers of classes, got {found!r}")
    return flat.astype(np.int64)


class Labels:
    """A class for each row of one output, feed after feed. A negative one is no label."""

    def __init__(self, labels: Any, output: int, after_sigmoid: bool) -> None:
        self.output, self._flat = output, _whole_numbers(labels)
        self._boundary = 0.5 if after_sigmoid else 0  # between the two classes of a lone score
        self._fp32: list[Array] = []
        self._by_feed: list[Array] = []

    @np.errstate(invalid="ignore")
    def choices(self, y: Array) -> Array:
        """The class of each row of the output. An integer is a class itself."""
        if not is_real(y):
            return y
        chosen = y.argmax(-1) if y.shape[-1] > 1 else (y[..., 0] > self._boundary).astype(int)
        return np.where(np.isnan(y.max(-1)), -1, chosen)

    def align(self, name: str, references: Iterable[tuple[Array, Array | None]]) -> None:
        """With each feed's fp32 output, and its positions that are not padding."""
        masks = []
        for y, unpadded in references:
            self._fp32.append(self.choices(y))
            masks.append(unpadded)
            classes = max(y.shape[-1], 2) if is_real(y) else np.inf
            if (highest := self._flat.max(initial=0)) >= classes:
                raise ValueError(f"audit: a label is {highest}, but {name!r} has {classes} classes")
        *ends, rows = np.cumsum([chosen.size for chosen in self._fp32])
        if rows != self._flat.size:
            raise ValueError(
                f"audit: there are {self._flat.size} labels, but {name!r} has {rows} rows in all; "
                "give one class for each, with -1 where there is none"
            )
        for part, chosen, real in zip(np.split(self._flat, ends), self._fp32, masks, strict=True):
            padded = real is not None and real.shape == chosen.shape and ~real
            self._by_feed.append(np.where(padded, -1, part.reshape(chosen.shape)))
        if not any((labels >= 0).any() for labels in self._by_feed):
            raise ValueError("audit: every label is negative, which means that there is none")

    def accuracy(self, choices: Sequence[Array]) -> Accuracy:
        pairs = zip(choices, self._fp32, strict=True)
        rounded = [new if new.shape == old.shape else np.full(old.shape, -1) for new, old in pairs]
        flips = [
            Flip(feed, at, int(labels[at]), int(old[at]), int(new[at]))
            for feed, (labels, old, new) in enumerate(
                zip(self._by_feed, self._fp32, rounded, strict=True)
            )
            for at in map(tuple, np.argwhere((labels >= 0) & (old != new)).tolist())
        ]
        return Accuracy(self._right(self._fp32), self._right(rounded), flips)

    def _right(self, choices: Sequence[Array]) -> Estimate:
        def by_example(marks: Iterable[Array]) -> Array:
            return np.concatenate([np.atleast_1d(x.sum((*range(1, x.ndim),))) for x in marks])

        pairs = zip(choices, self._by_feed, strict=True)
        hits = by_example((chosen == labels) & (labels >= 0) for chosen, labels in pairs)
        sizes = by_example(labels >= 0 for labels in self._by_feed)
        unit = "position" if sizes.max() > 1 else "example"
        return share(hits, sizes, Count(int(sizes.sum()), unit, int(np.count_nonzero(sizes))))
