"""Folds batch norm into convolutions, and bias, residual and activation into any product."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from onednn_ops.base.dtypes import F16, F32, Array, DType
from onednn_ops.base.sizes import all_same, same
from onednn_ops.base.spec import Shape
from onednn_ops.base.windows import join_shape
from onednn_ops.compiler.graph import Argument, Graph, Node, Value
from onednn_ops.compiler.passes.rewrite import (
    Match,
    NoMatch,
    Replacement,
    Rule,
    as_constant,
    as_shaped,
    as_value,
    require,
    rewrite,
)
from onednn_ops.core import reference
from onednn_ops.core.op import Op
from onednn_ops.ops.activations import HARD_SWISH
from onednn_ops.ops.arithmetic import ADD, CLIP, DIVIDE, MULTIPLY, SUBTRACT
from onednn_ops.ops.batch_norm import BATCH_NORM, scale_and_shift
from onednn_ops.ops.convolution import CONV
from onednn_ops.ops.matmul import ACTIVATIONS, GATED_LINEAR, LINEAR, MATMUL, Activation
from onednn_ops.ops.normalization import CHANNEL_AFFINE
from onednn_ops.ops.views import RESHAPE
from onednn_ops.runtime.packed import Packed


class Product(NamedTuple):
    op: Op
    args: list[Argument]  # x, w, bias and residual
    attrs: dict[str, Hashable]


def rank_of(arg: Argument) -> int | None:
    if isinstance(arg, Value):
        return arg.known_ndim
    return arg.ndim if isinstance(arg, np.ndarray | Packed) else None


def _open_product(m: Match, value: Argument) -> Product:
    """A product with no activation yet."""
    if m.peek(value, RESHAPE) and (shape := as_value(value).known_shape):
        return _regrouped(m, m.take(value, RESHAPE).args[0], shape)
    node = m.take(value, MATMUL, LINEAR, CONV)
    if node.op is MATMUL:
        require(rank_of(node.args[1]) == 2)
        return Product(LINEAR, [*node.args, None, None], {"activation": None})
    require(node.attrs["activation"] is None)
    return Product(node.op, [*node.args], node.attrs)


def _regrouped(m: Match, product: Argument, shape: Shape) -> Product:
    """A reshape that keeps a product's rows whole can be done to its operand instead."""
    op, (x, w, bias, residual), attrs = _open_product(m, product)
    require(op is LINEAR and residual is None and same(shape[-1], as_shaped(w).shape[-1]))
    require(bias is None or rank_of(bias) == 1)
    rows = m.add(RESHAPE, x, shape=(*shape[:-1], as_shaped(x).shape[-1]))
    return Product(op, [rows, w, bias, None], attrs)


def _open_conv(m: Match, y: Argument, *narrow: DType) -> tuple[Product, Array]:
    """A convolution by constants, and its filters. Those of a `narrow` dtype are widened."""
    conv = _open_product(m, y)
    w, (bias, residual) = as_constant(conv.args[1]), conv.args[2:]
    require(conv.op is CONV and residual is None and w.dtype in (F32, *narrow))
    require(bias is None or as_constant(bias).dtype == w.dtype)
    w, bias = w.astype(F32, copy=False), None if bias is None else np.asarray(bias, F32)
    return conv._replace(args=[conv.args[0], w, bias, None]), w


def _channel_vector(constant: Argument, w: Array, shape: Shape) -> Array:
    """A constant that broadcasts to `shape`, as one finite number for each of w's filters."""
    require(type(constant) in (int, float) or as_constant(constant).dtype == w.dtype)
    values = np.asarray(constant, w.dtype)
    require(all(n in (1, full) for n, full in zip(values.shape[::-1], shape[::-1], strict=False)))
    require(values.ndim <= len(shape) and np.isfinite(values).all())
    return np.broadcast_to(values, [*map(int, shape)]).ravel()


def _in_range(op: Op, constant: Array, vector: Array) -> Array:
    """op(constant, vector), unless that overflows or underflows, which as written it may not."""
    folded = reference.evaluate(op, [constant, vector], {})
    require((np.isfinite(folded) == np.isfinite(constant)).all())
    if op in (MULTIPLY, DIVIDE):
        for floor in np.finfo(F32).smallest_subnormal, np.finfo(F32).smallest_normal:
            require(not ((abs(folded) < floor) & (abs(constant) >= floor) & (vector != 0)).any())
    return folded


def _folded(conv: Product, op: Op, vector: Array) -> Product:
    """The convolution that gives op(this one's result, vector)."""
    x, w, bias = conv.args[0], as_constant(conv.args[1]), conv.args[2]
    bias = np.zeros(len(w), w.dtype) if bias is None else as_constant(bias)
    if op in (MULTIPLY, DIVIDE):
        require(op is MULTIPLY or vector.all())
        w = _in_range(op, w, vector.reshape(-1, *[1] * (w.ndim - 1)))
    return conv._replace(args=[x, w, _in_range(op, bias, vector), None])


