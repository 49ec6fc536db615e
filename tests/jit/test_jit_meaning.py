"""A jitted function means what the plain one does, or says that it runs as written."""

import copy
import functools
import math
import random
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.special
from scipy.special import softmax

import onednn_ops as dnn
from onednn_ops.base.trees import flatten

pytestmark = pytest.mark.filterwarnings("error:jit")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_same(actual, expected):
    (got, form), (wanted, wanted_form) = flatten(actual), flatten(expected)
    assert form == wanted_form
    for a, b in zip(got, wanted, strict=True):
        assert type(a) is type(b)
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=2e-5, strict=True)


def sharing(tree):
    arrays = [x for x in flatten(tree)[0] if type(x) is np.ndarray]
    return [(a is b, np.shares_memory(a, b)) for a in arrays for b in arrays]


def agree(f, jitted):
    for seed in range(3):
        ours, theirs = normal(4, 6, seed=seed), normal(4, 6, seed=seed)
        actual, expected = (jitted(ours), ours), (f(theirs), theirs)
        assert_same(actual, expected)
        assert sharing(actual) == sharing(expected)


def writes_to_argument(x):
    x += 1
    x[1, ::2] = x[0, 1::2]
    return x


def writes_through_views(x):
    y = x * 2
    row, flat = y[1], y.reshape(-1)
    y.T[2:4] *= 3
    flat[6] = 7
    return row + 0, y, flat


def writes_to_a_reshaped_copy(x):
    flat = x.T.reshape(-1)
    flat += 1
    return flat


def fills_a_buffer(x):
    buffer = np.zeros((3, 6), np.float32)
    last = buffer[2]
    buffer[1] = 5
    before = buffer + x[0]
    for i in range(3):
        buffer[i] += x[i] * i
    last -= 1
    return before, buffer, last * 2


def uses_out(x):
    y = np.empty_like(x)
    np.exp(x, out=y)
    dnn.relu(y - 1, out=x)
    np.matmul(x.T, y, out=(z := np.empty((6, 6))))
    return y, z


def assigns_by_masks(x):
    y = x.copy()
    y[y < 0] *= 0.1
    y[x > 1] = 0
    y[[0, 2], [1, 1]] = x[3, :2]
    np.add.at(y, [0, 0], x[1])
    y.sort(axis=0)
    return y


def accumulates_a_scalar(x):
    total = first = x.sum()
    total += 1
    first.fill(0)
    return total, first


def writes_by_position(x):
    np.flip(x)[0] = 1
    return np.cumsum(x + 1, 0, None, x)


def constructs_an_array(x):
    y = np.ndarray((2, 6), dtype=x.dtype)
    y[0], y[1] = x[0], x[1] * isinstance(x, np.ndarray)
    return y


def imports_inside(x):
    from scipy.special import softmax as inner

    return inner(x, 0)


TRACEABLE = [
    writes_to_argument,
    writes_through_views,
    writes_to_a_reshaped_copy,
    fills_a_buffer,
    uses_out,
    assigns_by_masks,
    accumulates_a_scalar,
    imports_inside,
    writes_by_position,
    constructs_an_array,
    lambda x: (x.trace(), dnn.linear(x, dnn.pack(x.T))),
    lambda x: (x, x.T, x[1:, 2], x[0, 0], np.flip(x), x.copy(), x + 0, x + 0),
    lambda x: ((y := x + 1), y, y[0], {"n": 3, "zeros": np.zeros(2), "t": [np.tri(2)]}),
    lambda x: (
        x.mean(),
        x.argmax(),
        x.std(0),
        (x > 0).sum(),
        x.astype(int) // 2,
        x * np.float64(2),
    ),
    lambda x: (np.cumsum(x, 1), x.round(1), np.linalg.svd(x)[1], x.real, np.median(x), x.prod(0)),
    lambda x: (x[x > 0], x[x > 0].mean(), np.unique(x.round()) * 2, np.where(x > 1)),
    lambda x: (softmax(x, axis=1), scipy.special.erf(x), scipy.special.expit(x), dnn.gelu(x)),
    lambda x: (np.asarray(x), np.array(x), np.asarray(x, float), np.array([x[0, 0], x.max()])),
    lambda x: np.eye(6)[x.argmax(1)] + x[np.arange(4), x.argmin(1)][:, None],
    lambda x: x * 2 if isinstance(x, np.ndarray) and np.isscalar(x.sum()) else x,
    lambda x: (x[:0] + 1, x[:0].sum(0), np.full_like(x, 2), np.full(3, x.max()), divmod(x, 2)),
]


