"""Seeded random programs, to compare compiled graphs with the NumPy code they were traced from.

Values stay moderate and nothing branches on a computed value, so rounding cannot grow large.
"""

import math
import random
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

import onednn_ops as dnn
from onednn_ops.base.dtypes import F32, F64, Array
from onednn_ops.base.formats import SCHEMES
from onednn_ops.base.spec import Shape
from onednn_ops.compiler.graph import Graph
from onednn_ops.compiler.passes import prepare
from onednn_ops.compiler.program import Program

Step = Callable[..., Any]
SIDES = (1, 2, 3, 4, 5, 8, 17)
ACTIVATIONS: list[Step] = [dnn.relu, dnn.gelu, dnn.silu, dnn.elu, dnn.leaky_relu, dnn.sigmoid]
ACTIVATIONS += [np.tanh, np.abs, lambda x: np.clip(x, -1, 2), lambda x: dnn.gelu(x, "tanh")]


class RandomProgram(NamedTuple):
    """A function of `inputs`. Each step reads earlier values by their places, and adds one."""

    inputs: list[Array]
    steps: list[tuple[str, Step, list[int]]]  # inputs are places -1, -2 and so on
    outputs: list[int]

    def __call__(self, *inputs: Any) -> list[Any]:
        values = {-1 - i: x for i, x in enumerate(inputs)}
        with np.errstate(all="ignore"):
            for place, (_, step, reads) in enumerate(self.steps):
                values[place] = step(*(values[i] for i in reads))
        return [values[i] for i in self.outputs]


def compiled(
    f: Callable[..., Sequence[Any]],
    inputs: Sequence[Array],
    disabled: Collection[str] = (),
    shapes_known: bool = True,
    **options: Any,
) -> Program:
    """Without `shapes_known`, the passes see only dtypes and ranks, as in an ONNX model."""
    with Graph() as graph:
        graph.outputs = list(f(*(graph.input(x.dtype, x.shape) for x in inputs)))
    for i, node in enumerate(graph.nodes):
        node.names = (f"{node.op.name}_{i}",)
    if not shapes_known:
        for value in (*graph.inputs, *(node.outputs[0] for node in graph.nodes)):
            value.known_shape = None
    prepare(graph, disabled, SCHEMES[options.get("precision", "fp32")])
    return Program(graph, disabled=disabled, **options)


class _Maker:
    """Runs each step as it is drawn, so that later ones can fit its result."""

    def __init__(self, seed: int) -> None:
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.pick: Callable[[Sequence[Any]], Any] = self.random.choice
        self.dtype = self.pick([F32] * 5 + [F64])
        self.special = self.chance(0.3)
        self.program = RandomProgram([], [], [])
        self.values: dict[int, Array] = {}

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def usually(self, right: Any, *near_misses: Any) -> Any:
        return self.pick(near_misses) if self.chance(0.15) else right

    def shape(self, rank: int) -> Shape:
        return tuple(self.pick(SIDES[: 7 if rank < 4 else 5]) for _ in range(rank))

    def constant(self, *shape: int, scale: float = 1.0) -> Array:
        return np.asarray(self.rng.standard_normal(shape) * scale, self.dtype)

    def input(self, shape: Shape, dtype: Any = None) -> int:
        x = self.constant(*shape)
        if dtype is not None:
            x = np.asarray(np.abs(x * 2), np.int8).astype(dtype)
        elif self.special and x.size and self.chance(0.5):
            x.flat[self.random.randrange(x.size)] = self.pick([np.nan, np.inf, -np.inf])
        self.program.inputs.append(x.copy(self.pick("CCF")))
        self.values[-len(self.program.inputs)] = x
        return -len(self.program.inputs)

    def step(self, name: str, step: Step, *reads: int) -> int:
        place = len(self.program.steps)
        self.values[place] = np.asarray(step(*(self.values[i] for i in reads)))
        self.program.steps.append((name, step, [*reads]))
        if self.chance(0.06):  # an intermediate that is also an output must outlive fusion
            self.program.outputs.append(place)
        return place

    def binary(self, ufunc: Any, x: int, other: Any) -> int:
        """With a constant, on either side if that makes no difference."""
        if ufunc in (np.add, np.multiply) and self.chance(0.5):
            return self.step(ufunc.__name__, lambda a: ufunc(other, a), x)
        return self.step(ufunc.__name__, lambda a: ufunc(a, other), x)

    def partner(self, x: int) -> int:
        """A value that broadcasts with x: an earlier one of its shape, or a new input."""
        shape = self.values[x].shape
        if self.chance(0.4):
            return self.pick([i for i, v in self.values.items() if v.shape == shape])
        if self.chance(0.5):
            return self.input(shape)
        sizes = [self.pick([1, n if n != 1 else 2]) for n in shape]
        return self.input(tuple(sizes[self.random.randint(0, len(sizes)) :]))

    def with_rank(self, x: int, *ranks: int) -> int:
        fits = self.values[x].ndim in ranks and self.values[x].size
        return x if fits else self.input(self.shape(self.pick(ranks)))


