"""What a call can read: its arguments, and all that globals, cells and attributes lead to.

One walk gives the slots in which to put stand-ins while the function is traced, and the source of
a guard, which follows the same paths on each later call and fetches the arrays at their ends.
"""

import io
import operator
import sys
import threading
import weakref
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cached_property, partial
from types import (
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from onednn_ops.base.dtypes import BF16
from onednn_ops.core.tracer import Tracer
from onednn_ops.jitting import bytecode
from onednn_ops.runtime.packed import Packed

LIBRARIES = {"numpy", "scipy", "ml_dtypes", "torch", "jax", "onednn_ops", "pytest", "_pytest"}
VALUES = (bool, int, float, complex, str, bytes, range, slice, np.number, np.bool_, np.dtype)
REFLECTION = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
CONSTRUCTORS = {"__init__", "__post_init__", "__new__"}
RECORDS = (SimpleNamespace, Namespace, threading.local)
MOST_SLOTS = 20_000
MISSING = object()
DIFFERENTIATED = "it reads a value that is being differentiated"
Path = tuple[Any, ...]  # names are strings; an item's key or index is inside a tuple


def is_library(module: Any) -> bool:
    """Libraries are taken to hold no state that a result depends on, but for random streams."""
    top, _, rest = str(module).partition(".")
    return (top in LIBRARIES and not rest.startswith("cli")) or top in sys.stdlib_module_names


def is_numeric(value: Any) -> bool:
    return (value.dtype.kind in "biufc" or value.dtype == BF16) and value.dtype.isnative


def is_value(x: Any) -> bool:
    return x is None or issubclass(type(x), VALUES) or type(x) is BF16.type


def same(a: Any, b: Any) -> bool:
    """Unlike ==, this tells 0.0 from -0.0 and 1 from True, and finds NaN equal to itself."""
    if type(a) is not type(b) or not is_value(a):
        return a is b
    return bool(a == b and (a or repr(a) == repr(b))) or (a != a and b != b)


class Slot(NamedTuple):
    get: Callable[[], Any]
    put: Callable[[Any], Any]
    original: Any
    replacement: Any


class Reach:
    """`replace(value, variable, path)` gives a stand-in, or the value itself to go on into it."""

    def __init__(
        self,
        roots: dict[str, Any],
        replace: Callable[[Any, str, Path], Any],
        every_attribute: bool = False,
    ) -> None:
        self.replace = replace
        self.names: set[str] = {"vars"} if every_attribute else set()
        known = -1
        while known != len(self.names):  # a method that is found late names more attributes
            known = len(self.names)
            self.read: set[str] = set()  # the names whose values are used
            self.lines: list[tuple[Path, str]] = []
            self.constants: dict[str, Any] = {"same": same, "ndarray": np.ndarray}
            self.slots: list[Slot] = []
            self.found: dict[Path, Any] = {}
            self.seen: dict[Any, tuple[str, Any]] = {}
            self.objects: list[str] = []
            self.opaque: list[Any] = []
            self.obstacle = ""
            self.roots = {name: self.visit(x, name, (name,)) for name, x in roots.items()}

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def require(self, path: Path, condition: str) -> None:
        self.lines.append((path, f"if not ({condition}): return"))

    def guard(self, wanted: list[str], skipped: list[Path]) -> Any:
        """A function of the roots that gives the `wanted` expressions, or None after a change."""
        lines = [line for path, line in self.lines if not any(path[: len(p)] == p for p in skipped)]
        if len(self.objects) > 1:
            ids = ", ".join(f"id({v})" for v in self.objects)
            lines.append(f"if len({{{ids}}}) != {len(self.objects)}: return")
        body = "\n  ".join([*lines, f"return [{', '.join(wanted)}]"])
        gone = "(LookupError, AttributeError, ValueError, ArithmeticError)"
        source = f"def guard({', '.join(self.roots)}):\n try:\n  {body}\n except {gone}: return"
        exec(source, scope := dict(self.constants))
        return scope["guard"]

    def visit(self, x: Any, source: str, path: Path) -> Any:
        """What stands for x, which the guard reaches by the expression `source`."""
        if len(self.found) > MOST_SLOTS:
            self.obstacle = f"it can reach more than {MOST_SLOTS} Python values"
            return x
        v, kind = f"v{len(self.lines)}", type(x)
        self.found[path] = x
        self.lines.append((path, f"{v} = {source}"))
        if id(x) in self.seen:
            self.require(path, f"{v} is {self.seen[id(x)][0]}")
            return self.seen[id(x)][1]
        new = self.replace(x, v, path)
        if is_value(x):
            if new is x:
                self.require(path, f"{v} is {(c := self.constant(x))} or same({v}, {c})")
            else:
                self.require(path, f"type({v}) is {self.constant(kind)}")
            return new
        if kind is not tuple:
            self.seen[id(x)] = v, new
        if kind is np.ndarray and is_numeric(x):
            layout = f"{v}.shape == {x.shape} and {v}.strides == {x.strides}"
            dtype = f"{v}.dtype == {self.constant(x.dtype)}"
            self.require(path, f"type({v}) is ndarray and {layout} and {dtype}")
        elif new is not x:
            self.require(path, f"{v} is {self.constant(x)}")
        else:
            self.require(path, f"type({v}) is {self.constant(kind)}")
            new = self._inside(x, v, path)
            if kind is not tuple:
                self.seen[id(x)] = v, new
        return new

    def _inside(self, x: Any, v: str, path: Path) -> Any:
        kind = type(x)
        if issubclass(kind, Tracer):
            self.obstacle = DIFFERENTIATED
        elif kind is FunctionType:
            self._function(x, v, path)
        elif isinstance(x, partial):
            parts = [self._part(x, v, path, name) for name in ("func", "args", "keywords")]
            if parts[0] is not x.func or parts[1] is not x.args:
                return partial(parts[0], *parts[1], **parts[2])
        elif kind in (property, staticmethod, classmethod, cached_property):
            for name in ("fget", "fset", "__func__", "func"):
                self._part(x, v, path, name)
        elif isinstance(x, type):
            self.require(path, f"{v} is {self.constant(x)}")
            self._class(x, path, ())
        elif isinstance(x, ModuleType):
            self.require(path, f"{v} is {self.constant(x)}")
            if not is_library(x.__name__):
                self._namespace(vars(x), self.constant(vars(x)), path, self._named(vars(x)))
        elif isinstance(x, tuple | list | deque | dict):
            return self._container(x, v, path)
        elif isinstance(x, set | frozenset | bytearray):
            self.require(path, f"{v} == {self.constant(x.copy())}")
            self.found[(*path, (None,))] = len(x)
        elif not is_library(kind.__module__) or kind in RECORDS:
            self._instance(x, v, path)
        elif callable(x) and hasattr(x, "__self__") and not isinstance(x.__self__, ModuleType):
            self.require(path, f"{v}.__name__ == {x.__name__!r}")
            self._part(x, v, path, "__func__")
            if (owner := self._part(x, v, path, "__self__")) is not x.__self__:
                return getattr(owner, x.__name__)
        else:
            self._opaque(x, v, path)
        return x

    def _opaque(self, x: Any, v: str, path: Path) -> None:
        self.require(path, f"{v} is {self.constant(x)}")
        self.opaque.append(x)
        kind = type(x)
        if isinstance(x, weakref.ref):
            self.visit(x(), f"{v}()", (*path, "__call__"))
        elif callable(x):
            for name in ("__wrapped__", "pyfunc"):
                self._part(x, v, path, name)
        elif kind is not Packed and not isinstance(x, io.IOBase):
            signs = ("__array__", "__next__", "__getitem__", "get", "shape")
            if any(hasattr(kind, sign) for sign in signs):
                what = f"{kind.__name__} of {x.dtype}" if kind is np.ndarray else kind.__name__
                self.obstacle = f"it reads a {what}, whose changes cannot be followed"

    def _part(self, x: Any, v: str, path: Path, name: str) -> Any:
        """An attribute that is never set."""
        part = getattr(x, name, None)
        return None if part is None else self.visit(part, f"{v}.{name}", (*path, name))

    def _slot(self, get: Any, put: Any, source: str, path: Path) -> None:
        try:
            x = get()
        except (AttributeError, ValueError):  # an empty slot or cell
            return
        if (new := self.visit(x, source, path)) is not x:
            self.slots.append(Slot(get, put, x, new))

    def _item(self, holder: Any, key: Any, source: str, path: Path, put: Any = None) -> None:
        if (id(holder), key) not in self.seen:
            self.seen[id(holder), key] = "", holder
            get, put = partial(operator.getitem, holder, key), put or holder.__setitem__
            self._slot(get, partial(put, key), f"{source}[{self.constant(key)}]", path)

    def _attribute(self, x: Any, name: str, source: str, path: Path, put: Any = setattr) -> None:
        self._slot(partial(getattr, x, name), partial(put, x, name), f"{source}.{name}", path)

    def _namespace(self, holder: Any, source: str, path: Path, names: Any, put: Any = None) -> None:
        for name in names:
            self._item(holder, name, source, (*path, name), put)

    def _named(self, names: Any) -> list[str]:
        every = not REFLECTION.isdisjoint(self.names)
        return [n for n in names if n[:2] != "__" and (every or n in self.names)]

    def _container(self, x: Any, v: str, path: Path) -> Any:
        if not is_library(type(x).__module__):
            self._instance(x, v, path)
        if isinstance(x, dict):
            self.require(path, f"[*{v}] == {self.constant([*x])}")
            for key in [*x]:
                if not is_value(key):
                    self.visit(key, self.constant(key), (*path, (key, None)))
                self._item(x, key, v, (*path, (key,)))
            return x
        self.require(path, f"len({v}) == {len(x)}")
        if not isinstance(x, tuple):
            for i in range(len(x)):
                self._item(x, i, v, (*path, (i,)))
            return x
        items = [self.visit(item, f"{v}[{i}]", (*path, (i,))) for i, item in enumerate(x)]
        unchanged = all(map(operator.is_, items, x))
        return x if unchanged else getattr(type(x), "_make", type(x))(items)

    def _function(self, f: FunctionType, v: str, path: Path) -> None:
        """Known by its code, so that a lambda made afresh for each call is the same function."""
        code, scope = f.__code__, self.constant(f.__globals__)
        self.require(path, f"{v}.__code__ is {self.constant(code)} and {v}.__globals__ is {scope}")
        module = f.__globals__.get("__name__")
        for i, (name, cell) in enumerate(zip(code.co_freevars, f.__closure__ or (), strict=True)):
            if not is_library(module) or _may_be_wrapped(cell, module):
                self._attribute(cell, "cell_contents", f"{v}.__closure__[{i}]", (*path, name))
        if is_library(module):
            return
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(f, name):
                self._attribute(f, name, v, (*path, name))
        if bytecode.compares_types(code):
            self.obstacle = f"{code.co_name} compares type(x), where isinstance would do"
        mentions = bytecode.mentions(code)
        self.names.update(name for _, name, _ in mentions)
        self.read.update(name for _, name, read in mentions if read)
        self._namespace(vars(f), f"{v}.__dict__", path, self._named(vars(f)))
        reads = [name for op, name, _ in mentions if "GLOBAL" in op or op == "LOAD_NAME"]
        reads = [*self.names] if "globals" in reads else reads
        self._namespace(f.__globals__, scope, path, [n for n in reads if n in f.__globals__])
        for op, name, _ in mentions:
            if op == "IMPORT_NAME" and name in sys.modules and not is_library(name):
                self.visit(sys.modules[name], self.constant(sys.modules[name]), (*path, name))

    def _class(self, kind: type, path: Path, ignored: Any) -> None:
        for base in kind.__mro__:
            if not is_library(base.__module__) and not issubclass(base, Enum):
                scope = self.seen.setdefault((id(base),), ("", vars(base)))[1]
                special = [n for n, f in scope.items() if n[:2] == "__" and type(f) is FunctionType]
                written = [
                    n for n in special if scope[n].__code__.co_filename[0] != "<" or "call" in n
                ]
                names = [n for n in (*self._named(scope), *written) if n not in ignored]
                where = (*path, (base,))
                self._namespace(scope, self.constant(scope), where, names, partial(setattr, base))

    def _instance(self, x: Any, v: str, path: Path) -> None:
        slots = [*_slot_names(type(x))]
        if isinstance(x, Enum) or not (slots or hasattr(x, "__dict__") or isinstance(x, tuple)):
            self._opaque(x, v, path)
            return
        if hasattr(type(x), "__array__"):
            self.obstacle = f"it reads a {type(x).__name__}, which is not a plain array"
            return
        self.objects.append(v)
        self._class(type(x), path, CONSTRUCTORS)
        # Generated methods, such as a dataclass's ==, read fields that no code of the user names.
        every = hasattr(x, "__dataclass_fields__") or hasattr(type(x), "__getattr__")
        for name in slots if every else self._named(slots):
            self._attribute(x, name, v, (*path, name), object.__setattr__)
        if type(scope := getattr(x, "__dict__", None)) is dict:
            self.require(path, f"len({v}.__dict__) == {len(scope)}")
            self._namespace(scope, f"{v}.__dict__", path, [*scope] if every else self._named(scope))


def _slot_names(kind: type) -> Iterator[str]:
    for base in kind.__mro__:
        if not is_library(base.__module__):
            yield from (n for n, d in vars(base).items() if type(d) is MemberDescriptorType)


def _may_be_wrapped(cell: Any, module: Any) -> bool:
    """A library's closure is followed only to the function that it decorates; ours in full."""
    try:
        return callable(cell.cell_contents) or module == "onednn_ops.autodiff"
    except ValueError:
        return False
