"""Where a program rounds: its weights, its constants and the results of its steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakSet

import ml_dtypes
import numpy as np

from onednn_ops.base.dtypes import BF16, F32, KERNEL_FLOATS
from onednn_ops.base.settings import Settings, using
from onednn_ops.compiler.graph import Argument, Graph, Node, Value, behind_views
from onednn_ops.compiler.passes.epilogues import RULES as EPILOGUES
from onednn_ops.compiler.passes.integer_weights import BITS, ROUND_WEIGHTS, as_integers, role_of
from onednn_ops.ops.casts import astype
from onednn_ops.ops.rounding import ROUND
from onednn_ops.runtime.packed import Packed

BF16_PRECISIONS = ("fp32", "bf16-weights", "bf16")
PRECISIONS = (*BF16_PRECISIONS, *BITS)
BF16_MAX = float(ml_dtypes.finfo(BF16).max)
Kind = TypeVar("Kind")


@dataclass(frozen=True)
class Precision:
    mode: str = "fp32"
    keep_fp32: frozenset[str] = frozenset()

    @staticmethod
    def checked(mode: str, keep_fp32: Collection[str] = ()) -> Precision:
        if not isinstance(mode, str) or mode not in PRECISIONS:
            raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, got {mode!r}")
        return Precision(mode, frozenset([keep_fp32] if isinstance(keep_fp32, str) else keep_fp32))

    @property
    def narrows(self) -> bool:
        return self.mode != "fp32"

    def of(self, node: Node) -> str:
        return self.mode if self.keep_fp32.isdisjoint(node.names) else "fp32"


def saturates(constant: object) -> bool:
    """Whether rounding a constant to bf16 could turn a finite value into an infinity."""
    if type(constant) is not float and not (type(constant) is np.ndarray and constant.dtype == F32):
        return False
    values = np.asarray(constant)
    if values.min(initial=0) >= -BF16_MAX and values.max(initial=0) <= BF16_MAX:
        return False
    return bool((np.isfinite(values) & (np.abs(values) > BF16_MAX)).any())


def saturated(constant: Kind) -> Kind:
    if not saturates(constant):
        return constant
    values = np.asarray(constant)
    clamped = np.where(np.isfinite(values), np.clip(values, -BF16_MAX, BF16_MAX), values)
    return float(clamped) if type(constant) is float else clamped  # type: ignore[return-value]


def _may_be_view(node: Node) -> bool:
    """What a function does is not known until it has shapes."""
    return bool(node.op.view if node.op.infer else node.op.expand)


class Rounding:
    def __init__(
        self,
        precision: Precision,
        nodes: Sequence[Node],
        exact: Iterable[Value],
        fed_weights: Iterable[Value],
    ) -> None:
        """Narrows the frozen weights of `nodes` in place. `exact` values are never rounded."""
        self.precision, self.exact, self.fed_weights = precision, set(exact), set(fed_weights)
        self.saturated: dict[str, float] = {}  # by node: its constant that is furthest out
        self.narrowed_late: set[Packed] = set()
        self._narrowed: WeakSet[Packed] = WeakSet()
        self._saturating: set[Node] = set()
        self._clamped: dict[int, Argument] = {}
        if not precision.narrows:
            return
        undecided = self._look_ahead(nodes)
        for node in nodes:
            if node.op.view and not self.fed_weights.isdisjoint(node.inputs):
                self.fed_weights.update(node.outputs)
            if node not in undecided:  # narrowing for good lets the fp32 weights go
                self._narrow(node)

    def _look_ahead(self, nodes: Sequence[Node]) -> set[Node]:
        """Note what a node's readers ask of it.

        Returns the nodes that shapes may yet fuse with a kept node, as its product.
        """
        readers: dict[Value, list[Node]] = defaultdict(list)
        undecided: set[Node] = set()
        mode_of = self.precision.of
        for node in reversed(nodes):
            after = [reader for value in node.outputs for reader in readers[value]]
            for value in dict.fromkeys(node.inputs):
                readers[value].append(node)
            if node.op.view and node.outputs[0] in self.exact:
                self.exact.update(node.inputs)
            # A kept node's mask must survive the rounding of the step that reads it.
            if mode_of(node) == "bf16" or any(
                r in self._saturating if _may_be_view(r) else mode_of(r) == "bf16" for r in after
            ):
                self._saturating.add(node)
            if sum(bool(r.op.infer) for r in after) > 1:
                continue
            joining = [r for r in after if _may_be_view(r) or r.op in EPILOGUES]
            if any(mode_of(r) == "fp32" or r in undecided for r in joining):
                undecided.add(node)
        return undecided

    def _narrow(self, node: Node) -> list[Packed]:
        made, mode = [], self.precision.of(node)
        for i in node.op.weights if mode != "fp32" else ():
            if type(w := node.args[i]) is not Packed or w.coding or w in self._narrowed:
                continue
            with using(Settings()):
                if mode in BITS and w.dtype in KERNEL_FLOATS:
                    how = BITS[mode], *role_of(node, i)
                    made.append(w.derived(how, lambda a: as_integers(a, *how)))  # noqa: B023
                elif w.dtype == F32:
                    made.append(w.derived("bf16", lambda a: astype(saturated(a), BF16)))
                else:
                    continue
            node.args[i] = made[-1]
        self._narrowed.update(made)
        return made

    def exact_among(self, values: Sequence[Value]) -> frozenset[int]:
        return frozenset(i for i, value in enumerate(values) if value in self.exact)

    def saturate(self, node: Node, parts: Sequence[Node]) -> None:
        for part in parts if node in self._saturating else ():
            part.args = [self._saturate(node, arg) for arg in part.args]

    def _saturate(self, node: Node, arg: Argument) -> Argument:
        if type(arg) not in (float, np.ndarray):
            return arg
        if (clamped := self._clamped.get(id(arg))) is None:
            clamped = saturated(arg)
            if id(arg) in map(id, node.args):  # an embedding is too large to search for each stage
                self._clamped[id(arg)] = clamped
        if clamped is not arg:
            values = np.asarray(arg)
            finite = values[np.isfinite(values)]
            self.saturated[node.name] = float(finite[np.abs(finite).argmax()])
        return clamped

    def insert_rounds(self, graph: Graph, exact: Collection[Value], fed: Collection[Value]) -> None:
        """The last pass of a stage: its steps are fused, so each is kept or rounded as a whole."""

        def rounding(node: Node, source: Value, result: Value) -> Node:
            return Node(ROUND, [source], {"format": BF16}, node.names, [result])

        nodes = []
        for node in graph.nodes:
            mode = self.precision.of(node)
            self.narrowed_late.update(self._narrow(node))
            for i in node.op.weights if mode != "fp32" else ():
                # Weights that are read afresh are rounded on every run.
                if type(w := node.args[i]) is Value and w.dtype == F32 and behind_views(w) in fed:
                    node.args[i] = narrow = Value(graph, F32, w.shape)
                    if mode in BITS:
                        attrs = {"bits": BITS[mode], "role": role_of(node, i)[0]}
                        nodes.append(Node(ROUND_WEIGHTS, [w], attrs, node.names, [narrow]))
                    else:
                        nodes.append(rounding(node, w, narrow))
            nodes.append(node)
            for i, y in enumerate(node.outputs if mode == "bf16" and not node.op.view else ()):
                if y.dtype == F32 and y not in exact:
                    wide = Value(graph, F32, y.shape)
                    node.give([*node.outputs[:i], wide, *node.outputs[i + 1 :]])
                    nodes.append(rounding(node, wide, y))
        graph.nodes = nodes

    def of_call(
        self, node: Node, args: Sequence[object], results: list[Argument]
    ) -> list[Argument]:
        """Rounds the results of a node that runs in Python. To pick or view computes nothing."""
        if self.precision.of(node) != "bf16" or list in map(type, args):
            return results
        exact = self.exact_among(node.outputs)
        for i, y in enumerate(results):
            if type(y) is np.ndarray and y.dtype == F32 and i not in exact:
                shared = any(type(x) is np.ndarray and np.may_share_memory(x, y) for x in args)
                results[i] = y if shared else ROUND(y, format=BF16)
        return results
