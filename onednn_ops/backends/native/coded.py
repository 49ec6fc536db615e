"""Weights held as 4-bit or 8-bit codes, laid out as `coding` in csrc/kernels/api.h describes."""

import math
from collections.abc import Callable

import numpy as np

from onednn_ops.backends.native.panels import PANEL
from onednn_ops.base.dtypes import BF16, F16, F32, U8, Array, DType
from onednn_ops.base.sizes import ceil_div
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.extension import lib
from onednn_ops.runtime.packed import Coding, Packed, aligned_empty
from onednn_ops.runtime.tensor import TYPES, Tensor

# From a matrix with a row for each output, to the shape that an operator gives its weights.
Arrangement = Callable[[Array], Array]


def joined(codes: Array, bits: int) -> Array:
    """Codes along the last axis as bytes, the first in the lowest bits."""
    each = 8 // bits
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % each)])
    return sum((codes[..., i::each] << (i * bits) for i in range(1, each)), codes[..., ::each])


def split(data: Array, bits: int) -> Array:
    codes = np.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)
    return codes.reshape(*data.shape[:-1], data.shape[-1] * 8 // bits)


def _narrowest(values: Array, *dtypes: DType) -> Array:
    """In the first of these that loses nothing, or else in fp32."""
    values = values.astype(F32)
    with np.errstate(all="ignore"):
        narrow = (values.astype(dtype) for dtype in dtypes)
        return next((x for x in narrow if np.array_equal(x.astype(F32), values)), values)


def _into_panels(part: Array, groups: int) -> Array:
    """From (outputs, blocks, items) to the bytes of (groups, panels, blocks, items, PANEL)."""
    part = part.reshape(groups, -1, *part.shape[1:])
    if spare := -part.shape[1] % PANEL:
        part = np.pad(part, [(0, 0), (0, spare), (0, 0), (0, 0)])
    panels = part.reshape(groups, -1, PANEL, *part.shape[2:]).transpose(0, 1, 3, 4, 2)
    return np.ascontiguousarray(panels).reshape(*panels.shape[:3], -1).view(U8)


def _from_panels(part: Array, dtype: DType, each: int) -> Array:
    items = np.ascontiguousarray(part).view(dtype).reshape(*part.shape[:3], -1, PANEL)
    columns = items.transpose(0, 1, 4, 2, 3).reshape(len(part), -1, *items.shape[2:4])
    return np.ascontiguousarray(columns[:, :each]).reshape(-1, *items.shape[2:4])


def encoded(
    data: Array,
    scales: Array,
    zeros: Array | None,
    bits: int,
    terms: int,
    dtype: DType,
    arrange: Arrangement = np.transpose,
    groups: int = 1,
    rounds_input: bool = False,
) -> Packed:
    """The weights (code - zero) * scale, as `dtype`. The scales are (outputs, blocks).

    `data` has the bytes of each block, whose codes are a multiple of 8. Without zero points, the
    middle code is 0.
    """
    outputs, block = len(data), data.shape[2] * 8 // bits
    scales = _narrowest(scales, BF16, F16)
    zeros = None if zeros is None or (zeros == 1 << bits - 1).all() else _narrowest(zeros, U8)
    words = np.ascontiguousarray(data).view(np.uint32)
    parts = [scales[..., None], *([] if zeros is None else [zeros[..., None]]), words]
    dtypes, parts = [part.dtype for part in parts], [_into_panels(part, groups) for part in parts]
    *ends, size = np.cumsum([part.shape[-1] for part in parts])
    panels = np.concatenate(parts, -1, out=aligned_empty((*parts[0].shape[:3], int(size)), U8))

    def decode(panels: Array) -> Array:
        parts = zip(np.split(panels, ends, -1), dtypes, strict=True)
        scales, *zeros, words = (_from_panels(*part, outputs // groups) for part in parts)
        values = split(words.view(U8), bits).astype(F32)
        values -= zeros[0] if zeros else 1 << bits - 1
        values *= scales.astype(F32)
        return arrange(values.reshape(outputs, -1)[:, :terms].astype(dtype, copy=False))

    coding = Coding(
        bits,
        block,
        terms,
        TYPES[scales.dtype],
        lib.T_OTHER if zeros is None else TYPES[zeros.dtype],
        math.gcd(block, lib.MOST_SPAN) if rounds_input else 0,
    )
    like = arrange(np.broadcast_to(dtype.type(0), (outputs, terms)))
    return Packed.coded(like, coding, panels.view(np.uint16), lambda held: decode(held.view(U8)))


def in_blocks(rows: Array, block: int) -> Array:
    """(outputs, terms) as (outputs, blocks, block), ending in zeros."""
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % block)]).reshape(len(rows), -1, block)


def rounded_rows(b: Builder, x: Tensor, coding: Coding) -> Tensor:
    """A matrix as bytes, for a product whose weights allow that."""
    rows, k = x.shape
    out = b.empty((rows, ceil_div(k, coding.span) * (coding.span // 4 + 2)), F32)
    b.emit("spans", {"out": out, "x": x}, coding._asdict())
    return out
