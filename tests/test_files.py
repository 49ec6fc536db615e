"""What every reader and writer does with a file that is in use, of another kind, or has no room."""

import gzip
import json
import os
import pickle
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import onednn_ops as dnn
from onednn_ops import precision
from onednn_ops.cli.main import main
from onednn_ops.onnx import InferenceSession, npz

X = np.random.default_rng(0).standard_normal((32, 32), np.float32)
MODEL = """<ir_version: 9, opset_import: ["": 18, "local": 1]>
    g (float[32, 32] x) => (float[32, 32] y) <bool yes = {1}> {
        a = MatMul(x, weight)  k = Constant<value = float {0}>()  b = Add(a, k)  c = local.f(b)
        y = If(yes) <then_branch = t () => (float[32, 32] u) { u = Add(c, branch) },
                     else_branch = e () => (float[32, 32] v) { v = Neg(c) }> }
    <domain: "local", opset_import: ["": 18]> f (p) => (q) {
        k = Constant<value = float {0}>()  q = Mul(p, k) }
    <domain: "local", opset_import: ["": 18]> unused () => (k) {
        k = Constant<value = float {0}>() }"""
WEIGHT_FILES = ["weight", "attribute", "branch", "function", "unused"]
WRITERS = ["run --outputs", "run --trace", "run --profile"]
WRITERS += ["audit --json", "audit --html", "audit --export"]


def save_with_weights_apart(folder):
    model = onnx.parser.parse_model(MODEL)
    graph, (function, unused) = model.graph, model.functions
    tensors = [graph.initializer.add(), graph.node[1].attribute[0].t]
    tensors += [graph.node[-1].attribute[0].g.initializer.add()]
    tensors += [function.node[0].attribute[0].t, unused.node[0].attribute[0].t]
    os.makedirs(folder, exist_ok=True)
    for name, tensor in zip(WEIGHT_FILES, tensors, strict=True):
        tensor.CopyFrom(onnx.TensorProto(name=name, dims=X.shape, data_type=tensor.FLOAT))
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=name)
        X.tofile(Path(folder, name))
    Path(folder, "m.onnx").write_bytes(model.SerializeToString())


@pytest.fixture(autouse=True)
def folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_with_weights_apart(".")
    np.savez("x.npz", x=X)


@contextmanager
def losing_nothing():
    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = contents()
    yield
    assert contents() == before


