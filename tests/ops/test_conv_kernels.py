"""Each of our convolution kernels on drawn geometry, against the reference in float64."""

import numpy as np
import pytest

import onednn_ops as dnn
from onednn_ops.ops.activations import HARD_SWISH
from onednn_ops.ops.arithmetic import ADD, MULTIPLY
from onednn_ops.ops.convolution import CONV
from onednn_ops.ops.matmul import ACTIVATIONS, Activation

KERNELS = {name: name for name in ("conv", "narrow", "window", "winograd")}
KERNELS |= {"sliding": "window", "planes": "window", "stem": "conv"}
SWISH = Activation(HARD_SWISH, attrs=(("offset", 3.0), ("slope", 1 / 6)))
ENDINGS = [None, SWISH, *map(ACTIVATIONS.get, ["relu", "tanh", "elu", "leaky_relu"])]
ENDINGS += [each._replace(then=((MULTIPLY, 0.75), (ADD, -0.5))) for each in ENDINGS[1:3]]


def draw_geometry(rng, kernel):
    """The input's size, groups, channels and outputs of a group, kernel, strides and dilations."""
    if kernel == "winograd":
        widths = rng.choice([16, 24, 136]), rng.choice([16, 40, 72])
        return rng.integers(12, 23, 2), 1, *widths, (3, 3), (1, 1), (1, 1)
    if kernel == "sliding":  # depthwise, along rows
        width, stride = [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)][rng.integers(5)]
        taps, strides = (int(rng.integers(1, 6)), width), (int(rng.integers(1, 3)), stride)
        return rng.integers(9, 40, 2), int(rng.choice([8, 16, 24, 43])), 1, 1, taps, strides, (2, 1)
    if kernel == "planes":
        taps, dilations = tuple(rng.integers(4, 9, 2).tolist()), (1, int(rng.integers(1, 3)))
        return (12, rng.integers(20, 150)), int(rng.integers(1, 5)), 1, 1, taps, (2, 1), dilations
    if kernel == "stem":  # its windows are read in place
        taps, stride = tuple(rng.integers(2, 8, 2).tolist()), int(rng.integers(1, 3))
        return (15, rng.integers(56, 80)), 1, 3, int(rng.choice([9, 40])), taps, (2, stride), (2, 1)
    rank = rng.integers(1, 4)
    widths = rng.choice([1, 1, 3]), rng.choice([3, 16, 70]), rng.choice([9, 17, 48])
    widths = (rng.integers(2, 50), 1, 1) if kernel == "window" else widths
    if kernel == "narrow":
        widths = widths[0], 70 if widths[0] == 1 else widths[1], rng.choice([1, 3, 8])
    sizes = (tuple(rng.integers(1, top, rank).tolist()) for top in (4, 3, 3))
    return rng.integers(5, [60, 10, 7][rank - 1], rank), *map(int, widths), *sizes


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("kernel", KERNELS)
def test_kernel_agrees_with_the_reference(kernel, seed):
    rng = np.random.default_rng(seed)
    size, groups, channels, outputs, taps, strides, dilations = draw_geometry(rng, kernel)

    def normal(*shape):
        return rng.standard_normal(shape).astype(rng.choice([np.float32, np.float32, dnn.bfloat16]))

    last = seed % 2 == 0
    x = normal(2, *size, groups * channels) if last else normal(2, groups * channels, *size)
    w, bias = normal(groups * outputs, channels, *taps), normal(groups * outputs)
    if seed % 3 == 0:
        x.flat[rng.integers(x.size, size=2)] = np.nan, np.inf
    attrs = {"strides": strides, "dilations": dilations, "groups": groups, "channels_last": last}
    attrs["pads"] = tuple(map(tuple, rng.integers(0, 3, (len(taps), 2)).tolist()))
    attrs["activation"] = ENDINGS[rng.integers(len(ENDINGS))]
    residual = normal(*CONV(x, w, bias, None, **attrs).shape) if seed % 4 else None
    wide = [a if a is None else a.astype(np.float64) for a in (x, w, bias, residual)]
    with np.errstate(all="ignore"):
        expected, sums = CONV(*wide, **attrs), CONV(*wide, **attrs | {"activation": None})

    packed = dnn.pack(w)
    with dnn.device("native", strict=True), dnn.record() as calls:
        actual = CONV(x, packed, bias, residual, **attrs)

    assert f"{KERNELS[kernel]}:" in calls[0].kernel
    np.testing.assert_array_equal(np.asarray(packed), w)
    allowed = (1e-5 if kernel == "winograd" else 4e-6) * np.abs(sums[np.isfinite(sums)]).max()
    rounding = 2**-8 * (actual.dtype == dnn.bfloat16)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rounding, allowed)


def test_winograd_confines_an_infinite_weight_to_its_channel():
    x, w = np.ones((1, 16, 12, 12), np.float32), np.ones((16, 16, 3, 3), np.float32)
    w[5, 0, 1, 1] = np.inf
    with dnn.device("native", strict=True), dnn.record() as calls:
        y = dnn.conv(x, dnn.pack(w))
    assert "winograd" in calls[0].kernel
    assert np.isposinf(y[:, 5]).all()
    np.testing.assert_allclose(np.delete(y, 5, axis=1), 144, rtol=1e-5)


@pytest.mark.parametrize("row, column", [(0, 1), (1, 0), (2, 2)])
def test_an_infinite_depthwise_weight_makes_nan_of_the_padding(row, column):
    x, w = np.ones((1, 16, 9, 20), np.float32), np.ones((16, 1, 3, 3), np.float32)
    w[5, 0, row, column] = np.inf
    with np.errstate(all="ignore"):
        expected = dnn.conv(x.astype(np.float64), w, padding=1, groups=16)
    with dnn.device("native", strict=True):
        np.testing.assert_array_equal(dnn.conv(x, dnn.pack(w), padding=1, groups=16), expected)
    assert np.isnan(expected).any()
