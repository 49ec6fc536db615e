"""Other libraries' arrays, limits on threads, and pickles that travel."""

import math
import os
import pickle
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import BF16, F32, normal, python

import onednn_ops as dnn
from onednn_ops.core.operands import as_operand
from onednn_ops.onnx import InferenceSession
from onednn_ops.precision import audit
from onednn_ops.runtime.threads import cpu_quota

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and CPU affinity")
X, W, BIAS = normal((64, 256)), normal((256, 512), seed=1), normal((512,), seed=2)
Y = X.astype(float) @ W + BIAS


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class OldDLPack(OnlyDLPack):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


@pytest.mark.parametrize("wrap", [lambda x: x, OnlyDLPack, OldDLPack])
@pytest.mark.parametrize("library", ["torch", "jax"])
def test_foreign_arrays_are_read_in_place(library, wrap, dtype):
    module, values = pytest.importorskip(library), X.astype(dtype)
    if library == "torch":
        foreign = module.from_numpy(values.astype(F32).T.copy()).to(getattr(module, dtype.name)).T
        address = foreign.data_ptr()
    else:
        foreign = module.numpy.asarray(values)
        address = foreign.unsafe_buffer_pointer()
    assert as_operand("relu", wrap(foreign)).ctypes.data == address
    result = dnn.relu(wrap(foreign))
    assert type(result) is np.ndarray and result.dtype == dtype
    assert (result == np.maximum(values, 0)).all()
    assert str(foreign.dtype).endswith(dtype.name)


def test_array_method_serves_where_dlpack_fails():
    class Both:
        def __dlpack__(self, **options):
            raise BufferError("not exportable")

    with pytest.raises(BufferError, match="relu: not exportable"):
        dnn.relu(Both())
    Both.__array__ = lambda self, dtype=None, copy=None: X
    assert as_operand("relu", Both()) is X


