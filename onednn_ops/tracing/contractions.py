"""dot, tensordot and two-operand einsum, as one matrix product between views."""

import math
from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import as_integers
from onednn_ops.ops.matmul import MATMUL
from onednn_ops.ops.views import PERMUTE, RESHAPE


def _contract(
    a: Any, b: Any, left: Sequence[Any], right: Sequence[Any], result: Sequence[Any]
) -> Any:
    """Each axis has a label; labels that the result lacks are summed over."""
    sizes = dict(zip(left, a.shape, strict=True))
    if any(sizes.setdefault(label, n) != n for label, n in zip(right, b.shape, strict=True)):
        raise Refusal("axes with one label differ in length")
    batch = [label for label in result if label in left and label in right]
    rows = [label for label in result if label not in right]
    columns = [label for label in result if label not in left]
    inner = [label for label in left if label not in result]
    if {*left} != {*batch, *rows, *inner} or {*right} != {*batch, *inner, *columns}:
        raise Refusal("an axis is summed in one operand alone")

    def matrices(x: Any, labels: Sequence[Any], *groups: list[Any]) -> Any:
        moved = PERMUTE(x, axes=tuple(labels.index(i) for g in (batch, *groups) for i in g))
        merged = (math.prod(sizes[label] for label in group) for group in groups)
        return RESHAPE(moved, shape=(*(sizes[label] for label in batch), *merged))

    product = MATMUL(matrices(a, left, rows, inner), matrices(b, right, inner, columns))
    labels = batch + rows + columns
    product = RESHAPE(product, shape=tuple(sizes[label] for label in labels))
    return PERMUTE(product, axes=tuple(map(labels.index, result)))


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    if isinstance(axes, int):
        axes = range(-axes, 0), range(axes)
    pair = zip(axes, (a, b), strict=True)
    try:
        first, second = (
            normalize_axis_tuple(as_integers("tensordot", "axes", i), x.ndim) for i, x in pair
        )
        shared = dict(zip(second, first, strict=True))
    except ValueError as error:
        raise Refusal("axes that only NumPy can judge") from error
    left, right = list(range(a.ndim)), [shared.get(i, a.ndim + i) for i in range(b.ndim)]
    return _contract(a, b, left, right, [label for label in left + right if label not in first])


def dot(a: Any, b: Any) -> Any:
    if not getattr(a, "ndim", 0) or not getattr(b, "ndim", 0):
        raise Refusal("a dot product with a number")
    return MATMUL(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


def einsum(subscripts: str, a: Any, b: Any, *, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise Refusal("subscripts as lists")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != 2 or not all(
        t.replace("...", "a", 1).isalpha() or not t for t in [*terms, output]
    ):
        raise Refusal("subscripts that only NumPy can judge")

    def labels(term: str, hidden: int) -> list[Any]:
        before, dots, after = term.partition("...")
        return [*before, *(range(-hidden, 0) if dots else ()), *after]

    hidden = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, (a, b), strict=True)]
    left, right = map(labels, terms, hidden)
    once = sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1)
    result = labels(output if arrow else "..." + "".join(once), max(hidden))
    repeats = any(len({*group}) < len(group) for group in (left, right, result))
    dropped = max(hidden) > 0 and -1 not in result
    if (
        repeats
        or dropped
        or (len(left), len(right)) != (a.ndim, b.ndim)
        or {*result} - {*left, *right}
    ):
        raise Refusal("a diagonal, or subscripts that do not fit the operands")
    return _contract(a, b, left, right, result)
