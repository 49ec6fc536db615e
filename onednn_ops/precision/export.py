"""Writes a mix of fp32 and 16-bit floats as a standard ONNX model.

Arithmetic stays in fp32, so any runtime can run it: weights are stored narrow and widened by a
Cast, and each rounding is a pair of Casts. The compiler is asked where both belong.
"""

import warnings
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from onednn_ops.base.dtypes import F32, Array, DType
from onednn_ops.base.files import AnyPath, refuse_overwriting, replacing, require_writable
from onednn_ops.base.formats import SCHEMES
from onednn_ops.compiler.explain import StepInfo
from onednn_ops.compiler.graph import Node
from onednn_ops.compiler.passes import prepare
from onednn_ops.compiler.passes.saturation import saturated, saturates
from onednn_ops.core.op import OPERATORS
from onednn_ops.onnx import InferenceSession, loader, structure
from onednn_ops.onnx.examples import example_feeds
from onednn_ops.onnx.importer import import_model
from onednn_ops.ops.casts import astype
from onednn_ops.precision.editing import Draft, tensors_of

CAST_OPSET = 13  # the first in which Cast knows bf16
# onnxruntime fuses a Cast into the spelled-out norm that follows it, and then has no bf16 kernel
# for that. A Sum of one operand keeps them apart; it would remove an Identity.
_NORM_STARTS = ("ReduceMean", "Pow", "Cast", "Identity", "Dropout")
EXPORTED = ("fp32", "bf16-weights", "bf16", "fp16")


def require_exportable(precision: str) -> None:
    if precision not in EXPORTED:
        raise ValueError(
            f"export: the precision must be one of {', '.join(EXPORTED[1:])}, got {precision!r}; "
            "a session runs the others from the fp32 file"
        )


def export_mix(
    model: object,
    path: AnyPath,
    precision: str = "bf16",
    keep_fp32: Collection[str] = (),
    feeds: Mapping[str, Any] | None = None,
) -> None:
    """`model` is a session or what one takes. Shapes decide some fusions: give real `feeds`."""
    require_exportable(precision)
    scheme, given = SCHEMES[precision], model if isinstance(model, InferenceSession) else None
    source, disabled = (given._source, given._disabled) if given else (loader.as_source(model), ())
    kept = (keep_fp32,) if isinstance(keep_fp32, str) else tuple(keep_fp32)
    refuse_overwriting({"the export": path}, loader.files_of(source))
    require_writable(path)
    # Each link of an elementwise chain is rounded, so each has to show as a step.
    session = InferenceSession.__new__(InferenceSession)
    session.__setstate__((source, precision, kept, None, (*disabled, "fuse_chains")))
    feeds = example_feeds(session) if feeds is None else feeds
    program, _ = session._bind(feeds)
    draft = Draft(source, feeds.keys())
    if format := scheme.stored:
        if bodies := [name for name, node in draft.nodes.items() if structure.subgraphs(node)]:
            message = f"export: the subgraphs of {', '.join(map(repr, bodies))} stay in fp32"
            warnings.warn(message, stacklevel=2)
        steps = session.explain(feeds)
        whole = {n for s in steps if not program.kept.isdisjoint(s.nodes) for n in s.nodes}
        # Batch norm is folded here, and the other epilogues still have their own nodes.
        graph = import_model(source, feeds.keys()).graph
        prepare(graph, {*disabled, "fuse_epilogues", "pack_weights"})
        products = {n for s in steps if _trait(s, "weights") for n in s.nodes} - whole
        sizes = {int(w.size) for w in program.weights()}
        narrowed = [node for node in graph.nodes if products & {*node.names}]
        _narrow_weights(draft, narrowed, sizes, format)
        if scheme.results:
            _saturate_constants(draft, whole - program.saturations().keys(), format)
            _round_results(draft, steps, precision, format)
    with replacing(path) as temporary:
        temporary.write_bytes(draft.serialized(CAST_OPSET))


def _trait(step: StepInfo, name: str) -> object:
    return getattr(OPERATORS.get(step.op.partition("+")[0]), name, None)


