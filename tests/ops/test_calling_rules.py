"""What every operator shares: dtypes, errors, `out=` and the ownership of results."""

import numpy as np
import pytest
from support import (
    BF16,
    BINARY,
    F32,
    FORMS,
    FORMULAS,
    REDUCTIONS,
    UNARY,
    assert_same_bits,
    assert_within,
    cast,
    normal,
    run,
)

import onednn_ops as dnn

AxisError = np.exceptions.AxisError
TWO_OPERANDS = [*BINARY, "matmul", "linear"]
TAKES_OUT = [*UNARY, *TWO_OPERANDS]
FLOAT64_KERNELS = {
    "native": {*UNARY, *BINARY, *REDUCTIONS} - {"gelu", "silu", "softplus"},
    "auto": {"sigmoid", "erf"} if dnn.info()["threads"] > 1 else set(),  # NumPy has neither
}
SAME_AS_NUMPY = [*BINARY, *REDUCTIONS, "matmul", "tanh", "exp", "log", "sqrt", "abs"]
X = normal((2, 3))


def operands(name, dtype, side=9, seed=0):
    count = 2 if name in TWO_OPERANDS else 1
    return [normal((side, side), dtype, seed + i) for i in range(count)]


@pytest.mark.parametrize("name", FORMULAS)
def test_float64_is_never_narrowed(device, name):
    args = operands(name, np.float64)
    on_kernel = name in FLOAT64_KERNELS.get(device, ())
    result = run(device, name, *args, backend="native" if on_kernel else "numpy")
    assert result.dtype == np.float64
    with np.errstate(all="ignore"):
        expected = FORMULAS[name](*args)
    assert_within(result, expected, 1e-13 * (1 + np.abs(expected)))


@pytest.mark.parametrize("name", SAME_AS_NUMPY)
def test_other_dtypes_give_numpys_answer(device, name):
    for dtype in (np.int8, np.int32, np.int64, np.complex64, np.bool_):
        args = [cast(a * 2**25, np.int64).astype(dtype) for a in operands(name, np.float64)]
        if (name, dtype) != ("subtract", np.bool_):
            with np.errstate(all="ignore"):
                expected = np.asarray(getattr(np, name)(*args))
            refused = {np.complex64: (*REDUCTIONS, "matmul"), np.bool_: ("matmul",)}.get(dtype, ())
            backend = "native" if name not in refused and device == "native" else "numpy"
            result = run(device, name, *args, backend=backend)
            if backend == "native" and expected.dtype == float and name in ("tanh", "exp", "log"):
                assert result.dtype == float
                with np.errstate(all="ignore"):
                    assert_within(result, expected, 4 * np.spacing(np.abs(expected)))
            else:
                assert_same_bits(result, expected, str(dtype))


@pytest.mark.parametrize(
    "other",
    [np.float64(0.1), np.array(0.1), np.ones(3, np.int32), np.ones(3, np.int8), [1, 2, 3], 1j, 0.1],
    ids=repr,
)
def test_promotion_is_numpys(device, other):
    with dnn.device(device):
        assert_same_bits(dnn.multiply(X, other), X * other)


def test_lists_and_scalars_are_accepted(device):
    with dnn.device(device):
        assert_same_bits(dnn.relu([-1.0, 2.0]), np.array([0.0, 2.0]))
        assert_same_bits(dnn.relu(np.float32(-1)), np.array(0, F32))
        assert_same_bits(dnn.add(1, 2), np.array(3))
        assert type(dnn.add(1, 2)) is np.ndarray


def test_equal_attributes_of_different_types_are_not_confused(device):
    x = np.arange(3, dtype=np.int8)
    with dnn.device(device), np.errstate(divide="ignore"):
        for scalar in (1, 1.0, True):
            assert_same_bits(dnn.add(x, scalar), x + scalar)
        for zero in (0.0, -0.0):
            assert_same_bits(dnn.divide(X, zero), X * cast(np.copysign(np.inf, zero), F32))
        dnn.sum(X, axis=1)
        with pytest.raises(TypeError):
            dnn.sum(X, axis=1.0)


BAD_CALLS = [
    ("add", (X, X.T), {}, ValueError, r"\(3, ?2\)"),
    ("maximum", (X, X[:0]), {}, ValueError, r"\(0, ?3\)"),
    ("subtract", (X > 0, X > 0), {}, TypeError, "bool"),
    ("exp", (np.array(["a"]),), {}, TypeError, ""),
    ("gelu", (np.array(["a"]),), {}, TypeError, ""),
    ("gelu", (X,), {"approximate": "fast"}, ValueError, "fast"),
    ("leaky_relu", (X,), {"alpha": "a lot"}, TypeError, "a lot|str"),
    ("sum", (X,), {"axis": 2}, AxisError, "2"),
    ("mean", (X,), {"axis": -3}, AxisError, "-3"),
    ("sum", (X,), {"axis": (0, -2)}, ValueError, ""),
    ("sum", (X,), {"axis": 0.5}, TypeError, "0.5|float"),
    ("max", (X[:0],), {}, ValueError, ""),
    ("min", (X[:0],), {"axis": 0}, ValueError, ""),
    ("softmax", (X,), {"axis": 2}, AxisError, "2"),
    ("log_softmax", (X,), {"axis": -3}, AxisError, "-3"),
    ("layer_norm", (X, normal(4)), {}, ValueError, "4"),
    ("layer_norm", (X, None, normal(4)), {}, ValueError, "4"),
    ("layer_norm", (normal(()),), {}, ValueError, ""),
    ("matmul", (X, X), {}, ValueError, r"\(2, ?3\)"),
    ("matmul", (X, normal(())), {}, ValueError, ""),
    ("matmul", (normal((2, 3, 3)), normal((4, 3, 3))), {}, ValueError, "4"),
    ("linear", (X, X), {}, ValueError, r"\(2, ?3\)"),
    ("linear", (X, X.T, normal(5)), {}, ValueError, "5"),
    ("linear", (X, X.T), {"activation": "swoosh"}, ValueError, "swoosh"),
    ("pack", (normal(()),), {}, ValueError, ""),
    ("transpose", (X, (0, 0)), {}, ValueError, "0"),
    ("transpose", (X, (0,)), {}, ValueError, ""),
    ("transpose", (X, (0, 2)), {}, AxisError, "2"),
    ("nchw_to_nhwc", (X,), {}, ValueError, ""),
    ("nhwc_to_nchw", (X,), {}, ValueError, ""),
    ("astype", (X, "float33"), {}, TypeError, "float33"),
]


