"""Recognises gelu, swishes, softmax, norms, attention and padding in their spelled-out forms."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import F32, Array
from onednn_ops.base.sizes import all_same, is_fixed, same
from onednn_ops.base.spec import Axes, normalize_axes
from onednn_ops.base.windows import first_axes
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
from onednn_ops.core.op import Op
from onednn_ops.ops.activations import ERF, EXP, GELU, HARD_SWISH, SIGMOID, SILU, TANH
from onednn_ops.ops.arithmetic import ADD, CLIP, DIVIDE, MULTIPLY, SQRT, SUBTRACT
from onednn_ops.ops.attention import ATTENTION
from onednn_ops.ops.convolution import CONV
from onednn_ops.ops.elementwise import UFUNC
from onednn_ops.ops.logic import NOT_EQUAL, WHERE
from onednn_ops.ops.matmul import MATMUL
from onednn_ops.ops.normalization import LAYER_NORM, RMS_NORM, SOFTMAX
from onednn_ops.ops.reductions import MAX, MEAN, SUM
from onednn_ops.ops.views import BROADCAST, RESHAPE, UPDATE, runs

ROOT_HALF, ROOT_2_BY_PI = math.sqrt(0.5), math.sqrt(2 / math.pi)
GELU_ARGUMENTS = {ERF: [0, ROOT_HALF], TANH: [0, ROOT_2_BY_PI, 0, 0.044715 * ROOT_2_BY_PI]}
# Factors merge only between this and its reciprocal, which even float16 holds as normal numbers.
MILD = 2.0**14


def _merged(scale: float, number: float, divides: bool) -> float | None:
    """One factor for both, if there is one that keeps their range."""
    if scale == 1 and not divides:
        return float(number)
    merged = scale / number if divides else scale * number
    return merged if all(1 / MILD <= abs(n) <= MILD for n in (scale, number, merged)) else None


def _same_dtype(a: Value, b: Value) -> bool:
    return a.known_dtype is None or b.known_dtype is None or a.known_dtype == b.known_dtype


def _unscaled(m: Match, value: Argument, scale: float = 1.0) -> tuple[Argument, float]:
    """What is left of value * scale without the constant factors that merge, and their product."""
    node = m.peek(value, MULTIPLY, DIVIDE)
    if node:
        for x, other in [node.args] if node.op is DIVIDE else [node.args, node.args[::-1]]:
            if (
                type(x) is Value
                and _same_dtype(x, node.outputs[0])
                and (number := m.number(other))
                and math.isfinite(number)
                and (merged := _merged(scale, number, node.op is DIVIDE))
            ):
                m.absorbed.append(node)
                return _unscaled(m, x, merged)
    return value, scale


def _factors(m: Match, operands: list[Argument]) -> tuple[float, list[Argument]]:
    """The constant and the other factors of a product, however it is bracketed."""
    constant = 1.0
    factors: list[Argument] = []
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


def _polynomial(m: Match, value: Argument, x: Argument) -> Array:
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

    def curve(one: Argument, inner: Argument) -> Node:
        require(m.number(one) == 1)
        return m.take(inner, ERF, TANH)

    require(constant == 0.5)
    node = m.either(m.take(gate, ADD), curve)
    found, wanted = _polynomial(m, node.args[0], x), GELU_ARGUMENTS[node.op]
    slack = 2.0**-10 if root.outputs[0].fp16 else 1e-6  # two constants, each rounded
    require(len(found) == len(wanted) and np.allclose(found, wanted, rtol=slack, atol=0))
    return GELU, [x], {"approximate": "tanh" if node.op is TANH else "none", "cancels": True}


def _hard_swish(m: Match, root: Node) -> Replacement:
    """x * clip(a line in x, 0, top) / top, however it is bracketed."""
    require(root.outputs[0].known_dtype == F32)
    divisor = m.number(root.args[1]) if root.op is DIVIDE else 1
    if not divisor:
        raise NoMatch
    constant, factors = _factors(m, root.args[:1] if root.op is DIVIDE else root.args)
    constant /= divisor
    require(len(factors) == 2)
    x, ramp = factors if m.peek(factors[1], CLIP) else factors[::-1]
    inner, low, top = m.take(ramp, CLIP).args
    line, slack = _polynomial(m, inner, x), 2.0**-10 if root.outputs[0].fp16 else 1e-7
    require(
        m.number(low) == 0 and constant > 0 and abs((m.number(top) or 0) * constant - 1) < slack
    )
    require(len(line) == 2 and all(1 / MILD <= n <= MILD for n in (*line, constant)))
    return HARD_SWISH, [x], {"offset": float(line[0] / line[1]), "slope": float(line[1] * constant)}


def _reduced(m: Match, value: Argument, op: Op) -> tuple[Argument, Axes]:
    """The operand and axis of a reduction that keeps its axes."""
    node = m.take(value, op)
    require(node.attrs["keepdims"])
    return node.args[0], node.attrs["axis"]


def _less_own(m: Match, value: Argument, op: Op, axis: Axes, uses: int = 1) -> Argument:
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

    def reciprocal(d: Argument, inverse: Argument) -> list[Argument]:
        one, deviation = m.take(inverse, DIVIDE).args
        require(m.number(one) == 1)
        return [d, deviation]

    def variance(mean: Argument, eps: Argument) -> tuple[Argument, Axes, float]:
        if (number := m.number(eps)) is None:
            raise NoMatch
        return *_reduced(m, mean, MEAN), float(number)

    d, deviation = root.args if root.op is DIVIDE else m.either(root, reciprocal)
    squares, axis, eps = m.either(m.take(m.take(deviation, SQRT).args[0], ADD), variance)
    require(all(factor is d for factor in m.take(squares, MULTIPLY).args))
    require(as_value(d).known_ndim != 0)
    attrs, mark = {"eps": eps, "axis": axis}, len(m.absorbed)
    try:
        return LAYER_NORM, [_less_own(m, d, MEAN, axis, uses=2), None, None], attrs
    except NoMatch:
        del m.absorbed[mark:]
        return RMS_NORM, [d, None, None], attrs


def _affine(m: Match, root: Node) -> Replacement:
    """A norm over the last axis, then a vector of weights or of biases."""
    slot = 1 if root.op is MULTIPLY else 2

    def attempt(y: Argument, vector: Argument) -> Replacement:
        norm, y, vector = m.take(y, LAYER_NORM, RMS_NORM), as_value(y), as_shaped(vector)
        last = (y.known_ndim or 0) - 1
        require(norm.attrs["axis"] in (-1, (-1,), last, (last,)))
        shape = vector.known_shape if isinstance(vector, Value) else vector.shape
        require(shape and len(shape) == 1 and same((y.known_shape or shape)[-1], shape[0]))
        require(all(arg is None for arg in norm.args[slot:]))
        attrs = norm.attrs if y.known_shape else norm.attrs | {"widens": True}
        return norm.op, [*norm.args[:slot], vector, *norm.args[slot + 1 :]], attrs

    return m.either(root, attempt)


def _nan_tested(m: Match, condition: Argument, x: Argument) -> bool:
    test = m.take(condition, NOT_EQUAL, UFUNC)
    return all(arg is x for arg in test.args) and test.attrs.get("ufunc", np.isnan) is np.isnan


def _unbatched(m: Match, value: Argument) -> Argument:
    """What a value is, behind reshapes that only regroup a stack of matrices."""
    node = m.peek(value, RESHAPE)
    source = node.inputs[0].known_shape if node and node.inputs else None
    if not source or len(source) < 2 or not all_same(source[-2:], as_value(value).shape[-2:]):
        return value
    return _unbatched(m, m.take(value, RESHAPE).args[0])


def _masked_product(m: Match, scores: Argument) -> tuple[Node, float, list[Argument]]:
    """The product, the scale and the masks in scale * q @ k + mask + ..."""

    def attempt(inner: Argument, mask: Argument) -> tuple[Node, float, list[Argument]]:
        product, scale, masks = _masked_product(m, inner)
        return product, scale, [*masks, mask]

    if m.peek(scores, ADD):
        require(len(m.absorbed) < 16)
        return m.either(m.take(scores, ADD), attempt)
    scores, scale = _unscaled(m, scores)
    scores, scale = _unscaled(m, _unbatched(m, scores), scale)
    return m.take(scores, MATMUL), scale, []


def _replaced(m: Match, scores: Argument) -> tuple[Argument, Argument]:
    """The scores that where() keeps, and a mask that is 0 there and its constant elsewhere."""
    condition, *choices = m.take(scores, WHERE).args
    numbers = [*map(m.number, choices)]
    require(numbers.count(None) == 1 and any(numbers) and as_value(scores).known_dtype == F32)
    fills = [np.array(number or 0, F32) for number in numbers]
    require(any(fills))
    mask = m.add(WHERE, condition, *fills)
    return choices[numbers.index(None)], mask


def _attention(m: Match, root: Node) -> Replacement:
    weights, v = _unbatched(m, root.args[0]), root.args[1]
    # PyTorch exports its guard for rows that are wholly masked.
    if zero_nan := bool(m.peek(weights, WHERE)):
        condition, zero, weights = m.take(weights, WHERE).args
        require(m.number(zero) == 0 and _nan_tested(m, condition, weights))
    softmax = m.take(weights, SOFTMAX, uses=1 + 2 * zero_nan)
    scores, axis = as_value(_unbatched(m, softmax.args[0])), softmax.attrs["axis"]
    inner, replacing = _replaced(m, scores) if m.peek(scores, WHERE) else (scores, None)
    product, scale, masks = _masked_product(m, inner)
    require(replacing is None or not masks)
    # Masks are summed ahead of the scores, so they must add up as the scores' own dtype does.
    dtypes = [
        mask.known_dtype if isinstance(mask, Value) else np.asarray(mask).dtype for mask in masks
    ]
    require(len(masks) < 2 or all(d is not None and d == scores.known_dtype for d in dtypes))
    mask = reduce(partial(m.add, ADD), masks) if masks else replacing
    flags = {"scale": scale, "axis": axis, "zero_nan": zero_nan, "replaces": replacing is not None}
    op, args, attrs = _with_scales(m, [*product.args, v, mask], flags)
    if not any(node.op is RESHAPE for node in m.absorbed):
        return op, args, attrs

    # The masks broadcast against the scores, so the operands take the scores' batch axes.
    (q, k, v), mask, weights = map(as_shaped, args[:3]), args[3], as_value(weights)
    require(root.outputs[0].known_shape and min(q.ndim, k.ndim, v.ndim) > 1)
    require(normalize_axes(axis, weights.ndim) == (weights.ndim - 1,) and m.constant_rank < 3)
    require(
        all_same(q.shape[:-2], k.shape[:-2])
        and all_same(v.shape[:-2], as_value(root.args[0]).shape[:-2])
    )
    require(
        same(scores.size, product.outputs[0].size)
        and all_same(scores.shape[-2:], weights.shape[-2:])
    )
    require(q.dtype == root.outputs[0].dtype)
    stacks = [m.add(RESHAPE, x, shape=scores.shape[:-2] + x.shape[-2:]) for x in (q, k, v)]
    mixed = m.add(ATTENTION, *stacks, mask, **{**attrs, "axis": -1})
    return RESHAPE, [mixed], {"shape": root.outputs[0].shape}


def _with_scales(m: Match, args: list[Argument], attrs: dict[str, Any]) -> Replacement:
    q, q_scale = _unscaled(m, args[0], attrs.get("q_scale", 1.0))
    k, k_scale = _unscaled(m, args[1], attrs.get("k_scale", 1.0))
    dtype = as_value(q).known_dtype
    mask = np.asarray(args[3], dtype) if type(args[3]) in (int, float) else args[3]
    return ATTENTION, [q, k, args[2], mask], {**attrs, "q_scale": q_scale, "k_scale": k_scale}


def _late_scales(m: Match, root: Node) -> Replacement:
    replacement = _with_scales(m, root.args, root.attrs)
    require(m.absorbed)
    return replacement


def _padded_conv(m: Match, root: Node) -> Replacement:
    """A convolution of an array that was first set into zeros."""
    update, pads = m.take(root.args[0], UPDATE), root.attrs["pads"]
    blank, x, key = as_shaped(update.args[0]), as_value(update.args[1]), update.attrs["key"]
    require(x.known_shape and type(pads) is tuple)
    fill = as_constant(m.take(blank, BROADCAST).args[0] if type(blank) is Value else blank)
    require(fill.dtype == x.dtype and fill.size)
    require((fill.size == 1 or not any(fill.strides)) and fill.flat[0] == 0)
    found = [*runs(blank.shape, key)]
    require([(run.axis, run.step) for run in found] == [(axis, 1) for axis in range(blank.ndim)])
    require(all_same([run.length or 0 for run in found], x.shape))
    spans = zip(found, x.shape, blank.shape, strict=True)
    edges = [(run.start, whole - run.start - n) for run, n, whole in spans]
    require(is_fixed(*sum(edges, ())))
    batch, channels, *spatial = (
        tuple(map(int, edges[a])) for a in first_axes(x.ndim, root.attrs["channels_last"])
    )
    require(batch == channels == (0, 0))
    pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(pads, spatial, strict=True))
    return CONV, [x, *root.args[1:]], root.attrs | {"pads": pads}


RULES: dict[Op, list[Rule]] = {
    CONV: [_padded_conv],
    MULTIPLY: [_gate, _hard_swish, _norm, _affine],
    DIVIDE: [_hard_swish, _norm, _softmax],
    ADD: [_affine],
    MATMUL: [_attention],
    # A scale that is worked out from shapes is only a constant once they are known.
    ATTENTION: [_late_scales],
}
# What the last node of one of those patterns reads.
_BEFORE_LAST = {MULTIPLY, DIVIDE, ADD, SIGMOID, CLIP, SQRT, SUM, LAYER_NORM, RMS_NORM}
_BEFORE_LAST |= {SOFTMAX, WHERE, RESHAPE, UPDATE}


def recognise(graph: Graph) -> None:
    rewrite(graph, RULES, after=_BEFORE_LAST)