def _narrow_weights(
    draft: Draft, nodes: list[Node], frozen_sizes: Collection[int], format: DType
) -> None:
    stored: dict[Hashable, str] = {}

    def narrow(proto: NodeProto, i: int, w: Array) -> None:
        old, values = proto.input[i], astype(saturated(w, format, least=0), format)
        key = w.shape, draft.dtype(old), values.tobytes()  # layers may share their weights
        if key not in stored:
            stored[key] = draft.cast(draft.constant(f"{old}_{format}", values), draft.dtype(old))
        proto.input[i] = stored[key]

    for node in nodes:
        protos = [draft.nodes[name] for name in node.names if name in draft.nodes]
        direct = [proto for proto in protos if proto.op_type in ("MatMul", "Gemm", "Conv")]
        if direct and node.op.infer:
            for i in node.op.weights:
                if type(w := node.args[i]) is np.ndarray and w.dtype == F32:
                    for proto in direct:
                        flipped = any(a.name == f"trans{'AB'[i]}" and a.i for a in proto.attribute)
                        narrow(proto, i, w.T if flipped else w)
                    _drop_folded(draft, protos, node)
        elif node.op.weights or not node.op.infer:  # a function may turn out to have some
            # Such as Einsum. The compiler rearranges its weights, which commutes with rounding.
            for proto in protos:
                for i, w in enumerate(map(draft.arrays.get, proto.input)):
                    if w is not None and _is_frozen(w, frozen_sizes):
                        narrow(proto, i, w)


def _is_frozen(w: Array, sizes: Collection[int]) -> bool:
    """A recurrent node's weights are frozen one direction at a time."""
    halves = w.ndim == 3 and len(w) == 2 and w[0].size in sizes
    return w.dtype == F32 and w.ndim > 1 and (w.size in sizes or halves)


def _drop_folded(draft: Draft, protos: list[NodeProto], node: Node) -> None:
    """What follows a convolution in its node is in its weights and bias already."""
    if len({proto.op_type == "Conv" for proto in protos}) < 2:
        return
    results = {proto.output[0] for proto in protos}
    for proto in protos:
        if proto.op_type == "Conv":
            proto.input[2:] = [draft.constant(f"{proto.name}_bias", np.asarray(node.args[2]))]
        else:
            source = next((name for name in proto.input if name in results), proto.input[0])
            proto.CopyFrom(helper.make_node("Identity", [source], proto.output[:1], proto.name))


def _saturate_constants(draft: Draft, kept: Collection[str], format: DType) -> None:
    large = {name: array for name, array in draft.arrays.items() if saturates(array, format)}
    clamped = {
        name: draft.constant(f"{name}_saturated", saturated(large[name], format)) for name in large
    }
    for name, proto in draft.nodes.items():
        if name not in kept:
            proto.input[:] = [clamped.get(x, x) for x in proto.input]
            for tensor in tensors_of(proto):
                if saturates(values := numpy_helper.to_array(tensor), format):
                    tensor.CopyFrom(numpy_helper.from_array(saturated(values, format), tensor.name))


def _round_results(draft: Draft, steps: list[StepInfo], precision: str, format: DType) -> None:
    # Where one node makes several steps, the last gives its result. Views only move values.
    last = {s.name: s for s in steps if not _trait(s, "view")}
    readers: dict[str, set[str]] = {}
    for name, proto in draft.nodes.items():
        for value in (*proto.input, *structure.captures(proto)):
            readers.setdefault(value, set()).add(name)
    done = {output.name for output in draft.model.graph.output}
    for step in last.values():
        if step.precision.split(" ")[0] != precision:
            continue
        members = {name: draft.nodes[name] for name in step.nodes if name in draft.nodes}
        # Not only its last node: a step also stands for the duplicates that were merged into it.
        for name, proto in members.items():
            for i, value in enumerate(proto.output):
                leaves = readers.get(value, set()) - members.keys()
                # Only a compiled step's precision tells that its result is a tensor of floats.
                assumed = 0 if i or not _trait(step, "infer") else TensorProto.FLOAT
                real = draft.dtype(value, assumed) == TensorProto.FLOAT
                if not leaves or not real or value in done or last.get(name, step) is not step:
                    continue
                proto.output[i] = exact = draft.fresh(f"{value}_unrounded")
                for member in members.values():
                    member.input[:] = [exact if x == value else x for x in member.input]
                fenced = any(draft.nodes[reader].op_type in _NORM_STARTS for reader in leaves)
                narrow = draft.cast(exact, helper.np_dtype_to_tensor_dtype(format))
                wide = draft.cast(narrow, TensorProto.FLOAT, "" if fenced else value)
                if fenced:
                    draft.append("Sum", wide, f"{value}_fence", value)
                done.add(value)
