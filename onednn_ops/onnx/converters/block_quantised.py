"""Weights that are quantised in blocks. They stay at their own size."""

import math
from typing import Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onednn_ops.backends.native import coded
from onednn_ops.base.dtypes import F32, U8, Array, is_float
from onednn_ops.base.sizes import ceil_div
from onednn_ops.onnx.converters.registry import (
    MICROSOFT,
    cast,
    check_floats,
    check_shape,
    converter,
    part,
    reshape,
)
from onednn_ops.onnx.converters.shapes import repeated
from onednn_ops.ops.arithmetic import ADD, MULTIPLY, SUBTRACT
from onednn_ops.ops.indexing import TAKE
from onednn_ops.ops.matmul import MATMUL
from onednn_ops.ops.quantising import DEQUANTISE
from onednn_ops.ops.views import cut
from onednn_ops.runtime.packed import Packed

Bits = Literal[2, 4, 8]
ROUNDS_TO_BYTES = 4  # the `accuracy_level` that allows it


def _shaped(name: str, values: Array, *shape: int) -> Array:
    """Files have these with all their axes, or with the last ones run together."""
    forms = {(*shape[:axis], math.prod(shape[axis:])) for axis in range(len(shape))}
    if values.shape not in forms:
        raise ValueError(f"{name} must have shape {shape}, got {values.shape}")
    return values.reshape(shape)


def _zero_points(zeros: Array, scales: Array, bits: int) -> Array:
    n, blocks = scales.shape
    if is_float(zeros.dtype):
        return _shaped("zero_points", zeros, n, blocks).astype(F32)
    if zeros.dtype != U8:
        raise TypeError(f"zero_points must be uint8 or floats, got {zeros.dtype}")
    return coded.split(_shaped("zero_points", zeros, n, ceil_div(blocks * bits, 8)), bits)[
        :, :blocks
    ]


def _weights(
    data: Array,
    scales: Array,
    zeros: Array | None,
    groups: Array | None,
    bits: int,
    block: int,
    k: int,
    rounds: bool,
) -> Array | Packed:
    if groups is None and block % 8 == 0:
        data = coded.joined(coded.split(data, 2), 4) if bits == 2 else data
        zeros = np.full(scales.shape, 2, U8) if bits == 2 and zeros is None else zeros
        return coded.encoded(
            data, scales, zeros, max(bits, 4), k, scales.dtype, rounds_input=rounds
        )
    groups = np.arange(k) // block if groups is None else groups[:k]
    if groups.shape != (k,) or not (groups.min() >= 0 and groups.max() < scales.shape[1]):
        raise ValueError(f"g_idx must give one of {scales.shape[1]} blocks for each of {k} inputs")
    codes = coded.split(data, bits)[..., :block].reshape(len(data), -1)[:, :k].astype(F32)
    centred = codes - (1 << bits - 1 if zeros is None else zeros[:, groups])
    return (centred * scales[:, groups].astype(F32)).astype(scales.dtype).T


@converter("MatMulNBits", domain=MICROSOFT)
def matmul_nbits(
    a: Array,
    b: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    bits: Bits = 4,
    block_size: int,
    weight_prepacked: Literal[0] = 0,
) -> Array:
    check_floats(a, scales, bias)
    check_shape("the bias", bias, N)
    if min(K, N, block_size) < 1:
        raise ValueError(f"K, N and block_size must be positive, got {K}, {N} and {block_size}")
    if b.dtype != U8:
        raise TypeError(f"B must be uint8, got {b.dtype}")
    blocks, fit = (
        ceil_div(K, block_size),
        f"for K={K}, N={N}, bits={bits} and block_size={block_size},",
    )
    data = _shaped(f"{fit} B", np.asarray(b), N, blocks, ceil_div(block_size * bits, 8))
    scales = _shaped(f"{fit} scales", np.asarray(scales), N, blocks)
    zeros = None if zero_points is None else _zero_points(np.asarray(zero_points), scales, bits)
    groups, rounds = None if g_idx is None else np.asarray(g_idx), accuracy_level == ROUNDS_TO_BYTES
    y = MATMUL(a, _weights(data, scales, zeros, groups, bits, block_size, K, rounds))
    return y if bias is None else ADD(y, bias)


