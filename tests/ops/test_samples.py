"""The checks that `onednn-ops check` runs, and that those checks can fail."""

import dataclasses

import numpy as np
import pytest

import onednn_ops as dnn
from onednn_ops.core.op import OPERATORS
from onednn_ops.testing import samples

SAMPLED = [name for name, op in OPERATORS.items() if op.samples]


@pytest.mark.parametrize("name", SAMPLED)
def test_samples_agree_with_float64_on_every_device(name):
    op = OPERATORS[name]
    outcomes = list(samples.check(op))
    assert [o for o in outcomes if o.status == "failed"][:3] == []
    ran = {(o.device, o.dtype) for o in outcomes if o.status == "passed"}
    devices = ["auto", "numpy", *["native"] * bool(op.native)]
    devices += ["onednn"] * bool(op.onednn and dnn.info()["onednn"])
    dtypes = ["float32", "bfloat16", *["float16"] * (name != "round")]
    wanted = {(device, dtype) for device in devices for dtype in dtypes}
    assert ran >= wanted - ({("onednn", "float16")} if name == "astype" else set())


@pytest.mark.parametrize("wrong", ["ABS", "SILU"])
def test_a_wrong_kernel_fails(wrong, monkeypatch):
    monkeypatch.setitem(OPERATORS, "relu", OPERATORS["relu"])
    broken = dataclasses.replace(OPERATORS["relu"], native=OPERATORS[wrong.lower()].native)
    assert any(o.status == "failed" for o in samples.check(broken, ("native",)))


def test_truncating_to_bf16_is_a_mismatch():
    exact = np.random.default_rng(0).standard_normal(100).astype(np.float32)
    truncated = (exact.view(np.uint32) >> 16).astype(np.uint16).view(dnn.bfloat16)
    tolerance = OPERATORS["exp"].tolerance
    assert samples.mismatch(exact.astype(dnn.bfloat16), exact, tolerance) is None
    assert "wrong" in samples.mismatch(truncated, exact, tolerance)