def save_model(folder, external=True):
    """The bias is a node's attribute, which is stored apart from the initializers."""
    nodes = [
        helper.make_node("Constant", [], ["b"], value=numpy_helper.from_array(BIAS, "b")),
        helper.make_node("MatMul", ["x", "w"], ["p"], name="product"),
        helper.make_node("Add", ["p", "b"], ["y"]),
    ]
    x, w, y = (helper.make_tensor_value_info(name, 1, [None, None]) for name in "xwy")
    graph = helper.make_graph(nodes, "g", [x, w], [y], [numpy_helper.from_array(W, "w")])
    model, path = (
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]),
        folder / "m",
    )
    options = {"location": "data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=external, **options)
    return path


@linux_only
def test_threadpoolctl_limits_operators_and_sessions(tmp_path):
    code = f"""
        import os, numpy as np, onednn_ops as dnn
        from concurrent.futures import ThreadPoolExecutor
        from threadpoolctl import threadpool_limits
        from onednn_ops.onnx import InferenceSession
        session, x = InferenceSession({str(save_model(tmp_path))!r}), np.ones((2048, 256), "f")

        def workers_started(call):
            before = set(os.listdir("/proc/self/task"))
            call()
            return len(set(os.listdir("/proc/self/task")) - before)

        def report():
            for call in (lambda: dnn.exp(x), lambda: session.run(None, dict(x=x))):
                with ThreadPoolExecutor(1) as pool:  # a new caller has no workers yet
                    print(pool.submit(workers_started, call).result())

        report()
        with threadpool_limits(1):
            report()
        report()
    """
    assert "".join(python(code, OMP_NUM_THREADS=2, OPENBLAS_NUM_THREADS=1).split()) == "110011"


@linux_only
def test_affinity_holds_even_if_openmp_was_loaded_before_it_was_set():
    code = """
        import ctypes, os
        ctypes.CDLL("libgomp.so.1")
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import onednn_ops
        print(onednn_ops.get_num_threads())
    """
    assert python(code, OMP_NUM_THREADS="") == "1"


@pytest.mark.parametrize(
    "files, quota",
    [
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "400000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_container_quotas_are_read(tmp_path, files, quota):
    for name, text in {**files, "membership": "0::/pod/job"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path, tmp_path / "membership") == quota


@pytest.mark.parametrize("mount", ["cpu", "cpu,cpuacct"])
@pytest.mark.parametrize(
    "quotas, expected",
    [
        ({"": -1, "pod": -1, "pod/job": 150_000}, 1.5),
        ({"": -1, "pod": 100_000, "pod/job": 300_000}, 1),
        ({"": -1, "pod/job": -1, "job": 50_000, "other": 50_000}, math.inf),
        ({"": 400_000, "job": 200_000}, 2),  # the pod is mounted as the root
    ],
)
def test_a_version_1_quota_on_the_own_group_is_read(tmp_path, mount, quotas, expected):
    (tmp_path / "membership").write_text("5:cpuset:/other\n4:cpu,cpuacct:/pod/job\n0::/\n")
    for group, quota in quotas.items():
        (folder := tmp_path / mount / group).mkdir(parents=True, exist_ok=True)
        (folder / "cpu.cfs_quota_us").write_text(f"{quota}\n")
        (folder / "cpu.cfs_period_us").write_text("100000\n")
    assert cpu_quota(tmp_path, tmp_path / "membership") == expected


def test_pickles_load_on_another_cpu_without_the_files(tmp_path):
    session, packed = InferenceSession(save_model(tmp_path)), dnn.pack(W)
    session.run(None, {"x": X}), dnn.linear(X, packed)  # packed for this CPU
    (tmp_path / "pickle").write_bytes(pickle.dumps((session, packed, X, BIAS, Y)))
    (tmp_path / "m").unlink(), (tmp_path / "data").unlink()
    code = f"""
        import pathlib, pickle, numpy as np, onednn_ops as dnn
        from onednn_ops.runtime.extension import ISA
        data = pathlib.Path({str(tmp_path)!r}, "pickle").read_bytes()
        session, w, x, bias, y = pickle.loads(data)
        again = pickle.loads(pickle.dumps(session))
        with dnn.device("native"):
            results = [s.run(None, dict(x=x))[0] for s in (session, again)]
            for result in (*results, dnn.linear(x, w, bias)):
                np.testing.assert_allclose(result, y, atol=1e-3)
        print(ISA)
    """
    assert python(code, ONEDNN_OPS_KERNELS="portable") == "portable"


@pytest.mark.parametrize("external", [True, False])
def test_an_unpickled_session_is_a_whole_one(tmp_path, external):
    path = save_model(tmp_path, external)
    original = InferenceSession(path, precision="bf16", keep_fp32=["product"])
    session = pickle.loads(pickle.dumps(original))
    path.unlink()
    assert (session.run(None, {"x": X})[0] == original.run(None, {"x": X})[0]).all()
    overridden = session.run(None, {"x": X, "w": np.zeros_like(W)})[0]
    assert (overridden.astype(BF16) == BIAS.astype(BF16)).all()
    report = audit(session, {"x": X})
    report.export(tmp_path / "mix.onnx")
    assert 0 < report.error < 0.02 and (tmp_path / "mix.onnx").stat().st_size > W.size


def test_a_live_session_holds_its_weights_once(tmp_path):
    data = pickle.dumps(InferenceSession(save_model(tmp_path)))
    tracemalloc.start()
    try:
        session = pickle.loads(data)
        pickle.dumps(session)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert W.nbytes <= held < 1.5 * W.nbytes


@pytest.mark.parametrize("name", ["m", "data"])
def test_a_changed_or_lost_file_is_noticed(tmp_path, name):
    session, file = InferenceSession(save_model(tmp_path)), tmp_path / name
    os.utime(file, (0, 0))
    with pytest.raises(ValueError, match=f"{name} has changed"):
        pickle.dumps(session)
    file.unlink()
    with pytest.raises(FileNotFoundError, match=str(file)):
        pickle.dumps(session)


def test_the_first_format_of_pickles_loads_and_a_later_one_is_refused(tmp_path):
    model = save_model(tmp_path).read_bytes()
    external = {("data", 0, W.nbytes): W.tobytes(), ("data", W.nbytes, 2048): BIAS.tobytes()}
    options = {"precision": "fp32", "keep_fp32": (), "device": None, "optimize": True}
    state = {"version": 1, "model": model, "external": external, **options}
    session = InferenceSession.__new__(InferenceSession)
    session.__setstate__(state)
    np.testing.assert_allclose(session.run(None, {"x": X})[0], Y, atol=1e-3)
    with pytest.raises(ValueError, match="format 2"):
        session.__setstate__({**state, "version": 2})
