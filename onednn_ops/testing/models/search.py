"""Finding the nodes that make two runs of a model differ.

Each link where the tensors part is run on its own, both sides on the same inputs. One that differs
so is at fault if that is no matter of rounding, and if it shows in the outputs. Failing that,
groups of links are run, since a fault may need a fusion.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from onednn_ops.base.dtypes import is_float
from onednn_ops.testing.models.alignment import Trial
from onednn_ops.testing.models.pieces import Piece
from onednn_ops.testing.models.probe import Outcome, Probe
from onednn_ops.testing.models.tolerances import IN_FP32, Rounding, Tolerance

_FAINT = IN_FP32 / 10  # tensors that are closer than this agree
_SHARE = 1 / 30  # the least part of the difference for which a link is blamed
# Each of these costs up to a run of the model.
_FIRST_FAULTS, _LARGEST_FAULTS, _MAX_TRIALS, _MAX_GROUPS = 8, 16, 120, 4


class Fault(NamedTuple):
    """Links that fail this tolerance when they are run on their own."""

    links: list[int]
    outcome: Outcome
    tolerance: Tolerance
    nodes: tuple[list[NodeProto], list[NodeProto]]  # the candidate's, and the reference's
    models: tuple[Piece, Piece]
    alone: bool = True  # whether it takes no other to make the outputs fail


class Magnifier(NamedTuple):
    """Where rounding grows the most. It is not at fault."""

    node: NodeProto


class Search:
    def __init__(self, probe: Probe, tolerance: Tolerance, outputs: Collection[str]) -> None:
        """For a difference in those outputs."""
        self.probe, self.tolerance, self.aligned = probe, tolerance, probe.aligned
        self.outputs = {
            name: link
            for link, (name, _) in enumerate(self.aligned.pairs)
            if name in outputs and self.aligned.is_output(link)
        }

    def _fault(self, links: list[int], outcome: Outcome, tolerance: Tolerance) -> Fault:
        models = self.probe.whole.candidate, self.probe.whole.reference
        return Fault(links, outcome, tolerance, self.aligned.nodes(links), models)

    def _behind_outputs(self, passes: Callable[[int], bool]) -> set[int]:
        """The outputs, and whatever is read by one of these that `passes`."""
        found, waiting = set(), list(self.outputs.values())
        while waiting:
            if (link := waiting.pop()) not in found:
                found.add(link)
                waiting += self.aligned.needs[link] if passes(link) else ()
        return found

    def _differs(self, link: int) -> bool:
        return self.aligned.errors[link] > _FAINT

    def _is_discrete(self, link: int) -> bool:
        value = self.aligned.observed(link)[1]
        return not (isinstance(value, np.ndarray) and is_float(value.dtype))

    def _own_fault(self, link: int) -> Fault | None:
        """Tighter tolerances are tried too, since later nodes may magnify a small fault."""
        if (own := self.probe.run([link])) is None:
            return None
        faint = [] if own.rounding.is_coarse else [Tolerance(l2=_FAINT)]
        for tolerance in dict.fromkeys([self.tolerance, Tolerance(), *faint]):
            if own.problem(tolerance) and not self.probe.is_ill_conditioned(own, tolerance):
                return self._fault([link], own, tolerance)
        return None

    def _share(self, fault: Fault) -> float:
        """Of the outputs' difference; infinite if the fault is enough to make them fail."""
        (link,) = fault.links
        # A label moves only if a choice is tipped, so the scores behind it are watched too.
        watched = self._behind_outputs(self._is_discrete)
        if link in watched or (effect := self.probe.effect(link, fault.outcome, watched)) is None:
            return math.inf
        failing = {name: x for name, x in effect.expected.items() if name in self.outputs}
        if effect._replace(expected=failing).problem(self.tolerance):
            return math.inf
        shares = [
            Rounding().error(effect.actual[name], effect.expected[name]) / self.aligned.errors[x]
            for x in filter(self._differs, watched)
            if (name := self.aligned.pairs[x].reference) in effect.expected
        ]
        return min(float(np.nanmax([0, *shares])), 1)

    def _shortlist(self, suspects: list[int]) -> Iterator[Fault]:
        """In a quantised version every layer differs, and to weigh one takes a run of the model."""
        faults = filter(None, map(self._own_fault, suspects))
        yield from islice(faults, _FIRST_FAULTS)
        largest = heapq.nlargest(_LARGEST_FAULTS, faults, lambda fault: fault.outcome.error())
        yield from sorted(largest, key=lambda fault: fault.links)

    def _narrowed(self, fault: Fault) -> Fault:
        """To a node that computes a weight for it, or to one in the branch that its `If` takes."""
        written = {name for node in fault.nodes[0] for name in node.output}
        for link in filter(self.aligned.is_weight, self.aligned.links):
            within = self.aligned.pairs[link].candidate in written and self._differs(link)
            if within and (inner := self._own_fault(link)):
                return inner._replace(alone=fault.alone)
        trial = fault.outcome.trial
        ours, theirs = (x.branch_taken(trial.feeds) for x in (trial.candidate, trial.reference))
        if ours and theirs:
            with suppress(Exception):  # the whole `If` is an answer too
                probe = Probe(self.probe.runtimes, Trial.of(ours, theirs, trial.feeds))
                found = Search(probe, fault.tolerance, theirs.outputs).culprit()
                return found if isinstance(found, Fault) else fault
        return fault

    def _fails(self, links: list[int]) -> Outcome | None:
        outcome = self.probe.run(links) if links else None
        return outcome if outcome and outcome.problem(self.tolerance) else None

    def _shrunk(self, links: list[int], outcome: Outcome) -> tuple[list[int], Outcome]:
        """Drop ever shorter runs of links for as long as the rest fails; late ones first."""
        size, trials = len(links), _MAX_TRIALS
        while size > 1:
            size = (min(size, len(links)) + 1) // 2
            for stop in range(len(links), 0, -size):
                rest = links[: max(stop - size, 0)] + links[stop:]
                if (trials := trials - 1) >= 0 and (smaller := self._fails(rest)):
                    links, outcome = rest, smaller
        return links, outcome

    def _magnifier(self, links: Collection[int]) -> Magnifier:
        def growth(link: int) -> float:
            before = max((self.aligned.errors[x] for x in self.aligned.needs[link]), default=0)
            starts_it = self.probe.rounding.is_coarse and not before  # by rounding exact inputs
            if starts_it or before == math.inf:
                return 0
            return self.aligned.errors[link] / max(before, 1e-7)

        ours, theirs = self.aligned.nodes([max(sorted(links), key=growth)])
        return Magnifier((ours or theirs)[-1])

    def _fails_exposed(self) -> bool:
        actual, expected = (
            {x: side.values[x] for x in self.outputs} for side in self.aligned.sides
        )
        return bool(self.tolerance.problems(actual, expected, self.probe.rounding))

    def _in_groups(self) -> Fault | Magnifier | None:
        links = [link for link in self.aligned.links if not self.aligned.is_weight(link)]
        whole, found = self.probe.run(links), None
        if outcome := whole if whole and whole.problem(self.tolerance) else None:
            adds_up = self._fails_exposed() and self.probe.is_rounding(links, outcome)
        else:  # unless it is the sessions' precision that costs so much, the difference has gone
            costly = whole and whole._replace(rounding=self.probe.rounding).problem(self.tolerance)
            adds_up = bool(costly) or self._fails_exposed()
        if adds_up:
            return self._magnifier(self._behind_outputs(lambda link: self.aligned.errors[link] > 0))
        for _ in range(_MAX_GROUPS):
            if outcome is None:
                break
            group, least = self._shrunk(links, outcome)
            if len(group) == 1:
                excused = self.probe.is_ill_conditioned(least, self.tolerance)
            else:
                excused = self.probe.is_rounding(group, least)
            if not excused:
                return self._fault(group, least, self.tolerance)
            found = found or self._magnifier(group[-1:])
            links = [link for link in links if link != group[-1]]
            outcome = self._fails(links)
        return found

    def lone_fault(self) -> Fault | None:
        suspects = sorted(filter(self._differs, self._behind_outputs(self._differs)))
        largest, most = None, _SHARE
        for fault in self._shortlist(suspects):
            if (share := self._share(fault)) == math.inf:
                return self._narrowed(fault)
            if share > most:
                largest, most = fault, share
        mostly_rounding = self.probe.rounding.is_coarse and not self.tolerance.is_given
        if largest and not mostly_rounding and self._fails_exposed():
            return self._narrowed(largest._replace(alone=False))
        return None

    def culprit(self) -> Fault | Magnifier | None:
        """None if the difference will not show in any piece."""
        return self.lone_fault() or self._in_groups()
