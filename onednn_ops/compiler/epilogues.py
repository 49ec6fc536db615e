"""Folds batch norm into convolutions, and bias, residual and activation into any product."""

from typing import Any

import numpy as np

from onednn_ops.base.dtypes import F32, F64, Array
from onednn_ops.base.spec import Shape
from onednn_ops.base.windows import join_shape
from onednn_ops.compiler.graph import Graph, Node, Value
from onednn_ops.compiler.rewrite import Match, Replacement, Rule, require, rewrite
from onednn_ops.core.op import Op
from onednn_ops.ops.arithmetic import ADD, CLIP, DIVIDE, MULTIPLY, SUBTRACT
from onednn_ops.ops.convolution import CONV
from onednn_ops.ops.matmul import ACTIVATIONS, LINEAR, MATMUL, Activation
from onednn_ops.ops.normalization import CHANNEL_AFFINE
from onednn_ops.ops.views import RESHAPE


def _rank(arg: Any) -> int | None:
    return arg.known_ndim if type(arg) is Value else getattr(arg, "ndim", None)


def _open_product(m: Match, value: Any) -> tuple[Any, list[Any], dict[str, Any]]:
    """A product with no activation yet: its op, (x, w, bias, residual) and attributes."""
    if m.peek(value, RESHAPE) and value.known_shape:
        return _regrouped(m, m.take(value, RESHAPE).args[0], value.known_shape)
    node = m.take(value, MATMUL, LINEAR, CONV)
    if node.op is MATMUL:
        require(_rank(node.args[1]) == 2)
        return LINEAR, [*node.args, None, None], {"activation": None}
    require(node.attrs["activation"] is None)
    return node.op, list(node.args), node.attrs


def _regrouped(m: Match, product: Any, shape: Shape) -> tuple[Any, list[Any], dict[str, Any]]:
    """A reshape that keeps a product's rows whole can be done to its operand instead."""
    op, (x, w, bias, residual), attrs = _open_product(m, product)
    require(op is LINEAR and residual is None and shape[-1] == w.shape[-1])
    require(bias is None or bias.ndim == 1)
    return op, [m.add(RESHAPE, x, shape=(*shape[:-1], x.shape[-1])), w, bias, None], attrs


def _open_conv(m: Match, y: Any) -> tuple[list[Any], dict[str, Any]]:
    op, args, attrs = _open_product(m, y)
    _, w, bias, residual = args
    require(op is CONV and residual is None and type(w) is np.ndarray and w.dtype in (F32, F64))
    require(bias is None or (type(bias) is np.ndarray and bias.dtype == w.dtype))
    return args, attrs


def _channel_vector(constant: Any, w: Array, shape: Shape) -> Array:
    """A constant that broadcasts to `shape`, as one finite number for each of w's filters."""
    require(type(constant) in (int, float, np.ndarray))
    require(getattr(constant, "dtype", w.dtype) == w.dtype and np.ndim(constant) <= len(shape))
    values = np.asarray(constant, w.dtype)
    require(all(n in (1, full) for n, full in zip(values.shape[::-1], shape[::-1], strict=False)))
    require(np.isfinite(values).all())
    return np.broadcast_to(values, shape).ravel()


def _folded(args: list[Any], op: Op, vector: Array) -> list[Any]:
    """A convolution's operands, such that it gives op(its result, vector)."""
    x, w, bias, _ = args
    bias = np.zeros(len(w), w.dtype) if bias is None else bias
    assert op.reference
    if op in (MULTIPLY, DIVIDE):
        require(op is MULTIPLY or vector.all())
        w = op.reference(w, vector.reshape(-1, *[1] * (w.ndim - 1)))
    return [x, w, op.reference(bias, vector), None]


def _fold_affine(m: Match, root: Node) -> Replacement:
    args, attrs = _open_conv(m, root.args[0])
    require(not attrs["channels_last"])
    for op, constant in zip((MULTIPLY, ADD), root.args[1:], strict=True):
        args = _folded(args, op, _channel_vector(constant, args[1], args[1].shape[:1]))
    return CONV, args, attrs


def _fold_arithmetic(m: Match, root: Node) -> Replacement:
    def attempt(y: Any, constant: Any) -> Replacement:
        args, attrs = _open_conv(m, y)
        w = args[1]
        shape = join_shape(1, len(w), (1,) * (w.ndim - 2), attrs["channels_last"])
        return CONV, _folded(args, root.op, _channel_vector(constant, w, shape)), attrs

    return m.either(root, attempt) if root.op in (ADD, MULTIPLY) else attempt(*root.args)


def fold_batch_norm(graph: Graph) -> None:
    arithmetic = {op: [_fold_arithmetic] for op in (ADD, SUBTRACT, MULTIPLY, DIVIDE)}
    with np.errstate(all="ignore"):
        rewrite(graph, {CHANNEL_AFFINE: [_fold_affine], **arithmetic})


def _addend(m: Match, root: Node) -> Replacement:
    def attempt(y: Any, addend: Any) -> Replacement:
        op, args, attrs = _open_product(m, y)
        require(args[3] is None and hasattr(type(addend), "shape"))
        if (shape := root.outputs[0].known_shape) is not None:
            require(y.shape == shape and (op is LINEAR or addend.shape == shape))
        is_bias = op is LINEAR and args[2] is None and _rank(addend) == 1
        args[2 if is_bias else 3] = addend
        return op, args, attrs

    return m.either(root, attempt)


def _activation(m: Match, root: Node) -> Replacement:
    op, args, attrs = _open_product(m, root.args[0])
    constants = tuple(map(m.number, root.args[1:]))
    require(all((c is None) == (a is None) for c, a in zip(constants, root.args[1:], strict=True)))
    return op, args, attrs | {"activation": Activation(root.op, constants, (*root.attrs.items(),))}


RULES: dict[Op, list[Rule]] = {
    ADD: [_addend],
    **{op: [_activation] for op in (CLIP, *(a.op for a in ACTIVATIONS.values()))},
}


def fuse_epilogues(graph: Graph) -> None:
    rewrite(graph, RULES)


def split_broadcasts(graph: Graph) -> None:
    """Take back residuals that were fused into a convolution, and turn out not to have its shape.

    No kernel adds those, so the whole convolution would be left to NumPy.
    """
    rewrite(graph, {CONV: [_split]})


def _split(m: Match, root: Node) -> Replacement:
    *operands, residual = root.args
    require(residual is not None)
    y = m.add(CONV, *operands, None, **root.attrs | {"activation": None})
    require(y.shape != residual.shape)
    if activation := root.attrs["activation"]:
        total = m.add(ADD, y, residual)
        return activation.op, [total, *activation.constants], dict(activation.attrs)
    return ADD, [y, residual], {}
