import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    DEVICES,
    F32,
    FORMS,
    REDUCTIONS,
    arrays,
    assert_same_bits,
    assert_within,
    cast,
    check,
    normal,
    run,
    shapes,
)

import onednn_ops as dnn

every_op = pytest.mark.parametrize("name", REDUCTIONS)


@every_op
@given(data=st.data())
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_generated_axes(name, dtype, data):
    x = data.draw(arrays(dtype, data.draw(shapes(1, 5))))
    one = st.integers(-x.ndim, x.ndim - 1)
    several = st.lists(one, unique_by=lambda axis: axis % x.ndim).map(tuple)
    axis, keepdims = data.draw(st.none() | one | several), data.draw(st.booleans())
    for device in DEVICES:
        check(device, name, x, axis=axis, keepdims=keepdims)


@every_op
def test_memory_forms(device, dtype, name):
    for label, form in FORMS.items():
        for axis in (None, 0, 1, -1):
            check(device, name, form(normal((5, 1, 9), dtype)), axis=axis, label=label)


@every_op
def test_degenerate_shapes(device, dtype, name):
    for shape, axis in [
        ((), None),
        ((1,), 0),
        ((3, 4), ()),
        ((0, 3), 1),
        ((2,) * 12, tuple(range(0, 12, 2))),
    ]:
        check(device, name, normal(shape, dtype), axis=axis)


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
def test_an_empty_axis(device, dtype):
    x = np.ones((0, 3), dtype)
    assert_within(run(device, "sum", x, axis=0), np.zeros(3))
    assert_within(run(device, "mean", x, axis=0), np.full(3, np.nan))


@every_op
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_special_value_counts_wherever_it_stands(device, dtype, name, value):
    x = normal((37, 37), dtype)
    np.fill_diagonal(x, value)
    for axis in (0, 1, None):
        check(device, name, x, axis=axis)
        check(device, name, np.full((9, 37), value, dtype), axis=axis)


@every_op
def test_large_reductions_count_each_value_once(device, dtype, name):
    """Small integers add exactly in any order, so one lost value shows."""
    x = cast(np.random.default_rng(0).integers(1, 9, (5, 131, 257)), dtype)
    x[-1, -1, -1], x[2, 77, 0] = 16, -16
    for axis in (None, 0, 1, 2, (0, 2)):
        expected = REDUCTIONS[name](cast(x, np.float64), axis=axis)
        bound = 2**-22 * expected if name == "mean" else 0
        assert_within(run(device, name, x, axis=axis), expected, np.abs(bound), f"axis {axis}")


def test_long_sums_do_not_drift(device):
    x = np.full(10**7, 0.1, F32)
    assert_within(run(device, "sum", x), 1e6, 1e6 * 1e-5)
    assert_within(run(device, "mean", x.reshape(2, -1), axis=1), [0.1, 0.1], 0.1 * 1e-5)


@pytest.mark.parametrize("kind", ["?", "i1", "u1", "i8", "f2", "f4", ">f4", "f8", "c8"])
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3, 2)])
def test_cumprod_is_numpys(device, kind, shape):
    x = np.random.default_rng(0).uniform(0.5, 3, shape).astype(kind)
    for axis in None, 0, -1:
        with dnn.device(device):
            y = dnn.cumprod(x, axis)
        assert_same_bits(y, np.cumprod(x, axis))
        assert not np.shares_memory(x, y)


def test_cumprod_accumulates_bf16_in_fp32():
    x = np.full(300, 1 + 2**-7, BF16)
    expected = np.cumprod(x.astype(F32)).astype(BF16)
    assert_same_bits(dnn.cumprod(x), expected)
    assert_same_bits(dnn.jit(dnn.cumprod, strict=True)(x), expected)


@pytest.mark.parametrize(
    ("x", "axis", "error"),
    [
        ([1, 2], 1, np.exceptions.AxisError),
        (2.0, 1, np.exceptions.AxisError),
        ([1, 2], 0.0, TypeError),
        ([1, 2], (0,), TypeError),
        (["a", "b"], 0, TypeError),
        (None, 0, TypeError),
    ],
)
def test_cumprod_refuses_bad_arguments(x, axis, error):
    with pytest.raises(error, match=r"^cumprod: "):
        dnn.cumprod(x, axis)
