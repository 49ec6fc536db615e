"""Inputs that oneDNN or another runtime is known to get wrong, small and tiled large."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from support import (
    BF16,
    F32,
    assert_same_bits,
    assert_within,
    cast,
    check,
    normal,
    run,
)

import onednn_ops as dnn

NAN = np.nan


@pytest.fixture(params=[1, 30_000], ids=["small", "large"])
def tile(request):
    """Stacks copies of a row or of rows; the large size is past where `auto` leaves NumPy."""
    return lambda rows, dtype=F32: np.tile(cast(rows, dtype), (request.param, 1))


def test_the_large_size_leaves_numpy():
    with dnn.device("auto"), dnn.record() as calls:
        dnn.softplus(np.ones((30_000, 3), F32))
    assert calls[0].backend != "numpy"


def test_an_activation_keeps_nan(device, dtype, tile):
    assert_within(run(device, "relu", tile([NAN, -2, 3], dtype)), tile([NAN, 0, 3]))


@pytest.mark.parametrize("name", ["relu", "exp", "clip", "max", "min", "softmax"])
def test_one_nan_among_many_values_is_found(device, dtype, name):
    attrs = {"min": 0, "max": 1} if name == "clip" else {}
    for position in (0, 35_003, -1):
        x = normal((701, 101), dtype)
        x.reshape(-1)[position] = NAN
        check(device, name, x, **attrs)


def test_a_maximum_does_not_leak_its_starting_value(device, dtype, tile):
    x = tile([[NAN, NAN], [-np.inf, -np.inf], [1, NAN]], dtype)
    expected = tile([[NAN], [-np.inf], [NAN]])
    assert_within(run(device, "max", x, axis=1, keepdims=True), expected)
    assert_within(run(device, "min", -x, axis=1, keepdims=True), -expected)


@pytest.mark.parametrize("depth", [1, 3, 17, 33, 34, 48, 64, 100])
@pytest.mark.parametrize("freeze", [np.asarray, dnn.pack], ids=["plain", "packed"])
def test_nan_stays_in_its_row_of_a_product(device, dtype, depth, freeze):
    x, w = normal((65, depth), dtype), normal((depth, 33), dtype, seed=1)
    x[1::7, 0] = NAN
    y = run(device, "matmul", x, freeze(w))
    np.testing.assert_array_equal(np.isnan(y), np.isnan(x[:, :1]).repeat(33, 1))
    expected = cast(x, np.float64) @ cast(w, np.float64)
    assert_within(y, expected, 1e-5 * np.nanmax(np.abs(expected)))


@pytest.mark.parametrize("channels", [1, 3, 4, 5, 8, 10, 17, 32, 34, 48])
@pytest.mark.parametrize(("side", "stride"), [(1, 1), (2, 2), (3, 1), (5, 2)])
@pytest.mark.parametrize(("groups", "freeze"), [(1, np.asarray), (1, dnn.pack), (3, dnn.pack)])
def test_nan_stays_in_its_windows(device, channels, side, stride, groups, freeze):
    x = normal((1, groups * channels, 14, 15), BF16)
    w = normal((groups * 20, channels, side, side), BF16, seed=1)
    x[0, 0, 5, 6] = x[0, -1, 9, 2] = NAN
    y = run(device, "conv", x, freeze(w), stride=stride, groups=groups)
    windows = sliding_window_view(cast(x[0], np.float64), (side, side), (1, 2))
    windows = windows[:, ::stride, ::stride].reshape(groups, channels, *y.shape[2:], side, side)
    filters = cast(w, np.float64).reshape(groups, 20, *w.shape[1:])
    expected = np.einsum("gchwij,gocij->gohw", windows, filters).reshape(y.shape)
    assert_within(y, expected, 1e-5 * np.nanmax(np.abs(expected)))


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
def test_pooling_keeps_denormals(device, dtype, name):
    x = np.full((1, 16, 8, 8), 2.0**-130, dtype)
    assert_same_bits(run(device, name, x, 2), x[..., :4, :4].copy())


def test_softplus_keeps_its_tails(device, tile):
    expected = tile([2.0611537e-9, 8.7565109e-27, 95])
    assert_within(run(device, "softplus", tile([-20, -60, 95])), expected, 1e-6 * expected)


def test_softplus_is_never_negative(device):
    assert run(device, "softplus", np.linspace(-100, 0, 70_001, dtype=F32)).min() >= 0


def test_log_has_the_right_sign_next_to_one(tile):
    x = tile([1.0000001, 1, 0.99999994])
    assert_within(np.sign(check("auto", "log", x)), tile([1, 0, -1]))


def test_variance_survives_a_large_mean(device, tile):
    result = run(device, "layer_norm", tile([50000, 50001, 50002]))
    assert_within(result, tile([-1.2247356, 0, 1.2247356]), 1e-6)


def test_broadcasting_does_not_swap_operands(device, dtype, tile):
    result = run(device, "subtract", tile([[1], [5]], dtype), cast([[2, 3, 7]], dtype))
    assert_within(result, tile([[-1, -2, -6], [3, 2, -2]]))


def test_unit_axes_do_not_confuse_a_layout(device, tile):
    rows = tile(np.arange(4))
    x = as_strided(rows, (len(rows), 4, 1, 1), (16, 4, 16, 16))
    assert_same_bits(run(device, "nchw_to_nhwc", x), rows.reshape(-1, 1, 1, 4))
    result = run(device, "matmul", x.transpose(0, 2, 3, 1), np.ones((4, 2), F32))
    assert_within(result, np.full((len(rows), 1, 1, 2), 6))


def test_an_empty_inner_axis_gives_zeros(device, dtype, tile):
    a, b = tile(np.ones((2, 0)), dtype), np.ones((0, 3), dtype)
    out = np.full((len(a), 3), 7, dtype)
    assert_within(run(device, "matmul", a, b), tile(np.zeros((2, 3))))
    assert_within(run(device, "matmul", a, b, out=out), tile(np.zeros((2, 3))))
    result = run(device, "linear", a, b, cast([-1, 2, 3], dtype), activation="relu")
    assert_within(result, tile([[0, 2, 3]] * 2))


@pytest.mark.parametrize("copies", [1, 128])
def test_bf16_sums_accumulate_in_fp32(device, copies):
    x = np.ones((copies, 1000), BF16)
    assert_within(run(device, "sum", x), 1000 * copies)
    assert_within(run(device, "sum", x, axis=1), np.full(copies, 1000))
    assert_within(run(device, "sum", x.T.copy(), axis=0), np.full(copies, 1000))
    assert_within(run(device, "mean", x), 1)


def test_casts_round_to_nearest_even(device, tile):
    x = tile([1.00390625, 1.01171875, 1.005, 0])
    x.view(np.uint32)[:, 3] = 0x7F800001
    assert_within(run(device, "astype", x, BF16), tile([1, 1.015625, 1.0078125, NAN]))


def test_a_saturated_mask_constant_gives_no_nan(device, tile):
    lowest = run(device, "astype", np.array(np.finfo(F32).min), BF16, saturate=True)
    mask = run(device, "multiply", run(device, "subtract", 1, tile([1, 0], BF16)), lowest)
    assert_same_bits(mask, tile([-0.0, -3.3895e38], BF16))


def test_odd_strides_on_unit_axes(device):
    data = normal(2000)

    def view(shape, strides):
        return as_strided(data, shape, [4 * stride for stride in strides])

    check(device, "add", view((5, 1, 9), (9, 45, 1)), np.array(2, F32))
    check(device, "matmul", normal((1, 4, 5, 8)), view((1, 4, 8, 24), (24, 24, 96, 1)))
    check(device, "matmul", view((1, 8), (3, 1)), view((8, 1), (1, 5)))
    check(device, "matmul", view((8, 1), (1, 5)), view((1, 8), (3, 1)))
    for axis in (0, 1):
        check(device, "softmax", view((24, 1), (1, 7)), axis=axis)


@pytest.mark.parametrize("rows", [6, 2000])
def test_layer_norm_of_sliced_and_repeated_rows(device, dtype, rows):
    x = normal((rows, 48), dtype)
    for view in (x[::2], x[:, :32], np.broadcast_to(x[0], x.shape)):
        check(device, "layer_norm", view)


def test_views_that_onednn_cannot_describe(device, dtype):
    for x in (normal((6, 47), dtype)[:, ::2], sliding_window_view(normal(40, dtype), 9)):
        for name in ("tanh", "softmax", "sum"):
            check(device, name, x)
        check(device, "matmul", x, x.T)
        assert_same_bits(run(device, "transpose", x, (1, 0)), x.T)


def test_more_axes_than_onednn_takes(device, dtype):
    """Past twelve axes that cannot be merged, a route may decline, but must say why."""
    x = cast(np.arange(2**14).reshape((2,) * 14) % 3, dtype)
    a, b = (x.reshape(-1)[:128].reshape(pair * 7) for pair in [(2, 1), (1, 2)])
    every_other = tuple(range(0, 14, 2))
    with dnn.device(device), dnn.record() as calls:
        assert_same_bits(dnn.transpose(x, tuple(reversed(range(14)))), x.T)
        assert_same_bits(dnn.subtract(a, b), a - b)
        assert_within(dnn.sum(x, axis=every_other), cast(x, np.float64).sum(every_other))
    assert device == "auto" or all(call.backend == device or call.reason for call in calls)


@pytest.mark.parametrize("side", [8, 512])
def test_int32_does_not_round_through_float(device, side):
    x = np.arange(side * side, dtype=np.int32).reshape(side, side) + 0x01000001
    assert_same_bits(run(device, "transpose", x, (1, 0)), x.T)


def test_bits_survive_a_two_gibibyte_stride(device):
    stride = 2**29 + 16
    untouched = np.empty(stride + 8, np.uint32)  # address space only: two pages are written
    x = as_strided(untouched, (2, 8), (4 * stride, 4))
    x[...] = [0x80000000, 0x7F800001, 1, 0xFFC12345, 0x01000001, 0, 7, 0x3F800000]
    assert_same_bits(run(device, "transpose", x.view(F32), (1, 0)), x.view(F32).T)
