"""The model under audit with its feeds, and how any mix of precisions scores on them."""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.base.formats import FP32, Scheme
from onednn_ops.base.settings import current
from onednn_ops.precision.differences import is_real, leaves
from onednn_ops.precision.functions import TracedFunction
from onednn_ops.precision.logits import (
    Accuracy,
    Labels,
    guessed_logits,
    may_follow_sigmoid,
    named_logits,
)
from onednn_ops.precision.mixes import Mix
from onednn_ops.precision.models import Case, Model
from onednn_ops.precision.scores import Measure, Metric, Score

Progress = Callable[[str, int, int], None]
KEPT_REFERENCE_BYTES = 1 << 28  # beyond this, fp32 outputs are computed again when needed
HOW_TO_NAME = "name them with logits=[...] or --logits"


def read_model(model: Any, feeds: Any) -> Model:
    """PyTorch and onnx are imported only for a model of theirs."""
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        from onednn_ops.precision.modules import ExportedModule

        return ExportedModule(model, feeds)
    if callable(model):
        return TracedFunction(model, feeds)
    from onednn_ops.precision.onnx_models import OnnxModel

    return OnnxModel(model, feeds)


class Subject:
    def __init__(
        self,
        model: Model,
        schemes: Sequence[Scheme],
        metric: Metric,
        logits: Iterable[str] | None,
        labels: Any,
    ) -> None:
        if not model.cases:
            raise ValueError("audit: there are no feeds")
        self.model, self.metric, model.device = model, metric, model.device or current().device
        self.logits = named_logits(model.output_names, logits)
        blueprints = dict.fromkeys(case.blueprint for case in model.cases)
        self.order = [*dict.fromkeys(name for each in blueprints for name in each.names)]
        for blueprint in blueprints:
            blueprint.prepare([FP32, *schemes], model.disabled)
        self._arenas: list[Array] = []
        self.fp32 = self.mix("fp32")
        self._references: dict[int, list[Any]] = {}
        self._room = KEPT_REFERENCE_BYTES

        first, outputs = next(self.cases())
        self.guessed = logits is None and not self.logits
        if self.guessed:
            self.logits = guessed_logits(outputs, first.inputs, self.fp32.latest_steps(first))
        # By all feeds, since a few logits may lie between 0 and 1 by chance.
        self._sigmoids = {
            i
            for i in range(len(outputs))
            if all(may_follow_sigmoid(ys[i]) for _, ys in self.cases())
        }
        self.labels = None if labels is None else self._labelled(labels, outputs)
        if isinstance(metric, Measure) and metric.of_logits:
            self.require_logits(f"the {metric.meaning}")

    def _labelled(self, given: Any, outputs: list[Any]) -> Labels:
        """They go with the first logits, or else with an output that is itself a class."""
        arrays = [i for i, y in enumerate(outputs) if type(y) is np.ndarray]
        classes = [i for i in arrays if outputs[i].dtype.kind in "biu"]
        scores = [i for i in arrays if is_real(outputs[i]) and outputs[i].ndim]
        if self.guessed and not self.logits and not classes:  # labels say that it is a classifier
            self.logits = scores[:1]
        if not (places := [i for i in self.logits if i in scores] or classes):
            raise ValueError(f"audit: labels need logits; {HOW_TO_NAME}")
        labels = Labels(given, places[0], places[0] in self._sigmoids)
        references = ((ys[labels.output], case.unpadded) for case, ys in self.cases())
        labels.align(self.model.output_names[labels.output], references)
        return labels

    def require_logits(self, what: str) -> None:
        outputs, names = next(self.cases())[1], self.model.output_names
        if not self.logits:
            raise ValueError(f"audit: {what} needs logits; {HOW_TO_NAME}, among {names}")
        for i in self.logits:
            if not any(is_real(x) and x.ndim for x in leaves(outputs[i])):
                raise ValueError(f"audit: the output {names[i]!r} holds no logits")

    def checked(self, keep_fp32: Iterable[str]) -> tuple[str, ...]:
        names = (keep_fp32,) if isinstance(keep_fp32, str) else (*dict.fromkeys(keep_fp32),)
        if unknown := [name for name in names if not self.model.nodes_named(name)]:
            raise ValueError(f"keep_fp32: the model has no node named {unknown[0]!r}")
        return names

    def mix(self, precision: str, keep_fp32: Collection[str] = ()) -> Mix:
        nodes = {node for name in keep_fp32 for node in self.model.nodes_named(name)}
        return Mix(self.model, precision, nodes, self._arenas)

    def cases(self) -> Iterator[tuple[Case, list[Any]]]:
        """Each feed, and its fp32 outputs."""
        for i, case in enumerate(self.model.cases):
            outputs = self._references.get(i)
            if outputs is None:
                outputs = self.fp32(case)
                if (size := sum(x.nbytes for x in leaves(outputs))) <= self._room:
                    self._references[i], self._room = outputs, self._room - size
            yield case, outputs

    def accuracy(self, score: Score) -> Accuracy | None:
        return self.labels.accuracy(score.choices) if self.labels else None

    def new_score(self, detailed: bool = True) -> Score:
        outputs = len(self.model.output_names)
        return Score(self.metric, outputs, self.logits, self._sigmoids, detailed)

    def add(self, score: Score, case: Case, reference: list[Any], actual: list[Any]) -> None:
        if not isinstance(self.metric, Measure):  # a user's metric may write to what it is given
            reference, actual = deepcopy(reference), deepcopy(actual)
        score.add(reference, actual, case.unpadded)

    def scores(self, mixes: Sequence[Mix], tick: Callable[[], None] = lambda: None) -> list[Score]:
        """`tick` is called after each run. A mix in fp32 needs none."""
        scores = [self.new_score() for _ in mixes]
        for case, reference in self.cases():
            for mix, score in zip(mixes, scores, strict=True):
                actual = mix(case) if mix.precision.narrows else reference
                if self.labels:
                    score.choices.append(self.labels.choices(actual[self.labels.output]))
                self.add(score, case, reference, actual)
                tick()
        return scores
