"""Steps for our copy, elementwise, reduction and row kernels: how each is cut into tasks."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul
from typing import Any

import numpy as np

from onednn_ops.backends.extension import ffi, lib
from onednn_ops.backends.formula import Term, assemble, opcode
from onednn_ops.backends.plan import Builder
from onednn_ops.backends.tensor import Tensor
from onednn_ops.base.dtypes import BF16, F32, U8, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.layouts import collapse
from onednn_ops.base.spec import Shape, inverse

TYPES: dict[DType, int] = {
    F32: lib.T_F32,
    BF16: lib.T_BF16,
    np.dtype(np.bool_): lib.T_BOOL,
    np.dtype(np.uint8): lib.T_U8,
    np.dtype(np.int8): lib.T_I8,
    np.dtype(np.uint16): lib.T_U16,
    np.dtype(np.int16): lib.T_I16,
    np.dtype(np.int32): lib.T_I32,
    np.dtype(np.int64): lib.T_I64,
    np.dtype(np.float64): lib.T_F64,
}
# Items in a task: a few microseconds of work, about what it costs to hand it to another thread.
GRAIN = 16384
MAX_DIMS = lib.MAX_DIMS


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def walk(shape: Sequence[int], strides: Sequence[int]) -> tuple[Any, ...]:
    if len(shape) > lib.MAX_DIMS:
        raise Refusal(f"more than {lib.MAX_DIMS} axes that cannot be merged")
    return len(shape), list(shape), list(strides)


def require_plain_data(x: Tensor) -> None:
    if x.dtype.hasobject or not x.dtype.itemsize:
        raise Refusal(f"items of dtype {x.dtype} cannot be copied as bytes")


def require_dtype(dtype: DType, *tensors: Tensor) -> None:
    if any(t.dtype != dtype or t.weak for t in tensors):
        raise Refusal(f"not every operand is {dtype}")


def copy_into(b: Builder, dst: Tensor, src: Tensor) -> Tensor:
    """A bit-exact copy between tensors of one shape and dtype."""
    require_plain_data(src)
    target, itemsize = dst, math.gcd(src.dtype.itemsize, 8)
    if itemsize != src.dtype.itemsize:
        dst, src = (t.as_units(np.dtype(f"u{itemsize}")) for t in (dst, src))
    order = dst.order
    dst, src = dst.permute(order), src.permute(order)
    axes = [*zip(*collapse(dst.shape, dst.strides, src.strides), strict=True)]
    cols, dst_col, src_col = axes.pop()
    # The plane's other axis is the one along which the source is closest to contiguous.
    across = min(axes, key=lambda axis: abs(axis[2]) or math.inf, default=(1, 0, 0))
    transposes = 0 < abs(across[2]) < abs(src_col)
    rows, dst_row, src_row = axes.pop(axes.index(across) if transposes else -1) if axes else across
    tile_rows, tile_cols = _tile(rows, cols, itemsize, transposes)
    planes = [axis[0] for axis in axes]
    tiles = math.prod(planes) * ceil_div(rows, tile_rows) * ceil_div(cols, tile_cols)
    per_task = ceil_div(GRAIN, tile_rows * tile_cols)
    sizes = itemsize, rows, cols, tile_rows, tile_cols, tiles, per_task
    walks = walk(planes, [axis[2] for axis in axes]), walk(planes, [axis[1] for axis in axes])
    params = ffi.new("copy_params *", (*sizes, src_row, src_col, dst_row, dst_col, *walks))
    b.emit("copy", params, [dst, src], ceil_div(tiles, per_task))
    return target


def _tile(rows: int, cols: int, itemsize: int, transposes: bool) -> tuple[int, int]:
    def even(size: int, limit: int) -> int:  # equal parts, so that the last is no sliver
        return min(size, ceil_div(ceil_div(size, ceil_div(size, limit)), 32) * 32)

    if not transposes:
        return min(rows, ceil_div(GRAIN, cols)), min(cols, GRAIN)
    if rows < cols:
        tile_rows = even(rows, 64)
        return tile_rows, even(cols, GRAIN // 2 // tile_rows)
    tile_cols = even(cols, 64)
    return even(rows, GRAIN // 2 // tile_cols), tile_cols


def copy(b: Builder, x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    return copy_into(b, b.empty(x.shape, x.dtype, order), x)


def join(b: Builder, parts: Iterable[Tensor], shape: Shape, axis: int) -> Tensor:
    """Concatenate, copying each part as soon as it is made."""
    out, start = None, 0
    for part in parts:
        if part.shape == shape:
            return part
        out = out or b.empty(shape, part.dtype, part.order)
        copy_into(b, out.narrow(axis, start, part.shape[axis]), part)
        start += part.shape[axis]
    assert out
    return out


def in_native_byte_order(b: Builder, x: Tensor) -> Tensor:
    if x.dtype.isnative or x.dtype.newbyteorder("=") not in TYPES:
        return x
    out, src = b.empty(x.shape, x.dtype.newbyteorder("=")), x.as_units(U8)
    copy_into(b, out.as_units(U8), src.view(src.shape, (*src.strides[:-1], -1), src.shape[-1] - 1))
    return out


def dense(
    b: Builder, x: Tensor, dtype: DType | None = None, order: Sequence[int] | None = None
) -> Tensor:
    """`x` without gaps, in C order or `order`, and as `dtype`; copied only if it has to be."""
    if dtype is not None and dtype != x.dtype:
        return evaluate(b, x, x.shape, dtype, range(x.ndim) if order is None else order)
    return x if x.is_dense(order) else copy(b, x, order)


def reshape(b: Builder, x: Tensor, shape: Shape) -> Tensor:
    view = x.reshaped(shape)
    return view or reshape(b, copy(b, x), shape)


def reshape_in_order(b: Builder, x: Tensor, shape: Shape) -> Tensor:
    """Like `reshape`, but a copy moves no more axes than it has to: channels stay last."""
    if view := x.reshaped(shape):
        return view
    cuts = {*accumulate(shape, mul)}
    groups: list[list[int]] = [[]]  # of axes that the new shape splits or merges together
    for axis, total in enumerate(accumulate(x.shape, mul)):
        groups[-1].append(axis)
        groups += [[]] * (total in cuts)
    order = x.order
    groups.sort(key=lambda group: max((order.index(a) for a in group if x.shape[a] > 1), default=0))
    return reshape(b, copy(b, x, [axis for group in groups for axis in group]), shape)


def memory_order(shape: Shape, tensors: Sequence[Tensor]) -> Shape:
    """The order of the first operand that is not broadcast, which NumPy's results follow too."""
    for tensor in tensors:
        if tensor.shape == shape and all(
            s or n == 1 for s, n in zip(tensor.strides, shape, strict=True)
        ):
            return tensor.order
    return tuple(range(len(shape)))


