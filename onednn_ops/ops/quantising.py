"""From real numbers to integers with a scale and a zero point, and back."""

import numpy as np

from onednn_ops.backends.native import integers
from onednn_ops.base.dtypes import F32, U8, Array
from onednn_ops.base.grids import Grid
from onednn_ops.base.spec import Spec
from onednn_ops.core import table
from onednn_ops.core.op import Op, Sample, Tolerance
from onednn_ops.core.table import COSTLY
from onednn_ops.ops.elementwise import elementwise


def scrambled(shape: tuple[int, ...], dtype: type[np.integer], shift: int = 0) -> Array:
    """Integers for samples. Each `shift` halves their range."""
    places = np.arange(np.prod(shape), dtype=np.uint32) + np.uint32(len(shape))
    mixed = (places * places + places) * np.uint32(0x9E3779B1) >> np.uint32(13)
    return (mixed.astype(dtype) >> shift).reshape(shape)


def quantise(x: Array, scale: Array, zero: Array) -> Array:
    """To the nearest even integer of the zero point's dtype. NaN gives the lowest."""
    limits = np.iinfo(zero.dtype)
    with np.errstate(all="ignore"):
        steps = np.rint(np.divide(x, scale, dtype=F32)) + zero.astype(F32)
    return np.fmin(np.fmax(steps, limits.min), limits.max).astype(zero.dtype)


def dequantise(q: Array, scale: Array, zero: Array) -> Array:
    return (q.astype(F32) - zero.astype(F32)) * scale


QUANTISE = elementwise(
    "quantise",
    quantise,
    lambda x, scale, zero: integers.quantised(x, scale, zero, zero.dtype),
    others_from=COSTLY,
    samples=[
        Sample((3, 70), np.array(0.03, F32), np.array(101, U8)),
        Sample((2, 5, 9), np.linspace(0.01, 0.5, 9, dtype=F32), scrambled((9,), np.int8)),
        Sample(np.arange(-9, 9, 0.5, dtype=F32), np.array(1, F32), np.array(-3, np.int16)),
    ],
)
DEQUANTISE = elementwise(
    "dequantise",
    dequantise,
    integers.dequantised,
    widens=True,
    samples=[
        Sample(scrambled((3, 70), np.uint8), np.array(0.03, F32), np.array(101, U8)),
        Sample(scrambled((5, 9), np.int8), np.full((5, 1), 0.7, F32), scrambled((5, 1), np.int8)),
    ],
    tolerance=Tolerance(ulps=1),
)


def _nearest_point(x: Array, grid: Grid) -> Array:
    limits = np.iinfo(grid.dtype)
    points = (np.arange(limits.min, limits.max + 1) - grid.zero) * grid.scale
    edges = (points[:-1] + points[1:]) / 2
    below, above = (np.searchsorted(edges, x, side) for side in ("left", "right"))
    even = np.where((below + limits.min - grid.zero) % 2, above, below)  # they differ in a tie
    return np.where(np.isnan(x), points[0], points[even])


# To a grid and back.
SNAP = elementwise(
    "snap",
    lambda x, grid: dequantise(quantise(x, *grid.operands), *grid.operands).astype(x.dtype),
    integers.snapped,
    restated=_nearest_point,
    samples=[Sample((3, 70), grid=Grid(1 / 32, 101, U8))],
)


def _spread(x: Array) -> tuple[Array, Array, Array]:
    x = x.astype(F32, copy=False)
    low, high = x.min(initial=0), x.max(initial=0)
    with np.errstate(all="ignore"):
        scale = np.asarray(F32.type(1) if low == high else (high - low) / F32.type(255))
    zero = quantise(np.asarray(-low), scale, np.zeros((), U8))
    return quantise(x, scale, zero), scale, zero


# uint8, with the scale and the zero point that fit the range of x and 0.
SPREAD = Op(
    "dynamic_quantise",
    lambda x: (Spec(x.shape, U8), Spec((), F32), Spec((), U8)),
    _spread,
    results=3,
    native=lambda b, out, x: integers.spread(b, x),
    auto=table.FORMULAS,
    arithmetic=None,
    samples=[Sample((1,)), Sample((5, 7), positive=True), Sample((3, 130, 131))],
)
