"""Steps that compute item by item: formulas, casts, and sizes as values."""

from collections.abc import Sequence

from onednn_ops.backends.native.copies import aligned, copy, require_known
from onednn_ops.backends.native.formula import Term, assemble
from onednn_ops.base.dtypes import INT64, DType
from onednn_ops.base.layouts import collapse
from onednn_ops.base.sizes import Dim, at_most, is_fixed, same
from onednn_ops.base.spec import Ints, Shape
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.extension import lib
from onednn_ops.runtime.tensor import Tensor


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


def evaluate(
    b: Builder, term: Term, shape: Shape, dtype: DType, order: Sequence[int] | None = None
) -> Tensor:
    """Compute a formula in one pass, as fp32, bf16 or bool."""
    inputs, options = assemble(term)
    require_known(*(tensor.dtype for tensor in inputs))
    order = result_order(shape, inputs) if order is None else order
    out = b.empty(shape, dtype, order)
    if not at_most(out.size, lib.GRAIN):
        inputs = [_along_rows(b, tensor, shape, order) for tensor in inputs]
    first, *rest = aligned(order, out, *inputs)
    b.emit("map", {"out": first, "inputs": rest}, options, pitched=True)
    return out


def _along_rows(b: Builder, x: Tensor, shape: Shape, order: Sequence[int]) -> Tensor:
    """A tiled transpose first is faster than gathering item by item."""
    view = x.broadcast(shape).permute(order)
    (*_, run), (*outer, step) = collapse(view.shape, view.strides)
    if at_most(run, 4) or abs(step) <= 1 or not any(same(stride, 1) for stride in outer):
        return x
    return copy(b, x.broadcast((1,) * (len(shape) - x.ndim) + x.shape), order)


def convert(b: Builder, term: Term, shape: Shape, dtype: DType) -> Tensor:
    """Like `evaluate`, but free for a tensor that already is the result."""
    if isinstance(term, Tensor) and (term.shape, term.dtype) == (shape, dtype):
        return term
    return evaluate(b, term, shape, dtype)


def sizes(b: Builder, values: Sequence[Dim], shape: Shape) -> Tensor:
    """An int64 tensor that holds what the sizes are in each call."""
    out = b.empty(shape, INT64)
    b.emit("sizes", {"out": out}, sizes=values)
    return out


def as_term(b: Builder, n: Dim) -> Term:
    return float(n) if is_fixed(n) else sizes(b, [n], ())
