"""Threads, forks, OpenMP settings, PyTorch and memory, each in an interpreter of its own."""

import importlib.util
import os
import sys

import pytest
from support import DEVICES, needs_onednn, python

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# `work` runs each kind of kernel at a size that is split between threads. Its answers depend on
# `k`, so neither stale memory nor another thread's result can pass.
WORK = f"""
    import numpy as np, onednn_ops as dnn

    def work(k, side=512):
        ramp = (np.arange(side * side).reshape(side, side) + k) % 7 - 3.0
        exps = np.exp(ramp)
        expected = [side * k, side * k, np.maximum(ramp, 0), ramp + k, ramp.T, ramp.sum(1)]
        for device in {DEVICES[:-1]}:
            for dtype, rtol in [(np.float32, 1e-5), (dnn.bfloat16, 2**-8)]:
                x, full = ramp.astype(dtype), np.full((side, side), k, dtype)
                ones = np.ones_like(x)
                with dnn.device(device), dnn.record() as calls:
                    results = [
                        dnn.matmul(full, ones), dnn.linear(full[:8], dnn.pack(ones)), dnn.relu(x),
                        dnn.add(x, full), dnn.transpose(x, (1, 0)), dnn.sum(x, axis=1),
                    ]
                    softmax = dnn.softmax(x).astype(float)
                assert device == "auto" or {{call.backend for call in calls}} == {{device}}, calls
                for i, (result, right) in enumerate(zip(results, expected)):
                    assert (result.astype(float) == right).all(), (device, dtype, i)
                error = np.abs(softmax * exps.sum(1, keepdims=True) / exps - 1).max()
                assert error <= rtol, (device, dtype, error)
        return k
"""
MEMORY = """
    import numpy as np, onednn_ops as dnn

    def status(field):
        with open("/proc/self/status") as lines:
            return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))
"""


def test_eight_threads_at_once():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        work(1, 64)  # so that threads also use primitives that they did not create
        with ThreadPoolExecutor(8) as pool:
            for side, rounds in [(64, 8), (256, 2)]:
                print(sum(pool.map(lambda k: work(k, side), list(range(1, 9)) * rounds)))
    """
    assert python(WORK, code).split() == ["288", "72"]


def test_threads_share_packed_weights(device):
    code = f"""
        import numpy as np, onednn_ops as dnn
        from concurrent.futures import ThreadPoolExecutor
        packed = dnn.pack(np.ones((256, 256), np.float32))
        def right(k):
            with dnn.device("{device}"):
                y = dnn.matmul(np.full((1 + k % 12, 256), k, np.float32), packed)
            return int((y == 256 * k).all())
        with ThreadPoolExecutor(8) as pool:
            print(sum(pool.map(right, range(400))))
    """
    assert python(code) == "400"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("busy", [False, True], ids=["idle", "another thread at work"])
def test_a_forked_child_and_its_parent_carry_on(busy):
    code = f"""
        import os, signal, threading
        dnn.set_num_threads(2)
        work(1)
        done = threading.Event()
        def keep_busy():
            while {busy} and not done.is_set():
                with dnn.device("{DEVICES[1]}"):
                    dnn.gelu(np.ones(100_000, np.float32))
        threading.Thread(target=keep_busy).start()
        child = os.fork()
        if child == 0:
            signal.alarm(40)  # a hung child must not outlive the test
            work(2), work(3, 320)
            os._exit(0)
        done.set()
        print(os.waitpid(child, 0)[1], work(4))
    """
    assert python(WORK, code) == "0 4"


@pytest.mark.parametrize(
    "env",
    [
        {"OMP_THREAD_LIMIT": 1},
        {"OMP_THREAD_LIMIT": 2, "OMP_NUM_THREADS": 4},
        {"OMP_DYNAMIC": "true", "OMP_NUM_THREADS": 4},
    ],
    ids=str,
)
def test_openmp_settings_leave_nothing_unwritten(env):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        print(work(1))
        dnn.set_num_threads(5)
        print(work(2), ThreadPoolExecutor(1).submit(work, 3).result())
    """
    assert python(WORK, code, **env).split() == ["1", "2", "3"]


@linux_only
def test_one_thread_means_no_workers_for_any_caller():
    code = """
        import os
        from concurrent.futures import ThreadPoolExecutor
        def workers_started():
            before = set(os.listdir("/proc/self/task"))  # an old thread may yet leave
            work(1)
            return len(set(os.listdir("/proc/self/task")) - before)
        for count in (1, 2):
            dnn.set_num_threads(count)
            with ThreadPoolExecutor(1) as pool:
                print(pool.submit(workers_started).result())
    """
    assert python(WORK, code, OPENBLAS_NUM_THREADS=1).split() == ["0", "1"]


