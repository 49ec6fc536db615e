"""The model under audit and its feeds, at any mix of precisions."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any, cast

from onednn_ops.base.settings import current
from onednn_ops.compiler.passes import prepare
from onednn_ops.compiler.program import Program
from onednn_ops.precision.differences import Metric, Score, leaves
from onednn_ops.precision.functions import Programs, TracedFunction

Progress = Callable[[str, int, int], None]
KEPT_REFERENCE_BYTES = 1 << 28  # beyond this, fp32 outputs are computed again when needed


def _listed(feeds: Any) -> list[Mapping[str, Any]]:
    """Copies, since a generator may fill the same arrays again and the report runs them later."""
    single = isinstance(feeds, Mapping | str | bytes) or not isinstance(feeds, Iterable)
    listed: list[Mapping[str, Any]] = []
    for feed in [feeds] if single else feeds:
        if not isinstance(feed, Mapping):
            kind = type(feed).__name__
            raise TypeError(f"audit: feeds must be dicts of inputs by name, got {kind}")
        listed.append(deepcopy(dict(feed)))
    if not listed:
        raise ValueError("audit: there are no feeds")
    return listed


class Subject:
    def __init__(self, model: Any, feeds: Any, metric: Metric | None) -> None:
        self.metric = metric
        self._function: TracedFunction | None = None
        if callable(model):
            self._function = function = TracedFunction(model, feeds)
            self.inputs, self.output_names = function.inputs, function.output_names
            self._names, graphs = function.names, function.graphs
        else:
            self._read_onnx(model, _listed(feeds))
            graphs = [self._graph]
        self.order = [
            *dict.fromkeys(name for g in graphs for node in g.nodes for name in node.names)
        ]
        self._arenas: list[Any] = []
        self.fp32 = self.program("fp32")
        self._references: dict[int, list[Any]] = {}
        self._room = KEPT_REFERENCE_BYTES

    def _read_onnx(self, model: Any, feeds: list[Mapping[str, Any]]) -> None:
        from onednn_ops.onnx.feeds import Input
        from onednn_ops.onnx.importer import import_model
        from onednn_ops.onnx.loader import as_source
        from onednn_ops.onnx.session import InferenceSession

        device, self._disabled = None, ()
        if session := model if isinstance(model, InferenceSession) else None:
            model, _, _, device, self._disabled = model.__getstate__()
        source, self._device = as_source(model), device or current().device
        self.model, self.first_feed = session or source, feeds[0]
        fed = {name for feed in feeds for name in feed}
        imported = import_model(source, fed)
        if unknown := fed - imported.inputs.keys():
            name, known = min(unknown, key=str), list(imported.inputs)
            raise ValueError(f"audit: unknown input {name!r}; the model takes {known}")
        checks = {name: Input(name, kind) for name, kind in imported.inputs.items()}
        self.inputs = [[check(feed.get(name)) for name, check in checks.items()] for feed in feeds]
        self._graph, self._names = prepare(imported.graph, self._disabled), imported.node_names
        self.output_names = [name for name, _ in imported.outputs]

    @property
    def is_function(self) -> bool:
        return self._function is not None

    def checked(self, keep_fp32: Iterable[str]) -> tuple[str, ...]:
        names = (keep_fp32,) if isinstance(keep_fp32, str) else (*dict.fromkeys(keep_fp32),)
        if unknown := [name for name in names if name not in self._names]:
            raise ValueError(f"keep_fp32: the model has no node named {unknown[0]!r}")
        return names

    def program(self, precision: str, keep_fp32: Collection[str] = ()) -> Program:
        """All of them share the weights and the working memory."""
        if self._function:
            return cast(Program, Programs(self._function, precision, keep_fp32, self._arenas))
        settings = precision, keep_fp32, self._device, self._disabled
        return Program(self._graph, *settings, arenas=self._arenas)

    def cases(self) -> Iterator[tuple[list[Any], list[Any]]]:
        """Each feed's inputs and fp32 outputs."""
        for i, inputs in enumerate(self.inputs):
            outputs = self._references.get(i)
            if outputs is None:
                outputs = self.fp32(*inputs)
                if (size := sum(x.nbytes for x in leaves(outputs))) <= self._room:
                    self._references[i], self._room = outputs, self._room - size
            yield inputs, self.lent(outputs)

    def lent(self, outputs: list[Any]) -> list[Any]:
        """A user's metric may write to what it is given."""
        return deepcopy(outputs) if self.metric else outputs

    def error(self, program: Program) -> float:
        score = Score(self.metric)
        for inputs, reference in self.cases():
            score.add(reference, program(*inputs))
        return score.value
