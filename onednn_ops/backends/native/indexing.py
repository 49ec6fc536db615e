"""Steps that read and write by arrays of indices, which their kernels check."""

import math
from collections.abc import Sequence

from onednn_ops.backends.native.copies import aligned, copy, require_known, require_plain_data
from onednn_ops.backends.native.formula import opcode
from onednn_ops.backends.native.maps import convert, dense, evaluate
from onednn_ops.base.dtypes import F32, F64, INT32, INT64, KERNEL_FLOATS, NARROW
from onednn_ops.base.errors import Refusal
from onednn_ops.base.spec import Shape
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


def take(b: Builder, x: Tensor, indices: Tensor, axis: int, shape: Shape) -> Tensor:
    """Channels that are last stay last, and are copied as runs. A table's rows come out dense."""
    require_plain_data(x)
    require_known(indices.dtype)
    order, grown = x.order if axis else tuple(range(x.ndim)), indices.ndim - 1
    axes = [
        range(axis, axis + indices.ndim) if a == axis else [a + grown * (a > axis)] for a in order
    ]
    out = b.empty(shape, x.dtype, [a for each in axes for a in each])
    operands = {"out": out.view([out.size], [1]), "x": x.permute(order), "indices": indices}
    b.emit("take", operands, {"axis": order.index(axis)})
    return out


def flat_index(b: Builder, indices: Sequence[Tensor], sizes: Shape, shape: Shape) -> Tensor:
    require_known(*(index.dtype for index in indices))
    out = b.empty(shape, INT64)
    first, *rest = aligned(range(out.ndim), out, *indices)
    b.emit("flat_index", {"out": first, "indices": rest}, sizes=sizes)
    return out


def scatter(b: Builder, x: Tensor, indices: Tensor, updates: Tensor, name: str) -> Tensor:
    """A copy of x with rows replaced, if `name` is "none", or else combined by that opcode."""
    require_known(indices.dtype)
    if name != "none" and x.dtype not in (*KERNEL_FLOATS, F64, INT32, INT64):
        raise Refusal(f"no kernel combines rows of {x.dtype}")
    widens = name != "none" and x.dtype in NARROW
    out = evaluate(b, x, x.shape, F32, range(x.ndim)) if widens else copy(b, x)
    if indices.size:
        width = math.prod(x.shape[1:])
        rows = dense(b, updates, out.dtype).dense_as(indices.size, width)
        operands = {"out": out.dense_as(x.shape[0], width), "indices": indices, "updates": rows}
        b.emit("scatter", operands, {"opcode": opcode(name)})
    return convert(b, out, x.shape, x.dtype)
