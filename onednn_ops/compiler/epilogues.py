"""Folds batch norm into convolutions, and bias, residual and activation into any product."""

from typing import Any

import numpy as np

from onednn_ops.base.dtypes import F32, F64
from onednn_ops.compiler.graph import Graph, Node, Value
from onednn_ops.compiler.rewrite import Match, Replacement, require, rewrite
from onednn_ops.ops.arithmetic import ADD, CLIP, MULTIPLY
from onednn_ops.ops.convolution import CONV
from onednn_ops.ops.matmul import ACTIVATIONS, LINEAR, MATMUL, Activation
from onednn_ops.ops.normalization import CHANNEL_AFFINE


def _rank(arg: Any) -> int | None:
    return arg.known_ndim if type(arg) is Value else getattr(arg, "ndim", None)


def _open_product(m: Match, value: Any) -> tuple[Any, list[Any], dict[str, Any]]:
    """A product with no activation yet: its op, (x, w, bias, residual) and attributes."""
    node = m.take(value, MATMUL, LINEAR, CONV)
    if node.op is MATMUL:
        require(_rank(node.args[1]) == 2)
        return LINEAR, [*node.args, None, None], {"activation": None}
    require(node.attrs["activation"] is None)
    return node.op, list(node.args), node.attrs


def _fold(m: Match, y: Any, scale: Any, shift: Any, aligned: bool) -> Replacement:
    """scale * conv + shift. Unless `aligned` with the channels already, they broadcast."""
    op, (x, w, bias, residual), attrs = _open_product(m, y)
    require(op is CONV and residual is None and not attrs["channels_last"])
    constants = [c for c in (w, bias, scale, shift) if c is not None]
    require(all(type(c) is np.ndarray and c.dtype == w.dtype in (F32, F64) for c in constants))
    per_channel = (len(w), *[1] * (w.ndim - 2))
    shapes = [per_channel[:1]] if aligned else [per_channel, (1, *per_channel)]
    require(all(c is None or (c.shape in shapes and np.isfinite(c).all()) for c in (scale, shift)))
    bias = np.zeros(len(w), w.dtype) if bias is None else bias
    if scale is not None:
        w, bias = w * scale.reshape(*per_channel, 1), bias * scale.ravel()
    return CONV, [x, w, bias if shift is None else bias + shift.ravel(), None], attrs


def fold_batch_norm(graph: Graph) -> None:
    rules: Any = {
        CHANNEL_AFFINE: [lambda m, root: _fold(m, root.args[0], root.args[1], root.args[2], True)],
        MULTIPLY: [lambda m, root: m.either(root, lambda y, c: _fold(m, y, c, None, False))],
        ADD: [lambda m, root: m.either(root, lambda y, c: _fold(m, y, None, c, False))],
    }
    rewrite(graph, rules)


def _addend(m: Match, root: Node) -> Replacement:
    def attempt(y: Any, addend: Any) -> Replacement:
        op, args, attrs = _open_product(m, y)
        require(args[3] is None and hasattr(type(addend), "shape"))
        is_bias = op is LINEAR and args[2] is None and _rank(addend) == 1
        args[2 if is_bias else 3] = addend
        return op, args, attrs

    return m.either(root, attempt)


def _activation(m: Match, root: Node) -> Replacement:
    op, args, attrs = _open_product(m, root.args[0])
    constants = tuple(map(m.number, root.args[1:]))
    require(all((c is None) == (a is None) for c, a in zip(constants, root.args[1:], strict=True)))
    return op, args, attrs | {"activation": Activation(root.op, constants, (*root.attrs.items(),))}


def fuse_epilogues(graph: Graph) -> None:
    activations = {CLIP, *(activation.op for activation in ACTIVATIONS.values())}
    rewrite(graph, {ADD: [_addend], **{op: [_activation] for op in activations}})
