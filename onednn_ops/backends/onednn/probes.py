"""Finds out, once, what oneDNN makes of special values on this CPU and in this version.

Each implementation applies post-ops with code of its own, so a post-op counts as right only on one
that was seen to get it right. To see that, a small problem of zeros has the values as its bias.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache, partial

import numpy as np

from onednn_ops.backends import native
from onednn_ops.backends.native.formula import Formula
from onednn_ops.backends.onednn.functions import OTHERS, VALUES, Function, PostOp
from onednn_ops.backends.onednn.memory import Memory, memory
from onednn_ops.backends.onednn.steps import Call, Operands, Relaid
from onednn_ops.base.dtypes import F32, Array, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Ints
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.plan import Plan
from onednn_ops.runtime.tensor import Tensor, constant

INFERENCE = "forward_inference"
# AVX2's 1x1 convolution takes this at every size. Left to choose, it changes with the size.
STEADY_FILTERS = "OIhw8i8o"
# A problem's result has a row for each of OTHERS, and this many of the values in each.
ROWS, COLUMNS = len(OTHERS), 256
Problem = Callable[[Builder, DType, Tensor], Call]  # given the values, as a vector
_ADD = Function(partial(Formula, "add"), "add")


def _zeros(shape: Ints, dtype: DType) -> Tensor:
    return constant(np.zeros(shape, dtype))


def _binary(b: Builder, dtype: DType, values: Tensor) -> Call:
    src, row = constant(np.ones((ROWS, COLUMNS), F32)), values.dense_as(1, COLUMNS)
    dst = b.empty(src.shape, F32)
    args = "binary_mul", memory(src), memory(row), memory(dst)
    return Call("binary", args, {"SRC": src, "SRC_1": row, "DST": dst})


def _product(depth: int, relaid: bool) -> Problem:
    def problem(b: Builder, dtype: DType, values: Tensor) -> Call:
        src, w = _zeros((ROWS, depth), dtype), _zeros((depth, COLUMNS), dtype)
        bias, dst = values.dense_as(1, COLUMNS), b.empty((ROWS, COLUMNS), F32)
        wanted = Memory(w.shape, dtype, None) if relaid else memory(w)
        args, weights = (memory(src), wanted, memory(bias), memory(dst)), Relaid(w) if relaid else w
        return Call("matmul", args, {"SRC": src, "WEIGHTS": weights, "BIAS": bias, "DST": dst})

    return problem


def _convolution(groups: int, inputs: int, side: int, *tag: str) -> Problem:
    def problem(b: Builder, dtype: DType, values: Tensor) -> Call:
        src = _zeros((1, side, ROWS + side - 1, groups * inputs), dtype).permute((0, 3, 1, 2))
        w = _zeros((groups,) * (groups > 1) + (COLUMNS // groups, inputs, side, side), dtype)
        dst = b.empty((1, COLUMNS, 1, ROWS), F32, (0, 2, 3, 1))
        memories = memory(src), Memory(w.shape, dtype, None, *tag), memory(values), memory(dst)
        args = INFERENCE, "convolution_direct", *memories, (1, 1), *[(0, 0)] * 3
        operands: Operands = {"SRC": src, "WEIGHTS": Relaid(w), "BIAS": values, "DST": dst}
        return Call("convolution_forward", args, operands)

    return problem


PROBLEMS: dict[str, list[Problem]] = {
    "binary": [_binary],
    "matmul": [_product(64, True), _product(64, False)],
    "convolution_forward": [
        *(_convolution(1, inputs, side) for inputs, side in [(32, 1), (32, 3), (3, 3)]),
        *(_convolution(groups, inputs, 3) for groups, inputs in [(256, 1), (8, 32), (128, 2)]),
        _convolution(1, 32, 1, STEADY_FILTERS),
    ],
}


class Verdict(Enum):
    RIGHT = auto()
    # It is wrong for a few special values, and the CPU flags each of those as an invalid operation.
    ALARMS = auto()
    WRONG = auto()


def ended(call: Call, post_ops: Sequence[PostOp]) -> Call:
    operands: Operands = {i: each.operand for i, each in enumerate(post_ops)}
    appended = tuple(
        ("binary", function.spelling, call.describe(operand))
        if operand
        else ("eltwise", *(function.spelling or ()))
        for function, operand in post_ops
    )
    return call._replace(operands={**call.operands, **operands}, post_ops=appended)


def eltwise_call(function: Function, src: Tensor, dst: Tensor) -> Call:
    assert isinstance(function.spelling, tuple)
    algorithm, alpha, beta = function.spelling
    args = INFERENCE, f"eltwise_{algorithm}", memory(src), memory(dst), alpha, beta
    return Call("eltwise_forward", args, {"SRC": src, "DST": dst})


class _Trial:
    """Runs a call on `COLUMNS` values at a time. They are the builder's only input."""

    def __init__(self, b: Builder, call: Call) -> None:
        dst, alarm = call.operands["DST"], b.empty((), F32)
        assert isinstance(dst, Tensor)
        native.evaluate_into(b, alarm, 0.0)
        call.emit(b)
        with b.if_alarmed():
            native.evaluate_into(b, alarm, 1.0)
        self._shape = dst.size // COLUMNS, COLUMNS
        self._plan = Plan(b, [dst.dense_as(*self._shape), alarm])

    def _run(self, values: Array) -> tuple[Array, bool]:
        self._plan.run(values, found := np.empty(self._shape, F32), alarm := np.empty((), F32))
        return found, bool(alarm)

    def results(self) -> Array:
        return np.concatenate([self._run(piece)[0] for piece in VALUES.reshape(-1, COLUMNS)], 1)

    def verdict(self, right: Array) -> Verdict:
        """`right` tells which of the values gave the right results."""
        if right.all():
            return Verdict.RIGHT
        wrong, lone = VALUES[~right], np.arange(COLUMNS) == COLUMNS // 3
        seen = len(wrong) <= 8 and all(self._run(np.where(lone, x, F32.type(1)))[1] for x in wrong)
        return Verdict.ALARMS if seen else Verdict.WRONG


