"""ONNX's own node tests."""

from collections import Counter

import node_cases


def test_node_cases():
    outcomes = {case.name: node_cases.outcome(case) for case in node_cases.cases()}
    counts = Counter(outcomes.values())
    assert [name for name, outcome in outcomes.items() if outcome == "wrong"] == []
    assert counts["ours"] + counts["reference"] >= 2000, counts
    assert counts["ours"] >= 1100, counts