def _fold_affine(m: Match, root: Node) -> Replacement:
    conv, w = _open_conv(m, root.args[0], F16)  # the scales are in fp32, and so is the result
    require(not conv.attrs["channels_last"])
    vectors: Sequence[Array] = [*map(as_constant, root.args[1:])]
    if root.op is BATCH_NORM:
        vectors = scale_and_shift(*vectors, **root.attrs)
    for op, constant in zip((MULTIPLY, ADD), vectors, strict=True):
        conv = _folded(conv, op, _channel_vector(constant, w, w.shape[:1]))
    return conv


def _fold_arithmetic(m: Match, root: Node) -> Replacement:
    def attempt(y: Argument, constant: Argument) -> Replacement:
        conv, w = _open_conv(m, y)
        shape = join_shape(1, len(w), (1,) * (w.ndim - 2), bool(conv.attrs["channels_last"]))
        return _folded(conv, root.op, _channel_vector(constant, w, shape))

    return m.either(root, attempt) if root.op in (ADD, MULTIPLY) else attempt(*root.args)


def fold_batch_norm(graph: Graph) -> None:
    arithmetic = {op: [_fold_arithmetic] for op in (ADD, SUBTRACT, MULTIPLY, DIVIDE)}
    affine = {op: [_fold_affine] for op in (BATCH_NORM, CHANNEL_AFFINE)}
    with np.errstate(all="ignore"):
        rewrite(graph, affine | arithmetic, after={CONV})


def _addend(m: Match, root: Node) -> Replacement:
    def attempt(y: Argument, addend: Argument) -> Replacement:
        op, args, attrs = _open_product(m, y)
        addend = as_shaped(addend)
        require(args[3] is None)
        if (shape := root.outputs[0].known_shape) is not None:
            require(all_same(as_value(y).shape, shape))
            require(op is LINEAR or all_same(addend.shape, shape))
        is_bias = op is LINEAR and args[2] is None and rank_of(addend) == 1
        args[2 if is_bias else 3] = addend
        return op, args, attrs

    return m.either(root, attempt)


ACTIVATING = (CLIP, HARD_SWISH, *(a.op for a in ACTIVATIONS.values()))


def activation_of(m: Match, node: Node) -> Activation:
    constants = tuple(map(m.number, node.args[1:]))
    require(all((c is None) == (a is None) for c, a in zip(constants, node.args[1:], strict=True)))
    return Activation(node.op, constants, (*node.attrs.items(),))


def _activation(m: Match, root: Node) -> Replacement:
    op, args, attrs = _open_product(m, root.args[0])
    return op, args, attrs | {"activation": activation_of(m, root)}


def _gate(m: Match, root: Node) -> Replacement:
    """An activated product, times an array of its shape."""

    def attempt(y: Argument, gate: Argument) -> Replacement:
        node, gate, result = m.take(y, LINEAR), as_value(gate), root.outputs[0]
        x, w, bias, residual = node.args
        require(node.attrs["activation"] and residual is None and gate is not y)
        require(result.known_shape and gate.dtype == result.dtype == F32)
        require(all_same(gate.shape, result.shape) and all_same(node.outputs[0].shape, gate.shape))
        return GATED_LINEAR, [x, w, bias, gate], node.attrs

    return m.either(root, attempt)


def _rescaling(m: Match, root: Node) -> Replacement:
    """An activated convolution, times a number and then plus one."""

    def attempt(y: Argument, constant: Argument) -> Replacement:
        conv, number = m.take(y, CONV), m.number(constant)
        activation = conv.attrs["activation"]
        if number is None or not activation or root.outputs[0].known_dtype != F32:
            raise NoMatch
        require([op for op, _ in activation.then] in ([], [MULTIPLY] * (root.op is ADD)))
        then = (*activation.then, (root.op, float(number)))
        return CONV, conv.args, conv.attrs | {"activation": activation._replace(then=then)}

    return m.either(root, attempt)


RULES: dict[Op, list[Rule]] = {
    MULTIPLY: [_gate, _rescaling],
    ADD: [_addend, _rescaling],
    **{op: [_activation] for op in ACTIVATING},
}


def fuse_epilogues(graph: Graph) -> None:
    rewrite(graph, RULES, after={MATMUL, LINEAR, CONV, RESHAPE})


def split_broadcasts(graph: Graph) -> None:
    """Take back residuals that were fused into a convolution, and turn out not to have its shape.

    No kernel adds those, so the whole convolution would be left to NumPy.
    """
    rewrite(graph, {CONV: [_split]})


def _split(m: Match, root: Node) -> Replacement:
    *operands, residual = root.args
    require(residual is not None)
    y = m.add(CONV, *operands, None, **root.attrs | {"activation": None})
    require(not all_same(y.shape, as_shaped(residual).shape))
    last: Replacement = ADD, [y, residual], {}
    activation = root.attrs["activation"]
    for op, constants, attrs in activation.calls() if activation else ():
        last = op, [m.add(last[0], *last[1], **last[2]), *constants], attrs
    return last
