"""Running an ONNX model on each side, at its best settings for fp32, and counting its work."""

import math
import os
import timeit
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import onednn_ops as dnn
from onednn_ops.base.dtypes import F32, F64, Array
from onednn_ops.bench.case import OURS, Call, Side

Source = Path | bytes
Feeds = dict[str, Any]
Model = Callable[[Feeds], list[Any]]
Load = Callable[..., Model]  # takes the path, and the feeds if they will be the only ones

ONNXRUNTIME = Side("onnxruntime", "onnxruntime")
OPENVINO = Side("OpenVINO", "openvino")


class Declared(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> Sequence[int | str | None] | None: ...


class Session(Protocol):
    """What our sessions and onnxruntime's have in common."""

    def get_inputs(self) -> Sequence[Declared]: ...

    def run(self, names: Sequence[str] | None, feeds: Feeds, /) -> list[Array]: ...


def our_session(source: Source, precision: str = "fp32", device: str | None = None) -> Session:
    from onednn_ops.onnx import InferenceSession

    return InferenceSession(source, precision=precision, device=device)


def onnxruntime_session(source: Source) -> Session:
    import onnxruntime

    from onednn_ops.onnx import switching

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = dnn.get_num_threads(), 4
    session: Session = switching.onnxruntime_session(source, options, ["CPUExecutionProvider"])
    return session


def reference_session(source: Source) -> Session:
    """onnxruntime; or the NumPy device, where that is missing or cannot load the model."""
    with suppress(Exception):  # its own row says why
        return onnxruntime_session(source)
    return our_session(source, device="numpy")


def ours(source: Source, only: Feeds | None = None, precision: str = "fp32") -> Model:
    return partial(our_session(source, precision).run, None)


def _onnxruntime(source: Source, only: Feeds | None = None) -> Model:
    return partial(onnxruntime_session(source).run, None)


def _openvino(path: Path, only: Feeds | None = None) -> Model:
    os.environ["CI"] = "true"  # no telemetry
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # or it picks bf16 where the CPU has it
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": dnn.get_num_threads(),
    }

    def compiled(graph: Any) -> Model:
        model = core.compile_model(graph, "CPU", settings)
        if model.get_property("INFERENCE_NUM_THREADS") < dnn.get_num_threads():
            # Latency mode leaves out the second thread of each core, which the others use.
            model = core.compile_model(graph, "CPU", settings | {"ENABLE_HYPER_THREADING": True})
        infer = model.create_infer_request().infer
        return lambda feeds: [*infer(feeds, share_inputs=True, share_outputs=True).to_tuple()]

    graph = core.read_model(path)
    as_declared = compiled(graph)
    if only is None or not graph.is_dynamic():
        return as_declared
    graph.reshape({name: list(x.shape) for name, x in only.items()})
    return _faster([compiled(graph), as_declared], only)


def _faster(models: Sequence[Model], feeds: Feeds) -> Model:
    best = dict.fromkeys(models, math.inf)
    for model in [*models] * 3:
        best[model] = min(best[model], *timeit.repeat(partial(model, feeds), number=1, repeat=2))
    return min(best, key=best.__getitem__)


ENGINES: dict[Side, Load] = {OURS: ours, ONNXRUNTIME: _onnxruntime, OPENVINO: _openvino}


def reference(source: Source, only: Feeds | None = None) -> Model:
    return partial(reference_session(source).run, None)


def in_float64(path: Path) -> Model:
    """For a model that magnifies rounding, so that one fp32 result is no measure of another."""
    import onnx
    from onnx import numpy_helper

    def widened(x: Array) -> Array:
        return x.astype(F64) if x.dtype == F32 else x

    model, kinds = onnx.load(path), {onnx.TensorProto.FLOAT: onnx.TensorProto.DOUBLE}
    graph = model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(a.t for a in attributes if a.HasField("t"))]:
        tensor.CopyFrom(
            numpy_helper.from_array(widened(numpy_helper.to_array(tensor)), tensor.name)
        )
    for attribute in (a for a in attributes if a.name in ("to", "dtype")):
        attribute.i = kinds.get(attribute.i, attribute.i)
    for declared in (v.type.tensor_type for v in [*graph.input, *graph.output, *graph.value_info]):
        declared.elem_type = kinds.get(declared.elem_type, declared.elem_type)
    session = our_session(model.SerializeToString(), device="numpy")
    return lambda feeds: session.run(None, {name: widened(x) for name, x in feeds.items()})


def warm(load: Load, source: Source, feeds: Feeds) -> Call:
    """The set-up that loads a model, and times runs on the same feeds."""
    return partial(load(source), feeds)


def count_flops(path: Path, runs: Sequence[Feeds]) -> int:
    from onednn_ops.bench import flops  # which needs onnx

    return flops.of_model(path, runs)
