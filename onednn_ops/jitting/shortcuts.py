"""The calls that loops are made of, recorded with no rule and no inference of shapes.

Each gives NotImplemented unless the call is of the plainest kind. NumPy's result is then its spec.
"""

import operator
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.base.dtypes import DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.settings import PLAIN, using
from onednn_ops.compiler.graph import Graph
from onednn_ops.core.op import Attrs, Op
from onednn_ops.jitting import steps
from onednn_ops.jitting.arrays import Traced, TracedNd, tracer
from onednn_ops.jitting.cells import Cell
from onednn_ops.jitting.ledger import Ledger
from onednn_ops.numpy_rules import rule_for
from onednn_ops.numpy_rules.rule import Function
from onednn_ops.ops.views import INDEX, UPDATE, Key

_NUMPY_NUMBERS = frozenset({np.float64, np.float32, np.int64})
_BOUNDS = frozenset({int, type(None)})


class _Template(NamedTuple):
    """The one node that a call becomes. `places` are those of its operands among the call's."""

    op: Op
    places: list[int]
    attrs: Attrs
    dtype: DType


@lru_cache(maxsize=1024, typed=True)
def _template(function: Function, *kinds: tuple[DType, int] | float) -> _Template | None:
    """Learnt from what the rule does with such operands: a dtype and a rank, or a Python number."""
    graph = Graph()
    values = [np.ones((2,) * k[1], k[0]) if isinstance(k, tuple) else k for k in kinds]
    symbols = [graph.input(x.dtype, x.shape) if type(x) is np.ndarray else x for x in values]
    try:
        with np.errstate(all="ignore"):
            y = function(*values)
    except (TypeError, ValueError, OverflowError):  # the call itself will raise it
        return None
    try:
        with using(graph.taking_calls(PLAIN)):
            steps.by_rule(graph, function, rule_for(function), symbols, {}, [y])
    except Refusal:
        return None
    known = {id(x): i for i, x in enumerate(symbols)}
    if len(graph.nodes) != 1 or any(id(x) not in known for x in graph.nodes[0].args):
        return None
    (node,) = graph.nodes
    return _Template(node.op, [known[id(x)] for x in node.args], node.attrs, y.dtype)


def _cell(ledger: Ledger, x: Any) -> Cell | None:
    """That of a traced array of this trace, with a fixed shape."""
    if (type(x) is not TracedNd and type(x) is not Traced) or x._recording is not ledger:
        return None
    cell = x._cell
    return None if cell.dims or cell.ragged or cell.is_constant else cell


def _key(index: Any) -> Key | None:
    key: list[Any] = []
    for part in index if type(index) is tuple else (index,):
        if type(part) is slice:
            key.append(bounds := (part.start, part.stop, part.step))
            if not _BOUNDS.issuperset(map(type, bounds)):
                return None
        elif type(part) is int or part is None or part is ...:
            key.append(part)
        else:
            return None
    return tuple(key)


def _arithmetic(
    ledger: Ledger, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    cells, values, kinds = [_cell(ledger, x) for x in args], [*args], [*args]
    for i, cell in enumerate(cells):
        x = values[i] = cell.value if cell else args[i]
        if cell or type(x) in _NUMPY_NUMBERS:
            kinds[i] = x.dtype, x.ndim
        elif type(x) is not float and type(x) is not int:
            return NotImplemented
        elif function is not np.power and (type(x) is float or 0 <= x < 128):
            kinds[i] = type(x)(5)  # any such number is taken in the same way
    if len(args) != getattr(function, "nin", 2) or getattr(function, "nout", 1) > 1:
        return NotImplemented
    target = cells[0] if kwargs else None
    if not (any(cells) and (template := _template(function, *kinds))):
        return NotImplemented
    if kwargs:  # only x += y, with nothing to cast
        out = kwargs.get("out")
        in_place = target and len(kwargs) == 1 and type(out) is tuple and out[0] is args[0]
        if not (in_place and template.op.formula and template.dtype == values[0].dtype):
            return NotImplemented
    ledger.name_nodes(function.__name__)
    if target:
        ledger.before_write(target)
        y = function(*[c.value if c else x for c, x in zip(cells, args, strict=True)], target.value)
    else:
        y = function(*values)
    given = [np.asarray(x) if type(x) in _NUMPY_NUMBERS else x for x in args]
    symbols = [ledger.read(cell) if (cell := cells[i]) else given[i] for i in template.places]
    new = ledger.graph.add(template.op, symbols, template.attrs, y.dtype, y.shape)
    if target is None:
        return tracer(ledger, Cell(y, new))
    ledger.write(target, new)
    return args[0]


def _getitem(ledger: Ledger, _: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    parent, key = _cell(ledger, args[0]), _key(args[1])
    if not parent or key is None or type(parent.value) is not np.ndarray:
        return NotImplemented
    cell = Cell(y := parent.value[args[1]])
    if type(y) is np.ndarray:
        cell.key = key
        cell.become_view(parent)
        return TracedNd(ledger, cell)
    cell.symbol = ledger.graph.add(INDEX, [ledger.read(parent)], {"key": key}, y.dtype, ())
    return Traced(ledger, cell)


def _setitem(ledger: Ledger, _: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    x, key, source = _cell(ledger, args[0]), _key(args[1]), _cell(ledger, args[2])
    if not x or key is None or not (source or type(args[2]) in (float, int)):
        return NotImplemented
    if source and source.parent is x and source.key == key:
        return None  # `x[i] += 1` ends by assigning the view x[i] to itself
    given, dtype = source.value if source else args[2], x.value.dtype
    part = x.value[args[1]]
    if part.size == x.value.size or (source and (given.dtype != dtype or given.ndim > part.ndim)):
        return NotImplemented
    ledger.name_nodes("setitem")
    ledger.before_write(x)
    x.value[args[1]] = source.value if source else given
    symbols = [ledger.read(x), ledger.read(source) if source else np.array(given, dtype)]
    ledger.write(x, ledger.graph.add(UPDATE, symbols, {"key": key}, dtype, x.value.shape))
    return None


_SHORTCUTS: dict[Function, Function] = {
    np.dot: _arithmetic,
    operator.getitem: _getitem,
    operator.setitem: _setitem,
}


def record(
    ledger: Ledger, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    shortcut = _arithmetic if type(function) is np.ufunc else _SHORTCUTS.get(function)
    return shortcut(ledger, function, args, kwargs) if shortcut else NotImplemented