def _elementwise(g: _Maker, x: int) -> int:
    for _ in range(g.pick([1, 2, 3, 3, 30])):
        if g.chance(0.4):
            x = g.step("activation", g.pick([*ACTIVATIONS, np.negative, np.sin]), x)
        elif g.chance(0.5):
            ufunc = g.pick([np.add, np.subtract, np.multiply, np.divide, np.maximum])
            x = g.binary(ufunc, x, g.pick([1, -0.75, g.dtype.type(1.25)]))
        else:
            ufunc = g.pick([np.add, np.subtract, np.maximum, np.minimum])
            x = g.step(ufunc.__name__, ufunc, x, g.partner(x))
    return x


def _other_dtypes(g: _Maker, x: int) -> int:
    whole = g.input(g.values[x].shape, g.pick([np.int8, np.uint8, np.int32, np.int64, bool]))
    if g.chance(0.5):
        return g.step("where", lambda n, a: np.where(n > 0, a, -1.5), whole, x)
    return g.step("promote", np.multiply, g.step("double", lambda n: n + n, whole), x)


def _view(g: _Maker, x: int) -> int:
    shape = g.values[x].shape
    axes = g.random.sample(range(len(shape)), len(shape))
    key = tuple(g.pick([np.s_[:], np.s_[::-1], np.s_[::2], np.s_[1:], np.s_[:]]) for _ in shape)
    views: list[Step] = [
        lambda a: np.transpose(a, axes),
        lambda a: a[(*key, ...)],
        lambda a: np.reshape(a, shape[::-1]),
        lambda a: np.reshape(a, (math.prod(shape[:-1]), *shape[-1:])),
        lambda a: np.broadcast_to(a, (2, *shape)),
    ]
    return g.step("view", g.pick(views), x)


def _concatenate(g: _Maker, x: int) -> int:
    x = g.with_rank(x, 1, 2, 3, 4)
    axis, other = g.random.randrange(g.values[x].ndim), g.input(g.values[x].shape)
    return g.step("concatenate", lambda a, b: np.concatenate([a, b, a], axis), x, other)


def _reduce(g: _Maker, x: int) -> int:
    value = g.values[x]
    function = g.pick([np.sum, np.mean, np.max, np.min]) if value.size else np.sum
    axis, keepdims = g.pick([None, *range(value.ndim)]), g.chance(0.5)
    return g.step(function.__name__, lambda a: function(a, axis, keepdims=keepdims), x)


def _epilogue(g: _Maker, y: int) -> int:
    if g.chance(0.6):
        y = g.step("residual", np.add, *g.random.sample([y, g.partner(y)], 2))
    return g.step("activation", g.pick(ACTIVATIONS), y) if g.chance(0.7) else y


def _linear(g: _Maker, x: int) -> int:
    x = x if g.values[x].ndim else g.input(g.shape(2))
    (*rows, k), n = g.values[x].shape, g.pick(SIDES)
    if flat := g.chance(0.4):
        x = g.step("flatten", lambda a: a.reshape(math.prod(rows), k), x)
    w = g.constant(n, k, scale=(k + 1) ** -0.5).T
    if g.chance(0.2):
        y = g.step("matmul", np.matmul, x, g.input((k, n)))
    else:
        y = g.step("matmul", lambda a: a @ w, x)
    y = g.binary(np.add, y, g.constant(g.usually(n, 1))) if g.chance(0.7) else y
    if flat:
        shape = g.usually((*rows, n), (n, *rows))
        y = g.step("unflatten", lambda a: a.reshape(shape), y)
    return _epilogue(g, y)


