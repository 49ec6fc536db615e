"""Counts, intervals, labels and logits."""

import json
import re

import numpy as np
import pytest
from scipy import special, stats
from small_models import drawn, named_model

import onednn_ops as dnn
from onednn_ops.onnx import InferenceSession
from onednn_ops.precision import audit
from onednn_ops.precision.differences import Agreement, Difference
from onednn_ops.precision.evidence import Count, jackknife, mean, share


def share_of(hits, n):
    return share(np.arange(n) < hits, np.ones(n), Count(n, "example", n))


@pytest.mark.parametrize(("hits", "n"), [(0, 2), (2, 2), (1, 7), (30, 100), (999, 1000)])
def test_a_share_of_examples_has_wilsons_interval(hits, n):
    found, theirs = share_of(hits, n), stats.binomtest(hits, n).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx(theirs, abs=1e-12)


@pytest.mark.parametrize("n", [2, 3, 4, 10, 200])
def test_a_mean_has_students_interval(n):
    x = drawn(n).astype(float) - 10
    found = jackknife(mean, np.column_stack([x, np.ones(n)]), Count(n, "feed", n))
    low, high = stats.t.interval(0.95, n - 1, x.mean(), stats.sem(x))
    assert found.value == pytest.approx(x.mean())
    assert found.high - found.low == pytest.approx(high - low, rel=0.01)


def test_intervals_cover_the_truth_though_positions_are_alike_within_an_example():
    rng, trials, covered = np.random.default_rng(0), 200, np.zeros(3)

    def estimates(examples):
        reference = rng.standard_normal((examples, 8, 5))
        noise = rng.uniform(0, 0.5, (examples, 1, 1)) * rng.standard_normal(reference.shape)
        (difference := Difference()).add(reference, reference + noise)
        (agreement := Agreement()).add(reference, reference + noise)
        return difference.estimate("l2"), agreement.estimate("kl"), agreement.estimate("top1")

    truths = [each.value for each in estimates(40_000)]
    for _ in range(trials):
        covered += [
            x.low <= truth <= x.high for x, truth in zip(estimates(30), truths, strict=True)
        ]
    assert np.all((covered >= 0.9 * trials) & (covered < trials)), covered


