"""On the `onednn` device a chain begins with a primitive, which takes what it can as post-ops.

The rest of the chain is one pass of the register machine, so it has one guard at most.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from onednn_ops.backends import onednn
from onednn_ops.base.dtypes import F32, DType
from onednn_ops.base.sizes import all_same
from onednn_ops.base.spec import spec_of
from onednn_ops.compiler.graph import Argument, Node, Value
from onednn_ops.core.routing import computes_in_fp32
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


def in_fp32(node: Node) -> bool:
    return computes_in_fp32(spec_of(node.outputs[0]), [*map(spec_of, node.args)])


def _function(node: Node) -> onednn.Function | None:
    fits = node.outputs[0].dtype == F32 and in_fp32(node)
    function = node.op.spelled(**node.attrs) if node.op.spelled and fits else None
    return function if function and function.spelling else None


def _post_ops(
    nodes: Sequence[Node],
    operand: Callable[[Argument], Tensor | None],
    stored: Callable[[Value], DType],
) -> Iterator[onednn.PostOp]:
    """For the nodes after the first, while each is the only reader of the result before it."""
    reads = Counter(id(arg) for node in nodes for arg in node.args)
    made = {id(node.outputs[0]) for node in nodes}
    for before, node in pairwise(nodes):
        y, function = before.outputs[0], _function(node)
        swaps = node.args[0] is not y and function and function.commutes
        first, *others = node.args[::-1] if swaps else node.args
        alone = first is y and reads[id(y)] == 1 and made.isdisjoint(map(id, others))
        if not (
            function and alone and stored(y) == F32 and all_same(y.shape, node.outputs[0].shape)
        ):
            return
        yield onednn.PostOp(function, *map(operand, others))


def with_post_ops(
    b: Builder,
    nodes: Sequence[Node],
    operand: Callable[[Argument], Tensor | None],
    stored: Callable[[Value], DType],
) -> tuple[Tensor, int] | None:
    """The fp32 result of the first nodes and their count, if the first is a binary primitive."""
    head, function = nodes[0], _function(nodes[0])
    if not function or not isinstance(algorithm := function.spelling, str):
        return None
    x, y = map(operand, head.args)
    assert x and y
    ending = [*_post_ops(nodes, operand, stored)]
    result, count = onednn.binary(b, x, y, algorithm, head.outputs[0].shape, ending)
    return result, count + 1
