"""Integer and boolean kernels against NumPy, bit for bit."""

import itertools

import numpy as np
import pytest
from support import BF16, F32, FORMS, assert_same_bits, cast, every_bf16, run_op

import onednn_ops as dnn
from onednn_ops.core.table import STREAMED
from onednn_ops.ops import arithmetic, logic, reductions
from onednn_ops.ops.casts import ASTYPE
from onednn_ops.ops.elementwise import UFUNC

INTEGERS = [*map(np.dtype, ["i8", "i4", "i2", "i1", "u2", "u1", "?"])]
OWN = {
    np.add: arithmetic.ADD,
    np.subtract: arithmetic.SUBTRACT,
    np.multiply: arithmetic.MULTIPLY,
    np.negative: arithmetic.NEGATIVE,
    np.absolute: arithmetic.ABS,
    np.maximum: arithmetic.MAXIMUM,
    np.minimum: arithmetic.MINIMUM,
    np.less: logic.LESS,
    np.less_equal: logic.LESS_EQUAL,
    np.equal: logic.EQUAL,
    np.not_equal: logic.NOT_EQUAL,
}
OTHERS = [
    np.floor_divide, np.remainder, np.fmod, np.sign, np.isnan,
    np.logical_and, np.logical_or, np.logical_xor, np.logical_not,
    np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert,
]  # fmt: skip
UFUNCS = pytest.mark.parametrize("ufunc", [*OWN, *OTHERS], ids=lambda ufunc: ufunc.__name__)


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, high - 1, high]
    return np.array([value for value in values if value >= low], dtype)


def draw(rng, shape, dtype=None):
    """Values of every size, edges among them, in any memory form."""
    dtype = dtype or INTEGERS[rng.integers(len(INTEGERS))]
    spread = np.asarray(rng.integers(-(2**63), 2**63, shape) >> rng.integers(0, 64, shape))
    x = np.where(rng.random(shape) < 0.3, rng.choice(edges(dtype), shape), spread.astype(dtype))
    return FORMS[rng.choice([*FORMS])](x)


def draw_shapes(rng, count):
    """Shapes that broadcast together; now and then enough for several tasks."""
    full = rng.choice([1, 2, 3, 7, 40], rng.integers(0, 4)) if rng.random() < 0.9 else [131, 300]
    shapes = [[n if rng.random() < 0.8 else 1 for n in full] for _ in range(count)]
    return [tuple(shape[rng.integers(2) :]) for shape in shapes]


def check_ufunc(ufunc, *args):
    op, attrs = (OWN[ufunc], {}) if ufunc in OWN else (UFUNC, {"ufunc": ufunc})
    try:
        with np.errstate(all="ignore"):
            expected = np.asarray(ufunc(*args))
    except TypeError:
        with pytest.raises(TypeError, match=op.name):
            run_op(op, *args, **attrs)
    else:
        assert_same_bits(run_op(op, *args, **attrs), expected, f"{[x.dtype for x in args]}")


@UFUNCS
def test_every_pair_of_edge_values(ufunc):
    for dtypes in itertools.product(INTEGERS, repeat=ufunc.nin):
        check_ufunc(ufunc, *np.meshgrid(*map(edges, dtypes), sparse=True))


@UFUNCS
def test_random_values_shapes_and_layouts(ufunc):
    rng = np.random.default_rng(0)
    for _ in range(40):
        check_ufunc(ufunc, *(draw(rng, shape) for shape in draw_shapes(rng, ufunc.nin)))


def test_where_and_clip():
    rng = np.random.default_rng(1)
    for _ in range(100):
        x, y, z = (draw(rng, shape) for shape in draw_shapes(rng, 3))
        assert_same_bits(run_op(logic.WHERE, x, y, z), np.where(x, y, z))
        assert_same_bits(run_op(logic.MASK, x, y), np.where(y, x, 0))
        for bounds in (y, z), (None, z), (y, None):
            assert_same_bits(run_op(arithmetic.CLIP, x, *bounds), np.asarray(x.clip(*bounds)))


@pytest.mark.parametrize(
    ("kind", "number"), [("i1", -3), ("i1", True), ("i4", 2**24 + 1), ("i8", 2**53 + 1)]
)
def test_a_plan_takes_a_python_integer_exactly(kind, number):
    x = edges(np.dtype(kind))
    assert_same_bits(run_op(arithmetic.ADD, x, number), x + number)
    with pytest.raises(OverflowError):
        run_op(arithmetic.ADD, x, int(np.iinfo(kind).max) + 1)


