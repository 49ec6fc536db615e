"""The programs in examples/ compile and give NumPy's answers, and so do the benchmarks of jit."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import onednn_ops as dnn
from onednn_ops.bench.case import OURS
from onednn_ops.bench.measure import check_result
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


def test_the_benchmark_of_the_examples_needs_no_checkout(tmp_path):
    shutil.copytree(Path(dnn.__file__).parent, tmp_path / "onednn_ops")
    command = [sys.executable, "-m", "onednn_ops", "bench", "-k", "mlp_step", "--json"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = subprocess.check_output(command, cwd=tmp_path, env=environment)
    (row,) = json.loads(output)["suites"][0]["rows"]
    assert row["errors"] == {} and len(row["seconds"]) == 3
