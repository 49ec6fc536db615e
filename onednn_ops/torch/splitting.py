"""Splits an ATen graph into the arithmetic, which we run, and a shell that stays in Python.

The shell takes the views that the graph returns, so they alias what they would in eager mode, and
works out the integers that it returns or asserts.
"""

import operator
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import fx

from onednn_ops.base.spec import inverse

aten = torch.ops.aten
ASSERTIONS = {aten._assert_async.default, aten._assert_async.msg, aten._assert_scalar.default}


def _gives_tensors(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor | list | tuple)


def _is_view(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return getattr(node.target, "is_view", False)


def _is_given(node: fx.Node) -> bool:
    return node.op != "call_function"


def computes(node: fx.Node) -> bool:
    return not _is_given(node) and _gives_tensors(node) and not _is_view(node)


def _reached(roots: Iterable[fx.Node], ends: Callable[[fx.Node], bool]) -> set[fx.Node]:
    seen, waiting = set(), [*roots]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += () if ends(node) else node.all_input_nodes
    return seen


def _fill_in_settled_sizes(graph: fx.Graph) -> None:
    """A symbol that tracing has pinned to one value may be a stride, or another attribute."""

    def settled(node: fx.Node) -> fx.Node | int:
        n = node.meta.get("val")
        return int(n.node.expr) if isinstance(n, torch.SymInt) and n.node.expr.is_number else node

    for node in graph.nodes:
        node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), settled)


def _memory_order(tensor: torch.Tensor) -> list[int]:
    """Its axes from the outermost in. Comparing symbolic strides would add guards."""
    sizes, strides = (
        [n if isinstance(n, int) else n.node.hint or 1 << 62 for n in numbers]
        for numbers in (tensor.shape, tensor.stride())
    )
    moved = iter(sorted((a for a, n in enumerate(sizes) if n != 1), key=lambda a: -strides[a]))
    return [axis if n == 1 else next(moved) for axis, n in enumerate(sizes)]


class Split:
    def __init__(self, module: fx.GraphModule) -> None:
        self._module, nodes = module, module.graph.nodes
        _fill_in_settled_sizes(module.graph)

        ends = [node for node in nodes if node.op == "output" or node.target in ASSERTIONS]
        self._shell = _reached(ends, computes)
        self.results = [node for node in nodes if node in self._shell and computes(node)]
        self._orders = [_memory_order(node.meta["val"]) for node in self.results]
        self._inner = _reached(self.results, _is_given)
        given = [node for node in nodes if node in self._inner and _is_given(node)]
        # The compiler plans once for a size that it reads off a shape, but not for a fed one.
        axes = {
            n.node.expr: (node, axis)
            for node in reversed(given)
            for axis, n in enumerate(getattr(node.meta["val"], "shape", ()))
            if isinstance(n, torch.SymInt)
        }
        self._sizes = {
            node: axes[n.node.expr]
            for node in given
            if isinstance(n := node.meta["val"], torch.SymInt) and n.node.expr in axes
        }
        self.inputs = [node for node in given if node not in self._sizes]

    def arithmetic(self) -> fx.GraphModule:
        """From `inputs` to `results`, each with its axes in the order of eager mode's memory."""
        graph, copies = fx.Graph(), {}
        for node in self.inputs:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta = {**node.meta}
        for node, (tensor, axis) in self._sizes.items():
            copies[node] = graph.call_function(aten.sym_size.int, (copies[tensor], axis))
            copies[node].meta = {**node.meta}
        for node in self._module.graph.nodes:
            if node in self._inner and not _is_given(node):
                copies[node] = graph.node_copy(node, copies.__getitem__)
        results = []
        for node, order in zip(self.results, self._orders, strict=True):
            results.append(_permuted(graph, copies[node], order))
            results[-1].meta["val"] = node.meta["val"].permute(order)
        graph.output(results)
        return fx.GraphModule(self._module, graph)

    def shell(self, run: Callable[..., Sequence[torch.Tensor]]) -> Callable[..., object]:
        """The whole graph, given what runs the arithmetic."""
        graph, root = fx.Graph(), self._module
        nodes = root.graph.nodes
        copies = {n: graph.node_copy(n) for n in nodes if n.op in ("placeholder", "get_attr")}
        if self.results:
            ran = graph.call_function(run, tuple(copies[node] for node in self.inputs))
        for i, (node, order) in enumerate(zip(self.results, self._orders, strict=True)):
            result = graph.call_function(operator.getitem, (ran, i))
            copies[node] = _permuted(graph, result, [*inverse(order)])
        for node in nodes:
            if node in self._shell and node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        return fx.GraphModule(root, graph).forward


def _permuted(graph: fx.Graph, x: fx.Node, order: list[int]) -> fx.Node:
    return x if order == sorted(order) else graph.call_function(aten.permute.default, (x, order))
