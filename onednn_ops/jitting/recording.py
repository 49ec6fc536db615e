"""Runs each call on real values, as NumPy would, and adds it to a graph.

NumPy's own result settles shapes, dtypes, errors and what is a view of what.
"""

import inspect
import operator
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from onednn_ops.base import trees
from onednn_ops.base.dtypes import BF16, SCALARS
from onednn_ops.base.errors import Refusal
from onednn_ops.base.settings import PLAIN, current, using
from onednn_ops.base.sizes import Dim, Size, is_fixed
from onednn_ops.compiler.graph import Value
from onednn_ops.core.op import Attrs, Op
from onednn_ops.jitting import shortcuts, steps
from onednn_ops.jitting.arrays import Traced, plain, tracer
from onednn_ops.jitting.cells import Cell, GaveUp, is_array
from onednn_ops.jitting.ledger import UNTRACED_TARGET, Ledger, Place
from onednn_ops.jitting.numbers import Number, as_size, map_slice, pinned
from onednn_ops.numpy_rules import Rule, rule_for, selections
from onednn_ops.numpy_rules.array import TracedArray
from onednn_ops.numpy_rules.elementwise import cast
from onednn_ops.numpy_rules.rule import Function
from onednn_ops.numpy_rules.selections import Selection
from onednn_ops.ops.views import BROADCAST, basic_key, runs

# A step takes some tens of microseconds to trace and plan, and a first call should not take
# seconds. Products, and calls that need their rule, count as several steps.
# A function that must not run as written may take ten times as many.
MOST_STEPS, PRODUCT_COST, RULE_COST = 18_000, 5, 5


class Mistake(GaveUp):
    """One of our rules raised the error that is its cause."""


def _is_traced(x: object) -> bool:
    return issubclass(type(x), Traced)


class Recording(Ledger):
    def __init__(self, home: Place, insists: bool) -> None:
        super().__init__(home)
        self.modes, self._steps = (current().device, np.geterr()), 0
        self._most_steps = MOST_STEPS * (10 if insists else 1)
        self._translating = self.graph.taking_calls(PLAIN)

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > self._most_steps:
            self.fail(f"it takes more than {self._most_steps} steps")

    def apply(self, op: Op, args: Sequence[Any], attrs: Attrs, out: Any = None) -> Any:
        def call(*operands: Any, out: Any = None) -> Any:
            if current().receiver:
                return op(*operands, **attrs)
            with using(replace(current(), recorders=(), strict=False)):
                return op(*operands, out=out, **attrs)

        call.__name__ = op.name
        rule = Rule(call, call, elementwise=bool(op.formula), may_share=True, listed=False)
        return self.call(call, args, {} if out is None else {"out": out}, rule)

    def call(
        self,
        function: Function,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        rule: Rule | None = None,
    ) -> Any:
        if self.thread == threading.get_ident():
            self._spend(1)
            if (device := current().device) != self.modes[0]:
                self.fail(f"it changes the device to {device}")
            if (modes := np.geterr()) != self.modes[1] and {*modes.values()} - {"ignore", "warn"}:
                self.fail("it asks for floating-point errors to be raised")
            if (result := shortcuts.record(self, function, args, kwargs)) is not NotImplemented:
                self._spend(PRODUCT_COST * (function is np.matmul or function is np.dot))
                return result
            self._spend(RULE_COST)
        else:
            self.fail("")
        leaves, structure = trees.flatten((tuple(args), dict(kwargs)))
        for x in leaves:
            if isinstance(x, TracedArray):
                return x.__array_function__(function, (), args, kwargs)  # an inner grad goes first
        if self.thread is None:
            return _run(function, structure, leaves)
        return _Call(self, function, rule or rule_for(function), structure, leaves).result()


def _run(function: Function, structure: Hashable, leaves: Sequence[Any]) -> Any:
    args, kwargs = trees.unflatten(structure, map(plain, leaves))
    return function(*args, **kwargs)


@lru_cache(maxsize=256)
def _parameters(function: Function) -> list[str]:
    """The names of the positional ones, as far as they are known."""
    if type(function) is np.ufunc or getattr(function, "__module__", "") == __name__:
        return []  # `out` is a keyword by now
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return ["a", "b", "out"] if function is np.dot else []
    return [each.name for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD]


