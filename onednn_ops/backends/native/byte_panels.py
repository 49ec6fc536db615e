"""Weights of one byte, laid out as `byte_panel` in csrc/kernels/api.h describes."""

import numpy as np

from onednn_ops.backends.native.panels import PANEL
from onednn_ops.base.dtypes import I8, INT32, U8, Array, DType
from onednn_ops.base.sizes import ceil_div
from onednn_ops.runtime.extension import ffi, lib
from onednn_ops.runtime.packed import aligned_empty

OCTET = 8 * PANEL  # the bytes of 8 terms
MOST_TERMS = 8 << 16
# Weights of one sign that add up to more than this can saturate 16 bits, once multiplied by 255.
SAFE_SUM = 128
_ORDER: int = ffi.offsetof("byte_panel", "order")


def shape_of(groups: int, n: int, k: int) -> tuple[int, int, int]:
    octets = ceil_div(k, 8)
    head = _ORDER + 2 * octets * lib.ops_sums_pairs()
    return groups, ceil_div(n, PANEL), ceil_div(head, 64) * 64 + octets * OCTET


def signed(w: Array) -> Array:
    return w if w.dtype == I8 else (w ^ 128).view(I8)


def _risks(octets: Array) -> Array:
    """For each: 0 if sums of two pairs are safe, 1 if only pairs are, and else 2."""
    risks = np.zeros(octets.shape[:-3], U8)
    for part in np.maximum(octets, 0).view(U8), -np.minimum(octets, 0).view(U8):
        both = part.view(np.uint16)
        pairs = (both & 255) + (both >> 8)
        for risk, sums in (1, pairs[..., 0, :, :] + pairs[..., 1, :, :]), (2, pairs):
            risks[(sums.reshape(*risks.shape, -1).max(-1) > SAFE_SUM) & (risks < risk)] = risk
    return risks


def pack(w: Array) -> Array:
    """w is (groups, columns, terms)."""
    groups, n, k = w.shape
    made, count = aligned_empty(shape_of(groups, n, k), U8), ceil_div(k, 8)
    padded = np.zeros((groups, made.shape[1] * PANEL, 8 * count), I8)
    padded[:, :n, :k] = signed(w)
    quads = padded.view(INT32).reshape(groups, -1, PANEL, 2 * count).swapaxes(2, 3)
    octets = np.ascontiguousarray(quads).view(I8).reshape(groups, -1, count, 2, PANEL, 4)
    fields = made[..., :_ORDER].view(INT32)
    fields[..., :PANEL] = padded.sum(-1, INT32).reshape(groups, -1, PANEL)
    if lib.ops_sums_pairs():
        risks = _risks(octets)
        fields[..., PANEL], fields[..., PANEL + 1] = (risks < 1).sum(-1), (risks < 2).sum(-1)
        _order(made, count)[...] = order = risks.argsort(kind="stable")
        octets = octets[(*np.indices(order.shape, sparse=True)[:2], order)]
    made[..., -count * OCTET :] = octets.view(U8).reshape(groups, -1, count * OCTET)
    return made


def _order(made: Array, count: int) -> Array:
    return made[..., _ORDER : _ORDER + 2 * count].view(np.uint16)


def unpack(made: Array, n: int, k: int, dtype: DType) -> Array:
    groups, count = len(made), ceil_div(k, 8)
    octets = made[..., -count * OCTET :].reshape(groups, -1, count, OCTET)
    if lib.ops_sums_pairs():
        places = _order(made, count).argsort()
        octets = octets[(*np.indices(places.shape, sparse=True)[:2], places)]
    quads = np.ascontiguousarray(octets).view(INT32).reshape(groups, -1, 2 * count, PANEL)
    rows = np.ascontiguousarray(quads.swapaxes(2, 3)).view(U8).reshape(groups, -1, 8 * count)
    return rows[:, :n, :k].view(I8) if dtype == I8 else rows[:, :n, :k] ^ 128
