"""The right side of a product, laid out as panels of 16 columns."""

from collections.abc import Callable, Hashable
from functools import partial

import numpy as np

from onednn_ops.base.dtypes import BF16, F32, Array
from onednn_ops.base.sizes import ceil_div
from onednn_ops.runtime.builder import Builder
from onednn_ops.runtime.extension import lib
from onednn_ops.runtime.packed import Coding, Packed
from onednn_ops.runtime.plan import compute
from onednn_ops.runtime.tensor import Tensor, constant

PANEL: int = lib.PANEL
HALVED = "its fp32 weights are stored as bf16, which loses nothing"
# Smaller weights stay in cache, where widening them costs more than reading them saves.
FEWEST_HALVED = 1 << 14


def pack(b: Builder, w: Tensor) -> Tensor:
    batch, (k, n) = w.shape[:-2], w.shape[-2:]
    panels = b.empty((*batch, ceil_div(n, PANEL), k, PANEL), w.dtype)
    b.emit("pack", {"out": panels, "x": w})
    return panels


def unpack(panels: Array, n: int) -> Array:
    if panels.dtype == BF16:
        panels = panels[..., np.arange(PANEL).reshape(-1, 2).T.ravel()]
    rows = np.swapaxes(panels, -3, -2)
    return np.array(rows.reshape(*rows.shape[:-2], -1)[..., :n], order="C")


def _holds_bf16(w: Array) -> Array:
    bits = w.view(np.uint32)
    # The first few items give most weights away.
    pieces = bits.flat[:64], bits
    return np.array(not any(np.bitwise_or.reduce(piece, None) & 0xFFFF for piece in pieces))


def halves(w: Packed | None) -> bool:
    """Whether these are fp32 weights that are bf16 values, as many checkpoints' are."""
    if w is None or w.coding or w.dtype != F32 or w.size < FEWEST_HALVED:
        return False
    return bool(w.beside("halves", _holds_bf16))


def coding_of(w: Tensor) -> Coding | None:
    return w.packed.coding if w.packed else None


def frozen(
    b: Builder,
    w: Packed,
    key: Hashable,
    lay_out: Callable[[Builder, Tensor], Tensor],
    undo: Callable[[Array], Array],
) -> Tensor:
    """Panels that are made once, and take the place of the plain weights."""
    if not halves(w):
        return constant(w.layout(key, partial(compute, lay_out, purpose=key), undo))

    def upper_halves(b: Builder, x: Tensor) -> Tensor:
        both = x.as_units(BF16)
        return lay_out(b, both.view(x.shape, both.strides[:-1], int(np.little_endian)))

    def widened(panels: Array) -> Array:
        return (undo(panels).view(np.uint16).astype(np.uint32) << 16).view(F32)

    b.remarks.append(HALVED)
    return constant(w.layout(key, partial(compute, upper_halves, purpose=(key, BF16)), widened))


def panels_of(b: Builder, w: Tensor) -> Tensor:
    """`w` as panels: made once if it is frozen, and otherwise on each call."""
    if not w.packed:
        return pack(b, w)
    if w.packed.coding:
        return constant(w.packed.codes()[0])
    n = int(w.shape[-1])
    return frozen(b, w.packed, "panels", pack, lambda panels: unpack(panels, n))
