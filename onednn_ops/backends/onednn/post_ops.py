"""Ends a primitive with as many post-ops as it was seen to get right."""

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from itertools import takewhile

from onednn_ops.backends import native
from onednn_ops.backends.onednn import probes
from onednn_ops.backends.onednn.functions import PostOp, Spelling
from onednn_ops.backends.onednn.steps import Call
from onednn_ops.base.dtypes import DType
from onednn_ops.base.errors import Refusal
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


def emit_fused(b: Builder, call: Call, post_ops: Sequence[PostOp]) -> int:
    """Returns how many of the first post-ops the primitive took."""
    src, kind, accepts = call.operands["SRC"], call.kind, call.accepts
    assert isinstance(src, Tensor)
    dtype, mixed = src.dtype, any(each.operand for each in post_ops)
    functions = [each.function for each in post_ops]

    def spell(name: str) -> list[Spelling | None]:
        found = (probes.spelling_for(kind, dtype, name, each, mixed) for each in functions)
        return [*takewhile(bool, found)]

    spellings = spell(call.offer(b).name) if post_ops else []
    # Sizes at which another choice would be made get a plan of their own, for the same bits.
    fused = call._replace(accepts=lambda name: accepts(name) and spell(name) == spellings)
    for spelling, (_, operand) in zip(spellings, post_ops, strict=False):
        assert spelling
        fused = probes.appended(fused, spelling, operand)
    with suppress(Refusal):
        b.attempt(fused.emit, b)
        return len(spellings)
    call.emit(b)
    return 0


def finished(b: Builder, y: Tensor, post_ops: Sequence[PostOp], dtype: DType) -> Tensor:
    """The post-ops that a primitive did not take, and its rounding, in one pass over its result."""
    term = reduce(lambda term, each: each.formula(term), post_ops, y)  # type: ignore[arg-type, return-value]
    if post_ops and dtype == y.dtype:
        return native.evaluate_into(b, y, term)
    return native.convert(b, term, y.shape, dtype)
