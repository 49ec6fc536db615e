"""The three calls that loops are made of, recorded with no rule and no inference of shapes.

Each gives NotImplemented unless the call is of the plainest kind. NumPy's result is then its spec.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import BOOL, F32, F64, INT32, INT64, U8
from onednn_ops.core.op import Op
from onednn_ops.jitting.arrays import Traced, TracedNd, tracer
from onednn_ops.jitting.cells import Cell
from onednn_ops.jitting.ledger import Ledger
from onednn_ops.numpy_rules import RULES
from onednn_ops.numpy_rules.rule import Function
from onednn_ops.ops.views import INDEX, UPDATE, Key

_DTYPES = frozenset({F32, F64, INT32, INT64, U8, BOOL})
_NUMBERS = frozenset({float, np.float64, np.float32, np.int64})
_BOUNDS = frozenset({int, type(None)})


def _cell(ledger: Ledger, x: Any) -> Cell | None:
    """That of a traced array of this trace, with a fixed shape."""
    if (type(x) is not TracedNd and type(x) is not Traced) or x._recording is not ledger:
        return None
    cell = x._cell
    return None if cell.dims or cell.ragged or cell.is_constant else cell


def _is_number(x: Any) -> bool:
    return type(x) in _NUMBERS or (type(x) is int and 0 <= x < 256)  # every dtype holds those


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


def _ufunc(ledger: Ledger, ufunc: np.ufunc, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    cells, values = [_cell(ledger, x) for x in args], [*args]
    for i, cell in enumerate(cells):
        if cell and cell.value.dtype in _DTYPES:
            values[i] = cell.value
        elif not _is_number(args[i]):
            return NotImplemented
    if not any(cells):
        return NotImplemented
    target = cells[0] if kwargs else None
    if kwargs:  # only x += y, with nothing to cast
        in_place = target and len(kwargs) == 1 and kwargs.get("out", (0,))[0] is args[0]
        if not in_place or len({getattr(x, "dtype", values[0].dtype) for x in values}) > 1:
            return NotImplemented
    y = None if target else ufunc(*values)
    if target and (values[0].dtype.kind != "f" or ufunc.__name__ not in _ARITHMETIC):
        return NotImplemented
    if y is not None and y.dtype not in _DTYPES:
        return NotImplemented
    ledger.name_nodes(ufunc.__name__)
    symbols = [
        ledger.read(c) if c else np.asarray(x) if isinstance(x, np.generic) else x
        for c, x in zip(cells, args, strict=True)
    ]
    op = _OPS[ufunc]
    if target is None:
        return tracer(ledger, Cell(y, ledger.graph.add(op, symbols, {}, y.dtype, y.shape)))  # type: ignore[union-attr]
    ledger.before_write(target)
    y = ufunc(*[c.value if c else x for c, x in zip(cells, args, strict=True)], out=target.value)
    ledger.write(target, ledger.graph.add(op, symbols, {}, y.dtype, y.shape))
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
    if not x or key is None or not (source or _is_number(args[2])):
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


_ARITHMETIC = ("add", "subtract", "multiply", "divide")
_OPS: dict[Any, Op] = {
    function: op
    for function, rule in RULES.items()
    if rule.elementwise and type(op := rule.translation) is Op
}
SHORTCUTS: dict[Any, Function] = {
    **dict.fromkeys(_OPS, _ufunc),
    operator.getitem: _getitem,
    operator.setitem: _setitem,
}