@pytest.mark.parametrize("budget", [0.1, 0.01])
def test_the_sample_that_is_asked_for_is_about_enough(budget):
    needed = share_of(0, 2).needed(budget)
    assert share_of(0, needed).supports(budget) and not share_of(0, needed // 2).supports(budget)


def test_a_share_is_shown_as_100_percent_only_if_it_is():
    assert str(share_of(99_999, 100_000)).startswith("99.99%")


def classifier(ending="Identity(b)", shape="n, 5"):
    text = (
        f"(float[n, 16] x) => (float[{shape}] y) {{ a = MatMul(x, w) b = Add(a, c) y = {ending} }}"
    )
    return named_model(text, w=drawn(16, 5), c=drawn(5))


def run(model, x, precision="fp32"):
    return InferenceSession(model, precision=precision).run(None, {"x": x})[0]


def test_two_examples_support_nothing():
    report = audit(classifier(), {"x": drawn(2, 16)})
    assert "100.00% (95% interval 34.24% to 100.00%, from 2 examples)" in str(report)
    assert "too small to support a budget" in str(report)
    for decision in report.decide(), report.decide(top1=0), report.decide(0.5):
        assert decision.verdict == "too few samples" and "from 2 examples" in str(decision)
        assert decision.words.startswith("Do not ship it yet")
    assert "as any would be" in str(report.decide(top1=0))
    assert re.search(r"that takes about \d+ examples", str(report.decide(top1=0.01)))


@pytest.mark.parametrize("ending", ["Identity(b)", "Softmax(b)", "LogSoftmax(b)"])
def test_logits_are_known_by_shape_and_place(ending):
    model, x = classifier(ending), drawn(500, 16)
    report = audit(model, {"x": x}, precision="int4-weights")
    wide, narrow = (run(model, x, p).astype(float) for p in ("fp32", "int4-weights"))
    p, q = (y if ending == "Softmax(b)" else special.softmax(y, -1) for y in (wide, narrow))
    assert report.logits == ["y"] and "y is taken as logits" in str(report)
    assert report.outputs[0].kl == pytest.approx(stats.entropy(p, q, axis=-1).mean(), rel=1e-4)
    assert report.outputs[0].top1 == pytest.approx(np.mean(p.argmax(-1) == q.argmax(-1)))


@pytest.mark.parametrize("ending", ["Tanh(b)", "LayerNormalization(b, c)"])
def test_a_hidden_state_is_not_taken_for_logits(ending):
    report = audit(classifier(ending), {"x": drawn(20, 16)})
    assert report.logits == [] and "logits=[...] or --logits" in str(report)
    with pytest.raises(ValueError, match=r"KL divergence needs logits; name them .*\['y'\]"):
        report.decide(kl=0.1)
    assert audit(classifier(ending), {"x": drawn(20, 16)}, logits="y").outputs[0].kl > 0


def test_labels_give_both_accuracies_and_the_flips():
    model, x = classifier(), drawn(400, 16)
    wide, narrow = (run(model, x, p).argmax(-1) for p in ("fp32", "int4-weights"))
    labels = np.where(np.arange(400) % 3, wide, narrow)
    labels[::7], labels[1::50] = 0, -1
    feeds, known = [{"x": x[:150]}, {"x": x[150:]}], labels >= 0
    for given in labels, labels.tolist(), [labels[:150], labels[150:]]:
        report = audit(model, feeds, precision="int4-weights", labels=given)
        fp32, rounded, flips = report.accuracy
        assert fp32.value == pytest.approx(np.mean((wide == labels)[known]))
        assert rounded.value == pytest.approx(np.mean((narrow == labels)[known]))
        assert fp32.count.samples == known.sum()
        rows = np.flatnonzero((wide != narrow) & known)
        assert [150 * f.feed + f.index[0] for f in flips] == rows.tolist() and len(rows) > 5
        assert [f[2:] for f in flips] == [(labels[i], wide[i], narrow[i]) for i in rows]
    assert f"{len(rows)} flipped" in str(report) and "accuracy in fp32" in str(report)
    assert len(json.loads(json.dumps(report.to_json()))["accuracy"]["flips"]) == len(rows)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1], "there are 2 labels, but 'y' has 3 rows"),
        ([0, 1, 5], "a label is 5, but 'y' has 5 classes"),
        ([0, 1, 0.5], "numbers of classes, got 0.5"),
        (["cat", "dog", "cat"], "numbers of classes, got 'cat'"),
        ([-1, -1, -1], "every label is negative"),
    ],
)
def test_bad_labels(labels, message):
    with pytest.raises(ValueError, match=message):
        audit(classifier(), {"x": drawn(3, 16)}, labels=labels)


def test_a_lone_score_is_read_alike_before_and_after_its_sigmoid():
    x, w = drawn(400, 16), drawn(16, 1, scale=0.3)
    text = "(float[n, 16] x) => (float[n, 1] y) {{ a = MatMul(x, w) y = {}(a) }}"
    # The first feed's one logit could pass for a probability.
    x[0] *= 0.25 / (x[0] @ w)
    feeds, labels = [{"x": x[:1]}, {"x": x[1:]}], (x @ w > 0).astype(int)
    before, after = (
        audit(named_model(text.format(op), w=w), feeds, precision="fp8", labels=labels)
        for op in ("Identity", "Sigmoid")
    )
    assert before.accuracy.fp32.value == after.accuracy.fp32.value == 1
    assert before.accuracy.flips == after.accuracy.flips != []
    assert before.outputs[0].top1 == after.outputs[0].top1 < 1
    assert after.outputs[0].kl == pytest.approx(before.outputs[0].kl, rel=0.01)


def test_an_output_that_overflows_has_no_cosine():
    model = named_model("(float[n] x) => (float[n] y) { a = Exp(x) y = Neg(a) }")
    report = audit(model, {"x": np.full(3, 19, np.float32)}, precision="fp16")
    assert np.isnan(report.outputs[0].cosine) and "cosine nan" in str(report)


def test_padding_is_not_counted():
    w, mask = dnn.pack(drawn(16, 5)), np.arange(6) < np.array([[6], [2], [3]])
    feed = {"x": drawn(3, 6, 16), "attention_mask": mask}
    report = audit(lambda x, attention_mask: x @ w, feed, labels=np.zeros((3, 6), int))
    assert str(report.formats[-1].top1.count) == str(report.accuracy.fp32.count) == "11 positions"


def test_nothing_is_ranked_when_no_step_has_an_effect():
    report = audit(classifier(), {"x": drawn(20, 16)}, metric=lambda reference, outputs: 0.0)
    assert not report.ranked and "No step is ranked" in str(report)
    assert "effect  " not in str(report) and "most harmful" not in report.to_html()
    assert audit(classifier(), {"x": drawn(20, 16)}).ranked
