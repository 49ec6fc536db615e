"""Where a program rounds: its weights, its constants and the results of its steps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np

from onednn_ops.base.dtypes import F32, KERNEL_FLOATS, Array, DType
from onednn_ops.base.formats import FP32, SCHEMES, Scheme
from onednn_ops.base.settings import Settings, current, using
from onednn_ops.compiler.graph import Argument, Graph, Node, Value, behind_views
from onednn_ops.compiler.passes.epilogues import RULES as EPILOGUES
from onednn_ops.compiler.passes.epilogues import rank_of
from onednn_ops.compiler.passes.integer_weights import ROUND_WEIGHTS, as_integers, role_of
from onednn_ops.compiler.passes.saturation import saturated
from onednn_ops.compiler.passes.weights import place_of
from onednn_ops.ops.attention import ATTENTION
from onednn_ops.ops.buffers import STORE
from onednn_ops.ops.casts import astype
from onednn_ops.ops.rounding import ROUND, ROUND_FP8
from onednn_ops.runtime.packed import Packed

PRECISIONS = (*SCHEMES,)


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
    def scheme(self) -> Scheme:
        return SCHEMES[self.mode]

    @property
    def narrows(self) -> bool:
        return self.mode != "fp32"

    @property
    def format(self) -> DType | None:
        """That of the steps' results, if they are rounded."""
        return self.scheme.results

    def of(self, node: Node) -> Scheme:
        return self.scheme if self.keep_fp32.isdisjoint(node.names) else FP32


def narrowed(w: Array, scheme: Scheme, node: Node, place: int) -> Array | Packed:
    """The weights that a node has at this place, as the scheme holds them."""
    if scheme.integers:
        return as_integers(w, scheme.bits, *role_of(node, place))
    if scheme.stored:
        return astype(saturated(w, scheme.stored, least=0), scheme.stored)
    return ROUND_FP8(w)


def source_results(graph: Graph) -> list[Value]:
    """What each of the source's nodes hands on. The passes must not have run."""
    handed = [y for y in graph.outputs if type(y) is Value]
    for node in graph.nodes:
        handed += [x for x in node.inputs if x.node and x.node.name != node.name]
    return [y for y in dict.fromkeys(map(behind_views, handed)) if y.node]


def _may_be_view(node: Node) -> bool:
    """What a function does is not known until it has shapes."""
    return bool(node.op.view if node.op.infer else node.op.expand)


def _features(node: Node) -> list[int]:
    """The places of the operands that every-op rounding reaches.

    A lone number stays in fp32, as it does in PyTorch. What is only moved is rounded afterwards.
    """
    op = node.op
    if op.view or op is STORE or (op.moves and node.outputs[0].known_dtype == F32):
        return []
    return [
        i for i, x in enumerate(node.args) if i not in (*op.addresses, *op.angles) and rank_of(x)
    ]


