"""The source of a function that checks a call against a trace, and fetches the trace's inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import BF16
from onednn_ops.base.sizes import Dim, Scope, Size, Terms, simplest

_VALUES = (bool, int, float, complex, str, bytes, range, slice, np.number, np.bool_, np.dtype)
_RELATIONS = {"zero": "==", "nonzero": "!=", "nonnegative": ">="}
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Check = Callable[[object, Args, Kwargs], list[Any] | None]


def is_value(x: object) -> bool:
    return x is None or issubclass(type(x), _VALUES) or type(x) is BF16.type


def same(a: Any, b: Any) -> bool:
    """Unlike ==, this tells 0.0 from -0.0 and 1 from True, and finds NaN equal to itself."""
    if type(a) is type(b) and type(a) in (list, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if type(a) is not type(b) or not is_value(a):
        return a is b
    return bool(a == b and (a or repr(a) == repr(b))) or (a != a and b != b)


class Guard:
    """Its parameters are the function, `args` and `kwargs`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, object] = {"same": same, "ndarray": np.ndarray, "array": np.array}
        self.scope = Scope()
        self.symbols: dict[Size, str] = {}  # the sizes and integers that change, with their code

    def constant(self, value: object) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def variable(self, code: str) -> str:
        self.lines.append(f"{(name := f'v{len(self.lines)}')} = {code}")
        return name

    def require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return")

    def require_same(self, code: str, value: object) -> None:
        self.require(f"{code} is {(name := self.constant(value))} or same({code}, {name})")

    def symbol(self, size: Dim, code: str) -> Dim:
        """Note where each call has one of the scope's symbols, unless it is a plain number."""
        if not isinstance(size, Size):
            self.require(f"{code} == {size}")
            return size
        self.symbols[size] = self.variable(code)
        self.require(f"{size.low} <= {self.symbols[size]} <= {size.high}")
        return size

    def code_of(self, n: Dim) -> str:
        return self._sum(m.terms) if isinstance(m := simplest(n), Size) else str(m)

    def _sum(self, terms: Terms) -> str:
        products = ("*".join([str(c), *map(self._atom, monomial)]) for monomial, c in terms)
        return f"({' + '.join(products) or 0})"

    def _atom(self, number: int) -> str:
        atom = self.scope.atoms[number]
        if atom.kind == "symbol":
            return next(code for n, code in self.symbols.items() if n.terms[0][0] == (number,))
        a, b = map(self._sum, atom.operands)
        return f"({a} // {b})" if atom.kind == "divide" else f"max({a}, {b})"

    def compile(self, wanted: list[str]) -> Check:
        """The function, which gives the `wanted` expressions, or None after a change."""
        for relation, terms in self.scope.guards:
            self.require(f"{self._sum(terms)} {_RELATIONS[relation]} 0")
        body = "\n  ".join([*self.lines, f"return [{', '.join(wanted)}]"])
        gone = "(LookupError, AttributeError, ValueError, ArithmeticError)"
        scope: dict[str, Any] = dict(self.constants)
        exec(f"def guard(f, args, kwargs):\n try:\n  {body}\n except {gone}: return", scope)
        return scope.pop("guard")
