"""Products and convolutions of bytes. Their sums are exact, and then go through these in turn:

    sums = (x - x_zero) (w - w_zero), in int32; without a scale, that is the result
    y = sums * scale + bias, where a bias of int32 is added to the sums first
    y is rounded to the grid `between`
    y += residual, which is on the `residual_grid` if it is of bytes
    y = activation(y)
    the result is y's integers on the `grid`

x has one zero point. The bias has an item for each output; so do w's and the scale, or just one.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from onednn_ops.backends.native import integers as native_integers
from onednn_ops.backends.native import reshape
from onednn_ops.backends.native.integers import Finish
from onednn_ops.backends.onednn import integers as onednn_integers
from onednn_ops.backends.onednn.windows import is_heavy
from onednn_ops.base import windows
from onednn_ops.base.dtypes import F32, F64, I8, INT32, INT64, U8, Array
from onednn_ops.base.grids import BYTES, Grid
from onednn_ops.base.sizes import Dim, varies
from onednn_ops.base.spec import Ints, Shape, Spec
from onednn_ops.base.windows import Pads
from onednn_ops.core import reference, table
from onednn_ops.core.op import Op, Sample
from onednn_ops.ops.convolution import CONV
from onednn_ops.ops.matmul import ACTIVATIONS, DOTTED, LINEAR, Activation
from onednn_ops.ops.quantising import dequantise, quantise, scrambled
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor

# The attributes that they share, for a result that is only scaled.
UNFINISHED: dict[str, Any] = dict.fromkeys(("between", "residual_grid", "activation", "grid"))
SCALE, BIAS, RESIDUAL = 4, 5, 6  # the places of these operands


def _checked(
    shape: Shape, outputs: Dim, x: Spec, w: Spec, *rest: Spec | None, grid: Grid | None
) -> Spec:
    x_zero, w_zero, scale, bias, residual = rest
    for name, values, zero in ("x", x, x_zero), ("w", w, w_zero):
        if values.dtype not in BYTES or (zero and zero.dtype != values.dtype):
            found = f"{values.dtype}, and a zero point of {zero.dtype}" if zero else values.dtype
            raise TypeError(f"{name} must be int8 or uint8, as must its zero point; got {found}")
    if x_zero and x_zero.size != 1:
        raise ValueError(f"x must have one zero point, got shape {x_zero.shape}")
    for name, each in ("w's zero point", w_zero), ("the scale", scale), ("the bias", bias):
        if each and each.shape != (outputs,) and (each is bias or each.size != 1):
            raise ValueError(f"{name} of shape {each.shape} does not fit {outputs} outputs")
    if residual and residual.shape != shape:
        raise ValueError(f"the residual must have shape {shape}, got {residual.shape}")
    return Spec(shape, grid.dtype if grid else F32 if scale else INT32)


def _centred(x: Array, zero: Array | None, trailing: int = 0) -> Array:
    return x.astype(F64) - (0 if zero is None else zero.reshape(-1, *[1] * trailing))


def _finished(
    sums: Array,
    trailing: int,
    scale: Array | None,
    bias: Array | None,
    residual: Array | None,
    between: Grid | None,
    residual_grid: Grid | None,
    activation: Activation | None,
    grid: Grid | None,
) -> Array:
    """`trailing` axes follow that of the outputs."""
    y, each = sums.astype(INT64).astype(INT32), (-1, *[1] * trailing)
    if bias is not None and bias.dtype == INT32:
        y, bias = y + bias.reshape(each), None
    if scale is None:
        return y
    y = y.astype(F32) * scale.reshape(each)
    y = y if bias is None else y + bias.reshape(each)
    y = dequantise(quantise(y, *between.operands), *between.operands) if between else y
    if residual is not None:
        y = y + (dequantise(residual, *residual_grid.operands) if residual_grid else residual)
    if activation:
        y = reference.evaluate(activation.op, [y, *activation.constants], dict(activation.attrs))
    return quantise(y, *grid.operands) if grid else y


def _finish(
    *operands: Tensor | None, activation: Activation | None, **grids: Grid | None
) -> Finish:
    scale, bias, residual = operands
    return Finish(scale, bias, residual, epilogue=activation and activation.formula, **grids)


def _split(attrs: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the ending, and those of the windows."""
    rest = {**attrs}
    return {name: rest.pop(name) for name in UNFINISHED}, rest


def _linear_spec(x: Spec, w: Spec, *rest: Spec | None, grid: Grid | None, **ending: object) -> Spec:
    shape = LINEAR.spec(x, w, None, None, activation=None).shape
    return _checked(shape, shape[-1], x, w, *rest, grid=grid)


def _linear(
    x: Array, w: Array, x_zero: Array | None, w_zero: Array | None, *rest: Any, **ending: Any
) -> Array:
    return _finished(_centred(x, x_zero) @ _centred(w, w_zero), 0, *rest, **ending)


