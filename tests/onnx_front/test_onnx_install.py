"""install(): what is switched, what stays on onnxruntime, and the way back."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from building import assert_near, floats, model, peer
from onnx import helper
from onnxruntime import InferenceSession as ImportedBefore
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NoSuchFile

import onednn_ops as dnn
import onednn_ops.onnx as ours
from onednn_ops.compiler.program import Program
from onednn_ops.onnx import install

pytestmark = pytest.mark.filterwarnings("ignore:.*no effect", "ignore:Specified provider")

X, W = floats(8, 8), floats(8, 8, seed=1)
FEEDS = {"x": X}


def graph(body, output="float[N, 8] y"):
    return model(f"g (float[N, 8] x) => ({output}) {{ {body} }}", w=W).SerializeToString()


LAYER = graph("h = MatMul(x, w)  y = Relu(h)")
(Y,) = peer(LAYER).run(None, FEEDS)


def foreign(op, domain, **attrs):
    made = onnx.load_from_string(graph("y = Relu(x)", "y"))
    made.graph.node[0].CopyFrom(helper.make_node(op, ["x"], ["y"], domain=domain, **attrs))
    made.opset_import.append(helper.make_opsetid(domain, 1))
    return made.SerializeToString()


TREE = foreign(
    "TreeEnsembleRegressor",
    "ai.onnx.ml",
    **dict.fromkeys(("nodes_treeids", "nodes_featureids"), (0, 0, 0)),
    **dict.fromkeys(("target_treeids", "target_ids"), (0, 0)),
    n_targets=1,
    nodes_nodeids=[0, 1, 2],
    nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"],
    nodes_values=[0.0, 0.0, 0.0],
    nodes_truenodeids=[1, 0, 0],
    nodes_falsenodeids=[2, 0, 0],
    target_nodeids=[1, 2],
    target_weights=[1.0, 2.0],
)


@pytest.fixture
def installed():
    with install():
        yield


def ran_here(session, expected=Y, limit=1e-5):
    with dnn.record() as calls:
        assert_near(session.run(None, FEEDS), [expected], limit)
    return bool(calls)


def the_line(caplog):
    (record,) = caplog.records
    assert record.name == "onednn_ops" and "\n" not in record.getMessage()
    assert "stays on onnxruntime" in record.getMessage()
    return record.getMessage()


def test_every_name_for_the_class_is_switched(installed, tmp_path, caplog):
    (path := tmp_path / "m.onnx").write_bytes(LAYER)
    for session in (
        ImportedBefore(LAYER, unknown_keyword=1),
        onnxruntime.InferenceSession(path_or_bytes=path, providers=[("CPUExecutionProvider", {})]),
        ImportedBefore(path, ours.SessionOptions(), onnxruntime.get_available_providers()),
        type(ImportedBefore(LAYER))(path),
    ):
        assert isinstance(session, ImportedBefore) and isinstance(session, ours.InferenceSession)
        assert ran_here(session) and session.explain()
    assert session._model_path == str(path) and not caplog.records
    assert ran_here(pickle.loads(pickle.dumps(session))) and ran_here(copy.deepcopy(session))


def test_nesting_and_undoing():
    def precision():
        session = ImportedBefore(LAYER)
        return session.explain()[0].precision[:4] if hasattr(session, "explain") else None

    kinds = ImportedBefore, onnxruntime.SessionOptions, onnxruntime.RunOptions
    before = [dict(vars(kind)) for kind in kinds]
    with pytest.raises(KeyError), install():
        kept = ImportedBefore(LAYER)
        with install("bf16"):
            assert precision() == "bf16"
        assert precision() == "fp32"
        raise KeyError
    assert precision() is None and ran_here(kept)
    first, second = install(), install("bf16")
    first.undo()
    first.undo()
    assert precision() == "bf16"
    second.undo()
    with pytest.raises(ValueError, match="fp7"):
        install("fp7")
    assert precision() is None and [dict(vars(kind)) for kind in kinds] == before


class Doubling(ImportedBefore):
    """With names that our own session uses too, and its own way to be pickled."""

    def __init__(self, source):
        super().__init__(source)
        self._source, self._outputs, self._places = source, None, None

    def run(self, *args):
        return [2 * y for y in super().run(*args)]

    def __getstate__(self):
        return {"source": self._source}

    def __setstate__(self, state):
        self.__init__(state["source"])


def test_a_subclass(installed):
    session = Doubling(LAYER)
    assert isinstance(session, Doubling) and session.get_outputs()[0].name == "y"
    assert ran_here(session, 2 * Y) and ran_here(pickle.loads(pickle.dumps(session)), 2 * Y)
    session.__init__(TREE)
    ImportedBefore.__init__(other := Doubling(LAYER), TREE)
    assert type(session) is type(other) is Doubling


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (TREE, "TreeEnsembleRegressor would run in onnx.reference"),
        (graph("a = MatMul(x, w)  b = MatMul(a, w)  y = Det(b)", "y"), "Det"),
        (foreign("Inverse", "com.microsoft"), "Inverse"),
    ],
    ids=["trees", "one slow node", "unknown operator"],
)
def test_a_model_that_stays(source, reason, caplog, recwarn):
    (expected,) = peer(source).run(None, FEEDS)
    with install():
        session = ImportedBefore(source)
    assert type(session) is ImportedBefore and not ran_here(session, expected)
    assert reason in the_line(caplog) and not recwarn


def test_a_gpu_is_left_to_onnxruntime(installed, caplog):
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    assert not ran_here(ImportedBefore(LAYER, providers=providers)) and "CUDA" in the_line(caplog)
    caplog.clear()
    session = ImportedBefore(LAYER)
    session.set_providers(["CPUExecutionProvider"], [{}])
    assert ran_here(session)
    session.set_providers(providers)
    assert not ran_here(session) and "CUDA" in the_line(caplog)


@pytest.mark.parametrize("library", [ours, onnxruntime])
def test_onnxruntime_writes_and_reads_its_own_format(installed, library, tmp_path, caplog):
    given, path = library.SessionOptions(), str(tmp_path / "m.ort")
    given.optimized_model_filepath = path
    given.graph_optimization_level = library.GraphOptimizationLevel.ORT_ENABLE_BASIC
    ImportedBefore(LAYER, given)
    assert "optimized_model_filepath" in the_line(caplog)
    caplog.clear()
    assert not ran_here(ImportedBefore(path)) and path in the_line(caplog)


def test_weights_that_come_with_the_options(installed, caplog):
    given, weight = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy(2 * W)
    given.add_initializer("w", weight)
    assert not ran_here(ImportedBefore(LAYER, given), 2 * Y)
    assert "add_initializer" in the_line(caplog)


def test_bad_input_gets_onnxruntimes_error(installed, tmp_path, caplog):
    with pytest.raises(NoSuchFile):
        ImportedBefore(tmp_path / "none.onnx")
    session = ImportedBefore(LAYER)
    with pytest.raises(InvalidArgument):
        session.run(None, {"x": X.astype(float)})
    assert ran_here(session) and not caplog.records


def test_a_refusal_at_the_first_run(installed, caplog):
    """onnxruntime lets any shape through for an input that is declared a scalar."""
    session = ImportedBefore(model("g (float x) => (y) { y = Neg(x) }").SerializeToString())
    run, binding = session.run, onnxruntime.IOBinding(session)
    assert isinstance(session, ours.InferenceSession) and not caplog.records
    with ThreadPoolExecutor(4) as pool:
        assert_near([y for (y,) in pool.map(lambda _: run(None, FEEDS), range(8))], [-X] * 8)
    for each in (binding, session.io_binding(), onnxruntime.IOBinding(session)):
        each.bind_cpu_input("x", X)
        each.bind_output("y")
        session.run_with_iobinding(each)
        assert_near(each.copy_outputs_to_cpu(), [-X])
    assert not ran_here(session, -X) and "must have shape" in the_line(caplog)


def test_a_fault_of_ours_is_not_hidden(installed, monkeypatch):
    session = ImportedBefore(LAYER)
    monkeypatch.setattr(Program, "__call__", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        session.run(None, FEEDS)


def test_what_only_onnxruntime_can_answer(installed, caplog):
    session = ImportedBefore(LAYER)
    assert not hasattr(session, "_anything") and ran_here(session)
    assert session.get_tuning_results() == [] and "_sess" in the_line(caplog)
    assert_near(ImportedBefore.run(session, None, FEEDS), [Y])


def test_values_pass_between_switched_sessions_and_others(installed):
    session, other = ImportedBefore(LAYER), ImportedBefore(TREE)
    binding = onnxruntime.IOBinding(session)
    assert isinstance(binding, onnxruntime.IOBinding)
    binding.bind_cpu_input("x", X)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    (leaves,) = other.run_with_ort_values(None, {"x": binding.get_outputs()[0]})
    assert_near([leaves.numpy()], [np.where(Y[:, :1] <= 0, 1, 2).astype(np.float32)])
    fed = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(X)}
    kept = session.run_with_ort_values(None, fed)[0].numpy()
    session.run(None, {"x": -X})
    assert_near([kept], [Y])


def test_a_librarys_thread_count_is_its_sessions_alone(installed):
    def team(session):
        assert ran_here(session)
        return {
            stage.planned.plan.handle.threads for stage in session._latest._latest.latest_path()
        }

    before, given = dnn.get_num_threads(), onnxruntime.SessionOptions()
    given.intra_op_num_threads = 1
    narrow = ImportedBefore(LAYER, given)
    assert dnn.get_num_threads() == before
    assert (team(narrow), team(ImportedBefore(LAYER))) == ({1}, {before})