@pytest.mark.parametrize("f", TRACEABLE)
def test_traced_functions_agree_with_numpy(f):
    agree(f, dnn.jit(f, strict=True))


def writes_to_a_plain_array(x):
    y = np.linspace(0, 1, 6)
    y += x[0]
    return y


def writes_through_a_rotation(x):
    np.rot90(x)[0] = 1


def writes_then_branches(x):
    x += 1
    return x * 2 if x[0, 0] > 1 else x


UNTRACEABLE = [
    writes_to_a_plain_array,
    writes_then_branches,
    lambda x: x / len(x[x > 0]),
    lambda x: x * x.max().item() + math.exp(x[0, 0]),
    lambda x: x + np.allclose(x, 0),
    lambda x: x + len(memoryview(x)),
    lambda x: x.T.ravel("K"),
    lambda x: np.apply_along_axis(lambda row: row + x[0], 1, x),
    lambda x: np.repeat(x[0], (x[1] > 0) * 2) * 2 + 1 - x[0, 0],
    lambda x: (writes_through_a_rotation(x), x)[1],
]


@pytest.mark.parametrize("f", UNTRACEABLE)
def test_the_rest_run_as_written_with_one_warning(f):
    with pytest.warns(UserWarning, match=r"test_jit_meaning.py, line \d+") as caught:
        agree(f, dnn.jit(f))
    assert len(caught) == 1
    with pytest.raises(dnn.UnsupportedError):
        agree(f, dnn.jit(f, strict=True))


def test_strict_names_the_line_and_leaves_nothing_written():
    x, line = normal(2, 2), writes_then_branches.__code__.co_firstlineno + 2
    with pytest.raises(dnn.UnsupportedError, match=f"line {line}: it branches"):
        dnn.jit(writes_then_branches, strict=True)(x)
    assert_same(x, normal(2, 2))


def test_results_have_numpys_layout():
    x = normal(2, 5, 6, 3)
    f = dnn.jit(lambda x: (np.ascontiguousarray(x.T / 2), x.T / 2), strict=True)
    assert [y.strides for y in f(x)] == [y.strides for y in f.__wrapped__(x)]


def test_aliased_arguments():
    def f(a, b):
        a += 1
        return b * 2

    jitted, x = dnn.jit(f), np.zeros(4)
    assert jitted(x[:2], x[2:]).tolist() == [0, 0]
    with pytest.warns(UserWarning, match="share memory"):
        assert jitted(x[:2], x[1:3]).tolist() == [4, 0]
    assert jitted(x, x).tolist() == [6, 6, 2, 2]


def test_errors_are_numpys_on_every_call():
    f = dnn.jit(lambda x, i: x[i] + 1)
    for index in (9, 1, 9):
        if index == 1:
            assert f(np.arange(3.0), np.array([index])) == 2
        else:
            with pytest.raises(IndexError, match="out of bounds"):
                f(np.arange(3.0), np.array([index]))


def test_an_error_that_the_function_handles():
    @dnn.jit
    def is_definite(a):
        try:
            np.linalg.cholesky(a)
        except np.linalg.LinAlgError:
            return False
        return (a * a + a * 2 - 1).sum() > -99

    assert is_definite(np.eye(2))
    with pytest.warns(UserWarning, match="raised"):
        assert not is_definite(-np.eye(2))


WEIGHT, SCALE = normal(6, 6), 2.0


def helper(x):
    return x @ (WEIGHT * 2).T * SCALE


def test_globals_are_read_afresh(monkeypatch):
    f = dnn.jit(lambda x: helper(x) + 1, strict=True)
    for name, value in [("WEIGHT", normal(6, 6, seed=1)), ("SCALE", 3.0), ("WEIGHT", normal(2, 6))]:
        agree(f.__wrapped__, f)
        monkeypatch.setitem(globals(), name, value)
        agree(f.__wrapped__, f)
        WEIGHT[0] += 1
    assert type(WEIGHT) is np.ndarray
    assert globals()["np"] is __import__("numpy")


@dataclass(slots=True)
class Layer:
    w: np.ndarray

    def __call__(self, x):
        return np.tanh(x @ self.w)


class Model:
    gain = 1

    def __init__(self):
        self.layers, self.extra = [Layer(normal(6, 6))], {"bias": (normal(6),)}

    @property
    def bias(self):
        return self.extra["bias"][0] * self.gain

    def plain(self, x):
        for layer in self.layers:
            x = layer(x)
        return x + self.bias

    forward = dnn.jit(plain, strict=True)


