"""Where PyTorch's ONNX exporter is wrong or has nothing, or would hide an operator that we fuse."""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from onnxscript import ir, opset23
from torch import Tensor
from torch._export.utils import _collect_all_valid_cia_ops, _get_decomp_for_cia
from torch.export import exported_program
from torch.nn import functional
from torch.onnx._internal.exporter import _decomp, _registration

aten = torch.ops.aten
OPSET = 23
UFUNCS = "numpy"  # the domain of nodes that are named after a ufunc
ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_UPSAMPLING = (aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec)
_KEPT_WHOLE = (aten.lstm.input, aten.gru.input, *_UPSAMPLING)  # tracing would spell them out


def _attention(
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: ir.Value | None = None,
    scale: float | None = None,
) -> tuple[ir.Value]:
    """The second result is only for gradients."""
    if attn_mask is not None and attn_mask.shape[-1] == 1:  # ONNX would pad it
        attn_mask = opset23.Expand(attn_mask, opset23.Shape(key, start=2, end=3))
    y, *_ = opset23.Attention(query, key, value, attn_mask, is_causal=is_causal, scale=scale)
    return (y,)


def _ufunc(name: str, *operands: ir.Value | float) -> ir.Value:
    """ONNX lacks these, and the exporter's formulas lose digits or overflow."""
    node = opset23.Max(*operands).producer()  # which gives numbers the dtype of the tensor
    node.domain, node.op_type, node.version = UFUNCS, name, 1
    return node.outputs[0]


def _rounded_quotient(a: ir.Value, b: ir.Value, rounding_mode: str | None = None) -> ir.Value:
    """The exporter divides integers in float32."""
    if rounding_mode == "floor":
        return _ufunc("floor_divide", a, b)
    quotient = opset23.Div(a, b)
    return _ufunc("trunc", quotient) if rounding_mode and not a.dtype.is_integer() else quotient


def _copy(target: ir.Value, source: ir.Value, non_blocking: bool = False) -> ir.Value:
    """The exporter does not broadcast."""
    return opset23.Expand(opset23.Cast(source, to=target.dtype), opset23.Shape(target))


def _embedding(table: ir.Value, rows: ir.Value, *_: object) -> ir.Value:
    """A negative row is an error, where ONNX would count it from the end."""
    beyond = opset23.Sub(rows, opset23.CastLike(opset23.Gather(opset23.Shape(table), 0), rows))
    return opset23.Gather(table, opset23.Where(opset23.Less(rows, 0), beyond, rows))


def _as_strided(
    x: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """Pooling an image with its channels last ends in one that moves nothing."""
    steps = zip(size, stride, x.stride(), strict=False)
    if (
        storage_offset is None
        and (*size,) == x.shape
        and all(n == 1 or a == b for n, a, b in steps)
    ):
        return aten.alias(x)
    return NotImplemented


def _add(a: Tensor, b: Tensor | float, alpha: float = 1) -> Tensor:
    """ONNX adds no masks."""
    masks = all(getattr(x, "dtype", None) is torch.bool for x in (a, b))
    return torch.logical_or(a, b) if masks and alpha else NotImplemented


def _upsample(op: torch._ops.OpOverload, x: Tensor, size: object, *more: Any) -> Tensor:
    """ONNX rounds positions as PyTorch does only where the factors are whole."""
    *flags, factors = more
    if all(n == int(n) for n in factors) if factors else op is aten.upsample_bilinear2d.vec:
        return NotImplemented
    if factors:  # eager mode goes by the lengths where they stay the same, or for "nearest" double
        limit = 3 if op is aten.upsample_nearest2d.vec else 2
        pairs = zip(x.shape[2:], factors, strict=True)
        factors = [by // 1 if 1 < by < limit and by % 1 * n < 1 else by for n, by in pairs]
    return torch._decomp.decomposition_table[op](x, size, *flags, factors)


def _split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    """Slices are free, where the exporter's sequences run in Python."""
    return [aten.slice(x, dim, *span) for span in pairwise(accumulate(sizes, initial=0))]


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    scale_1: Tensor,
    shift_1: Tensor,
    scale_2: Tensor,
    shift_2: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """nn.TransformerEncoderLayer's fast path, in which any item of a mask but 0 hides a key."""
    batch, length, _ = x.shape
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == 1 else mask) == 0

    def attend(rows: Tensor) -> Tensor:
        qkv = functional.linear(rows, qkv_weight, qkv_bias).view(batch, length, 3, heads, -1)
        y = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), mask)
        return functional.linear(y.transpose(1, 2).reshape(-1, width), out_weight, out_bias)

    def feed_forward(rows: Tensor) -> Tensor:
        activation = functional.gelu if use_gelu else functional.relu
        hidden = activation(functional.linear(rows, up_weight, up_bias))
        return functional.linear(hidden, down_weight, down_bias)

    rows = x.reshape(-1, width)
    for block, *affine in (attend, scale_1, shift_1), (feed_forward, scale_2, shift_2):
        if norm_first:
            rows = rows + block(functional.layer_norm(rows, (width,), *affine, eps))
        else:
            rows = functional.layer_norm(rows + block(rows), (width,), *affine, eps)
    return rows.view(x.shape)


