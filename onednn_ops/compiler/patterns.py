"""Recognises gelu, silu, softmax, the norms, attention and padding in their spelled-out forms."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import F32
from onednn_ops.base.spec import normalize_axes
from onednn_ops.base.windows import first_axes
from onednn_ops.compiler.graph import Graph, Node, Value
from onednn_ops.compiler.rewrite import Match, NoMatch, Replacement, Rule, require, rewrite
from onednn_ops.core.op import Op
from onednn_ops.ops.activations import ERF, EXP, GELU, SIGMOID, SILU, TANH
from onednn_ops.ops.arithmetic import ADD, DIVIDE, MULTIPLY, SQRT, SUBTRACT
from onednn_ops.ops.attention import ATTENTION
from onednn_ops.ops.convolution import CONV
from onednn_ops.ops.elementwise import UFUNC
from onednn_ops.ops.logic import NOT_EQUAL, WHERE
from onednn_ops.ops.matmul import MATMUL
from onednn_ops.ops.normalization import LAYER_NORM, RMS_NORM, SOFTMAX
from onednn_ops.ops.reductions import MAX, MEAN, SUM
from onednn_ops.ops.views import RESHAPE, UPDATE, as_index

ROOT_HALF, ROOT_2_BY_PI = math.sqrt(0.5), math.sqrt(2 / math.pi)
GELU_ARGUMENTS = {ERF: [0, ROOT_HALF], TANH: [0, ROOT_2_BY_PI, 0, 0.044715 * ROOT_2_BY_PI]}


def _unscaled(m: Match, value: Any) -> tuple[Any, float]:
    """What is left of a value without its constant factors, and their product."""
    node = m.peek(value, MULTIPLY, DIVIDE)
    if node:
        for x, other in [node.args] if node.op is DIVIDE else [node.args, node.args[::-1]]:
            if (number := m.number(other)) and math.isfinite(number):
                m.absorbed.append(node)
                x, scale = _unscaled(m, x)
                return x, scale / number if node.op is DIVIDE else scale * number
    return value, 1.0


def _factors(m: Match, operands: list[Any]) -> tuple[float, list[Any]]:
    """The constant and the other factors of a product, however it is bracketed."""
    constant = 1.0
    factors: list[Any] = []
    for operand in operands:
        operand, scale = _unscaled(m, operand)
        if (number := m.number(operand)) is not None:
            scale *= number
        elif m.peek(operand, MULTIPLY):
            inner, more = _factors(m, m.take(operand, MULTIPLY).args)
            scale, factors = scale * inner, factors + more
        else:
            factors.append(operand)
        constant *= scale
    return constant, factors


def _polynomial(m: Match, value: Any, x: Value) -> Any:
    """The coefficients of a polynomial in x, lowest first."""
    if value is x:
        return np.array([0.0, 1.0])
    if (number := m.number(value)) is not None:
        return np.array([float(number)])
    node = m.take(value, ADD, MULTIPLY, DIVIDE)
    a, b = (_polynomial(m, operand, x) for operand in node.args)
    if node.op is DIVIDE:
        require(len(b) == 1 and b[0])
        return a / b
    return np.convolve(a, b) if node.op is MULTIPLY else np.polyadd(a[::-1], b[::-1])[::-1]


def _gate(m: Match, root: Node) -> Replacement:
    """x * sigmoid(x), or 0.5 * x * (1 + erf or tanh of a polynomial in x)."""
    constant, factors = _factors(m, root.args)
    require(len(factors) == 2)
    x, gate = factors if m.peek(factors[1], SIGMOID, ADD) else factors[::-1]
    if m.peek(gate, SIGMOID):
        require(constant == 1 and m.take(gate, SIGMOID).args[0] is x)
        return SILU, [x], {}

    def curve(one: Any, inner: Any) -> Node:
        require(m.number(one) == 1)
        return m.take(inner, ERF, TANH)

    require(constant == 0.5)
    node = m.either(m.take(gate, ADD), curve)
    found, wanted = _polynomial(m, node.args[0], x), GELU_ARGUMENTS[node.op]
    require(len(found) == len(wanted) and np.allclose(found, wanted, rtol=1e-6, atol=0))
    return GELU, [x], {"approximate": "tanh" if node.op is TANH else "none"}


def _reduced(m: Match, value: Any, op: Op) -> tuple[Any, Any]:
    """The operand and axis of a reduction that keeps its axes."""
    node = m.take(value, op)
    require(node.attrs["keepdims"])
    return node.args[0], node.attrs["axis"]


def _less_own(m: Match, value: Any, op: Op, axis: Any, uses: int = 1) -> Any:
    """The x in x - op(x)."""
    x, reduced = m.take(value, SUBTRACT, uses=uses).args
    source, own_axis = _reduced(m, reduced, op)
    require(source is x and own_axis == axis)
    return x


def _softmax(m: Match, root: Node) -> Replacement:
    powers, total = root.args
    summed, axis = _reduced(m, total, SUM)
    require(summed is powers)
    return SOFTMAX, [_less_own(m, m.take(powers, EXP, uses=2).args[0], MAX, axis)], {"axis": axis}


def _norm(m: Match, root: Node) -> Replacement:
    """d / sqrt(mean(d * d) + eps), where d may be x - mean(x)."""

    def reciprocal(d: Any, inverse: Any) -> list[Any]:
        one, deviation = m.take(inverse, DIVIDE).args
        require(m.number(one) == 1)
        return [d, deviation]

    def variance(mean: Any, eps: Any) -> tuple[Any, Any, float]:
        require(m.number(eps) is not None)
        return *_reduced(m, mean, MEAN), float(m.number(eps))

    d, deviation = root.args if root.op is DIVIDE else m.either(root, reciprocal)
    squares, axis, eps = m.either(m.take(m.take(deviation, SQRT).args[0], ADD), variance)
    require(all(factor is d for factor in m.take(squares, MULTIPLY).args) and d.known_ndim != 0)
    attrs, mark = {"eps": eps, "axis": axis}, len(m.absorbed)
    try:
        return LAYER_NORM, [_less_own(m, d, MEAN, axis, uses=2), None, None], attrs
    except NoMatch:
        del m.absorbed[mark:]
        return RMS_NORM, [d, None, None], attrs


def _affine(m: Match, root: Node) -> Replacement:
    """A norm over the last axis, then a vector of weights or of biases."""
    slot = 1 if root.op is MULTIPLY else 2

    def attempt(y: Any, vector: Any) -> Replacement:
        norm = m.take(y, LAYER_NORM, RMS_NORM)
        last = (y.known_ndim or 0) - 1
        require(norm.attrs["axis"] in (-1, (-1,), last, (last,)))
        shape = vector.known_shape if type(vector) is Value else getattr(vector, "shape", None)
        require(shape and len(shape) == 1 and (y.known_shape or shape)[-1] == shape[0])
        require(all(arg is None for arg in norm.args[slot:]))
        attrs = norm.attrs if y.known_shape else norm.attrs | {"widens": True}
        return norm.op, [*norm.args[:slot], vector, *norm.args[slot + 1 :]], attrs

    return m.either(root, attempt)


def _nan_tested(m: Match, condition: Any, x: Any) -> bool:
    test = m.take(condition, NOT_EQUAL, UFUNC)
    return all(arg is x for arg in test.args) and test.attrs.get("ufunc", np.isnan) is np.isnan


def _unbatched(m: Match, value: Any) -> Any:
    """What a value is, behind reshapes that only regroup a stack of matrices."""
    node = m.peek(value, RESHAPE)
    source = node.args[0].known_shape if node else None
    if not source or len(source) < 2 or source[-2:] != value.shape[-2:]:
        return value
    return _unbatched(m, m.take(value, RESHAPE).args[0])


def _masked_product(m: Match, scores: Any) -> tuple[Node, float, list[Any]]:
    """The product, the scale and the masks in scale * q @ k + mask + ..."""

    def attempt(inner: Any, mask: Any) -> tuple[Node, float, list[Any]]:
        product, scale, masks = _masked_product(m, inner)
        return product, scale, [*masks, mask]

    if m.peek(scores, ADD):
        require(len(m.absorbed) < 16)
        return m.either(m.take(scores, ADD), attempt)
    scores, scale = _unscaled(m, scores)
    scores, inner_scale = _unscaled(m, _unbatched(m, scores))
    return m.take(scores, MATMUL), scale * inner_scale, []


def _replaced(m: Match, scores: Any) -> tuple[Any, Any]:
    """The scores that where() keeps, and a mask that is 0 there and its constant elsewhere."""
    condition, *choices = m.take(scores, WHERE).args
    numbers = [*map(m.number, choices)]
    require(numbers.count(None) == 1 and any(numbers) and scores.known_dtype == F32)
    fills = [np.array(number or 0, F32) for number in numbers]
    require(any(fills))
    traced = type(condition) is Value
    mask = m.add(WHERE, condition, *fills) if traced else np.where(condition, *fills)
    return choices[numbers.index(None)], mask


def _attention(m: Match, root: Node) -> Replacement:
    weights, v = _unbatched(m, root.args[0]), root.args[1]
    # PyTorch exports its guard for rows that are wholly masked.
    if zero_nan := bool(m.peek(weights, WHERE)):
        condition, zero, weights = m.take(weights, WHERE).args
        require(m.number(zero) == 0 and _nan_tested(m, condition, weights))
    softmax = m.take(weights, SOFTMAX, uses=1 + 2 * zero_nan)
    scores, axis = _unbatched(m, softmax.args[0]), softmax.attrs["axis"]
    inner, replacing = _replaced(m, scores) if m.peek(scores, WHERE) else (scores, None)
    product, scale, masks = _masked_product(m, inner)
    require(replacing is None or not masks)
    # Masks are summed ahead of the scores, so they must add up as the scores' own dtype does.
    dtypes = [mask.known_dtype if type(mask) is Value else np.result_type(mask) for mask in masks]
    require(len(masks) < 2 or all(d is not None and d == scores.known_dtype for d in dtypes))
    mask = reduce(partial(m.add, ADD), masks) if masks else replacing
    attrs = {"scale": scale, "axis": axis, "zero_nan": zero_nan, "replaces": replacing is not None}
    op, args, attrs = _with_scales(m, [*product.args, v, mask], attrs)
    if not any(node.op is RESHAPE for node in m.absorbed):
        return op, args, attrs

    # The masks broadcast against the scores, so the operands take the scores' batch axes.
    q, k, v, mask = args
    require(root.outputs[0].known_shape and min(q.ndim, k.ndim, v.ndim) > 1)
    require(normalize_axes(axis, weights.ndim) == (weights.ndim - 1,) and m.constant_rank < 3)
    require(q.shape[:-2] == k.shape[:-2] and v.shape[:-2] == root.args[0].shape[:-2])
    require(scores.size == product.outputs[0].size and scores.shape[-2:] == weights.shape[-2:])
    require(q.dtype == root.outputs[0].dtype)
    stacks = [m.add(RESHAPE, x, shape=scores.shape[:-2] + x.shape[-2:]) for x in (q, k, v)]
    mixed = m.add(ATTENTION, *stacks, mask, **attrs | {"axis": -1})
    return RESHAPE, [mixed], {"shape": root.outputs[0].shape}


def _with_scales(m: Match, args: list[Any], attrs: dict[str, Any]) -> Replacement:
    (q, q_scale), (k, k_scale) = _unscaled(m, args[0]), _unscaled(m, args[1])
    require(type(q) is Value)
    mask = np.asarray(args[3], q.known_dtype) if type(args[3]) in (int, float) else args[3]
    return ATTENTION, [q, k, args[2], mask], attrs | {"scale": attrs["scale"] * q_scale * k_scale}


def _late_scales(m: Match, root: Node) -> Replacement:
    replacement = _with_scales(m, root.args, root.attrs)
    require(m.absorbed)
    return replacement


def _padded_conv(m: Match, root: Node) -> Replacement:
    """A convolution of an array that was first set into zeros."""
    update, pads = m.take(root.args[0], UPDATE), root.attrs["pads"]
    (blank, x), key = update.args, update.attrs["key"]
    require(type(x) is Value and x.known_shape and type(pads) is tuple)
    require(type(blank) is np.ndarray and not any(blank.strides) and blank.flat[0] == 0)
    require(blank.dtype == x.dtype and all(part is ... or type(part) is tuple for part in key))
    index = as_index(key)
    at = index.index(...)
    parts = (*index[:at], *[slice(None)] * (blank.ndim + 1 - len(index)), *index[at + 1 :])
    runs = [range(size)[part] for size, part in zip(blank.shape, parts, strict=True)]
    require(tuple(map(len, runs)) == x.shape and all(run.step == 1 for run in runs))
    edges = [(run.start, size - run.stop) for size, run in zip(blank.shape, runs, strict=True)]
    batch, channels, *spatial = (edges[a] for a in first_axes(x.ndim, root.attrs["channels_last"]))
    require(batch == channels == (0, 0))
    pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(pads, spatial, strict=True))
    return CONV, [x, *root.args[1:]], root.attrs | {"pads": pads}


RULES: dict[Op, list[Rule]] = {
    CONV: [_padded_conv],
    MULTIPLY: [_gate, _norm, _affine],
    DIVIDE: [_norm, _softmax],
    ADD: [_affine],
    MATMUL: [_attention],
    # A scale that is worked out from shapes is only a constant once they are known.
    ATTENTION: [_late_scales],
}


def recognise(graph: Graph) -> None:
    rewrite(graph, RULES)
