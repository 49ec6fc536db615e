"""A stretch of a graph compiled for one set of shapes.

A stage ends at a node that needs values, not just shapes. That node runs in Python, and the shapes
of its results choose the next stage. Most models are a single stage.
"""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from onednn_ops.backends import native
from onednn_ops.backends.plan import Builder, Plan, is_regular
from onednn_ops.base.errors import UnsupportedError
from onednn_ops.base.settings import DEVICES, Call, Settings, using
from onednn_ops.compiler.epilogues import fuse_epilogues, split_broadcasts
from onednn_ops.compiler.explain import Source, StepInfo, Watch
from onednn_ops.compiler.graph import Function, Graph, Node, Value, thawed
from onednn_ops.compiler.lowering import Lowering
from onednn_ops.compiler.patterns import recognise
from onednn_ops.compiler.rounding import CALLER, behind_views
from onednn_ops.compiler.simplify import drop_dead, merge_duplicates
from onednn_ops.compiler.specialize import AtRunTime, blame, specialize
from onednn_ops.core.operands import as_operand

if TYPE_CHECKING:
    from onednn_ops.compiler.program import Program

ndarray = np.ndarray


def _stand_in(graph: Graph, value: Any) -> Any:
    if type(value) is not ndarray or value.dtype.hasobject or not is_regular(value):
        return AtRunTime
    return (
        graph.input(value.dtype, value.shape) if value.size else np.empty(value.shape, value.dtype)
    )


def _simplify(graph: Graph, program: Program) -> None:
    """Shapes show what could not be seen before: constants, duplicates and harmless reshapes."""
    drop_dead(graph)
    if "merge_duplicates" not in program.disabled:
        merge_duplicates(graph)
    if "recognise" not in program.disabled:
        recognise(graph)
    if "fuse_epilogues" not in program.disabled:
        split_broadcasts(graph)
        fuse_epilogues(graph)


def _name(node: Node) -> str:
    return str((node.names or (node.op.name,))[-1])


def _source(node: Node) -> Source:
    makers = [maker for value in node.inputs if (maker := behind_views(value).node)]
    activation = node.attrs.get("activation")
    op = f"{node.op.name}+{activation.op.name}" if activation else node.op.name
    return Source(op, _name(node), node.names, (*map(_name, makers),))


def fresh(value: Any) -> Any:
    if type(value) is list:
        return [*map(fresh, value)]
    return np.array(value, order="C") if type(value) is ndarray else value