def _lower_linear(
    product: Callable[..., Tensor],
    b: Builder,
    out: Spec,
    x: Tensor,
    w: Tensor,
    *rest: Tensor | None,
    **ending: Any,
) -> Tensor:
    def as_rows(t: Tensor) -> Tensor:
        return reshape(b, t, (t.size // t.shape[-1], t.shape[-1]))

    x_zero, w_zero, scale, bias, residual = rest
    finish = _finish(scale, bias, residual and as_rows(residual), **ending)
    return reshape(b, product(b, as_rows(x), w, x_zero, w_zero, finish), out.shape)


def _auto(b: Builder, x: Tensor, w: Tensor, *rest: Tensor | None, **attrs: Any) -> table.Row:
    """oneDNN needs a primitive for each size, and passes of our own for the other endings."""
    if x.dtype != U8 or rest[-1] or attrs["between"] or (attrs["grid"] and attrs["activation"]):
        return table.OTHER_BYTES
    fixed = b.sizes != "open" and not varies(x.size)
    if not fixed and "groups" in attrs and not varies(*x.shape[2:]):  # it goes an image at a time
        pixels = math.prod(x.shape[2:]) // math.prod(attrs["strides"])
        fixed = is_heavy(b, pixels // 4, w)
    return table.PLAIN_BYTES if fixed else table.OTHER_BYTES


def _samples(x: Ints, w: Ints, y: Ints, **geometry: Any) -> list[Sample]:
    """Weights of the whole range, and of ranges where 16 bits hold sums of two and of four."""
    n, attrs = w[0] if geometry else w[1], geometry | UNFINISHED
    unsigned, signed = scrambled(x, np.uint8), scrambled(x, np.int8)
    residual = scrambled(y, np.uint8)
    wide, middling, narrow = (scrambled(w, np.int8, shift) for shift in range(3))
    # The scales are powers of two, so that every route breaks ties alike.
    scales, half = np.ldexp(F32.type(1), -9 - np.arange(n) % 3), np.array(2**-10, F32)
    zero = np.array(120, U8)
    real_bias, whole_bias = np.arange(n, dtype=F32), np.arange(n, dtype=INT32) * 99
    into, other = Grid(0.25, 100, U8), Grid(0.5, -8, I8)
    joined = {"between": other, "residual_grid": into, "grid": other}
    gelu, relu = ACTIVATIONS["gelu"], ACTIVATIONS["relu"]

    def sample(*operands: Array | None, **ending: Any) -> Sample:
        return Sample(*operands, *[None] * (7 - len(operands)), **attrs | ending)

    return [
        sample(np.full(x, 255, U8), np.full(w, -128, I8)),
        sample(signed, wide.view(U8), np.array(-3, I8), scrambled((n,), np.uint8)),
        sample(unsigned, middling, zero, None, scales, whole_bias, grid=into),
        sample(unsigned, narrow, zero, None, half, real_bias, np.ones(y, F32), activation=gelu),
        sample(signed, wide, None, None, scales, None, residual, **joined, activation=relu),
    ]


_SHARED: dict[str, Any] = {
    "auto": _auto,
    "weights": (1,),
    "arithmetic": None,
    "onednn_arithmetic": None,
    "tolerance": DOTTED,
}
INTEGER_LINEAR = Op(
    "integer_linear",
    _linear_spec,
    _linear,
    native=partial(_lower_linear, native_integers.product),
    onednn=partial(_lower_linear, onednn_integers.product),
    samples=_samples((1, 9), (9, 5), (1, 5)) + _samples((3, 9, 200), (200, 150), (3, 9, 150)),
    **_SHARED,
)


def _conv_spec(x: Spec, w: Spec, *rest: Spec | None, **attrs: Any) -> Spec:
    ending, geometry = _split(attrs)
    shape = CONV.spec(x, w, None, None, channels_last=False, activation=None, **geometry).shape
    return _checked(shape, shape[1], x, w, *rest, grid=ending["grid"])


def _conv(
    x: Array, w: Array, x_zero: Array | None, w_zero: Array | None, *rest: Any, **attrs: Any
) -> Array:
    ending, geometry = _split(attrs)
    operands = _centred(x, x_zero), _centred(w, w_zero, w.ndim - 1), None, None
    sums = reference.evaluate(
        CONV, operands, {**geometry, "channels_last": False, "activation": None}
    )
    return _finished(sums, x.ndim - 2, *rest, **ending)


def _lower_conv(
    conv: Callable[..., Tensor],
    b: Builder,
    out: Spec,
    x: Tensor,
    w: Tensor,
    *rest: Tensor | None,
    groups: int,
    **attrs: Any,
) -> Tensor:
    ending, geometry = _split(attrs)
    window = windows.resolve(x.shape[2:], w.shape[2:], **geometry)
    return conv(b, x, w, *rest[:2], window, groups, _finish(*rest[2:], **ending))


def _conv_samples(
    x: Ints, w: Ints, y: Ints, pads: Pads, stride: int = 1, dilation: int = 1
) -> list[Sample]:
    strides, dilations = ((n,) * (len(x) - 2) for n in (stride, dilation))
    return _samples(x, w, y, strides=strides, pads=pads, dilations=dilations, groups=x[1] // w[1])


# Channels first.
INTEGER_CONV = Op(
    "integer_conv",
    _conv_spec,
    _conv,
    native=partial(_lower_conv, native_integers.conv),
    onednn=partial(_lower_conv, onednn_integers.conv),
    samples=[
        *_conv_samples((2, 3, 9, 8), (70, 3, 3, 3), (2, 70, 5, 4), "same_lower", stride=2),
        *_conv_samples((1, 32, 11), (20, 16, 3), (1, 20, 9), ((2, 0),), dilation=2),
        *_conv_samples((1, 75, 5, 4), (75, 1, 3, 3), (1, 75, 5, 4), "same_upper"),
    ],
    **_SHARED,
)
