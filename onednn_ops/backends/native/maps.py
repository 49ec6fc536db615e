"""Steps that compute item by item: formulas, casts, and sizes and ranges as values."""

from collections.abc import Callable, Sequence

from onednn_ops.backends.native.assembly import assemble, assemble_once
from onednn_ops.backends.native.copies import aligned, copy
from onednn_ops.backends.native.formula import Fused, Slot, Term
from onednn_ops.base.dtypes import INT64, DType
from onednn_ops.base.layouts import collapse
from onednn_ops.base.sizes import Dim, at_most, is_fixed, same
from onednn_ops.base.spec import Ints, Shape
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.extension import lib
from onednn_ops.runtime.plan import compute
from onednn_ops.runtime.tensor import CONSTANT, Tensor, constant


def dense(
    b: Builder, x: Tensor, dtype: DType | None = None, order: Sequence[int] | None = None
) -> Tensor:
    """`x` without gaps, in C order or `order`, and as `dtype`; copied only if it has to be."""
    if dtype is not None and dtype != x.dtype:
        return evaluate(b, x, x.shape, dtype, range(x.ndim) if order is None else order)
    return x if x.is_dense(order) else copy(b, x, order)


def result_order(shape: Shape, tensors: Sequence[Tensor]) -> Ints:
    """The order of the first operand that is not broadcast, which NumPy's results follow too."""
    for tensor in tensors:
        if tensor.shape == shape and all(
            n == 1 or s for s, n in zip(tensor.strides, shape, strict=True)
        ):
            return tensor.order
    return tuple(range(len(shape)))


def program(x: Term | Fused, dtype: DType, reduction: str = "none") -> tuple[list[Tensor], object]:
    """The inputs and the options of the step that computes x as `dtype`."""
    if isinstance(x, Fused):
        slots, options = assemble_once(x.term, dtype, reduction)
        return [x.inputs[slot.place] for slot in slots if type(slot) is Slot], options
    if isinstance(x, Tensor):
        return [x], assemble_once(Slot(0, x.dtype), dtype, reduction).options
    tensors, options = assemble(x, dtype, reduction)
    return [tensor for tensor in tensors if isinstance(tensor, Tensor)], options


def evaluate(
    b: Builder, x: Term | Fused, shape: Shape, dtype: DType, order: Sequence[int] | None = None
) -> Tensor:
    """Compute a formula in one pass."""
    inputs, options = program(x, dtype)
    order = result_order(shape, inputs) if order is None else order
    return _emit(b, b.empty(shape, dtype, order), order, inputs, options)


def evaluate_into(b: Builder, out: Tensor, x: Term | Fused) -> Tensor:
    """Any input that shares memory with `out` must be the very same view of it."""
    return _emit(b, out, out.order, *program(x, out.dtype))


def _emit(
    b: Builder, out: Tensor, order: Sequence[int], inputs: list[Tensor], options: object
) -> Tensor:
    if out.ndim > 1 and not at_most(out.size, lib.GRAIN):
        inputs = [_along_rows(b, tensor, out.shape, order) for tensor in inputs]
    b.emit_map(aligned(order, out, *inputs), options)
    return out


def _along_rows(b: Builder, x: Tensor, shape: Shape, order: Sequence[int]) -> Tensor:
    """A tiled transpose first is faster than gathering item by item."""
    if same(x.strides[order[-1] - len(shape)] if x.ndim == len(shape) else 0, 1):
        return x
    view = x.broadcast(shape).permute(order)
    (*_, run), (*outer, step) = collapse(view.shape, view.strides)
    if at_most(run, 4) or abs(step) <= 1 or not any(same(stride, 1) for stride in outer):
        return x
    return copy(b, x.broadcast((1,) * (len(shape) - x.ndim) + x.shape), order)


def convert(b: Builder, term: Term | Fused, shape: Shape, dtype: DType) -> Tensor:
    """Like `evaluate`, but free for a tensor that already is the result."""
    if isinstance(term, Tensor) and (term.shape, term.dtype) == (shape, dtype):
        return term
    return evaluate(b, term, shape, dtype)


def settled(b: Builder, lower: Callable[..., Tensor], *operands: Tensor | None) -> Tensor:
    """A lowering's result. If it reads only constants, it is worked out now and is one too."""
    if all(x is None or x.buffer.slot == CONSTANT for x in operands):
        return constant(compute(lambda own: lower(own, *operands)))
    return lower(b, *operands)


def sizes(b: Builder, values: Sequence[Dim], shape: Shape) -> Tensor:
    """An int64 tensor that holds what the sizes are in each call."""
    out = b.empty(shape, INT64)
    b.emit("sizes", {"out": out}, sizes=values)
    return out


def arange(b: Builder, length: Dim) -> Tensor:
    out = b.empty((length,), INT64)
    b.emit("arange", {"out": out})
    return out


def as_term(b: Builder, n: Dim) -> Term:
    return float(n) if is_fixed(n) else sizes(b, [n], ())
