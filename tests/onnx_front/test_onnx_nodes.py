"""ONNX's own node tests."""

import re
from collections import Counter

import node_cases
import pytest

# Each case that does not pass must be one of these: its name, and how its outcome begins.
EXCUSED = {
    r"test_bernoulli.*": "random",
    r"test_logsoftmax_small_log_probability_.*_expanded.*": "both wrong",
    r"test_not_\dd": "NotImplementedError('opset 1 is older than 7",
    r"test_image_decoder_.*": "ImportError('Pillow must be installed",
}


def is_excused(name, outcome):
    return any(re.fullmatch(key, name) and outcome.startswith(how) for key, how in EXCUSED.items())


@pytest.mark.slow
def test_node_cases():
    outcomes = {case.name: node_cases.outcome(case) for case in node_cases.cases()}
    missed = {name: how for name, how in outcomes.items() if how not in ("ours", "reference")}
    assert {name: how for name, how in missed.items() if not is_excused(name, how)} == {}
    assert Counter(outcomes.values())["ours"] >= 2076
