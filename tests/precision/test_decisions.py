"""The decision in words, for one precision and among all."""

from types import SimpleNamespace

import numpy as np
import pytest
from small_models import drawn, named_model

import onednn_ops as dnn
from onednn_ops.base import output
from onednn_ops.base.formats import SCHEMES
from onednn_ops.onnx import InferenceSession
from onednn_ops.precision import audit

FEEDS = {"x": drawn(200, 64)}


def distance(model, precision, kept=()):
    wide = InferenceSession(model).run(None, FEEDS)[0]
    narrow = InferenceSession(model, precision=precision, keep_fp32=kept).run(None, FEEDS)[0]
    return np.linalg.norm(narrow - wide) / np.linalg.norm(wide)


def layers(middle="Relu(a)"):
    text = f"""(float[n, 64] x) => (float[n, 64] y) {{
        a = MatMul(x, v)  b = {middle}  c = Sin(b)  d = MatMul(c, w)  y = Tanh(d) }}"""
    return named_model(text, v=drawn(64, 64) / 8, w=drawn(64, 64, seed=1) / 8, big=300.0)


def test_ship_it():
    decision = audit(layers(), FEEDS).decide()
    assert (decision.verdict, decision.words) == ("ship", "Ship it in bf16.")
    assert "from 200 examples" in str(decision) and "the usual ones" in str(decision)


def test_ship_it_with_steps_in_fp32():
    model = layers("Add(a, big)")
    decision = audit(model, FEEDS).decide(0.01)
    assert decision.verdict == "ship with fp32 steps"
    assert decision.words == "Ship it in bf16 with these steps in fp32: b."
    assert distance(model, "bf16", decision.keep_fp32) < 0.01 < distance(model, "bf16")


def test_do_not_ship_what_needs_every_step_in_fp32():
    decision = audit(layers(), FEEDS).decide(1e-6)
    assert decision.verdict == "do not ship" and decision.words.startswith("Do not ship it in bf16")


def test_an_overflow_is_never_shipped_whatever_the_metric():
    model = named_model(
        "(float[n, 64] x) => (float[n, 64] y) { a = Mul(x, k) y = Div(a, k) }", k=1e5
    )
    report = audit(model, FEEDS, precision="fp16", metric=lambda reference, outputs: 0.0)
    assert report.error == 0 and report.decide(1).verdict == "do not ship"


@pytest.fixture(scope="module")
def comparison():
    return audit(layers(), FEEDS, precision="all")


def test_all_formats_are_measured_as_sessions_run_them(comparison):
    assert [each.precision for each in comparison.formats] == [*SCHEMES]
    rows = str(comparison).splitlines()[2:]
    for each, row in zip(comparison.formats, rows, strict=False):
        assert each.error == pytest.approx(distance(layers(), each.precision), rel=1e-4)
        assert row.startswith(each.precision) and f" {each.arithmetic} " in row
    weights = 2 * 64 * 64
    bytes_per_weight = [each.format_bytes / weights for each in comparison.formats]
    assert bytes_per_weight == pytest.approx([4, 2, 2, 2, 2, 1, 1 + 4 / 64, 0.5 + 4 / 32])


def test_a_latency_is_native_only_on_the_formats_own_instructions(comparison):
    for each in comparison.formats[1:]:
        steps = InferenceSession(layers(), precision=each.precision).explain(FEEDS)
        on_hardware = any("(native)" in step.precision for step in steps)
        assert each.arithmetic == ("native" if on_hardware else "emulated")
    with dnn.device("native"):
        formats = audit(layers(), FEEDS, precision="all").formats
    assert [each.arithmetic for each in formats] == ["native"] + ["emulated"] * 7


@pytest.mark.parametrize(
    ("budget", "mode"), [(0.5, "int4-weights"), (0.02, "int8-weights"), (0.005, "fp16")]
)
def test_the_narrowest_format_that_holds_is_chosen(comparison, budget, mode):
    assert comparison.decide(budget).words == f"Ship it in {mode}."


def test_a_faster_format_that_holds_is_named(comparison, monkeypatch):
    seconds = {"bf16": 0.5, "int4-weights": 0.1}
    formats = [f._replace(seconds=seconds.get(f.precision, 1)) for f in comparison.formats]
    monkeypatch.setattr(comparison, "_formats", formats)
    assert "For speed, bf16 holds too" in str(comparison.decide(0.02))
    assert "For speed" not in str(comparison.decide(0.5))


def test_no_format_may_hold(comparison):
    assert comparison.decide(1e-6).words.startswith("Do not ship it in any of these formats")


@pytest.mark.parametrize("budget", [-1, float("nan"), "0.1", True])
def test_a_bad_budget(comparison, budget):
    with pytest.raises((TypeError, ValueError), match=f"decide: the budget .* got {budget!r}"):
        comparison.decide(budget)


def test_the_bar_estimates_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(output.sys.stderr, "isatty", lambda: True)
    with output.ProgressBar() as bar:
        for done, seconds in enumerate([0, 500, 510, 520], 1):  # it is slow to begin with
            monkeypatch.setattr(output, "time", SimpleNamespace(monotonic=lambda s=seconds: s))
            bar("formats", done, 22)
    assert "[4/22] formats, about 3:00 left" in capsys.readouterr().err


def test_progress_true_shows_the_bar(monkeypatch, capsys):
    monkeypatch.setattr(output.sys.stderr, "isatty", lambda: True)
    audit(layers(), FEEDS, precision="all", progress=True)
    assert "formats, about 0:0" in capsys.readouterr().err
