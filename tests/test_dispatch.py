import asyncio
import gc
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import DEVICES, F32, HAS_ONEDNN, check, needs_onednn, normal, python

import onednn_ops as dnn

X = normal(8)
FORCED = [device for device in DEVICES if device != "auto"]
ACCELERATED = [device for device in FORCED if device != "numpy"]


def backend_now():
    with dnn.record() as calls:
        dnn.relu(X)
    return calls[0].backend


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.fixture
def restore_threads():
    count = dnn.get_num_threads()
    yield
    dnn.set_num_threads(count)


def test_devices_nest_and_unwind_after_an_exception():
    with dnn.device("native"):
        with pytest.raises(KeyError), dnn.device("numpy"):
            assert backend_now() == "numpy"
            raise KeyError
        assert backend_now() == "native"
    assert dnn.info()["device"] == "auto"


@pytest.mark.parametrize("name", ["gpu", "", "NUMPY", None])
def test_an_unknown_device_is_named(name):
    with pytest.raises(ValueError, match=repr(name)), dnn.device(name):
        pass


def test_each_thread_has_its_own_device_and_record():
    barrier = threading.Barrier(len(FORCED), timeout=60)

    def work(device):
        with dnn.device(device), dnn.record() as calls:
            barrier.wait()
            dnn.relu(X)
            barrier.wait()
        return [call.backend for call in calls]

    with ThreadPoolExecutor(len(FORCED)) as pool:
        assert list(pool.map(work, FORCED)) == [[device] for device in FORCED]


def test_a_new_thread_starts_on_the_default_device():
    with dnn.device("native"), dnn.record() as calls:
        assert in_new_thread(lambda: dnn.info()["device"]) == "auto"
        in_new_thread(lambda: dnn.relu(X))
    assert len(calls) == 0


def test_each_async_task_has_its_own_device_and_record():
    async def work(device):
        with dnn.device(device), dnn.record() as calls:
            for _ in range(3):
                await asyncio.sleep(0)
                dnn.relu(X)
        return [call.backend for call in calls]

    async def main():
        return await asyncio.gather(*map(work, FORCED))

    assert asyncio.run(main()) == [[device] * 3 for device in FORCED]


@pytest.mark.parametrize("name", FORCED)
def test_the_environment_sets_the_default_device_of_every_thread(name):
    code = """
        import threading, numpy as np, onednn_ops as dnn
        def show():
            with dnn.record() as calls:
                dnn.relu(np.ones(3, np.float32))
            print(calls[0].backend)
        show()
        threading.Thread(target=show).start()
    """
    assert python(code, ONEDNN_OPS_DEVICE=name).split() == [name, name]


def test_a_bad_default_device_is_named():
    with pytest.raises(AssertionError, match=r"Error: .*ONEDNN_OPS_DEVICE.*tpu"):
        python("import onednn_ops", ONEDNN_OPS_DEVICE="tpu")


@pytest.mark.parametrize("name", ACCELERATED)
@pytest.mark.parametrize(
    "x", [np.ones(3, "m8[s]"), np.ones(3, object), np.ones(0, F32)], ids=["time", "object", "empty"]
)
def test_a_refusal_falls_back_with_a_reason_or_raises_when_strict(name, x):
    for _ in range(2):  # the second round meets cached refusals
        with dnn.device(name), dnn.record() as calls:
            assert np.array_equal(dnn.add(x, x), x + x)
        assert calls[0].backend == "numpy"
        assert calls[0].reason
        out = np.zeros_like(x)
        with dnn.device(name, strict=True), pytest.raises(dnn.UnsupportedError, match=r"^add"):
            dnn.add(x, x, out=out)
        assert not out.any()


@needs_onednn
@pytest.mark.parametrize("kind", [np.float64, np.uint64])
def test_onednn_refuses_other_dtypes(kind):
    with dnn.device("onednn", strict=True), pytest.raises(dnn.UnsupportedError, match=r"^add"):
        dnn.add(np.ones(3, kind), np.ones(3, kind))


def test_strict_runs_what_is_supported(device):
    with dnn.device(device, strict=True):
        assert np.array_equal(dnn.relu(X), np.maximum(X, 0))
        assert backend_now() == ("numpy" if device == "auto" else device)


def test_strict_leaves_bad_input_its_own_error(device):
    with dnn.device(device, strict=True), pytest.raises(ValueError, match=r"^add") as caught:
        dnn.add(X, X[:3])
    assert not isinstance(caught.value, dnn.UnsupportedError)


def test_strict_ends_with_its_block():
    with dnn.device("native", strict=True):
        with dnn.device("native"):
            assert dnn.relu(np.ones(1, object)) == 1
        with pytest.raises(dnn.UnsupportedError):
            dnn.relu(np.ones(1, object))


def test_an_arbitrary_exception_is_not_a_reason_to_fall_back(device):
    class Broken:
        def __array__(self, dtype=None, copy=None):
            raise ZeroDivisionError

    with dnn.device(device), pytest.raises(ZeroDivisionError):
        dnn.relu(Broken())


