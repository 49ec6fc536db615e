"""Steps that work along axes: reductions, running sums, softmax, norms and cross products."""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from onednn_ops.backends.native.copies import aligned
from onednn_ops.backends.native.formula import Formula, Fused, Slot, Term, opcode, select, within
from onednn_ops.backends.native.maps import arange, convert, dense, program, result_order
from onednn_ops.base.dtypes import BOOL, F32, F64, FLOATS, INT32, INT64, U8, DType, widened
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import Dim, larger, same, smaller
from onednn_ops.base.spec import Ints, broadcast_shapes
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.extension import lib
from onednn_ops.runtime.tensor import TYPES, Tensor


def _accumulator(name: str, dtype: DType) -> DType:
    """Integers wrap the same in int64, and keep their order in any type that holds them."""
    wraps = name in ("add", "multiply")
    for own in (widened(dtype), U8, INT32, INT64) if dtype.kind in "biu" else (widened(dtype),):
        holds = np.can_cast(widened(dtype), own) or (wraps and own == INT64)
        if holds and own in TYPES and lib.ops_has_fold(TYPES[own], opcode(name)):
            return own
    raise Refusal(f"no kernel reduces {dtype}")


def _parts(kept: Dim, length: Dim, along_rows: bool) -> Dim:
    """A reduction with few results is cut into parts, so that threads have work whatever the shape.

    That takes no guard, and so does not depend on the sizes that a plan was made for.
    """
    useful = (32 if along_rows else lib.GRAIN) // kept
    return larger(smaller(smaller(useful, 16), smaller(length // 128, kept * length // 32768)), 1)


def reduce(
    b: Builder, name: str, x: Tensor | Fused, axes: Ints, dtype: DType | None = None
) -> Tensor:
    """Reduce by an opcode, keeping the axes at length 1, to `dtype` or one that holds it."""
    dtype = _accumulator(name, x.dtype if dtype is None else dtype)
    inputs, options = program(x, dtype, name)
    order = result_order(x.shape, inputs)
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
    out, length = b.empty(shape, dtype, order), math.prod(x.shape[axis] for axis in axes)
    inner = [axis for axis in order if not same(x.shape[axis], 1)][-1:]
    parts = _parts(out.size, length, all(axis in axes for axis in inner))
    partial = out if same(parts, 1) else b.empty((parts, out.size), dtype)
    strides = [0 if axis in axes else stride for axis, stride in enumerate(out.strides)]
    b.emit_map(aligned(order, partial.view(x.shape, strides), *inputs), options, (parts, out.size))
    if partial is not out:
        _combine(b, name, out, partial)
    return out


def _combine(b: Builder, name: str, out: Tensor, parts: Tensor) -> Tensor:
    b.emit_map([out.view(parts.shape, (0, 1)), parts], program(parts, out.dtype, name)[1], (1, 0))
    return out


def add_parts(b: Builder, parts: Tensor) -> Tensor:
    """The sum of a dense matrix's few rows."""
    return _combine(b, "add", b.empty(parts.shape[1:], parts.dtype), parts)


@lru_cache(maxsize=256)
def _times(a: Term, b: Term, dtype: DType) -> Term:
    return within(dtype, Formula("multiply", a, b))


def contract(b: Builder, x: Tensor | Fused, w: Tensor | Fused, dtype: DType) -> Tensor:
    """x @ w as a sum of products, with axes (..., rows, 1, columns). At most one is `Fused`."""
    shapes = (*x.shape, 1), (*w.shape[:-2], 1, *w.shape[-2:]) if w.ndim > 1 else (*w.shape, 1)
    terms: list[Term] = []
    inputs: list[Tensor] = []
    pairs = sorted(zip((x, w), shapes, strict=True), key=lambda pair: type(pair[0]) is Tensor)
    for operand, shape in pairs:
        terms.append(
            operand.term if isinstance(operand, Fused) else Slot(len(inputs), operand.dtype)
        )
        for t in operand.inputs if isinstance(operand, Fused) else [operand]:
            own = t.broadcast(operand.shape).strides
            stacked = shape is shapes[1] and w.ndim > 1
            inputs.append(t.view(shape, (*own[:-2], 0, *own[-2:]) if stacked else (*own, 0)))
    shape = broadcast_shapes(*shapes)
    products = Fused(shape, dtype, _times(*terms, dtype), inputs)
    return reduce(b, "add", products, (len(shape) - 2,))


def search(b: Builder, name: str, x: Tensor | Fused, axis: int) -> Tensor:
    """Where the first "maximum" or "minimum", or NaN, is along an axis, which is kept."""
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    dtype = widened(x.dtype)
    if (
        isinstance(x, Tensor)
        and dtype in (F32, F64, INT32, INT64)
        and x.order[-1] == axis == x.ndim - 1
    ):
        out, rows = b.empty(shape, INT64), dense(b, x, dtype)
        operands = {"out": out, "x": rows.dense_as(out.size, x.shape[-1])}
        b.emit("search", operands, {"opcode": opcode(name)})
        return out
    # The least of the places whose items equal the extreme.
    extreme, length = reduce(b, name, x, (axis,)), x.shape[axis]
    term, inputs = (x.term, x.inputs) if isinstance(x, Fused) else (Slot(0, x.dtype), [x])
    top, places = Slot(len(inputs), extreme.dtype), Slot(len(inputs) + 1, INT64)
    found = within(extreme.dtype, Formula("equal", term, top), BOOL)
    if dtype.kind == "f":
        is_nan = within(dtype, Formula("not_equal", term, term), BOOL)
        found = within(BOOL, Formula("bitwise_or", found, is_nan))
    strides = [int(i == axis) for i in range(x.ndim)]
    inputs = [*inputs, extreme, arange(b, length).view(x.shape, strides)]
    chosen = within(INT64, select(found, places, np.iinfo(INT64).max))
    return reduce(b, "minimum", Fused(x.shape, INT64, chosen, inputs), (axis,))


def cumsum(b: Builder, x: Tensor, axis: int, dtype: DType) -> Tensor:
    if x.dtype not in (*FLOATS, F64, INT32, INT64):
        raise Refusal(f"no kernel keeps running sums in {x.dtype}")
    x = dense(b, x, F32 if x.dtype in FLOATS else None)
    out = b.empty(x.shape, x.dtype)
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    b.emit("cumsum", {"out": out.dense_as(*shape), "x": x.dense_as(*shape)})
    return convert(b, out, out.shape, dtype)


def cross(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    """Of dense fp32 or fp64 arrays with the vectors last."""
    out, rows = b.empty(x.shape, x.dtype), x.size // 3
    b.emit(
        "cross", {"out": out.dense_as(rows, 3), "a": x.dense_as(rows, 3), "b": y.dense_as(rows, 3)}
    )
    return out


def by_rows(
    b: Builder,
    kernel: str,
    x: Tensor,
    out: Tensor,
    options: Mapping[str, object],
    **rows: Tensor | None,
) -> Tensor:
    """Run "softmax" or "norm" on each row of a dense matrix."""
    vectors = {name: row and row.dense_as(row.size) for name, row in rows.items()}
    b.emit(kernel, {"out": out, "x": x, **vectors}, options)
    return out
