"""Planned stretches, linked as csrc/runtime/driver.c travels them, and kept within a limit."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator, Sequence

from onednn_ops.base.errors import named
from onednn_ops.base.sizes import map_sizes
from onednn_ops.compiler.explain import StepInfo
from onednn_ops.compiler.graph import FAULTS, blamed
from onednn_ops.compiler.planning import Planned, Start
from onednn_ops.runtime.extension import BadIndex, Diverged, address_of, ffi, lib

# Stages are few, unless a model needs a size as a plain number; then there is one for each size.
KEPT_BYTES, LEAST_BYTES, KEPT_PATHS = 64 << 20, 64 << 10, 4
_SEQUELS = {"branch": lib.BRANCH, "loop": lib.LOOP, None: lib.CALL}


class Stage:
    def __init__(self, planned: Planned, junctions: Junctions) -> None:
        self.planned, node, handle = planned, planned.node, planned.plan.handle
        self.next = planned.next and junctions.at(planned.next)
        self.bodies = [*map(junctions.at, planned.bodies)]
        self.nbytes = max(planned.nbytes, LEAST_BYTES)
        places = handle.inputs + handle.outputs + len(planned.fixed)
        self._picks = ffi.new("int[]", [i % places for i in planned.picks])
        fields = {
            "plan": handle,
            "sequel": _SEQUELS[node.op.flow] if node else lib.GO_ON if planned.next else lib.RETURN,
            "pick_count": len(planned.picks),
            "picks": self._picks,
            "fixed": id(planned.fixed),
            "next": 0 if self.next is None else id(self.next),
        }
        if node:
            fields |= {"arguments": len(node.args), "results": len(node.outputs)}
            fields |= {"carried": node.attrs.get("carried", 0), "bodies": [*map(id, self.bodies)]}
        self.handle = ffi.new("stage *", fields)

    def blamed(self, error: BaseException, in_sequel: bool) -> BaseException:
        """The error, told with the name of its node."""
        planned = self.planned
        if type(error) is BadIndex:
            step = planned.steps[planned.owners[error.args[2]] or 0]
            return blamed(step.nodes, named(step.op, error))
        if type(error) is Diverged:
            return Diverged(planned.steps[planned.owners[error.args[0]] or 0].name)
        if in_sequel and planned.node and isinstance(error, FAULTS):
            told = blamed(planned.node.names, named(planned.node.op.name, error))
            told.__cause__ = error
            return told
        return error

    def describe(self, seconds: Sequence[float] = ()) -> list[StepInfo]:
        """Its steps at the sizes of its latest call, and the node that ends it."""
        planned, value_of = self.planned, self.planned.plan.latest()
        totals = [0.0] * len(planned.steps)
        for row, time in zip(planned.owners, seconds, strict=False):
            if row is not None:
                totals[row] += float(time)
        steps = [
            step._replace(shape=map_sizes(value_of, step.shape), seconds=total)
            for step, total in zip(planned.steps, totals, strict=True)
        ]
        if node := planned.node:
            scheme, op = planned.routine.rounding.precision.of(node), node.op
            rounds = scheme.results or (scheme.narrows and self.bodies)
            backend = "native" if op.flow and planned.target.device != "numpy" else op.fallback
            how = (
                backend,
                op.flow or "python",
                planned.why,
                f"{scheme.name} (emulated)" if rounds else "fp32",
            )
            steps.append(StepInfo(op.name, node.name, node.names, *how, ()))
        inside = planned.routine.inside
        return [step.remarked(f"inside {inside!r}") for step in steps] if inside else steps


class Junction(list[tuple[int, Stage]]):
    """The stages that begin at one start, each after the address of its C struct."""

    def __init__(self, start: Start, junctions: Junctions) -> None:
        self._start, self._junctions = start, junctions

    def plan(self, inputs: Sequence[object]) -> tuple[int, Stage]:
        """C calls this when the inputs pass no stage's guards."""
        stage = Stage(Planned(self._start, inputs), self._junctions)
        self._junctions.admit(stage, self)
        if self._start.routine.heavy and not self:
            lib.ops_return_free_memory()
        self.append(entry := (address_of(stage.handle), stage))
        return entry

    def latest_path(self) -> Iterator[Stage]:
        """The stages of the latest call that came this way."""
        junction: Junction | None = self
        while junction:
            stage = max((stage for _, stage in junction), key=lambda stage: stage.handle.used)
            yield stage
            for body in stage.bodies:
                yield from (
                    each for each in body.latest_path() if each.handle.used > stage.handle.used
                )
            junction = stage.next


class Junctions:
    """Those of one program. It keeps none alive: each belongs to the stages that lead to it."""

    def __init__(self) -> None:
        self._by_start = weakref.WeakValueDictionary[Hashable, Junction]()
        self._homes = weakref.WeakKeyDictionary[Stage, weakref.ref[Junction]]()
        self._largest: dict[Hashable, int] = {}  # for each place, in bytes

    def at(self, start: Start) -> Junction:
        return self._by_start.setdefault(start.key(), Junction(start, self))

    def admit(self, new: Stage, home: Junction) -> None:
        """Make room, by forgetting the stages that have gone unused for longest."""
        place = new.planned.routine, new.planned.place
        self._largest[place] = max(self._largest.get(place, 0), new.nbytes)
        room = max(KEPT_BYTES, KEPT_PATHS * sum([*self._largest.values()])) - new.nbytes
        stages = [stage for reference in self._homes.keyrefs() if (stage := reference())]
        for stage in sorted(stages, key=lambda stage: -stage.handle.used):
            if (room := room - stage.nbytes) < 0 and (junction := self._homes[stage]()):
                junction[:] = [entry for entry in junction if entry[1] is not stage]
        self._homes[new] = weakref.ref(home)
