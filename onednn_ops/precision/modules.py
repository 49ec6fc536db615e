"""A PyTorch module under audit."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from onednn_ops.base.errors import Refusal, UnsupportedError
from onednn_ops.compiler.explain import Source
from onednn_ops.compiler.graph import FAULTS
from onednn_ops.compiler.passes import prepare
from onednn_ops.compiler.passes.rounding import Precision
from onednn_ops.compiler.program import Program
from onednn_ops.precision import recipes
from onednn_ops.precision.differences import Difference
from onednn_ops.precision.models import Blueprint, Case, Model, calls_in, copied, unpadded_in
from onednn_ops.torch.modules import Flat, Operation, export, for_inference
from onednn_ops.torch.tensors import as_array, as_tensor

FAITHFUL = 1e-3  # the relative L2 within which our fp32 results count as the module's


def _own(x: torch.Tensor | np.ndarray) -> torch.Tensor:
    """A copy, since a generator may fill the same tensor again and the report runs it later."""
    return x.detach().clone() if isinstance(x, torch.Tensor) else as_tensor(np.array(x))


def _open_axes(calls: Sequence[Flat]) -> set[tuple[int, int]]:
    lengths = defaultdict(set)
    for call in calls:
        for i, x in enumerate(call.tensors()):
            for axis, length in enumerate(x.shape):
                lengths[i, axis].add(length)
    return {place for place, seen in lengths.items() if len(seen) > 1}


class ExportedModule(Model):
    """Feeds share an export while its results on them are the module's own."""

    def __init__(self, module: torch.nn.Module, feeds: Any) -> None:
        self._module = module = getattr(module, "_orig_mod", module)
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError("audit: cannot trace TorchScript; give the module it was made from")
        for name, x in module.named_parameters():
            if x.is_floating_point() and x.dtype is not torch.float32:
                raise TypeError(f"audit: {name} is of {x.dtype}; give the module's .float()")
        given = [tree_map_only((torch.Tensor, np.ndarray), _own, call) for call in calls_in(feeds)]
        calls = [Flat(module, *call) for call in given]
        self._operations: dict[str, Operation] = {}
        self.node_names, self.output_names = set(), []
        by_form: dict[str, list[Flat]] = defaultdict(list)
        for call in calls:
            by_form[call.form()].append(call)
        blueprints: dict[Flat, Blueprint] = {}
        with for_inference(module):
            for alike in by_form.values():
                blueprints |= self._export(alike)
        self.cases = [
            Case(blueprints[call], [*map(as_array, call.tensors())], unpadded_in(kwargs))
            for call, (_, kwargs) in zip(calls, given, strict=True)
        ]

    def _export(self, calls: Sequence[Flat]) -> dict[Flat, Blueprint]:
        exports: list[tuple[Blueprint, Program]] = []
        by_shapes: dict[tuple[torch.Size, ...], Blueprint] = {}
        found = {}
        # The largest goes first, since a length of 1 would be taken as fixed.
        for call in sorted(calls, key=lambda call: -sum(x.numel() for x in call.tensors())):
            if (shapes := (*(x.shape for x in call.tensors()),)) not in by_shapes:
                expected = self._results(call)
                fits = (each for each, program in exports if not _unlike(program, call, expected))
                if (blueprint := next(fits, None)) is None:
                    exports.append(self._new_export(call, _open_axes(calls), expected))
                by_shapes[shapes] = blueprint or exports[-1][0]
            found[call] = by_shapes[shapes]
        return found

    def _results(self, call: Flat) -> list[torch.Tensor]:
        try:
            results = call.named_results([x.clone() for x in call.tensors()])
        except (RuntimeError, TypeError, IndexError) as error:
            raise ValueError(f"audit: the module itself fails on a feed: {error}") from error
        if not results:
            raise TypeError("audit: the module returns no tensors")
        if self.output_names and [*results] != self.output_names:
            raise ValueError("audit: the module returns different outputs for these feeds")
        self.output_names = [*results]
        return [*results.values()]

    def _new_export(
        self, call: Flat, open_axes: set[tuple[int, int]], expected: list[torch.Tensor]
    ) -> tuple[Blueprint, Program]:
        try:
            graph, operations = export(call, open_axes)
        except (Refusal, NotImplementedError) as why:
            raise UnsupportedError(f"audit: cannot take this module, since {why}") from why
        program = Program(prepare(copied(graph)))
        if why_not := _unlike(program, call, expected):
            raise UnsupportedError(f"audit: cannot take this module, since {why_not}")
        blueprint = Blueprint(graph)
        self._operations |= operations
        self.node_names = {*self.node_names, *blueprint.names}
        return blueprint, program

    def nodes_named(self, name: str) -> list[str]:
        """A module's path stands for all that runs within it."""
        if name in self.node_names:
            return [name]
        return [node for node, each in self._operations.items() if name in each.scopes[1:]]

    def title(self, nodes: tuple[str, ...], name: str) -> str:
        """A product with what is fused to it goes by its own module."""
        products = (x for x in nodes if x in self._operations and self._operations[x].weights)
        return next(products, name)

    def code(self, precision: Precision, steps: Sequence[Source]) -> str:
        return recipes.recipe(self._module, self._operations, precision, steps)


def _unlike(program: Program, call: Flat, expected: list[torch.Tensor]) -> str | None:
    try:
        results = program(*map(as_array, call.tensors()))
    except FAULTS as error:
        return f"its export fails: {error}"
    for y, theirs in zip(results, expected, strict=True):
        (difference := Difference(1)).add(as_array(theirs), y)
        if not difference.relative_l2 <= FAITHFUL:
            return f"its export is {difference.relative_l2:.3g} from its own results in fp32"
    return None
