"""The candidate and the reference, each as a function from flat values to comparable results."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.testing import trees
from onednn_ops.testing.closeness import exact
from onednn_ops.testing.equivalence.arguments import Arguments
from onednn_ops.testing.equivalence.compiled import Compilations
from onednn_ops.testing.equivalence.memory import ceiling
from onednn_ops.testing.subject import Checked, Run, Subject


class Side(Subject):
    """Its results are those that it returned, and then the inputs that are written on purpose."""

    def __init__(
        self, f: Checked, arguments: Arguments, writes: Sequence[int], compilations: Compilations
    ) -> None:
        super().__init__(f, writes=writes)
        self.f = arguments.spread(self.f)
        self.arguments, self.compilations = arguments, compilations
        self.is_compiled = False
        self.room: int | None = None  # if set, the bytes that an eager call may take
        self.returned: Sequence[int] | None = None  # which returned results count, if not all
        self.compared = dict(enumerate(writes))  # which of the written inputs do
        self.stands_for: dict[int, int] = {}  # for a pure function, the result in place of each

    def settle(self) -> Run:
        """The first call, on the example, which shows whether the function is compiled."""
        first = partial(Subject.run, self, self.arguments.values)
        try:
            run = self.compilations.eagerly(first)
            if not self.compilations.entries:
                return run
        except Exception:
            if not self.compilations.entries:
                raise
        self.is_compiled = True
        # Dynamo would trace NumPy arrays too, but it is tensors that most functions are meant for.
        self.framework = "torch"
        try:
            return self.compilations.run(first)[0]
        except Exception:
            with suppress(Exception):
                self.framework = "numpy"
                return self.compilations.run(first)[0]
            self.framework = "torch"
            raise

    def _bounded(self, inputs: Sequence[Any]) -> Run:
        with nullcontext() if self.room is None else ceiling(self.room):
            return Subject.run(self, inputs)

    def run(self, inputs: Sequence[Any]) -> Run:
        """To learn about the function, and not to check it."""
        return self._with_writes(self.compilations.eagerly(partial(self._bounded, inputs)))

    def run_compiled(self, inputs: Sequence[Any], bounded: bool = True) -> tuple[Run, bool]:
        """The run, and whether what is under `torch.compile` really ran compiled."""
        free = partial(Subject.run, self, inputs)  # a compiler's workers would inherit a ceiling
        if not self.is_compiled:
            run = self.compilations.eagerly(partial(self._bounded, inputs) if bounded else free)
            if not self.compilations.entries:
                return self._with_writes(run), True
            self.is_compiled = True  # for some inputs only
        run, compiled = self.compilations.run(free)
        return self._with_writes(run), compiled

    @property
    def compiles(self) -> bool:
        """Whether each new shape or stride may cost a compilation."""
        return self.is_compiled or self.framework == "jax"

    def _with_writes(self, run: Run) -> Run:
        kept = run if self.returned is None else run.picked(self.returned)
        results, paths = [*kept.results], [*kept.paths]
        for n, i in self.compared.items():
            results.append(run.results[self.stands_for[n]] if self.stands_for else run.updated[n])
            name = self.arguments.names[i]
            paths.append((trees.Key(i, f" written to {name}", name),))
        return run._replace(results=results, paths=paths)

    def fits(self, run: Run, inputs: Sequence[Any]) -> bool:
        """Whether the results fit the inputs that the candidate is to write them to."""
        written = run.results[len(run.results) - len(self.compared) :]
        shapes = [inputs[i].shape for i in self.compared.values()]
        return [y.shape for y in written] == shapes


def returns_nothing(run: Run) -> bool:
    return all(y.dtype == object and y.shape == () and y.item() is None for y in run.results)


def _distance(a: Array, b: Array) -> float:
    return float(np.nansum(np.abs(exact(a) - exact(b))))


def match_writes(candidate: Side, ours: Run, reference: Side, theirs: Run) -> None:
    """Settle from their runs on the example what the written inputs are compared with."""
    given = [reference.arguments.values[i] for i in reference.writes]
    changed = any(a.tobytes() != b.tobytes() for a, b in zip(given, theirs.updated, strict=True))
    if changed or returns_nothing(theirs):
        if returns_nothing(ours) or returns_nothing(theirs):
            candidate.returned = reference.returned = ()
        return
    left = [*range(len(theirs.results))]
    for n, written in enumerate(ours.updated):
        alike = [i for i in left if theirs.results[i].shape == written.shape]
        if len(theirs.results) == len(given) and (n in alike or returns_nothing(ours)):
            alike = [n]
        elif alike:
            alike.sort(key=lambda i: _distance(written, theirs.results[i]))
        else:  # room to work in
            del candidate.compared[n], reference.compared[n]
            continue
        reference.stands_for[n] = alike[0]
        left.remove(alike[0])
    if returns_nothing(ours):
        candidate.returned, reference.returned = (), left
    elif len(ours.results) == len(left):
        reference.returned = left
