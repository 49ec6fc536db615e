"""The interface of onnx.backend, which ONNX's own test runner drives."""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx.backend.base import Backend, BackendRep, namedtupledict

from onednn_ops.onnx.session import InferenceSession
from onednn_ops.onnx.types import type_of

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            names = [arg.name for arg in self.session.get_inputs()]
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) != len(names):
                raise ValueError(f"run: got {len(values)} values for the inputs {names}")
            inputs = dict(zip(names, values, strict=True))
        outputs = namedtupledict("Outputs", [arg.name for arg in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs))


is_compatible = Backend.is_compatible


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def prepare(model: Any, device: str = "CPU", **options: Any) -> BackendRep:
    """`options` may hold a session's `precision` and `keep_fp32`; the rest are the runner's."""
    if not supports_device(device):
        raise ValueError(f"prepare: the only device is 'CPU', got {device!r}")
    ours = {name: options[name] for name in ("precision", "keep_fp32") if name in options}
    return _Prepared(InferenceSession(model, **ours))


def run_model(model: Any, inputs: Any, device: str = "CPU", **options: Any) -> Any:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
) -> Any:
    feeds = dict(zip(filter(None, node.input), inputs, strict=True))
    graph = onnx.helper.make_graph(
        [node],
        node.op_type,
        [onnx.helper.make_value_info(name, type_of(x)) for name, x in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    version = options.get("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
    opsets = [onnx.helper.make_opsetid(node.domain, version)]
    return run_model(onnx.helper.make_model(graph, opset_imports=opsets), feeds, device, **options)
