"""The parts of onnxruntime's interface that libraries use, beside the real thing."""

import queue
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from building import assert_near, floats, model, one_node, peer
from support import BF16, python

import onednn_ops as dnn
import onednn_ops.onnx as ours
from onednn_ops.onnx import InferenceSession, options

X = floats(5, 8)
LAYER = model(
    "g (float[N, 8] x) => (float[N, 8] y, float[N, 8] h) { h = MatMul(x, w)  y = Relu(h) }",
    w=floats(8, 8),
).SerializeToString()
Y, H = peer(LAYER).run(None, {"x": X})
either = pytest.mark.parametrize("library", [ours, onnxruntime], ids=["ours", "theirs"])

# For other devices, or onnxruntime's own workings.
LEFT_OUT = {
    "InferenceSession": {
        *("get_input_memory_infos", "get_output_memory_infos", "get_input_epdevices"),
        *("get_provider_graph_assignment_info", "set_ep_dynamic_options", "release_captured_graph"),
        *("get_tuning_results", "set_tuning_results", "run_with_ortvaluevector"),
        "create_ortvalue_from_shape_and_type",
    },
    "OrtValue": {"as_sparse_tensor", "ort_value_from_sparse_tensor"},
}


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr(options, "_said", set())


def said(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    assert all(each.filename == __file__ for each in caught)
    return [str(each.message) for each in caught]


@pytest.mark.skipif(onnxruntime.__version__ != "1.32.0", reason="later releases add names")
@pytest.mark.parametrize(
    "name", ["InferenceSession", "SessionOptions", "RunOptions", "IOBinding", "OrtValue"]
)
def test_every_name(name):
    theirs = {x for x in dir(getattr(onnxruntime, name)) if not x.startswith("_")}
    assert theirs - set(dir(getattr(ours, name))) == LEFT_OUT.get(name, set())


def test_defaults_and_enumerations():
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        theirs = {key: int(x) for key, x in getattr(onnxruntime, name).__members__.items()}
        assert theirs.items() <= getattr(ours, name).__members__.items()
    for kind in (ours.SessionOptions, ours.RunOptions):
        assert not list(options._changed(getattr(onnxruntime, kind.__name__)(), kind))
        with pytest.raises(AttributeError, match="misspelt"):
            kind().misspelt = 1


def test_keywords_and_getters(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(LAYER)
    for source in (path, str(path), LAYER):
        keywords = {"providers": ours.get_available_providers(), "provider_options": [{}]}
        keywords |= {"enable_fallback": False, "read_config_from_model": 0}
        a, b = (x.InferenceSession(path_or_bytes=source, **keywords) for x in (ours, onnxruntime))
        assert (a._model_path, a._model_bytes) == (b._model_path, b._model_bytes)
        for method in ("get_providers", "get_provider_options", "end_profiling", "set_providers"):
            assert getattr(a, method)() == getattr(b, method)()
        assert a.get_session_options().intra_op_num_threads == 0
    for wrong in ({}, {"model": LAYER, "path_or_bytes": LAYER}):
        with pytest.raises(TypeError, match="path_or_bytes"):
            InferenceSession(**wrong)
    assert "CUDA" in said(lambda: a.set_providers(["CUDAExecutionProvider"], [{}]))[0]


@either
def test_an_option_with_no_effect_says_so_once(library):
    given, running = library.SessionOptions(), library.RunOptions()
    given.inter_op_num_threads, given.log_severity_level = 1, 3
    assert not said(lambda: InferenceSession(LAYER, given).run(None, {"x": X}, running))
    given.enable_mem_pattern, given.execution_mode = False, library.ExecutionMode.ORT_PARALLEL
    given.add_session_config_entry("session.intra_op.allow_spinning", "0")
    running.logid = "mine"

    def use():
        session = InferenceSession(LAYER, given, disabled_optimizers=["GeluFusion"])
        assert_near(session.run(None, {"x": X}, running), [Y, H])
        kept = session.get_session_options()
        assert kept.get_session_config_entry("session.intra_op.allow_spinning") == "0"

    loading, run = said(use)
    for name in ("enable_mem_pattern", "execution_mode", "allow_spinning", "disabled_optimizers"):
        assert loading.count(name) == 1
    assert "logid has no effect" in run and not said(use)


@either
def test_options_with_an_effect(library):
    given, running = library.SessionOptions(), library.RunOptions()
    given.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
    assert len(InferenceSession(LAYER, given).explain()) == 2
    running.terminate = True
    with pytest.raises(RuntimeError, match="terminate"):
        InferenceSession(LAYER).run(None, {"x": X}, running)


def test_other_weights_are_refused_rather_than_ignored():
    (given := ours.SessionOptions()).add_initializer("w", ours.OrtValue.ortvalue_from_numpy(X))
    with pytest.raises(NotImplementedError, match="add_initializer"):
        InferenceSession(LAYER, given)


def test_a_model_that_is_mostly_slow_warns():
    (message,) = said(lambda: InferenceSession(one_node("Det", [floats(3, 3)])[0]))
    assert "onnx.reference (Det)" in message
    text = "g (float[8, 8] x) => (y) { a = MatMul(x, w)  b = MatMul(a, w)  y = Det(b) }"
    assert not said(lambda: InferenceSession(model(text, w=floats(8, 8))))


def test_run_async():
    session, done = InferenceSession(LAYER), queue.Queue()
    with dnn.record() as calls:
        for rows in range(1, 6):
            session.run_async(["h"], {"x": X[:rows]}, lambda *args: done.put(args), rows)
        for results, rows, error in (done.get(timeout=60) for _ in range(5)):
            assert_near(results, [H[:rows]])
            assert error == ""
    assert calls
    session.run_async(None, {"x": X[0]}, lambda *args: done.put(args), None)
    results, _, error = done.get(timeout=60)
    assert results == [] and "must have shape" in error
    with pytest.raises(ValueError, match="'x' is missing"):
        session.run_async(None, {}, print, None)


def bound_runs(session, binding, values):
    """Every way to bind, with an input that changes in place."""
    x, y = X.copy(), np.zeros_like(Y)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("h")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    binding.synchronize_inputs()
    session.run_with_iobinding(binding)
    seen = [y.copy(), *binding.copy_outputs_to_cpu()]
    x *= -2
    session.run_with_iobinding(binding)
    seen += [value.numpy().copy() for value in binding.get_outputs()]
    binding.clear_binding_inputs()
    binding.clear_binding_outputs()
    fed, made = values.ortvalue_from_numpy(x[:2]), values.ortvalue_from_shape_and_type([2, 8], 1)
    binding.bind_ortvalue_input("x", fed)
    binding.bind_ortvalue_output("y", made)
    fed.update_inplace(X[3:])
    session.run_with_iobinding(binding)
    seen += [made.numpy().copy(), session.run_with_ort_values(["h"], {"x": fed})[0].numpy()]
    binding.bind_cpu_input("x", X[1:3])
    session.run_with_iobinding(binding)
    return [*seen, made.numpy().copy(), *session.run(None, {"x": fed})]


@either
def test_io_binding(library):
    session, theirs = InferenceSession(LAYER), peer(LAYER)
    expected = bound_runs(theirs, onnxruntime.IOBinding(theirs), onnxruntime.OrtValue)
    for binding in (session.io_binding(), library.IOBinding(session)):
        assert_near(bound_runs(session, binding, library.OrtValue), expected)


@pytest.mark.parametrize("x", [X, X[:0], np.array(3), X > 0, X.astype(np.float16)])
def test_a_value_describes_itself_as_theirs_does(x):
    a, b = (library.OrtValue.ortvalue_from_numpy(x) for library in (ours, onnxruntime))
    for method in ("shape", "data_type", "element_type", "device_name", "is_tensor", "has_value"):
        assert getattr(a, method)() == getattr(b, method)()
    assert a.data_ptr() == x.ctypes.data == np.from_dlpack(a).ctypes.data or not x.size


def test_bits_are_read_as_bf16():
    bits = X.astype(BF16).view(np.uint16)
    made, _ = one_node("Cast", [bits.view(BF16)], to=1)
    for library in (ours, onnxruntime):
        value = library.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)
        assert (InferenceSession(made).run(None, {"x0": value})[0] == X.astype(BF16)).all()


def test_bad_bindings():
    session, small = InferenceSession(LAYER), np.zeros((1, 8), np.float32)
    binding = session.io_binding()
    for message, mistake in {
        "unknown input 'z'": lambda: binding.bind_cpu_input("z", X),
        "unknown output 'z'": lambda: binding.bind_output("z"),
        "'cuda'": lambda: binding.bind_output("y", "cuda"),
        "got 0": lambda: binding.bind_input("x", "cpu", 0, np.float32, [1, 8], 0),
        "-1": lambda: binding.bind_input("x", "cpu", 0, np.float32, [-1, 8], X.ctypes.data),
        "object": lambda: binding.bind_input("x", "cpu", 0, object, [1], X.ctypes.data),
        "element_type": lambda: binding.bind_output("y", buffer_ptr=small.ctypes.data),
        "no output": lambda: session.run_with_iobinding(binding),
    }.items():
        with pytest.raises(ValueError, match=message):
            mistake()
    binding.bind_cpu_input("x", X)
    binding.bind_output("y", "cpu", 0, np.float32, small.shape, small.ctypes.data)
    with pytest.raises(ValueError, match=r"'y'.*\[1, 8\].*\[5, 8\]"):
        session.run_with_iobinding(binding)
    assert not small.any()


def test_without_onnxruntime():
    code = f"""
        import importlib.util, sys
        sys.modules["onnxruntime"] = None
        import numpy as np, onednn_ops.onnx as ours

        def use(library):
            given = library.SessionOptions()
            given.graph_optimization_level = library.GraphOptimizationLevel.ORT_ENABLE_ALL
            session = library.InferenceSession({LAYER}, given, library.get_available_providers())
            binding = session.io_binding()
            binding.bind_cpu_input("x", np.float32({X.tolist()}))
            binding.bind_output("y")
            session.run_with_iobinding(binding, library.RunOptions())
            np.testing.assert_allclose(binding.get_outputs()[0].numpy(), {Y.tolist()}, atol=1e-5)
            return isinstance(session, ours.InferenceSession)

        with ours.install():
            import onnxruntime
            print(use(ours), use(onnxruntime), bool(importlib.util.find_spec("onnxruntime")))
        print(sys.modules["onnxruntime"])
    """
    assert python(code).split() == ["True", "True", "True", "None"]


@either
@pytest.mark.parametrize(
    "made", [lambda names: (name for name in names), lambda names: map(str, names), tuple]
)
def test_output_names_may_be_any_iterable(library, made):
    session = library.InferenceSession(LAYER)
    assert_near(session.run(made(["h", "y"]), {"x": X}), [H, Y])
    feeds = {"x": library.OrtValue.ortvalue_from_numpy(X)}
    assert_near([y.numpy() for y in session.run_with_ort_values(made(["h"]), feeds)], [H])


def test_a_generator_of_names_is_read_at_once_and_must_give_one():
    session, results = InferenceSession(LAYER), queue.Queue()
    session.run_async(iter(["h"]), {"x": X}, lambda ys, *_: results.put(ys), None)
    assert_near(results.get(timeout=60), [H])
    with pytest.raises(ValueError, match="gives no name"):
        session.run(iter([]), {"x": X})
    with pytest.raises(ValueError, match="unknown output 'z'"):
        session.run(iter(["y", "z"]), {"x": X})


def identity_of(kind):
    return model(f"g ({kind}[] x) => ({kind}[] y) {{ y = Identity(x) }}").SerializeToString()


@pytest.mark.parametrize(
    ("kind", "lists"),
    [
        ("int64", [[[1, -2]], [2.0], [True], [2**63 - 1]]),
        ("int32", [[np.arange(2)]]),
        ("uint8", [[0, 255]]),
        ("uint64", [[2**64 - 1, 1]]),
        ("bool", [[1, 0], [[True]]]),
        ("float16", [[0.1, 2]]),
        ("double", [[1, 2]]),
        ("string", [["a", "né"]]),
    ],
)
def test_lists_take_the_inputs_dtype_as_in_onnxruntime(kind, lists):
    sessions = InferenceSession(identity_of(kind)), peer(identity_of(kind))
    for given in [[], [[], []], *lists]:
        (actual,), (expected,) = (session.run(None, {"x": given}) for session in sessions)
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("int64", 1.5),
        ("int64", np.nan),
        ("int64", 2**63),
        ("int8", 300),
        ("uint8", -1),
        ("bool", 2),
    ],
)
def test_a_list_is_not_changed_to_fit(kind, value):
    with pytest.raises(TypeError, match=f"'x' must have dtype {kind}, .* the value {value}"):
        InferenceSession(identity_of(kind)).run(None, {"x": [value]})
