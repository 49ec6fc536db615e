"""Groups elementwise nodes, so that each group is one pass of the register machine."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from functools import lru_cache

import numpy as np

from onednn_ops.backends.native.assembly import assemble
from onednn_ops.backends.native.formula import Formula, Slot, Term, within
from onednn_ops.base.cache import Cache
from onednn_ops.base.dtypes import BF16, F32, SCALARS, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import all_same, at_most
from onednn_ops.base.spec import spec_of
from onednn_ops.compiler.graph import Argument, Node, Value
from onednn_ops.core.routing import working_dtype
from onednn_ops.ops.rounding import ROUNDINGS, rounded
from onednn_ops.runtime.extension import lib

# What one pass takes on. The step that ends a chain may add operands and registers of its own.
MOST_NODES, MOST_LEAVES, MOST_REGISTERS = 40, lib.MAX_OPERANDS - 3, lib.REGISTERS - 32
# On so few items, working a broadcast operand out again for each is quicker than another step.
FEW_ITEMS = 128
_links = Cache(4096)


def _is_number(arg: Argument) -> bool:
    return type(arg) in SCALARS or (type(arg) is np.ndarray and arg.size == 1)


class Link:
    """An elementwise call, apart from its arrays. Loops and layers repeat the same few."""

    def __init__(self, node: Node, stored: DType) -> None:
        assert node.op.formula
        self._formula, self._attrs, self._stored = node.op.formula, {**node.attrs}, stored
        # A store rounds a bf16 result, and an fp32 one that is held in 16 bits.
        self._narrow = stored == BF16 or stored != node.outputs[0].dtype
        self._dtype = F32 if self._narrow else stored
        self._working = working_dtype(spec_of(node.outputs[0]), [*map(spec_of, node.args)])
        self._fixed = [
            x.flat[0] if _is_number(x) and type(x) is np.ndarray else x for x in node.args
        ]
        self.places = [i for i, x in enumerate(node.args) if x is not None and not _is_number(x)]
        slots = [Slot(k, spec_of(node.args[i]).dtype) for k, i in enumerate(self.places)]
        for i in self.places:
            self._fixed[i] = None
        self.registers = assemble(self.term(slots), stored).options.length  # type: ignore[attr-defined]

    def term(self, arrays: Sequence[Term], last: bool = False) -> Term:
        """The store of the `last` does its rounding."""
        operands: list[object] = [*self._fixed]
        for i, array in zip(self.places, arrays, strict=True):
            operands[i] = array
        term = self._formula(*operands, **self._attrs)
        if self._narrow and isinstance(term, Formula) and term.name == ROUNDINGS[self._stored]:
            term = term.operands[0]
        term = within(self._working, term, self._dtype)
        return within(F32, rounded(term, self._stored)) if self._narrow and not last else term


def link_of(node: Node, stored: DType) -> Link | None:
    """None if the register machine cannot do it."""
    key: list[Hashable] = [node.op, stored, node.outputs[0].dtype, *node.attrs.items()]
    for arg in node.args:
        if type(arg) is Value:
            key.append(arg.known_dtype)
        elif type(arg) is np.ndarray:
            key.append((arg.dtype, arg.tobytes() if arg.size == 1 else None))
        else:  # a number's repr tells 1 from 1.0, and 0.0 from -0.0
            key.append(repr(arg))
    found = _links.get(signature := tuple(key), False)
    if found is False:
        try:
            found = Link(node, stored)
        except Refusal:
            found = None
        _links.put(signature, found)
    return found


@lru_cache(maxsize=1024)
def _term_of(recipe: tuple[tuple[Link, tuple[int | Slot, ...]], ...]) -> Term:
    """Each link reads slots, and the results of earlier links by their places."""
    terms: list[Term] = []
    for link, operands in recipe:
        arrays = [terms[x] if isinstance(x, int) else x for x in operands]
        terms.append(link.term(arrays, last=len(terms) + 1 == len(recipe)))
    return terms[-1]


class Chain:
    """It is built from its last node backwards, and computed at `place` among the graph's nodes."""

    __slots__ = ("leaves", "links", "place", "registers", "shape")

    def __init__(self, result: Value, place: int) -> None:
        self.shape, self.place, self.registers = result.shape, place, 0
        self.links: list[tuple[Node, Link]] = []
        self.leaves = {id(result)}

    def take(self, node: Node, link: Link) -> bool:
        """Add a node whose result only this chain reads, if it fits."""
        result = node.outputs[0]
        if not (all_same(result.shape, self.shape) or at_most(math.prod(self.shape), FEW_ITEMS)):
            return False
        leaves = self.leaves.union([id(node.args[i]) for i in link.places])
        leaves.discard(id(result))
        full = len(self.links) == MOST_NODES or self.registers + link.registers > MOST_REGISTERS
        if self.links and (full or len(leaves) > MOST_LEAVES):
            return False
        self.leaves, self.registers = leaves, self.registers + link.registers
        self.links.append((node, link))
        return True

    @property
    def nodes(self) -> list[Node]:
        return [node for node, _ in reversed(self.links)]

    def after(self, count: int) -> Chain:
        """What is left once the first nodes have been computed."""
        rest = copy(self)
        rest.links = self.links[: len(self.links) - count]
        return rest

    def term(self, dtype_of: Callable[[Argument], DType]) -> Term:
        """`dtype_of` is asked once about each leaf, in the order of their slots."""
        known: dict[int, int | Slot] = {}
        recipe: list[tuple[Link, tuple[int | Slot, ...]]] = []
        slots = 0
        for node, link in reversed(self.links):
            operands = []
            for i in link.places:
                if (key := id(node.args[i])) not in known:
                    known[key], slots = Slot(slots, dtype_of(node.args[i])), slots + 1
                operands.append(known[key])
            known[id(node.outputs[0])] = len(recipe)
            recipe.append((link, tuple(operands)))
        return _term_of(tuple(recipe))
