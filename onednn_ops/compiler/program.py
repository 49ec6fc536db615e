"""Prepares a graph once, and runs it on any shapes."""

import gc
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from onednn_ops.backends import threads
from onednn_ops.backends.packed import Packed
from onednn_ops.base.cache import Cache
from onednn_ops.base.settings import Settings, checked_device, current, using
from onednn_ops.compiler import epilogues, patterns, simplify, weights
from onednn_ops.compiler.explain import Explanation, StepInfo
from onednn_ops.compiler.graph import Graph, Node, Value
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
    ) -> None:
        """With `any_order`, results need not be C-contiguous."""
        self.precision = weights.Precision.checked(precision, keep_fp32)
        self.device = None if device is None else checked_device(device)
        self.disabled, self.any_order = frozenset(disabled), any_order
        self._copy(graph)
        self._stages = Cache(128)
        self._arenas: list[Any] = []
        self._latest: list[Stage] = []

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
            with using(Settings()):
                self.precision.narrow_weights(copy)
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

    def _run(
        self, live: Sequence[Any], settings: Settings, log: Any = None, seen: Any = None
    ) -> Any:
        device = self.device or settings.device
        stage: Stage | None = None
        path: list[Stage] = []
        while True:
            key: tuple[Any, ...] = (stage, device, threads.count, seen is None)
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
                    stage = Stage(self, before, usable, device, seen is not None)
                # A model of many stages still has room for several sets of shapes.
                self._stages.capacity = max(self._stages.capacity, 8 * len(path))
                stage = self._stages.put(key, stage)
            if settings.strict:
                stage.require(device)
            path.append(stage)
            live = stage.run(usable, self._arenas, device, log, seen)
            if stage.node is None:
                self._latest = path
                return live

    def explain(self, *inputs: Any) -> Explanation:
        """The timed steps of a run on these inputs; or, with none, those of the latest run."""
        steps = Explanation()
        if inputs or not self.inputs:
            self._run(inputs, current(), steps)
        else:
            steps += (step for stage in self._latest for step in stage.describe())
        return steps

    def observe(self, *inputs: Any) -> dict[str, Any]:
        """Every step's result by its name, in order, with elementwise chains taken apart."""
        seen: list[tuple[str, Any]] = []
        self._run(inputs, current(), None, seen)
        return dict(seen)

    @property
    def weight_bytes(self) -> int:
        """The memory that matmul and convolution weights take."""
        packed = {id(a): a for node in self.nodes for a in node.args if type(a) is Packed}
        return sum(w.nbytes for w in packed.values())
