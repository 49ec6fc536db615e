"""`onednn-ops run --against`."""

import json
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from model_pairs import LAYERS, U, X, build, culprit, reproduced, save

from onednn_ops.cli.main import main
from onednn_ops.compiler.passes.rounding import PRECISIONS

needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is not installed")


def run(*options):
    return main(["run", "m.onnx", *options])


@pytest.mark.parametrize("against", ["onnxruntime", pytest.param("openvino", marks=needs_openvino)])
def test_the_command_against_a_runtime(against, plant, capsys):
    save(build())
    assert run("--against", against) == 0
    assert "Check passed" in capsys.readouterr().out
    plant("make_c")
    assert run("--check", "--against", against, "--reproducer", "kept", "--json") == 1
    check = json.loads(capsys.readouterr().out)["check"]
    first = check["first_divergence"]
    assert (check["passed"], check["against"]) == (False, against)
    assert (first["kind"], first["name"], first["op"]) == ("node", "make_c", "MatMul")
    assert (first["error"], first["tolerance"]) == (pytest.approx(0.01, rel=1e-3), 1e-4)
    assert Path(first["reproducer"]["model"]).parents[1] == Path("kept").absolute()
    reproduced(check["message"], capsys)
    assert run("--against", against, "--tolerance", "0.1") == 0


def test_the_command_against_a_file_and_its_reproducer_in_new_processes():
    save(build(LAYERS + " z = Neg(y)", v=U)), save(build(), "old one.onnx")
    arguments = ["run", "m.onnx", "--against", "old one.onnx", "--reproducer", "it's here"]
    arguments += ["--precision", "bf16", "--keep-fp32", "make_c,make_z"]
    for _ in range(2):
        command = [sys.executable, "-m", "onednn_ops", *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, culprit(done.stdout)) == (1, "make_c")
        arguments = shlex.split(done.stdout.splitlines()[-1])[1:]
        assert arguments[-2:] == ["--precision=bf16", "--keep-fp32=make_c"]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("against", [[], ["--against", "onnxruntime"]], ids=["numpy", "theirs"])
def test_every_precision_has_a_tolerance_that_it_meets(precision, against):
    save(build())
    assert run("--check", "--precision", precision, *against) == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--against none.onnx", "none.onnx is none"),
        ("--against openvino", "pip install openvino"),
        ("--against old.onnx --outputs old.onnx", "holds a model or its weights"),
        ("--against old.onnx --trace old.data", "holds a model or its weights"),
        ("--outputs m.data", "holds a model or its weights"),
        ("--reproducer here", "needs --against"),
    ],
)
def test_bad_options_give_one_line_and_lose_nothing(options, words, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "openvino", None)
    for name in ("m", "old"):
        save(build(), f"{name}.onnx", save_as_external_data=True, location=f"{name}.data")
    np.savez("x.npz", **X)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert run("--inputs", "x.npz", *options.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
