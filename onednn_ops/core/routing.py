"""Chooses a backend for an operator and lowers it."""

from collections.abc import Sequence
from typing import NamedTuple

from onednn_ops.backends.native.formula import Fused
from onednn_ops.backends.onednn import primitive
from onednn_ops.base.dtypes import BF16, BOOL, F32, DType, widened
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import at_most
from onednn_ops.base.spec import Spec, all_integers, arithmetic_dtype
from onednn_ops.core import table
from onednn_ops.core.op import Attrs, Op
from onednn_ops.runtime import extension
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


class Choice(NamedTuple):
    backend: str
    kernel: str
    reason: str  # why the routes before it were declined, and what else there is to say


def working_dtype(result: Spec, operands: Sequence[Spec | None]) -> DType:
    """The dtype in which an elementwise op is computed."""
    if any(spec and spec.dtype.kind not in "biufcV" for spec in (result, *operands)):
        raise Refusal("the operands are not numbers")
    try:
        common = arithmetic_dtype(operands)
    except TypeError:
        raise Refusal("the operands are not numbers") from None
    if result.dtype == BOOL and common.kind == "f" and all_integers(*operands):
        raise Refusal(f"{common} does not hold the integers that are compared")
    return common if result.dtype == BOOL or common.kind == "c" else widened(result.dtype)


def _computes_in(dtypes: Sequence[DType], result: Spec, operands: Sequence[Spec | None]) -> bool:
    return (
        result.dtype in (*dtypes, BF16, BOOL)
        and all(spec.dtype.kind in "biufV" for spec in operands if spec)
        and arithmetic_dtype(operands) in dtypes
    )


def computes_in_fp32(result: Spec, operands: Sequence[Spec | None]) -> bool:
    return _computes_in((F32,), result, operands)


def _require(
    op: Op, dtypes: Sequence[DType] | None, result: Spec, operands: Sequence[Spec | None]
) -> None:
    if not result.size or not (op.moves or all(spec.size for spec in operands if spec)):
        raise Refusal("an array is empty")
    if not (op.moves or dtypes is None or _computes_in(dtypes, result, op.numbers(operands))):
        raise Refusal(f"the arithmetic is not in fp32 or bf16, and the result is {result.dtype}")


def row_of(
    op: Op, b: Builder, result: Spec, operands: Sequence[Spec | None], attrs: Attrs
) -> table.Row:
    if op.moves or op.others_from is None or _computes_in((F32,), result, operands):
        return op.auto(b, *operands, **attrs) if callable(op.auto) else op.auto
    large = any(at_most(op.others_from, spec.size) for spec in (result, *operands) if spec)
    # A loop that waits for memory gains only from more cores, and a costly one from vectors too.
    gains = b.threads > 1 or (op.others_from < table.STREAMED and extension.ISA != "portable")
    return table.FORMULAS if large and gains else table.NUMPY_FIRST


def lower(
    op: Op,
    b: Builder,
    device: str,
    results: tuple[Spec, ...],
    tensors: Sequence[Tensor | Fused | None],
    attrs: Attrs,
    planned: bool = False,
    declared: Sequence[Spec] = (),
) -> tuple[tuple[Tensor, ...], Choice]:
    """Add the op's steps to the builder. There are no tensors if NumPy is to do the work.

    Inside a `planned` program a kernel beats an equally fast NumPy, which needs Python. There the
    first result and the operands may be `declared` wider than they are stored.
    """
    result, operands = (declared[0], declared[1:]) if declared else (results[0], tensors)
    if device == "numpy":
        return (), Choice("numpy", "reference", "")
    try:
        if not op.native and not op.onednn:
            raise Refusal(f"{op.name} has no kernel")
        _require(op, op.arithmetic, result, operands)
    except Refusal as refusal:
        return (), Choice("numpy", "reference", str(refusal))
    reasons = []
    backends, b.only_fast = [device], device == "auto"
    if device == "auto":
        listed = row_of(op, b, results[0], tensors, attrs).backends(planned)
        backends = [name for name in listed if name == "numpy" or getattr(op, name)]
    for backend in backends:
        if backend == "numpy":
            reasons.append("NumPy is at least as fast here")
            break
        first, remarks = len(b.steps), len(b.remarks)
        try:
            if backend == "onednn":
                primitive.require_library()
                _require(op, op.onednn_arithmetic, result, operands)
            lowering = op.onednn if backend == "onednn" else op.native
            if lowering is None:
                raise Refusal(f"{op.name} has no {backend} route")
            wanted = results if op.results > 1 else results[0]
            made = b.attempt(lowering, b, wanted, *tensors, **attrs)
            choice = Choice(backend, b.kernel_name(first), "; ".join(reasons + b.remarks[remarks:]))
            return made if isinstance(made, tuple) else (made,), choice
        except Refusal as refusal:
            reasons.append(str(refusal))
    return (), Choice("numpy", "reference", "; ".join(reasons))
