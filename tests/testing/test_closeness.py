"""assert_close, and the ways in which other checks go blind."""

import re

import numpy as np
import pytest
import scipy.special

import onednn_ops as dnn
from onednn_ops.testing import assert_close, assert_device_checks, assert_reference_checks

F32, BF16 = np.float32, dnn.bfloat16


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(F32)


def fails(actual, expected, words, **tolerances):
    with pytest.raises(AssertionError, match=words) as caught:
        assert_close(actual, expected, **tolerances)
    return str(caught.value)


def test_floats_cast_to_uint16_are_refused_as_data():
    x = np.random.default_rng(0).random((2, 3, 4, 5)).astype(np.uint16)
    with pytest.raises(AssertionError, match="uint16 and all zeros"):
        assert_device_checks(dnn.nchw_to_nhwc, [x])
    with pytest.raises(AssertionError, match="uint16 and all zeros"):
        assert_reference_checks(np.zeros_like, [x], np.copy)


def test_zeros_are_not_a_wide_softmax(dtype):
    y = scipy.special.softmax(normal(1000) / 2).astype(dtype)
    assert np.allclose(0, y.astype(F32), atol=0.01)
    fails(np.zeros_like(y), y, "1000 of 1000")


def test_shapes_do_not_broadcast():
    assert np.allclose(np.ones((3, 1)), np.ones(3))
    fails(np.ones((3, 1)), np.ones(3), r"shape \(3, 1\), expected \(3,\)")


@pytest.mark.parametrize("x", [normal(16), normal(5000), F32([1.00390625, 1.01171875, 1.005])])
def test_a_truncating_cast_fails(x):
    fails((x.view(np.uint32) >> 16).astype(np.uint16).view(BF16), x.astype(BF16), "truncation")


@pytest.mark.parametrize("k", [1024, 4096])
def test_a_long_product_passes_in_any_order(k, dtype):
    a, b = (x.astype(dtype).astype(F32) for x in (normal(64, k), normal(k, 64, seed=1)))
    total = np.zeros((64, 64), F32)
    for i in range(k):
        total += a[:, i, None] * b[i]
    assert_close(total.astype(dtype), (a.astype(float) @ b).astype(dtype))
    assert_close(total.astype(dtype), (a @ b).astype(dtype))


def test_a_high_cosine_does_not_excuse_rounded_logits():
    logits = normal(130, 500) - 80
    rounded = logits.astype(BF16).astype(F32)
    a, b = logits.ravel().astype(float), rounded.ravel().astype(float)
    assert a @ b / np.linalg.norm(a) / np.linalg.norm(b) > 0.99999
    assert (logits.argmax(-1) != rounded.argmax(-1)).any()
    fails(rounded, logits, "values differ")


@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(F32).min])
def test_a_mask_does_not_hide_the_other_values(mask):
    x = normal(16, 16)
    masked = np.where(np.tri(16) > 0, F32(mask), F32(0))
    fails(x * F32(1.001) + masked, x + masked, "values differ")


def test_the_message_has_what_is_needed():
    expected = F32([[1, 2], [3, 4]])
    actual = expected.copy()
    actual.view(np.int32)[1, 0] += 4096
    words = r"1 of 4 values differ; worst at index \(1, 0\): got 3.00097656, expected 3 \(4096 ULP"
    for name, value in re.findall(r"([ar]tol)=(\S+)", fails(actual, expected, words)):
        assert_close(actual, expected, **{name: float(value)})
        fails(actual, expected, "differ", **{name: 0.9 * float(value)})


def test_special_values_dtypes_and_counts():
    x = F32([np.nan, np.inf, 1])
    assert_close(x, x.copy())
    assert_close(x[:0], x[:0])
    assert_close([1.0, 2.0], np.array([1.0, 2.0]))
    fails(x[::-1], x, "NaN or infinity", atol=np.inf)
    fails(-x[:2], x[:2], "got -inf, expected inf")
    fails(x, x.astype(float), "dtype float32, expected float64")
    fails(np.array([2**62]), np.array([2**62 + 1]), "1 of 1")
    fails(np.array(1j), np.array(1.001j), "1 of 1")
    fails(1 + 1e-9, 1.0, "ULP")
    fails((x, x), (x,), "2 results, expected 1")
    fails((x, x > 0), (x, x < 0), "result 1")
    with pytest.raises(ValueError, match="atol must be 0 or more, got nan"):
        assert_close(x, x, atol=np.nan)