class Rounding:
    def __init__(
        self,
        precision: Precision,
        nodes: Sequence[Node],
        exact: Iterable[Value],
        fed: Iterable[Value],
    ) -> None:
        """Narrows the constants of `nodes` in place. `exact` values are never rounded, and `fed`
        ones are where they are read: as weights, or in an every-op scheme as any operand."""
        self.precision, self.exact, self.fed = precision, set(exact), set(fed)
        self.saturated: dict[str, float] = {}  # by node: its constant that is furthest out
        self.changed: set[str] = set()  # the nodes that it has done anything to, so far
        self.narrowed_late: set[Packed] = set()
        self._narrowed: WeakSet[Packed] = WeakSet()
        self._saturating: set[Node] = set()
        self._clamped: dict[int, Argument] = {}
        if not precision.narrows:
            return
        undecided = self._look_ahead(nodes)
        for node in nodes:
            if node.op.view and not self.fed.isdisjoint(node.inputs):
                self.fed.update(node.outputs)
            if node not in undecided:  # narrowing for good lets the fp32 weights go
                self._narrow(node)
        if precision.scheme.every_op:
            self._round_constants(nodes)

    def _look_ahead(self, nodes: Sequence[Node]) -> set[Node]:
        """Note what a node's readers ask of it.

        Returns the nodes that shapes may yet fuse with a kept node, as its product.
        """
        readers: dict[Value, list[Node]] = defaultdict(list)
        undecided: set[Node] = set()
        scheme_of = self.precision.of
        for node in reversed(nodes):
            after = [reader for value in node.outputs for reader in readers[value]]
            for value in dict.fromkeys(node.inputs):
                readers[value].append(node)
            if node.op.view and node.outputs[0] in self.exact:
                self.exact.update(node.inputs)
            # A kept node's mask must survive the rounding of the step that reads it.
            if scheme_of(node).results or any(
                r in self._saturating if _may_be_view(r) else scheme_of(r).results for r in after
            ):
                self._saturating.add(node)
            if sum(bool(r.op.infer) for r in after) > 1:
                continue
            joining = [r for r in after if _may_be_view(r) or r.op in EPILOGUES]
            if any(scheme_of(r) is FP32 or r in undecided for r in joining):
                undecided.add(node)
        return undecided

    def _narrow(self, node: Node) -> list[Packed]:
        made, scheme = [], self.precision.of(node)
        for i in node.op.weights if scheme.narrows else ():
            if type(w := node.args[i]) is not Packed or w.coding:
                continue
            if w not in self._narrowed:
                if w.dtype not in (KERNEL_FLOATS if scheme.integers else (F32,)):
                    continue
                how = scheme.bits, scheme.stored, scheme.integers and role_of(node, i)
                with using(Settings(threads=current().threads)):
                    node.args[i] = w = w.derived(how, lambda a: narrowed(a, scheme, node, i))  # noqa: B023
                made.append(w)
            self.changed.update(node.names)
        self._narrowed.update(made)
        return made

    def _round_constants(self, nodes: Sequence[Node]) -> None:
        """They stay fp32 arrays, since their dtype decides that of the results."""
        rounded: dict[Hashable, tuple[Array, Array]] = {}  # each after the one it stands for
        for node in nodes:
            for i in _features(node) if (format := self.precision.of(node).results) else ():
                if type(x := node.args[i]) is np.ndarray and x.dtype == F32:
                    if (place := place_of(x)) not in rounded:
                        with using(Settings(threads=current().threads)):
                            rounded[place] = x, ROUND(self._saturate(node, x), format=format)
                    node.args[i] = rounded[place][1]
                    self.changed.update(node.names)
        self._clamped.clear()  # what it goes by is about to be freed

    def exact_among(self, values: Sequence[Value]) -> frozenset[int]:
        return frozenset(i for i, value in enumerate(values) if value in self.exact)

    def saturate(self, node: Node, parts: Sequence[Node]) -> None:
        for part in parts if node in self._saturating else ():
            part.args = [self._saturate(node, arg) for arg in part.args]

    def _saturate(self, node: Node, arg: Argument) -> Argument:
        if type(arg) not in (float, np.ndarray) or not (format := self.precision.format):
            return arg
        if (clamped := self._clamped.get(id(arg))) is None:
            clamped = saturated(arg, format)
            if id(arg) in map(id, node.args):  # an embedding is too large to search for each stage
                self._clamped[id(arg)] = clamped
        if clamped is not arg:
            values = np.asarray(arg)
            finite = values[np.isfinite(values)]
            self.saturated[node.name] = float(finite[np.abs(finite).argmax()])
            self.changed.update(node.names)
        return clamped

    def insert_rounds(self, graph: Graph, exact: Collection[Value], fed: Collection[Value]) -> None:
        """The last pass of a stage: its steps are fused, so each is kept or rounded as a whole."""
        if self.precision.scheme.fp8:
            self._spell_out_attention(graph)
        steps, graph.nodes = graph.nodes, []
        rounded: dict[Hashable, Argument] = {}  # operands, which several steps may read
        for node in steps:
            scheme, graph.names = self.precision.of(node), node.names
            self.narrowed_late.update(self._narrow(node))
            for i in self._operands_to_round(node, fed) if scheme.narrows else ():
                key = id(x := node.args[i]), scheme.integers and role_of(node, i)
                if key not in rounded:
                    rounded[key] = self._rounded(graph, x, node, i)
                node.args[i] = rounded[key]
                self.changed.update(node.names)
            graph.nodes.append(node)
            for i, y in enumerate(node.outputs if scheme.results and not node.op.view else ()):
                if y.dtype == F32 and y not in exact:
                    wide = Value(graph, F32, y.shape)
                    node.give([*node.outputs[:i], wide, *node.outputs[i + 1 :]])
                    attrs = {"format": scheme.results}
                    graph.nodes.append(Node(ROUND, [wide], attrs, node.names, [y]))
                    self.changed.update(node.names)

    def _spell_out_attention(self, graph: Graph) -> None:
        """Its two products have operands to round, one of which the fused step never holds."""
        steps, graph.nodes = graph.nodes, []
        for node in steps:
            if node.op is ATTENTION and self.precision.of(node).fp8:
                graph.names = node.names
                with graph.receiving():
                    graph.inline(node.op, node.args, node.attrs)
                graph.nodes[-1].give(node.outputs)
            else:
                graph.nodes.append(node)

    def _operands_to_round(self, node: Node, fed: Collection[Value]) -> list[int]:
        """The places of those that are rounded on every run."""
        scheme, weights = self.precision.scheme, node.op.weights
        factors = sorted({0, *weights}) if weights and scheme.fp8 else weights
        return [
            i
            for i in (_features(node) if scheme.every_op else factors)
            if isinstance(x := node.args[i], Value | np.ndarray) and x.dtype == F32
            if scheme.fp8 or (type(x) is Value and behind_views(x) in fed)
        ]

    def _rounded(self, graph: Graph, x: Argument, reader: Node, place: int) -> Argument:
        scheme = self.precision.scheme
        if not isinstance(x, Value):
            return ROUND_FP8(x)
        if scheme.fp8:
            return graph.add(ROUND_FP8, [x], {}, F32, x.shape)
        if scheme.integers:
            attrs = {"bits": scheme.bits, "role": role_of(reader, place)[0]}
            return graph.add(ROUND_WEIGHTS, [x], attrs, F32, x.shape)
        return graph.add(ROUND, [x], {"format": scheme.stored}, F32, x.shape)

    def of_call(
        self, node: Node, args: Sequence[object], results: list[Argument]
    ) -> list[Argument]:
        """Rounds the results of a node that runs in Python. To pick or view computes nothing."""
        if not (format := self.precision.of(node).results) or list in map(type, args):
            return results
        exact = self.exact_among(node.outputs)
        for i, y in enumerate(results):
            if type(y) is np.ndarray and y.dtype == F32 and i not in exact:
                shared = any(type(x) is np.ndarray and np.may_share_memory(x, y) for x in args)
                results[i] = y if shared else ROUND(y, format=format)
                self.changed.update(node.names)
        return results
