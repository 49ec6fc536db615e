"""Convolution over one to three axes, with the same fused ending as `linear`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from onednn_ops.backends import native, onednn
from onednn_ops.backends.native.panels import coding_of
from onednn_ops.base import windows
from onednn_ops.base.dtypes import BF16, Array
from onednn_ops.base.errors import Refusal
from onednn_ops.base.sizes import varies
from onednn_ops.base.spec import Ints, Shape, Spec, as_integer
from onednn_ops.base.windows import Pads, Window, first_axes, own_axes
from onednn_ops.core import reference, table
from onednn_ops.core.op import Op, Sample
from onednn_ops.core.operands import as_operand
from onednn_ops.ops.activations import HARD_SWISH
from onednn_ops.ops.arithmetic import ADD, MULTIPLY
from onednn_ops.ops.indexing import CONCATENATE
from onednn_ops.ops.matmul import (
    ACTIVATIONS,
    DOTTED,
    MATMUL,
    Activation,
    epilogue_spec,
    post_ops,
    stored_narrow,
)
from onednn_ops.ops.reductions import SUM
from onednn_ops.ops.views import INDEX, PERMUTE, RESHAPE, UPDATE, Key
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.tensor import Tensor

# The reference lays out about this many items of its windows at a time.
PATCH_ITEMS = 1 << 19


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str = "NCHW",
) -> Array:
    """Convolution (unflipped) over 1 to 3 axes. w is (O, I/groups, ...), and may come from `pack`.

    `stride`, `dilation` and `padding` are one number or one for each axis; an axis's padding may
    be a (before, after) pair. "NCHW" and "NHWC" mean channels first and last at any rank.
    """
    x, groups = as_operand("conv", x), as_integer("conv", "groups", groups)
    attrs = windows.attributes("conv", x, layout, padding, strides=stride, dilations=dilation)
    return CONV.call(x, w, bias, None, groups=groups, activation=None, **attrs)


def _infer(
    x: Spec,
    w: Spec | None,
    bias: Spec | None,
    residual: Spec | None,
    strides: Shape,
    pads: Pads,
    dilations: Shape,
    groups: int,
    channels_last: bool,
    activation: Activation | None,
) -> Spec:
    if w is None:
        raise TypeError("expected an array, got None")
    batch, channels, size = windows.split_shape(x.shape, channels_last)
    if w.ndim != x.ndim:
        raise ValueError(f"w must have as many axes as x, got shapes {w.shape} and {x.shape}")
    if groups < 1 or w.shape[0] % groups:
        raise ValueError(f"groups must divide the {w.shape[0]} output channels, got {groups}")
    if channels != w.shape[1] * groups:
        raise ValueError(
            f"x of shape {x.shape} has {channels} channels, but w of shape {w.shape} "
            f"with groups={groups} takes {w.shape[1] * groups}"
        )
    if bias and bias.shape != w.shape[:1]:
        raise ValueError(f"bias must have shape {w.shape[:1]}, got {bias.shape}")
    window = windows.resolve(size, w.shape[2:], strides, pads, dilations)
    shape = windows.join_shape(batch, w.shape[0], window.out, channels_last)
    y = Spec(shape, reference.result_dtype(np.matmul, x, w))
    return epilogue_spec(y, bias and Spec((), bias.dtype), residual, activation)


def _correlate(x: Array, w: Array, window: Window, groups: int) -> Array:
    """Channels first. Each few rows of windows are copied into a matrix and multiplied."""
    rank, depth = len(window.size), math.prod(w.shape[1:])
    y = np.empty((len(x), len(w), *window.out), np.result_type(x, w))
    patches = np.moveaxis(window.views(x, 0), range(-rank, 0), range(2, 2 + rank))
    filters = w.reshape(groups, len(w) // groups, depth)
    rows = PATCH_ITEMS // max(1, groups * depth * math.prod(window.out[1:])) + 1
    images = rows // window.out[0] + 1
    for image in range(0, len(x), images):
        for row in range(0, window.out[0], rows):
            piece: Any = (..., slice(row, row + rows), *[slice(None)] * (rank - 1))
            target, source = (a[image : image + images][piece] for a in (y, patches))
            columns = source.reshape(len(target), groups, depth, math.prod(target.shape[2:]))
            target[...] = (filters @ columns).reshape(target.shape)
    return y


def _reference(
    x: Array,
    w: Array,
    bias: Array | None,
    residual: Array | None,
    groups: int,
    channels_last: bool,
    activation: Activation | None,
    **geometry: Any,
) -> Array:
    x = x.transpose(first_axes(x.ndim, channels_last))
    y = _correlate(x, w, windows.resolve(x.shape[2:], w.shape[2:], **geometry), groups)
    y = y if bias is None else y + bias.reshape(bias.shape + (1,) * (y.ndim - 2))
    y = y.transpose(own_axes(y.ndim, channels_last))
    y = np.ascontiguousarray(y if residual is None else y + residual)
    for op, constants, attrs in activation.calls() if activation else ():
        y = reference.evaluate(op, [y, *constants], attrs)
    return y


def _lower(
    backend: Callable[..., Tensor],
    b: Builder,
    out: Spec,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    groups: int,
    channels_last: bool,
    activation: Activation | None,
    **geometry: Any,
) -> Tensor:
    """`backend` takes and gives tensors whose shapes are channels-first, whatever their strides."""
    axes = first_axes(x.ndim, channels_last)
    x, out = x.permute(axes), Spec(tuple(out.shape[axis] for axis in axes), out.dtype)
    window = windows.resolve(x.shape[2:], w.shape[2:], **geometry)
    if residual:
        residual = residual.permute(axes) if residual.ndim == x.ndim else residual
        if residual.shape != (x.shape[0], w.shape[0], *window.out):
            raise Refusal("the residual does not have the convolution's shape")
    y = backend(b, out, x, w, bias, residual, window, groups, activation=activation)
    return y.permute(own_axes(x.ndim, channels_last))


def _onednn(
    b: Builder,
    out: Spec,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    window: Window,
    groups: int,
    activation: Activation | None,
) -> Tensor:
    ending = post_ops(residual, activation)
    return onednn.windows.conv(b, x, w, bias, window, groups, out.dtype, ending)


def _native(b: Builder, out: Spec, *args: Any, activation: Activation | None) -> Tensor:
    return native.windows.conv(b, out, *args, epilogue=activation and activation.formula)


def _auto(
    b: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    groups: int,
    channels_last: bool,
    activation: Activation | None,
    **geometry: Any,
) -> table.Row:
    if coding_of(w):
        return table.CODED_PRODUCT
    batch, _, size = windows.split_shape(x.shape, channels_last)
    if varies(*size):
        return table.CHANGING_CONV
    window = windows.resolve(size, w.shape[2:], **geometry)
    # A heavy one takes any batch an image at a time, but a light one needs a primitive for each.
    pixels = math.prod(window.out)
    if b.sizes == "open" and not onednn.windows.is_heavy(b, pixels, w):
        return table.CHANGING_CONV
    depthwise = w.shape[:2] == (groups, 1)
    if x.dtype == w.dtype == BF16:
        return table.BF16_DEPTHWISE if depthwise else table.BF16_CONV
    if stored_narrow(w):
        return table.CHANGING_CONV
    if native.windows.suits_winograd(batch, w, window, groups):
        return table.WINOGRAD_CONV
    if native.windows.suits_planes(w, window, groups):
        return table.PLANE_CONV
    if groups > 1 and not depthwise:
        return table.GROUPED_CONV
    # Between other steps, a light primitive's threads wait for the slowest of them. And few pixels
    # wait for weights that come from memory, which only our kernel fetches ahead.
    few = math.prod(window.kernel) == 1 and pixels <= 256
    if b.sizes != "call" and (few or not onednn.windows.is_heavy(b, batch * pixels, w)):
        return table.SMALL_CONV
    # oneDNN leaves most activations to a pass of their own, and waits for a residual to be fetched.
    guarded = activation and activation.op.name not in ("relu", "clip", "leaky_relu")
    shallow = (guarded or residual) and math.prod(w.shape[1:]) <= 256
    return table.SHALLOW_CONV if shallow else table.MOST_CONVS


def inside(window: Window) -> Key:
    """Where the input is, once padded."""
    return (..., *((p, p + n, 1) for p, n in zip(window.before, window.size, strict=True)))


def embedded(x: Array, size: Shape, key: Key, fill: float = 0) -> Array:
    """An array of that spatial size, with `x` at `key` and `fill` elsewhere."""
    return UPDATE(np.broadcast_to(x.dtype.type(fill), x.shape[:2] + size), x, key=key)


def transposed_conv(g: Array, w: Array, window: Window, groups: int) -> Array:
    """Send each item of `g` back through `w` to the inputs in its window. Channels first.

    Unlike CONV_TRANSPOSE, a convolution has a gradient of its own, and is faster at stride 1.
    """
    rank, (outputs, inputs, *kernel) = len(window.size), w.shape
    flipped = INDEX(w, key=(..., *[(None, None, -1)] * rank))
    split = RESHAPE(flipped, shape=(groups, outputs // groups, inputs, *kernel))
    swapped = PERMUTE(split, axes=(0, 2, 1, *range(3, 3 + rank)))
    filters = RESHAPE(swapped, shape=(groups * inputs, outputs // groups, *kernel))
    axes = [*zip(window.spans, window.out, window.strides, window.padded, strict=True)]
    places: Key = (..., *((span - 1, span + (o - 1) * s, s) for span, o, s, _ in axes))
    spread = embedded(g, tuple(n + span - 1 for span, _, _, n in axes), places)
    geometry = {"strides": (1,) * rank, "pads": ((0, 0),) * rank, "dilations": window.dilations}
    whole = CONV(
        spread, filters, None, None, groups=groups, channels_last=False, activation=None, **geometry
    )
    return INDEX(whole, key=inside(window))


def _weight_grad(g: Array, x: Array, w: Array, window: Window, groups: int) -> Array:
    """One matrix product for each item of the kernel."""
    places = g.shape[0] * math.prod(window.out)

    def by_group(a: Array) -> Array:
        swapped = PERMUTE(a, axes=(1, 0, *range(2, a.ndim)))
        return RESHAPE(swapped, shape=(groups, a.shape[1] // groups, places))

    x, g = embedded(x, window.padded, inside(window)), by_group(g)
    met = (PERMUTE(by_group(INDEX(x, key=(..., *tap))), axes=(0, 2, 1)) for tap in window.taps())
    parts = [RESHAPE(MATMUL(g, items), shape=(*w.shape[:2], 1)) for items in met]
    return RESHAPE(CONCATENATE(*parts, axis=2), shape=w.shape)


def _grad(i: int, g: Array, y: Array, *operands: Array, activation: Any, **attrs: Any) -> Array:
    if activation:
        rule = activation.op.grad
        rule = partial(rule, 0) if callable(rule) else rule[0]
        z = CONV(*operands, activation=None, **attrs)
        g = rule(g, y, z, *activation.constants, **dict(activation.attrs))
    if i == 3:
        return g
    channels_last, groups, w = attrs.pop("channels_last"), attrs.pop("groups"), operands[1]
    g, x = (PERMUTE(a, axes=first_axes(a.ndim, channels_last)) for a in (g, operands[0]))
    if i == 2:
        return SUM(g, axis=(0, *range(2, g.ndim)), keepdims=False)
    window = windows.resolve(x.shape[2:], w.shape[2:], **attrs)
    if i == 1:
        return _weight_grad(g, x, w, window, groups)
    return PERMUTE(transposed_conv(g, w, window, groups), axes=own_axes(x.ndim, channels_last))


def _sample(
    x: Ints, w: Ints, bias: Ints | None = None, residual: Ints | None = None, **attrs: Any
) -> Sample:
    ones, none = (1,) * (len(x) - 2), ((0, 0),) * (len(x) - 2)
    plain: dict[str, Any] = {"groups": 1, "channels_last": False, "activation": None}
    geometry: dict[str, Any] = {"strides": ones, "pads": none, "dilations": ones}
    return Sample(x, w, bias, residual, **geometry | plain | attrs)


_MOBILE = Activation(
    HARD_SWISH, attrs=(("offset", 3.0), ("slope", 1 / 6)), then=((MULTIPLY, 0.75), (ADD, 0.25))
)

# activation(conv(x, w) + bias + residual).
CONV: Op = Op(
    "conv",
    _infer,
    _reference,
    native=partial(_lower, _native),
    onednn=partial(_lower, _onednn),
    auto=_auto,
    weights=(1,),
    grad=_grad,
    samples=[
        _sample((1, 4, 1, 1), (2, 4, 1, 1)),
        _sample((2, 6, 19), (4, 3, 3), (4,), groups=2, dilations=(2,), pads=((3, 1),)),
        _sample((1, 3, 14, 15), (20, 3, 5, 5), (20,), strides=(2, 2), pads="same_lower"),
        _sample((2, 7, 6, 9), (9, 1, 3, 3), groups=9, pads="same_upper", channels_last=True),
        _sample(
            (1, 17, 5, 6), (24, 17, 1, 1), (24,), (1, 24, 5, 6), activation=ACTIVATIONS["relu"]
        ),
        _sample((1, 2, 4, 5, 6), (3, 2, 2, 3, 2), activation=ACTIVATIONS["tanh"]),
        _sample(
            (1, 24, 9, 17), (24, 1, 5, 5), (24,), groups=24, pads="same_upper", activation=_MOBILE
        ),
    ],
    tolerance=DOTTED,
)
