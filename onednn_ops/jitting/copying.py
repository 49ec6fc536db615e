"""A private copy of all that a call reaches, with tracers in the place of its arrays.

Globals and attributes are copied as the function asks for them. Each one adds lines to the guard,
which follows the same paths on every later call and fetches the arrays at their ends.
"""

import operator
import sys
import threading
import weakref
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from copy import copy
from enum import Enum
from functools import cached_property, partial
from types import (
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from onednn_ops.core.tracer import Tracer
from onednn_ops.jitting.changes import MISSING, Holder, Path
from onednn_ops.jitting.guard import is_value
from onednn_ops.jitting.ledger import is_library
from onednn_ops.jitting.library import Library, Refused

MOST_VALUES = 20_000
DIFFERENTIATED = "it reads a value that is being differentiated"
_HEAP_TYPE = 1 << 9
# From Python 3.14, reading __annotations__ evaluates them, which may fail.
_ANNOTATIONS = "__annotate__" if sys.version_info >= (3, 14) else "__annotations__"
_WHOLE = ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__", "__dir__")
# A copy of a class must not register itself anywhere, nor its instances release anything.
_LEFT_OUT = ("__dict__", "__weakref__", "__slots__", "__init_subclass__", "__del__", "_abc_impl")


class _Globals(dict[str, Any]):
    load: Callable[[str], Any]

    def __missing__(self, name: str) -> Any:
        return self.load(name)

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def __contains__(self, name: Any) -> bool:
        return self.get(name, MISSING) is not MISSING


class _Pending:
    """An attribute of a class, until it is first used."""

    def __init__(self, load: Callable[[], Any]) -> None:
        self.load = load

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        bind = getattr(type(found := self.load()), "__get__", None)
        return bind(found, instance, owner) if bind else found


class Copier:
    """`stand_in(value, variable, path)` gives a tracer that it has guarded, or else the value."""

    def __init__(self, library: Library, stand_in: Callable[[Any, str, Path], Any]) -> None:
        self.library, self.recording, self.stand_in = library, library.recording, stand_in
        self.guard, self.originals = self.recording.guard, library.originals
        self.holders: list[Holder] = []
        self.objects: list[str] = []
        self._copies: dict[int, tuple[str, Any, Any]] = {}  # by each original's id
        self._loaders: dict[int, Callable[[str], None]] = {}  # by each instance's id

    def copy(self, x: Any, code: str, path: Path) -> Any:
        """What stands for x, which the guard reaches by `code`."""
        guard = self.guard
        if len(guard.lines) > 2 * MOST_VALUES:
            self.recording.fail(f"it reads more than {MOST_VALUES} Python values")
        v = guard.variable(code)
        if known := self._copies.get(id(x)):
            guard.require(f"{v} is {known[0]}")
            return known[1]
        if (new := self.stand_in(x, v, path)) is not x:
            return new if is_value(x) else self._note(x, v, new)
        if is_value(x):
            guard.require_same(v, x)
            return x
        guard.require(f"type({v}) is {guard.constant(type(x))}")
        return self._note(x, v, self._inside(x, v, path))

    def release(self) -> None:
        for _, twin, _ in self._copies.values():
            if type(twin) is _Globals:
                for name in _public(twin):
                    del twin[name]
        for holder in self.holders:
            holder.given.clear()
        for table in (self.holders, self.originals, self._copies, self._loaders):
            table.clear()

    def _note(self, x: Any, v: str, new: Any) -> Any:
        if type(x) is not tuple:  # equal tuples are shared or not as the compiler pleases
            self._copies[id(x)] = v, new, x
            self.originals[id(new)] = v, x
        return new

    def _part(self, x: Any, v: str, path: Path, name: str) -> Any:
        return self.copy(getattr(x, name), f"{v}.{name}", (*path, name))

    def _inside(self, x: Any, v: str, path: Path) -> Any:
        kind, part = type(x), partial(self._part, x, v, path)
        if issubclass(kind, Tracer):
            self.recording.fail(DIFFERENTIATED)
        if kind.__module__ == "onednn_ops.jitting.function" and not isinstance(x, partial):
            return part("__wrapped__")  # an inner jit becomes part of this one
        if kind is FunctionType and _may_be_users(x) and self.library.stand_in(x) is x:
            return self._function(x, v, path)
        if kind is MethodType and (_is_users(type(x.__self__)) or not is_library(x.__module__)):
            return MethodType(part("__func__"), part("__self__"))
        if issubclass(kind, partial) and kind.__module__ != "onednn_ops.numpy._standin":
            return partial(part("func"), *part("args"), **part("keywords"))
        if kind is property:
            return property(part("fget"), part("fset"), part("fdel"))
        if kind in (staticmethod, classmethod):
            return kind(part("__func__"))
        if kind is cached_property:
            twin = copy(x)
            twin.func = part("func")
            return twin
        if kind is weakref.ref:
            target = self.copy(x(), f"{v}()", (*path, "__call__"))
            return lambda: target
        if issubclass(kind, tuple | list | deque | dict | set | frozenset | bytearray):
            return self._container(x, v, path)
        if kind in (SimpleNamespace, Namespace, threading.local):
            twin = self._note(x, v, kind())
            vars(twin).update(self._items(vars(x), f"{v}.__dict__", path, vars(twin), named=True))
            return twin
        if _is_users(kind):
            return self._instance(x, v, path, object.__new__)
        owner = getattr(x, "__self__", None) if callable(x) and not isinstance(x, type) else None
        if owner is not None and not isinstance(owner, ModuleType):  # a method that is written in C
            self.guard.require(f"{v}.__name__ == {x.__name__!r}")
            twin = part("__self__")
            if twin is owner:
                return x
            return lambda *args, **kwargs: getattr(twin, x.__name__)(*args, **kwargs)
        if isinstance(x, type) and _is_users(x):
            twin = self._class(x)
        elif isinstance(x, ModuleType) and not is_library(x.__name__):
            twin = self.library.module(x, self._globals(vars(x)))
        else:
            twin = self.library.captured(x)
        if type(twin) is not Refused:  # any other of its type would be refused too
            self.guard.require(f"{v} is {self.guard.constant(x)}")
        return twin

    def _items(self, x: Any, v: str, path: Path, twin: Any, named: bool = False) -> dict[Any, Any]:
        """Copies of a dict's items, or of a sequence's by their places."""
        guard, keys = self.guard, [*x] if isinstance(x, dict) else range(len(x))
        if not isinstance(x, dict):
            guard.require(f"len({v}) == {len(x)}")
        elif all(type(key) is str for key in keys):
            guard.require(f"[*{v}] == {guard.constant(keys)}")
        else:  # 1 is not 1.0
            guard.require(f"same([*{v}], {guard.constant(keys)})")
        given = {}
        for key in keys:
            name = str(key) if type(key) is int else guard.constant(key)
            own = key if is_value(key) else self.copy(key, name, (*path, (key, None)))
            given[own] = self.copy(x[key], f"{v}[{name}]", (*path, key if named else (key,)))
        if twin is not None:
            put = partial(operator.setitem, x)
            self.holders.append(Holder(path, partial(_by_key, twin), given, put, named))
        return given

    def _container(self, x: Any, v: str, path: Path) -> Any:
        kind = type(x)
        if len(x) > MOST_VALUES:
            return self.library.refused(f"it reads more than {MOST_VALUES} Python values")
        if isinstance(x, set | frozenset | bytearray):
            if kind not in (set, frozenset, bytearray) or not all(
                is_value(y) or isinstance(y, Enum) for y in x
            ):
                return self.library.refused("it reads a set of objects")
            self.guard.require(f"{v} == {self.guard.constant(copy(x))}")
            twin = copy(x)
            self.holders.append(
                Holder(
                    path, lambda: {0: twin == x or None}, {0: True}, lambda *_: None, named=False
                )
            )
            return twin
        if isinstance(x, tuple):
            items = self._items(x, v, path, None).values()
            if _is_users(kind):
                return self._instance(x, v, path, lambda clone: tuple.__new__(clone, items))
            return getattr(kind, "_make", kind)(items)
        if _is_users(kind):
            base: Any = next(each for each in kind.__mro__ if not _is_users(each))
            if base not in (dict, list):
                return self.library.refused(f"it reads a {kind.__name__}, which cannot be copied")
            twin = self._instance(x, v, path, base.__new__)
        else:
            (twin := self._note(x, v, copy(x))).clear()
            base = kind
        given = self._items(x, v, path, twin)
        for key, item in given.items():
            if isinstance(x, dict):
                base.__setitem__(twin, key, item)
            else:
                base.append(twin, item)
        return twin

    def _globals(self, real: dict[str, Any]) -> _Globals:
        if known := self._copies.get(id(real)):
            return known[1]
        scope, code, given = _Globals(), self.guard.constant(real), dict[str, Any]()
        scope.update(
            {name: x for name, x in [*real.items()] if name.startswith("__") and is_value(x)}
        )
        scope["__builtins__"] = self.library.builtins(self._imported)
        path = ("f", (id(real),))

        def load(name: str) -> Any:
            scope[name] = given[name] = self.copy(real[name], f"{code}[{name!r}]", (*path, name))
            return given[name]

        scope.load = load
        self.recording.scopes.add(id(scope))
        self.holders.append(Holder(path, partial(_public, scope), given, real.__setitem__))
        return self._note(real, code, scope)

    def _imported(self, module: ModuleType) -> Any:
        return self.copy(module, self.guard.constant(module), ("f", (id(module),)))

    def _function(self, f: FunctionType, v: str, path: Path) -> Any:
        """Known by its code, so that a lambda made afresh for each call is the same function."""
        guard, code, module = self.guard, f.__code__, f.__globals__.get("__name__")
        guard.require(f"{v}.__code__ is {guard.constant(code)}")
        guard.require(f"{v}.__globals__ is {guard.constant(f.__globals__)}")
        if module == "onednn_ops.autodiff" and guard.symbols:
            self.recording.fail("a gradient needs its sizes as plain numbers")
        scope = f.__globals__ if is_library(module) else self._globals(f.__globals__)
        cells = [self._copies.get(id(cell), (0, CellType()))[1] for cell in f.__closure__ or ()]
        twin = self._note(f, v, FunctionType(code, scope, f.__name__, None, tuple(cells)))
        for name in "__qualname__", "__doc__", _ANNOTATIONS:
            setattr(twin, name, copy(getattr(f, name)))
        for i, (name, cell) in enumerate(zip(code.co_freevars, f.__closure__ or (), strict=True)):
            if id(cell) in self._copies:
                guard.require(f"{v}.__closure__[{i}] is {self._copies[id(cell)][0]}")
                continue
            self._note(cell, own := guard.variable(f"{v}.__closure__[{i}]"), cells[i])
            given = _contents(name, cell)
            for key, x in given.items():
                cells[i].cell_contents = given[key] = self.copy(
                    x, f"{own}.cell_contents", (*path, name)
                )
            put = partial(_put_in_cell, cell)
            self.holders.append(Holder(path, partial(_contents, name, cells[i]), given, put))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(f, name):
                setattr(twin, name, self._part(f, v, path, name))
        given = {
            name: self.copy(x, f"{v}.{name}", (*path, name)) for name, x in _public(vars(f)).items()
        }
        vars(twin).update(given)
        self.holders.append(Holder(path, partial(_public, vars(twin)), given, partial(setattr, f)))
        return twin

    def _class(self, kind: type) -> Any:
        if not _is_users(kind):
            return kind
        if known := self._copies.get(id(kind)):
            return known[1]
        guard, scope, path = self.guard, dict(vars(kind)), ("f", (id(kind),))
        if _is_users(type(kind)) or "__getattribute__" in scope:
            self.recording.fail(f"the class {kind.__name__} cannot be copied")
        code, given, loaders = guard.constant(vars(kind)), dict[str, Any](), self._loaders
        guard.require(f"len({code}) == {len(scope)}")

        def attribute(instance: Any, name: str) -> Any:
            if load := loaders.get(id(instance)):
                load(name)
            return object.__getattribute__(instance, name)

        def load(name: str) -> Any:
            if name not in given:
                given[name] = self.copy(scope[name], f"{code}[{name!r}]", (*path, name))
                type.__setattr__(clone, name, given[name])
            return given[name]

        kept: dict[str, Any] = {
            name: scope[name] for name in ("__module__", "__orig_bases__") if name in scope
        }
        kept |= {"__getattribute__": attribute, "__qualname__": kind.__qualname__}
        clone: type = type(kind)(kind.__name__, tuple(map(self._class, kind.__bases__)), kept)
        self._note(kind, guard.constant(kind), clone)
        for name, x in scope.items():
            if name in _LEFT_OUT or type(x) is MemberDescriptorType:
                continue
            if hasattr(type(x), "__set__") and type(x) is not property and not _is_users(type(x)):
                type.__setattr__(clone, name, x)  # a named tuple's field
            elif hasattr(type(x), "__set__"):
                load(name)
            else:
                as_it_is = name.startswith("__") and not hasattr(type(x), "__get__")
                type.__setattr__(clone, name, x if as_it_is else _Pending(partial(load, name)))
        before = dict(vars(clone))

        def contents() -> dict[str, Any]:
            return {
                k: x
                for k, x in vars(clone).items()
                if k in given or (x is not before.get(k) and k[:2] != "__")
            }

        self.holders.append(Holder(path, contents, given, partial(setattr, kind)))
        return clone

    def _instance(self, x: Any, v: str, path: Path, new: Callable[[Any], Any]) -> Any:
        kind, guard, given = type(x), self.guard, dict[str, Any]()
        try:
            twin = None if hasattr(kind, "__array__") else new(self._class(kind))
        except TypeError:  # it is partly written in C
            twin = None
        if twin is None:
            return self.library.refused(
                f"it reads a {kind.__name__}, whose changes cannot be followed"
            )
        codes: dict[str, str] = {}
        for base in filter(_is_users, kind.__mro__):
            slots = [
                name for name, slot in vars(base).items() if type(slot) is MemberDescriptorType
            ]
            codes |= {name: f"{v}.{name}" for name in slots if hasattr(x, name)}
        if type(real := getattr(x, "__dict__", None)) is dict:
            guard.require(f"{v}.__dict__.keys() == {guard.constant({*real})}")
            codes |= {name: f"{v}.__dict__[{name!r}]" for name in real}
        own = object.__getattribute__(twin, "__dict__")

        def load(wanted: str) -> None:
            for name in [*codes] if wanted in _WHOLE else [wanted] if wanted in codes else ():
                code = codes.pop(name)
                if name not in own:
                    found = real[name] if real and name in real else getattr(x, name)
                    own[name] = given[name] = self.copy(found, code, (*path, name))

        self._loaders[id(twin)] = load
        self.objects.append(v)
        self.holders.append(Holder(path, own.copy, given, partial(object.__setattr__, x)))
        return self._note(x, v, twin)


def _is_users(kind: type) -> bool:
    compiled = not kind.__flags__ & _HEAP_TYPE or kind.__module__.startswith("_cython")
    return not (compiled or is_library(kind.__module__) or issubclass(kind, Enum | BaseException))


def _may_be_users(f: FunctionType) -> bool:
    """Whether it is the user's, or a library's closure that may lead to the user's code."""
    module = f.__globals__.get("__name__")
    wraps = hasattr(f, "__wrapped__") or module == "onednn_ops.autodiff"
    return not is_library(module) or bool(f.__closure__ and wraps)


def _public(scope: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in dict.items(scope) if not name.startswith("__")}


def _contents(name: str, cell: CellType) -> dict[str, Any]:
    try:
        return {name: cell.cell_contents}
    except ValueError:
        return {}


def _put_in_cell(cell: CellType, name: str, value: Any) -> None:
    cell.cell_contents = value


def _by_key(items: Any) -> dict[Any, Any]:
    return dict(items if isinstance(items, dict) else enumerate(items))
