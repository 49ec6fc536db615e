"""Each of our convolution kernels on drawn geometry, against the reference in float64."""

import numpy as np
import pytest

import onednn_ops as dnn
from onednn_ops.ops.convolution import CONV
from onednn_ops.ops.matmul import ACTIVATIONS


def draw_geometry(rng, kernel):
    """The input's size, groups, channels and outputs of a group, kernel, strides and dilations."""
    if kernel == "winograd":
        widths = rng.choice([16, 24, 136]), rng.choice([16, 40, 72])
        return rng.integers(12, 23, 2), 1, *widths, (3, 3), (1, 1), (1, 1)
    rank = rng.integers(1, 4)
    widths = rng.choice([1, 1, 3]), rng.choice([3, 16, 70]), rng.choice([9, 17, 48])
    widths = (rng.integers(2, 50), 1, 1) if kernel == "window" else widths
    widths = (*widths[:2], rng.choice([1, 3, 8])) if kernel == "narrow" else widths
    sizes = (tuple(rng.integers(1, top, rank).tolist()) for top in (4, 3, 3))
    return rng.integers(5, [60, 10, 7][rank - 1], rank), *map(int, widths), *sizes


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("kernel", ["conv", "narrow", "window", "winograd"])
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
    attrs["activation"] = ACTIVATIONS.get(rng.choice(["none", "relu", "tanh", "elu"]))
    residual = normal(*CONV(x, w, bias, None, **attrs).shape) if seed % 4 else None
    wide = [a if a is None else a.astype(np.float64) for a in (x, w, bias, residual)]
    with np.errstate(all="ignore"):
        expected, sums = CONV(*wide, **attrs), CONV(*wide, **attrs | {"activation": None})

    packed = dnn.pack(w)
    with dnn.device("native", strict=True), dnn.record() as calls:
        actual = CONV(x, packed, bias, residual, **attrs)

    assert f"{kernel}:" in calls[0].kernel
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
