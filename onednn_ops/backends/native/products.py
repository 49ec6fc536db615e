"""Steps for our matrix product, with its fused ending, and for attention."""

import math
from collections.abc import Callable

from onednn_ops.backends.native.coded import rounded_rows
from onednn_ops.backends.native.copies import copy
from onednn_ops.backends.native.formula import Formula, Term, opcode, times
from onednn_ops.backends.native.maps import convert, dense, evaluate
from onednn_ops.backends.native.panels import coding_of, panels_of
from onednn_ops.backends.native.rows import add_parts
from onednn_ops.base.dtypes import F16, F32, KERNEL_FLOATS, DType
from onednn_ops.base.layouts import last_two_swapped
from onednn_ops.base.sizes import at_most, larger, same, smaller
from onednn_ops.base.spec import Shape, Spec, broadcast_shapes
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.extension import lib
from onednn_ops.runtime.tensor import Tensor

Epilogue = Callable[[Term], Term] | None
Ending = dict[str, object]  # the fields of `ending` in csrc/kernels/api.h
_WITH_CONSTANTS = ("leaky_relu", "hard_swish")  # as in csrc/kernels/endings.h


def _peeled(term: Term, name: str, otherwise: float) -> tuple[Term, float]:
    """What is left of a term without a last operation by a number, and that number."""
    match term:
        case Formula(operands=(inner, float(number))) if term.name == name:
            return inner, number
    return term, otherwise


def ending(epilogue: Epilogue, activates: bool = True) -> tuple[Ending, Epilogue]:
    """A kernel's ending, and the epilogue if that needs a pass of its own, on an fp32 result."""
    if not epilogue:
        return {}, None
    whole = epilogue(x := Formula("sum"))
    scaled, shift = _peeled(whole, "add", -0.0)
    term, scale = _peeled(scaled, "multiply", 1.0)
    end: Ending = {"rescales": term is not whole, "scale": scale, "shift": shift}
    match term:
        case _ if term is not whole and not activates:
            pass
        case Formula(name="relu", operands=(source,)) if source is x:
            return end | {"clamp": 1, "low": 0.0, "high": math.inf}, None
        case Formula(
            name="minimum",
            operands=(Formula(name="maximum", operands=(source, float(low))), float(high)),
        ) if source is x and low <= high:
            return end | {"clamp": 1, "low": low, "high": high}, None
        case Formula(name=str(name), operands=(source, *constants)) if source is x and activates:
            if not constants or name in _WITH_CONSTANTS:
                return end | {"activation": opcode(name), "constants": constants}, None
    return {}, epilogue


def product_options(end: Ending, w: Tensor) -> dict[str, object]:
    return {"ending": end, "coding": coding_of(w) or ()}


def _in_rows(b: Builder, x: Tensor) -> Tensor:
    """In a float that kernels read, with the items of each row adjacent."""
    if x.dtype in KERNEL_FLOATS and (same(x.strides[-1], 1) or x.shape[-1] == 1):
        return x
    return dense(b, x, x.dtype if x.dtype in KERNEL_FLOATS else F32)


def _stacked(x: Tensor, batch: Shape, inner: int = 2) -> Tensor:
    return x.broadcast(batch + x.shape[-inner:])


def product(
    b: Builder,
    x: Tensor,
    w: Tensor,
    shape: Shape,
    dtype: DType,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    epilogue: Epilogue = None,
    gate: Tensor | None = None,
) -> Tensor:
    """epilogue(x @ w + bias + residual) * gate, for stacks whose batch axes broadcast."""
    batch, (m, n), k = shape[:-2], shape[-2:], x.shape[-1]
    if x.dtype == F16 and w.packed and not (at_most(m, 2) or at_most(n, 128)):
        x = dense(b, x, F32)  # or else each task would widen it again, for a few columns
    x, w = _in_rows(b, x), w if w.dtype in KERNEL_FLOATS else dense(b, w, F32)
    # Unless the rows are sure to be many, each task packs the part of w that it needs.
    packs = w.packed or (at_most(385, m) and not at_most(k * n, 1 << 12))
    end, pending = ending(epilogue)
    if (coding := coding_of(w)) and coding.span:
        x = rounded_rows(b, x, coding)
    operands = {
        "a": _stacked(x, batch),
        "b": _stacked(panels_of(b, w), batch, 3) if packs else _stacked(w, batch),
        "bias": bias and dense(b, bias, F32),
        "residual": residual and _in_rows(b, residual),
        "gate": _in_rows(b, gate) if gate and not pending else None,
    }
    out = b.empty(shape, F32 if pending else dtype)
    b.emit("gemm", {"out": out, **operands}, product_options(end, w), pitched=True, over="residual")
    if not pending:
        return out
    return evaluate(b, times(pending(out), gate) if gate else pending(out), shape, dtype)


def streams(matrix: Tensor) -> bool:
    """Whether `by_vector` can read these matrices where they lie."""
    return matrix.ndim > 1 and any(same(stride, 1) for stride in matrix.strides[-2:])


def by_vector(b: Builder, v: Tensor, matrix: Tensor) -> Tensor:
    """v @ matrix, for stacks of one row each and of fp32 or float64 matrices."""
    batch, (k, n) = broadcast_shapes(v.shape[:-2], matrix.shape[:-2]), matrix.shape[-2:]
    v = v if same(v.strides[-1], 1) else copy(b, v)
    mixes = same(matrix.strides[-1], 1) and not same(matrix.strides[-2], 1)
    if not mixes:
        matrix = matrix.permute(last_two_swapped(matrix.ndim))
    # Each thread takes whole rows, which lie together, and their sums are added afterwards.
    parts = larger(smaller(k * n // (2 * lib.GRAIN), smaller(k // 32, 2 * b.threads)), 1)
    parts = parts if mixes and all(same(size, 1) for size in batch) else 1
    out = b.empty((*batch, parts, n), v.dtype)
    operands = {"out": out, "matrix": _stacked(matrix, batch), "vector": _stacked(v, batch)}
    b.emit("matvec", operands, {"mixes": mixes})
    return out if same(parts, 1) else add_parts(b, out.dense_as(parts, n)).dense_as(*batch, 1, n)


def attention(
    b: Builder,
    out: Spec,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    zero_nan: bool,
    replaces: bool = False,
    q_scale: float = 1.0,
    k_scale: float = 1.0,
) -> Tensor:
    """softmax((q * q_scale) @ (k * k_scale) * scale + mask) @ v.

    The heads stay interleaved as they are in q.
    """
    heads, queries, keys = out.shape[:-2], out.shape[-2], k.shape[-1]
    if k.dtype != v.dtype or k.dtype not in KERNEL_FLOATS:
        k, v = (convert(b, t, t.shape, F32) for t in (k, v))
    q = _in_rows(b, q)
    if mask:
        mask = mask.broadcast((*(mask.shape[:-1] or (1,)), keys))
        mask = _in_rows(b, convert(b, mask, mask.shape, F32)).broadcast((*heads, queries, keys))
    like_q = q.ndim == out.ndim and q.order[-1] == q.ndim - 1
    y = b.empty(out.shape, out.dtype, q.order if like_q else None)
    stacks = {name: _stacked(t, heads) for name, t in (("q", q), ("k", k), ("v", v))}
    scales = {"q_scale": q_scale, "k_scale": k_scale, "scale": scale}
    options = {**scales, "zero_nan": zero_nan, "replaces": replaces}
    b.emit("attention", {"out": y, **stacks, "mask": mask}, options, pitched=True)
    return y
