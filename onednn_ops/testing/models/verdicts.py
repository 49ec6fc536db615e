"""What a comparison of two models comes to, and how to say it."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from onnx import NodeProto

from onednn_ops.base.distance import relative_error
from onednn_ops.testing.models import edits
from onednn_ops.testing.models.reproducer import Reproducer
from onednn_ops.testing.models.search import Fault, Magnifier


class Agreement(NamedTuple):
    feeds: int
    values: int  # the finite ones that were compared
    largest_error: float  # relative L2, of any output


@dataclass
class Divergence:
    lines: list[str]
    kind: Literal["node", "group", "output"] = "output"  # the last, where no node is to blame
    name: str | None = None  # of that output, or of the first node at fault
    op: str | None = None
    error: float = math.inf
    tolerance: float | None = None
    nodes: list[str] = field(default_factory=list)
    reference_nodes: list[str] = field(default_factory=list)
    reproducer: Reproducer | None = None


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _foremost(fault: Fault, ours: list[NodeProto], theirs: list[NodeProto]) -> NodeProto:
    """The node to name, given those that differ between the versions."""
    if ours and theirs:  # as in a quantised layer, which is known by its product
        sizes = {name: x.size for name, x in fault.models[0].constants.items() if x.ndim > 1}
        return max(ours, key=lambda node: sum(sizes.get(name, 0) for name in node.input))
    if ours or theirs:
        return (ours or theirs)[0]
    return (fault.nodes[0] or fault.nodes[1])[-1 if len(fault.links) == 1 else 0]


def blaming(fault: Fault) -> Divergence:
    (ours, theirs), outcome, single = fault.nodes, fault.outcome, len(fault.links) == 1
    edited = edits.changed(ours, theirs, fault.models)
    first = _foremost(fault, *edited)
    named = edits.listed([first])
    if not single:
        headline = (
            "No node diverges on its own, but these do when they run together, as when they are"
            f" fused or rounded: {edits.listed(ours)}."
        )
    elif fault.alone:
        headline = f"The first node to diverge is {named}."
    else:
        headline = f"No one node is enough, but the most comes from {named}."
    lines = [headline, f"On the same inputs: {outcome.problem(fault.tolerance)}"]
    if outcome.trial.candidate is not outcome.trial.reference:
        lines.insert(1, edits.described(*edited, fault.models))
    if len({(model.quantisers > 0, *sorted(model.narrow)) for model in fault.models}) > 1:
        lines.append("One version rounds more. To look past that, give the tolerance you accept.")
    return Divergence(
        lines,
        "node" if single else "group",
        first.name,
        first.op_type,
        max(relative_error(outcome.actual[name], x) for name, x in outcome.expected.items()),
        fault.tolerance.limit(outcome.rounding),
        [node.name for node in ours],
        [node.name for node in theirs],
    )


def blameless(found: Magnifier | None, refusals: list[Exception]) -> str:
    if refusals:
        return f"No node was found at fault, but some would not run alone: {one_line(refusals[0])}"
    if found is None:
        return (
            "No node is to blame: the difference does not show when the models are loaded afresh."
            " Has a file changed, or does a session depend on earlier runs or on chance?"
        )
    return (
        "No node is to blame: on the same inputs, each agrees as well as rounding allows."
        f" That rounding grows the most at {edits.listed([found.node])}."
    )
