"""onednn_ops.numpy gives what NumPy gives."""

import copy
import importlib
import inspect
import pickle

import numpy
import pytest
from support import BF16, F32, FORMS, ONEDNN_ABSOLUTE_ERROR, normal, python

import onednn_ops as dnn
import onednn_ops.numpy as np
from onednn_ops.bench.measure import Row, judge
from onednn_ops.bench.suites import SUITES
from onednn_ops.numpy_rules import payoffs

OURS = {name: f for name in np.__all__ if (f := getattr(np, name)) is not getattr(numpy, name)}
UNARY = ["exp", "log", "tanh", "sqrt", "abs", "negative", "square", "ascontiguousarray"]
BINARY = ["add", "subtract", "multiply", "divide", "maximum", "minimum", "less", "greater_equal"]
REDUCTIONS = ["sum", "mean", "max", "min", "var", "std"]


def positive(*shape, dtype=F32, seed=0):
    return (numpy.abs(normal(shape, seed=seed)) + 0.5).astype(dtype)


def widened(x):
    return x.astype(F32) if getattr(x, "dtype", None) == BF16 else x


def order(x):
    return [axis for axis in numpy.argsort(x.strides, kind="stable") if x.shape[axis] > 1]


def assert_as_numpy(name, *args, declared=0, **kwargs):
    """bf16 is expected to be NumPy's fp32 answer, rounded."""
    narrow = any(getattr(x, "dtype", None) == BF16 for x in args)
    actual = getattr(np, name)(*args, **kwargs)
    expected = getattr(numpy, name)(*map(widened, args), **kwargs)
    if narrow and expected.dtype == F32:
        expected = expected.astype(BF16)
    label = f"{name} {[getattr(x, 'strides', x) for x in args]} {kwargs}"
    assert type(actual) is type(expected), label
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    if not narrow or all(all(getattr(x, "strides", ())) for x in args):
        assert order(actual) == order(expected), label
    tolerance = 2**-7 if narrow else 1e-5
    scale = numpy.abs(widened(expected)).max(initial=0) if name == "cross" else 0
    pair = (numpy.asarray(x, float) for x in (actual, expected))
    numpy.testing.assert_allclose(
        *pair, tolerance, max(declared, 1e-6) + tolerance * scale, err_msg=label
    )


def test_every_name_is_there():
    assert np.__all__ == list(numpy.__all__) and dir(np) == dir(numpy)
    assert np.__version__ == numpy.__version__
    assert np.sort is numpy.sort and np.ndarray is numpy.ndarray and np.abs is np.absolute
    assert {*UNARY, *BINARY, *REDUCTIONS, "matmul", "dot", "tensordot", "einsum"} <= OURS.keys()
    with pytest.raises(AttributeError, match="float64"):
        np.float_  # noqa: B018
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("onednn_ops.numpy.nothing")


def test_submodules_are_numpys_own():
    code = """
        import onednn_ops.numpy.random, numpy, onednn_ops
        from onednn_ops.numpy.linalg import norm
        from onednn_ops.numpy.polynomial.chebyshev import Chebyshev
        from onednn_ops.numpy import *
        assert onednn_ops.numpy.random is numpy.random is random and norm is numpy.linalg.norm
        assert Chebyshev is numpy.polynomial.Chebyshev and exp is onednn_ops.numpy.exp
        print(numpy.random.__spec__.name, fft.__name__)
    """
    assert python(code) == "numpy.random numpy.fft"


def test_functions_pass_for_numpys():
    for name, function in OURS.items():
        original = getattr(numpy, name)
        assert pickle.loads(pickle.dumps(function)) is function is copy.deepcopy(function)
        assert (function.__name__, function.__doc__) == (original.__name__, original.__doc__)
        assert isinstance(function, type(original)) and {original: 1}[function]
    assert inspect.signature(np.sum) == inspect.signature(numpy.sum)
    counts = numpy.zeros(3)
    np.add.at(counts, [0, 0, 2], 1)
    assert counts.tolist() == [2, 0, 1] and np.add.reduce(counts) == 3 and np.add.nin == 2
    assert np.multiply.outer([1, 2], [3]).tolist() == [[3], [6]]
    assert numpy.apply_along_axis(np.sum, 0, counts) == 3
    assert counts.__array_ufunc__(np.add, "__call__", counts, 1).tolist() == [3, 1, 2]


