"""Bit-exact copies, and the reshapes and concatenations that need them."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import mul

import numpy as np

from onednn_ops.base.dtypes import U8, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.layouts import collapse
from onednn_ops.base.sizes import Dim, same
from onednn_ops.base.spec import Shape
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.extension import lib
from onednn_ops.runtime.tensor import TYPES, Tensor, constant


def require_plain_data(x: Tensor) -> None:
    if x.dtype.hasobject or not x.dtype.itemsize:
        raise Refusal(f"items of dtype {x.dtype} cannot be copied as bytes")


def require_known(*dtypes: DType) -> None:
    if unknown := [dtype for dtype in dtypes if dtype not in TYPES]:
        raise Refusal(f"no kernel reads or writes {unknown[0]}")


def require_dtype(dtype: DType, *tensors: Tensor) -> None:
    if any(t.dtype != dtype or t.weak for t in tensors):
        raise Refusal(f"not every operand is {dtype}")


def aligned(order: Sequence[int], out: Tensor, *inputs: Tensor) -> list[Tensor]:
    """The tensors with `out`'s shape and their axes in `order`, for elementwise kernels."""
    tensors = [out, *[t.broadcast(out.shape) for t in inputs]]
    if len(order) > 1 and [*order] != sorted(order):
        tensors = [t.permute(order) for t in tensors]
    if out.ndim <= lib.MAX_DIMS:
        return tensors
    shape, *strides = collapse(tensors[0].shape, *(t.strides for t in tensors))
    return [t.view(shape, own) for t, own in zip(tensors, strides, strict=True)]


def copy_into(b: Builder, dst: Tensor, src: Tensor, avoidable: bool = False) -> Tensor:
    """Between tensors of one shape and dtype. `avoidable` is as in `Step`."""
    require_plain_data(src)
    if dst.size:
        pair, itemsize = [dst, src], math.gcd(src.dtype.itemsize, 8)
        if itemsize != src.dtype.itemsize:
            pair = [t.as_units(np.dtype(f"u{itemsize}")) for t in pair]
        out, x = aligned(pair[0].order, *pair)
        b.emit("copy", {"out": out, "x": x}, pitched=True, avoidable=avoidable)
    return dst


def zero_into(b: Builder, dst: Tensor) -> None:
    copy_into(b, dst, constant(np.zeros((), dst.dtype)).broadcast(dst.shape))


def copy(b: Builder, x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    return copy_into(b, b.empty(x.shape, x.dtype, order), x)


def join(b: Builder, parts: Iterable[Tensor], shape: Shape, axis: int) -> Tensor:
    """Concatenate. A part is made in its place if it can be, and else copied once it is made."""
    out: Tensor | None = None
    start: Dim = 0
    for part in parts:
        if part.shape[axis] == shape[axis]:
            return part
        if length := part.shape[axis]:
            out = out or b.empty(shape, part.dtype, part.order)
            copy_into(b, out.narrow(axis, start, length), part, avoidable=True)
            start += length
    assert out
    return out


def in_native_byte_order(b: Builder, x: Tensor) -> Tensor:
    if x.dtype.isnative or x.dtype.newbyteorder("=") not in TYPES:
        return x
    out, src = b.empty(x.shape, x.dtype.newbyteorder("=")), x.as_units(U8)
    copy_into(b, out.as_units(U8), src.view(src.shape, (*src.strides[:-1], -1), src.shape[-1] - 1))
    return out


def reshape(b: Builder, x: Tensor, shape: Shape) -> Tensor:
    view = x.reshaped(shape)
    return view or reshape(b, copy(b, x), shape)


def reshape_in_order(b: Builder, x: Tensor, shape: Shape) -> Tensor:
    """Like `reshape`, but a copy moves no more axes than it has to: channels stay last."""
    if view := x.reshaped(shape):
        return view
    cuts = [*accumulate(shape, mul)]
    groups: list[list[int]] = [[]]  # of axes that the new shape splits or merges together
    for axis, total in enumerate(accumulate(x.shape, mul)):
        groups[-1].append(axis)
        groups += [[]] * any(same(total, cut) for cut in cuts)
    order = x.order

    def depth(group: list[int]) -> int:
        """An axis that only repeats items lies nowhere in memory, so the others decide."""
        real = [axis for axis in group if x.shape[axis] > 1]
        stored = [axis for axis in real if not same(x.strides[axis], 0)]
        return max(map(order.index, stored or real), default=0)

    groups.sort(key=depth)
    return reshape(b, copy(b, x, [axis for group in groups for axis in group]), shape)
