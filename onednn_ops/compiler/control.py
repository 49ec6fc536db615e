"""Branches and loops. C runs them; this is their meaning, and the words for what is wrong."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from onednn_ops.base.dtypes import Array
from onednn_ops.base.spec import Spec
from onednn_ops.core.op import Op
from onednn_ops.ops import control

Body = Callable[..., list[Array]]


class Rows(NamedTuple):
    """What a loop's scans are declared to hold, which is all there is to know after no trips."""

    specs: tuple[Spec, ...]
    complete: bool  # or else their unknown sizes are 0, and a trial trip may find them


def branch_op(name: str, results: int) -> Op:
    """(condition, *captured, bodies=(then, else)). A body's inputs are the captured values."""
    return Op(name, reference=_branch, results=results, flow="branch")


def loop_op(name: str, results: int) -> Op:
    """(trip count, condition, *state, *captured, bodies=(body,), carried=len(state), rows=Rows).

    The body takes (trip, condition, *state, *captured) and gives (condition, *state, *scanned).
    The results are the last state, and each scanned value stacked.
    """
    return Op(name, reference=run_loop, results=results, flow="loop")


def _branch(condition: Array, *captured: Array, bodies: Sequence[Body]) -> tuple[Array, ...]:
    if np.size(condition) != 1:
        raise ValueError(f"the condition must be one bool, got shape {np.shape(condition)}")
    return tuple(bodies[not np.asarray(condition).item()](*captured))


def run_loop(
    count: Array | int | None,
    condition: Array | bool | None,
    *args: Array,
    bodies: Sequence[Body],
    carried: int,
    rows: Rows,
) -> tuple[Array, ...]:
    # The state is kept here, since it may hold sequences, which `control.loop` does not carry.
    state, captured = list(args[:carried]), args[carried:]

    def trip(number: Array, going: Array) -> list[Array]:
        going, *results = bodies[0](number, going, *state, *captured)
        state[:] = results[:carried]
        return [going, *results[carried:]]

    condition = True if count is None and condition is None else condition
    scans = control.loop(trip, count, condition, (), lambda: _row_specs(bodies[0], args, rows))
    return (*state, *scans)


def end_loop(
    args: Sequence[Array],
    last: Sequence[Array],
    scanned: Sequence[Array],
    bodies: Sequence[Body],
    carried: int,
    rows: Rows,
) -> list[Array]:
    """The results of a loop whose trips C has made. `last` would be the next trip's inputs."""
    if args[1] is not None or args[0] is None:
        control.is_going(last[1])
    count = len(rows.specs)
    columns = [scanned[i::count] for i in range(count if scanned else 0)]
    scans = control.stacked(columns, lambda: _row_specs(bodies[0], args[2:], rows))
    return [*last[2 : 2 + carried], *scans]


def _row_specs(body: Body, args: Sequence[Array], rows: Rows) -> Sequence[Spec]:
    if not rows.complete:
        with suppress(ValueError, IndexError):
            results = body(np.array(0, np.int64), np.array(True), *args)
            return [Spec(y.shape, y.dtype) for y in results[-len(rows.specs) :]]
    return rows.specs
