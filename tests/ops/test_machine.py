"""The register machine against plain NumPy: every dtype, in layouts that strain its tiling."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
from scipy import special
from support import F32, FORMS, assert_same_bits, assert_within

import onednn_ops as dnn
from onednn_ops.ops import arithmetic, logic, reductions
from onednn_ops.ops.elementwise import UFUNC
from onednn_ops.ops.products import PRODUCT

pytestmark = pytest.mark.parametrize("device", ["native"])

F64 = np.dtype("f8")
REAL = [*map(np.dtype, ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])]
COMMON = [*map(np.dtype, ["?", "u1", "i2", "i4", "i8", "f4", "f8"])]
EVERY = [*REAL, *map(np.dtype, ["f2", "c8", "c16"])]
UFUNCS = {
    f.__name__: f
    for f in vars(np).values()
    if isinstance(f, np.ufunc) and f.nout == 1 and not f.signature
}
BINARY = {
    np.add: arithmetic.ADD,
    np.subtract: arithmetic.SUBTRACT,
    np.multiply: arithmetic.MULTIPLY,
    np.divide: arithmetic.DIVIDE,
    np.maximum: arithmetic.MAXIMUM,
    np.minimum: arithmetic.MINIMUM,
    np.less: logic.LESS,
    np.less_equal: logic.LESS_EQUAL,
    np.equal: logic.EQUAL,
    np.not_equal: logic.NOT_EQUAL,
}
OWN = {
    **BINARY,
    np.power: arithmetic.POWER,
    np.negative: arithmetic.NEGATIVE,
    np.absolute: arithmetic.ABS,
    np.sqrt: arithmetic.SQRT,
}
# A tile has 2048 bytes, and so from 128 to 2048 items.
ROWS = [n + d for n in (2, 8, 32, 64, 128, 256, 512, 1024, 2048, 4096) for d in (-1, 0, 1)]
NUMBERS = [True, 0, -1, 2, 300, 2**24 + 1, 2**53 + 1, 2**63, -(2**70), 0.5, -0.0, 0.1, 1e300, 2j]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def quietly_on(device):
    with dnn.device(device), np.errstate(all="ignore"):
        yield


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, 8 * dtype.itemsize
        values = [low, low + 1, -7, -1, 0, 1, 2, 3, bits - 1, bits, 2**53, 2**53 + 1, high]
        return np.array([value for value in values if low <= value <= high], dtype)
    info = np.finfo(dtype)
    sizes = np.array([0, info.smallest_subnormal, 0.5, 1, 2, 2.5, 7, info.max, np.inf], info.dtype)
    values = np.r_[sizes, -sizes, info.dtype.type(np.nan)].astype(dtype)
    return np.r_[values, np.array([1 + 2j, -0.5j], dtype)] if dtype.kind == "c" else values


def draw_shape(rng):
    """Up to five axes, one of them near a tile's length; at times enough for threads and parts."""
    room = pick(rng, [600, 6000, 6000, 40_000, 300_000])
    shape = [pick(rng, ROWS) if rng.random() < 0.7 else int(rng.integers(1, 700))]
    for _ in range(4):
        most = max(room // math.prod(shape), 1)
        shape.insert(0, min(pick(rng, [1, 2, 3, 5, 17, 70, most]), most))
    shape = shape[rng.integers(5) :] if rng.random() < 0.97 else []
    return tuple(rng.permutation(shape).tolist() if rng.random() < 0.4 else shape)


def values(rng, shape, dtype, odd=True):
    """Floats are small and whole, so that they tie and their sums are exact in any order."""
    if dtype.kind in "iu" and rng.random() < 0.5:
        return np.asarray(rng.integers(-(2**63), 2**63, shape)).astype(dtype)
    x = np.asarray(rng.integers(-3, 4, shape, np.int8)).astype(dtype)
    if dtype.kind == "f" and odd:
        for _ in range(pick(rng, [0, 0, 1, 5])):
            x.flat[rng.integers(x.size)] = pick(rng, [np.nan, np.inf, -np.inf])
    return x


def laid_out(rng, x, gap=None):
    """With a `gap`, as one of the shifted views of a stencil."""
    if not x.ndim or (gap is None and rng.random() < 0.6):
        return FORMS[pick(rng, [*FORMS][:8])](x)
    steps = [1 if gap else pick(rng, [1, 1, -1, 2, -3]) for _ in x.shape[-2:]]
    sides = [n * abs(step) + (gap or 3) for n, step in zip(x.shape[-2:], steps, strict=True)]
    view = np.ones((*x.shape[:-2], *sides), x.dtype)
    view *= np.nan if x.dtype.kind == "f" else True
    for axis, step in enumerate(steps, x.ndim - len(steps)):
        start = rng.integers((gap or 3) + 1)
        view = view[(slice(None),) * axis + (slice(None, None, step),)]
        start = min(start, view.shape[axis] - x.shape[axis])
        view = view[(slice(None),) * axis + (slice(start, start + x.shape[axis]),)]
    view[...] = x
    return view


def draw(rng, *dtypes, rough=False):
    """Operands that broadcast together. Rough floats use all their bits."""
    full, gap = draw_shape(rng), pick(rng, [None, None, 1, 2, 4])
    arrays = []
    for dtype in dtypes:
        shape = full
        if arrays and rng.random() < 0.4:
            shape = tuple(pick(rng, [n, 1]) for n in full)[rng.integers(2) :]
        x = values(rng, shape, dtype)
        if rough and dtype.kind == "f":
            x += rng.random(shape, dtype)
        arrays.append(laid_out(rng, x, gap if rng.random() < 0.8 else None))
    return arrays


def described(*args):
    return str([(x.dtype.name, x.shape, x.strides) if hasattr(x, "dtype") else x for x in args])


def assert_agrees(actual, expected, label="", ulps=0):
    """Equal values, and NaN in the same places."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    right = (actual == expected) | ((actual != actual) & (expected != expected))
    if ulps and expected.dtype.kind in "fc":
        right |= np.abs(actual - expected) <= ulps * np.spacing(np.abs(expected))
    assert right.all(), f"{label}: {actual[~right][:4]}, not {expected[~right][:4]}"


def on_kernel(f, *args, **attrs):
    with dnn.device("native", strict=True), dnn.record() as calls:
        result = f(*args, **attrs)
    assert {call.backend for call in calls} == {"native"}, calls
    return result


def check_ufunc(op, ufunc, /, *args, **attrs):
    """Returns the backend that ran, or None where NumPy raises."""
    label = f"{ufunc.__name__} {described(*args)}"
    try:
        expected = np.asarray(ufunc(*args))
    except (TypeError, ValueError, OverflowError) as error:
        with pytest.raises(TypeError if isinstance(error, TypeError) else type(error)):
            op(*args, **attrs)
        return None
    with dnn.record() as calls:
        actual = op(*args, **attrs)
    exact = expected.dtype.kind != "c" and (ufunc in BINARY or ufunc is np.sqrt)
    assert_agrees(actual, expected, label, 0 if exact else 4)
    if expected.dtype.kind == "f" and ufunc.__name__[-3:] not in ("mum", "max", "min"):
        zero = expected == 0  # NumPy's own choice between 0 and -0 depends on the CPU
        assert (np.signbit(actual) == np.signbit(expected))[zero].all(), label
    return calls[0].backend


def routes(ufunc):
    yield partial(check_ufunc, UFUNC, ufunc, ufunc=ufunc)
    if ufunc in OWN:
        yield partial(check_ufunc, OWN[ufunc], ufunc)


@pytest.mark.parametrize("name", UFUNCS)
def test_every_ufunc_on_edge_values(name):
    ufunc = UFUNCS[name]
    mixed = [("i8", "u8"), ("u8", "i1"), ("i1", "u1"), ("i8", "f4"), ("?", "f8"), ("f8", "i4")]
    kinds = [(dtype,) * ufunc.nin for dtype in EVERY] + mixed * (ufunc.nin == 2)
    for check in routes(ufunc):
        ran = {check(*np.ix_(*(edges(np.dtype(k)) for k in each))) for each in kinds}
        assert "native" in ran or name in ("bitwise_count", "isnat", "ldexp"), ran


@pytest.mark.parametrize(
    "ufunc", [np.add, np.divide, np.less, np.equal, np.power, np.remainder, np.logical_and]
)
def test_python_numbers_in_and_out_of_range(ufunc):
    *_, check = routes(ufunc)
    for kind, number in itertools.product(["?", "u1", "i4", "i8", "u8", "f4", "f8"], NUMBERS):
        check(edges(np.dtype(kind)), number)
        check(number, edges(np.dtype(kind)))


@pytest.mark.parametrize("number", [0.5, 1e-300, np.nan, 256, 0])
def test_a_python_number_is_true_whatever_the_dtype(number):
    for x in np.int8([0, 1, 2]), np.float32([0, 1, 2]):
        assert_agrees(logic.WHERE(number, x, -x), np.where(number, x, -x))
        check_fused(lambda x: np.where(number, x, -x) + 1, x)
        check_fused(lambda x: np.logical_and(x, number) ^ (x > 1), x)


def test_complex_sigmoid():
    x = np.array([1 + 2j, -0.5j, -3])
    assert_agrees(dnn.sigmoid(x), 1 / (1 + np.exp(-x)), ulps=4)


@pytest.mark.parametrize("shape", [(1,), (5,), (5000,), (1, 3), (7, 9), (3, 700)])
def test_a_sum_is_never_minus_zero(shape):
    for kind, axis in itertools.product([F32, F64], [None, 0, -1]):
        x = -np.zeros(shape, kind)
        assert_same_bits(on_kernel(dnn.sum, x, axis), np.asarray(x.sum(axis)))


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("source", EVERY, ids=str)
def test_every_cast(rng, source):
    for target in EVERY:
        spread = rng.integers(-(2**63), 2**63, 2100) >> rng.integers(0, 64, 2100)
        x = np.r_[edges(source), (spread / 4 if source.kind in "fc" else spread).astype(source)]
        if source.kind in "fc" and target.kind in "iu":
            wide = x.real.astype(F64)
            x = x[(wide > np.iinfo(target).min - 1.0) & (wide < np.iinfo(target).max + 1.0)]
        has_kernel = source in REAL and target in COMMON
        x = laid_out(rng, x)
        actual = on_kernel(dnn.astype, x, target) if has_kernel else dnn.astype(x, target)
        assert_agrees(actual, x.astype(target), f"{source} to {target}")


def test_maps_in_any_layout(rng):
    for _ in range(100):
        ufunc = pick(rng, [np.add, np.multiply, np.divide, np.maximum, np.less, np.fmin])
        x, y, z = draw(rng, *(pick(rng, COMMON) for _ in range(3)), rough=True)
        *_, check = routes(ufunc)
        assert check(y, x) == "native", described(y, x)
        assert_agrees(on_kernel(logic.WHERE, z, x, y), np.where(z, x, y), described(z, x, y))


def test_complex_maps_in_any_layout(rng):
    for _ in range(20):
        x, y = draw(rng, np.dtype("c16"), pick(rng, [np.dtype("c16"), F64]))
        assert check_ufunc(arithmetic.SUBTRACT, np.subtract, x, y) == "native"


def test_out_leaves_the_gaps_alone(rng):
    for _ in range(30):
        x, y = draw(rng, F64, F64)
        whole = np.zeros([n + 2 for n in x.shape])
        inner, expected = (*[slice(1, -1)] * x.ndim, ...), whole.copy()
        expected[inner] = x + y
        on_kernel(dnn.add, x, y, out=whole[inner])
        assert_agrees(whole, expected, described(x, y))


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "prod"])
def test_reductions_over_every_set_of_axes(rng, name):
    op = PRODUCT if name == "prod" else getattr(reductions, name.upper())
    for _ in range(12):
        (x,) = draw(rng, pick(rng, REAL))
        if name == "mean" and x.dtype.kind in "iu":
            x = laid_out(rng, x >> max(8 * x.itemsize - 30, 0))  # the sum stays exact
        if name == "prod" and x.dtype.kind in "iu":
            x = laid_out(rng, np.asarray(x | 1))  # or it would soon wrap to 0
        refused = {"prod": x.dtype.kind in "bf", "max": x.dtype == "u8", "min": x.dtype == "u8"}
        call = op if refused.get(name) else partial(on_kernel, op)
        sets = [c for n in range(x.ndim + 1) for c in itertools.combinations(range(x.ndim), n)]
        for axis in sets if x.size < 10_000 else [pick(rng, sets), pick(rng, sets)]:
            attrs = {"axis": axis, "keepdims": bool(rng.integers(2))}
            expected = getattr(x, name)(**attrs, **{"dtype": x.dtype} if name == "prod" else {})
            assert_agrees(call(x, **attrs), expected, f"{described(x)} {axis}", name == "mean")


def test_searches_and_running_sums(rng):
    for _ in range(40):
        (x,) = draw(rng, pick(rng, REAL), rough=rng.random() < 0.5)
        search = (lambda op, *a, **k: op(*a, **k)) if x.dtype == "u8" else on_kernel
        for axis in range(x.ndim):
            label = f"{described(x)} {axis}"
            op = pick(rng, [reductions.ARGMAX, reductions.ARGMIN])
            found = search(op, x, axis=axis, keepdims=False)
            assert_agrees(found, getattr(x, op.name)(axis), label)
            if x.dtype in ("i4", "i8", F32, F64):
                sums = on_kernel(reductions.CUMSUM, x, axis=axis)
                assert_agrees(sums, x.cumsum(axis, x.dtype), label)


@pytest.mark.parametrize(
    ("shape", "axis"), [((-1, 2), 0), ((-1, 100), 0), ((2, -1, 5), 1), ((-1, 4, 25), (0, 2))]
)
def test_long_sums_do_not_drift_along_any_axis(shape, axis):
    x = np.full(10**7, 0.1, F32).reshape(shape)
    total = on_kernel(dnn.sum, x, axis)
    expected = np.full(total.shape, 1e6 / total.size)
    assert_within(total, expected, 1e-5 * expected)


def test_vector_stacked_and_integer_products(rng):
    for _ in range(80):
        dtype = pick(rng, [*map(np.dtype, ["i1", "i4", "i8", "f4", "f8"])])
        m, n = (pick(rng, [1, 2, 3, 9, 33]) for _ in range(2))
        k = pick(rng, ROWS[:21])
        forms = [((k,), (k,)), ((m, k), (k,)), ((k,), (k, n)), ((3, m, k), (k,)), ((k,), (3, k, n))]
        forms += [((2, 1, m, k), (3, k, 1)), ((m, k), (k, n)), ((2, 1, m, k), (3, k, n))]
        x, w = (laid_out(rng, values(rng, shape, dtype)) for shape in pick(rng, forms))
        call = partial(on_kernel, dnn.matmul) if dtype.kind == "i" else dnn.matmul
        assert_agrees(call(x, w), x @ w, described(x, w))


FUNCTIONS = {
    "exp": (dnn.exp, np.exp),
    "log": (dnn.log, np.log),
    "sin": (arithmetic.SIN, np.sin),
    "cos": (arithmetic.COS, np.cos),
    "tanh": (dnn.tanh, np.tanh),
    "erf": (dnn.erf, special.erf),
    "sigmoid": (dnn.sigmoid, lambda x: np.where(x < -700, np.exp(x), special.expit(x))),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_float64_functions_are_within_four_ulps(rng, name):
    ours, theirs = FUNCTIONS[name]
    parts = [edges(F64), np.frombuffer(rng.bytes(80_000)), 1 + rng.normal(0, 1e-6, 1000)]
    parts += [rng.uniform(-size, size, 10_000) for size in (1e-3, 1, 7, 40, 760, 1e6, 1e10)]
    parts += [rng.integers(-(2**bits), 2**bits, 3000) * (np.pi / 2) for bits in (8, 18, 30)]
    x = np.concatenate(parts)
    assert_agrees(on_kernel(ours, x), theirs(x), name, ulps=4)


CHAINS = [
    lambda x, y, z: x * y + z,
    lambda x, y, z: z - x * y,
    lambda x, y, z: (x + y) * (x - z) + 2,
    lambda x, y, z: np.where(x < y, z, x + 1),
    lambda x, y, z: np.maximum(x, y) * (z != 0) + np.abs(x),
    lambda x, y, z: ((x > 0) & (y <= z)) | (x == z),
    lambda x, y, z: x // y + z % 3,
    lambda x, y, z: (x > y).astype(np.int8) * 100 * 3 + (z > 0),
    lambda x, y, z: (x + z) * y,
]


def check_fused(f, *args):
    try:
        expected = f(*args)
    except TypeError:  # booleans do not subtract
        return
    jitted = dnn.jit(f, strict=True)
    assert_agrees(jitted(*args), expected, f"line {f.__code__.co_firstlineno} {described(*args)}")
    assert "native" in {step.backend for step in jitted.explain(*args)}


def test_fused_chains_of_mixed_dtypes(rng):
    for f in [*CHAINS, lambda x, y, z: np.sqrt(x / y + z) - x] * 4:
        check_fused(f, *draw(rng, *(pick(rng, COMMON) for _ in range(3)), rough=True))


@pytest.mark.parametrize("name", ["sum", "max", "min", "argmin", "argmax", "any"])
def test_fused_chains_that_end_in_a_reduction(rng, name):
    for chain in CHAINS:
        kinds = pick(rng, [COMMON[:5], [F64]] if name == "sum" else [COMMON])
        args = draw(rng, *(pick(rng, kinds) for _ in range(3)))
        axis = tuple(a for a in range(args[0].ndim) if rng.random() < 0.5)
        axis = (axis[-1] if axis else None) if name.startswith("arg") else axis
        check_fused(lambda *a, f=chain, axis=axis: getattr(np, name)(f(*a), axis), *args)


def test_fused_stencils(rng):
    def smooth(x):
        return x[1:-1, 2:] + x[1:-1, :-2] + x[2:, 1:-1] * 2 - x[:-2, 1:-1]

    ends = [smooth, lambda x: smooth(x).sum(), lambda x: smooth(x).min(0)]
    for end in *ends, lambda x: (smooth(x) * x[2:, 2:]).sum(1):
        for dtype in np.dtype("i2"), np.dtype("i8"), F32, F64:
            shape = pick(rng, [3, 4, 19, 130]), pick(rng, ROWS[:24]) + 2
            check_fused(end, values(rng, shape, dtype))
