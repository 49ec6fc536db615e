"""The same part of two models, to be run on the same inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TypeProto, helper

from onednn_ops.base.dtypes import Array, is_float
from onednn_ops.onnx import types
from onednn_ops.onnx.structure import reads
from onednn_ops.precision.editing import nested
from onednn_ops.testing.models.matching import Observed, Pair, match
from onednn_ops.testing.models.pieces import Cone, Piece, fresh, renamed
from onednn_ops.testing.models.tolerances import (
    AFTER_BYTES,
    PER_QUANTISER,
    Rounding,
    Value,
    Values,
    after_rounding,
)

_SLIGHT, _UNDONE = 0.01, 4  # an error over the first is undone if it shrinks by the second


@dataclass(frozen=True, eq=False)
class Trial:
    """Both pieces have the same inputs and outputs. They are one object if they are the same."""

    candidate: Piece
    reference: Piece
    feeds: Values

    @staticmethod
    def of(candidate: Piece, reference: Piece, feeds: Values) -> Trial:
        one = candidate.is_same(reference)
        return Trial(candidate, candidate if one else reference, feeds)

    def rounding(self, asked: float) -> Rounding:
        """With what both pieces round, beside the precision that was `asked` of the runtimes.

        What only one piece rounds is a difference between them.
        """
        count = min(self.candidate.quantisers, self.reference.quantisers)
        narrow = map(after_rounding, self.candidate.narrow & self.reference.narrow)
        logistic = any(node.op_type == "Sigmoid" for node in nested(self.reference.nodes))
        relative = max(asked, min(PER_QUANTISER * count, AFTER_BYTES), *narrow)
        return Rounding(relative, count > 0, logistic)


def _loose(x: Array) -> TypeProto:
    """An output's type. It has no sizes, since those may be what differs."""
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)


def _other_width(own: Value, outer: Value) -> bool:
    if not (isinstance(own, np.ndarray) and isinstance(outer, np.ndarray)):
        return False
    return own.dtype != outer.dtype and is_float(own.dtype) and is_float(outer.dtype)


def _bridge(source: str, result: str, value: Value, cast: bool) -> NodeProto:
    if cast and isinstance(value, np.ndarray):
        to = helper.np_dtype_to_tensor_dtype(value.dtype)
        return helper.make_node("Cast", [source], [result], to=to)
    return helper.make_node("Identity", [source], [result])


