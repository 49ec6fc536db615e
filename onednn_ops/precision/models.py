"""What an audit needs of a model, whether it is an ONNX file, a jitted function or a module."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.base.formats import Scheme
from onednn_ops.compiler.explain import Source
from onednn_ops.compiler.graph import Argument, Graph, Node, Value
from onednn_ops.compiler.passes import prepare
from onednn_ops.compiler.passes.rounding import Precision

Call = tuple[tuple[Any, ...], dict[str, Any]]


def copied(graph: Graph) -> Graph:
    """One that the passes can change by itself. The constants are shared."""
    twin, values = Graph(), dict[Value, Value]()

    def own(x: Argument) -> Any:
        if type(x) is Value and x not in values:
            values[x] = made = Value(twin, x.known_dtype, x.known_shape)
            made.known_ndim, made.expected, made.holds = x.known_ndim, x.expected, x.holds
        return values[x] if type(x) is Value else x

    twin.traced, twin.inputs = graph.traced, [*map(own, graph.inputs)]
    for node in graph.nodes:
        attrs = node.attrs | ({"bodies": (*map(copied, node.bodies),)} if node.bodies else {})
        args, outputs = [*map(own, node.args)], [*map(own, node.outputs)]
        twin.nodes.append(Node(node.op, args, attrs, node.names, outputs))
    twin.outputs = [*map(own, graph.outputs)]
    return twin


class Blueprint:
    """A graph that no pass has touched, with the places of its inputs that are weights."""

    def __init__(self, graph: Graph, weights: Collection[int] = ()) -> None:
        self._graph, self.weights = graph, weights
        self.names = [name for node in graph.nodes for name in node.names]
        self.prepared: dict[bool, Graph] = {}  # by whether it is for an every-op scheme

    def prepare(self, schemes: Iterable[Scheme], disabled: Collection[str]) -> None:
        """Once, so that the weights which no scheme needs as they were can go."""
        for every_op, scheme in {scheme.every_op: scheme for scheme in schemes}.items():
            self.prepared[every_op] = prepare(copied(self._graph), disabled, scheme)
        del self._graph


class Case(NamedTuple):
    blueprint: Blueprint
    inputs: list[Any]
    unpadded: Array | None = None  # which positions of a batch of texts are real


def unpadded_in(feed: Mapping[str, Any]) -> Array | None:
    mask = feed.get("attention_mask")
    return None if mask is None else np.asarray(mask) != 0


class Model:
    cases: list[Case]
    output_names: list[str]
    node_names: Collection[str]
    device: str | None = None
    disabled: Collection[str] = ()

    def nodes_named(self, name: str) -> list[str]:
        """Those that a name in `keep_fp32` stands for."""
        return [name] if name in self.node_names else []

    def title(self, nodes: tuple[str, ...], name: str) -> str:
        """What to call the step that has these nodes, and ends in the one with this name."""
        return name

    def export(self, path: str | os.PathLike[str], mode: str, kept: Sequence[str]) -> None:
        raise TypeError(
            "export: only an ONNX model can be exported; give jit the keep_fp32, "
            "or for a module use pytorch_code"
        )

    def code(self, precision: Precision, steps: Sequence[Source]) -> str | None:
        """For a PyTorch module, Python that gives it this precision."""
        return None


def calls_in(feeds: Any) -> Iterator[Call]:
    """A function's feeds: a tuple of arguments, a dict of keywords or one array; or several."""
    single = isinstance(feeds, tuple | Mapping | str) or hasattr(feeds, "shape")
    for feed in [feeds] if single or not isinstance(feeds, Iterable) else feeds:
        if isinstance(feed, Mapping):
            yield (), dict(feed)
        elif isinstance(feed, tuple | list):  # a DataLoader gives lists
            yield (*feed,), {}
        elif hasattr(feed, "shape"):
            yield (feed,), {}
        else:
            raise TypeError(
                "audit: a function's feeds must be tuples of arguments or dicts of keywords, "
                f"got {type(feed).__name__}"
            )