@pytest.mark.parametrize(
    ("name", "args", "attrs", "error", "offender"), BAD_CALLS, ids=[call[0] for call in BAD_CALLS]
)
def test_errors_name_the_operator_and_the_offender(device, name, args, attrs, error, offender):
    for _ in range(2):  # the second call meets whatever the first one cached
        with dnn.device(device), pytest.raises(error, match=rf"^{name}\b.*({offender})"):
            getattr(dnn, name)(*args, **attrs)


def test_packed_weights_are_checked_like_plain_ones(device):
    with dnn.device(device), pytest.raises(ValueError, match=r"^matmul"):
        dnn.matmul(X, dnn.pack(X))


@pytest.mark.parametrize("name", TAKES_OUT)
def test_out_is_filled_and_returned(device, dtype, name):
    args = operands(name, dtype)
    expected = run(device, name, *args)
    for label in [label for label in FORMS if label not in ("broadcast", "read-only")]:
        out = FORMS[label](np.full((9, 9), 77, dtype))
        assert run(device, name, *args, out=out) is out
        assert_within(cast(out, dtype), expected, label=label)


@pytest.mark.parametrize("name", ["relu", "add", "matmul"])
def test_out_writes_nothing_outside_itself(device, dtype, name):
    for side in (1, 3, 9, 17):
        buffer = np.full(side * side + 64, 77, dtype)
        run(device, name, *operands(name, dtype, side), out=buffer[32:-32].reshape(side, side))
        assert_within(np.concatenate([buffer[:32], buffer[-32:]]), np.full(64, 77))


@pytest.mark.parametrize("side", [9, 190])
@pytest.mark.parametrize("name", ["relu", "exp", "subtract", "maximum", "matmul", "linear"])
def test_out_may_overlap_an_input(device, dtype, name, side):
    views = {
        "the same": lambda memory: memory[1:-1],
        "shifted back": lambda memory: memory[:-2],
        "shifted on": lambda memory: memory[2:],
        "reversed": lambda memory: memory[1:-1][::-1],
        "transposed": lambda memory: memory[1:-1].T,
    }
    # Small integers make products exact, whichever route an overlap takes.
    values = cast(np.random.default_rng(0).integers(-3, 4, (side + 2, side)), dtype)
    if name in UNARY or name == "maximum":
        values[2, 1] = np.nan
    others = [values[:side].T.copy()] if name in TWO_OPERANDS else []
    for order in (1, -1)[: 1 + len(others)]:
        expected = run(device, name, *[values[1:-1], *others][::order])
        for label, view in views.items():
            memory = values.copy()
            result = run(device, name, *[memory[1:-1], *others][::order], out=view(memory))
            assert_within(result, expected, label=label)


@pytest.mark.parametrize("rows", [4, 3000])
def test_out_may_hold_a_broadcast_operand(device, rows):
    x = normal((rows, 24))
    expected = x - x[0]
    assert_same_bits(run(device, "subtract", x, x[0], out=x), expected)


def test_out_may_be_wider_or_larger_as_in_numpy(device):
    with dnn.device(device):
        for out in (np.empty((2, 3), np.float64), np.empty((4, 2, 3), F32)):
            assert_same_bits(dnn.add(X, X, out=out), np.add(X, X, out=np.empty_like(out)))


@pytest.mark.parametrize("name", ["exp", "add", "matmul"])
@pytest.mark.parametrize(
    ("out", "error"),
    [
        (np.zeros((9, 8), F32), ValueError),
        (np.zeros(81, F32), ValueError),
        (FORMS["read-only"](np.zeros((9, 9), F32)), ValueError),
        (np.zeros((9, 9), np.int32), TypeError),
        ([0.0], TypeError),
    ],
    ids=["shape", "rank", "read-only", "integer", "list"],
)
def test_a_bad_out_is_refused_and_left_alone(device, name, out, error):
    args = operands(name, F32)
    with pytest.raises(error):
        getattr(np, name)(*args, out=out)
    with dnn.device(device), pytest.raises(error, match=rf"^{name}\b"):
        getattr(dnn, name)(*args, out=out)
    assert not np.any(out)


@pytest.mark.parametrize("name", FORMULAS)
def test_results_are_fresh_and_repeatable(device, name):
    for dtype, side in [(F32, 190), (BF16, 190), (F32, 5)]:
        args = operands(name, dtype, side)
        first = run(device, name, *args)
        saved = first.copy()
        other = run(device, name, *(a[::-1].copy() for a in args))
        assert not np.may_share_memory(first, other)
        assert_same_bits(first, saved)
        first[...] = 0
        assert_same_bits(run(device, name, *args), saved)
