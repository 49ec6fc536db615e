"""The stand-ins of a trace change nothing for code that probes them, or for other threads."""

import functools
import logging
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special
import scipy.stats

import onednn_ops as dnn

pytestmark = pytest.mark.filterwarnings("error:jit")
W = np.eye(3, dtype=np.float32)


def agree(make, strict=False):
    ours, theirs = dnn.jit(make(), strict=strict), make()
    for n in range(3):
        x = np.arange(12.0).reshape(4, 3) + n
        np.testing.assert_equal(ours(x.copy()), theirs(x.copy()))


def shuffles():
    rng = np.random.default_rng(0)
    return lambda x: (rng.shuffle(x), x)


def draws_from_a_distribution():
    normal = scipy.stats.norm()
    normal.random_state = np.random.default_rng(0)
    return lambda x: x + normal.rvs()


def draws_from_a_cache():
    rng = functools.cache(lambda: np.random.default_rng(0))
    return lambda x: x + rng().random()


def draws_from_a_sequence():
    halton = scipy.stats.qmc.Halton(3, scramble=False)
    return lambda x: x + halton.random(4)


def draws_from_pytorch():
    torch = pytest.importorskip("torch")
    generator = torch.Generator().manual_seed(0)
    return lambda x: x + torch.empty(3).normal_(generator=generator).numpy()


def shuffles_by_its_own_seed():
    return lambda x: (np.random.default_rng(0).shuffle(x), x)


@pytest.mark.parametrize(
    "make",
    [
        *(shuffles, draws_from_a_distribution, draws_from_a_cache, draws_from_a_sequence),
        *(draws_from_pytorch, shuffles_by_its_own_seed),
    ],
)
def test_hidden_random_streams(make):
    with pytest.warns(UserWarning, match="random"):
        agree(make)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: getattr(x, "value", x) + hasattr(x, "parent"),
        lambda x: x + hasattr(x.sum(), "__len__") + 2 * hasattr(x, "__len__"),
        lambda x: x + (type(x) in (list, tuple)) + 2 * (type(x) is np.ndarray),
        lambda x: (print(x), logging.getLogger("jit").warning("%s", x), x)[2],
    ],
)
def test_probes_find_what_an_array_has(f):
    agree(lambda: f, strict=True)


def measures_text(x):
    print("measuring")
    return x * len(str(x[0]))


@pytest.mark.parametrize("f", [measures_text, lambda x: str(x.sum()), lambda x: f"{x!r}"])
def test_text_runs_as_written(f):
    with pytest.warns(UserWarning, match="text"):
        agree(lambda: f)


def test_a_weak_reference_is_followed():
    class Layer:
        w = np.ones(3)

    layer = Layer()
    reference = weakref.ref(layer)
    f = dnn.jit(lambda x: x * reference().w, strict=True)
    for n in range(3):
        layer.w = np.full(3, float(n))
        assert f(np.ones(3)).tolist() == [n] * 3


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_no_stand_in(error):
    def f(x):
        np.tanh(x @ W)
        raise error

    with pytest.raises(error):
        dnn.jit(f)(W.copy())
    assert type(W) is np.ndarray
    assert globals()["np"] is __import__("numpy")


def test_other_threads_during_a_trace():
    table = functools.cache(np.ones)
    tracing, done = threading.Event(), threading.Event()

    class Layer:
        w = W.copy()

    def look():
        arrays = [np.asarray(W), W.T, W @ W, np.zeros(2), dnn.relu(W), np.linalg.inv(W)]
        kinds = [*map(type, [*arrays, dnn.pack(W)])]
        real = (
            type(W),
            type(np),
            type(Layer.w),
            scipy.special.softmax,
            np.zeros,
            memoryview(W).shape,
        )
        return kinds, [x.tolist() for x in arrays], W.tolist(), real, table.cache_info().maxsize

    def f(x):
        y = dnn.relu(np.tanh(x @ W @ Layer.w)) * table(3)
        W[0] += 1
        W[0] -= scipy.special.softmax(x[0, :1])
        tracing.set()
        done.wait(30)
        return y

    expected = look()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(dnn.jit(f), W * 2)
        tracing.wait(30)
        try:
            assert look() == expected
        finally:
            done.set()
    np.testing.assert_allclose(result.result(), np.tanh(W * 2), rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_trace_has_arrays_and_can_trace():
    tracing, done = threading.Event(), threading.Event()

    def f(x):
        y = x @ W
        tracing.set()
        done.wait(30)
        return y

    with ThreadPoolExecutor(1) as pool:
        pool.submit(dnn.jit(f), W * 2)
        tracing.wait(30)
        if not (child := os.fork()):
            doubled = dnn.jit(lambda x: x @ W + x, strict=True)(W)
            os._exit(type(W) is not np.ndarray or doubled.tolist() != (2 * W).tolist())
        done.set()
    assert os.waitpid(child, 0)[1] == 0


def test_threads_call_while_others_trace():
    def layer(x):
        return np.tanh(x @ np.asarray(W).T) + 1

    functions = [layer, dnn.jit(layer), dnn.jit(layer), dnn.grad(lambda x: (x @ W).sum())]

    def work(k):
        return [functions[k](np.zeros((n % 12 + 1, 3), np.float32)) for n in range(60)]

    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(work, range(4)):
            assert all(type(y) is np.ndarray and (y == 1).all() for y in results)
    assert type(W) is np.ndarray


def test_a_function_keeps_its_annotations():
    def annotated(x: int, y: float): ...

    agree(lambda: lambda x: x * len(annotated.__annotations__), strict=True)


def test_a_bound_method_that_a_class_holds_is_not_bound_again():
    class Layer:
        @dnn.jit
        def double(self, x):
            return x * 2

    class Holder:
        double = Layer().double

    np.testing.assert_array_equal(Holder().double(W), W * 2)


@pytest.mark.parametrize("f", [lambda x: x * 2, lambda x: 1 - x, lambda x: -x, lambda x: x > 0])
def test_arithmetic_on_a_masked_array_is_refused_by_name(f):
    x = np.ma.masked_equal(W, 0)
    with pytest.warns(UserWarning, match="it reads a MaskedArray"):
        assert dnn.jit(f)(x).tolist() == f(x).tolist()