def complaint(capsys, writer, *rest):
    command, *options = writer.split()
    with losing_nothing():
        assert main([command, "m.onnx", "--inputs", "x.npz", *options, *rest]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("writer", [*WRITERS, "run --against onnxruntime --reproducer"])
@pytest.mark.parametrize("name", ["m.onnx", "x.npz", *WEIGHT_FILES])
def test_no_option_writes_over_an_input(writer, name, capsys):
    os.symlink(name, "soft")
    os.link(name, "hard")
    os.symlink(".", "here")
    for path in (name, "soft", "hard", f"here/{name}", f"../{Path.cwd().name}//{name}"):
        assert f"{path} is given as" in complaint(capsys, writer, path)


@pytest.mark.parametrize("name", ["m.onnx", *WEIGHT_FILES])
def test_the_other_model_is_spared_before_anything_runs(name, capsys, monkeypatch):
    save_with_weights_apart("old")
    monkeypatch.delattr(InferenceSession, "run")
    said = complaint(capsys, "run --against old/m.onnx --outputs", f"old/{name}")
    assert "holds a model or its weights" in said


@pytest.mark.parametrize(
    "options",
    [
        "run --outputs new --trace here/new",
        "run --outputs dangling --trace new",
        "run --against onnxruntime --outputs new --reproducer new",
        "audit --html old --export hard",
    ],
)
def test_two_outputs_are_never_one_file(options, capsys):
    Path("old").write_text("old")
    os.link("old", "hard")
    os.symlink(".", "here")
    os.symlink("new", "dangling")
    assert "is given as both" in complaint(capsys, options)


def test_several_outputs_may_be_thrown_away():
    assert main(["run", "m.onnx", "--outputs", os.devnull, "--trace", os.devnull]) == 0


@pytest.mark.parametrize("given", [str, InferenceSession])
def test_an_export_spares_its_model_and_is_one_file(given):
    report = precision.audit(given("m.onnx"), {"x": X}, precision="bf16-weights")
    for name in ("m.onnx", *WEIGHT_FILES):
        with losing_nothing(), pytest.raises(ValueError, match=f"{name} is given as the export"):
            report.export(name)
    os.mkdir("apart")
    with pytest.warns(UserWarning, match="stay in fp32"):
        report.export("apart/mix.onnx")
    assert os.listdir("apart") == ["mix.onnx"]
    assert onnxruntime.InferenceSession("apart/mix.onnx").run(None, {"x": X})[0].shape == X.shape


@contextmanager
def room_for(size):
    """Python ignores SIGXFSZ, so a write past the limit fails as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


needs_dev_full = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")


@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_that_fails_halfway_names_its_file_and_leaves_the_old_one(writer, capsys):
    Path("out").write_text("old")
    with room_for(200):
        said = complaint(capsys, writer, "out")
    assert said.endswith("File too large: 'out'")


@needs_dev_full
@pytest.mark.parametrize("writer", WRITERS)
def test_a_full_device_is_named(writer, capsys):
    assert complaint(capsys, writer, "/dev/full").endswith("No space left on device: '/dev/full'")


@needs_dev_full
def test_save_names_a_full_device():
    with pytest.raises(OSError, match="No space left on device: '/dev/full'"):
        dnn.save("/dev/full", {"x": X})


@needs_dev_full
@pytest.mark.parametrize("arguments", ["info", "run m.onnx --inputs x.npz --json"])
def test_a_full_stdout_gives_one_line(arguments):
    command = [sys.executable, "-m", "onednn_ops", *arguments.split()]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and line.endswith("No space left on device: 'stdout'")


def write_ort(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(path), 4
    options.add_session_config_entry("session.save_model_format", "ORT")
    text = '<ir_version: 9, opset_import: ["": 18]> g (float x) => (float y) { y = Neg(x) }'
    onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), options)


def write_checkpoint(path, **options):
    torch = pytest.importorskip("torch")
    torch.save({"x": torch.ones(3)}, path, **options)


INDEX = {"metadata": {"total_size": 4096}, "weight_map": {"x": "model-00001-of-00002.safetensors"}}
KINDS = {
    "a Git LFS pointer": lambda p: p.write_text("version https://git-lfs.github.com/spec/v1\n"),
    "the index of a checkpoint in shards": lambda p: p.write_text(json.dumps(INDEX, indent=2)),
    "JSON text": lambda p: p.write_text(json.dumps({"model_type": "bert"})),
    "a web page": lambda p: p.write_text("<!DOCTYPE html>\n<html>"),
    "a model in onnxruntime's own format": write_ort,
    "a PyTorch checkpoint": write_checkpoint,
    "a pickle": lambda p: p.write_bytes(pickle.dumps({"x": X})),
    "a gzip archive": lambda p: p.write_bytes(gzip.compress(X.tobytes())),
    "a single .npy array": lambda p: (np.save("x.npy", X), os.rename("x.npy", p)),
    "an .npz file": lambda p: os.rename("x.npz", p),
    "an ONNX model": lambda p: os.rename("m.onnx", p),
    "a safetensors file": lambda p: dnn.save(p, {"x": X}),
}
READERS = {
    "a safetensors file": dnn.load,
    "an ONNX model": InferenceSession,
    "an .npz file": npz.read_arrays,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_of_another_kind_is_called_what_it_is(kind):
    KINDS[kind](Path("given.bin"))
    for read in (read for expected, read in READERS.items() if expected != kind):
        with pytest.raises(ValueError, match=rf"given\.bin is {kind}[,;]"):
            read("given.bin")


def test_a_model_may_come_through_a_pipe():
    text = "g (float[2] x) => (float[2] y) { a = Sin(x)  y = Cos(a) }"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    options = "run /dev/stdin --keep-fp32 Sin_a,Cos_y --check --outputs y.npz"
    command = [sys.executable, "-m", "onednn_ops", *options.split()]
    subprocess.run(command, input=model.SerializeToString(), capture_output=True, check=True)
    assert np.load("y.npz")["y"].shape == (2,)
