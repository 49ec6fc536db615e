"""Which tensors of two versions of a model stand for the same thing.

Names are the weakest evidence, since exporters number them afresh; structure and values come first.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onednn_ops.base.dtypes import F64, Array, is_float
from onednn_ops.testing.models.pieces import Piece
from onednn_ops.testing.models.tolerances import Value

_SAMPLE = 256  # items of each tensor that are compared
_WEIGHT = 64  # items; a smaller constant says little about its node
_EQUAL, _SAME_WEIGHT, _NEAR = 1e-5, 0.05, 0.25  # relative distances


class Pair(NamedTuple):
    candidate: str
    reference: str


class Observed(NamedTuple):
    model: Piece
    values: dict[str, Value]  # of its inputs and tensors

    def tensors(self) -> dict[str, Array]:
        """Those that nodes give, in order."""
        found = ((name, self.values.get(name)) for name in self.model.writers)
        return {name: value for name, value in found if isinstance(value, np.ndarray)}

    def op(self, name: str) -> str | None:
        i = self.model.writers.get(name)
        return None if i is None else self.model.nodes[i].op_type

    def operands(self, name: str) -> list[str]:
        i = self.model.writers.get(name)
        return [] if i is None else self.model.operands[i]

    def is_real(self, name: str) -> bool:
        return self.kind(name)[:1] == ("real",)

    def sources(self, name: str) -> list[str]:
        """What its node reads, but for weights, and sizes, which each exporter works out anew."""
        read = [x for x in self.operands(name) if x not in self.model.fixed]
        return [*filter(self.is_real, read)] or read

    def weights(self) -> dict[str, Array]:
        """For each tensor whose node has one, its largest weight."""
        found, constants = {}, self.model.constants
        for name in self.tensors():
            stored = [constants[x] for x in self.operands(name) if x in constants]
            if (largest := max(stored, key=np.size, default=np.empty(0))).size >= _WEIGHT:
                found[name] = largest
        return found

    def kind(self, name: str) -> tuple[object, ...]:
        """Counterparts may differ in width, if they are real numbers."""
        value = self.values.get(name)
        if not isinstance(value, np.ndarray):
            return ()
        return "real" if is_float(value.dtype) else value.dtype, name in self.model.fixed

    def shape(self, name: str) -> tuple[int, ...]:
        return getattr(self.values.get(name), "shape", ())


def _sample(x: Array) -> Array:
    places = np.random.default_rng(0).integers(x.size, size=_SAMPLE) if x.size > _SAMPLE else ...
    # Squeezed, so that neither a mask nor an outlier outweighs the rest.
    return np.arcsinh(np.nan_to_num(x.ravel()[places].astype(F64), posinf=1e30, neginf=-1e30))


class _Matcher:
    def __init__(self, candidate: Observed, reference: Observed) -> None:
        self.ours, self.theirs = candidate, reference
        self.tensors = candidate.tensors(), reference.tensors()
        self.found = {x: x for x in candidate.model.inputs if x in reference.model.inputs}
        self.taken = set(self.found)

    def pairs(self) -> list[Pair]:
        return [Pair(*item) for item in self.found.items() if item[0] in self.tensors[0]]

    def is_free(self, name: str, other: str) -> bool:
        return name not in self.found and other not in self.taken

    def add(self, name: str, other: str) -> None:
        if (kind := self.ours.kind(name)) and kind == self.theirs.kind(other):
            self.found[name] = other
            self.taken.add(other)

    def _same_op(self, name: str, other: str) -> bool:
        return self.ours.op(name) == self.theirs.op(other)

    def _is_twin(self, name: str, other: str) -> bool:
        """The same operator, on counterparts."""
        return self._same_op(name, other) and self._sources(name) == tuple(
            self.theirs.sources(other)
        )

    def _sources(self, name: str) -> tuple[str, ...]:
        """In the reference's terms. What is no array has only its name to go by."""
        sources = self.ours.sources(name)
        return tuple(self.found.get(x, "" if self.ours.kind(x) else x) for x in sources)

    def by_name(self, twins: bool) -> None:
        for name in self.tensors[0]:
            alike = self._is_twin(name, name) if twins else self._fits(name, name)
            if alike and self.is_free(name, name):
                self.add(name, name)

    def _fits(self, name: str, other: str) -> bool:
        return self.ours.shape(name) == self.theirs.shape(other)

    def _distances(
        self, arrays: tuple[dict[str, Array], ...], most: float
    ) -> Iterator[tuple[float, str, str]]:
        """For free tensors of one shape, whose `arrays` are no further apart than `most`."""
        groups: dict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for i, side in enumerate((self.ours, self.theirs)):
            for name, x in arrays[i].items():
                if x.dtype.kind in "biuf" and name not in (self.found, self.taken)[i]:
                    groups[side.kind(name), side.shape(name), x.shape][i].append(name)
        for names, others in filter(all, groups.values()):
            samples = np.array([_sample(arrays[1][other]) for other in others])
            sizes = np.square(samples).sum(1) + 1e-300
            first = arrays[0][names[0]]
            limit = most if first.dtype.kind == "f" and first.size >= 8 else _EQUAL
            for name in names:
                apart = np.sqrt(np.square(samples - _sample(arrays[0][name])).sum(1) / sizes)
                for j in np.flatnonzero(apart <= limit):
                    yield max(float(apart[j]), _EQUAL), name, others[j]

    def by_value(self, most: float) -> None:
        """The nearest first. Among equals, names and operators decide, and then the order."""

        def cost(entry: tuple[float, str, str]) -> float:
            distance, name, other = entry
            return distance * (0.8 if self._same_op(name, other) else 1) * (1 - (name == other) / 9)

        for _, name, other in sorted(self._distances(self.tensors, most), key=cost):
            if self.is_free(name, other):
                self.add(name, other)

    def by_weight(self) -> None:
        """One operator with the same weight, if no other node has that too."""
        near = self._distances((self.ours.weights(), self.theirs.weights()), _SAME_WEIGHT)
        pairs = [(name, other) for _, name, other in near if self._same_op(name, other)]
        names, others = (Counter(pair[i] for pair in pairs) for i in (0, 1))
        for name, other in pairs:
            if names[name] == others[other] == 1:
                self.add(name, other)

    def backwards(self, sure: bool) -> None:
        """The operands of one operator whose results are counterparts.

        Two may have been swapped, so they are `sure` only if their own operators tell them apart.
        """
        for result in reversed(self.tensors[0]):
            other = self.found.get(result)
            if other is None or not self._same_op(result, other):
                continue
            if self.ours.op(result) in ("Shape", "Size"):  # equal for all sorts of tensors
                continue
            ours, theirs = self.ours.sources(result), self.theirs.sources(other)
            known = {self.found.get(x) for x in ours}.intersection(theirs)
            ours = [x for x in ours if self.found.get(x) not in known]
            theirs = [x for x in theirs if x not in known]
            for name, source in zip(ours, theirs, strict=False) if len(ours) == len(theirs) else ():
                alike = len(ours) == 1 or self._same_op(name, source)
                likely = not sure or (alike and self._fits(name, source))
                if likely and name not in self.found and name in self.tensors[0]:
                    self.add(name, source)  # which is taken already, if nodes were inserted

    def forwards(self, twins: bool) -> None:
        """The results of nodes that read counterparts: of one operator, or of any."""
        readers = defaultdict(list)
        for other in self.tensors[1]:
            readers[tuple(self.theirs.sources(other))].append(other)
        for name in self.tensors[0]:
            for other in readers[sources] if (sources := self._sources(name)) else ():
                alike = self._fits(name, other) and (self._same_op(name, other) or not twins)
                if alike and self.is_free(name, other):
                    self.add(name, other)


def match(candidate: Observed, reference: Observed) -> list[Pair]:
    """In the candidate's order, and with every output among them.

    A tensor may be in two pairs, where one version has nodes that the other lacks.
    """
    model = candidate.model
    outputs = [Pair(name, name) for name in model.outputs]
    if model is reference.model:
        pairs = [Pair(name, name) for name in reference.tensors()]
    else:
        matcher = _Matcher(candidate, reference)
        matcher.by_name(twins=True)
        matcher.by_value(_EQUAL)
        pairs = matcher.pairs()
        matcher.found.update(outputs)
        matcher.taken.update(model.outputs)
        matcher.by_weight()
        matcher.backwards(sure=True)
        matcher.by_value(_NEAR)
        matcher.backwards(sure=False)
        matcher.by_name(twins=False)
        matcher.backwards(sure=False)
        matcher.forwards(twins=True)
        matcher.forwards(twins=False)
        pairs += matcher.pairs()
    return sorted(dict.fromkeys(pairs + outputs), key=lambda x: model.writers.get(x.candidate, -1))
