"""audit() against errors worked out by hand, and faults that were planted."""

import json
import math

import numpy as np
import pytest
import torch
from small_models import LOWEST, drawn, named_model

from onednn_ops.onnx import InferenceSession
from onednn_ops.precision import audit, subject
from onednn_ops.precision.report import BudgetError

W, X = drawn(16, 16, scale=0.25), {"x": drawn(32, 16)}
FRAGILE = named_model(
    """(float[N, 16] x) => (float[N, 16] logits) {
    p = MatMul(x, w)  a = Tanh(p)  up = Add(a, offset)  flipped = Neg(up)
    down = Add(flipped, offset)  logits = MatMul(down, w) }""",
    w=W,
    offset=300.0,
)


def chain(nodes, **constants):
    return named_model(f"(float[N] x) => (float[N] y) {{ {nodes} }}", **constants)


def rounded(x):
    return torch.tensor(x).bfloat16().float().numpy()


def l2(actual, reference):
    return np.linalg.norm(actual - reference) / np.linalg.norm(reference)


def by_name(report):
    return {step.name: step for step in report.nodes}


def test_end_to_end_figures_are_those_of_ordinary_sessions(monkeypatch):
    monkeypatch.setattr(subject, "KEPT_REFERENCE_BYTES", 2100)
    feeds = [X, {"x": drawn(3, 16)}, {"x": drawn(32, 16, seed=1)}]
    report = audit(FRAGILE, iter(feeds))
    r, a = (
        torch.tensor(np.vstack([session.run(None, feed)[0] for feed in feeds])).double()
        for session in (InferenceSession(FRAGILE), InferenceSession(FRAGILE, precision="bf16"))
    )
    kl = torch.kl_div(a.log_softmax(1), r.softmax(1)).sum(1).mean()
    cosine = torch.cosine_similarity(r.ravel(), a.ravel(), 0)
    top1 = (r.argmax(1) == a.argmax(1)).double().mean()
    expected = [(a - r).norm() / r.norm(), (a - r).abs().max(), cosine, kl, top1]
    assert report.outputs[0][1:] == pytest.approx([*map(float, expected)])
    assert report.error == report.outputs[0].relative_l2
    assert audit(FRAGILE, X, logits=[]).outputs[0].top1 is None


def test_each_step_has_its_own_and_accumulated_error_effect_and_range():
    x = drawn(500)
    steps = by_name(audit(chain("a = Mul(x, x)  b = Add(a, x)  y = Mul(b, x)"), {"x": x}))
    a, b = x * x, x * x + x
    assert [steps[name].index for name in "aby"] == [0, 1, 2]
    assert steps["a"].own_error == pytest.approx(l2(rounded(a), a), rel=1e-3)
    assert steps["a"].effect == pytest.approx(l2((rounded(a) + x) * x, b * x), rel=1e-3)
    assert steps["b"].own_error == pytest.approx(l2(rounded(b), b), rel=1e-3)
    assert steps["b"].accumulated_error == pytest.approx(l2(rounded(rounded(a) + x), b), rel=1e-3)
    assert (steps["b"].low, steps["b"].high) == pytest.approx((b.min(), b.max()))
    assert (steps["y"].effect, steps["y"].precision) == (0, "fp32")


def test_a_planted_offset_ranks_first_and_the_set_that_mends_it_is_minimal(device):
    report = audit(InferenceSession(FRAGILE, device=device), X)
    assert report.nodes[0].name == "up"
    kept = report.keep_fp32(0.02)
    assert sorted(kept) == ["flipped", "up"]
    (y,) = InferenceSession(FRAGILE, precision="bf16", keep_fp32=kept, device=device).run(None, X)
    measured = l2(y, InferenceSession(FRAGILE, device=device).run(None, X)[0])
    assert report.error_with(kept) == pytest.approx(measured, rel=1e-3)
    assert measured < 0.02 < report.error_with(["up"])
    assert report.keep_fp32(10) == []
    assert report.error_with(report.keep_fp32(0)) == 0


def test_kept_nodes_are_part_of_every_mix():
    report = audit(FRAGILE, X, keep_fp32="up")
    assert (by_name(report)["up"].effect, report.nodes[0].name) == (0, "flipped")
    assert report.keep_fp32(0.02) == ["up", "flipped"]


def test_only_products_matter_with_bf16_weights():
    report = audit(FRAGILE, X, precision="bf16-weights")
    assert {step.name for step in report.nodes if step.effect} == {"a", "logits"}
    assert by_name(report)["a"].nodes == ("p", "a")


def test_a_metric_counts_its_worst_feed_and_may_be_out_of_reach():
    def metric(reference, outputs):
        reference[0] -= outputs[0]
        return 1 + np.abs(reference[0]).max()

    report = audit(FRAGILE, [X, {"x": drawn(1, 16)}], metric=metric)
    assert report.error == pytest.approx(1 + report.outputs[0].max_error)
    assert report.error_with([]) == report.error
    with pytest.raises(BudgetError, match=r"budget of 0\.5.*error is 1"):
        report.keep_fp32(0.5)


