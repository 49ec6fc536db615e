import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    DEVICES,
    F32,
    FORMS,
    arrays,
    assert_within,
    cast,
    check,
    normal,
    run,
    shapes,
)

both_softmaxes = pytest.mark.parametrize("name", ["softmax", "log_softmax"])
every_op = pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm"])


@both_softmaxes
@given(data=st.data())
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_generated_softmax(name, dtype, data):
    x = data.draw(arrays(dtype, data.draw(shapes(1))))
    axis = data.draw(st.integers(-x.ndim, x.ndim - 1))
    for device in DEVICES:
        check(device, name, x, axis=axis)


@given(data=st.data())
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_generated_layer_norm(dtype, data):
    x = data.draw(arrays(dtype, data.draw(shapes(1))))
    weight, bias = (data.draw(st.none() | arrays(dtype, x.shape[-1:])) for _ in range(2))
    eps = data.draw(st.sampled_from([1e-5, 1e-3, 0.5]))
    for device in DEVICES:
        check(device, "layer_norm", x, weight, bias, eps=eps)


@every_op
def test_memory_forms(device, dtype, name):
    for label, form in FORMS.items():
        for shape in [(5, 1, 9), (6, 24), (24, 1)]:
            check(device, name, form(normal(shape, dtype)), label=label)


def test_memory_forms_of_weight_and_bias(device, dtype):
    x, weight, bias = normal((4, 19), dtype), normal(19, dtype, 1), normal(19, dtype, 2)
    for label, form in FORMS.items():
        check(device, "layer_norm", x, form(weight), form(bias), label=label)


def test_bf16_input_with_fp32_weight_gives_fp32(device):
    check(device, "layer_norm", normal((4, 19), BF16), normal(19, F32, 1))


@every_op
def test_shapes(device, dtype, name):
    for shape in [(1,), (7,), (0, 4), (2,) + (1,) * 12 + (3,), (67, 1000), (1, 70_001)]:
        check(device, name, normal(shape, dtype))


@every_op
def test_an_empty_row(device, dtype, name):
    result = run(device, name, np.ones((3, 0), dtype))
    assert (result.shape, result.dtype) == ((3, 0), dtype)


@every_op
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_special_value_affects_its_own_row_only(device, dtype, name, value):
    x = normal((40, 37), dtype)
    np.fill_diagonal(x, value)
    x[-1] = value
    check(device, name, x)
    if name != "layer_norm":
        check(device, name, x.T.copy(), axis=0)


@both_softmaxes
def test_large_logits_do_not_overflow(device, dtype, name):
    rows = [[1000, 1004, 992], [-1000, -1004, -992], [3e38, 0, 1], [0, -3e38, 0], [-3e38] * 3]
    check(device, name, cast(rows, dtype))


def test_a_constant_row_gives_the_bias(device, dtype):
    bias = normal(32, dtype)
    result = run(device, "layer_norm", np.full((3, 32), 7, dtype), None, bias)
    assert_within(result, np.tile(bias, (3, 1)))
