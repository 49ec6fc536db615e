"""Plans a stretch of a routine, for inputs of any size that pass its guards.

The stretch ends at a branch or a loop, at a node that only Python can run, or where a size depends
on values. Most models are a single stretch.
"""

from collections.abc import Hashable, Mapping, Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np

from onednn_ops.backends.onednn import library
from onednn_ops.base.collector import paused
from onednn_ops.base.errors import UnsupportedError
from onednn_ops.base.layouts import owner_of
from onednn_ops.base.settings import Settings, using
from onednn_ops.base.sizes import Dim, Size, simplest, sizes_in
from onednn_ops.compiler.explain import Source, StepInfo
from onednn_ops.compiler.graph import Argument, Node, Value, behind_views, thawed
from onednn_ops.compiler.items import SymbolicGraph, is_readable
from onednn_ops.compiler.lowering import Lowering, label
from onednn_ops.compiler.passes import halves, refine
from onednn_ops.compiler.passes.addresses import real_addresses
from onednn_ops.compiler.passes.rounding import source_results
from onednn_ops.compiler.passes.simplify import drop_dead
from onednn_ops.compiler.routine import Routine
from onednn_ops.compiler.specialize import Known, Unplanned, specialize
from onednn_ops.runtime.builder import Builder, Sizes
from onednn_ops.runtime.numbers import Expected
from onednn_ops.runtime.plan import Plan

_BYTES_PER_STEP = 2048  # its tables, its binding and its row in explain()
_FEW_BYTES = 4096


class Target(NamedTuple):
    """All that a plan depends on besides its inputs."""

    device: str
    threads: int
    sizes: Sizes
    strict: bool = False
    watching: bool = False
    only: str | None = None  # as in Watch

    def settings(self) -> Settings:
        """For the operators that a node in Python calls."""
        return Settings(self.device, threads=self.threads)

    def shows(self, node: Node) -> bool:
        return self.watching and self.only in (None, node.name)


class Forecast(NamedTuple):
    """What an input is likely to be. Sizes with one name share a symbol while they are equal."""

    shape: tuple[Expected, ...] | None = None
    items: tuple[Expected, ...] = ()
    from_sizes: bool = False  # it is computed from sizes alone


class Start(NamedTuple):
    """Where a stretch begins, with the values that it is handed and those that are settled."""

    routine: Routine
    target: Target
    place: int
    inputs: dict[Value, Forecast]
    constants: Mapping[Value, Argument]

    @staticmethod
    def of(routine: Routine, target: Target) -> "Start":
        return Start(routine, target, 0, {x: _declared(x) for x in routine.inputs}, {})

    def key(self) -> Hashable:
        """Equal for starts that can share their stages."""
        constants = [
            (id(value), x.dtype, x.shape, x.tobytes())
            if type(x) is np.ndarray and x.nbytes <= _FEW_BYTES
            else (id(value), id(x))
            for value, x in self.constants.items()
        ]
        inputs = [(id(value), forecast) for value, forecast in self.inputs.items()]
        return self.routine, self.target, self.place, tuple(inputs), tuple(constants)


def _declared(value: Value) -> Forecast:
    """The sizes of a traced function go by names, since each plan has symbols of its own."""
    shape = value.expected if value.known_shape is None else value.known_shape
    return Forecast(shape and (*map(_by_name, shape),), (*map(_by_name, value.holds),))


def _by_name(n: Expected) -> Expected:
    return (
        n if not isinstance(n, Size) else f"#{id(m)}" if isinstance(m := simplest(n), Size) else m
    )


def source_of(node: Node) -> Source:
    makers = [maker.name for value in node.inputs if (maker := behind_views(value).node)]
    return Source(label([node]), node.name, node.names, tuple(makers))


class Planned:
    """The plan, and what goes where after it: see `stage` in csrc/runtime/api.h."""

    def __init__(self, start: Start, inputs: Sequence[object]) -> None:
        began = perf_counter()
        self.routine, self.target = start.routine, start.target
        with using(Settings(threads=self.target.threads)), np.errstate(all="ignore"), paused():
            draft = _Draft(start, inputs)
            self.place, self.node, self.why = start.place, draft.node, draft.stop.why
            self.next, self.bodies = draft.next_start(), draft.body_starts()
            self.picks, self.fixed = draft.picks()
            self.observed = draft.refine()
            self.plan, self.steps, self.owners = draft.lower()
        self.nbytes = draft.constant_bytes() + _BYTES_PER_STEP * len(self.plan.origins)
        self.seconds = perf_counter() - began
        device = self.target.device
        declined = [step for step in self.steps if step.backend == "numpy" != device]
        if declined and self.target.strict and device != "auto":
            raise UnsupportedError(f"{declined[0].op}: not on {device}: {declined[0].reason}")
        if self.steps and self.target.strict and device == "onednn" and not library.LIBRARY:
            raise UnsupportedError(f"{self.steps[0].op}: not on onednn: {library.ERROR}")