@pytest.mark.parametrize(
    ("nodes", "x", "name", "cause"),
    [
        ("a = Neg(x)  y = Neg(a)", 3.4e38, "a", "overflow on rounding"),
        ("a = Add(x, one)  b = Sub(a, one)  y = Div(x, b)", 1e-3, "y", "rounded to zero, from b"),
        ("a = Abs(x)  b = Sub(a, x)  y = Sqrt(b)", 1.001, "y", "made negative, from b"),
        ("a = Abs(x)  b = Sub(a, x)  c = Mul(b, big)  y = Exp(c)", 1.007, "y", "beyond what exp"),
    ],
)
def test_the_first_new_nan_or_infinity_has_a_cause(nodes, x, name, cause):
    report = audit(chain(nodes, one=1.0, big=1e6), {"x": np.float32([x, 1])})
    assert (report.error, report.nonfinite.name) == (math.inf, name)
    assert cause in report.nonfinite.cause and cause in str(report)
    assert json.loads(json.dumps(report.to_json(), allow_nan=False))["error"] is None
    assert report.error_with(report.keep_fp32(0.01)) <= 0.01


def test_a_nan_that_fp32_has_too_is_no_error():
    report = audit(chain("a = Log(x)  y = Neg(a)"), {"x": np.float32([-1, 0, 2, 3])})
    assert report.nonfinite.name == "a" and "inherited" in report.nonfinite.cause
    assert report.error == pytest.approx(l2(rounded(np.log([2, 3])), np.log([2, 3])), rel=1e-3)


@pytest.mark.parametrize("value", [LOWEST, -np.inf, -1e9])
def test_masks_do_not_drown_errors(value):
    x, mask = drawn(64), np.float32([0, value] * 32)
    report = audit(chain("a = Add(x, mask)  y = Softmax(a)", mask=mask), {"x": x})
    assert by_name(report)["a"].own_error == pytest.approx(l2(rounded(x[::2]), x[::2]), rel=1e-3)
    assert report.nonfinite is None
    assert report.saturated == ([("a", LOWEST)] if value == LOWEST else [])


def test_integers_sequences_and_changed_shapes():
    model = named_model(
        """(float[4, 2] x) => (int64[4, 1] i, seq(float[4, 2]) s) {
        a = Abs(x)  i = ArgMax<axis=1>(a)  s = SequenceConstruct(a, x) }"""
    )
    x = np.float32([[1, 1.001], [1, 2], [2, 1], [3, 4]])
    labels, items = audit(model, {"x": x}).outputs
    assert labels.relative_l2 == 0.25
    assert items.relative_l2 == pytest.approx(l2(np.stack([rounded(x), x]), np.stack([x, x])))
    model = named_model(
        "(float[N] x) => (int64[1, M] y) { a = Abs(x) b = Sub(a, x) y = NonZero(b) }"
    )
    report = audit(model, {"x": np.float32([1.001, 1])})
    assert (report.error, report.keep_fp32(0)) == (math.inf, ["a"])


def test_a_loop_is_one_step():
    model = chain(
        """a = Abs(x)  y = Loop(trips, , a) <body = b
        (int64 i, bool c, float[N] s) => (bool d, float[N] t) {
            d = Identity(c)  t = Add(s, one) }>""",
        trips=300,
        one=1.0,
    )
    report = audit(model, {"x": np.float32([0])})
    assert [(s.name, s.effect) for s in report.nodes] == [("y", pytest.approx(44 / 300)), ("a", 0)]
    assert report.keep_fp32(0) == ["y"]


def test_modes_json_and_progress():
    calls = []
    report = audit(FRAGILE, [X, X], progress=lambda *call: calls.append(call))
    assert calls[-1] == ("steps", 10, 10)
    fp32, weights, bf16 = report.modes
    assert fp32.error == 0 < weights.error < bf16.error == report.error
    assert min(fp32.weight_bytes, bf16.weight_bytes, bf16.seconds) > 0
    data = json.loads(json.dumps(report.to_json(), allow_nan=False))
    assert (data["version"], data["nodes"][0]["name"]) == (1, "up")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"feeds": []}, ValueError, "no feeds"),
        ({"feeds": None}, TypeError, "dicts of inputs by name, got NoneType"),
        ({"feeds": {}}, ValueError, "'x' is missing"),
        ({"feeds": X | {"z": 1}}, ValueError, "unknown input 'z'"),
        ({"feeds": {"x": drawn(2, 3)}}, ValueError, "must have shape"),
        ({"model": 3}, TypeError, "got int"),
        ({"precision": "fp32"}, ValueError, "got 'fp32'"),
        ({"keep_fp32": ["nope"]}, ValueError, "no node named 'nope'"),
        ({"logits": ["nope"]}, ValueError, "unknown output 'nope'"),
        ({"metric": "l2"}, TypeError, "metric must be a function"),
        ({"metric": lambda r, y: None}, TypeError, "one number, got NoneType"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        audit(**{"model": FRAGILE, "feeds": X} | options)


@pytest.mark.parametrize("budget", [-1, math.nan, "0.1", None])
def test_bad_budgets_are_named(budget):
    with pytest.raises((TypeError, ValueError), match="budget must be"):
        audit(FRAGILE, X).keep_fp32(budget)
