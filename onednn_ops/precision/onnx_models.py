"""An ONNX model under audit."""

import os
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from onednn_ops.onnx.feeds import Input
from onednn_ops.onnx.importer import import_model
from onednn_ops.onnx.loader import as_source
from onednn_ops.onnx.session import InferenceSession
from onednn_ops.precision.export import export_mix
from onednn_ops.precision.models import Blueprint, Case, Model, unpadded_in


def _listed(feeds: Any) -> list[Mapping[str, Any]]:
    """Copies, since a generator may fill the same arrays again and the report runs them later."""
    single = isinstance(feeds, Mapping | str | bytes) or not isinstance(feeds, Iterable)
    listed: list[Mapping[str, Any]] = []
    for feed in [feeds] if single else feeds:
        if not isinstance(feed, Mapping):
            kind = type(feed).__name__
            raise TypeError(f"audit: feeds must be dicts of inputs by name, got {kind}")
        listed.append(deepcopy(dict(feed)))
    return listed


class OnnxModel(Model):
    def __init__(self, model: Any, feeds: Any) -> None:
        self._feeds = _listed(feeds)
        if session := model if isinstance(model, InferenceSession) else None:
            model, _, _, self.device, self.disabled = model.__getstate__()
        source = as_source(model)
        self._source = session or source
        fed = {name for feed in self._feeds for name in feed}
        imported = import_model(source, fed)
        if unknown := fed - imported.inputs.keys():
            name, known = min(unknown, key=str), list(imported.inputs)
            raise ValueError(f"audit: unknown input {name!r}; the model takes {known}")
        checks = {name: Input(name, kind) for name, kind in imported.inputs.items()}
        blueprint, self.cases = Blueprint(imported.graph), []
        for feed in self._feeds:
            inputs = {name: check(feed.get(name)) for name, check in checks.items()}
            self.cases.append(Case(blueprint, [*inputs.values()], unpadded_in(inputs)))
        self.node_names = imported.node_names
        self.output_names = [name for name, _ in imported.outputs]

    def export(self, path: str | os.PathLike[str], mode: str, kept: Sequence[str]) -> None:
        export_mix(self._source, path, mode, kept, self._feeds[0])
