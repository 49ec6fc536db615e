"""Device and reference checks, OpTest, the strategies and the pytest plugin."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given

import onednn_ops as dnn
from onednn_ops import testing
from onednn_ops.base.settings import current
from onednn_ops.testing import assert_device_checks, assert_reference_checks, strategies
from onednn_ops.workspace import Operator

X = np.random.default_rng(0).standard_normal((2, 3, 4, 5)).astype(np.float32)
HAS_ONEDNN = bool(dnn.info()["onednn"])


@pytest.mark.parametrize("f", [dnn.relu, dnn.erf, dnn.sum, Operator("Relu", ["x"], ["y"], "numpy")])
def test_small_inputs_leave_numpy(f, dtype):
    with dnn.record() as calls:
        assert_device_checks(f, [X.astype(dtype)])
    assert {"numpy", "native"} <= {call.backend for call in calls}


@pytest.mark.parametrize(
    "f, x, devices",
    [
        (np.tanh, X, None),
        (dnn.erf, X.astype(np.float16), None),
        (dnn.device("native")(dnn.tanh), X, None),
        (dnn.tanh, X, ["numpy", "numpy"]),
        (dnn.tanh, X, ["native", "native"]),
        (dnn.erf, X, ["native", "onednn"]),
    ],
)
def test_one_backend_on_both_sides_fails(f, x, devices):
    with pytest.raises(AssertionError, match="same backend"):
        assert_device_checks(f, [x], devices=devices)


def test_a_device_that_differs_is_named():
    def f(x):
        return dnn.tanh(x) * (1.001 if current().device == "native" else 1)

    with pytest.raises(AssertionError, match="native against numpy"):
        assert_device_checks(f, [X])


@pytest.mark.skipif(not HAS_ONEDNN, reason="oneDNN is not loaded")
def test_a_declared_tolerance_is_honoured():
    assert_device_checks(dnn.log, [1 + X / 10_000], devices=["onednn"])
    assert_device_checks(dnn.gelu, [X / 4 - 5], devices=["onednn"])


def test_reference_checks_run_on_the_operators_device():
    operator = Operator("Relu", ["x"], ["y"], device="native")
    with dnn.record() as calls:
        assert_reference_checks(operator, [X], lambda x: [np.maximum(x, 0)])
    assert [call.backend for call in calls] == ["native"]
    with pytest.raises(AssertionError, match="values differ"):
        assert_reference_checks(operator, [X], np.abs)


def test_run_with_warmup_returns_the_last_call():
    seen = []
    assert testing.run_with_warmup(lambda x: seen.append(x) or len(seen), 7) == 11
    assert testing.run_with_warmup(seen.pop, warmup=0) == 7
    assert len(seen) == 10
    with pytest.raises(ValueError, match="got -1"):
        testing.run_with_warmup(seen.pop, warmup=-1)


class TestFlatten2(testing.OpTest):
    def setUp(self):
        self.op_type = "flatten2"
        self.inputs = {"X": X}
        self.attrs = {"axis": 2}
        self.outputs = {"Out": X.reshape(6, 20), "XShape": np.empty((0, *X.shape), X.dtype)}

    def test_output(self):
        self.check_output()

    def test_grad(self):
        self.check_grad(["X"], "Out")
        self.check_grad()
        self.check_grad(user_defined_grads=[X], user_defined_grad_outputs=[X.reshape(6, 20)],
                        output_names=["Out"])  # fmt: skip
        with pytest.raises(AssertionError, match="flatten2 on auto"):
            self.check_grad(["X"], "Out", user_defined_grads=[X])

    def test_a_wrong_output_fails_unless_left_out(self):
        self.outputs["XShape"] = X
        self.check_output(no_check_set=["XShape"])
        with pytest.raises(AssertionError, match="output XShape: shape"):
            self.check_output()
        with pytest.raises(ValueError, match="'Shape' is not one of"):
            self.check_output(no_check_set=["Shape"])


class TestDeclaredOnTheClass(testing.OpTest):
    op_type = "Mul"
    inputs = {"X": [("a", X), ("b", X[0])]}  # noqa: RUF012
    outputs = {"Out": X * X[0]}  # noqa: RUF012

    def test_every_device_is_used(self):
        with dnn.record() as calls:
            self.check_output()
        assert len({call.backend for call in calls}) == 2 + HAS_ONEDNN
        self.check_grad(["a", "b"], "Out")


@given(strategies.arrays(dtype=strategies.dtypes(), special=True), strategies.devices())
def test_drawn_arrays_suit_the_checks(x, device):
    with dnn.device(device):
        assert_reference_checks(dnn.tanh, [x], np.tanh)


@given(strategies.bf16_arrays((2, 3, 4, 5)), strategies.layouts(), strategies.layouts())
def test_drawn_bf16_is_real_data(x, source, target):
    assert x.dtype == dnn.bfloat16
    assert len(np.unique(x.astype(float))) > 20
    expected = x.transpose([source.index(letter) for letter in target])
    testing.assert_close(dnn.convert_layout(x, source, target), expected)


def test_pytest_and_hypothesis_are_optional():
    code = """
import sys
sys.modules.update(pytest=None, hypothesis=None)
from onednn_ops.testing import OpTest, assert_close, assert_equivalent, assert_gradient_checks
assert not {"torch", "jax"} & set(sys.modules)
from onednn_ops.testing import strategies
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "needs hypothesis" in done.stderr.splitlines()[-1]


def test_the_plugin(tmp_path):
    (tmp_path / "test_user.py").write_text("""
import numpy as np, pytest, onednn_ops as dnn

def test_devices(dnn_device):
    with dnn.record() as calls:
        dnn.relu(np.ones(3, np.float32))
    assert dnn_device in ("auto", calls[0].backend)

@pytest.mark.requires_native_bf16
def test_marked():
    assert dnn.info()["native_bf16"]
""")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "onednn_ops_pytest", "--strict-markers"],
        cwd=tmp_path,
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    assert f"{3 + HAS_ONEDNN + dnn.info()['native_bf16']} passed" in done.stdout
