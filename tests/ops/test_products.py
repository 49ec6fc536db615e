import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    ACTIVATIONS,
    BF16,
    DEVICES,
    F32,
    FORMS,
    SIDES,
    arrays,
    assert_same_bits,
    assert_within,
    cast,
    check,
    linear,
    linear_bound,
    normal,
    run,
)

import onednn_ops as dnn

dtype_pairs = pytest.mark.parametrize(
    "dtypes", [(F32, F32), (BF16, BF16), (F32, BF16), (BF16, F32)], ids=str
)
BATCHES = [((), ()), ((3,), ()), ((), (2,)), ((3,), (3,)), ((2, 1), (3,)), ((1, 4), (2, 1))]


@dtype_pairs
@settings(max_examples=30)
@given(data=st.data(), m=SIDES, k=SIDES, n=SIDES, batches=st.sampled_from(BATCHES))
def test_generated_matmul(dtypes, data, m, k, n, batches):
    a = data.draw(arrays(dtypes[0], (*batches[0], m, k)))
    b = data.draw(arrays(dtypes[1], (*batches[1], k, n)))
    for device in DEVICES:
        check(device, "matmul", a, b)


@dtype_pairs
@given(data=st.data(), rows=st.lists(SIDES, max_size=2), k=SIDES, n=SIDES)
def test_generated_linear(dtypes, data, rows, k, n):
    x, w = data.draw(arrays(dtypes[0], (*rows, k))), data.draw(arrays(dtypes[1], (k, n)))
    bias = data.draw(st.none() | arrays(dtypes[0], (n,)))
    activation = data.draw(st.sampled_from([None, "relu", "gelu", "silu", "sigmoid", "tanh"]))
    for device in DEVICES:
        check(device, "linear", x, w, bias, activation=activation)


def test_memory_forms(device, dtype):
    a, b = normal((5, 1, 9), dtype), normal((5, 9, 24), dtype, 1)
    x, w, bias = normal((6, 9), dtype), normal((9, 17), dtype, 1), normal(17, dtype, 2)
    for label, form in FORMS.items():
        check(device, "matmul", form(a), b, label=label)
        check(device, "matmul", a, form(b), label=label)
        check(device, "linear", form(x), form(w), form(bias), label=label)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((9,), (9,)),
        ((9,), (9, 4)),
        ((4, 9), (9,)),
        ((9,), (2, 9, 4)),
        ((2, 4, 9), (9,)),
        ((1, 1), (1, 1)),
        ((0, 3), (3, 2)),
        ((2, 3), (3, 0)),
        ((0, 2, 3), (3, 2)),
        ((2, 1) * 6 + (2, 3), (3, 2)),
        ((2, 1) * 3 + (2, 3), (1, 2) * 3 + (3, 2)),
        ((1, 1024), (1024, 130)),
        ((67, 1030), (1030, 131)),
    ],
    ids=str,
)
def test_shapes(device, dtype, left, right):
    check(device, "matmul", normal(left, dtype), normal(right, dtype, 1))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_follow_the_bias_and_keep_nan(device, dtype, activation):
    x, w, bias = normal((7, 19), dtype), normal((19, 21), dtype, 1, 0.2), normal(21, dtype, 2)
    check(device, "linear", x, w, bias, activation=activation)
    for operand in range(3):
        operands = [x.copy(), w.copy(), bias.copy()]
        operands[operand].reshape(-1)[[0, -1]] = [np.nan, np.inf]
        check(device, "linear", *operands, activation=activation, label=f"operand {operand}")


def test_infinity_times_zero_is_nan(device, dtype):
    x, w = cast([[np.inf, 1], [0, 1]], dtype), cast([[0, 1, np.inf], [1, 1, 1]], dtype)
    check(device, "matmul", x, w)
    check(device, "linear", x, w, activation="relu")


def test_bf16_products_accumulate_in_fp32(device):
    result = run(device, "matmul", np.ones((3, 1000), BF16), np.ones((1000, 9), BF16))
    assert_within(result, np.full((3, 9), 1000))


def test_a_fused_bf16_linear_rounds_once(device):
    """The product is 257, which bf16 cannot hold."""
    x, w, bias = cast([[256, 1]], BF16), np.ones((2, 1), BF16), cast([-256], BF16)
    assert_within(run(device, "linear", x, w, bias, activation="relu"), [[1]])


@dtype_pairs
@pytest.mark.parametrize(("k", "n"), [(1, 1), (19, 7), (270, 70)])
def test_packed_weights_stand_for_the_matrix(device, dtypes, k, n):
    w, bias = normal((k, n), dtypes[1], 1), normal(n, dtypes[0], 2)
    packed = dnn.pack(w)
    for rows in [(), (2,), (16,), (3, 7)]:
        x = normal((*rows, k), dtypes[0])
        for name, extra, attrs in [("matmul", [], {}), ("linear", [bias], {"activation": "gelu"})]:
            result = run(device, name, x, packed, *extra, **attrs)
            assert result.dtype == (BF16 if dtypes == (BF16, BF16) else F32)
            wide = [cast(a, np.float64) for a in (x, w, *extra)]
            bound = linear_bound(device, *wide, **attrs)
            assert_within(result, linear(*wide, **attrs), bound, f"{name} of {x.shape}")


def test_pack_takes_every_memory_form_and_keeps_nan(device, dtype):
    w = normal((9, 17), dtype)
    w[0, 3] = np.nan
    for label, form in FORMS.items():
        result = run(device, "matmul", np.eye(9, dtype=dtype), dnn.pack(form(w)))
        assert_within(result, np.eye(9) @ cast(form(w), np.float64), label=label)


def test_pack_is_a_frozen_copy(device, dtype):
    w = normal((16, 24), dtype)
    original, packed = w.copy(), dnn.pack(w)
    w[...] = 0
    assert_same_bits(run(device, "matmul", np.eye(16, dtype=dtype), packed), original)


def test_plain_weights_are_read_afresh_on_each_call(device, dtype):
    x, w = np.ones((8, 256), dtype), np.empty((256, 256), dtype)
    for value in (1, 2):
        w[...] = value
        assert_within(run(device, "linear", x, w), np.full((8, 256), 256 * value))