_AS_UFUNCS = {
    "arctan2": [aten.atan2.default],
    "copysign": [aten.copysign.Tensor],
    "expm1": [aten.expm1.default],
    "floor_divide": [aten.floor_divide.default, aten.floor_divide.Scalar, operator.floordiv],
    "fmax": [aten.fmax.default],
    "fmin": [aten.fmin.default],
    "hypot": [aten.hypot.default],
    "log1p": [aten.log1p.default],
    "logaddexp": [aten.logaddexp.default],
    "logaddexp2": [aten.logaddexp2.default],
    "remainder": [aten.remainder.Tensor, aten.remainder.Scalar],
}
_TO_ONNX: dict[object, Callable[..., object]] = {
    **{op: partial(_ufunc, name) for name, ops in _AS_UFUNCS.items() for op in ops},
    ATTENTION: _attention,
    aten.copy.default: _copy,
    aten.div.Tensor_mode: _rounded_quotient,
    aten.embedding.default: _embedding,
}
_TO_ATEN = {
    **{op: partial(_upsample, op) for op in _UPSAMPLING},
    aten.add.Tensor: _add,
    aten.sign.default: lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),  # 0 for NaN
    aten.split_with_sizes.default: _split_with_sizes,
    aten.sort.stable: lambda x, stable, dim=-1, descending=False: aten.sort(x, dim, descending),
    aten.as_strided.default: _as_strided,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
# PyTorch's own decompositions of these serve better than the exporter's translations.
_DECOMPOSED = {
    *(aten.split.Tensor, aten.unsafe_split.Tensor, aten.unbind.int, aten.xlogy.Tensor),
    *(aten.native_batch_norm.default, aten._native_batch_norm_legit.no_stats),
    *(aten._native_batch_norm_legit_functional.default, aten.celu.default),
}
# The exporter ignores or mistakes these arguments: whenever they are given, or at this value.
MISTRANSLATED = {
    aten.avg_pool2d.default: ("divisor_override", None),
    aten.avg_pool3d.default: ("divisor_override", None),
    aten.scatter_reduce.two: ("reduce", "mean"),
}
# It is wrong about these too, or makes a loop of them that is far slower than PyTorch.
UNTRANSLATED = {
    *(aten.as_strided.default, aten.unique_consecutive.default, aten.angle.default),
    *(aten._upsample_bilinear2d_aa.default, aten._upsample_bicubic2d_aa.default),
    *(aten._embedding_bag.default, aten._embedding_bag_forward_only.default),
}


@cache
def registry() -> _registration.ONNXRegistry:
    made = _registration.ONNXRegistry.from_torchlib(OPSET)
    for target, function in _TO_ONNX.items():
        made.register_op(target, function)
    return made


@cache
def decompositions() -> dict[torch._ops.OpOverload, Callable[..., object]]:
    kept = {*_decomp.get_onnx_implemented_overloads(registry()), aten.lift_fresh.default}
    return _decomp.create_onnx_friendly_decomposition_table(kept - _DECOMPOSED) | _TO_ATEN


@cache
def whole_decompositions() -> dict[torch._ops.OpOverload, Callable[..., object]]:
    """With those that AOTAutograd makes unasked, so that torch.export gives the same operators."""
    composite = {*_collect_all_valid_cia_ops()}.difference(_KEPT_WHOLE)
    return {op: _get_decomp_for_cia(op) for op in composite} | decompositions()


def keeping_whole() -> AbstractContextManager[None]:
    """As torch.export does while it traces."""
    keep = exported_program._special_op_to_preserve_cia
    return exported_program._override_composite_implicit_decomp(dict.fromkeys(_KEPT_WHOLE, keep))
