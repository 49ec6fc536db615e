"""`onednn-ops run`, and the files that it reads and writes."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import onednn_ops as dnn
from onednn_ops.backends.native.formula import times
from onednn_ops.base.distance import relative_error
from onednn_ops.base.files import replacing
from onednn_ops.cli.main import main
from onednn_ops.compiler.chains import Chain
from onednn_ops.compiler.lowering import Lowering

X = np.random.default_rng(0).standard_normal((5, 32), np.float32)


def save(graph, path="m.onnx", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> g {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    for node in model.graph.node:
        node.name = f"make_{node.output[0]}"
    onnx.save(model, path)


@pytest.fixture(autouse=True)
def folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    w, v = np.random.default_rng(1).standard_normal((2, 32, 32), np.float32) / 6
    body = "a = MatMul(x, w) b = MatMul(a, v) c = Softmax(b) d = Mul(c, x) y = Add(d, x)"
    save(f"(float[batch, 32] x) => (float[batch, 32] y) {{ {body} }}", w=w, v=v)
    np.savez("x.npz", x=X)


def run(*options):
    return main(["run", "m.onnx", *options])


def test_outputs_are_onnxruntimes(capsys):
    assert run("--inputs", "x.npz", "--outputs", "y", "--check") == 0
    (expected,) = onnxruntime.InferenceSession("m.onnx").run(None, {"x": X})
    np.testing.assert_allclose(np.load("y")["y"], expected, rtol=1e-5, atol=1e-6)
    out, err = capsys.readouterr()
    assert "float32[5, 32]" in out and "Check passed" in out and not err
    assert sorted(os.listdir()) == ["m.onnx", "x.npz", "y"]


def test_made_up_inputs_are_announced(capsys):
    assert run("--json") == 0
    out, err = capsys.readouterr()
    assert "made up: x float32[1, 32]" in err
    assert (json.loads(out)["version"], json.loads(out)["made_up_inputs"]) == (1, True)


@pytest.mark.parametrize("option", ["--profile", "--trace"])
def test_the_trace_holds_the_steps_end_to_end(option, capsys):
    assert run(option, "t.json", "--device", "native", "--json") == 0
    steps = json.loads(capsys.readouterr().out)["steps"]
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert {step["backend"] for step in steps} == {"native"}
    assert [e["dur"] for e in events] == [step["seconds"] * 1e6 for step in steps]
    assert [e["ts"] for e in events[1:]] == [e["ts"] + e["dur"] for e in events[:-1]]


def test_profile_may_come_before_the_model(capsys):
    assert main(["run", "--profile", "m.onnx", "--explain"]) == 0
    out = capsys.readouterr().out
    assert "100.0%" in out and "make_d, make_y" in out


def test_profile_looks_inside_a_loop_and_gives_the_planning_time(capsys):
    save(
        """(float[4] x) => (float[4] y) <int64 n = {3}> { y = Loop(n, "", x) <body =
        b (int64 i, bool c, float[4] s) => (bool d, float[4] t) {
            d = Identity(c)  t = Tanh(s) }> }"""
    )
    assert run("--profile") == 0
    assert re.search(r"Loop .*\n.* tanh .*Planning took \d", capsys.readouterr().out, re.DOTALL)
    assert run("--profile", "--json") == 0
    assert json.loads(capsys.readouterr().out)["planning_seconds"] > 0


def test_precision_and_kept_nodes_reach_the_steps(capsys):
    options = "--precision bf16 --keep-fp32 make_a,make_b --explain --check --json"
    assert run(*options.split()) == 0
    steps = {s["name"]: s["precision"][:4] for s in json.loads(capsys.readouterr().out)["steps"]}
    assert [steps[f"make_{name}"] for name in "abc"] == ["fp32", "fp32", "bf16"]


def test_check_names_the_first_step_with_a_planted_fault(monkeypatch, capsys):
    emit = Lowering._emit

    def faulty(self, node, *how):
        emit(self, node, *how)
        if "make_b" in node.names and self.device != "numpy":
            self.b.emit_host(lambda y: np.multiply(y, 1.01, out=y), [self.memory[node.outputs[0]]])

    monkeypatch.setattr(Lowering, "_emit", faulty)
    assert run("--check", "--device", "native", "--json") == 1
    first = json.loads(capsys.readouterr().out)["check"]["first_divergence"]
    assert (first["kind"], first["name"], first["backend"]) == ("step", "make_b", "native")
    assert first["error"] == pytest.approx(0.01, rel=1e-3)
    assert run("--check") == 1
    assert "'make_b'" in capsys.readouterr().out
    assert run("--check", "--tolerance", "0.1") == 0


def test_check_sees_a_fault_that_only_a_fused_chain_has(monkeypatch, capsys):
    term = Chain.term

    def faulty(self, dtype_of):
        return times(term(self, dtype_of), 2.0 if len(self.links) > 1 else 1.0)

    monkeypatch.setattr(Chain, "term", faulty)
    assert run("--check", "--device", "native") == 1
    assert "first output to diverge from the NumPy device is 'y'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3, 4.5], [3, 4], 0.1),
        ([np.nan, -np.inf, 1], [np.nan, -np.inf, 2], 0.5),
        ([1e300], [2e300], 0.5),
        ([np.nan], [1], np.inf),
        ([1], [np.inf], np.inf),
        ([0], [0], 0),
        ([1, 1], [1], np.inf),
        (["a"], ["b"], np.inf),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(np.array(actual), np.array(expected)) == pytest.approx(error)


def test_bf16_survives_both_ways(capsys):
    save("(bfloat16[5, 32] x) => (bfloat16[5, 32] file) { file = Identity(x) }")
    assert run("--inputs", "x.npz") == 2
    assert "must have dtype bfloat16, got float32" in capsys.readouterr().err
    narrow = X.astype(dnn.bfloat16)
    for saved in (narrow, narrow.astype(np.float32)):
        np.savez_compressed("x.npz", x=saved)
        assert run("--inputs", "x.npz", "--outputs", "y.npz") == 0
        np.testing.assert_array_equal(np.load("y.npz")["file"], narrow.astype("f4"), strict=True)


def test_sequences_and_strings_need_no_pickles():
    body = "{ t = Identity(s) v = Identity(u) }"
    save(f"(seq(float[N]) s, string[2] u) => (seq(float[N]) t, string[2] v) {body}")
    np.savez("x.npz", **{"s/0": X[0], "s/1": X[1, :3], "u": np.array(["a", "né"])})
    assert run("--inputs", "x.npz", "--outputs", "y.npz", "--check") == 0
    found = {name: x.tolist() for name, x in np.load("y.npz").items()}
    assert found == {"t/0": X[0].tolist(), "t/1": X[1, :3].tolist(), "v": ["a", "né"]}


def write(name, change):
    Path(name).write_bytes(change(Path(name).read_bytes()))


def out_of_range():
    save("(float[5, 32] x, int64[1] i) => (float[1, 32] y) { y = Gather(x, i) }")
    np.savez("x.npz", x=X, i=[9])


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (lambda: os.remove("x.npz"), "x.npz"),
        (lambda: write("x.npz", lambda b: b""), "x.npz is empty"),
        (lambda: write("x.npz", lambda b: b[:300]), "x.npz is truncated"),
        (lambda: write("x.npz", lambda b: b[:400] + b"spoilt" + b[406:]), "damaged"),
        (lambda: write("x.npz", lambda b: b"1,2,3"), "not an .npz"),
        (lambda: (np.save("x.npy", X), os.replace("x.npy", "x.npz")), "single .npy"),
        (lambda: np.savez("x.npz", x=np.array([{}])), "pickled"),
        (lambda: np.savez("x.npz", X), "unknown input 'arr_0'"),
        (lambda: np.savez("x.npz"), "'x' is missing"),
        (lambda: np.savez("x.npz", x=X.astype(float)), "got float64"),
        (lambda: np.savez("x.npz", x=X.T), "got [32, 5]"),
        (lambda: os.remove("m.onnx"), "m.onnx"),
        (lambda: write("m.onnx", lambda b: b[:999]), "truncated"),
        (lambda: save("(float[5, 32] x) => (float y) { y = Nonsense(x) }"), "Nonsense"),
        (out_of_range, "9"),
    ],
)
def test_bad_files_give_one_line_and_lose_nothing(spoil, named, capsys):
    spoil()
    Path("y.npz").write_text("earlier")
    before = sorted(os.listdir())
    assert run("--inputs", "x.npz", "--outputs", "y.npz", "--trace", "t.json") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line
    assert (sorted(os.listdir()), Path("y.npz").read_text()) == (before, "earlier")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--outputs m.onnx", "m.onnx is given as --outputs, but holds a model"),
        ("--inputs x.npz --profile ./x.npz", "as the trace, but holds the inputs"),
        ("--outputs nowhere/y.npz", "nowhere/y.npz"),
        ("--outputs .", "folder"),
        ("--profile a --trace b", "two trace files"),
        ("--keep-fp32 nonsense", "'nonsense'"),
        ("--check --tolerance nan", "got nan"),
    ],
)
def test_bad_options_give_one_line(options, named, capsys):
    assert run(*options.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line


def test_without_onnx_the_extra_is_named():
    program = (
        "import sys; sys.modules['onnx'] = None; import onednn_ops.cli.main as m; exit(m.main())"
    )
    done = subprocess.run([sys.executable, "-c", program, "run", "m.onnx"], capture_output=True)
    assert done.returncode == 2
    assert b"onednn_ops[onnx]" in done.stderr.splitlines()[-1]


def test_inputs_and_outputs_may_be_pipes():
    pipes = ["--inputs", "/dev/stdin", "--outputs", "/dev/stdout"]
    options = ["-m", "onednn_ops", "run", "m.onnx", *pipes]
    sent = Path("x.npz").read_bytes()
    done = subprocess.run([sys.executable, *options], input=sent, capture_output=True, check=True)
    assert np.load(io.BytesIO(done.stdout))["y"].shape == X.shape
    assert b"float32" in done.stderr and b"float32" not in done.stdout


def test_replacing_keeps_links_and_permissions():
    real = Path("real")
    real.write_text("old")
    real.chmod(0o640)
    os.symlink("real", "link")
    with pytest.raises(KeyboardInterrupt), replacing("link") as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert real.read_text() == "old" and not temporary.exists()
    for name in ("link", "n" * 255):
        with replacing(name) as temporary:
            temporary.write_text("new")
    assert (real.read_text(), real.stat().st_mode & 0o777) == ("new", 0o640)
    assert os.readlink("link") == "real"
    assert os.stat("n" * 255).st_mode == os.stat("x.npz").st_mode  # as the umask has it


def test_replacing_writes_into_what_it_cannot_replace(capfd):
    os.write(1, b"before ")
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        for name in ("pipe", "/dev/stdout"):
            with replacing(name) as temporary:
                temporary.write_text("sent")
        assert (pipe.read(), capfd.readouterr().out) == ("sent", "before sent")
