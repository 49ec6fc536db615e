"""Einsum, as sums and products of two operands at a time. Diagonals are left to NumPy."""

from string import ascii_letters

import numpy as np

from onednn_ops.base.dtypes import F32, Array
from onednn_ops.base.errors import Refusal
from onednn_ops.numpy_rules import products
from onednn_ops.onnx.converters.registry import cast, converter, reshape
from onednn_ops.ops.reductions import SUM
from onednn_ops.ops.views import PERMUTE

Labelled = tuple[Array, str]  # with a letter for each axis


def _spelled_out(equation: str, operands: tuple[Array, ...]) -> tuple[list[Labelled], str]:
    """With letters in place of ellipses, and the result's letters."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if len(terms := inputs.split(",")) != len(operands):
        raise Refusal("the terms do not match the operands")
    hidden = [x.ndim - len(t.replace("...", "")) for x, t in zip(operands, terms, strict=True)]
    spare = "".join(c for c in ascii_letters if c not in equation)[: max(*hidden, 0)]
    once = "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    result = (output if arrow else "..." + once).replace("...", spare, 1)
    terms = [
        t.replace("...", spare[len(spare) - n :], 1) for t, n in zip(terms, hidden, strict=True)
    ]
    distinct = all(len({*t} & {*ascii_letters}) == len(t) for t in (*terms, result))
    fitting = [*map(len, terms)] == [x.ndim for x in operands]
    if not (distinct and fitting and {*spare} <= {*result} <= {*"".join(terms)}):
        raise Refusal("a diagonal, or subscripts that do not fit the operands")
    return [*zip(operands, terms, strict=True)], result


def _unbroadcast(operands: list[Labelled]) -> list[Labelled]:
    """Without the axes of length 1 that meet longer ones."""
    longer = {c for x, labels in operands for c, n in zip(labels, x.shape, strict=True) if n != 1}
    found = []
    for x, labels in operands:
        kept = {c: n for c, n in zip(labels, x.shape, strict=True) if n != 1 or c not in longer}
        found.append((x if len(kept) == x.ndim else reshape(x, *kept.values()), "".join(kept)))
    return found


def _summed(x: Array, labels: str, needed: str) -> Labelled:
    if axes := tuple(axis for axis, c in enumerate(labels) if c not in needed):
        x = cast(SUM(x, axis=axes, keepdims=False), x.dtype)
    return x, "".join(c for c in labels if c in needed)


def _contracted(operands: list[Labelled], result: str) -> Array:
    while len(operands) > 1:
        # The pair that shares most letters goes first, which avoids needless outer products.
        partner = max(
            range(1, len(operands)), key=lambda i: len({*operands[0][1]} & {*operands[i][1]})
        )
        (b, right), (a, left) = operands.pop(partner), operands.pop(0)
        needed = result + "".join(labels for _, labels in operands)
        (a, left), (b, right) = _summed(a, left, needed + right), _summed(b, right, needed + left)
        labels = "".join(c for c in dict.fromkeys(needed) if c in left + right)
        operands.insert(0, (products.einsum(f"{left},{right}->{labels}", a, b), labels))
    x, labels = _summed(*operands[0], result)
    return x if labels == result else PERMUTE(x, axes=tuple(map(labels.index, result)))


@converter("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    try:
        labelled, result = _spelled_out(equation, operands)
        return _contracted(_unbroadcast(labelled), result)
    except Refusal:
        arrays = [np.asarray(x) for x in operands]
    wide = (x.astype(F32) if x.dtype.kind == "V" else x for x in arrays)
    return np.asarray(np.einsum(equation, *wide, optimize=len(arrays) > 1), arrays[0].dtype)
