"""Finds out, once, what oneDNN makes of special values on this CPU and in this version.

Each implementation applies post-ops with code of its own, so a post-op counts as right only on one
that was seen to get it right. To see that, a small problem of zeros has the values as its bias.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache

import numpy as np

from onednn_ops.backends.onednn.functions import OTHERS, VALUES, Function, Spelling
from onednn_ops.backends.onednn.memory import Memory, memory
from onednn_ops.backends.onednn.primitive import Appended
from onednn_ops.backends.onednn.steps import Call, Relaid
from onednn_ops.base.dtypes import F32, Array, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Ints
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.plan import Plan
from onednn_ops.runtime.tensor import Tensor, constant

INFERENCE = "forward_inference"
# A problem's result has a row for each of OTHERS, and this many of the values in each.
ROWS, COLUMNS = len(OTHERS), 256
Problem = Callable[[Builder, DType, Tensor], Call]  # given the values, as a vector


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
        operands = {"SRC": src, "BIAS": bias, "DST": dst}
        args = memory(src), wanted, memory(bias), memory(dst)
        return Call("matmul", args, {**operands, "WEIGHTS": Relaid(w) if relaid else w})

    return problem


def _convolution(groups: int, inputs: int, side: int) -> Problem:
    def problem(b: Builder, dtype: DType, values: Tensor) -> Call:
        src = _zeros((1, side, ROWS + side - 1, groups * inputs), dtype).permute((0, 3, 1, 2))
        w = _zeros((groups,) * (groups > 1) + (COLUMNS // groups, inputs, side, side), dtype)
        dst = b.empty((1, COLUMNS, 1, ROWS), F32, (0, 2, 3, 1))
        memories = memory(src), Memory(w.shape, dtype, None), memory(values), memory(dst)
        args = INFERENCE, "convolution_direct", *memories, (1, 1), *[(0, 0)] * 3
        operands = {"SRC": src, "BIAS": values, "DST": dst}
        return Call("convolution_forward", args, {**operands, "WEIGHTS": Relaid(w)})

    return problem


PROBLEMS: dict[str, list[Problem]] = {
    "binary": [_binary],
    "matmul": [_product(64, True), _product(64, False)],
    "convolution_forward": [
        _convolution(*shape)
        for shape in [(1, 32, 1), (1, 32, 3), (1, 3, 3), (256, 1, 3), (8, 32, 3), (128, 2, 3)]
    ],
}


def appended(call: Call, spelling: Spelling, operand: Tensor | None = None) -> Call:
    added: list[Appended]
    if isinstance(spelling, str):
        assert operand
        call = call._replace(operands={**call.operands, len(call.post_ops): operand})
        added = [("binary", spelling, memory(operand))]
    else:
        added = [("eltwise", *each) for each in spelling]
    return call._replace(post_ops=(*call.post_ops, *added))


def _outcomes(
    kind: str, dtype: DType, name: str, spelling: Spelling, mixed: bool
) -> Iterator[Array]:
    """The results for `VALUES` of each problem that gets that implementation."""
    for problem in PROBLEMS.get(kind, ()):
        b = Builder()
        call = problem(b, dtype, b.input((COLUMNS,), F32, (1,)))
        dst = call.operands["DST"]
        assert isinstance(dst, Tensor)
        zeros, others = (
            constant(np.repeat(column, COLUMNS)).view(dst.shape, dst.strides)
            for column in (np.zeros_like(OTHERS), OTHERS)
        )
        call = appended(appended(call, "add", zeros) if mixed else call, spelling, others)
        with suppress(Refusal):
            call._replace(accepts=name.__eq__).emit(b)
            plan, pieces = Plan(b, [dst.dense_as(ROWS, COLUMNS)]), VALUES.reshape(-1, COLUMNS)
            found = np.empty((len(pieces), ROWS, COLUMNS), F32)
            for piece, out in zip(pieces, found, strict=True):
                plan.run(piece, out)
            yield np.concatenate(found, axis=1)


@lru_cache(maxsize=512)
def spelling_for(
    kind: str, dtype: DType, name: str, function: Function, mixed: bool
) -> Spelling | None:
    """The first that the implementation gets right. `mixed` is whether any post-op is binary."""
    # Zeros are added to the values, which loses the sign of -0; and bf16 units flush denormals.
    judged = ~(abs(VALUES) < 2.0**-126) | ((VALUES == 0) & ~np.signbit(VALUES))
    for spelling in function.spellings:
        found = next(_outcomes(kind, dtype, name, spelling, mixed), None)
        if found is not None and function.is_right(found)[:, judged].all():
            return spelling
    return None


def eltwise_call(spelling: Spelling, src: Tensor, dst: Tensor) -> Call:
    algorithm, alpha, beta = spelling[0]
    args = INFERENCE, f"eltwise_{algorithm}", memory(src), memory(dst), alpha, beta
    return Call("eltwise_forward", args, {"SRC": src, "DST": dst})


@lru_cache(maxsize=256)
def sound_range(function: Function) -> tuple[float, float] | None:
    """The bounds between which the eltwise primitive is right; None if it is for NaN too."""
    b = Builder()
    dst = b.empty(VALUES.shape, F32)
    eltwise_call(function.spellings[0], b.array(VALUES), dst).emit(b)
    Plan(b, [dst]).run(VALUES, found := np.empty_like(VALUES))
    right = function.is_right(found, forced=True)
    if right.all():
        return None
    wrong, one = np.flatnonzero(~right | np.isnan(VALUES)), np.searchsorted(VALUES, 1)
    first, last = wrong[wrong <= one].max(initial=-1) + 1, wrong[wrong >= one].min() - 1
    low, high = VALUES[[first, last]].tolist()
    # Errors that come and go were only sampled, and they grow towards the ends.
    return low * (0.75 if low < 0 else 1.5), high * 0.75