def _conv(g: _Maker, x: int) -> int:
    x, layout = g.with_rank(x, 3, 4), g.pick(["NCHW", "NHWC"])
    rank, channels = g.values[x].ndim - 2, g.values[x].shape[1 if layout == "NCHW" else -1]
    groups, kernel, stride = g.pick([1, channels]), g.pick([1, 3]), g.pick([1, 2])
    filters = groups * g.pick([1, 2, 3])
    w = g.constant(filters, channels // groups, *[kernel] * rank, scale=0.3)
    bias = g.pick([None, g.constant(filters)])
    y = g.step("conv", lambda a: dnn.conv(a, w, bias, stride, kernel // 2, 1, groups, layout), x)
    per_channel = (filters, *[1] * rank) if layout == "NCHW" else (filters,)
    for ufunc in (np.subtract, np.divide, np.multiply, np.add):  # batch norm
        if g.chance(0.5):
            shape = g.usually(per_channel, g.values[y].shape[-1:], ())
            y = g.binary(ufunc, y, np.exp(g.constant(*shape, scale=0.3)) * g.pick([1, -1]))
    y, pool = _epilogue(g, y), g.pick([dnn.max_pool, dnn.avg_pool])
    return g.step("pool", lambda a: pool(a, 2, 2, 1, layout=layout), y) if g.chance(0.4) else y


def _norm(g: _Maker, x: int) -> int:
    x = g.with_rank(x, 1, 2, 3)
    axis = g.pick([-1, -1, 0])
    if g.chance(0.6):
        own = g.usually(axis, 0, None)
        x = g.step(
            "centre", np.subtract, x, g.step("mean", lambda a: a.mean(own, keepdims=True), x)
        )
    squares = g.step("square", g.usually(lambda a: a * a, np.abs), x)
    variance = g.step("mean", lambda a: a.mean(axis, keepdims=True), squares)
    deviation = g.step("sqrt", np.sqrt, g.binary(np.add, variance, 0.05))
    numerator = g.usually(1, 2)
    scaled = g.pick([np.divide, lambda a, d: a * (numerator / d)])
    y, width = g.step("scale", scaled, x, deviation), g.values[x].shape[-1]
    for ufunc in g.pick([(), (np.multiply,), (np.multiply, np.add), (np.add, np.multiply)]):
        y = g.binary(ufunc, y, g.constant(g.usually(width, 1)))
    return y


def _gate(g: _Maker, x: int) -> int:
    gated = g.usually(x, g.input(g.values[x].shape))
    if g.chance(0.3):
        return g.step("silu", np.multiply, gated, g.step("sigmoid", dnn.sigmoid, x))
    root, cubic = g.usually(math.sqrt(2), 1.4), g.usually(0.044715, 0.05)
    curves = [lambda a: dnn.erf(a / root), lambda a: np.tanh(0.7978845608 * (a + cubic * a**3))]
    gate = g.binary(np.add, g.step("curve", g.pick(curves), x), g.usually(1, 2))
    half = g.usually(0.5, 0.25)
    return g.step(
        "gelu", g.pick([lambda a, b: half * a * b, lambda a, b: a * b * half]), gated, gate
    )


def _softmax(g: _Maker, x: int) -> int:
    x, axis = g.with_rank(x, 1, 2, 3, 4), g.usually(-1, 0)
    own = g.usually(axis, None)
    top = g.step("max", lambda a: a.max(own, keepdims=True), x)
    powers = g.step("exp", np.exp, g.step("shift", np.subtract, x, top))
    total = g.step("sum", lambda a: a.sum(axis, keepdims=True), powers)
    return g.step("softmax", np.divide, powers, total)


def _attention(g: _Maker, x: int) -> int:
    q = g.with_rank(x, 2, 3, 4)
    (*heads, queries, depth), keys = g.values[q].shape, g.pick(SIDES)
    k, v = g.input((*heads, keys, depth)), g.input((*g.usually(heads, []), keys, 3))
    q = g.binary(np.multiply, q, 0.5) if g.chance(0.3) else q
    scores = g.step("scores", lambda a, b: a @ b.mT, q, k)
    scores = g.binary(np.divide, scores, math.sqrt(depth)) if g.chance(0.7) else scores
    if regrouped := g.chance(0.3):
        scores = g.step("regroup", lambda s: s.reshape(1, -1, queries, keys), scores)
    for _ in range(g.pick([0, 1, 1, 2])):
        keep = g.input((g.pick([1, queries]), keys), bool)
        low = g.dtype.type(g.pick([-np.inf, -1e30, -4]))
        if g.chance(0.25):
            scores = g.step("where", lambda c, s, low=low: np.where(c, s, low), keep, scores)
        else:
            mask = g.step("mask", lambda c, low=low: np.where(c, 0, low), keep)
            scores = g.step("masked", np.add, *g.random.sample([scores, mask], 2))
    if regrouped:
        scores = g.step("regroup", lambda s: s.reshape(*heads, queries, keys), scores)
    weights = _softmax(g, scores) if g.chance(0.5) else g.step("softmax", dnn.softmax, scores)
    if g.chance(0.3):
        zero = g.usually(0, 0.5)
        weights = g.step("guard", lambda w: np.where(np.isnan(w), zero, w), weights)
    return g.step("mix", np.matmul, weights, v)


BLOCKS = [_elementwise, _other_dtypes, _view, _concatenate, _reduce, _linear, _conv]
BLOCKS += [_norm, _gate, _softmax, _attention]


def random_program(seed: int) -> RandomProgram:
    g = _Maker(seed)
    x = g.input(g.usually(g.shape(g.pick([1, 2, 3, 4])), (), (0, 3), (2, 0)))
    with np.errstate(all="ignore"), dnn.device("numpy"):
        for _ in range(g.pick([1, 2, 3, 4])):
            x = g.pick(BLOCKS)(g, x)
            g.program.outputs.extend([x] * g.chance(0.2))
            if np.abs(g.values[x]).max(initial=0, where=np.isfinite(g.values[x])) > 20:
                x = g.step("squash", lambda a: np.tanh(a / 20), x)
    g.program.outputs.append(x)
    return g.program


def assert_agree(actual: Sequence[Array], expected: Sequence[Any], label: str = "") -> None:
    """The same shapes, dtypes, NaN and infinities, and values that differ by rounding only."""
    for got, wanted in zip(actual, map(np.asarray, expected), strict=True):
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            raise AssertionError(
                f"{label}: got {got.dtype}{got.shape}, expected {wanted.dtype}{wanted.shape}"
            )
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=2e-5, err_msg=label)
