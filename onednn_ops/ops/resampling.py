"""Enlarging images by whole factors, which only ONNX graphs call."""

import numpy as np

from onednn_ops.backends import native, onednn
from onednn_ops.backends.native.formula import Formula, times
from onednn_ops.base.dtypes import F32, Array
from onednn_ops.base.spec import Ints, Spec
from onednn_ops.base.windows import split_shape
from onednn_ops.core import table
from onednn_ops.core.op import Op, Sample, Tolerance
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor, constant


def can_interpolate(factor: int) -> bool:
    """Every route then has the very same weights, and none of them is 0."""
    return factor > 1 and factor.bit_count() == 1


def _infer(x: Spec, factors: Ints, linear: bool) -> Spec:
    batch, channels, size = split_shape(x.shape, False)
    if len(factors) != len(size) or not all(
        can_interpolate(f) if linear else f > 0 for f in factors
    ):
        raise ValueError(f"cannot enlarge shape {x.shape} by {factors}")
    return Spec((batch, channels, *(n * f for n, f in zip(size, factors, strict=True))), x.dtype)


def _reference(x: Array, factors: Ints, linear: bool) -> Array:
    for axis, factor in enumerate(factors, 2):
        if not linear:
            x = x.repeat(factor, axis)
            continue
        below, beyond = np.divmod((np.arange(x.shape[axis] * factor) + 0.5) / factor - 0.5, 1)
        beyond = beyond.astype(x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
        left, right = (x.take(below.astype(int) + i, axis, mode="clip") for i in (0, 1))
        x = left * (1 - beyond) + right * beyond
    return x


def _phases(x: Tensor, axis: int, count: int, step: int) -> Tensor:
    """With an axis of `count` after that one, along which it moves by `step` of its own items."""
    shape, strides = [*x.shape], [*x.strides]
    if step:
        shape[axis] //= count
        strides[axis] *= count
    shape.insert(axis + 1, count)
    strides.insert(axis + 1, x.strides[axis] * step)
    return x.view(shape, strides)


def _interpolated(b: Builder, x: Tensor, axis: int, factor: int) -> Tensor:
    """The first half of an item's copies leans to the item before, and the rest to the next."""
    size, half, shape = x.shape[axis], factor // 2, [*x.shape]
    shape[axis] = size * factor
    y = b.empty(tuple(shape), F32, x.order)
    source, target = _phases(x, axis, half, 0), _phases(y, axis, factor, 1)
    leans = np.abs((np.arange(factor, dtype=F32) + 0.5) / factor - 0.5)
    for first, shift, edge, inner in (0, -1, 0, 1), (half, 1, size - 1, 0):
        lean = leans[first : first + half].reshape(-1, *[1] * (x.ndim - axis - 1))
        own = target.narrow(axis + 1, first, half)
        native.evaluate_into(b, own.narrow(axis, edge, 1), source.narrow(axis, edge, 1))
        if size > 1:
            near, far = (source.narrow(axis, inner + by, size - 1) for by in (0, shift))
            mix = Formula("add", times(near, constant(1 - lean)), times(far, constant(lean)))
            native.evaluate_into(b, own.narrow(axis, inner, size - 1), mix)
    return y


def _native(b: Builder, out: Spec, x: Tensor, factors: Ints, linear: bool) -> Tensor:
    axes = [*enumerate(factors, 2)][::-1]  # the last is the dearest, so it goes while x is small
    if linear:
        for axis, factor in axes:
            x = _interpolated(b, x, axis, factor)
        return native.convert(b, x, out.shape, out.dtype)
    target = y = b.empty(out.shape, x.dtype, x.order)
    for axis, factor in axes:
        x, target = _phases(x, axis, factor, 0), _phases(target, axis, factor, 1)
    native.copy_into(b, target, x)
    return native.convert(b, y, out.shape, out.dtype)


def _onednn(b: Builder, out: Spec, x: Tensor, factors: Ints, linear: bool) -> Tensor:
    y = onednn.windows.resample(b, x, out.shape, "linear" if linear else "nearest")
    return native.convert(b, y, out.shape, out.dtype)


# x is (batch, channels, *size). Items are repeated; or interpolated, between their centres.
RESAMPLE = Op(
    "resample",
    _infer,
    _reference,
    native=_native,
    onednn=_onednn,
    auto=table.MOVEMENT,
    samples=[
        Sample((1, 1, 1), factors=(2,), linear=True),
        Sample((2, 19, 5, 7), factors=(2, 4), linear=True),
        Sample((1, 3, 2, 3, 4), factors=(2, 2, 2), linear=True),
        Sample((2, 19, 5, 7), factors=(3, 1), linear=False),
    ],
    tolerance=Tolerance(ulps=4, scaled=True),
)
