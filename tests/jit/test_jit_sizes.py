"""Sizes and integers that change share one trace; what cannot do so stops being traced."""

import math
import tracemalloc
import warnings

import numpy as np
import pytest

import onednn_ops as dnn
from onednn_ops.jitting.function import PATIENCE

pytestmark = pytest.mark.filterwarnings("error:jit")
RNG = np.random.default_rng(0)
W, V = (RNG.normal(size=shape).astype(np.float32) for shape in [(24, 40), (40, 24)])
PACKED = dnn.pack(W)


def counted(f, **options):
    traces = []

    def body(*args):
        traces.append(1)
        return f(*args)

    return dnn.jit(body, **options), traces


def rows(n):
    return np.random.default_rng(n).normal(size=(n, 24)).astype(np.float32)


def causal(x):
    scores = x @ x.T / math.sqrt(x.shape[1]) + np.triu(
        np.full((len(x), len(x)), -np.inf, x.dtype), 1
    )
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ x


def differences(x):
    out = np.zeros((x.shape[0] - 1, 24), x.dtype)
    out[:] = x[1:] - x[:-1]
    out[-1] *= 2 / len(x)
    return out, x[len(x) // 2 :], x.size


FOLLOWERS = [
    causal,
    differences,
    lambda x: np.maximum(x @ W, 0) @ V + x,
    lambda x: np.tanh(x @ PACKED).mean(0),
    lambda x: x.reshape(x.shape[0], 4, -1).swapaxes(0, 1).var(1, ddof=1),
    lambda x: np.sort(x, 0) * np.arange(1, x.shape[0] + 1)[:, None] + np.eye(len(x))[:, :1],
    lambda x: np.roll(x, 1, 0).astype(np.float64).cumsum(0) * np.sqrt(len(x)),
    lambda x: (x[x[:, 0] > -9].mean(0), np.zeros_like(x), x.argmax(0), x.sum() * (len(x) > 2)),
]


@pytest.mark.parametrize("f", FOLLOWERS)
def test_a_second_length_serves_all_later_ones_with_the_same_bits(f):
    jitted, traces = counted(f, strict=True)
    for n in (9, 12, 20, 7, 31, 13, 10):
        found, alone = jitted(rows(n)), dnn.jit(f, strict=True)(rows(n))
        results = (x if type(x) is tuple else (x,) for x in (found, alone, f(rows(n))))
        for actual, fresh, expected in zip(*results, strict=True):
            np.testing.assert_allclose(actual, expected, atol=2e-4, rtol=1e-5, strict=True)
            np.testing.assert_array_equal(actual, fresh)
    assert len(traces) == 2


@pytest.mark.parametrize(
    "f",
    [
        lambda x: sum(x[i] * i for i in range(len(x))),
        lambda x: x * {2: 5.0}.get(len(x) % 3, 1.0),
        lambda x: x * (1 if x.shape[0] % 2 else -1) + len(str(x.shape)),
        lambda x: np.tile(x, (2, 1)) * np.convolve(x[:, 0], [1, 1]).size,
        lambda x: x * int(np.log2(len(x))) + np.linspace(0, 1, len(x))[:, None],
        lambda x: dnn.grad(lambda w: np.mean((x @ w) ** 2))(W),
    ],
)
def test_code_that_needs_the_size_itself_is_right_at_each(f):
    jitted = dnn.jit(f, strict=True)
    for n in (4, 5, 11, 1, 8, 5):
        np.testing.assert_allclose(jitted(rows(n)), f(rows(n)), atol=1e-4, strict=True)


def decode(cache, table, token, position):
    x = table[token] * 2
    cache[0][:, position] = x.reshape(4, 6)
    keys = cache[0, :, : position + 1]
    return (keys * x[:6]).sum(-1).max(-1) / (position + 1), keys


@pytest.mark.parametrize("integer", [int, np.int64])
def test_a_cache_is_written_in_place_at_a_changing_position(integer):
    (jitted, traces), table = counted(decode, strict=True), rows(50)
    ours, theirs = np.zeros((2, 2, 4, 40, 6), np.float32)
    for position in range(3, 40):
        args = table, integer(position * 7 % 50), integer(position)
        (y, keys), (expected, wanted) = jitted(ours, *args), decode(theirs, *args)
        np.testing.assert_allclose(y, expected, atol=1e-5, strict=True)
        np.testing.assert_array_equal(keys, wanted)
        assert np.shares_memory(keys, ours)
    np.testing.assert_array_equal(ours, theirs)
    assert len(traces) == 2
    assert "store" not in [step.op for step in jitted.explain()]
    with pytest.raises(IndexError, match="out of bounds"):
        jitted(ours, table, integer(1), integer(40))


def test_a_slice_that_becomes_whole_is_then_a_view_when_flattened():
    def f(x, n):
        x[:, :n].reshape(-1)[0] = -1
        return x * 2

    jitted = dnn.jit(f, strict=True)
    for n in (2, 3, 4, 6, 5):
        np.testing.assert_array_equal(jitted(np.ones((3, 6)), n), f(np.ones((3, 6)), n))


def test_many_row_counts_take_the_memory_of_the_largest():
    w = np.ones((24, 512), np.float32)
    f, x = dnn.jit(lambda x: np.tanh(np.tanh(x @ w) @ w.T), strict=True), rows(2000)
    tracemalloc.start()
    try:
        for n in range(1000, 2000, 16):
            f(x[:n])
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 5 * 2000 * 512 * 4


def test_a_function_that_would_always_be_traced_stops_with_one_warning():
    (jitted, traces), x = counted(lambda x, name: x * 2 + len(name)), rows(400)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for n in range(40):
            np.testing.assert_array_equal(jitted(x, "a" * n), x * 2 + n)
    assert ["traced again" in str(each.message) for each in caught] == [True]
    assert len(jitted._traces) == PATIENCE
    with pytest.raises(ValueError, match="traced again"):
        jitted.explain()
    jitted(x, "a" * 39)
    traces.clear()
    assert [step.backend for step in jitted.explain(x, "a" * 39)] == ["native"] and not traces
