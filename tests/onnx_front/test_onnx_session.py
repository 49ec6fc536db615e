"""The session: onnxruntime's interface, threads, memory and pickling."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from building import assert_agrees, assert_near, floats, model, peer
from support import FORMS, python

import onednn_ops as dnn
from onednn_ops.onnx import InferenceSession, backend
from onednn_ops.runtime.packed import Packed

X = floats(5, 64)
LAYERS = """g (float[N, 64] x) => (float[N, 8] y, float[N, 96] h) {
    [first] a = MatMul(x, w)  [bias] b = Add(a, c)  [act] h = Relu(b)  [second] y = MatMul(h, v)
}"""
WEIGHTS = {"w": floats(64, 96), "c": floats(96), "v": floats(96, 8)}


def layers():
    return model(LAYERS, **WEIGHTS)


def expected(x):
    h = np.maximum(x @ WEIGHTS["w"] + WEIGHTS["c"], 0)
    return [h @ WEIGHTS["v"], h]


def test_every_kind_of_source(tmp_path):
    onnx.save(layers(), path := tmp_path / "model.onnx")
    for source in (path, str(path), path.read_bytes(), layers()):
        assert_near(InferenceSession(source).run(None, {"x": X}), expected(X))


def test_onnxruntimes_interface():
    options, theirs = onnxruntime.SessionOptions(), peer(layers())
    for ours in (
        InferenceSession(layers(), options, ["CPUExecutionProvider"]),
        InferenceSession(layers(), sess_options=None, providers=[("CPUExecutionProvider", {})]),
    ):
        assert_near(ours.run(["h", "y"], input_feed={"x": X}), theirs.run(["h", "y"], {"x": X}))
        for method in ("get_inputs", "get_outputs"):
            a, b = (
                [(x.name, x.shape, x.type) for x in getattr(s, method)()] for s in (ours, theirs)
            )
            assert a == b
    with pytest.warns(UserWarning, match="CUDA"):
        InferenceSession(layers(), providers=["CUDAExecutionProvider", "CPUExecutionProvider"])


def test_our_own_arguments():
    for session in (
        InferenceSession(layers(), "bf16", ["second"], "numpy"),
        InferenceSession(layers(), "bf16", keep_fp32=["second"], device="numpy"),
        InferenceSession(layers(), precision="bf16", keep_fp32={"second"}, device="numpy"),
    ):
        steps = [(s.name, s.precision[:4], s.backend) for s in session.explain({"x": X})]
        assert steps == [("act", "bf16", "numpy"), ("second", "fp32", "numpy")]
    for wrong in ({"precision": "fp4"}, {"device": "gpu"}, {"keep_fp32": ["third"]}):
        with pytest.raises(ValueError, match=r"fp8|gpu|third"):
            InferenceSession(layers(), **wrong)
    with pytest.raises(TypeError, match=r"sess_options.*list"):
        InferenceSession(layers(), ["CPUExecutionProvider"])


def test_explain(device):
    steps = InferenceSession(layers(), device=device).explain({"x": floats(300, 64)})
    assert {name for step in steps for name in step.nodes} == {"first", "bias", "act", "second"}
    assert steps[0].nodes == ("first", "bias", "act") and steps[0].kernel in str(steps)
    assert steps[0].backend in (("native", "onednn") if device == "auto" else (device,))


def test_a_feed_overrides_an_initializer():
    made = model("g (float[2] x, float[2] w) => (float[2] y) { y = Mul(x, w) }", w=floats(2))
    assert_agrees(made, {"x": X[0, :2]}, {"x": X[0, :2], "w": X[1, :2]}, {"x": X[0, :2]})


@pytest.mark.parametrize("form", FORMS)
def test_inputs_are_kept_and_results_are_fresh(form):
    made = model(
        """g (float[5, 64] x) => (x, w, same, turned, sum, again, size, top, at, put) {
        same = Identity(x)  turned = Transpose(x)  sum = Add(x, w)  again = Identity(sum)
        size = Shape(x)  top, at = TopK(x, k)  put = ScatterElements <axis = 1> (x, at, top)
    }""",
        w=floats(64),
        k=np.array([2]),
    )
    session, x = InferenceSession(made), FORMS[form](X.copy())
    before, first = x.copy(), session.run(None, {"x": x})
    kept = [y.copy() for y in first]
    for y in first:
        y[...] = 7
    second = session.run(None, {"x": x})
    assert_near(second, kept, 0)
    assert np.array_equal(x, before) and np.array_equal(second[4], before + floats(64))
    arrays = [x, *first, *second]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def test_four_threads_share_a_session(device):
    session = InferenceSession(layers(), device=device)

    def work(k):
        for rows in range(1, 60):
            x = floats(rows % 20 + 1, 64, seed=k)
            assert_near(session.run(None, {"x": x}), expected(x))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_new_length_packs_no_weight(monkeypatch):
    packings, form = [], Packed.layout

    def counting(self, key, make, *rest, **options):
        return form(self, key, lambda w: packings.append(key) or make(w), *rest, **options)

    monkeypatch.setattr(Packed, "layout", counting)
    session = InferenceSession(layers(), device="native")
    for rows in (16, 1, 2, 7, 33, 128, 500):
        session.run(None, {"x": floats(rows, 64)})
        assert len(packings) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_level_across_shapes(tmp_path):
    made = model(
        "g (float[1, 8, H, W] x) => (y) { a = Conv(x, k)  b = Relu(a)  y = Softmax(b) }",
        k=floats(8, 8, 3, 3),
    )
    onnx.save(made, tmp_path / "model.onnx")
    code = f"""
        import numpy as np
        from onednn_ops.onnx import InferenceSession
        session = InferenceSession({str(tmp_path / "model.onnx")!r})
        for n, i in enumerate(np.random.default_rng(0).permutation(2000)):
            session.run(None, {{"x": np.ones((1, 8, 3 + i // 40, 3 + i % 40), np.float32)}})
            if n in (1299, 1999):
                print(open("/proc/self/status").read().split("VmRSS:")[1].split()[0])
    """
    settled, last = map(int, python(code).split())
    assert last - settled < 16_000  # kB


def test_pickling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(layers(), "model.onnx", save_as_external_data=True, size_threshold=0)
    sessions = [InferenceSession(source, "bf16", ["second"]) for source in ("model.onnx", layers())]
    monkeypatch.chdir(tmp_path.parent)
    for session in sessions:
        results = session.run(None, {"x": X})
        assert_near(pickle.loads(pickle.dumps(session)).run(None, {"x": X}), results, 0)


def test_the_backend_interface():
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    assert backend.is_compatible(layers())
    assert_near([backend.prepare(layers()).run([X])["h"]], expected(X)[1:])
    assert_near(backend.run_model(layers(), {"x": X}), expected(X))
    with dnn.device("numpy"):
        assert_near(backend.run_node(onnx.helper.make_node("Add", "aa", "b"), [X, X]), [X + X])
    with pytest.raises(ValueError, match="CUDA"):
        backend.prepare(layers(), "CUDA")
