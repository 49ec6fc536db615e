"""Steps that work along axes: reductions, running sums, softmax, norms and cross products."""

import math
from collections.abc import Iterator, Mapping

from onednn_ops.backends.native.copies import require_known
from onednn_ops.backends.native.formula import opcode
from onednn_ops.backends.native.maps import convert, dense
from onednn_ops.base.dtypes import F32, FLOATS, INT32, INT64, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import Dim, ceil_div, is_fixed
from onednn_ops.base.spec import Ints, Spec, inverse
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


def _passes(length: Dim, chunk: int) -> Iterator[tuple[int, Dim]]:
    """The size and the number of each pass's chunks."""
    if not is_fixed(length):  # two passes, so that one plan serves all but the longest
        yield chunk, (length := ceil_div(length, chunk))
        chunk = max(chunk, 1024)
    while length > chunk:
        yield chunk, (length := ceil_div(length, chunk))
    yield chunk, 1


def reduce(b: Builder, name: str, x: Tensor, axes: Ints) -> Tensor:
    """Reduce with "add", "maximum" or "minimum" to fp32, keeping the axes at length 1.

    With nothing to reduce, `x` comes back as it is.
    """
    order = x.order
    x = dense(b, x, order=order).permute(order)
    shape = list(x.shape)
    chosen = [order[i] in axes or size == 1 for i, size in enumerate(shape)]
    while any(c and size > 1 for c, size in zip(chosen, shape, strict=True)):
        end = start = 1 + max(i for i, size in enumerate(shape) if chosen[i] and size > 1)
        while start and chosen[start - 1]:
            start -= 1
        outer, length, inner = map(math.prod, (shape[:start], shape[start:end], shape[end:]))
        for chunk, chunks in _passes(length, 4096 if inner == 1 else 128):
            partial = b.empty((outer, chunks, inner), F32)
            operands = {"out": partial, "x": x.dense_as(outer, length, inner)}
            b.emit("reduce", operands, {"opcode": opcode(name), "chunk": chunk})
            x, length = partial, chunks
        shape[start:end] = [1] * (end - start)
    return x.dense_as(*shape).permute(inverse(order))


def scan(b: Builder, name: str, x: Tensor, axes: Ints, result: Spec) -> Tensor:
    """Reduce integers as `reduce` does floats, or find the "argmax" of either."""
    require_known(x.dtype, result.dtype)
    rows = x.permute([*(axis for axis in range(x.ndim) if axis not in axes), *axes])
    rows = dense(b, rows, F32) if x.dtype in FLOATS else rows
    out = b.empty(result.shape, result.dtype)
    b.emit("scan", {"out": out, "x": rows}, {"opcode": opcode(name)})
    return out


def cumsum(b: Builder, x: Tensor, axis: int, dtype: DType) -> Tensor:
    if x.dtype not in (*FLOATS, INT32, INT64):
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
    dtype: DType,
    options: Mapping[str, object],
    **rows: Tensor | None,
) -> Tensor:
    """Run "softmax" or "norm" on each row of a dense matrix."""
    out = b.empty(x.shape, dtype)
    vectors = {name: row and row.dense_as(row.size) for name, row in rows.items()}
    b.emit(kernel, {"out": out, "x": x, **vectors}, options)
    return out
