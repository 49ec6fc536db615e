"""Compiles one of Dynamo's graphs, or leaves it to PyTorch and says why."""

import re
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial

import torch
from functorch.compile import make_boxed_func
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch.utils._pytree import tree_leaves

from onednn_ops.base.errors import Refusal
from onednn_ops.compiler.passes.rounding import Precision
from onednn_ops.runtime import threads
from onednn_ops.torch.exporting import check_tensor, quietly, refusing, to_onnx
from onednn_ops.torch.freezing import Freezer
from onednn_ops.torch.programs import compiled
from onednn_ops.torch.splitting import Split
from onednn_ops.torch.tensors import as_tensor
from onednn_ops.torch.translations import decompositions, keeping_whole

Function = Callable[..., object]
NEEDS_GRADIENTS = "it needs gradients; call it under torch.no_grad() or torch.inference_mode()"

_warned: set[Hashable] = set()


def compile_graph(
    module: fx.GraphModule,
    examples: Sequence[object],
    options: Mapping[str, str] | None = None,
    mode: str | None = None,
) -> Function:
    """`mode` is one of Inductor's, which tune what we have no choice in."""
    if unknown := [name for name in options or () if name != "precision"]:
        raise ValueError(f"unknown option {unknown[0]!r}; onednn_ops takes only 'precision'")
    precision = Precision.checked((options or {}).get("precision", "fp32")).mode
    graph = _Graph(module, examples)
    try:
        graph.ours = _traced(module, examples, precision)
    except Refusal as refusal:
        graph.reason = str(refusal)
    return graph


compile_graph.reset = _warned.clear  # type: ignore[attr-defined]  # torch.compiler.reset() calls it


def _traced(module: fx.GraphModule, examples: Sequence[object], precision: str) -> Function:
    """AOTAutograd turns autocast into casts and mutations into results, and writes those back."""
    results = [
        node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes
    ]
    for x in examples:
        check_tensor(x)
    if any(getattr(y, "grad_fn", None) for y in tree_leaves(results)):  # ahead of a slow trace
        raise Refusal(NEEDS_GRADIENTS)

    def for_training(*_: object) -> Function:
        raise Refusal(NEEDS_GRADIENTS)

    with refusing("PyTorch cannot trace it"), quietly(), keeping_whole():
        return aot_autograd(
            fw_compiler=for_training,
            inference_compiler=partial(_for_inference, precision),
            decompositions=decompositions(),
        )(module, examples)


def _for_inference(precision: str, module: fx.GraphModule, _: object) -> Function:
    for node in module.graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            raise Refusal(f"{node.target} has no translation")
    split = Split(module)
    facts = torch._guards.TracingContext.get().fw_metadata
    placeholders = module.graph.find_nodes(op="placeholder")
    lasting = {
        placeholders[i] for i in facts.static_input_indices if not facts.input_info[i].mutates_data
    }
    weights = {
        i
        for i, node in enumerate(split.inputs)
        if (node in lasting or node.op == "get_attr") and _has_fixed_shape(node.meta["val"])
    }
    model = to_onnx(split.arithmetic())
    freezer = Freezer(partial(compiled, model, precision, weights=weights, arenas=[]), weights)

    def run(*args: torch.Tensor) -> list[torch.Tensor]:
        with threads.limited(torch.get_num_threads()):
            return [*map(as_tensor, freezer(args))]

    return make_boxed_func(split.shell(run))


def _has_fixed_shape(x: object) -> bool:
    return isinstance(x, torch.Tensor) and all(type(n) is int for n in (*x.shape, *x.stride()))


class _Graph:
    def __init__(self, module: fx.GraphModule, examples: Sequence[object]) -> None:
        self.ours: Function | None = None
        self.reason = ""  # for leaving it to PyTorch, until that has been said
        self._eager = module
        traces = (node.stack_trace for node in module.graph.nodes if node.op.startswith("call"))
        self._source = next(filter(None, traces), "")
        self._parameters = tuple(id(x) for x in examples if isinstance(x, torch.nn.Parameter))

    def __call__(self, *args: object) -> object:
        if self.ours:
            try:
                return self.ours(*args)
            except (Refusal, NotImplementedError, TypeError, ValueError, IndexError) as error:
                reason = str(error)
            # Nothing has been written yet. If the input is at fault, PyTorch raises its own error.
            results = self._eager.forward(*args)
            self.ours, self.reason = None, reason
            self._warn()
            return results
        if self.reason:
            self._warn()
        return self._eager.forward(*args)

    def _warn(self) -> None:
        """Once, however many shapes the same code is compiled for."""
        reason, self.reason = self.reason, ""
        if (key := (self._source, self._parameters, reason)) not in _warned:
            _warned.add(key)
            place = re.search(r'File "(.*)", line (\d+)', self._source)
            file, line = (place[1], int(place[2])) if place else ("<graph>", 0)
            message = f"onednn_ops leaves this graph to PyTorch: {reason}"
            warnings.warn_explicit(message, UserWarning, file, line)
