"""From one ordinary example, each wrong kernel of the corpus fails and each right one passes."""

import pytest
from corpus.buggy import HIDDEN, OVERT
from corpus.correct import CORRECT

from onednn_ops.testing import assert_equivalent


@pytest.mark.parametrize("name", [*OVERT, *HIDDEN])
def test_a_wrong_kernel_is_caught(name, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # for large failing inputs
    kernel, reference, inputs, options = {**OVERT, **HIDDEN}[name]
    with pytest.raises(AssertionError, match="fails on") as caught:
        assert_equivalent(kernel, reference, inputs, **options)
    assert ("fails on the example" in str(caught.value)) == (name in OVERT)
    assert "the candidate raised" not in str(caught.value)


@pytest.mark.parametrize("name", CORRECT)
def test_a_right_kernel_is_accepted(name):
    kernel, reference, inputs, options = CORRECT[name]
    report = assert_equivalent(kernel, reference, inputs, **options)
    assert len(report.run) > max(80, 2 * len(report.skipped))