@pytest.mark.parametrize("form", FORMS)
def test_results_have_numpys_form(device, dtype, form):
    x, y = (FORMS[form](positive(4, 3, 5, dtype=dtype, seed=seed)) for seed in (0, 1))
    with dnn.device(device):
        for name in UNARY:
            declared = ONEDNN_ABSOLUTE_ERROR.get(name, 0) if device == "onednn" else 0
            assert_as_numpy(name, x, declared=declared)
        for name in BINARY:
            for other in (y, y.copy(), y[0, :, :1], 1.7, 3):
                assert_as_numpy(name, x, other)
        for name in REDUCTIONS:
            for axis, keepdims in [(None, False), (1, False), ((0, -1), True), ((), False)]:
                assert_as_numpy(name, x, axis, keepdims=keepdims)
        assert_as_numpy("power", x, 3)
        assert_as_numpy("clip", x, 1.0, None)
        assert_as_numpy("clip", x, y, y + y)
        assert_as_numpy("where", widened(x) > 1, y, 0.0)
        assert_as_numpy("cross", x, y, axis=1)
        for name in ("matmul", "dot"):
            assert_as_numpy(name, x, y.mT)
            assert_as_numpy(name, x[0, 0], y[0, 0])
        for axes in (3, ([0, 2], [0, 2])):
            assert_as_numpy("tensordot", x, y, axes)
        for subscripts in ["bij,bkj->bik", "bij,bkj->kbi", "...j,...j", "ijk,ijk", "bij,bkl->ik"]:
            assert_as_numpy("einsum", subscripts, x, y)


LARGE = {
    "exp": lambda: [positive(512, 512).T],
    "power": lambda: [positive(1 << 19), 3],
    "add": lambda: [positive(2048, 2048), positive(2048, 2048, seed=1)],
    "where": lambda: [positive(1 << 20) > 1, positive(1 << 20), 0.0],
    "sum": lambda: [positive(1 << 22)],
    "max": lambda: [positive(1 << 16, 64), -1],
    "ascontiguousarray": lambda: [positive(1024, 512).T],
    "einsum": lambda: ["ij,kj->ki", positive(1024, 128), positive(256, 128)],
    "cross": lambda: [positive(90_000, 3), positive(90_000, 3, seed=1)],
}


@pytest.fixture
def two_threads():
    before = dnn.get_num_threads()
    dnn.set_num_threads(2)
    yield
    dnn.set_num_threads(before)


@pytest.mark.parametrize("name", LARGE)
def test_large_calls_reach_our_operators(two_threads, name):
    with dnn.device("auto"), dnn.record() as calls:
        assert_as_numpy(name, *LARGE[name]())
    assert calls
    if name != "einsum":  # BLAS is one of its routes
        assert "numpy" not in {call.backend for call in calls}


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("matmul", [(8, 128, 256), (256, 256)]),
        ("dot", [(1024, 256), (256, 256)]),
        ("tensordot", [(4096, 16, 16), (16, 16, 64)]),
    ],
)
@pytest.mark.parametrize("device", ["auto", "native"])
def test_fp32_products_stay_in_blas_unless_a_device_is_named(name, shapes, device):
    with dnn.device(device), dnn.record() as calls:
        assert_as_numpy(name, *(positive(*shape) for shape in shapes))
    products = [call.backend for call in calls if call.op == "matmul"]
    assert products == (["native"] if device == "native" else [])


def test_the_rest_is_left_to_numpy():
    class Subclass(numpy.ndarray):
        pass

    class Duck:
        def __array_ufunc__(self, ufunc, *args, **kwargs):
            return ufunc

        def __array_function__(self, function, *args):
            return function

    x = positive(512, 512)
    with dnn.device("auto"), dnn.record() as calls:
        for other in (x[:4], x[:, ::2], x[:4].astype(float), x.astype(int), x.view(Subclass)):
            assert_as_numpy("exp", other)
        assert np.exp(x, dtype=float).dtype == float
        assert np.exp(numpy.ma.masked_less(x, 1)).mask.any()
        assert np.ascontiguousarray(x) is x
        for operand in (x, x.astype(BF16)):
            assert np.add(operand, Duck()) is numpy.add and np.dot(operand, Duck()) is numpy.dot
        with numpy.errstate(over="raise"), pytest.raises(FloatingPointError):
            np.exp(x * 100)
    assert not calls


@pytest.mark.parametrize(
    ("name", "dtype", "size", "threads", "with_avx512"),
    [
        ("tanh", F32, 1 << 19, 2, False),
        ("tanh", F32, 1 << 20, 2, True),
        ("tanh", F32, 1 << 20, 1, False),
        ("exp", F32, 1 << 16, 1, True),
        ("exp", float, 1 << 16, 1, False),
        ("tanh", float, 1 << 16, 2, True),
        ("sin", float, 1 << 16, 1, True),
    ],
)
def test_numpy_keeps_what_it_does_as_fast(
    two_threads, monkeypatch, name, dtype, size, threads, with_avx512
):
    dnn.set_num_threads(threads)
    for avx512, ours in (False, True), (True, with_avx512):
        monkeypatch.setattr(payoffs, "AVX512", avx512)
        with dnn.device("auto"), dnn.record() as calls:
            assert_as_numpy(name, positive(size).astype(dtype))
        assert [call.backend for call in calls] == ["native"] * ours


def test_tracers_pass_through():
    x = positive(5)
    numpy.testing.assert_allclose(dnn.grad(lambda x: np.sum(np.exp(x)))(x), numpy.exp(x), 1e-6)


