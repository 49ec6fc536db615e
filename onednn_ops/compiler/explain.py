"""What a program does, step by step."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onednn_ops.base.spec import Shape


class StepInfo(NamedTuple):
    op: str
    name: str  # of the source's node that gives its result
    nodes: tuple[str, ...]  # of all the source's nodes that it stands for
    backend: str
    kernel: str
    reason: str  # why it did not run elsewhere
    precision: str
    shape: Shape
    seconds: float = 0.0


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
    seen: list[tuple[Source, Any]] = field(default_factory=list)

    def wants(self, name: str) -> bool:
        return self.only in (None, name)


class Explanation(list[StepInfo]):
    """A list of steps that prints as a table."""

    def __str__(self) -> str:
        rows = [["step", "shape", "precision", "backend", "kernel", "nodes"]]
        for step in self:
            shape = "x".join(map(str, step.shape))
            notes = ", ".join(step.nodes) + (f" ({step.reason})" if step.reason else "")
            rows.append([step.op, shape, step.precision, step.backend, step.kernel, notes])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    __repr__ = __str__

    def __contains__(self, item: object) -> bool:
        return item in str(self) if isinstance(item, str) else super().__contains__(item)
