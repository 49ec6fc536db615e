import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from onednn_ops.base.formats import SCHEMES
from onednn_ops.cli import audit
from onednn_ops.cli.main import main
from onednn_ops.onnx import InferenceSession
from onednn_ops.precision.report import BudgetError, Report

X = np.random.default_rng(0).standard_normal((64, 32), np.float32)
FRAGILE = "offset\x1b[2J"


@pytest.fixture(autouse=True)
def folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17]>
        g (float[n, 32] x) => (float[n, 32] y) <float big = {100}> {
            a = Sin(x)  b = Add(a, big)  c = Sub(b, big)  y = MatMul(c, w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(X[:32] / 6, "w"))
    model.graph.node[1].name = FRAGILE
    onnx.save(model, "m.onnx")
    np.savez("x.npz", x=X)
    np.savez("more.npz", x=X[:3])


def run(*options):
    return main(["audit", "m.onnx", "--inputs", "x.npz", *options])


def test_text_has_the_worst_step_and_the_modes_but_no_control_characters(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert run("more.npz", "--budget", "0.02") == 0
    out, err = capsys.readouterr()
    assert "\x1b" not in out and "--keep-fp32 $'offset\\033\\1332J'" in out
    assert out.startswith("bf16: error") and "bf16-weights" in out and "latency" in out
    assert "] steps" in err


def test_the_budget_holds_for_the_export_in_onnxruntime(capsys):
    assert (
        run("--budget", "0.02", "--json", "a.json", "--html", "a.html", "--export", "e.onnx") == 0
    )
    facts = json.loads(Path("a.json").read_text())
    assert facts["version"] == 1 and facts["error"] > 0.1 and facts["nodes"][0]["name"] == FRAGILE
    assert facts["budget"]["met"] and facts["budget"]["keep_fp32"] == [FRAGILE]
    exact, mixed = (
        onnxruntime.InferenceSession(path).run(None, {"x": X})[0] for path in ("m.onnx", "e.onnx")
    )
    error = np.linalg.norm(mixed - exact) / np.linalg.norm(exact)
    assert error == pytest.approx(facts["budget"]["error"], rel=0.02) and error < 0.02
    assert "budget of 0.02 is met" in Path("a.html").read_text()


@pytest.mark.parametrize(
    ("metric", "formula"),
    [
        ("max", lambda r, a: abs(r - a).max()),
        ("cosine", lambda r, a: 1 - np.vdot(r, a) / np.linalg.norm(r) / np.linalg.norm(a)),
        ("top1", lambda r, a: np.mean(r.argmax(1) != a.argmax(1))),
    ],
)
def test_metrics(capsys, metric, formula):
    assert run("--metric", metric, "--logits", "y", "--json") == 0
    runs = [
        InferenceSession("m.onnx", precision=p).run(None, {"x": X})[0] for p in ("fp32", "bf16")
    ]
    assert json.loads(capsys.readouterr().out)["error"] == pytest.approx(formula(*runs), rel=1e-4)


def test_a_missed_budget_exits_with_1_and_exports_nothing(capsys, monkeypatch):
    def refuse(self, budget):
        raise BudgetError

    monkeypatch.setattr(Report, "keep_fp32", refuse)
    Path("e.onnx").write_text("old")
    assert run("--budget", "0", "--export", "e.onnx") == 1
    assert "No set of steps" in capsys.readouterr().out and Path("e.onnx").read_text() == "old"


def test_made_up_inputs_are_announced(capsys):
    assert main(["audit", "--json", "m.onnx", "--keep-fp32", f"{FRAGILE},Sin_a"]) == 0
    out, err = capsys.readouterr()
    facts = json.loads(out)
    assert "made up" in err and facts["made_up_inputs"] and facts["kept"] == [FRAGILE, "Sin_a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--html", "absent/a.html"], "absent/a.html"),
        (["--json", "."], "not a folder"),
        (["--export", "m.onnx"], "as --export, but holds a model"),
        (["--json", "x.npz"], "as --json, but holds the inputs"),
        (["--json", "a", "--html", "a"], "both --json and --html"),
        (["--budget", "nan"], "got nan"),
        (["--precision", "all", "--export", "e.onnx"], "bf16, fp16, got 'all'"),
        (["--labels", "m.onnx"], "m.onnx is an ONNX model, not"),
        (["--labels", "more.npz", "--json", "more.npz"], "as --json, but holds the labels"),
        (["--labels", "absent.npy"], "absent.npy"),
        (["absent.npz", "--html", "a.html"], "absent.npz"),
    ],
)
def test_mistakes_are_met_before_the_work(capsys, monkeypatch, options, message):
    monkeypatch.setattr(audit, "audit", lambda *args, **kwargs: pytest.fail("it started"))
    assert run(*options) == 2
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["m.onnx", "more.npz", "x.npz"]


