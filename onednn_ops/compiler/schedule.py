"""Looks ahead through a graph: which nodes are fused, and when each value is last read."""

from collections.abc import Callable

from onednn_ops.base.dtypes import DType
from onednn_ops.compiler.chains import Chain, link_of
from onednn_ops.compiler.graph import Graph, Node, Value
from onednn_ops.ops.buffers import STORE
from onednn_ops.runtime.extension import lib


class Schedule:
    """Places count the graph's nodes. A chain's nodes read their operands when it is computed."""

    def __init__(
        self,
        graph: Graph,
        stored: Callable[[Value], DType],
        is_ours: Callable[[Node], bool],
        fuses: bool,
        ends_in_steps: bool,
    ) -> None:
        """`is_ours` says whether a node may go to the register machine.

        A chain that `ends_in_steps` may be computed by the reduction or the store that reads it.
        """
        self.chains: dict[Value, Chain] = {}  # by the result that each gives
        self.absorbed: set[Node] = set()  # those that have no step of their own
        self.last_read = {v: len(graph.nodes) for v in graph.outputs if type(v) is Value}
        self.last_failure = -1  # the place of the last node that may raise an error
        # The chain that alone reads a value; or the place of the node that could take it fused.
        readers: dict[Value, Chain | int | None] = dict.fromkeys(self.last_read)
        for place in reversed(range(len(graph.nodes))):
            node = graph.nodes[place]
            op, result = node.op, node.outputs[0]
            reader: Chain | int | None = None
            if (
                op.formula
                and len(shape := result.shape) <= lib.MAX_DIMS
                and 0 not in shape
                and is_ours(node)
            ):
                link, after = link_of(node, stored(result)), readers.get(result) if fuses else None
                if link and isinstance(after, Chain) and after.take(node, link):
                    reader = after
                elif link:
                    own = after if isinstance(after, int) else place
                    reader = self.chains[result] = Chain(result, own)
                    reader.take(node, link)
                if isinstance(reader, Chain) and reader.place != place:
                    self.absorbed.add(node)
            fused = op.fuses(*node.args, **node.attrs) if op.fuses and ends_in_steps else None
            when = reader.place if isinstance(reader, Chain) else place
            for i, value in enumerate(node.args):
                if type(value) is Value and (i or op is not STORE):
                    own_reader = place if i == fused and stored(value) == value.dtype else reader
                    readers[value] = (
                        own_reader if readers.get(value, own_reader) is own_reader else None
                    )
                    self.last_read[value] = max(self.last_read.get(value, when), when)
            if op.fails:
                self.last_failure = max(self.last_failure, place)
