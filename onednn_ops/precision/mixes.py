"""A model at one precision with some nodes in fp32: a program for each of its graphs."""

from collections.abc import Collection
from typing import Any

from onednn_ops.base.dtypes import F32, Array
from onednn_ops.base.formats import Scheme
from onednn_ops.compiler.explain import Explanation, Watch
from onednn_ops.compiler.passes.integer_weights import INT4_BLOCK
from onednn_ops.compiler.passes.rounding import Precision
from onednn_ops.compiler.program import Program
from onednn_ops.precision.models import Blueprint, Case, Model


def _bytes_per_weight(scheme: Scheme) -> float:
    return scheme.bits / 8 + (F32.itemsize / INT4_BLOCK if scheme.bits == 4 else 0)


class Mix:
    """All those of a model share its weights, and the working memory in `arenas`."""

    def __init__(
        self, model: Model, mode: str, keep_fp32: Collection[str], arenas: list[Array]
    ) -> None:
        self.precision = Precision.checked(mode, keep_fp32)
        self._model, self._arenas = model, arenas
        self._programs: dict[Blueprint, Program] = {}

    def program(self, case: Case) -> Program:
        if (blueprint := case.blueprint) not in self._programs:
            model, precision = self._model, self.precision
            graph = blueprint.prepared[precision.scheme.every_op]
            settings = precision.mode, precision.keep_fp32, model.device, model.disabled
            self._programs[blueprint] = Program(graph, *settings, blueprint.weights, self._arenas)
        return self._programs[blueprint]

    def __call__(self, case: Case) -> list[Any]:
        return self.program(case)(*case.inputs)

    def watched(self, watch: Watch, case: Case) -> list[Any]:
        return self.program(case).watched(watch, *case.inputs)

    def latest_steps(self, case: Case) -> Explanation:
        return self.program(case).latest_steps()

    def saturations(self) -> dict[str, float]:
        return {k: v for p in self._programs.values() for k, v in p.saturations().items()}

    def held_bytes(self) -> int:
        return max(program.weight_bytes for program in self._programs.values())

    def format_bytes(self, case: Case, fp32: "Mix") -> int:
        """What the weights of the products take in this format, however they are held here."""
        unchanged = {*map(id, fp32.program(case).weights())}
        narrow = _bytes_per_weight(self.precision.scheme)
        fed = (case.inputs[i] for i in case.blueprint.weights)
        total = sum(w.size * narrow for w in fed if w.dtype == F32 and w.ndim > 1)
        for w in self.program(case).weights():
            each = narrow if w.dtype == F32 and id(w) not in unchanged else w.dtype.itemsize
            total += w.codes().nbytes if w.coding else int(w.size) * each
        return round(total)
