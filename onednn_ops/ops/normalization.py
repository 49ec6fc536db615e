"""Softmax and layer normalisation."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from onednn_ops.backends import native, onednn
from onednn_ops.base.dtypes import F32, NARROW, Array, floating
from onednn_ops.base.errors import Refusal
from onednn_ops.base.layouts import dense_strides
from onednn_ops.base.spec import (
    Axes,
    Spec,
    as_axes,
    as_float,
    broadcast_shapes,
    inverse,
    normalize_axes,
)
from onednn_ops.core import table
from onednn_ops.core.op import Op, Sample, Tolerance
from onednn_ops.core.reference import result_dtype
from onednn_ops.ops.activations import EXP
from onednn_ops.ops.arithmetic import ADD, DIVIDE, MULTIPLY, SQRT, SUBTRACT
from onednn_ops.ops.casts import ASTYPE
from onednn_ops.ops.elementwise import is_plain
from onednn_ops.ops.reductions import MEAN, SUM
from onednn_ops.ops.views import RESHAPE
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor


def _along(b: Builder, x: Tensor, axis: Axes, lower: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a lowering for the rows of a dense matrix along any axes."""
    axes = normalize_axes(axis, x.ndim)
    order = (*(a for a in x.order if a not in axes), *axes)
    moved = native.dense(b, x.permute(order))
    length = math.prod(x.shape[a] for a in axes)
    rows = lower(moved.view((x.size // length, length), (length, 1)))
    return rows.view(moved.shape, dense_strides(moved.shape)).permute(inverse(order))


def _when_plain(row: table.Row) -> Callable[..., table.Row]:
    def auto(
        b: Builder, x: Tensor, *affine: Tensor | None, axis: Axes, **attrs: object
    ) -> table.Row:
        along_rows = normalize_axes(axis, x.ndim) == (x.ndim - 1,)
        plain = (
            along_rows and is_plain(x, least=1 << 16) and 64 <= x.shape[-1] <= onednn.rows.LONGEST
        )
        return row if plain else table.REDUCTIONS

    return auto


def _working_copy(x: Array) -> Array:
    return np.array(x, np.result_type(floating(x.dtype), F32))


def _softmax(name: str, log: bool, **rest: Any) -> Op:
    def reference(x: Array, axis: Axes) -> Array:
        y, axes = _working_copy(x), normalize_axes(axis, x.ndim)
        with np.errstate(all="ignore"):
            y -= y.max(axes, keepdims=True, initial=-np.inf)
            powers = np.exp(y, out=None if log else y)
            total = np.sum(powers, axes, np.result_type(y, np.float64), keepdims=True)
            del powers
            if log:
                y -= np.log(total).astype(y.dtype)
            else:
                y /= total.astype(y.dtype)
            return y.astype(floating(x.dtype), copy=False)

    def infer(x: Spec, axis: Axes) -> Spec:
        normalize_axes(axis, x.ndim)
        return Spec(x.shape, result_dtype(reference, x, axis=0))

    def lower_native(b: Builder, out: Spec, x: Tensor, axis: Axes) -> Tensor:
        return _along(
            b,
            x,
            axis,
            lambda t: native.by_rows(b, "softmax", t, b.empty(t.shape, out.dtype), {"log": log}),
        )

    def lower_onednn(b: Builder, out: Spec, x: Tensor, axis: Axes) -> Tensor:
        def rows(t: Tensor) -> Tensor:
            assert EXP.spelled
            return native.convert(
                b, onednn.rows.softmax(b, t, log, EXP.spelled()), t.shape, out.dtype
            )

        return _along(b, x, axis, rows)

    cases = [((1,), 0), ((5, 3), -1), ((24, 1), 1), ((9, 1000), -1), ((4, 19, 6), 1)]
    samples = [Sample(shape, axis=axis) for shape, axis in cases]
    return Op(
        name,
        infer,
        reference,
        native=lower_native,
        onednn=lower_onednn,
        samples=samples,
        **rest,
    )


def softmax(x: Any, axis: Any = -1) -> Array:
    """exp(x), scaled to sum to 1 along an axis."""
    return SOFTMAX.call(x, axis=as_axes("softmax", axis))


def _softmax_grad(g: Array, y: Array, x: Array, axis: Axes) -> Array:
    return MULTIPLY(y, SUBTRACT(g, SUM(MULTIPLY(g, y), axis=axis, keepdims=True)))


SOFTMAX = _softmax(
    "softmax",
    False,
    auto=_when_plain(table.SOFTMAX),
    grad=(_softmax_grad,),
    tolerance=Tolerance(ulps=32, absolute=1e-35),
)


def log_softmax(x: Any, axis: Any = -1) -> Array:
    """The logarithm of softmax, without underflow."""
    return LOG_SOFTMAX.call(x, axis=as_axes("log_softmax", axis))


def _log_softmax_grad(g: Array, y: Array, x: Array, axis: Axes) -> Array:
    return SUBTRACT(g, MULTIPLY(SOFTMAX(x, axis=axis), SUM(g, axis=axis, keepdims=True)))


LOG_SOFTMAX = _softmax(
    "log_softmax",
    True,
    auto=table.REDUCTIONS,
    grad=(_log_softmax_grad,),
    tolerance=Tolerance(ulps=8, absolute=1e-6),
    onednn_tolerance=Tolerance(ulps=8, absolute=5e-6),
)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Array:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axis."""
    return LAYER_NORM.call(x, weight, bias, eps=as_float("layer_norm", "eps", eps), axis=-1)


def _norm(name: str, center: bool, **rest: Any) -> Op:
    """With `widens`, x may broadcast to the weight or bias, as in the arithmetic it came from."""

    def reference(
        x: Array, weight: Array | None, bias: Array | None, eps: float, axis: Axes, **_: object
    ) -> Array:
        affine = [a for a in (weight, bias) if a is not None]
        dtype = np.result_type(floating(x.dtype), *affine)
        y, axes = np.array(x, np.result_type(dtype, F32)), normalize_axes(axis, x.ndim)
        count = math.prod(x.shape[a] for a in axes)

        def mean(values: Array) -> Array:
            total = np.sum(values, axes, np.result_type(y, np.float64), keepdims=True)
            return (total / count).astype(y.dtype)

        with np.errstate(all="ignore"):
            for _pass in range(2 * center):  # the second removes what rounding the mean left
                y -= mean(y)
            y /= np.sqrt(mean(y * y) + eps)
            for ufunc, vector in (np.multiply, weight), (np.add, bias):
                if vector is not None:
                    fits = broadcast_shapes(y.shape, vector.shape) == y.shape
                    y = ufunc(y, vector, out=y if fits else None)
            return y.astype(dtype, copy=False)

    def infer(
        x: Spec,
        weight: Spec | None,
        bias: Spec | None,
        eps: float,
        axis: Axes,
        widens: bool = False,
    ) -> Spec:
        if not normalize_axes(axis, x.ndim) and not x.ndim:
            raise np.exceptions.AxisError(-1, 0)
        shape = x.shape
        for role, spec in (("weight", weight), ("bias", bias)):
            if spec and (shape := broadcast_shapes(shape, spec.shape)) != x.shape and not widens:
                raise ValueError(f"{role} of shape {spec.shape} does not fit x of shape {x.shape}")
        return Spec(shape, result_dtype(reference, x, weight, bias, eps=1.0, axis=0))

    def lowering(backend: str) -> Callable[..., Tensor]:
        def lower(
            b: Builder,
            out: Spec,
            x: Tensor,
            *affine: Tensor | None,
            eps: float,
            axis: Axes,
            **_: object,
        ) -> Tensor:
            axes = normalize_axes(axis, x.ndim)
            own = tuple(size if a in axes else 1 for a, size in enumerate(x.shape))
            if any(t and broadcast_shapes(own, t.shape) != own for t in affine):
                raise Refusal("the weight or bias differs from row to row")
            weight, bias = (t and native.dense(b, t.broadcast(own), F32) for t in affine)

            def rows(t: Tensor) -> Tensor:
                if backend == "onednn":
                    y = onednn.rows.norm(b, t, weight, bias, eps, center)
                    return native.convert(b, y, t.shape, out.dtype)
                options = {"eps": eps, "center": center}
                y = b.empty(t.shape, out.dtype)
                return native.by_rows(b, "norm", t, y, options, weight=weight, bias=bias)

            return _along(b, x, axis, rows)

        return lower

    def grad(
        i: int,
        g: Array,
        y: Array,
        x: Array,
        weight: Array | None,
        bias: Array | None,
        eps: float,
        axis: Axes,
    ) -> Array:
        def centred(values: Array) -> Array:
            return SUBTRACT(values, MEAN(values, axis=axis, keepdims=True)) if center else values

        if i == 2:
            return g
        x = centred(x)
        deviation = SQRT(ADD(MEAN(MULTIPLY(x, x), axis=axis, keepdims=True), eps))
        normal = DIVIDE(x, deviation)
        if i == 1:
            return MULTIPLY(g, normal)
        g = g if weight is None else MULTIPLY(g, weight)
        along = MULTIPLY(normal, MEAN(MULTIPLY(g, normal), axis=axis, keepdims=True))
        return DIVIDE(SUBTRACT(centred(g), along), deviation)

    cases = [((1,), None, None), ((5, 33), (33,), None), ((3, 40, 384), (384,), (384,))]
    return Op(
        name,
        infer,
        reference,
        native=lowering("native"),
        onednn=lowering("onednn"),
        samples=[Sample(*operands, eps=1e-5, axis=-1) for operands in cases],
        grad=grad,
        tolerance=Tolerance(ulps=8, scaled=True),
        **rest,
    )


LAYER_NORM = _norm("layer_norm", center=True, auto=_when_plain(table.LAYER_NORM))


def along_channels(vector: Array, x: Array) -> Array:
    """Shaped to broadcast along axis 1 of `x`."""
    return RESHAPE(vector, shape=(-1, *[1] * (x.ndim - 2)))


def _per_channel(x: Array, scale: Array, shift: Array) -> Array:
    if scale.dtype in NARROW and x.dtype == scale.dtype:  # the product must not be rounded
        return ASTYPE(_per_channel(x, ASTYPE(scale, dtype=F32), shift), dtype=x.dtype)
    scale, shift = along_channels(scale, x), along_channels(shift, x)
    return ADD(MULTIPLY(x, scale), shift)


def _affine_spec(x: Spec, scale: Spec, shift: Spec) -> Spec:
    if not scale.shape == shift.shape == (x.shape[1:2] or (1,)):
        raise ValueError(f"{scale.shape} scales and {shift.shape} shifts do not fit {x.shape}")
    return Spec(x.shape, result_dtype(np.add, x, scale))


# x * scale + shift along axis 1: batch norm, as inference sees it.
CHANNEL_AFFINE = Op(
    "channel_affine",
    _affine_spec,
    expand=_per_channel,
    restated=lambda x, scale, shift: (x.swapaxes(1, -1) * scale + shift).swapaxes(1, -1),
    samples=[Sample(shape, (5,), (5,)) for shape in [(9, 5), (2, 5, 5, 7)]],
    tolerance=Tolerance(ulps=2, scaled=True),
)
RMS_NORM = _norm("rms_norm", center=False, auto=table.REDUCTIONS)
