"""Steps for exact products, convolutions and pooling of bytes, and for making bytes of floats."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onednn_ops.backends.native import byte_panels
from onednn_ops.backends.native.copies import reshape, zero_into
from onednn_ops.backends.native.formula import Formula, Term, times, within
from onednn_ops.backends.native.maps import convert, dense, evaluate_into, settled
from onednn_ops.backends.native.products import Epilogue, ending
from onednn_ops.backends.native.windows import pixels, slide
from onednn_ops.base.dtypes import F32, INT32, U8, Array, DType
from onednn_ops.base.errors import Refusal
from onednn_ops.base.grids import Grid
from onednn_ops.base.sizes import Dim, ceil_div, same
from onednn_ops.base.spec import Spec
from onednn_ops.base.windows import Window, first_axes, own_axes
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.extension import lib
from onednn_ops.runtime.tensor import Tensor, constant


def quantised(x: Term, scale: Term, zero: Term, dtype: DType) -> Term:
    limits = np.iinfo(dtype)
    bounds = [
        float(n) - float(zero) if np.isscalar(zero) else Formula("subtract", n, zero)  # type: ignore[arg-type]
        for n in (limits.min, limits.max)
    ]
    return within(F32, Formula("add", Formula("snap", Formula("divide", x, scale), *bounds), zero))


def dequantised(q: Term, scale: Term, zero: Term) -> Term:
    return within(F32, times(Formula("subtract", q, zero), scale))


def snapped(x: Term, grid: Grid) -> Term:
    steps = Formula("snap", Formula("divide", x, grid.scale), grid.low, grid.low + 255)
    return times(steps, grid.scale)


class Finish(NamedTuple):
    """What becomes of exact sums: see ops/integer_products.py."""

    scale: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    between: Grid | None = None
    residual_grid: Grid | None = None
    epilogue: Epilogue = None
    grid: Grid | None = None

    @property
    def dtype(self) -> DType:
        return self.grid.dtype if self.grid else F32 if self.scale else INT32

    def after_between(self, y: Term) -> Term:
        if self.residual:
            own = self.residual_grid
            y = Formula("add", y, dequantised(self.residual, *own[:2]) if own else self.residual)
        y = self.epilogue(y) if self.epilogue else y
        return quantised(y, *self.grid) if self.grid else y


def _options(finish: Finish, end: dict[str, object]) -> dict[str, object]:
    """The first grid's division is done once, to the scale."""
    between, grid, own = finish.between, finish.grid, finish.residual_grid
    options: dict[str, object] = {"divisor": 1.0, "factor": 1.0, "ending": end}
    if between:
        options |= {"divisor": between.scale, "step": between.scale, "step_low": between.low}
    if own:
        options |= {"residual_scale": own.scale, "residual_zero": own.zero}
    if grid:
        late = between or finish.residual or end
        options |= {"factor": 1 / grid.scale} if late else {"divisor": grid.scale}
        options["zero"] = grid.zero
    return options


def _per_channel(b: Builder, x: Tensor | None, dtype: DType | None = None) -> Tensor | None:
    if x is None:
        return None
    x = dense(b, x, dtype)
    return x.view((1,), (0,)) if same(x.size, 1) else x.dense_as(x.size)


def _panels(
    b: Builder,
    w: Tensor,
    groups: int,
    rows: Callable[[Array], Array],
    undo: Callable[[Array], Array],
) -> Tensor:
    """`rows` gives w's values with a row for each output, and `undo` takes those back."""
    n, k = rows(np.broadcast_to(np.uint8(0), [*map(int, w.shape)])).shape
    if k > byte_panels.MOST_TERMS:
        raise Refusal(f"a sum has more than {byte_panels.MOST_TERMS} terms")
    dtype, each = w.dtype, n // groups

    def make(values: Array) -> Array:
        return byte_panels.pack(rows(values).reshape(groups, each, k))

    def values(made: Array) -> Array:
        return undo(byte_panels.unpack(made, each, k, dtype).reshape(n, k))

    if w.packed:
        return constant(w.packed.layout(("bytes", groups), make, values))
    made = b.empty(byte_panels.shape_of(groups, each, k), U8)
    b.emit_host(lambda out, given: np.copyto(out, make(given)), [made, w])
    b.remarks.append("its weights are not constants, so NumPy packs them on every call")
    return made


