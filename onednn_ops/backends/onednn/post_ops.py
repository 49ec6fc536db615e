"""Ends a primitive with as many post-ops as it was seen to get right, or to own up about."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from onednn_ops.backends import native
from onednn_ops.backends.native.formula import Term
from onednn_ops.backends.onednn import probes
from onednn_ops.backends.onednn.functions import PostOp
from onednn_ops.backends.onednn.probes import Verdict
from onednn_ops.backends.onednn.steps import Call
from onednn_ops.base.dtypes import DType
from onednn_ops.base.errors import Refusal
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


def emit_fused(b: Builder, call: Call, post_ops: Sequence[PostOp]) -> int:
    """Returns how many of the first post-ops were taken. The result must not be over an operand."""
    src, dst, kind, accepts = call.operands["SRC"], call.operands["DST"], call.kind, call.accepts
    assert isinstance(src, Tensor) and isinstance(dst, Tensor)
    dtype, mixed = src.dtype, any(each.operand for each in post_ops)
    functions = [each.function for each in post_ops]

    def judge(name: str) -> list[Verdict]:
        found = (probes.verdict(kind, dtype, name, each, mixed) for each in functions)
        return [*takewhile(lambda verdict: verdict is not Verdict.WRONG, found)]

    def fuse() -> int:
        verdicts = judge(call.offer(b).name)
        taken = post_ops[: len(verdicts)]
        # Sizes at which another choice would be made get a plan of their own, for the same bits.
        steady = call._replace(accepts=lambda name: accepts(name) and judge(name) == verdicts)
        probes.ended(steady, taken).emit(b)
        if Verdict.ALARMS in verdicts:
            with b.if_alarmed():
                call.emit(b)
                finished(b, dst, taken, dst.dtype)
        return len(taken)

    with suppress(Refusal):
        if post_ops:
            return b.attempt(fuse)
    call.emit(b)
    return 0


def finished(b: Builder, y: Tensor, post_ops: Sequence[PostOp], dtype: DType) -> Tensor:
    """The post-ops that a primitive did not take, and its rounding, in one pass over its result."""
    term: Term = y
    for each in post_ops:
        term = each.formula(term)
    if post_ops and dtype == y.dtype:
        return native.evaluate_into(b, y, term)
    return native.convert(b, term, y.shape, dtype)
