"""Plans a prepared graph once, and runs it on any shapes."""

import sys
from collections.abc import Collection
from dataclasses import replace

from onednn_ops.base.dtypes import Array
from onednn_ops.base.settings import Settings, checked_device, current
from onednn_ops.compiler.calls import Caller, Witness, explanation
from onednn_ops.compiler.explain import Explanation, Watch
from onednn_ops.compiler.graph import Graph
from onednn_ops.compiler.passes.addresses import fragile_parts
from onednn_ops.compiler.passes.rounding import Precision
from onednn_ops.compiler.planning import Start, Target
from onednn_ops.compiler.routine import Routine
from onednn_ops.compiler.stage import Junction, Junctions
from onednn_ops.runtime import extension, threads
from onednn_ops.runtime.builder import Sizes
from onednn_ops.runtime.packed import Packed


def _sizes_of(graph: Graph) -> Sizes:
    if graph.traced:
        return "traced"
    shapes = [x.expected if x.known_shape is None else x.known_shape for x in graph.inputs]
    fixed = all(shape is not None and all(type(n) is int for n in shape) for shape in shapes)
    return "one" if fixed else "open"


class Program:
    """A prepared graph at one precision. It holds only the weights that it uses."""

    def __init__(
        self,
        graph: Graph,
        precision: str = "fp32",
        keep_fp32: Collection[str] = (),
        device: str | None = None,
        disabled: Collection[str] = (),
        fed_weights: Collection[int] = (),
        arenas: list[Array] | None = None,
        team: int = 0,
    ) -> None:
        """`fed_weights` are the positions of inputs that are rounded where they are weights.
        Programs may share one pool of `arenas`. A `team` of 0 has the count of each call."""
        self._team = team and threads.usable(team)
        self.precision = Precision.checked(precision, keep_fp32)
        self.device = None if device is None else checked_device(device)
        addresses, fragile = fragile_parts(graph) if self.precision.narrows else ((), ())
        self.kept = self.precision.keep_fp32.union(fragile)
        whole = replace(self.precision, keep_fp32=self.kept)
        exact, fed = range(len(graph.outputs)), fed_weights
        if whole.scheme.every_op:
            exact, fed = range(0), [i for i, x in enumerate(graph.inputs) if x not in addresses]
        self.routine = Routine(graph, whole, frozenset(disabled), exact, fed)
        self._sizes = _sizes_of(graph)
        self._caller = Caller([] if arenas is None else arenas)
        self._junctions = Junctions()
        self._entries: dict[Target, Junction] = {}
        self._latest: Junction | None = None
        self._usual: tuple[Settings, int, Junction] | None = None  # with a thread count

    def __del__(self) -> None:
        heavy = "routine" in vars(self) and any(each.heavy for each in self.routine.nested())
        vars(self).clear()
        if heavy and not sys.is_finalizing():
            extension.lib.ops_return_free_memory()

    def _entry(self, settings: Settings, watch: Watch | None = None) -> Junction:
        device, only = self.device or settings.device, watch.only if watch else None
        team = self._team or threads.team()
        target = Target(device, team, self._sizes, settings.strict, watch is not None, only)
        if target not in self._entries:
            self._entries[target] = self._junctions.at(Start.of(self.routine, target))
        self._latest = self._entries[target]
        return self._latest

    def __call__(self, *inputs: object) -> list[Array]:
        settings, usual, caller = current(), self._usual, self._caller
        if usual and usual[0] is settings and usual[1] == threads.count:
            self._latest = entry = usual[2]
        elif settings.recorders:
            results = (witness := Witness(caller.arenas)).drive(self._entry(settings), *inputs)
            for step in witness.explanation():
                settings.report(step.op, (step.backend, step.kernel, step.reason), step.seconds)
            return results
        else:
            entry = self._entry(settings)
            self._usual = settings, threads.count, entry
        return extension.drive(entry, inputs, caller.arenas, caller, False)

    def explain(self, *inputs: object) -> Explanation:
        """The timed steps of a run on these inputs; or, with none, those of the latest run."""
        if self.routine.inputs and not inputs:
            return self.latest_steps()
        (witness := Witness(self._caller.arenas)).drive(self._entry(current()), *inputs)
        return witness.explanation()

    def latest_steps(self) -> Explanation:
        path = self._latest.latest_path() if self._latest else ()
        return explanation((stage, stage.describe()) for stage in path)

    def observe(self, *inputs: object) -> dict[str, Array | list[Array]]:
        """Every step's result by its name, in order, with elementwise chains taken apart."""
        self.watched(watch := Watch(), *inputs)
        return {source.name: value for source, value in watch.seen}

    def watched(self, watch: Watch, *inputs: object) -> list[Array]:
        """The results of a run, which also shows its steps to `watch`."""
        return Witness(self._caller.arenas, watch).drive(self._entry(current(), watch), *inputs)

    def weights(self) -> list[Packed]:
        """Those of products and convolutions."""
        return [*{id(w): w for each in self.routine.nested() for w in each.weights()}.values()]

    @property
    def weight_bytes(self) -> int:
        return sum(w.nbytes for w in self.weights())

    def saturations(self) -> dict[str, float]:
        """By node, the constant that was furthest beyond the format's range."""
        roundings = (each.rounding for each in self.routine.nested())
        return {name: value for each in roundings for name, value in each.saturated.items()}

    def changed_nodes(self) -> set[str]:
        """Those that the precision has touched in the runs so far, or whose bodies it has."""
        touched = [each for each in self.routine.nested() if each.rounding.changed]
        return {name for each in touched for name in (each.inside, *each.rounding.changed)}
