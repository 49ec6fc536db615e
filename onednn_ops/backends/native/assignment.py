"""Writes values into memory that they may also be read from."""

import math

from onednn_ops.backends.native.copies import copy, copy_into
from onednn_ops.backends.native.formula import Fused
from onednn_ops.backends.native.maps import evaluate, evaluate_into
from onednn_ops.base.sizes import Size, all_same, same
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


def _is_same_view(x: Tensor, out: Tensor) -> bool:
    if not same(x.offset, out.offset):
        return False
    strides = x.broadcast(out.shape).strides
    return all_same(strides, out.strides) or all(
        same(a, b) or same(n, 1) for a, b, n in zip(strides, out.strides, out.shape, strict=True)
    )


def _are_apart(a: Tensor, b: Tensor) -> bool:
    """Whether two views of a buffer surely share no item: as two rows do, or two columns."""
    if Size in map(type, (a.offset, b.offset, *a.shape, *a.strides, *b.shape, *b.strides)):
        return False
    gap, low, high, period = (a.offset - b.offset) // a.dtype.itemsize, 0, 0, 0
    for x, sign in (a, 1), (b, -1):
        for size, stride in zip(x.shape, x.strides, strict=True):
            reach = int((size - 1) * stride * sign)
            low, high = low + min(reach, 0), high + max(reach, 0)
            period = math.gcd(period, stride) if reach else period
    return not low <= -gap <= high or bool(period and gap % period)


def assign(b: Builder, out: Tensor, values: Tensor | Fused) -> None:
    """out[...] = values, of the same dtype, as if the values were read first."""
    if not out.size:
        return
    inputs = values.inputs if isinstance(values, Fused) else [values]
    shared = [x for x in inputs if x.buffer is out.buffer]
    if not all(_is_same_view(x, out) or _are_apart(x, out) for x in shared):
        fused = isinstance(values, Fused)
        values = evaluate(b, values, values.shape, out.dtype) if fused else copy(b, inputs[0])
    elif shared == [values] and _is_same_view(shared[0], out):
        return
    if isinstance(values, Fused):
        evaluate_into(b, out, values)
    else:
        copy_into(b, out, values.broadcast(out.shape))