class Stage:
    stop: int  # the index of the node that it ends at
    constants: dict[Value, Any]

    def __init__(
        self,
        program: Program,
        before: Stage | None,
        live: Sequence[Any],
        device: str,
        watch: Watch | None,
    ) -> None:
        """`live` holds the values that the stage before left, or the program's inputs."""
        sources = before.leaves if before else program.inputs
        known: dict[Value, Any] = dict(before.constants) if before else {}
        start = before.stop + 1 if before else 0
        with Graph() as graph, using(Settings()), np.errstate(all="ignore"):
            known.update(zip(sources, (_stand_in(graph, value) for value in live), strict=True))
            self.stop, self.why = specialize(program.nodes, start, known, graph, program.rounding)
        self.node: Node | None = (
            program.nodes[self.stop] if self.stop < len(program.nodes) else None
        )

        # What later nodes read is either settled now, or handed on at run time.
        later = [v for v in known if program.last_use.get(v, -1) > self.stop] if self.node else []
        self.constants = {v: known[v] for v in later if not _is_dynamic(known[v])}
        carried = [v for v in later if v not in self.constants]
        wanted = [*self.node.args, *carried] if self.node else program.outputs
        self.leaves: list[Value] = [*carried, *self.node.outputs] if self.node else []
        found = [known[arg] if type(arg) is Value else arg for arg in wanted]

        results = [*dict.fromkeys(v for v in found if type(v) is Value and v.node)]
        graph.outputs = results
        _simplify(graph, program)
        if program.precision.narrows:
            merged = dict(zip(results, graph.outputs, strict=True))
            own = [known.get(v) for v in program.rounding.exact]
            program.rounding.mark(graph, [merged.get(v, v) for v in own if type(v) is Value])
            fed = [known.get(v) for v in program.fed_weights]
            program.rounding.round_fed(graph, {v for v in fed if type(v) is Value})
        self.caller = program.rounding.caller(self.node)
        steps = [n for n in graph.nodes if not n.op.view and watch.wants(_name(n))] if watch else []
        self.observed, observed = [*map(_source, steps)], [n.outputs[0] for n in steps]
        observe = watch is not None and watch.only is None
        computed, graph.outputs = [*results, *observed], [*graph.outputs, *observed]
        self._compile(program, graph, [known[v] for v in sources], live, device, observe)

        # Each wanted value is an index into: live, the plan's outputs, then self.fixed.
        position = {known[v]: i for i, v in enumerate(sources) if type(known[v]) is Value}
        position |= {v: len(live) + i for i, v in reversed([*enumerate(computed)])}
        passed = {v: i for i, v in enumerate(sources)}
        self.fixed: list[Any] = []
        self.picks = []
        for arg, value in zip(wanted, found, strict=True):
            if _is_dynamic(value):
                self.picks.append(passed[arg] if value is AtRunTime else position[value])
            else:
                self.picks.append(len(live) + len(computed) + len(self.fixed))
                self.fixed.append(thawed(value))
        self.all_fresh = self.picks == [*range(len(live), len(live) + len(computed))]
        graph.clear()

    def _compile(
        self,
        program: Program,
        graph: Graph,
        stand_ins: Sequence[Any],
        live: Sequence[Any],
        device: str,
        observe: bool,
    ) -> None:
        b = Builder()
        lowering = Lowering(b, device, "fuse_chains" not in program.disabled and not observe)
        for stand_in, value in zip(stand_ins, live, strict=True):
            tensor = b.argument(value if type(stand_in) is Value else None)
            if tensor:
                lowering.values[stand_in] = tensor
        lowering.run(graph)
        outputs: dict[Any, Any] = {}  # by buffer
        for value in graph.outputs:
            tensor = lowering.declared(value)
            ordered = self.node or program.any_order or tensor.is_dense()
            if tensor.buffer in outputs or not (b.owns(tensor) and ordered):
                tensor = native.copy(b, tensor)
            outputs[tensor.buffer] = tensor
        self.plan = Plan(b, [*outputs.values()], reuse="reuse_buffers" not in program.disabled)
        self.steps = lowering.steps

    def describe(self) -> list[StepInfo]:
        return [*(step for step, _ in self.steps), *([self._about(self.node)] if self.node else [])]

    def _about(self, node: Node) -> StepInfo:
        backend, mode = getattr(node.op, "backend", "numpy"), self.caller.precision.mode
        precision = f"{mode} (emulated)" if mode == "bf16" or self.caller.callees else "fp32"
        precision = "fp32" if mode == "fp32" else precision
        return StepInfo(
            node.op.name, _name(node), node.names, backend, "python", self.why, precision, ()
        )

    def require(self, device: str) -> None:
        """The check behind strict=True."""
        declined = [(s.op, s.reason) for s, _ in self.steps if s.backend == "numpy" != device]
        if declined and device != "auto":
            raise UnsupportedError(f"{declined[0][0]}: not on {device}: {declined[0][1]}")

    def run(
        self,
        live: Sequence[Any],
        arenas: list[Any],
        device: str,
        log: Any = None,
        watch: Any = None,
    ) -> list[Any]:
        """The next stage's live values, or the program's results. `log` collects timed steps."""
        plan = self.plan
        arrays = [*live, *[ndarray(*output) for output in plan.outputs]]
        seconds = plan.run_with(arrays, arenas, log is not None)
        if log is not None:
            log += (s._replace(seconds=sum(seconds[i] for i in span)) for s, span in self.steps)
        if watch:
            watch.seen += zip(
                self.observed, arrays[len(arrays) - len(self.observed) :], strict=True
            )
        if self.all_fresh and not self.node:
            return arrays[len(live) :]
        made = set(range(len(live), len(arrays)))
        arrays += self.fixed
        if self.node:
            values, count = [arrays[i] for i in self.picks], len(self.node.args)
            return values[count:] + self._call(self.node, values[:count], device, log, watch)
        results = []
        for i in self.picks:
            results.append(arrays[i] if i in made else fresh(arrays[i]))
            made.discard(i)
        return results

    def _call(self, node: Node, args: list[Any], device: str, log: Any, watch: Any) -> list[Any]:
        calls: list[Call] = []
        op, start = node.op, perf_counter()
        settings = Settings(device, False, () if log is None else (calls,))
        token = CALLER.set(self.caller)
        try:
            with using(settings), np.errstate(all="ignore"):
                results = op.code(*args) if type(op) is Function else [op(*args, **node.attrs)]
        except (TypeError, ValueError, IndexError) as error:
            raise blame(node, error) from error
        finally:
            CALLER.reset(token)
        results = [as_operand(op.name, r) if isinstance(r, np.generic) else r for r in results]
        results = self.caller.rounded(args, results)
        if log is not None:
            step = self._about(node)
            # A loop whose body left our backends has to say so.
            backend = next((c.backend for c in calls if c.backend not in DEVICES), step.backend)
            shape, seconds = getattr(results[0], "shape", ()), perf_counter() - start
            log.append(step._replace(backend=backend, shape=shape, seconds=seconds))
        if watch and watch.wants(_name(node)):
            watch.seen.append((_source(node), results[0] if len(results) == 1 else results))
        return (results + [None] * len(node.outputs))[: len(node.outputs)]


def _is_dynamic(value: Any) -> bool:
    return value is AtRunTime or type(value) is Value