class Alignment:
    """Two models that can be cut at the same places. The reference's run gives the values there.

    A *link* is the index of a pair of tensors. It stands for the nodes, on both sides, that lead to
    that pair from earlier ones: a single node, where the models are the same.
    """

    def __init__(self, candidate: Observed, reference: Observed) -> None:
        self.sides = candidate, reference
        self.values = {x: candidate.values[x] for x in candidate.model.inputs} | reference.values
        self._cut_at(match(candidate, reference))
        if candidate.model is not reference.model:
            self._cut_at([self.pairs[link] for link in self._true_links()])

    def _cut_at(self, pairs: list[Pair]) -> None:
        self.pairs, self.links = pairs, range(len(pairs))
        self.errors = [Rounding().error(*self.observed(link)) for link in self.links]
        # Weights stay inside a piece, however they are computed: runtimes treat them differently.
        self._cuts: tuple[dict[str, int], dict[str, int]] = {}, {}
        for link, pair in enumerate(self.pairs):
            if isinstance(self.values[pair.reference], np.ndarray):
                for cuts, (model, _), name in zip(self._cuts, self.sides, pair, strict=True):
                    if name in model.writers and name not in model.fixed:
                        cuts.setdefault(name, link)
        self.needs = [self._needs(link) for link in self.links]

    def _true_links(self) -> list[int]:
        """Not those whose error is undone by their readers, as where one version folds a node."""
        later = defaultdict(list)
        for link, needs in enumerate(self.needs):
            for earlier in needs:
                later[earlier].append(self.errors[link])
        return [
            link
            for link, error in enumerate(self.errors)
            if self.is_output(link)
            or error <= max(_SLIGHT, _UNDONE * max(later[link], default=np.inf))
        ]

    def observed(self, link: int) -> tuple[Value, Value]:
        name, other = self.pairs[link]
        actual, expected = self.sides[0].values[name], self.values[other]
        if _other_width(actual, expected) and not self.is_output(link):
            actual = np.asarray(actual).astype(np.asarray(expected).dtype)
        return actual, expected

    def is_output(self, link: int) -> bool:
        name, other = self.pairs[link]
        return name == other and name in self.sides[0].model.outputs

    def is_weight(self, link: int) -> bool:
        return self.pairs[link].candidate in self.sides[0].model.fixed and not self.is_output(link)

    def _cone(self, i: int, inside: Collection[int], ends: Iterable[int]) -> Cone:
        cuts = self._cuts[i]
        return self.sides[i].model.cone(
            [self.pairs[link][i] for link in ends], lambda x: x in cuts and cuts[x] not in inside
        )

    def _needs(self, link: int) -> set[int]:
        found = set()
        for i, cuts in enumerate(self._cuts):
            cone = self._cone(i, {link}, [link])
            found |= {cuts[name] for name in cone.reads if name in cuts}
        return found

    def nodes(self, inside: Collection[int]) -> tuple[list[NodeProto], list[NodeProto]]:
        """The candidate's and the reference's, as their models have them."""
        return self._cone(0, inside, inside).nodes, self._cone(1, inside, inside).nodes

    def after(self, link: int) -> set[int]:
        """The links that depend on it."""
        found = {link}
        for later in self.links:
            if not found.isdisjoint(self.needs[later]):
                found.add(later)
        return found - {link}

    def trial(self, inside: Collection[int], also: Iterable[int] = ()) -> Trial:
        """Its outputs are whatever leaves the group, as in the whole model, and `also` those."""
        inside = set(inside)
        within = {earlier for link in inside for earlier in self.needs[link]}
        leaving = {x for link in self.links if link not in inside for x in self.needs[link]}
        leaving.update(also)
        ends = [x for x in sorted(inside) if x in leaving or x not in within or self.is_output(x)]
        cones = [self._cone(i, inside, ends) for i in (0, 1)]
        feeds = {
            name: self.values[name]
            for i in (1, 0)
            for name in (self._outer(i, own) for own in cones[i].reads)
        }
        taken = set(feeds)
        results = {fresh(self.pairs[link].reference, taken): link for link in ends}
        reference = self._framed(1, cones[1], feeds, results)
        if self.sides[0].model is self.sides[1].model:
            return Trial(reference, reference, feeds)
        return Trial.of(self._framed(0, cones[0], feeds, results), reference, feeds)

    def _outer(self, i: int, name: str) -> str:
        link = self._cuts[i].get(name)
        return name if link is None else self.pairs[link].reference

    def _framed(self, i: int, cone: Cone, feeds: Values, results: Mapping[str, int]) -> Piece:
        """The nodes of side `i`, with the trial's names and dtypes for what they read and give."""
        model, values = self.sides[i]
        taken = {*model.names, *feeds, *results}
        names = {x: fresh(x, taken) for x in (*feeds, *results) if x in model.names}
        before, after, outputs = [], [], {}
        for own in cone.reads:
            if _other_width(values[own], feeds[outer := self._outer(i, own)]):
                before.append(_bridge(outer, names.get(own, own), values[own], cast=True))
            else:
                names[own] = outer
        written = {name for node in cone.nodes for name in node.output}
        for outer, link in results.items():
            own, value = self.pairs[link][i], self.observed(link)[i]
            if (cast := _other_width(values[own], value)) or own not in written:
                after.append(_bridge(own, outer, value, cast))
            else:
                names[own] = outer
                written.remove(own)
            outputs[outer] = _loose(value) if isinstance(value, np.ndarray) else model.outputs[own]
        needed = {x for node in (*cone.nodes, *after) for x in reads(node)}
        for node in after:
            node.input[0] = names.get(node.input[0], node.input[0])
        declared = {**self.sides[0].model.inputs, **self.sides[1].model.inputs}
        return Piece(
            model.ir_version,
            model.opsets,
            [*before, *(renamed(node, names) for node in cone.nodes), *after],
            {names.get(x, x): model.constants[x] for x in sorted(needed) if x in model.constants},
            {x: declared[x] if x in declared else types.type_of(feeds[x]) for x in feeds},
            outputs,
        )
