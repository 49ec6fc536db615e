"""A jitted function under audit. Unlike a model, it has a graph for each form of arguments."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from onednn_ops.base.settings import current
from onednn_ops.compiler.explain import Explanation, Watch
from onednn_ops.compiler.graph import Graph
from onednn_ops.compiler.passes import prepare
from onednn_ops.compiler.passes.rounding import Precision
from onednn_ops.compiler.program import Program
from onednn_ops.jitting.function import Bound, Jitted


class TracedFunction:
    def __init__(self, f: Any, feeds: Any) -> None:
        f, own = (f.func, f.args) if isinstance(f, Bound) else (f, ())
        jitted = f if isinstance(f, Jitted) else Jitted(f, "fp32", (), True)
        single = isinstance(feeds, tuple | Mapping | str) or hasattr(feeds, "shape")
        self.device = current().device
        self.inputs: list[list[Any]] = []
        self.graphs: list[Graph] = []
        self.names: Collection[str] = set()
        self.by_inputs: dict[tuple[int, ...], tuple[Graph, list[int]]] = {}
        copies: dict[int, tuple[Any, Any]] = {}
        for feed in [feeds] if single or not isinstance(feeds, Iterable) else feeds:
            if not isinstance(feed, tuple | Mapping) and not hasattr(feed, "shape"):
                raise TypeError(
                    "audit: a function's feeds must be tuples of arguments or dicts of keywords, "
                    f"got {type(feed).__name__}"
                )
            args = () if isinstance(feed, Mapping) else feed if isinstance(feed, tuple) else (feed,)
            kwargs = dict(feed) if isinstance(feed, Mapping) else {}
            compiled, values = jitted.traced((*own, *args), kwargs)
            if self.graphs and [*compiled.outputs] != self.output_names:
                raise ValueError("audit: the function returns different outputs for these feeds")
            self.output_names: list[str] = [*compiled.outputs]
            compiled.graph.outputs = [*compiled.outputs.values()]
            # The report runs them later. Weights are copied once for all feeds.
            for i, x in enumerate(values):
                if i not in compiled.weights or id(x) not in copies:
                    copies[id(x)] = x, x.copy("K")
            self.inputs.append(inputs := [copies[id(x)][1] for x in values])
            self.graphs.append(prepare(compiled.graph))
            self.names = {*self.names, *compiled.names}
            self.by_inputs[(*map(id, inputs),)] = compiled.graph, compiled.weights
        if not self.inputs:
            raise ValueError("audit: there are no feeds")


class Programs:
    """What an audit asks of a Program, answered by the one for the feed in hand."""

    def __init__(
        self, function: TracedFunction, mode: str, keep_fp32: Collection[str], arenas: list[Any]
    ) -> None:
        self.precision = Precision.checked(mode, keep_fp32)
        self._function, self._arenas = function, arenas
        self._programs: dict[Graph, Program] = {}

    def _select(self, inputs: Any) -> Program:
        graph, weights = self._function.by_inputs[(*map(id, inputs),)]
        if graph not in self._programs:
            settings = self.precision.mode, self.precision.keep_fp32, self._function.device
            self._programs[graph] = Program(graph, *settings, (), weights, self._arenas)
        self._latest = self._programs[graph]
        return self._latest

    def __call__(self, *inputs: Any) -> list[Any]:
        return self._select(inputs)(*inputs)

    def watched(self, watch: Watch, *inputs: Any) -> list[Any]:
        return self._select(inputs).watched(watch, *inputs)

    def latest_steps(self) -> Explanation:
        return self._latest.latest_steps()

    def saturations(self) -> dict[str, float]:
        return {k: v for p in self._programs.values() for k, v in p.saturations().items()}

    @property
    def weight_bytes(self) -> int:
        return max((program.weight_bytes for program in self._programs.values()), default=0)