def test_kl_needs_logits(capsys):
    assert run("--metric", "kl") == 2 and "--logits, among ['y']" in capsys.readouterr().err


def test_all_formats_in_one_table(capsys):
    assert run("--precision", "all", "--budget", "0.02", "--json", "a.json") == 0
    out, facts = capsys.readouterr().out, json.loads(Path("a.json").read_text())
    assert [row.split()[0] for row in out.splitlines()[2:10]] == [*SCHEMES]
    assert "Ship it in int8-weights." in out and facts["decision"]["precision"] == "int8-weights"
    assert {mode["arithmetic"] for mode in facts["modes"]} == {"native", "emulated"}
    assert run("--precision", "all", "--budget", "1e-9") == 1


def test_a_budget_met_on_three_examples_is_not_called_safe(capsys):
    assert main(["audit", "m.onnx", "--inputs", "more.npz", "--budget", "0.9"]) == 0
    assert "is not shown to hold, though it is met on 3 examples" in capsys.readouterr().out


@pytest.mark.parametrize("path", ["y.npy", "y.npz"])
def test_labels(capsys, path):
    labels = InferenceSession("m.onnx").run(None, {"x": X})[0].argmax(-1)
    {"y.npy": np.save, "y.npz": np.savez}[path](path, labels)
    assert run("--labels", path, "--json") == 0
    accuracy = json.loads(capsys.readouterr().out)["accuracy"]
    assert accuracy["fp32"]["value"] == 1 and accuracy["fp32"]["samples"] == 64
    assert accuracy["rounded"]["value"] == 1 - len(accuracy["flips"]) / 64 < 1


def test_a_page_on_stdout_is_alone_there():
    command = [sys.executable, "-m", "onednn_ops", "audit", "m.onnx", "--html", "/dev/stdout"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.endswith("</html>\n") and "bf16: error" in done.stderr


@pytest.mark.parametrize(
    "name", ["a,b", "Sin_a,Sub_c", "it's $HOME; `a` *", "-x", "--json", "é  ü\t1\n", FRAGILE]
)
def test_what_it_suggests_can_be_pasted_into_a_shell(name, capsys):
    model = onnx.load("m.onnx")
    model.graph.node[1].name = name
    onnx.save(model, "m.onnx")
    assert run("--budget", "0.02") == 0
    suggested = capsys.readouterr().out.splitlines()[-1].partition(", with ")[2]
    shell = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {suggested}"])
    options = shell.decode().split("\0")[:-1]
    assert run(*options, "--json") == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["kept"] == [name] and facts["error"] < 0.02
    options += ["--inputs", "x.npz", "--outputs", "y.npz"]
    assert main(["run", "m.onnx", "--precision", "bf16", *options]) == 0
    (expected,) = InferenceSession("m.onnx", precision="bf16", keep_fp32=[name]).run(None, {"x": X})
    np.testing.assert_array_equal(np.load("y.npz")["y"], expected)
