"""The fixed rule by which a traced function is compiled, or runs as written.

Its costs are rough nanoseconds. They need only tell a gain from none.
"""

from onednn_ops.base.dtypes import BF16, F32, F64
from onednn_ops.base.sizes import Dim, hint
from onednn_ops.compiler.explain import StepInfo
from onednn_ops.compiler.graph import Graph, Node, Value
from onednn_ops.compiler.lowering import label
from onednn_ops.ops.buffers import STORE
from onednn_ops.ops.casts import ASTYPE
from onednn_ops.ops.matmul import MATMUL
from onednn_ops.ops.views import UPDATE
from onednn_ops.runtime.packed import Packed

ENTERING, NUMPY_CALL, NUMPY_STEP, ITEMS_PER_NANOSECOND = 1200, 700, 400, 4


def _items(node: Node) -> Dim:
    """Those that a kernel goes through, faster than NumPy would by fusing or by threads."""
    packed = sum(x.size for x in node.args if type(x) is Packed)
    if node.op is MATMUL:  # BLAS does it either way, but NumPy's products of integers are slow
        return packed + (node.outputs[0].size if node.outputs[0].dtype.kind == "i" else 0)
    if node.op is UPDATE or not node.inputs:
        return 0
    return packed + (node.outputs[0] if node.op.formula or node.op.moves else node.inputs[0]).size


def _accumulates_bf16(node: Node) -> bool:
    return not (node.op.formula or node.op.moves) and any(x.dtype == BF16 for x in node.inputs)


def as_written(graph: Graph) -> list[StepInfo] | None:
    """The function's steps, each with the reason, if compiling it would gain nothing."""
    work = [node for node in graph.nodes if not node.op.view and node.op is not STORE]
    ours = [node for node in work if node.op.native or node.op.onednn or node.op.expand]
    if any(map(_accumulates_bf16, ours)):  # NumPy would round after each addition
        return None
    gain: Dim = sum(NUMPY_CALL // (2 if node.op is MATMUL else 1) for node in ours)
    gain -= ENTERING + NUMPY_STEP * (len(work) - len(ours))
    why = "it has no work that our kernels do faster"
    # What is updated before a step that may fail is updated in a copy, and then copied back.
    last = max((i for i, node in enumerate(graph.nodes) if node.op.fails), default=-1)
    targets = {node.inputs[0] for node in graph.nodes if node.op is STORE}
    early = targets & {
        x for n in graph.nodes[: last + 1] if n.op.in_place and type(x := n.args[0]) is Value
    }
    if early:
        gain -= sum(x.size for x in early)
        why = "an error must find its arrays unchanged, and copying them costs more than we gain"
    if views := [y for node in work if node.op.moves and node.op.host for y in node.outputs]:
        gain -= sum(y.size for y in views)
        why = "copying the views that NumPy's steps give costs more than we gain"
    if not (early or views) and gain > 0:
        return None
    if gain * ITEMS_PER_NANOSECOND + sum(map(_items, ours)) > 0:
        return None
    reason = f"the function runs as written, since {why}"
    return [_row(node, reason) for node in work] or [
        StepInfo("call", "call", (), "numpy", "python", reason, "fp32", ())
    ]


def _row(node: Node, reason: str) -> StepInfo:
    y = node.outputs[0]
    precision = "fp32" if y.dtype == F32 or y.dtype.hasobject else y.dtype.name
    name, shape = label([node]), tuple(map(hint, y.shape))
    return StepInfo(name, node.name, node.names, "numpy", "python", reason, precision, shape)


def promotions(graph: Graph) -> set[str]:
    """The names of the nodes that widen an fp32 array to float64 without having been asked to."""
    found = set()
    for node in graph.nodes if any(x.dtype == F32 for x in graph.inputs) else ():
        if node.outputs[0].dtype == F64 and any(x.dtype == F32 and x.ndim for x in node.inputs):
            asked = node.op is ASTYPE and any(word in node.name for word in (":astype", "array"))
            if not asked:
                found.add(node.name)
    return found
