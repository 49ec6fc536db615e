"""Prepares a graph once, and runs it on any shapes."""

import gc
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any

import numpy as np

from onednn_ops.backends import threads
from onednn_ops.backends.plan import Misaligned
from onednn_ops.base.cache import Cache
from onednn_ops.base.settings import Settings, checked_device, current
from onednn_ops.compiler import epilogues, patterns, simplify, weights
from onednn_ops.compiler.explain import Explanation, StepInfo, Watch
from onednn_ops.compiler.graph import Graph, Node, Value
from onednn_ops.compiler.rounding import CALLER, Caller, Rounding
from onednn_ops.compiler.stage import Stage

ndarray = np.ndarray
ONCE = {
    "drop_dead": simplify.drop_dead,
    "merge_duplicates": simplify.merge_duplicates,
    "recognise": patterns.recognise,
    "fold_batch_norm": epilogues.fold_batch_norm,
    "fuse_epilogues": epilogues.fuse_epilogues,
    "pack_weights": weights.freeze_weights,
}
PASSES = (*ONCE, "fuse_chains", "reuse_buffers")


def prepare(graph: Graph, disabled: Collection[str] = ()) -> Graph:
    """Run the passes that need no shapes, in place."""
    if unknown := set(disabled) - set(PASSES):
        raise ValueError(f"unknown passes {sorted(unknown)}; choose from {', '.join(PASSES)}")
    for name, run in ONCE.items():
        if name not in disabled:
            run(graph)
    return graph


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A stage's many temporaries would soon set off a full collection, which outlasts compiling."""
    running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()