def _fields(data: Array, bits: int) -> Array:
    """The codes that the bytes along the last axis hold, in fp32."""
    if bits == 8:
        return cast(data, F32)
    lowered = np.ldexp(F32.type(1), -np.arange(0, 8, bits))
    shifted = np.floor(MULTIPLY(reshape(cast(data, F32), *data.shape, 1), lowered))
    codes = SUBTRACT(shifted, MULTIPLY(np.floor(MULTIPLY(shifted, 0.5**bits)), 2.0**bits))
    return reshape(codes, *data.shape[:-1], data.shape[-1] * 8 // bits)


@part("GatherBlockQuantized")
def _decoded(
    data: Array, scales: Array, zeros: Array, *, bits: int, width: int, axis: int, block: int
) -> Array:
    """`axis` counts from the end. `width` is the number of codes along the last."""
    codes = cut(_fields(data, bits), -1, 0, width)
    length = codes.shape[axis]
    spread = (
        cut(repeated(cast(x, F32), axis % x.ndim, min(block, length)), axis, 0, length)
        if x.ndim
        else x
        for x in (scales, zeros)
    )
    return cast(DEQUANTISE(codes, *spread), scales.dtype)


@converter(
    "GatherBlockQuantized",
    domain=MICROSOFT,
    dtypes=lambda data, indices, scales, _: scales.dtype,
    ranks=lambda data, indices, *_: data.ndim + indices.ndim - 1,
)
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    bits: Bits = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """Only the rows that are asked for are decoded."""
    data, scales = np.asarray(data), np.asarray(scales)
    zeros = None if zero_points is None else np.asarray(zero_points)
    check_floats(scales)
    if data.dtype.name not in ("uint8", "uint4", "int4"):
        raise NotImplementedError(f"cannot honour data of {data.dtype}")
    if zeros is not None and zeros.dtype != data.dtype:
        raise TypeError(f"zero_points are {zeros.dtype}, and the data is {data.dtype}")
    picked, axis = (normalize_axis_index(each, data.ndim) for each in (gather_axis, quantize_axis))
    in_bytes, last = data.dtype == U8, data.ndim - 1
    shape = (*data.shape[:-1], data.shape[-1] * (8 // bits if in_bytes else 1))
    blocks = (*shape[:axis], ceil_div(shape[axis], max(block_size, 1)), *shape[axis + 1 :])
    if block_size < 1 or scales.shape != blocks:
        raise ValueError(
            f"scales of shape {scales.shape} do not fit axis {axis} of shape {shape}"
            f" in blocks of {block_size}"
        )
    if zeros is not None:
        stored = (*blocks[:-1], ceil_div(blocks[-1] * bits, 8)) if in_bytes else blocks
        check_shape("zero_points", zeros, *stored)
        zeros = coded.split(zeros, bits)[..., : blocks[-1]] if in_bytes else zeros
    default = 1 << bits - 1 if in_bytes else 0
    zeros = np.array(default, U8) if zeros is None else zeros
    if not in_bytes:  # onnx gives them a byte each
        bits, offset = 4, 8 * (data.dtype.name == "int4")
        data, zeros = ((x.astype(np.int8) + offset).astype(U8) for x in (data, zeros))
        data, zeros = coded.joined(data, bits), np.asarray(zeros)
    how = {"bits": bits, "width": shape[-1], "axis": axis - data.ndim, "block": block_size}
    if picked in (axis, last):  # what is picked is no whole block, or no whole byte
        return TAKE(_decoded(data, scales, zeros, **how), indices, axis=picked)
    if axis < picked:
        how["axis"] = axis - data.ndim + 1 - indices.ndim
    return _decoded(
        *(TAKE(x, indices, axis=picked) if x.ndim else x for x in (data, scales, zeros)), **how
    )
