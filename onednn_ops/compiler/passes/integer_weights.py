"""Weights as integers under fp32 arithmetic: those that a file has so, and those that we round."""

import math
from functools import partial
from typing import Literal

import numpy as np

from onednn_ops.backends.native import coded
from onednn_ops.base.dtypes import F32, U8, Array
from onednn_ops.base.sizes import ceil_div
from onednn_ops.base.spec import Spec
from onednn_ops.base.windows import first_axes, own_axes
from onednn_ops.compiler.graph import Node
from onednn_ops.compiler.passes.rewrite import require
from onednn_ops.core.op import Op, Sample, Tolerance
from onednn_ops.ops.convolution import CONV
from onednn_ops.runtime.packed import Packed

INT4_BLOCK = 32
# Where the outputs and the inputs are: (..., inputs, outputs), its transpose, or a convolution's.
Role = Literal["right", "left", "filters"]


def role_of(node: Node, place: int) -> tuple[Role, int]:
    """With the number of groups."""
    return (
        ("filters", node.attrs["groups"]) if node.op is CONV else ("right" if place else "left", 1)
    )


def _by_output(w: Array, role: Role) -> Array:
    """A view with the inputs last. A filter's channels are adjacent, as our kernels have them."""
    if role == "filters":
        return w.transpose(own_axes(w.ndim, True))
    return w.swapaxes(-1, -2) if role == "right" and w.ndim > 1 else w


def _arranged(rows: Array, shape: tuple[int, ...], role: Role) -> Array:
    w = rows.reshape(shape)
    return w.transpose(first_axes(w.ndim, True)) if role == "filters" else _by_output(w, role)


def _symmetric(w: Array, bits: int, role: Role) -> tuple[Array, Array, int]:
    """Steps from 0 as (outputs, blocks, block), each block's step, and the terms of an output."""
    turned = _by_output(w, role)
    rows = (
        turned.reshape(len(turned), -1)
        if role == "filters"
        else turned.reshape(-1, turned.shape[-1])
    )
    terms, most = rows.shape[1], (1 << bits - 1) - 1
    steps = coded.in_blocks(
        rows.astype(F32, copy=False), INT4_BLOCK if bits == 4 else ceil_div(terms, 8) * 8
    )
    scales = np.maximum(steps.max(-1), -steps.min(-1)) / F32.type(most)
    steps /= np.where(scales, scales, 1)[..., None]
    return np.rint(steps, out=steps).clip(-most, most, out=steps), scales, terms


def _rounded(w: Array, bits: int, role: Role) -> Array:
    """Weights that are not all finite have no scale, and stay as they are."""
    if not (w.size and np.isfinite(w).all()):
        return w.copy()
    steps, scales, terms = _symmetric(w, bits, role)
    rows = (steps * scales[..., None]).reshape(len(steps), -1)[:, :terms]
    return _arranged(rows, _by_output(w, role).shape, role).astype(w.dtype)


def _rounded_run_by_run(w: Array, bits: int, role: Role) -> Array:
    """For a matrix."""
    y = w.astype(F32)
    for row in (y.T if role == "right" else y) if np.isfinite(w).all() else ():
        for run in np.split(row, range(INT4_BLOCK, len(row), INT4_BLOCK) if bits == 4 else 1):
            step = np.abs(run).max() / F32.type(2 ** (bits - 1) - 1) or 1
            run[:] = np.rint(run / step) * step
    return y.astype(w.dtype)


ROUND_WEIGHTS = Op(
    "round_weights",
    lambda w, bits, role: Spec(w.shape, w.dtype),
    _rounded,
    remark="these weights may change, so NumPy rounds them on every call; `pack` them",
    rounds=True,
    restated=_rounded_run_by_run,
    samples=[Sample((40, 70), bits=n, role=role) for n in (4, 8) for role in ("left", "right")],
    tolerance=Tolerance(ulps=1),
)


def as_integers(w: Array, bits: int, role: Role, groups: int) -> Array | Packed:
    """Held as codes if our product reads them so, and else only rounded."""
    is_read = (
        w.shape[1] > 1 or groups == 1 if role == "filters" else role == "right" and w.ndim == 2
    )
    if not (is_read and w.size and len(w) % groups == 0 and np.isfinite(w).all()):
        return _rounded(w, bits, role)
    steps, scales, terms = _symmetric(w, bits, role)
    data = coded.joined((steps + (1 << bits - 1)).astype(U8), bits)
    arrange = partial(_arranged, shape=_by_output(w, role).shape, role=role)
    return coded.encoded(data, scales, None, bits, terms, w.dtype, arrange, groups)


def from_file(codes: Array, scales: Array, zeros: Array) -> Packed:
    """All three are (inputs, outputs), and the last two change only from block to block."""
    bits = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8}.get(codes.dtype.name, 0)
    require(bits and codes.ndim == 2 and codes.size)
    scales, zeros, terms = scales.astype(F32, copy=False), zeros.astype(np.int16), len(codes)
    changes = ((scales[1:] != scales[:-1]) | (zeros[1:] != zeros[:-1])).any(axis=1)
    block = math.gcd(*(np.flatnonzero(changes) + 1).tolist()) or ceil_div(terms, 8) * 8
    require(block % 8 == 0)
    offset = 0 if codes.dtype.name.startswith("u") else 1 << bits - 1
    unsigned = coded.in_blocks((codes.T.astype(np.int16) + offset).astype(U8), block)
    return coded.encoded(
        coded.joined(unsigned, bits), scales[::block].T, zeros[::block].T + offset, bits, terms, F32
    )
