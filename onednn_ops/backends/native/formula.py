"""Elementwise formulas, and their translation for the register machines of map.h and integers.h."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable

from onednn_ops.base.errors import Refusal
from onednn_ops.runtime.extension import lib
from onednn_ops.runtime.tensor import Tensor


class Formula:
    """An opcode applied to formulas, tensors and floats. A comparison gives 1 or 0."""

    __slots__ = ("name", "operands")

    def __init__(self, name: str, *operands: Term) -> None:
        self.name, self.operands = name, operands


Term = Formula | Tensor | float
# The same operation with its operands the other way round.
SWAPPED = {"add": "add", "multiply": "multiply", "subtract": "deduct"}


def opcode(name: str) -> int:
    return getattr(lib, f"OP_{name.upper()}")


def select(condition: Term, yes: Term, no: Term) -> Formula:
    return Formula("select", condition, yes, no)


def less(a: Term, b: Term) -> Formula:
    return Formula("less", a, b)


def times(a: Term, b: Term) -> Formula:
    return Formula("multiply", a, b)


def clamp(x: Term, low: Term, high: Term) -> Formula:
    return Formula("minimum", Formula("maximum", x, low), high)


def keep_nan(source: Term, result: Term) -> Formula:
    """`result`, but NaN wherever `source` is: the guard for primitives that drop NaN."""
    return select(Formula("equal", source, source), result, source)


def _key(term: Term) -> Hashable:
    """A float goes by its repr, which tells -0.0 from 0.0."""
    return term if isinstance(term, Formula | Tensor) else repr(term)


def _in_order(term: Term, found: dict[Hashable, Term]) -> dict[Hashable, Term]:
    """Add each distinct term by its key, after its operands."""
    if (key := _key(term)) not in found:
        for operand in term.operands if isinstance(term, Formula) else ():
            _in_order(operand, found)
        found[key] = term
    return found


def _paired(term: Term) -> Term:
    """Join an operation with its only reader, wherever one opcode does both."""
    formulas = [item for item in _in_order(term, {}) if isinstance(item, Formula)]
    readers = Counter(operand for formula in formulas for operand in formula.operands)
    joined: dict[Term, Term] = {}
    for formula in formulas:
        name, operands = formula.name, formula.operands
        for outer, i in (name, 0), (SWAPPED.get(name), 1):
            inner = operands[i] if len(operands) == 2 else None
            if isinstance(inner, Formula) and readers[inner] == 1:
                pair = f"{inner.name}_{outer}"
                if inner.name in SWAPPED and hasattr(lib, f"OP_{pair.upper()}"):  # not less_equal
                    name, operands = pair, (*inner.operands, operands[1 - i])
                    break
        joined[formula] = Formula(name, *(joined.get(operand, operand) for operand in operands))
    return joined.get(term, term)


def assemble(term: Term) -> tuple[list[Tensor], dict[str, object]]:
    """The inputs, and the program as `map_options`."""
    terms = _in_order(term := _paired(term), {})
    inputs = [item for item in terms.values() if isinstance(item, Tensor)]
    formulas = [item for item in terms.values() if isinstance(item, Formula)]
    constants = {key: item for key, item in terms.items() if isinstance(key, str)}
    last_use = {operand: formula for formula in formulas for operand in formula.operands}
    register: dict[Hashable, int] = {item: i for i, item in enumerate([*inputs, *constants])}
    code: list[tuple[object, ...]]
    code = [(lib.OP_FILL, register[name], 0, 0, 0, value) for name, value in constants.items()]
    free = list(range(lib.REGISTERS - 1, len(register) - 1, -1))
    if len(inputs) >= lib.MAX_OPERANDS or len(code) + len(formulas) > lib.MAX_CODE:
        raise Refusal("the formula is too long for one pass")
    for formula in formulas:
        sources = [register[_key(operand)] for operand in formula.operands]
        for operand in dict.fromkeys(o for o in formula.operands if isinstance(o, Formula)):
            if last_use[operand] is formula:
                free.append(register[operand])
        if not free:
            raise Refusal("the formula needs too many registers for one pass")
        register[formula] = free.pop()
        code.append((opcode(formula.name), register[formula], *(sources * 3)[:3], 0.0))
    counts = {"constants": len(constants), "length": len(code)}
    return inputs, {**counts, "result": register[_key(term)], "code": code}