class Program:
    """A prepared graph at one precision. It holds only the weights that it uses."""

    def __init__(
        self,
        graph: Graph,
        precision: str = "fp32",
        keep_fp32: Collection[str] = (),
        device: str | None = None,
        disabled: Collection[str] = (),
        any_order: bool = False,
        exact: Collection[int] | None = None,
        fed_weights: Collection[int] = (),
    ) -> None:
        """With `any_order`, results need not be C-contiguous.

        `exact` gives the positions of the outputs that are not rounded, if that is not all.
        `fed_weights` gives those of the inputs that the bf16 modes round where they are weights.
        """
        self.precision = weights.Precision.checked(precision, keep_fp32)
        self.device = None if device is None else checked_device(device)
        self.disabled, self.any_order = frozenset(disabled), any_order
        self._copy(graph)
        unrounded = [v for i, v in enumerate(self.outputs) if exact is None or i in exact]
        self.rounding = Rounding(self.precision, self.nodes, unrounded)
        self.fed_weights = {self.inputs[i] for i in fed_weights}
        makers = ((n.args[0], n.outputs) for n in self.nodes if getattr(n.op, "view", None))
        for x, views in makers if fed_weights else ():
            self.fed_weights.update(views if type(x) is Value and x in self.fed_weights else ())
        self.arenas: list[Any] = []  # programs may share one list
        self.forget_shapes()

    def forget_shapes(self) -> None:
        self._stages = Cache(128)
        self._latest: list[Stage] = []
        self._single: tuple[Any, ...] = (None, 0, None)  # settings, thread count, the only stage

    def _copy(self, graph: Graph) -> None:
        """Take nodes and values of our own, so that the graph and its fp32 weights can go."""
        home = Graph()
        own: dict[Value, Value] = {}

        def ours(arg: Any) -> Any:
            return own.setdefault(arg, Value(home)) if type(arg) is Value else arg

        self.inputs = [*map(ours, graph.inputs)]
        self.nodes: list[Node] = []
        for node in graph.nodes:
            copy = Node(node.op, [*map(ours, node.args)], node.attrs, node.names)
            copy.outputs = [*map(ours, node.outputs)]
            self.nodes.append(copy)
        self.outputs = [*map(ours, graph.outputs)]
        self.last_use = {value: i for i, node in enumerate(self.nodes) for value in node.inputs}
        self.last_use |= {v: len(self.nodes) for v in self.outputs if type(v) is Value}

    def __call__(self, *inputs: Any) -> list[Any]:
        settings = current()
        if not settings.recorders:
            return self._run(inputs, settings)
        log: list[StepInfo] = []
        results = self._run(inputs, settings, log)
        for step in log:
            settings.report(step.op, (step.backend, step.kernel, step.reason), step.seconds)
        return results

    def again(self, inputs: list[Any]) -> list[Any]:
        """A call, for a caller whose inputs always have the same shapes, strides and dtypes."""
        settings, count, stage = self._single
        if settings is current() and count == threads.count:
            try:
                return stage.run(inputs, self.arenas, settings.device)
            except Misaligned:
                pass
        return self(*inputs)

    def _run(
        self, live: Sequence[Any], settings: Settings, log: Any = None, watch: Watch | None = None
    ) -> Any:
        device = self.device or settings.device
        stage: Stage | None = None
        path: list[Stage] = []
        given = live
        while True:
            key: tuple[Any, ...] = (stage, device, threads.count, watch and (watch.only,))
            usable = []
            for value in live:
                if type(value) is ndarray:
                    if not (value.flags.aligned and value.dtype.isnative):
                        value = np.array(value, value.dtype.newbyteorder("="))
                    key += value.shape, value.strides, value.dtype
                else:
                    key += (None,)
                usable.append(value)
            before, stage = stage, self._stages.get(key)
            if stage is None:
                with _collector_paused():
                    stage = Stage(self, before, usable, device, watch)
                # A model of many stages still has room for several sets of shapes.
                self._stages.capacity = max(self._stages.capacity, 8 * len(path))
                stage = self._stages.put(key, stage)
            if settings.strict:
                stage.require(device)
            path.append(stage)
            live = stage.run(usable, self.arenas, device, log, watch)
            if stage.node is None:
                self._latest = path
                if not before and log is None and not watch and all(map(is_, usable, given)):
                    self._single = settings, key[2], stage
                return live

    def explain(self, *inputs: Any) -> Explanation:
        """The timed steps of a run on these inputs; or, with none, those of the latest run."""
        if self.inputs and not inputs:
            return self.latest_steps()
        self._run(inputs, current(), steps := Explanation())
        return steps

    def latest_steps(self) -> Explanation:
        return Explanation(step for stage in self._latest for step in stage.describe())

    def observe(self, *inputs: Any) -> dict[str, Any]:
        """Every step's result by its name, in order, with elementwise chains taken apart."""
        self.watched(watch := Watch(), *inputs)
        return {source.name: value for source, value in watch.seen}

    def watched(self, watch: Watch, *inputs: Any) -> list[Any]:
        """The results of a run, which also shows its steps to `watch`."""
        return list(self._run(inputs, current(), None, watch))

    @property
    def weight_bytes(self) -> int:
        """The memory that matmul and convolution weights take."""
        return sum(
            w.nbytes
            for w in {id(w): w for r in self.rounding.nested() for w in r.weights()}.values()
        )


class Subprogram:
    """A branch or a loop's body. It runs at the precision of the node that calls it."""

    def __init__(
        self, graph: Graph, device: str | None, disabled: Collection[str], shared: bool
    ) -> None:
        """Unless it is `shared` between programs, the graph and its fp32 weights are let go."""
        self._graph: Graph | None = graph
        self._device, self._disabled, self._shared = device, disabled, shared
        self._built: tuple[Caller, Program] | None = None

    def __call__(self, *inputs: Any) -> list[Any]:
        caller, graph, built = CALLER.get(), self._graph, self._built
        if graph and not (built and built[0] is caller):
            mode, kept = caller.precision.mode, caller.precision.keep_fp32
            exact = caller.exact if caller.selects else ()  # a loop reads its results again
            program = Program(graph, mode, kept, self._device, self._disabled, exact=exact)
            built = self._built = caller, program
            self._graph = graph if self._shared else None
        assert built
        caller.callees[self] = built[1].rounding
        return built[1](*inputs)
