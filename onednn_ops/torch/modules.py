"""A whole module as one of our graphs, whose nodes are named by module path."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.export import Dim
from torch.export.graph_signature import InputKind, OutputKind
from torch.onnx._internal.exporter._fx_passes import remove_assertion_nodes
from torch.utils import _pytree as pytree

from onednn_ops.base.dtypes import Array
from onednn_ops.compiler.graph import Graph
from onednn_ops.torch.exporting import quietly, refusing, to_onnx
from onednn_ops.torch.programs import imported
from onednn_ops.torch.splitting import computes
from onednn_ops.torch.tensors import as_array
from onednn_ops.torch.translations import keeping_whole, whole_decompositions

aten = torch.ops.aten
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv)
_LAYERS = (aten.convolution, aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)


class Flat(nn.Module):
    """A call of a module, from the tensors among its arguments to those among its results."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.module = module
        self._leaves, self._structure = pytree.tree_flatten((args, kwargs))

    def tensors(self) -> list[torch.Tensor]:
        return [x for x in self._leaves if isinstance(x, torch.Tensor)]

    def form(self) -> str:
        """Equal for calls that differ only in the sizes and the values of their tensors."""
        kinds = [(x.dtype, x.ndim) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        return repr((self._structure, kinds))

    def named_results(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        found = pytree.tree_flatten_with_path(self.module(*args, **kwargs))[0]
        results = [(path, y) for path, y in found if isinstance(y, torch.Tensor)]
        return {_name_of(path, i): y for i, (path, y) in enumerate(results)}

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return (*self.named_results(tensors).values(),)


def _name_of(path: pytree.KeyPath, place: int) -> str:
    if all(isinstance(key, pytree.SequenceKey) for key in path):
        return f"output{place}"
    return ".".join(str(key).strip(".[]'") for key in path)


@contextmanager
def for_inference(module: nn.Module) -> Iterator[None]:
    training = {each: each.training for each in module.modules()}
    try:
        with torch.no_grad():
            module.eval()
            yield
    finally:
        for each, was in training.items():
            each.training = was


class Weight(NamedTuple):
    """A parameter that a product reads."""

    path: str
    by_columns: bool  # it has a column for each output, where nn.Linear has a row


class Operation(NamedTuple):
    scopes: tuple[str, ...]  # the paths of the modules that it runs within, from the root's "" in
    tensors: frozenset[int]  # the parameters and buffers that it reads, by their ids
    weights: list[Weight]
    takes_angles: bool


def _computes(node: fx.Node) -> bool:
    return computes(node) and node.target not in (getitem, aten._unsafe_view.default)


def _scopes(node: fx.Node) -> tuple[str, ...]:
    paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
    return "", *(path.removeprefix("module.") for path in paths if path.startswith("module."))


def _names(nodes: Sequence[fx.Node]) -> dict[fx.Node, str]:
    """A module's path, and the operator too if several run within the module."""
    paths = {node: _scopes(node)[-1] for node in nodes}
    operators = Counter(path for node in nodes if _computes(node) for path in {*_scopes(node)})
    names, seen = {}, Counter[str]()
    for node, path in paths.items():
        op = getattr(node.target, "_opname", "item").removeprefix("native_").strip("_")
        seen[name := f"{path or 'forward'}:{op}"] += 1
        alone = path and operators[path] == 1
        names[node] = path if alone else name + f"#{seen[name]}" * (seen[name] > 1)
    return names


class Export(NamedTuple):
    graph: Graph  # it takes the tensors of a `Flat`, and no pass has touched it
    operations: dict[str, Operation]  # by the names of its nodes


def _operation(node: fx.Node, stored: dict[fx.Node, torch.Tensor], root: nn.Module) -> Operation:
    scopes, packet = _scopes(node), getattr(node.target, "overloadpacket", None)
    tensors, weights = set(), []
    for operand in node.all_input_nodes:
        turned = False
        while not _computes(operand) and operand.all_input_nodes:
            turned ^= operand.target in (aten.t.default, aten.transpose.int, aten.permute.default)
            operand = operand.all_input_nodes[0]
        if (tensor := stored.get(operand)) is None:
            continue
        tensors.add(id(tensor))
        own = root.get_submodule(scopes[-1]).named_parameters(scopes[-1], remove_duplicate=False)
        path = next((name for name, each in own if each is tensor), None)
        if path and packet in (*_PRODUCTS, *_LAYERS) and tensor.ndim > 1:
            weights.append(Weight(path, packet in _PRODUCTS and not turned))
    return Operation(scopes, frozenset(tensors), weights, packet in (aten.sin, aten.cos))


def export(call: Flat, open_axes: Collection[tuple[int, int]]) -> Export:
    """`open_axes` are the (tensor, axis) pairs whose lengths are to stay open, where they can."""
    tensors = [x.detach().clone() for x in call.tensors()]
    shapes = [
        {axis: Dim.AUTO for axis in range(x.ndim) if (i, axis) in open_axes}
        for i, x in enumerate(tensors)
    ]
    with refusing("PyTorch cannot trace it"), quietly(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.export.export(call, (*tensors,), dynamic_shapes=((*shapes,),))
        with keeping_whole():
            program = program.run_decompositions(whole_decompositions())
        remove_assertion_nodes(program.graph_module)
        nodes = [node for node in program.graph.nodes if node.op == "call_function"]
        names, inputs = _names(nodes), program.graph.find_nodes(op="placeholder")
        state = {**program.constants, **dict(call.named_buffers(remove_duplicate=False))}
        state |= dict(call.named_parameters(remove_duplicate=False))
        stored = {
            node: state[spec.target]
            for node, spec in zip(inputs, program.graph_signature.input_specs, strict=True)
            if spec.kind is not InputKind.USER_INPUT
        }
        operations = {names[n]: _operation(n, stored, call.module) for n in nodes if _computes(n)}
        model = to_onnx(program.graph_module, {node.name: name for node, name in names.items()})
    frozen: dict[int, Array] = {
        i: as_array(stored[node].detach()) for i, node in enumerate(inputs) if node in stored
    }
    graph, specs = imported(model, frozen), program.graph_signature.output_specs
    results = zip(graph.outputs, specs, strict=True)
    graph.outputs = [y for y, spec in results if spec.kind is OutputKind.USER_OUTPUT]
    return Export(graph, operations)
