"""What a program does, step by step."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from onednn_ops.base.dtypes import Array
from onednn_ops.base.spec import Shape


class StepInfo(NamedTuple):
    op: str
    name: str  # of the source's node that gives its result
    nodes: tuple[str, ...]  # of all the source's nodes that it stands for
    backend: str
    kernel: str
    reason: str  # why it did not run elsewhere, and what else there is to say
    precision: str
    shape: Shape
    seconds: float = 0.0

    def remarked(self, remark: str) -> "StepInfo":
        return self._replace(reason="; ".join(filter(None, (self.reason, remark))))


class Source(NamedTuple):
    """The step that an observed value comes from."""

    op: str
    name: str
    nodes: tuple[str, ...]
    operands: tuple[str, ...]  # the names of the steps that it reads


@dataclass
class Watch:
    """Collects the results of one run: of every step, or of `only` the step with this name."""

    only: str | None = None
    seen: list[tuple[Source, Array | list[Array]]] = field(default_factory=list)


class Explanation(list[StepInfo]):
    """A list of steps that prints as a table.

    `planning_seconds` is what it took to plan them, which later calls do not pay at any size.
    """

    planning_seconds = 0.0  # an old pickle has none of its own

    def __init__(self, steps: Iterable[StepInfo] = (), planning_seconds: float = 0.0) -> None:
        super().__init__(steps)
        self.planning_seconds = planning_seconds

    def __str__(self) -> str:
        rows = [["step", "shape", "precision", "backend", "kernel", "nodes"]]
        for step in self:
            shape = "x".join(map(str, step.shape))
            notes = ", ".join(step.nodes) + (f" ({step.reason})" if step.reason else "")
            rows.append([step.op, shape, step.precision, step.backend, step.kernel, notes])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, f"Planning took {self.planning_seconds * 1e3:.1f} ms."])

    __repr__ = __str__

    def __contains__(self, item: object) -> bool:
        return item in str(self) if isinstance(item, str) else super().__contains__(item)