def evaluate(
    b: Builder, term: Term, shape: Shape, dtype: DType, order: Sequence[int] | None = None
) -> Tensor:
    """Compute a formula in one pass, as fp32, bf16 or bool."""
    inputs, code, constants, result = assemble(term)
    order = memory_order(shape, inputs) if order is None else order
    out = b.empty(shape, dtype, order)
    size, period, described = out.size, 1, []
    for index, tensor in enumerate(inputs):
        if tensor.dtype not in TYPES:
            raise Refusal(f"no kernel reads {tensor.dtype}")
        view = tensor.broadcast(shape).permute(order)
        sizes, strides = collapse(view.shape, view.strides)
        if size > GRAIN and sizes[-1] > 4 and abs(strides[-1]) > 1 and 1 in strides:
            # A tiled transpose first is faster than gathering item by item.
            whole = tensor.view(*_padded(tensor, len(shape)))
            inputs[index] = copy(b, whole, order)
            view = inputs[index].broadcast(shape).permute(order)
            sizes, strides = collapse(view.shape, view.strides)
        # A short pattern that repeats, such as a bias, is laid out once for a whole task.
        cycle = math.lcm(period, math.prod(sizes[1:]))
        repeats = strides[0] == 0 and math.lcm(cycle, 8) <= lib.BLOCK
        period = cycle if repeats else period
        described.append((TYPES[tensor.dtype], repeats, walk(sizes, strides)))
    block = lib.BLOCK - lib.BLOCK % math.lcm(period, 8)
    # Longer tasks for long arrays: each start costs the hardware prefetcher its stream.
    task_size = max(GRAIN, min(4 * GRAIN, size // (4 * b.threads))) // lib.BLOCK * block
    in_place = (lib.T_F32, False, walk([size], [1]))
    if len(code) <= (dtype == F32) and not constants and all(d == in_place for d in described):
        block = task_size  # no register is written, so a block need not fit one
    table = ffi.new("map_input[]", described)
    counts = len(inputs), constants, len(code), result, TYPES[dtype]
    params = ffi.new("map_params *", (size, block, task_size, *counts, table, code))
    b.emit("map", params, [out, *inputs], ceil_div(size, task_size), owner=table)
    return out


def _padded(x: Tensor, ndim: int) -> tuple[Shape, Shape]:
    missing = ndim - x.ndim
    return (1,) * missing + x.shape, (0,) * missing + x.strides


def convert(b: Builder, term: Term, shape: Shape, dtype: DType) -> Tensor:
    """Like `evaluate`, but free for a tensor that already is the result."""
    if isinstance(term, Tensor) and (term.shape, term.dtype) == (shape, dtype):
        return term
    return evaluate(b, term, shape, dtype)


def reduce(b: Builder, name: str, x: Tensor, axes: Shape) -> Tensor:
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
        while length > 1:
            chunk, strip = min(length, 4096 if inner == 1 else 128), min(inner, 1024)
            chunks = ceil_div(length, chunk)
            units = outer * chunks * ceil_div(inner, strip)
            per_task = ceil_div(2 * GRAIN, max(chunk * strip, 32))
            sizes = length, inner, chunk, strip, units, per_task
            params = ffi.new("reduce_params *", (*sizes, opcode(name), TYPES[x.dtype]))
            shape[start:end] = [chunks] + [1] * (end - start - 1)
            partial = b.empty(tuple(shape), F32)
            b.emit("reduce", params, [partial, x], ceil_div(units, per_task))
            x, length = partial, chunks
    return x.permute(inverse(order))


def cross(b: Builder, x: Tensor, y: Tensor) -> Tensor:
    """Of dense fp32 or fp64 arrays with the vectors last."""
    out, rows, per_task = b.empty(x.shape, x.dtype), x.size // 3, GRAIN // 2
    params = {"rows": rows, "rows_per_task": per_task, "in_type": TYPES[x.dtype]}
    b.emit("cross", ffi.new("row_params *", params), [out, x, y], ceil_div(rows, per_task))
    return out


def by_rows(
    b: Builder, kernel: str, x: Tensor, dtype: DType, *extra: Tensor | None, **options: Any
) -> Tensor:
    """Run "softmax" or "norm" on each row of a dense matrix."""
    rows, length = x.shape
    out = b.empty(x.shape, dtype)
    per_task = ceil_div(GRAIN // 2, max(length, 32))
    options.update(rows=rows, length=length, rows_per_task=per_task)
    options.update(in_type=TYPES[x.dtype], out_type=TYPES[dtype])
    params, scratch = ffi.new("row_params *", options), 0 if dtype == F32 else 4 * length
    b.emit(kernel, params, [out, x, *extra], ceil_div(rows, per_task), scratch)
    return out
