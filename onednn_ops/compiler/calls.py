"""What csrc/runtime/driver.c asks of Python on its way through a program."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import partial

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.base.settings import using
from onednn_ops.compiler import control
from onednn_ops.compiler.explain import Explanation, StepInfo, Watch
from onednn_ops.compiler.graph import Argument, as_results
from onednn_ops.compiler.planning import source_of
from onednn_ops.compiler.stage import Junction, Stage
from onednn_ops.runtime import extension


class Caller:
    watching = False

    def __init__(self, arenas: list[Array]) -> None:
        self.arenas = arenas

    def drive(self, junction: Junction, *inputs: object) -> list[Array]:
        return extension.drive(junction, inputs, self.arenas, self, self.watching)

    def _attrs(self, stage: Stage) -> dict[str, object]:
        assert stage.planned.node
        bodies = [partial(self.drive, junction) for junction in stage.bodies]
        return {**stage.planned.node.attrs, **({"bodies": bodies} if bodies else {})}

    def call(self, stage: Stage, args: Sequence[object]) -> list[Argument]:
        """Run the node that ends a stage."""
        planned, node = stage.planned, stage.planned.node
        assert node
        function = node.op if node.op.infer else node.op.reference or node.op.expand
        assert function
        with using(planned.target.settings()), np.errstate(all="ignore"):
            results = as_results(function(*args, **self._attrs(stage)))
            # A body has rounded its own steps.
            return (
                results if stage.bodies else planned.routine.rounding.of_call(node, args, results)
            )

    def end_loop(self, stage: Stage, *lists: Sequence[Array]) -> list[Array]:
        return control.end_loop(*lists, **self._attrs(stage))  # type: ignore[arg-type]

    def fresh(self, value: object) -> object:
        """A result that shares no memory with an input, a constant or another result."""
        if type(value) is list:
            return [*map(self.fresh, value)]
        return np.array(value, order="C") if type(value) is np.ndarray else value


class Witness(Caller):
    """Is told of each stage. It times their steps, and shows their results to a `Watch`."""

    watching = True

    def __init__(self, arenas: list[Array], watch: Watch | None = None) -> None:
        super().__init__(arenas)
        self._watch = watch
        self._seconds: dict[Stage, Array] = {}
        self._endings: dict[Stage, tuple[float, tuple[int, ...]]] = {}  # the node's time and shape
        self._total = 0.0
        self._total_at: dict[Stage, float] = {}

    def ran(self, stage: Stage, arrays: Sequence[Array], seconds: Array) -> None:
        self._seconds[stage] = self._seconds.get(stage, 0) + seconds
        self._total_at[stage] = self._total = self._total + sum(seconds.tolist())
        if self._watch and (observed := stage.planned.observed):
            self._watch.seen += zip(observed, arrays[-len(observed) :], strict=True)

    def ended(self, stage: Stage, results: list[Array], seconds: float) -> None:
        own = max(seconds - (self._total - self._total_at[stage]), 0)  # without its bodies' steps
        self._total += own
        shape = results[0].shape if results and type(results[0]) is np.ndarray else ()
        self._endings[stage] = own + self._endings.get(stage, (0.0,))[0], shape
        node = stage.planned.node
        if self._watch and node and stage.planned.target.shows(node):
            self._watch.seen.append((source_of(node), results[0] if len(results) == 1 else results))

    def _describe(self, stage: Stage) -> list[StepInfo]:
        steps = stage.describe(self._seconds[stage].tolist())
        if stage in self._endings:
            seconds, shape = self._endings[stage]
            steps[-1] = steps[-1]._replace(seconds=seconds, shape=shape)
        return steps

    def explanation(self) -> Explanation:
        return explanation({stage: self._describe(stage) for stage in self._seconds}.items())


def explanation(path: Iterable[tuple[Stage, list[StepInfo]]]) -> Explanation:
    """A step that a loop ran in several of its body's stages is one row."""
    rows: dict[Hashable, StepInfo] = {}
    planning = 0.0
    for stage, steps in path:
        planning += stage.planned.seconds
        seen: Counter[Hashable] = Counter()
        for step in steps:
            seen[what := (step.op, step.name)] += 1
            key = stage.planned.routine, stage.planned.place, what, seen[what]
            rows[key] = (
                step._replace(seconds=step.seconds + rows[key].seconds) if key in rows else step
            )
    return Explanation(rows.values(), planning)
