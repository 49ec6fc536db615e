"""Chooses a backend for an operator and lowers it."""

from collections.abc import Sequence
from typing import NamedTuple

from onednn_ops.backends.onednn import primitive
from onednn_ops.base.dtypes import BF16, BOOL
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Spec, all_integers, arithmetic_dtype
from onednn_ops.core.op import NUMPY_FIRST, Attrs, Op
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


class Choice(NamedTuple):
    backend: str
    kernel: str
    reason: str  # why the routes before it were declined, and what else there is to say


def require_float_arithmetic(op: Op, result: Spec, operands: Sequence[Spec | None]) -> None:
    """Refuse a call that is not one for the fp32 kernels, and so for `op.formula`."""
    if not result.size or not (op.moves or all(spec.size for spec in operands if spec)):
        raise Refusal("an array is empty")
    if op.moves:
        return
    if result.dtype not in (*op.arithmetic, BF16, BOOL):
        raise Refusal(f"the result is {result.dtype}, not fp32 or bf16")
    kinds = {spec.dtype.kind for spec in operands if spec}
    if kinds - set("biufV") or arithmetic_dtype(operands) not in op.arithmetic:
        raise Refusal("the arithmetic is not in fp32 or bf16")


def _is_integral(op: Op, result: Spec, operands: Sequence[Spec | None]) -> bool:
    specs = [result, *filter(None, operands)]
    return op.integral and all_integers(*specs) and all(spec.size for spec in specs)


def lower(
    op: Op,
    b: Builder,
    device: str,
    results: tuple[Spec, ...],
    tensors: Sequence[Tensor | None],
    attrs: Attrs,
    planned: bool = False,
) -> tuple[tuple[Tensor, ...], Choice]:
    """Add the op's steps to the builder. There are no tensors if NumPy is to do the work.

    Inside a `planned` program a kernel beats an equally fast NumPy, which needs Python and a copy.
    """
    if device == "numpy":
        return (), Choice("numpy", "reference", "")
    integral = _is_integral(op, results[0], tensors)
    try:
        if not op.native and not op.onednn:
            raise Refusal(f"{op.name} has no kernel")
        if not integral:
            require_float_arithmetic(op, results[0], tensors)
    except Refusal as refusal:
        return (), Choice("numpy", "reference", str(refusal))
    reasons = []
    auto = NUMPY_FIRST if integral else op.auto
    preferred = auto(*tensors, **attrs) if callable(auto) else auto
    for backend in preferred if device == "auto" else (device,):
        if backend == "numpy":
            if planned:
                continue
            reasons.append("NumPy is at least as fast here")
            break
        first, remarks = len(b.steps), len(b.remarks)
        try:
            if backend == "onednn":
                primitive.require_library()
                require_float_arithmetic(op, results[0], tensors)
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
