"""Turns an ATen graph into an ONNX model, with PyTorch's exporter. Weights stay inputs."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import onnx
import torch
from onnxscript import ir, version_converter
from torch import fx
from torch.onnx._internal.exporter import _constants, _core, _fx_passes
from torch.utils._pytree import tree_leaves

from onednn_ops.base.errors import Refusal
from onednn_ops.torch.tensors import DTYPES
from onednn_ops.torch.translations import ATTENTION, MISTRANSLATED, OPSET, UNTRANSLATED, registry

_SCALING = (torch.ops.aten.mul.Tensor, torch.ops.aten.div.Tensor)


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """PyTorch's tracers decline with exceptions of any type."""
    try:
        yield
    except (Refusal, torch._dynamo.exc.RestartAnalysis):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise Refusal(f"{what}: {str(cause).partition(chr(10))[0][:200]}") from error


@contextmanager
def quietly() -> Iterator[None]:
    """The exporter logs a warning for each node, and for each package that is not installed."""
    level = (logger := logging.getLogger("torch.onnx")).level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def check_tensor(x: object) -> None:
    if not isinstance(x, torch.Tensor):
        return
    if x.device.type != "cpu":
        raise Refusal(f"it has a tensor on {x.device}")
    if x.dtype not in DTYPES:
        raise Refusal(f"it has a tensor of {x.dtype}")
    if x.layout != torch.strided or x.is_nested or x.is_neg():
        raise Refusal("it has a tensor that is not a plain strided one")


def _check(node: fx.Node) -> None:
    for x in tree_leaves(node.meta.get("val")):
        check_tensor(x)
    if node.op != "call_function":
        return
    op = node.target
    if isinstance(op, torch._ops.OpOverload):
        given = dict(zip((a.name for a in op._schema.arguments), node.args, strict=False))
        given |= node.kwargs
        # Attention and recurrent layers have the tag for their dropout.
        may_drop = op is not ATTENTION and given.get("train", True) and given.get("dropout", True)
        if torch.Tag.nondeterministic_seeded in op.tags and may_drop:
            raise Refusal(f"{op} draws from PyTorch's random numbers")
        name, value = MISTRANSLATED.get(op, ("", None))
        if given.get(name) is not None and value in (None, given[name]):
            raise Refusal(f"{op} has no translation with {name}={given[name]}")
        if op in _SCALING and node.meta["val"].dtype is torch.float16:
            n = given["other"]
            if isinstance(n, int | float) and n and not 2**-14 <= abs(n) <= 65504:
                raise Refusal(f"the exporter would round the factor {n} to float16")
    if op in UNTRANSLATED or not registry().is_registered(op):
        raise Refusal(f"{op} has no translation")


def to_onnx(module: fx.GraphModule, names: Mapping[str, str] | None = None) -> onnx.ModelProto:
    """The nodes that one operator becomes share its name, or the one that `names` has for that."""
    for node in module.graph.nodes:
        _check(node)
    if any(y.meta["val"].dtype is torch.float64 for y in module.graph.output_node().args[0]):
        raise Refusal("it gives float64, and the exporter rounds constants to float32")
    graph = ir.Graph([], [], nodes=[], name="graph", opset_imports={"": _constants.TORCHLIB_OPSET})
    model = ir.Model(graph, ir_version=_constants.ONNX_IR_VERSION)
    with refusing("PyTorch cannot export it"):
        _fx_passes.insert_type_promotion_nodes(module)
        _core._translate_fx_graph(
            module.graph,
            model,
            graph_like=graph,
            owned_graphs={},
            lower="at_conversion",
            registry=registry(),
        )
        for node in graph:
            source = node.meta["node"].name
            node.metadata_props.clear()  # a stack trace each
            node.metadata_props["source"] = (names or {}).get(source, source)
        version_converter.convert_version(model, OPSET)  # which inlines functions
        for node in graph.all_nodes():
            node.name = node.metadata_props.pop("source", node.name)
        return ir.to_proto(model)