class _Draft:
    """What is needed only while planning."""

    def __init__(self, start: Start, inputs: Sequence[object]) -> None:
        self.start, self.routine = start, (routine := start.routine)
        self.graph = graph = SymbolicGraph(routine.traced)
        shows_all = start.target.watching and start.target.only is None
        chains = "fuse_chains" not in routine.disabled and not shows_all
        builder = Builder(start.target.sizes, start.target.threads)
        self.lowering = Lowering(builder, start.target.device, chains)
        self.known: Known = {**start.constants}
        self.from_sizes: set[Value] = set()
        self._names: dict[Dim, str] = {}
        for position, (value, given) in enumerate(zip(start.inputs, inputs, strict=True)):
            self.known[value] = self._receive(position, given, start.inputs[value])
        with graph.receiving():
            self.stop = stop = specialize(routine, start.place, self.known, graph)
        self._note_sizes()

        self.ends = stop.place == len(routine.nodes)
        self.node = None if self.ends or stop.resumes else routine.nodes[stop.place]
        self.resumed = stop.place + (not stop.resumes)
        later = [v for v in self.known if routine.last_use.get(v, -1) >= self.resumed]
        self.carried = [v for v in later if isinstance(self.known[v], Value | Unplanned)]
        self.settled = {
            v: x for v in later if not isinstance(x := self.known[v], Value | Unplanned)
        }
        args = self.node.args if self.node else []
        self.wanted: list[Argument] = routine.outputs if self.ends else [*args, *self.carried]
        computed = (x for x in map(self._found, self.wanted) if type(x) is Value and x.node)
        graph.outputs = [*dict.fromkeys(computed)]

    def _receive(self, position: int, given: object, forecast: Forecast) -> Argument | Unplanned:
        graph, b = self.graph, self.lowering.b
        if type(given) is not np.ndarray or given.dtype.hasobject or not given.itemsize:
            b.argument(None)
            return Unplanned.VALUE
        shape, strides = graph.reader.layout(position, given, forecast.shape)
        value = graph.input(given.dtype, shape)
        self.lowering.memory[value] = b.input(shape, given.dtype, strides)
        graph.offer_items(value, position, given, forecast.items)
        if forecast.from_sizes:
            self.from_sizes.add(value)
        return np.empty(given.shape, given.dtype) if not (given.size or sizes_in(shape)) else value

    def _note_sizes(self) -> None:
        for node in self.graph.nodes if self.graph.has_symbols or not self.routine.traced else ():
            if self.from_sizes.issuperset(node.inputs) and not node.op.varies:
                self.from_sizes.update(node.outputs)

    def _found(self, arg: Argument) -> Argument | Unplanned:
        return self.known[arg] if type(arg) is Value else arg

    def _forecast(self, arg: Argument) -> Forecast:
        def expected(n: Dim) -> Expected:
            n = simplest(n)
            return n if isinstance(n, int) else self._names.setdefault(n, str(len(self._names)))

        x = self._found(arg)
        if not isinstance(x, Value | np.ndarray):
            return Forecast()
        items = self.graph.known_items.get(x) if isinstance(x, Value) else x
        listed = items.flat if items is not None and is_readable(x) else ()
        from_sizes = not isinstance(x, Value) or x in self.from_sizes
        return Forecast((*map(expected, x.shape),), (*map(expected, listed),), from_sizes)

    def next_start(self) -> Start | None:
        if self.ends:
            return None
        inputs = {value: self._forecast(value) for value in self.carried}
        inputs |= {value: _declared(value) for value in (self.node.outputs if self.node else ())}
        return Start(self.routine, self.start.target, self.resumed, inputs, self.settled)

    def body_starts(self) -> list[Start]:
        node, target = self.node, Target(*self.start.target[:3])
        if node is None or not (bodies := self.routine.bodies.get(node)):
            return []
        if not node.op.flow:
            return [Start.of(body, target) for body in bodies]
        forecasts = [*map(self._forecast, node.args[1:])]
        if node.op.flow == "loop":  # its state keeps its shape as a rule, but not its values
            end = 1 + node.attrs["carried"]
            forecasts[:end] = Forecast(), Forecast(), *(Forecast(f.shape) for f in forecasts[1:end])
        return [
            Start(body, target, 0, dict(zip(body.inputs, forecasts, strict=True)), {})
            for body in bodies
        ]

    def picks(self) -> tuple[list[int], list[object]]:
        """For each wanted value its place among the inputs, the results, and then the constants.

        Constants count from the end, since a watcher's results are yet to be added.
        """
        inputs = self.start.inputs
        places = {id(value): i for i, value in enumerate(inputs)}
        found = [*map(self._found, inputs), *self.graph.outputs]
        places |= {id(x): i for i, x in enumerate(found) if type(x) is Value}
        picks: list[int] = []
        fixed: list[object] = []
        for arg in self.wanted:
            if isinstance(x := self._found(arg), Value | Unplanned):
                picks.append(places[id(x if isinstance(x, Value) else arg)])
            else:
                fixed.insert(0, thawed(x))
                picks.append(-len(fixed))
        return picks, fixed

    def refine(self) -> list[Source]:
        """Run the passes. Returns the steps whose results join the outputs, for a watcher."""
        graph, rounding, before = self.graph, self.routine.rounding, [*self.graph.outputs]
        if not self.routine.traced:
            halves.widen_fp16(graph)
        if every_op := rounding.precision.scheme.every_op:
            drop_dead(graph)
            graph.outputs += source_results(graph)  # no pass fuses an output away
        refine(graph, self.routine.disabled)
        handed_on = {behind_views(y) for y in graph.outputs if type(y) is Value}
        del graph.outputs[len(before) :]
        self._note_sizes()
        shown = filter(self.start.target.shows, graph.nodes) if self.start.target.watching else ()
        steps = [node for node in shown if not node.op.view]
        steps = [node for node in steps if node.outputs[0] not in self.from_sizes]
        observed = [*map(source_of, steps)]
        merged = dict(zip(map(id, before), graph.outputs, strict=True))
        graph.outputs += [halves.as_fp16(graph, node.outputs[0]) for node in steps]
        if rounding.precision.narrows:
            exact = [merged.get(id(x), x) for x in map(self.known.get, rounding.exact)]
            unrounded = self.from_sizes.union(behind_views(x) for x in exact if type(x) is Value)
            unrounded |= self._from_addresses()
            if every_op:
                unrounded |= {y for node in graph.nodes for y in node.outputs} - handed_on
            fed = {x for x in map(self.known.get, rounding.fed) if type(x) is Value}
            rounding.insert_rounds(graph, unrounded | halves.in_fp16(graph), fed)
        return observed

    def _from_addresses(self) -> set[Value]:
        """What a node such as Resize works out from its scales, on its way to indices."""
        readers = real_addresses(self.routine.nodes)
        found = {x for x in map(self.known.get, readers) if type(x) is Value}
        for node in self.graph.nodes if found else ():
            others = set(node.inputs) - self.from_sizes
            if others and found.issuperset(others) and node.name in readers.values():
                found.update(node.outputs)
        return found

    def lower(self) -> tuple[Plan, list[StepInfo], list[int | None]]:
        """The plan, its rows for explain(), and the row that each of its steps belongs to."""
        lowering = self.lowering
        lowering.run(self.graph, self.from_sizes)
        outputs = lowering.outputs(self.graph.outputs, any_order=not self.ends)
        steps = [step for step, _ in lowering.steps]
        reuse = "reuse_buffers" not in self.routine.disabled
        reported = sizes_in(tuple(step.shape for step in steps))
        plan = Plan(lowering.b, outputs, self.graph.reader, reuse, reported)
        rows = {i: row for row, (_, span) in enumerate(lowering.steps) for i in span}
        owners = [*map(rows.get, plan.origins)]
        for row in {*rows.values()}.difference(owners):
            steps[row] = steps[row].remarked("its parts are written in place")
        return plan, steps, owners

    def constant_bytes(self) -> int:
        """Those of the constants that were folded for this stretch alone."""
        args: list[object] = [arg for node in self.graph.nodes for arg in node.args]
        args += [*self.settled.values(), *map(self._found, self.wanted)]
        made = [owner_of(x) for x in args if type(x) is np.ndarray and not self.routine.stores(x)]
        return sum({id(x): x.nbytes for x in made}.values())