def test_omp_num_threads_sets_the_default_count():
    assert (
        python("import onednn_ops; print(onednn_ops.get_num_threads())", OMP_NUM_THREADS=1) == "1"
    )


@needs_onednn
def test_onednns_default_math_mode_does_not_narrow_fp32():
    code = """
        import numpy as np, onednn_ops as dnn
        x = np.full((64, 64), 1 + 2**-20, np.float32)
        with dnn.device("onednn", strict=True):
            print((dnn.matmul(x, np.eye(64, dtype=np.float32)) == x).all())
    """
    assert python(code, ONEDNN_DEFAULT_FPMATH_MODE="BF16") == "True"


def test_two_runs_give_the_same_bits():
    code = """
        import hashlib, numpy as np, onednn_ops as dnn
        x = np.random.default_rng(0).standard_normal((700, 700), np.float32)
        results = dnn.sum(x), dnn.gelu(x), dnn.layer_norm(x), dnn.linear(x[:8], dnn.pack(x))
        print(hashlib.sha256(b"".join(result.tobytes() for result in results)).hexdigest())
    """
    assert python(code) == python(code)


@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="PyTorch is not installed")
@pytest.mark.parametrize("first", ["import torch", ""], ids=["torch first", "torch second"])
def test_beside_pytorch(first):
    code = """
        work(1)
        import torch
        count = dnn.get_num_threads()
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert (torch.ones(300, 300) @ torch.ones(300, 300)).relu().eq(300).all()
            print(work(threads))
            assert dnn.get_num_threads() == count
    """
    assert python(first, WORK, code).split() == ["1", "3"]


@linux_only
@pytest.mark.slow
def test_memory_levels_off_across_20000_shapes():
    code = f"""
        data = np.ones(256 * 256, np.float32)
        w = data.reshape(256, 256)
        ops = [
            dnn.relu, dnn.softmax, dnn.layer_norm, lambda x: dnn.add(x, x),
            lambda x: dnn.sum(x, axis=1), lambda x: dnn.transpose(x, (1, 0)),
            lambda x: dnn.matmul(x, w[: x.shape[1], :24]),
        ]
        with dnn.device("{DEVICES[1]}", strict=True):
            for i in range(20_000):
                rows, columns = 2 + i // 200, 2 + i % 200
                ops[i % len(ops)](data[: rows * columns].reshape(rows, columns))
                if i in (0, 14_999, 19_999):
                    print(status("VmRSS") / 1e6)
    """
    start, late, end = map(float, python(MEMORY, code).split())
    assert end - start < 150
    assert end - late < 15


@linux_only
@pytest.mark.parametrize("device", DEVICES[:-1])
@pytest.mark.parametrize(
    "call", ["gelu(x)", "add(x, y)", "sum(x)", "softmax(x)", "layer_norm(x)", "matmul(x[:8], y)"]
)
def test_bf16_needs_little_more_than_its_inputs_and_output(device, call):
    code = f"""
        def measure(side):
            x = np.full((side, side), 1, dnn.bfloat16)
            y = x.copy()
            before = status("VmRSS")
            result = dnn.{call}
            inputs = sum(a.nbytes for a in [{call[call.index("(") + 1 : -1]}])
            return (inputs + status("VmHWM") - before) / (inputs + result.nbytes)
        with dnn.device("{device}"):
            measure(256)
            print(measure(4096))
    """
    assert float(python(MEMORY, code)) <= 2.5


@linux_only
def test_running_out_of_memory_is_a_memory_error(device):
    code = f"""
        import resource
        def calls(x):
            yield from (lambda f=f: f(x) for f in (dnn.relu, dnn.softmax, dnn.layer_norm, dnn.pack))
            yield lambda: dnn.add(x[:, :1], x[:1])
            yield lambda: dnn.matmul(x[:, :2], x[:2])
            yield lambda: dnn.transpose(x, (1, 0))
            yield lambda: dnn.astype(x, np.float32)
        with dnn.device("{device}"):
            large = [np.zeros((8192, 8192), dtype) for dtype in (np.float32, dnn.bfloat16)]
            for call in calls(np.ones((512, 512), np.float32)):
                call()
            limits = resource.getrlimit(resource.RLIMIT_AS)
            resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + 2**26, limits[1]))
            for call in [call for x in large for call in calls(x)]:
                try:
                    call()
                except MemoryError:
                    print("MemoryError")
            resource.setrlimit(resource.RLIMIT_AS, limits)
            print(dnn.sum(dnn.relu(np.ones(100_000, np.float32))))
    """
    assert python(MEMORY, code).split() == ["MemoryError"] * 16 + ["100000.0"]
