import ml_dtypes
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
    assert_same_bits,
    cast,
    every_bf16,
    normal,
    run,
    shapes,
)

import onednn_ops as dnn

every_target = pytest.mark.parametrize("target", [F32, BF16], ids=["to-fp32", "to-bf16"])


def assert_same_bits_or_nan(actual, expected, label=""):
    nan = np.isnan(cast(expected, F32))
    assert np.array_equal(np.isnan(cast(actual, F32)), nan), label
    assert_same_bits(actual[~nan], expected[~nan], label)


def check_cast(device, x, target, label=""):
    assert_same_bits_or_nan(run(device, "astype", x, target), cast(x, target), label)


def test_bfloat16_is_ml_dtypes_own():
    assert dnn.bfloat16 is ml_dtypes.bfloat16


@every_target
@given(data=st.data())
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_generated_inputs(dtype, target, data):
    x = data.draw(arrays(dtype, data.draw(shapes())))
    for device in DEVICES:
        check_cast(device, x, target, device)


@every_target
def test_memory_forms_and_degenerate_shapes(device, dtype, target):
    for label, form in FORMS.items():
        for shape in [(5, 1, 9), (), (1,), (0, 2)]:
            check_cast(device, form(normal(shape, dtype)), target, label)


@every_target
def test_every_bf16_value(device, target):
    check_cast(device, every_bf16(), target)


@pytest.mark.parametrize("low_bits", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], ids=hex)
def test_rounding_around_every_bf16_value(device, low_bits):
    check_cast(device, (np.arange(2**16, dtype=np.uint32) << 16 | low_bits).view(F32), BF16)


def test_saturation_clamps_to_the_largest_finite_value(device):
    top = float(ml_dtypes.finfo(BF16).max)
    x = np.tile(cast([3.4e38, -3.4e38, np.inf, -np.inf, np.nan, 1.005, -0.0], F32), 5)
    expected = np.tile(cast([top, -top, top, -top, np.nan, 1.005, -0.0], BF16), 5)
    assert_same_bits_or_nan(run(device, "astype", x, BF16, saturate=True), expected)


@pytest.mark.parametrize(
    ("source", "target"),
    [("f8", BF16), (BF16, "f8"), ("i8", "f4"), ("f4", "i4"), ("f4", "f2"), ("f4", "?")],
    ids=str,
)
def test_other_dtypes_match_numpy(device, source, target):
    x = normal((3, 11), source, scale=100)
    with dnn.device(device):
        assert_same_bits(dnn.astype(x, target), x.astype(target))