def test_auto_sends_tiny_inputs_to_numpy_and_accelerates_large_ones(dtype):
    large = normal((4, 16, 128, 128), dtype)
    with dnn.record() as calls:
        dnn.add(X, X)
        dnn.gelu(large)
        dnn.softmax(large)
        dnn.nchw_to_nhwc(large)
    assert [call.backend == "numpy" for call in calls] == [True, False, False, False]


def test_a_record_lists_the_calls_of_its_block_in_order(device):
    with dnn.device(device):
        with dnn.record() as calls:
            dnn.sum(dnn.softmax(dnn.linear(X, normal((8, 4)), activation="relu")))
        dnn.relu(X)
    assert [call.op for call in calls] == ["linear", "softmax", "sum"]
    for call in calls:
        assert call.backend == device or device == "auto"
        assert isinstance(call.kernel, str)
        assert call.kernel or call.backend == "numpy"
        assert isinstance(call.seconds, float)
        assert call.seconds >= 0


def test_an_outer_record_carries_on_after_an_inner_one():
    with dnn.record() as outer:
        dnn.relu(X)
        with dnn.record() as inner:
            dnn.exp(X)
        dnn.tanh(X)
    assert [call.op for call in inner] == ["exp"]
    assert (outer[0].op, outer[-1].op) == ("relu", "tanh")


@needs_onednn
def test_the_onednn_device_runs_the_primitive_it_reports():
    """oneDNN's own trace is the witness."""
    code = """
        import numpy as np, onednn_ops as dnn
        x = np.ones((8, 24), np.float32)
        with dnn.device("onednn"), dnn.record() as calls:
            dnn.transpose(x, (1, 0)), dnn.tanh(x), dnn.add(x, x), dnn.matmul(x, x.T)
            dnn.softmax(x), dnn.layer_norm(x), dnn.sum(x, axis=1)
        print("\\nkernels", *(call.kernel for call in calls), sep="|")
    """
    lines = python(code, ONEDNN_VERBOSE=1).splitlines()
    kernels = next(line for line in lines if line.startswith("kernels|")).split("|")[1:]
    kinds = [
        "reorder",
        "eltwise",
        "binary",
        "matmul",
        "softmax",
        "layer_normalization",
        "reduction",
    ]
    for kind, kernel in zip(kinds, kernels, strict=True):
        assert any(f"exec,cpu,{kind},{kernel}," in line for line in lines), (kind, kernel, lines)


def test_info_describes_this_process():
    with dnn.device("native"):
        info = dnn.info()
    assert json.loads(json.dumps(info)).keys() == {
        *("version", "onednn", "onednn_error", "cpu", "cpu_features"),
        *("kernels", "threads", "native_bf16", "device"),
    }
    assert info["device"] == "native"
    assert info["threads"] == dnn.get_num_threads() >= 1
    assert info["kernels"] in ("avx2", "portable")
    assert isinstance(info["native_bf16"], bool)
    if HAS_ONEDNN:
        assert info["onednn"].keys() == {"version", "path", "isa"}
        assert info["onednn"]["version"].startswith("3.")
        assert info["onednn_error"] is None


@pytest.mark.usefixtures("restore_threads")
def test_the_thread_count_holds_for_every_thread():
    with ThreadPoolExecutor(1) as older:
        older.submit(dnn.get_num_threads).result()
        for count in (1, 2):
            in_new_thread(lambda count=count: dnn.set_num_threads(count))
            assert dnn.get_num_threads() == dnn.info()["threads"] == count
            assert older.submit(dnn.get_num_threads).result() == count
            assert in_new_thread(dnn.get_num_threads) == count


@pytest.mark.usefixtures("restore_threads")
def test_answers_stay_right_when_the_thread_count_changes(device, dtype):
    x = normal((301, 301), dtype)
    for count in (1, 4, 2, 3):
        dnn.set_num_threads(count)
        check(device, "matmul", x, x)
        for name in ("gelu", "softmax", "layer_norm", "sum"):
            check(device, name, x)


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize(
    ("count", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError), ("2", TypeError)]
)
def test_a_bad_thread_count_changes_nothing(count, error):
    before = dnn.get_num_threads()
    with pytest.raises(error, match=r"^set_num_threads"):
        dnn.set_num_threads(count)
    assert dnn.get_num_threads() == before


@pytest.mark.parametrize("transform", [dnn.jit, dnn.grad], ids=["jit", "grad"])
def test_arrays_are_freed_without_the_collector(transform):
    f, x = transform(lambda tree: (tree["x"] * 2).sum() * 1), np.ones(100, np.float32)
    f({"x": x.copy()})
    gc.disable()
    try:
        f({"x": x})
        watched = weakref.ref(x)
        del x
        assert watched() is None
    finally:
        gc.enable()