def _in_pairs(b: Builder, w: Tensor, zero: Tensor | None) -> Tensor:
    channels, taps = w.shape[0], math.prod(w.shape[1:])
    by_tap, zero = reshape(b, w, (channels, taps)).permute((1, 0)), _per_channel(b, zero)
    pairs = b.empty((ceil_div(taps, 2), channels, 2), np.dtype(np.int16))
    zero_into(b, pairs)
    for first in 0, 1:
        shape = ceil_div(taps - first, 2), channels
        own = by_tap.view(
            shape, (2 * by_tap.strides[0], by_tap.strides[1]), first * by_tap.strides[0]
        )
        if own.size:
            evaluate_into(
                b, pairs.view(shape, pairs.strides[:2], first), Formula("subtract", own, zero or 0)
            )
    return pairs


def _emit(
    b: Builder,
    kernel: str,
    operands: dict[str, Tensor | None],
    x: Tensor,
    channels: Dim,
    window: Window,
    finish: Finish,
) -> Tensor:
    end, pending = ending(finish.epilogue, activates=not finish.grid)
    own = finish._replace(grid=None) if pending else finish
    shape, residual, bias = (x.shape[0], channels, *window.out), own.residual, own.bias
    y = b.empty(shape, own.dtype, own_axes(x.ndim, True))
    operands = operands | {
        "out": pixels(b, y, y.dtype),
        "scale": _per_channel(b, own.scale, F32),
        "bias": bias and dense(b, bias, INT32 if bias.dtype == INT32 else F32),
        "residual": residual and pixels(b, residual, residual.dtype if own.residual_grid else F32),
    }
    slide(b, kernel, x, window, operands, _options(own, end), x.dtype)
    if not pending:
        return y
    return convert(
        b, Finish(epilogue=pending, grid=finish.grid).after_between(y), shape, finish.dtype
    )


def _zeros(
    b: Builder, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None
) -> dict[str, Tensor | None]:
    """Unsigned weights are packed less 128, so they have a zero point even if none is given."""
    w_zero = w_zero or (constant(np.zeros((), U8)) if w.dtype == U8 else None)
    return {"x_zero": x_zero, "w_zero": _per_channel(b, w_zero)}


def conv(
    b: Builder,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None,
    w_zero: Tensor | None,
    window: Window,
    groups: int,
    finish: Finish,
) -> Tensor:
    if groups == w.shape[0] == x.shape[1] > 1:
        operands = {"weights": settled(b, _in_pairs, w, w_zero), "x_zero": x_zero, "w_zero": None}
        return _emit(b, "byte_window", operands, x, groups, window, finish)
    last = own_axes(w.ndim, True)
    shape = [int(w.shape[axis]) for axis in last]
    panels = _panels(
        b,
        w,
        groups,
        lambda filters: filters.transpose(last).reshape(shape[0], -1),
        lambda rows: rows.reshape(shape).transpose(first_axes(len(shape), True)),
    )
    operands = {"weights": panels, **_zeros(b, w, x_zero, w_zero)}
    return _emit(b, "integer", operands, x, w.shape[0], window, finish)


def product(
    b: Builder, x: Tensor, w: Tensor, x_zero: Tensor | None, w_zero: Tensor | None, finish: Finish
) -> Tensor:
    """Of matrices: a convolution whose pixels are the rows."""

    def as_image(t: Tensor) -> Tensor:
        return t.view((1, *t.shape[::-1]), (0, *t.strides[::-1]))

    rows, one, none = x.shape[:1], (1,), (0,)
    window = Window(rows, rows, one, one, one, none, none)
    operands = {
        "weights": _panels(b, w, 1, np.transpose, np.transpose),
        **_zeros(b, w, x_zero, w_zero),
    }
    finish = finish._replace(residual=finish.residual and as_image(finish.residual))
    y = _emit(b, "integer", operands, as_image(x), w.shape[1], window, finish)
    return y.view(y.shape[:0:-1], y.strides[:0:-1])


def max_pool(b: Builder, out: Spec, x: Tensor, window: Window) -> Tensor:
    y = b.empty(out.shape, x.dtype, own_axes(x.ndim, True))
    absent = dict.fromkeys(("weights", "x_zero", "w_zero", "scale", "bias", "residual"))
    operands = {"out": pixels(b, y, y.dtype), **absent}
    slide(b, "byte_window", x, window, operands, {}, x.dtype)
    return y


def spread(b: Builder, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x as uint8, in the same order, with the scale and the zero point that fit its range."""
    order = x.order
    flat, extremes = dense(b, x, F32, order).dense_as(x.size), b.empty((lib.MOST_PARTS, 2), F32)
    y, scale, zero = b.empty(x.shape, U8, order), b.empty((), F32), b.empty((), U8)
    b.emit("extremes", {"out": extremes, "x": flat})
    operands = {"x": flat, "extremes": extremes, "scale": scale, "zero": zero}
    b.emit("spread", {"out": y.dense_as(x.size), **operands})
    return y, scale, zero
