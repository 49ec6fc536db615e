"""Broken models and feeds, and the limits."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from building import assert_near, floats, model
from ml_dtypes import bfloat16, int4
from onnx import helper

from onednn_ops.onnx import InferenceSession, budget
from onednn_ops.onnx.structure import MAX_DEPTH

W, X = floats(4, 3), floats(2, 4)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def product():
    return model("g (float[N, 4] x) => (float[N, 3] y) { y = MatMul(x, w) }", w=W)


def with_external_data(folder, location, **entries):
    made = product()
    tensor = made.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(made.SerializeToString())
    return folder / "model.onnx"


def test_every_truncation():
    made = product()
    del made.opset_import[1:]
    data = made.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(ValueError, match="truncated"):
            InferenceSession(data[:length])


def test_files_that_are_not_models(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"model\.onnx"):
        InferenceSession(tmp_path / "model.onnx")
    for data, cause in [(POINTER, "Git LFS pointer"), (b"<html>404</html>", "not an ONNX model")]:
        (tmp_path / "model.onnx").write_bytes(data)
        with pytest.raises(ValueError, match=rf"model\.onnx.*{cause}"):
            InferenceSession(tmp_path / "model.onnx")
    with pytest.raises(TypeError, match="got int"):
        InferenceSession(3)


@pytest.mark.parametrize(
    ("nodes", "opset", "error", "cause"),
    [
        ("a = Add(x, y)  y = Relu(a)", 17, ValueError, "cycle: .*Relu"),
        ("y = Add(x, y)", 17, ValueError, "cycle"),
        ("y = Add(x, ghost)", 17, ValueError, "'ghost'"),
        ("z = Relu(x)", 17, ValueError, "'y'"),
        ("y = Relu(x)  y = Neg(x)", 17, ValueError, "two nodes write 'y'"),
        ("y = Frobnicate(x)", 17, NotImplementedError, "unknown operator 'Frobnicate'"),
        ("y = com.acme.Relu(x)", 17, NotImplementedError, "domain 'com.acme'"),
        ("y = Add(x)", 17, ValueError, "Add.*1 inputs"),
        ('y = Add(x, "")', 17, ValueError, "Add"),
        ('y = Softmax <axis = "last"> (x)', 17, ValueError, "Softmax.*axis"),
        ("y = Softmax <axis = 4294967296> (x)", 17, ValueError, "Softmax.*axis 4294967296"),
        ("y, z = Relu(x)", 17, ValueError, "Relu.*2 outputs"),
        ("i = Cast <to = 7> (x)  y = Add(x, i)", 17, ValueError, "Add.*int64"),
        ('s = SequenceConstruct(x, "")  y = Relu(s)', 17, ValueError, "cannot be left out"),
        ("y = Relu(x)", 2**40, ValueError, f"opset {2**40}.*out of range"),
        ("y = Unique <sorted = 4294967296> (x)", 17, ValueError, "sorted=.*over the limit"),
        ("y = Relu(x)", 6, NotImplementedError, "opset 6"),
        ("y = Relu(x)", 999, NotImplementedError, "opset 999"),
    ],
)
def test_broken_graphs(nodes, opset, error, cause):
    with pytest.raises(error, match=cause):
        InferenceSession(model(f"g (float[N] x) => (float[N] y) {{ {nodes} }}", opset))


def test_a_name_that_is_not_text():
    with pytest.raises(ValueError, match=r"Mat.*is not UTF-8"):
        InferenceSession(product().SerializeToString().replace(b"MatMul", b"Mat\xfful"))


def test_a_window_far_wider_than_the_channels():
    text = "g (float[2, 4] x) => (y) {{ y = LRN <size = {0}, alpha = {0}.0> (x) }}"
    expected = X / (1 + (X * X).sum(1, keepdims=True)) ** 0.75
    assert_near(InferenceSession(model(text.format(2**40))).run(None, {"x": X}), [expected])


def test_a_split_into_countless_parts():
    made = model(f"g (float[2, 4] x) => (y) {{ y, z = Split <num_outputs = {2**40}> (x) }}", 18)
    with pytest.raises(ValueError, match=f"Split.*num_outputs {2**40}"):
        InferenceSession(made).run(None, {"x": X})


def test_nodes_out_of_order_are_sorted():
    made = model("g (float[N] x) => (float[N] y) { y = Neg(a)  a = Relu(x) }")
    assert InferenceSession(made).run(None, {"x": [-1.0, 2.0]})[0].tolist() == [0, -2]


def test_external_data(tmp_path):
    path = with_external_data(tmp_path, "w.bin", offset=3, length=W.nbytes)
    with pytest.raises(FileNotFoundError, match=r"w\.bin is missing"):
        InferenceSession(path)
    for data, cause in [(POINTER, "Git LFS pointer"), (W.tobytes(), "truncated")]:
        (tmp_path / "w.bin").write_bytes(data)
        with pytest.raises(ValueError, match=rf"w\.bin is.*{cause}"):
            InferenceSession(path)
    (tmp_path / "w.bin").write_bytes(b"abc" + W.tobytes())
    assert_near(InferenceSession(path).run(None, {"x": X}), [X @ W])
    with pytest.raises(ValueError, match="given as a path"):
        InferenceSession(path.read_bytes())


def test_external_data_stays_in_the_folder(tmp_path):
    folder, outside = tmp_path / "model", tmp_path / "w.bin"
    outside.write_bytes(W.tobytes())
    folder.mkdir()
    (folder / "link.bin").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    for location in ("../w.bin", "a/../../w.bin", outside, "link.bin", "up/w.bin"):
        with pytest.raises(ValueError, match="outside the model's folder"):
            InferenceSession(with_external_data(folder, location))


def test_links_of_a_hugging_face_cache_are_followed(tmp_path):
    path = with_external_data(tmp_path / "snapshots/main/onnx", "w.bin")
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs/0a1b").write_bytes(W.tobytes())
    path.with_name("w.bin").symlink_to("../../../blobs/0a1b")
    assert_near(InferenceSession(path).run(None, {"x": X}), [X @ W])


@pytest.mark.parametrize(
    ("names", "feeds", "error", "cause"),
    [
        (None, {}, ValueError, "'x' is missing"),
        (None, {"x": X, "z": X}, ValueError, "unknown input 'z'"),
        (None, {"x": X.T}, ValueError, r"'x'.*\['N', 4\], got \[4, 2\]"),
        (None, {"x": X[0]}, ValueError, r"'x'.*got \[4\]"),
        (None, {"x": X.astype(float)}, TypeError, "'x'.*float32, got float64"),
        (None, {"x": "text"}, TypeError, "'x'"),
        (None, [X], TypeError, "dict"),
        (["z"], {"x": X}, ValueError, "unknown output 'z'"),
    ],
)
def test_bad_feeds(names, feeds, error, cause):
    session = InferenceSession(product())
    with pytest.raises(error, match=cause):
        session.run(names, feeds)
    assert_near(session.run(None, {"x": X}), [X @ W])


def test_feeds_that_do_not_fit_each_other():
    made = model("g (float[A] a, float[B] b) => (float[A] y) { [join] y = Add(a, b) }")
    with pytest.raises(ValueError, match=r"join.*\(2,\).*\(3,\)"):
        InferenceSession(made).run(None, {"a": floats(2), "b": floats(3)})


def nested(depth):
    made = model("g (bool c, float[1] x) => (float[1] y) { y = Neg(x) }")
    graph, kind = made.graph, made.graph.output[0].type
    for level in range(depth):
        node, name = graph.node[0], f"y{level}"
        node.CopyFrom(helper.make_node("If", ["c"], node.output))
        for key in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=key, type=onnx.AttributeProto.GRAPH).g
            graph.node.append(helper.make_node("Neg", ["x"], [name]))
            graph.output.add(name=name, type=kind)
    return made


def test_subgraph_depth():
    assert InferenceSession(nested(MAX_DEPTH)).run(None, {"c": True, "x": [2.0]})[0] == -2
    for depth in (MAX_DEPTH + 1, 100):
        with pytest.raises(ValueError, match="nest"):
            InferenceSession(nested(depth))


def test_functions_that_recurse_or_explode():
    main = "g (float[1] x) => (float[1] y) { y = local.F0(x) }"
    head = '<domain: "local", opset_import: ["": 17, "local": 1]>'
    with pytest.raises(ValueError, match="recursive"):
        InferenceSession(model(f"{main} {head} F0 (x) => (y) {{ y = local.F0(x) }}"))
    twice = "F{0} (x) => (y) {{ a = local.F{1}(x)  y = local.F{1}(a) }}"
    with pytest.raises(ValueError, match="past 1000000 nodes"):
        InferenceSession(model(main + "".join(head + twice.format(i, i + 1) for i in range(25))))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ConstantOfShape(big)",
        "y = Expand(one, big)",
        "y = Tile(one, big)",
        "y = Range(zero, far, step)",
        "a = Expand(one, tall)  b = Transpose(a)  y = MatMul(a, b)",
        "a = Expand(one, tall)  b = Transpose(a)  y = Add(a, b)",
        "a = Concat <axis = 0> (big, big)  y = Pad(one, a)",
        'y = Resize(one, "", "", big)',
    ],
)
def test_constants_that_are_too_large(nodes):
    sizes = {"big": np.array([10**6] * 2), "tall": np.array([10**6, 1])}
    numbers = {"zero": np.array(0.0), "far": np.array(1e12), "step": np.array(1.0)}
    made = model(f"g () => (y) {{ {nodes} }}", one=floats(1, 1), **sizes, **numbers)
    with pytest.raises(ValueError, match="over the limit"):
        InferenceSession(made)


def test_constants_that_are_too_large_together():
    nodes = " ".join(f"y{i} = ConstantOfShape(gib)" for i in range(9))
    with pytest.raises(ValueError, match=r"y8.*over the limit.*in all"):
        InferenceSession(model(f"g () => (y0) {{ {nodes} }}", gib=np.array([2**28])))


def test_stored_weights_raise_the_total_limit(monkeypatch):
    def negated(times):
        nodes = " ".join(f"w{i + 1} = Neg(w{i})" for i in range(times))
        return InferenceSession(model(f"g () => (w{times}) {{ {nodes} }}", w0=W))

    monkeypatch.setattr(budget, "MAX_TOTAL_BYTES", 0)
    assert_near(negated(budget.BYTES_PER_STORED).run(None, {}), [W])
    with pytest.raises(ValueError, match="in all"):
        negated(budget.BYTES_PER_STORED + 1)


TABLE, IDS = floats(64, 32), np.array([0, 63, 5])
BYTES = (TABLE * 20).astype(np.int8)
SMALL = {
    "half": np.float32(0.5),
    "shape": np.array(TABLE.shape),
    "start": np.array([1]),
    "stop": np.array([65]),
}


@pytest.fixture
def low_limits(monkeypatch):
    """TABLE is then over both of the fixed limits."""
    monkeypatch.setattr(budget, "MAX_CONSTANT_BYTES", 1024)
    monkeypatch.setattr(budget, "MAX_TOTAL_BYTES", 4096)


@pytest.mark.parametrize(
    ("nodes", "stored", "table"),
    [
        ("t = Identity(w)", TABLE, TABLE),
        ("t = Transpose(w)", TABLE.T, TABLE),
        ("t = Reshape(w, shape)", TABLE.ravel(), TABLE),
        ("u = Transpose(w)  t = Reshape(u, shape)", TABLE, TABLE.T.reshape(TABLE.shape)),
        ("t = Slice(w, start, stop)", np.vstack([TABLE[:1], TABLE]), TABLE),
        ("t = Concat <axis = 0> (w, w)", TABLE, np.vstack([TABLE, TABLE])),
        ("t = Cast <to = 1> (w)", TABLE.astype(np.float16), TABLE.astype(np.float16)),
        ("t = Cast <to = 1> (w)", TABLE.astype(bfloat16), TABLE.astype(bfloat16)),
        ("t = Mul(w, half)", TABLE, TABLE / 2),
        ("t = DequantizeLinear(w, half)", BYTES, BYTES / 2),
        ("t = DequantizeLinear(w, half)", (BYTES // 16).astype(int4), BYTES // 16 / 2),
    ],
)
def test_a_stored_table_of_any_size_may_be_moved_and_cast(low_limits, nodes, stored, table):
    tied = "rows = Gather(t, ids)  turned = Transpose(t)  y = MatMul(rows, turned)"
    made = model(f"g (int64[N] ids) => (y) {{ {nodes}  {tied} }}", 21, w=stored, **SMALL)
    table = table.astype(np.float32)
    assert_near(InferenceSession(made).run(None, {"ids": IDS}), [table[IDS] @ table.T])


@pytest.mark.parametrize(("first", "copies"), [("Identity", 0), ("Neg", 1)])
def test_views_of_weights_cost_nothing(monkeypatch, first, copies):
    monkeypatch.setattr(budget, "MAX_TOTAL_BYTES", 0)
    monkeypatch.setattr(budget, "BYTES_PER_STORED", copies)
    views = ["Transpose(t{})", "Identity(t{})", "Transpose(t{})", "Reshape(t{}, shape)"] * 10
    nodes = " ".join(f"t{i + 1} = {view.format(i)}" for i, view in enumerate(views))
    text = f"g () => (y) {{ t0 = {first}(w)  {nodes}  y = Slice(t40, start, stop) }}"
    session = InferenceSession(model(text, w=TABLE, **SMALL))
    assert_near(session.run(None, {}), [(-1) ** copies * TABLE[1:]])


@pytest.mark.parametrize(
    "nodes", ["y = ConstantOfShape(many)", "y = Expand(w, many)", "y = Tile(w, times)"]
)
def test_stored_weights_excuse_no_constant_of_another_order(low_limits, nodes):
    sizes = {"many": np.array([9, *TABLE.shape]), "times": np.array([9, 1])}
    with pytest.raises(ValueError, match=r"a constant of shape .* over the limit"):
        InferenceSession(model(f"g () => (y) {{ {nodes} }}", w=TABLE, **sizes))


@pytest.mark.parametrize("first", ["Expand(one, size)", "Tile(one, size)", "ConstantOfShape(size)"])
def test_views_of_made_up_constants_count_in_full(low_limits, first):
    nodes = " ".join(f"t{i + 1} = Transpose(t{i})" for i in range(5))
    text = f"g () => (t5) {{ t0 = {first}  {nodes} }}"
    with pytest.raises(ValueError, match=r"t4.*in all"):
        InferenceSession(model(text, one=floats(1, 1), size=np.array([16, 16])))


@pytest.mark.skipif(sys.platform != "linux", reason="the fuzzer reads /proc")
def test_mutated_models():
    script = Path(__file__).parents[2] / "scripts/fuzz_onnx.py"
    done = subprocess.run([sys.executable, script, "600"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"'ran': (\d+)", done.stdout)[1]) > 50
