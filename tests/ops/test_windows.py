"""Convolution and pooling against PyTorch in float64."""

import sys

import numpy as np
import pytest
from support import EPS, F32, FORMS, assert_same_bits, assert_within, cast, normal, python, run

import onednn_ops as dnn

torch = pytest.importorskip("torch")
functional = pytest.importorskip("torch.nn").functional

LAYOUTS = ["NCHW", "NHWC"]
CONVS = {
    "1-D": ((2, 5, 19), (7, 5, 3), {"padding": 1}),
    "1-D causal": ((1, 4, 30), (6, 2, 4), {"padding": [(6, 0)], "dilation": 2, "groups": 2}),
    "pointwise": ((2, 33, 7, 5), (40, 33, 1, 1), {}),
    "pointwise strided": ((1, 16, 9, 9), (17, 16, 1, 1), {"stride": 2}),
    "pointwise padded": ((1, 3, 2, 2), (4, 3, 1, 1), {"padding": 2}),
    "3x3": ((1, 32, 14, 14), (48, 32, 3, 3), {"padding": 1}),
    "stem": ((2, 3, 23, 24), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "patches": ((1, 3, 17, 16), (20, 3, 4, 4), {"stride": 4}),
    "whole image": ((3, 4, 5, 6), (2, 4, 5, 6), {}),
    "asymmetric": ((1, 6, 8, 9), (5, 6, 2, 3), {"padding": [(0, 1), (3, 1)], "stride": (1, 2)}),
    "dilated": ((1, 8, 12, 11), (9, 8, 3, 2), {"dilation": (2, 3), "padding": 2}),
    "groups": ((2, 12, 6, 7), (15, 4, 3, 3), {"groups": 3, "padding": 1}),
    "depthwise": ((2, 19, 9, 10), (19, 1, 3, 3), {"groups": 19, "stride": 2, "padding": 1}),
    "depthwise twice": ((1, 8, 7, 7), (16, 1, 5, 5), {"groups": 8, "padding": 2}),
    "3-D": ((2, 4, 5, 6, 7), (6, 2, 2, 3, 3), {"groups": 2, "padding": 1, "stride": (1, 2, 1)}),
}
POOLS = {
    "1-D": ((2, 3, 21), {"kernel": 4, "stride": 3, "padding": 2}),
    "tiles": ((2, 19, 8, 9), {"kernel": 2}),
    "overlapping": ((1, 32, 15, 16), {"kernel": 3, "stride": 2, "padding": 1}),
    "oblong": ((1, 5, 9, 12), {"kernel": (2, 5), "stride": (1, 3), "padding": (1, 2)}),
    "last window dropped": ((1, 2, 5, 5), {"kernel": 2, "padding": 1}),
    "global": ((2, 9, 10, 10), {"kernel": 10}),
    "3-D": ((1, 3, 5, 6, 7), {"kernel": (2, 3, 2), "stride": 2, "padding": (0, 1, 1)}),
}


def call(device, name, x, *args, layout="NCHW", **attrs):
    """Run on a channels-first `x` in either layout, and check which backend did."""
    if layout == "NCHW":
        return run(device, name, x, *args, **attrs)
    x = np.moveaxis(x, 1, -1).copy()
    return np.moveaxis(run(device, name, x, *args, layout=layout, **attrs), -1, 1)


def wide(x):
    return None if x is None else torch.from_numpy(cast(x, np.float64))


def torch_conv(x, w, bias=None, padding=0, **attrs):
    pairs = padding if type(padding) is list else [(padding, padding)] * (x.ndim - 2)
    x = functional.pad(x, [amount for pair in pairs[::-1] for amount in pair])
    return getattr(functional, f"conv{x.ndim - 2}d")(x, w, bias, **attrs)


def torch_pool(name, x, kernel, **attrs):
    return getattr(functional, f"{name}{x.ndim - 2}d")(x, kernel, **attrs)


def check_conv(device, x, w, bias=None, layout="NCHW", packed=None, **attrs):
    y = call(device, "conv", x, packed or w, bias, layout=layout, **attrs)
    operands = [*map(wide, (x, w, bias))]
    sizes = torch_conv(*(t if t is None else t.abs() for t in operands), **attrs).numpy()
    assert y.dtype.type == x.dtype.type
    assert_within(y, torch_conv(*operands, **attrs).numpy(), 8 * EPS * sizes, f"conv on {device}")


def check_pool(device, name, x, layout="NCHW", **attrs):
    y = call(device, name, x, layout=layout, **attrs)
    sizes = torch_pool(name, wide(x).abs(), **attrs).numpy() if name == "avg_pool" else 0
    assert y.dtype.type == x.dtype.type
    assert_within(y, torch_pool(name, wide(x), **attrs).numpy(), 8 * EPS * sizes, name)


@pytest.mark.parametrize("case", CONVS)
def test_conv(device, dtype, case):
    shape, filters, attrs = CONVS[case]
    x, w, bias = normal(shape, dtype), normal(filters, dtype, 1), normal(filters[0], dtype, 2)
    packed = dnn.pack(w)
    for layout in LAYOUTS:
        check_conv(device, x, w, None, layout, **attrs)
        check_conv(device, x, w, bias, layout, packed, **attrs)


@pytest.mark.parametrize("case", POOLS)
@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pools(device, dtype, case, ceil_mode):
    shape, attrs = POOLS[case]
    x, attrs = normal(shape, dtype), attrs | {"ceil_mode": ceil_mode}
    for layout in LAYOUTS:
        check_pool(device, "max_pool", x, layout, **attrs)
        for counted in (False, True):
            check_pool(device, "avg_pool", x, layout, count_include_pad=counted, **attrs)


@pytest.mark.parametrize("form", FORMS)
def test_memory_forms(device, dtype, form):
    x, w, bias = (FORMS[form](normal(s, dtype)) for s in [(2, 6, 7, 9), (4, 6, 3, 1), (4,)])
    check_conv(device, x, w, bias, padding=1)
    for name in ("max_pool", "avg_pool"):
        check_pool(device, name, x, kernel=3, stride=2, padding=1)


def test_packed_weights_serve_many_shapes_and_are_frozen(device):
    w = normal((16, 8, 3, 3))
    changed = w.copy()
    packed = dnn.pack(changed)
    changed[...] = 0
    for shape in [(1, 8, 3, 3), (2, 8, 20, 17), (1, 8, 5, 40)]:
        check_conv(device, normal(shape), w, packed=packed)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_special_values_reach_only_their_windows(device, dtype, value):
    x = normal((1, 16, 12, 12), dtype)
    x[0, 3, 5, 0] = value
    check_conv(device, x, normal((16, 16, 3, 3), dtype), padding=1)
    check_conv(device, x, normal((16, 4, 3, 3), dtype), groups=4)
    check_conv(device, x, normal((16, 1, 3, 3), dtype), groups=16, padding=1)
    for name in ("max_pool", "avg_pool"):
        check_pool(device, name, x, kernel=3, stride=2, padding=1)


def test_other_dtypes_and_empty_arrays_go_to_numpy(device):
    x, w = (np.int64(normal(shape) * 2**20) for shape in [(1, 2, 6), (3, 2, 2)])
    exact = torch_conv(wide(x), wide(w)).numpy()
    assert_same_bits(run(device, "conv", x, w, backend="numpy"), exact.astype(np.int64))
    assert_same_bits(run(device, "conv", x * 1.0, w * 1.0, backend="numpy"), exact)
    assert_same_bits(run(device, "max_pool", x, 2, backend="numpy"), x.reshape(1, 2, 3, 2).max(3))
    assert run(device, "conv", normal((0, 2, 6)), normal((3, 2, 2))).shape == (0, 3, 5)
    assert run(device, "avg_pool", normal((0, 2, 6)), 2).shape == (0, 2, 3)
    no_channels = run(device, "conv", normal((1, 0, 3)), normal((2, 0, 2)), np.float32([1, 2]))
    assert no_channels.tolist() == [[[1, 1], [2, 2]]]


def check_gradients(device, ours, theirs, arrays, layout):
    def f(x, *others):
        if layout == "NCHW":
            return ours(x, *others)
        return np.moveaxis(ours(np.moveaxis(x, 1, -1), *others), -1, 1)

    tensors = [wide(a).requires_grad_() for a in arrays]
    with dnn.device(device):
        y, pullback = dnn.vjp(f, *arrays)
        g = normal(y.shape, seed=9)
        gradients = pullback(g)
    expected = torch.autograd.grad(theirs(*tensors), tensors, wide(g))
    for gradient, wanted in zip(gradients, expected, strict=True):
        assert gradient.dtype == F32
        assert_within(gradient, wanted.numpy(), 32 * EPS * float(wanted.abs().max()))


@pytest.mark.parametrize("case", CONVS)
def test_conv_gradients(device, case):
    shape, filters, attrs = CONVS[case]
    layout = LAYOUTS[[*CONVS].index(case) % 2]
    check_gradients(
        device,
        lambda *args: dnn.conv(*args, layout=layout, **attrs),
        lambda *args: torch_conv(*args, **attrs),
        [normal(shape), normal(filters, seed=1), normal(filters[0], seed=2)],
        layout,
    )


@pytest.mark.parametrize("case", POOLS)
@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
def test_pool_gradients(device, name, case):
    shape, attrs = POOLS[case]
    layout = LAYOUTS[[*POOLS].index(case) % 2]
    check_gradients(
        device,
        lambda x: getattr(dnn, name)(x, layout=layout, ceil_mode=True, **attrs),
        lambda x: torch_pool(name, x, ceil_mode=True, **attrs),
        [np.round(normal(shape))],  # with ties
        layout,
    )


X, W = normal((1, 4, 5, 5)), normal((6, 4, 3, 3))


@pytest.mark.parametrize(
    ("name", "args", "attrs", "error", "message"),
    [
        ("conv", (X[0, 0], W), {}, ValueError, r"\(5, 5\)"),
        ("conv", (X, W[0]), {}, ValueError, r"\(4, 3, 3\)"),
        ("conv", (X, W[:, :3]), {}, ValueError, "4 channels"),
        ("conv", (X, None), {}, TypeError, "None"),
        ("conv", (None, W), {}, TypeError, "None"),
        ("conv", (X, W, normal(5)), {}, ValueError, r"bias.*\(5,\)"),
        ("conv", (X, W), {"groups": 4}, ValueError, "groups.*4"),
        ("conv", (X, W), {"groups": 0}, ValueError, "groups.*0"),
        ("conv", (X, W), {"stride": 0}, ValueError, r"stride.*\(0, 0\)"),
        ("conv", (X, W), {"stride": 1.5}, TypeError, r"stride.*1\.5"),
        ("conv", (X, W), {"stride": (1, 1, 1)}, ValueError, r"stride.*\(1, 1, 1\)"),
        ("conv", (X, W), {"dilation": 3}, ValueError, r"\(7, 7\) does not fit"),
        ("conv", (X, W), {"padding": -1}, ValueError, "padding.*-1"),
        ("conv", (X, W), {"padding": 2**40}, ValueError, f"padding.*{2**40}"),
        ("conv", (X, W), {"layout": "CHWN"}, ValueError, "CHWN"),
        ("max_pool", (X, 6), {}, ValueError, r"\(6, 6\) does not fit"),
        ("max_pool", (X, 0), {}, ValueError, r"kernel.*\(0, 0\)"),
        ("max_pool", (X * 1j, 2), {}, TypeError, "complex64"),
        ("avg_pool", (X, "2"), {}, TypeError, "kernel.*'2'"),
        ("avg_pool", (X, 2), {"padding": [(1, 2, 3), 0]}, ValueError, r"padding.*\(1, 2, 3\)"),
    ],
)
def test_bad_input(device, name, args, attrs, error, message):
    with dnn.device(device), pytest.raises(error, match=f"^{name}: .*{message}"):
        getattr(dnn, name)(*args, **attrs)


def tiled(values, copies, dtype):
    return cast(np.tile(values, (copies, copies, 1)), dtype)


@pytest.mark.parametrize("copies", [1, 70])
@pytest.mark.parametrize("layout", LAYOUTS)
class TestKnownFaults:
    def test_a_maximum_does_not_leak_its_starting_value(self, device, dtype, layout, copies):
        x = tiled([np.nan, np.nan, -np.inf, -np.inf, 1, np.nan], copies, dtype)
        y = call(device, "max_pool", x, 2, 2, layout=layout)
        assert_within(y, tiled([np.nan, -np.inf, np.nan], copies, np.float64))

    def test_ceil_mode_is_not_padding(self, device, dtype, layout, copies):
        x = tiled([2, 4, 9], copies, dtype)
        y = call(device, "avg_pool", x, 2, 2, ceil_mode=True, layout=layout)
        assert_same_bits(y, tiled([3, 9], copies, dtype))

    def test_unit_axes_do_not_confuse_the_layout(self, device, dtype, layout, copies):
        batch, size = copies**2, dtype.itemsize
        shape, strides = np.array([(batch, 4, 1, 1), (4 * size, size, 4 * size, 4 * size)])
        x = np.ndarray(shape, dtype, cast(np.tile(np.arange(4), batch), dtype), strides=strides)
        y = call(device, "conv", x, np.ones((2, 4, 1, 1), dtype), layout=layout)
        assert_same_bits(y, np.full((batch, 2, 1, 1), 6, dtype))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("device", ["onednn", "native"], indirect=True)
def test_memory_levels_off_over_many_shapes(device):
    code = f"""
        import os, numpy as np, onednn_ops as dnn
        w, x = dnn.pack(np.ones((8, 8, 1), np.float32)), np.ones((1, 8, 2000), np.float32)
        for width in range(2000):
            with dnn.device({device!r}):
                assert (dnn.conv(x[..., : 1 + width * 7 % 2000], w) == 8).all()
            if width in (1300, 1999):
                print(int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE"))
    """
    earlier, last = map(int, python(code).split())
    assert last - earlier < 10 << 20