@pytest.mark.parametrize("size", [100, 1000, 1 << 16, 1 << 18])
def test_bf16_accumulates_in_fp32(size):
    x = numpy.full(size, 3, BF16)
    ones = numpy.ones_like(x)
    totals = [np.sum(x), np.sum(a=x), np.sum(x, initial=0), np.sum(x, out=numpy.empty((), BF16))]
    totals += [np.dot(x, ones), np.matmul(x, ones), np.tensordot(x, ones, 1)]
    totals += [np.einsum("i,i", x, ones), np.einsum("i->", x), np.einsum("i,i,i", x, ones, ones)]
    assert [(y.dtype, float(y)) for y in totals] == [(BF16, float(BF16.type(3 * size)))] * 10
    x[::2] = 1
    assert (np.mean(x), np.var(x), np.std(x)) == (2, 1, 1)
    assert np.multiply(x, 0.1).dtype == np.multiply(np.sum(x), 0.1).dtype == BF16
    assert np.add(x, x.astype(F32)).dtype == np.sum(x, dtype=F32).dtype == F32
    assert np.ascontiguousarray(x) is x


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("size", [4, 1 << 16, 1 << 18])
def test_bf16_keeps_nan_and_infinities(size):
    x = numpy.resize(numpy.array([1, numpy.nan, numpy.inf, -numpy.inf], BF16), size)
    for name in (*UNARY, *REDUCTIONS):
        assert_as_numpy(name, x)
    for name in BINARY:
        assert_as_numpy(name, x, numpy.roll(x, 1))


@pytest.mark.parametrize("value", [2.0, 2, True, numpy.float32(2), numpy.array(2, F32), [2.0]])
def test_numbers_give_numbers(device, value):
    with dnn.device(device):
        for name in (*REDUCTIONS, "exp", "ascontiguousarray"):
            assert_as_numpy(name, value)
        assert_as_numpy("add", value, value)
        assert_as_numpy("dot", value, positive(1))


def test_out_is_filled_and_returned(device, dtype):
    x = positive(6, 6, dtype=dtype)
    calls = [("add", x, 1.0), ("exp", x), ("less", x, 1.0), ("matmul", x, x), ("dot", x, x)]
    with dnn.device(device):
        for name, *args in [*calls, ("clip", x, 1, 2), ("sum", x, 0, None), ("max", x, 1)]:
            function = getattr(np, name)
            expected = function(*args)
            first, second = numpy.zeros_like(expected), numpy.zeros_like(expected)
            assert function(*args, first) is first and function(*args, out=second) is second
            for out in (first, second):
                numpy.testing.assert_allclose(out.astype(float), expected.astype(float), 1e-6)
        expected = np.add(x, x.T)
        assert np.add(x, x.T, out=(x,)) is x and (x == expected).all()


BAD = [
    lambda np, x: np.add(x, x[:, :2]),
    lambda np, x: np.add(x),
    lambda np, x: np.add(x, None),
    lambda np, x: np.add(x, "a"),
    lambda np, x: np.add(x, x, x, out=x),
    lambda np, x: np.exp(x, out=x[0]),
    lambda np, x: np.exp(x, out=x.astype(int)),
    lambda np, x: np.exp(x, out=numpy.broadcast_to(x, x.shape)),
    lambda np, x: np.sum(x, 2),
    lambda np, x: np.sum(x, (0, 0)),
    lambda np, x: np.sum(x, [0]),
    lambda np, x: np.sum(x, 0, axis=0),
    lambda np, x: np.max(x[:0]),
    lambda np, x: np.matmul(x, x),
    lambda np, x: np.matmul(x, 2.0),
    lambda np, x: np.dot(x, x),
    lambda np, x: np.tensordot(x, x, 1),
    lambda np, x: np.tensordot(x, x, ([5], [0])),
    lambda np, x: np.einsum("ij,jk", x, x),
    lambda np, x: np.einsum("ij,ij->k", x, x),
    lambda np, x: np.cross(x, x),
    lambda np, x: np.where(x > 0, x, x, out=None),
]


@pytest.mark.parametrize("call", BAD)
def test_errors_are_of_numpys_kind(device, dtype, call):
    with pytest.raises((TypeError, ValueError, IndexError)) as expected:
        call(numpy, positive(3, 4))
    kind = next(k for k in expected.type.__mro__ if not k.__module__.startswith("numpy._"))
    with dnn.device(device), pytest.raises(kind):
        call(np, positive(3, 4, dtype=dtype))


@pytest.mark.parametrize(
    "ours, theirs, met", [(2e-6, 1e-6, True), (1.09, 1, True), (3e-6, 1e-6, False), (1.2, 1, False)]
)
def test_the_benchmarks_target_is_the_larger_allowance(ours, theirs, met):
    row = Row("row", 0, 0, speedup=theirs / ours, extra_seconds=ours - theirs)
    assert [verdict.met for verdict in judge(SUITES["namespace"], [row])] == [met]
