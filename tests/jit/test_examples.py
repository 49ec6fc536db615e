"""The programs in examples/ compile and give NumPy's answers, and so do the benchmarks of jit."""

import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest

from onednn_ops.bench.case import OURS
from onednn_ops.bench.measure import check_result, measure
from onednn_ops.bench.suites import SUITES, jitted
from onednn_ops.bench.worker import evidence

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["preprocess", "attention", "mlp_step", "rbf"])
def test_an_example_compiles_checks_itself_and_prints_its_times(name, capsys, monkeypatch):
    monkeypatch.setattr("timeit.repeat", lambda *args, **kwargs: [0.001])
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # a function that runs as written warns
        example = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith("jit: 1.00 ms\nNumPy: 1.00 ms\n")
    assert {step.backend for step in example[name].explain(*example["args"])} - {"numpy"}


def test_the_training_step_moves_the_weights_as_backpropagation_does():
    example = runpy.run_path(str(EXAMPLES / "mlp_step.py"))
    layers, *batch = example["inputs"](16, (20, 12, 8, 5))
    losses = []
    for _ in range(3):
        expected, _ = example["by_hand"](layers, *batch)
        moved, loss = example["mlp_step"](layers, *batch)
        for arrays in zip(layers, moved, expected, strict=True):
            for old, new, wanted in zip(*arrays, strict=True):
                np.testing.assert_allclose(new - old, wanted - old, rtol=1e-3, atol=2e-7)
        layers = moved
        losses.append(loss)
    assert losses[0] > losses[1] > losses[2]


@pytest.mark.parametrize("suite", ["jit-chain", "jit-call"])
def test_our_sides_of_a_benchmark_give_its_reference(suite):
    for case in SUITES[suite].cases:
        inputs = case.inputs()
        expected = evidence(case, case.reference(*inputs))
        for side in case.sides.keys() & {OURS, jitted.BARE}:
            check_result(case, evidence(case, case.sides[side](*inputs)()), expected)


def test_a_row_says_when_the_examples_are_missing(tmp_path, monkeypatch):
    monkeypatch.setattr(jitted, "EXAMPLES", tmp_path)
    row = measure(None, SUITES["jit"], SUITES["jit"].cases[0], rounds=5)
    assert "preprocess.py is not there" in row.errors["inputs"]