@pytest.mark.parametrize("as_method", [True, False])
def test_objects_are_read_afresh(as_method):
    model = Model()
    f = model.forward if as_method else dnn.jit(model.plain, strict=True)
    for change in [
        lambda: None,
        lambda: setattr(model.layers[0], "w", normal(6, 6, seed=2)),
        lambda: model.layers.append(Layer(normal(6, 6, seed=3))),
        lambda: model.extra.update(bias=(normal(6, seed=4),)),
        lambda: model.extra["bias"][0].fill(1),
        lambda: setattr(model, "gain", 5),
    ]:
        change()
        agree(model.plain, f)


def test_new_values_and_rates_do_not_retrace():
    traces, state = [], {"w": normal(6)}

    @dnn.jit(strict=True)
    def step(params, *, rate):
        traces.append(1)
        params["w"] -= (1 - rate) * state["w"]
        return params

    for rate in (0.1, 0.2, 0.3, 0.4):
        state["w"], params = state["w"] + 1, {"w": normal(6)}
        assert step(params, rate=rate) is params
        assert_same(params["w"], normal(6) - (1 - rate) * state["w"])
    assert len(traces) == 2


def test_python_values_are_told_apart():
    f = dnn.jit(lambda x, k: (x * k if k >= 0 else x, math.copysign(1, k)), strict=True)
    for k in (1, True, 1.0, 2.5, -1.0, 0.0, -0.0, np.int8(3), np.float64(2) > 0):
        for x in (np.arange(3), normal(3)) * 2:
            assert_same(f(x, k), f.__wrapped__(x, k))


def test_writes_to_a_captured_array():
    total = np.zeros(3)
    f = dnn.jit(lambda x: np.add(total, x, out=total), strict=True)
    assert all(f(np.ones(3)) is total for _ in range(3))
    assert total.tolist() == [3, 3, 3]


def test_state_that_the_function_changes():
    class Running:
        def __init__(self):
            self.mean, self.count, self.log = np.zeros(3), 0, []

        def rebinds(self, x):
            self.mean = self.mean + x
            self.log.append(x * 2)
            return self.mean

        def counts(self, x):
            self.count = count = self.count + 1
            return x / count

    for method in (Running.rebinds, Running.counts):
        ours, theirs, f = Running(), Running(), dnn.jit(method)
        with pytest.warns(UserWarning, match="outlives"):
            results = [f(ours, np.ones(3)) for _ in range(3)]
        assert_same(results, [method(theirs, np.ones(3)) for _ in range(3)])
        assert_same(vars(ours), vars(theirs))


def test_a_cached_array_stays_plain_and_fresh():
    table = functools.cache(lambda n: np.zeros(n))
    f = dnn.jit(lambda x: x + table(6), strict=True)
    agree(f.__wrapped__, f)
    assert type(table(6)) is np.ndarray
    table(6)[0] = 1
    agree(f.__wrapped__, f)


def test_subclasses_run_as_written():
    x = np.ma.array([1.0, 2.0], mask=[0, 1])
    with pytest.warns(UserWarning, match="MaskedArray"):
        assert dnn.jit(lambda x: x.sum())(x) == 1


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, rng: x + np.random.rand(3),
        lambda x, rng: x + random.random(),
        lambda x, rng: x + rng.normal(size=3),
        lambda x, rng: x + GENERATOR.random(3),
    ],
)
def test_random_streams_are_consumed_as_written(f, monkeypatch):
    def draws(f):
        np.random.seed(1)
        random.seed(1)
        rng = np.random.default_rng(1)
        monkeypatch.setitem(globals(), "GENERATOR", copy.deepcopy(rng))
        return [f(np.zeros(3), rng) for _ in range(3)]

    with pytest.warns(UserWarning, match="random"):
        assert_same(draws(dnn.jit(f)), draws(f))


def test_an_unseeded_generator_is_not_frozen():
    f = dnn.jit(lambda x: x + np.random.default_rng().random())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert len({f(np.zeros(())) for _ in range(3)}) == 3


def test_numpys_own_corners():
    with np.errstate(all="ignore"):
        for f, x in [
            (softmax, np.uint8([0, 1, 3])),
            (lambda x: x.min() ** 0.5, np.float32([-np.inf])),
        ]:
            assert_same(dnn.jit(f, strict=True)(x), f(x))


def test_a_counter_that_is_never_read_counts_traces():
    count, counts = 0, [0]

    @dnn.jit(strict=True)
    def f(x):
        nonlocal count
        count += 1
        counts[0] += 1
        return x + 1

    assert [f(np.ones(1)) for _ in range(3)] == [2, 2, 2]
    assert (count, counts) == (1, [1])
