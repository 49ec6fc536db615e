"""The probes of oneDNN's elementwise functions, and the guards that follow from them."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import (
    ACTIVATIONS,
    F32,
    assert_same_bits,
    assert_within,
    cast,
    check,
    needs_onednn,
    normal,
    run,
)

import onednn_ops as dnn
from onednn_ops.backends.onednn import probes
from onednn_ops.ops import activations, matmul
from onednn_ops.ops.arithmetic import CLIP

pytestmark = needs_onednn
SPECIAL = F32.type([np.nan, np.inf, -np.inf, 3e38, -3e38, -100, -88, 0, 1e-30, -1e-30, 1])


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name != "gelu_tanh"])
def test_the_tolerance_holds_between_the_values_that_are_probed(name):
    bits = np.arange(0, 2**32, 65_537, dtype=np.int64).astype(np.uint32)
    near = np.random.default_rng(0).uniform(-6, 6, 200_000).astype(F32)
    check("onednn", name, np.concatenate([bits.view(F32), near]))


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("freeze", [np.asarray, dnn.pack], ids=["plain", "packed"])
def test_a_fused_activation_is_the_lone_one_at_special_values(name, freeze, device):
    bias, attrs = np.tile(SPECIAL, 6), {"activation": name}
    x, w = np.zeros((70, 32), F32), freeze(np.zeros((32, len(bias)), F32))
    y = run(device, "linear", x, w, bias, **attrs)
    with np.errstate(all="ignore"):
        expected = np.broadcast_to(ACTIVATIONS[name](cast(bias, float)), y.shape)
    assert_within(y, expected, 1e-6 * np.abs(expected) + 1e-36)
    assert (y != 0)[(cast(expected, F32) != 0) & (np.abs(bias) > 1)].all()


def test_a_nan_that_arises_within_a_product_survives_its_relu(device):
    """The inputs are all finite, and one sum overflows both ways."""
    x, w, residual = np.ones((300, 64), F32), np.ones((64, 96), F32), np.zeros((300, 96), F32)
    x[257, 0], w[0, 5], residual[257, 5] = 1e30, 1e30, -np.inf
    for activation in matmul.ACTIVATIONS["relu"], matmul.Activation(CLIP, (0.0, 6.0)):
        with dnn.device(device), np.errstate(all="ignore"):
            y = matmul.LINEAR(x, dnn.pack(w), None, residual, activation=activation)
        assert np.argwhere(np.isnan(y)).tolist() == [[257, 5]]


def test_an_alarm_belongs_to_its_own_call():
    w, clean = dnn.pack(normal((64, 128))), normal((256, 64))
    spoilt = clean.copy()
    spoilt[200, 3] = np.nan

    def call(x):
        with dnn.device("onednn", strict=True):
            return dnn.linear(x, w, activation="relu")

    expected = [call(clean), call(spoilt)]
    assert np.isnan(expected[1]).any(1).nonzero()[0].tolist() == [200]
    with ThreadPoolExecutor(3) as pool:
        for i, y in enumerate(pool.map(call, [clean, spoilt] * 20)):
            np.testing.assert_array_equal(y, expected[i % 2])


@pytest.mark.parametrize("spelling", [("clip", -1.0, 1.0), ("logistic", 0.0, 0.0)])
def test_a_function_that_this_onednn_gets_wrong_is_found_out(spelling, monkeypatch):
    """A wrong algorithm stands in for a CPU that we have never met."""
    wrong = dataclasses.replace(activations.TANH.spelled(), spelling=spelling)
    monkeypatch.setattr(activations.TANH, "spelled", lambda: wrong)
    x = normal((37, 41 + len(spelling[0])))
    check("onednn", "tanh", x)
    check("onednn", "linear", x, normal((x.shape[1], 32), seed=1), activation="tanh")
    assert probes.alone(wrong)[0] is probes.Verdict.WRONG


def test_an_implementation_that_no_probe_reaches_gets_no_post_op():
    verdict = probes.verdict("matmul", F32, "unheard:of", activations.TANH.spelled(), False)
    assert verdict is probes.Verdict.WRONG


@pytest.mark.parametrize("length", [2048, 2049, 70_000])
@pytest.mark.parametrize("name", ["softmax", "log_softmax", "layer_norm"])
def test_long_rows_do_not_drift(name, length, device):
    check(device, name, np.random.default_rng(0).choice(F32.type([-1.1, 1.1]), (2, length)))


def test_layer_norm_of_the_largest_values_is_not_nan(device):
    x = np.full((2, 64), 3e38, F32)
    assert_same_bits(run(device, "layer_norm", x), np.zeros_like(x))