class _Call:
    """One call that no shortcut takes."""

    def __init__(
        self,
        recording: Recording,
        function: Function,
        rule: Rule,
        structure: Hashable,
        leaves: list[Any],
    ) -> None:
        self.recording, self.function, self.rule = recording, function, rule
        self.structure, self.leaves = structure, leaves
        self.name = getattr(function, "__name__", "")
        self.writes = rule.role == "writes" or self.name == "at"

    def result(self) -> Any:
        recording, rule, function = self.recording, self.rule, self.function
        args, kwargs = trees.unflatten(self.structure, self.leaves)
        if len(args) > 1 and "out" in (names := _parameters(function))[: len(args)]:
            place = names.index("out")
            kwargs = dict(zip(names[place:], args[place:], strict=False)) | kwargs
            args = args[:place]
            self.leaves, self.structure = trees.flatten((args, kwargs))
        if self.writes and not args:
            recording.fail(f"it names the array that {self.name} writes to")
        first = args[0]._cell if args and _is_traced(args[0]) else None
        if rule.role == "describes" and not (first and first.ragged):
            if first and rule.translation:
                return rule.translate(args, kwargs)
            return _run(function, self.structure, self.leaves)
        imitates = rule.role == "makes" and self.name.endswith("_like")
        if imitates and first and not (first.dims or first.ragged):
            self.leaves[0] = first.value
        outs = [x for x in trees.flatten(kwargs.pop("out", None))[0] if x is not None]
        target: Any = args[0] if self.writes and args else outs[0] if outs else None
        if not any(map(self._changes, self.leaves)):
            return self._constant(target)
        self._check(outs, kwargs)
        recording.name_nodes(self.name)
        if target is not None:
            if not _is_traced(target):
                recording.fail(UNTRACED_TARGET)
            recording.before_write(target._cell)
        whole = self.structure, self.leaves
        self.leaves, self.structure = trees.flatten((args, kwargs)) if outs else whole[::-1]
        symbols = [*map(self._symbol, self.leaves)]
        if self.writes:
            _run(function, *whole)
            recording.write(target._cell, self._record(symbols, [target._cell.value])[0])
            return None
        result = _run(function, self.structure, self.leaves)
        results = trees.flatten(result)[0]
        if not results or not all(map(is_array, results)):
            recording.fail(f"{self.name} gives something other than arrays of numbers")
        if not rule.may_share and any(
            y is plain(x) for y in results for x in self.leaves if type(y) is np.ndarray
        ):
            recording.fail(f"{self.name} may have written to its argument")
        made = self._record(symbols, results)
        if target is None:
            return self._wrapped(result, made, symbols)
        _run(function, *whole)
        self._store(target._cell, made[0], results[0])
        return target

    def _changes(self, x: Any) -> bool:
        if type(x) is slice:
            return any(type(n) is Number for n in (x.start, x.stop, x.step))
        return type(x) is Number or (_is_traced(x) and not x._cell.is_constant)

    def _check(self, outs: list[Any], kwargs: Mapping[str, Any]) -> None:
        fail, leaves = self.recording.fail, self.leaves
        if any(x._recording is not self.recording for x in leaves if _is_traced(x)):
            fail("it uses an array that was kept from an earlier call")
        if any(type(x) in (FunctionType, MethodType) for x in leaves):
            fail("it hands NumPy a function to call")
        if any(type(x) is not np.ndarray and issubclass(type(x), np.ndarray) for x in leaves):
            fail("it uses a subclass of ndarray")
        if kwargs.get("overwrite_input") or (
            self.name == "nan_to_num" and False in [x for x in leaves if type(x) is bool]
        ):
            fail("it lets NumPy overwrite an array")
        if len(outs) > 1 or (outs and "where" in kwargs):
            fail("it has out= with where=, or several of them")
        orders = [x for x in leaves if type(x) is str and x.upper() in ("K", "A")]
        if orders and self.name in ("ravel", "flatten", "reshape"):
            fail("it reads an array in memory order")
        for x in filter(_is_traced, leaves if self.rule.may_share else ()):
            for slack in x._cell.slack:
                self.recording.guard.scope.settle(slack)

    def _constant(self, target: Any) -> Any:
        """The arrays that it gives are the function's own, and may yet take traced values."""
        result = _run(self.function, self.structure, self.leaves)
        if _is_traced(target):
            target._cell.root.version += 1
            return None if self.writes else target
        if self.rule.role == "converts" and not any(map(_is_traced, self.leaves)):
            return result
        wrapped = self._wrapped(result, None, None)
        if self.name.startswith("empty") and _is_traced(wrapped):
            wrapped._cell.blank = True
        return wrapped

    def _symbol(self, x: Any) -> Any:
        """A changing number becomes an input, in the dtype that it takes from its neighbours."""
        if _is_traced(x):
            return self.recording.read(x._cell)
        if type(x) is np.ndarray:
            return self.recording.read_stranger(x)
        if type(x) is not Number:
            return as_size(x) if type(x) is slice else x
        is_value = self.function is operator.setitem and x is self.leaves[-1] is not self.leaves[-2]
        if self.rule.elementwise or type(self.function) is np.ufunc or is_value:
            operands = [*map(plain, (self.leaves[0], x) if is_value else self.leaves)]
            operands = [y for y in operands if type(y) in SCALARS or is_array(y)]
            if BF16 not in [y.dtype for y in operands if is_array(y)]:
                dtype = np.result_type(*operands) if x.weak else plain(x).dtype
                if dtype.kind not in "iu" or np.iinfo(dtype).min <= plain(x) <= np.iinfo(dtype).max:
                    return self.recording.feed(x, dtype)
            return pinned(x)
        return as_size(x)

    def _record(self, symbols: list[Any], results: list[Any]) -> Sequence[Any]:
        recording, function, graph = self.recording, self.function, self.recording.graph
        cells = [x._cell for x in self.leaves if _is_traced(x)]
        masks = [x for x in symbols[1:] if type(x) is Value and x.dtype.kind == "b"]
        picks = function is operator.getitem and bool(masks)
        lone_where = function is np.where and len(symbols) == 1
        self.ragged = self.rule.ragged or picks or lone_where or any(x.ragged for x in cells)
        args, kwargs = trees.unflatten(self.structure, symbols)
        try:
            with using(recording._translating):
                if not self.ragged:
                    return steps.by_rule(graph, function, self.rule, args, kwargs, results)
                if not any(type(x) is Value and x.dtype.hasobject for x in symbols):
                    return [selections.translate(function, args, kwargs)]
                why = "its shape depends on data"
        except Refusal as refusal:
            why = str(refusal)
        except Exception as error:
            raise Mistake(
                f"jit: our rule for {self.name} failed at {graph.names[0]}: {error}"
            ) from error
        return self._in_numpy(symbols, results, why)

    def _in_numpy(self, symbols: list[Any], results: list[Any], why: str) -> Sequence[Any]:
        recording, readings, sizes = self.recording, list[str | None](), list[Dim]()
        symbols = [steps.as_array(recording.graph, x) for x in symbols]
        for i, (x, symbol) in enumerate(zip(self.leaves, symbols, strict=True)):
            if type(symbol) is Size:
                sizes.append(symbol)
                symbols[i] = recording.feed(x, np.result_type(plain(x)))
            elif type(symbol) is slice:
                symbols[i] = map_slice(lambda n: int(n) if type(n) is Size else n, symbol)
            elif type(symbol) is Value:
                sizes += symbol.shape
            scalar = ".item()" if type(plain(x)) in SCALARS else "[()]"
            fed = type(symbols[i]) is Value
            readings.append(None if not fed else "" if type(plain(x)) is np.ndarray else scalar)
        if self.writes:
            if symbols[0].dtype.hasobject:
                recording.fail("it writes to an array whose shape depends on data")
            layouts: list[steps.Layout] = [(symbols[0].shape, symbols[0].dtype, None)]
        else:
            ragged = self.ragged
            layouts = [
                steps.RAGGED if ragged and y.ndim else steps.guessed(y, sizes) for y in results
            ]
        # An integer may be an index or a count, and a guess at a changing size may be wrong.
        counts = any(type(x) is Value and x.dtype.kind in "iu" for x in symbols[1:])
        total = self.rule.total or (type(self.function) is np.ufunc and self.name != "power")
        fails = not total or counts or self.ragged or not is_fixed(*sizes)
        arrays = [x for x in map(plain, self.leaves) if type(x) is np.ndarray and not self.writes]
        copies = any(np.may_share_memory(y, x) for y in results for x in arrays)
        traits = steps.Traits(why, fails, self.writes, copies)
        return steps.in_numpy(
            recording.graph, self.function, self.structure, symbols, readings, layouts, traits
        )

    def _store(self, out: Cell, new: Any, result: Any) -> None:
        """For out=."""
        if type(new) is Selection or new.dtype.hasobject:
            alike = plain(self.leaves[0]) is out.value and result.dtype == out.value.dtype
            if not (alike and out.parent is None and result.shape == out.value.shape):
                self.recording.fail("it writes values whose shape depends on data")
            out.symbol, out.version = new, out.version + 1
            return
        with using(self.recording._translating):
            new, shape = cast(new, out.value.dtype), out.dims or out.value.shape
            self.recording.write(out, new if new.shape == shape else BROADCAST(new, shape=shape))

    def _wrapped(self, result: Any, made: Sequence[Any] | None, symbols: list[Any] | None) -> Any:
        """The results as tracers, each knowing which operand it is a view of, if any."""
        results, structure = trees.flatten(result)
        for k, y in enumerate(results):
            if made or (type(y) is np.ndarray and is_array(y)):
                results[k] = self._tracer(k, y, made[k] if made else None, symbols)
        return trees.unflatten(structure, results)

    def _tracer(self, k: int, y: Any, symbol: Any, symbols: list[Any] | None) -> Any:
        recording, cell = self.recording, Cell(y, symbol)
        if symbols is not None:
            cell.ragged = type(symbol) is Selection or symbol.dtype.hasobject
            if not cell.ragged:
                cell.symbol = steps.lifted(recording.graph, symbol)
                cell.dims = None if is_fixed(*cell.symbol.shape) else cell.symbol.shape
        for i, x in enumerate(self.leaves if type(y) is np.ndarray else ()):
            if type(given := plain(x)) is np.ndarray and (
                y is given or np.may_share_memory(y, given)
            ):
                if not _is_traced(x):
                    if symbols is not None:
                        recording.fail("it takes a view of an array that is not traced")
                    return y
                if y is given:
                    return x
                self._make_view(cell, k, i, symbols)
                break
        return tracer(recording, cell)

    def _make_view(self, cell: Cell, k: int, i: int, symbols: list[Any] | None) -> None:
        recording, function = self.recording, self.function
        structure, rule = self.structure, self.rule
        parent, others = self.leaves[i]._cell, [*self.leaves[:i], None, *self.leaves[i + 1 :]]
        cell.become_view(parent)
        if parent.is_constant and symbols is not None:
            if any(self._changes(x) for x in others if _is_traced(x)):
                recording.fail("it takes a view of a constant at a traced position")
            recording.before_write(parent)  # where it lies changes from call to call
            cell.symbol = None
        if function is operator.getitem and not any(map(_is_traced, others)):
            index = trees.unflatten(structure, map(as_size, others))[0][1]
            if (key := basic_key(index)) is not None:
                shape = parent.dims or parent.value.shape
                spans = [(r.length, shape[r.axis]) for r in runs(shape, key) if r.axis is not None]
                cell.key = key
                cell.slack += tuple(
                    n - m for n, m in spans if n is not None and not is_fixed(n - m)
                )
                return
        dims, like = parent.dims, parent.value

        def with_parent(operands: list[Any], x: Any) -> list[Any]:
            return [*operands[:i], x, *operands[i + 1 :]]

        def run(x: Any) -> list[Any]:
            return trees.flatten(_run(function, structure, with_parent(others, x)))[0]

        def replay(symbol: Any) -> Any:
            stand_in = Cell(like, symbol)
            stand_in.dims = dims
            leaves = with_parent(others, tracer(recording, stand_in))
            call = _Call(recording, function, rule, structure, leaves)
            given = with_parent(symbols, symbol) if symbols else [*map(call._symbol, leaves)]
            return call._record(given, run(like))[k]

        def redo(x: Any) -> Any:
            return run(x)[k]

        cell.replay, cell.redo = replay, None if any(map(self._changes, others)) else redo