def test_only_large_eager_calls_leave_numpy_and_onednn_never_takes_integers():
    large = "native" if dnn.info()["threads"] > 1 else "numpy"
    for size, backend in (STREAMED - 1, "numpy"), (STREAMED, large):
        x = np.arange(size)
        assert_same_bits(run_op(arithmetic.ADD, x, x, device="auto", backend=backend), x + x)
        assert_same_bits(run_op(arithmetic.ADD, x, x, device="onednn", backend="numpy"), x + x)


def test_integers_are_never_computed_in_floats():
    for x in np.int32([2**24, 2**24 + 1]), np.int64([2**53, 2**53 + 1]):
        for ufunc in np.add, np.equal, np.remainder:
            check_ufunc(ufunc, x, x[::-1])


@pytest.mark.parametrize("target", [*INTEGERS, F32, BF16, np.dtype("f8")], ids=str)
@pytest.mark.parametrize("source", INTEGERS, ids=str)
def test_casts_from_integers(source, target):
    rng = np.random.default_rng(2)
    for shape in (), (9, 5), (131, 300):
        x = draw(rng, shape, source)
        x = x.astype(source) if source == target else x
        assert_same_bits(run_op(ASTYPE, x, dtype=target), cast(x, target))


@pytest.mark.parametrize("target", INTEGERS, ids=str)
def test_casts_from_floats(target, dtype):
    x = cast(cast(every_bf16(), F32) if dtype == BF16 else np.linspace(-300, 300, 9001), dtype)
    if target.kind != "b":  # beyond the range, C and so NumPy leave the result to the CPU
        wide = cast(x, np.float64)
        x = x[(wide > np.iinfo(target).min - 1.0) & (wide < np.iinfo(target).max + 1.0)]
    assert_same_bits(run_op(ASTYPE, x, dtype=target), cast(x, target))
    assert run_op(ASTYPE, every_bf16(), dtype=target).dtype == target


@pytest.mark.parametrize("name", ["sum", "max", "min"])
def test_reductions(name):
    rng = np.random.default_rng(3)
    for _ in range(100):
        x = draw(rng, *draw_shapes(rng, 1))
        axis = tuple(a for a in range(x.ndim) if rng.random() < 0.6)
        attrs = {"axis": axis, "keepdims": bool(rng.integers(2))}
        expected = np.asarray(getattr(np, name)(x, **attrs))
        op = getattr(reductions, name.upper())
        assert_same_bits(run_op(op, x, **attrs), expected)


@pytest.mark.parametrize("kind", ["i8", "i4", "f4"])
@pytest.mark.parametrize("shape", [(1,), (700,), (5, 300), (3, 9, 2100)])
def test_running_sums_and_argmax(kind, shape):
    rng = np.random.default_rng(4)
    x = rng.standard_normal(shape, F32) if kind == "f4" else draw(rng, shape, np.dtype(kind))
    for axis in range(-1, x.ndim):
        assert_same_bits(run_op(reductions.CUMSUM, x, axis=axis), x.cumsum(axis, kind))
        found = run_op(reductions.ARGMAX, x, axis=axis, keepdims=True)
        assert_same_bits(found, x.argmax(axis, keepdims=True))


@pytest.mark.parametrize("length", [1, 7, 8, 9, 40])
def test_argmax_gives_the_first_maximum_or_nan(length, dtype):
    values, odds = [-np.inf, -0.0, 0.0, np.inf, np.nan], [0.8, 0.07, 0.07, 0.03, 0.03]
    x = np.random.default_rng(5).choice(values, (500, length), p=odds)
    found = run_op(reductions.ARGMAX, cast(x, dtype), axis=1, keepdims=False)
    assert_same_bits(found, x.argmax(1))


def test_the_gradient_of_running_sums():
    x, g = np.random.default_rng(6).standard_normal((2, 4, 5, 3), F32)
    found = dnn.grad(lambda x: dnn.sum(dnn.multiply(reductions.CUMSUM(x, axis=-2), g)))(x)
    assert_same_bits(found, g[:, ::-1].cumsum(1)[:, ::-1])
