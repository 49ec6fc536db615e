"""The fp32 arithmetic that our steps really do for an ONNX model, or a little less: never more."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx
from onnx import NodeProto, helper

from onednn_ops.compiler.explain import StepInfo
from onednn_ops.onnx import InferenceSession
from onednn_ops.testing.models.pieces import name_of

Sizes = Sequence[int]

_NARROW = re.compile("bf16|fp16|fp8|int8|int4")  # how a step's precision begins
_WINOGRAD_SAVING = 4  # F(4x4, 3x3) has 36 multiplications for 144


def _of_matmul(node: NodeProto, a: Sizes, b: Sizes, y: Sizes) -> int:
    return math.prod(y) * a[-1]


def _of_gemm(node: NodeProto, a: Sizes, b: Sizes, y: Sizes) -> int:
    return math.prod(a) * y[1]


def _of_conv(node: NodeProto, x: Sizes, w: Sizes, y: Sizes) -> int:
    """Taps that fall on padding are left out, as a kernel may skip them."""
    attrs = {a.name: a.ints for a in node.attribute}
    count = y[0] * y[1] * w[1]
    for axis, (size, kernel, out) in enumerate(zip(x[2:], w[2:], y[2:], strict=True)):
        stride, dilation = (attrs[k][axis] if k in attrs else 1 for k in ("strides", "dilations"))
        overhang = max((out - 1) * stride + (kernel - 1) * dilation + 1 - size, 0)
        before = attrs["pads"][axis] if "pads" in attrs else overhang // 2
        places = (i * stride + j * dilation - before for i in range(out) for j in range(kernel))
        count *= sum(0 <= place < size for place in places)
    return count


# A node's multiply-adds, from the shapes of two operands and the result.
_MULTIPLY_ADDS = {"MatMul": _of_matmul, "Gemm": _of_gemm, "Conv": _of_conv}


def _of_step(step: StepInfo, by_node: Mapping[str, int]) -> int:
    """Only its largest product: it may stand for duplicates, or skip what a causal mask hides."""
    largest = max((by_node.get(name, 0) for name in step.nodes), default=0)
    return largest // _WINOGRAD_SAVING if "wino" in step.kernel else largest


def _giving_shapes(model: onnx.ModelProto, names: Iterable[str]) -> InferenceSession:
    """The model with these tensors' shapes as its only outputs, which take no arithmetic."""
    del model.graph.output[:]
    for i, name in enumerate(names):
        label = f"shape {i} of {name}"
        model.graph.node.append(helper.make_node("Shape", [name], [label]))
        model.graph.output.append(
            helper.make_tensor_value_info(label, onnx.TensorProto.INT64, None)
        )
    return InferenceSession(model)


def of_model(path: Path, runs: Sequence[Mapping[str, object]]) -> int:
    """Over these runs, for the main graph's products. It is 0 for a model in a narrower type."""
    model = onnx.load(path)
    nodes = [node for node in model.graph.node if node.op_type in _MULTIPLY_ADDS]
    if not nodes:
        return 0
    shapes_of = _giving_shapes(model, [x for n in nodes for x in (*n.input[:2], n.output[0])])
    session, total = InferenceSession(path), 0
    for feeds in runs:
        steps = session.explain(feeds)
        if any(_NARROW.match(step.precision) for step in steps):
            return 0
        shapes, by_node = [shape.tolist() for shape in shapes_of.run(None, feeds)], dict[str, int]()
        for i, node in enumerate(nodes):
            count = _MULTIPLY_ADDS[node.op_type](node, *shapes[3 * i : 3 * i + 3])
            by_node.setdefault(name_of(node), count)
        total += 2 * sum(_of_step(step, by_node) for step in steps)
    return total
