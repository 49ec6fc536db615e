"""Chooses a backend for an operator and lowers it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from onednn_ops.backends import primitive
from onednn_ops.backends.plan import Builder
from onednn_ops.backends.tensor import Tensor
from onednn_ops.base.dtypes import BF16, BOOL
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Spec, arithmetic_dtype

if TYPE_CHECKING:
    from onednn_ops.core.op import Op


class Choice(NamedTuple):
    backend: str
    kernel: str
    reason: str  # why the routes before it were declined


def require_kernel_dtypes(op: Op, result: Spec, operands: Sequence[Spec | None]) -> None:
    if not result.size or not all(spec.size for spec in operands if spec):
        raise Refusal("an array is empty")
    if op.moves:
        return
    if result.dtype not in (*op.arithmetic, BF16, BOOL):
        raise Refusal(f"the result is {result.dtype}, not fp32 or bf16")
    kinds = {spec.dtype.kind for spec in operands if spec}
    if kinds - set("biufV") or arithmetic_dtype(operands) not in op.arithmetic:
        raise Refusal("the arithmetic is not in fp32 or bf16")


def lower(
    op: Op,
    b: Builder,
    device: str,
    result: Spec,
    tensors: Sequence[Any],
    attrs: dict[str, Any],
    planned: bool = False,
) -> tuple[Tensor | None, Choice]:
    """Add the op's steps to the builder. The tensor is None if NumPy is to do the work.

    Inside a `planned` program a kernel beats an equally fast NumPy, which needs Python and a copy.
    """
    if device == "numpy":
        return None, Choice("numpy", "reference", "")
    try:
        if not op.native and not op.onednn:
            raise Refusal(f"{op.name} has no kernel")
        require_kernel_dtypes(op, result, tensors)
    except Refusal as refusal:
        return None, Choice("numpy", "reference", str(refusal))
    reasons = []
    preferred = op.auto(*tensors, **attrs) if callable(op.auto) else op.auto
    for backend in preferred if device == "auto" else (device,):
        if backend == "numpy":
            if planned:
                continue
            reasons.append("NumPy is at least as fast here")
            break
        first = len(b.steps)
        try:
            if backend == "onednn":
                primitive.require_library()
            if getattr(op, backend) is None:
                raise Refusal(f"{op.name} has no {backend} route")
            tensor = b.attempt(getattr(op, backend), b, result, *tensors, **attrs)
            return tensor, Choice(backend, b.kernel_name(first), "; ".join(reasons))
        except Refusal as refusal:
            reasons.append(str(refusal))
    return None, Choice("numpy", "reference", "; ".join(reasons))