@lru_cache(maxsize=512)
def verdict(kind: str, dtype: DType, name: str, function: Function, mixed: bool) -> Verdict:
    """On a post-op of the implementation with that name. `mixed` is whether any is binary."""
    for problem in PROBLEMS.get(kind, ()) if function.spelling else ():
        b = Builder()
        call = problem(b, dtype, b.input((COLUMNS,), F32, (1,)))
        dst = call.operands["DST"]
        assert isinstance(dst, Tensor)
        zeros, others = (
            constant(np.repeat(column, COLUMNS)).view(dst.shape, dst.strides)
            for column in (np.zeros_like(OTHERS), OTHERS)
        )
        own = PostOp(function, others if isinstance(function.spelling, str) else None)
        call = ended(call, [PostOp(_ADD, zeros), own] if mixed else [own])
        with suppress(Refusal):
            trial = _Trial(b, call._replace(accepts=name.__eq__))
            right = function.is_right(trial.results()).all(axis=0)
            # Zeros are added to the values, which loses the sign of -0.
            return trial.verdict(right | ((VALUES == 0) & np.signbit(VALUES)))
    return Verdict.WRONG


@lru_cache(maxsize=256)
def alone(function: Function) -> tuple[Verdict, tuple[float, float]]:
    """On the eltwise primitive; and the bounds between which that is right."""
    b = Builder()
    src = b.input((COLUMNS,), F32, (1,))
    trial = _Trial(b, eltwise_call(function, src, b.empty(src.shape, F32)))
    right = function.is_right(trial.results()[0], forced=True)
    wrong, one = np.flatnonzero(~right | np.isnan(VALUES)), np.searchsorted(VALUES, 1)
    first, last = wrong[wrong <= one].max(initial=-1) + 1, wrong[wrong >= one].min() - 1
    low, high = VALUES[[first, last]].tolist()
    # Errors that come and go were only sampled, and they grow towards the ends.
    return trial.verdict(right), (low * (0.75 if low < 0 else 1.5), high * 0.75)
