"""Products: dot, tensordot and two-operand einsum are one matrix product between views."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from onednn_ops.base.errors import Refusal
from onednn_ops.numpy_rules import payoffs
from onednn_ops.numpy_rules.rule import NEVER, Payoff, Rule, as_array, as_ints
from onednn_ops.ops.arithmetic import MULTIPLY
from onednn_ops.ops.cross import cross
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
    a, b = as_array(a), as_array(b)
    if not isinstance(axes, tuple | list):
        (count,) = as_ints(axes)
        axes = range(-count, 0), range(count)
    pair = zip(axes, (a, b), strict=True)
    try:
        first, second = (normalize_axis_tuple(as_ints(i), x.ndim) for i, x in pair)
        shared = dict(zip(second, first, strict=True))
    except ValueError as error:
        raise Refusal("axes that only NumPy can judge") from error
    left, right = list(range(a.ndim)), [shared.get(i, a.ndim + i) for i in range(b.ndim)]
    return _contract(a, b, left, right, [label for label in left + right if label not in first])


def dot(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if not a.ndim or not b.ndim:
        raise Refusal("a dot product with a number")
    return MATMUL(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


def einsum(subscripts: str, a: Any, b: Any, *, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise Refusal("subscripts as lists")
    a, b = as_array(a), as_array(b)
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
    misfit = (len(left), len(right)) != (a.ndim, b.ndim) or {*result} - {*left, *right}
    if repeats or dropped or misfit:
        raise Refusal("a diagonal, or subscripts that do not fit the operands")
    return _contract(a, b, left, right, result)


def _outer(a: Any, b: Any) -> Any:
    return MULTIPLY(RESHAPE(as_array(a), shape=(-1, 1)), RESHAPE(as_array(b), shape=(-1,)))


def _cross(a: Any, b: Any, *, axis: Any = None) -> Any:
    (axis,) = as_ints(-1 if axis is None else axis)
    if any(not -x.ndim <= axis < x.ndim or x.shape[axis] != 3 for x in map(as_array, (a, b))):
        raise Refusal("vectors whose length is not 3")
    return cross(a, b, axis)


# No size pays in fp32: after a plain `a @ b`, BLAS's threads spin, and halve the speed of ours.
# ml_dtypes would accumulate in bf16 at any size, but in `dot`.
Rule(np.matmul, MATMUL, total=True, payoff=Payoff(2, NEVER, payoffs.multiplied, bf16_in_numpy=0))
Rule(
    np.dot,
    dot,
    method=True,
    total=True,
    payoff=Payoff(2, NEVER, payoffs.multiplied, bf16_in_numpy=128),
)
Rule(
    np.tensordot,
    tensordot,
    total=True,
    payoff=Payoff(2, NEVER, payoffs.contracted, ("axes",), frozenset({"axes"}), bf16_in_numpy=0),
)
Rule(
    np.einsum,
    einsum,
    total=True,
    payoff=Payoff(
        3,
        1 << 17,
        payoffs.summed,
        names=(),
        options=frozenset({"optimize"}),
        dtypes=payoffs.FLOATS,
        promising=payoffs.much_to_sum,
        bf16_in_numpy=0,
    ),
)
Rule(np.outer, _outer, total=True)
Rule(
    np.cross,
    _cross,
    total=True,
    payoff=Payoff(
        2, 1 << 18, payoffs.crossed, (), frozenset({"axis"}), payoffs.FLOATS, bf16_in_numpy=0
    ),
)
