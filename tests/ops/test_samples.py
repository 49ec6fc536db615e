"""The checks that `onednn-ops check` runs, and that those checks can fail."""

import dataclasses

import numpy as np
import pytest

import onednn_ops as dnn
from onednn_ops.core.op import OPERATORS
from onednn_ops.ops.catalogue import every_operator
from onednn_ops.ops.views import window
from onednn_ops.testing import samples

CATALOGUE = dict(every_operator())


def is_the_reference(outcome):
    return outcome.detail.startswith("numpy ")


@pytest.mark.parametrize("name", CATALOGUE)
def test_every_operator_has_samples_that_agree_on_every_device(name):
    op = CATALOGUE[name]
    assert op.samples
    outcomes = list(samples.check(op))
    assert [o for o in outcomes if o.status == "failed"][:3] == []
    passed = [o for o in outcomes if o.status == "passed"]
    assert passed if op.restated else not all(map(is_the_reference, passed))

    def reached(*statuses):
        return {(o.device, o.dtype) for o in outcomes if o.status in statuses}

    drawn = any(type(x) is tuple for sample in op.samples for x in sample.operands)
    dtypes = ["float32", *["bfloat16", *["float16"] * (not op.rounds)] * drawn]
    assert reached("passed", "unchecked") >= {(d, t) for d in ("auto", "numpy") for t in dtypes}
    devices = ["native"] * bool(op.native or op.view)
    devices += ["onednn"] * bool(op.onednn and dnn.info()["onednn"])
    excused = {("onednn", "float16")} if name == "astype" else set()
    if name == "prod":  # its kernel is for integers
        dtypes = ["float32"]
    assert (
        reached("passed") >= {(device, dtype) for device in devices for dtype in dtypes} - excused
    )


@pytest.mark.parametrize("name", ["take", "reshape", "arange", "argmax", "quantise", "mask"])
def test_the_reference_does_not_pass_by_agreeing_with_itself(name):
    outcomes = list(samples.check(CATALOGUE[name]))
    assert {o.status for o in outcomes if o.device == "numpy"} == {"unchecked"}
    assert not [o for o in outcomes if o.status == "passed" and is_the_reference(o)]


def last_result_reversed(op):
    def reference(*args, **attrs):
        made = op.reference(*args, **attrs) if op.reference else op.expand(*args, **attrs)
        return (*made[:-1], np.flip(made[-1])) if op.results > 1 else np.flip(made)

    return dataclasses.replace(op, reference=reference, expand=None, listed=False)


@pytest.mark.parametrize(
    "name",
    ["take", "update", "permute", "argmax", "mask", "top_k", "add_at", "cumprod", "dropout"],
)
def test_a_wrong_reference_fails_where_auto_runs_it(name):
    outcomes = samples.check(last_result_reversed(CATALOGUE[name]), ("auto",))
    assert any(o.status == "failed" and "wrong" in o.detail for o in outcomes)


def test_a_view_with_wrong_strides_fails():
    def unreversed(b, out, x, key):
        return x.view(out.shape, [abs(n) for n in window(x, key).strides])

    broken = dataclasses.replace(CATALOGUE["index"], view=unreversed, listed=False)
    assert any("wrong" in o.detail for o in samples.check(broken, ("native",)))


def test_large_integers_are_compared_exactly():
    tolerance, exact = CATALOGUE["prod"].tolerance, np.array([2**62 + 1])
    assert samples.mismatch(exact.copy(), exact, tolerance) is None
    assert str(2**62 + 1) in samples.mismatch(exact - 1, exact, tolerance)


def test_nan_is_the_largest_of_the_top_k():
    x = np.array([1, np.nan, np.inf, 3, np.nan], np.float32)
    assert CATALOGUE["top_k"](x, k=4, axis=0, largest=True)[1].tolist() == [1, 4, 2, 3]
    assert CATALOGUE["top_k"](x, k=4, axis=0, largest=False)[1].tolist() == [0, 3, 2, 1]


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
