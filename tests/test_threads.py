"""Threads belong to the call: their count, their number, their arithmetic, and stopping them."""

import importlib.util
import sys

import pytest
from support import DEVICES, HAS_ONEDNN, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
THREADED = [device for device in DEVICES if device in ("onednn", "native")]

START = """
    import os, pickle, threading, time, numpy as np, onnx, onnx.parser, onednn_ops as dnn
    from onednn_ops.onnx import InferenceSession, RunOptions, SessionOptions

    def threads():
        return len(os.listdir("/proc/self/task"))

    def session(body, count=0, side=512, **settings):
        model = onnx.parser.parse_model(
            '<ir_version: 9, opset_import: ["": 18]>'
            f"g (float[{side}, {side}] x0) => (float[{side}, {side}] y) {{ {body} }}"
        )
        w = np.eye(side, dtype=np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
        options = SessionOptions(intra_op_num_threads=count)
        return InferenceSession(model.SerializeToString(), options, **settings)

    LAYER = "v = Mul(w, w) y = MatMul(x0, v)"  # one step runs as it loads
    x = np.arange(512 * 512, dtype=np.float32).reshape(512, 512) % 251
"""


def run(code, **env):
    return python(START, code, OPENBLAS_NUM_THREADS=1, **env).split()


@pytest.mark.parametrize("device", THREADED)
def test_a_sessions_count_is_its_own(device):
    code = f"""
        dnn.set_num_threads(3)
        before = threads()
        for count in (1, 0, 5):
            made = pickle.loads(pickle.dumps(session(LAYER, count, device="{device}")))
            assert (made.run(None, {{"x0": x}})[0] == x).all()
            assert {{step.backend for step in made.explain()}} == {{"{device}"}}
            time.sleep(0.05)  # for the threads that tried the room to go
            print(threads() - before + 1, dnn.get_num_threads())
    """
    assert run(code) == ["1", "3", "3", "3", "5", "3"]


@pytest.mark.parametrize("device", THREADED)
def test_many_callers_share_few_threads_and_get_the_same_bits(device):
    code = f"""
        dnn.set_num_threads(8)
        a = np.random.default_rng(0).standard_normal((256, 256), np.float32)
        def work():
            with dnn.device("{device}", strict=True):
                return b"".join(y.tobytes() for y in (dnn.matmul(a, a), dnn.gelu(a), dnn.sum(a)))
        before, expected, results = threads(), work(), []
        meeting = threading.Barrier(33)
        def caller():
            meeting.wait()
            results.extend(work() for _ in range(5))
            meeting.wait(), meeting.wait()
        for _ in range(32):
            threading.Thread(target=caller).start()
        meeting.wait(), meeting.wait()
        time.sleep(0.05)
        print(threads() - before - 32, results.count(expected))
        meeting.wait()
    """
    ours, same = map(int, run(code, OMP_NUM_THREADS=8))
    assert ours <= 2 * 7 + 2 * 8  # two callers' workers, and two teams with their leaders
    assert same == 160


def test_a_child_forked_by_a_caller_with_no_seat_has_teams_of_its_own():
    code = f"""
        import signal
        dnn.set_num_threads(2)
        layer = session(LAYER, device="{THREADED[0]}")
        def call(depth):
            assert (layer.run(None, {{"x0": x}})[0] == x).all()
            if depth:
                (inner := threading.Thread(target=call, args=[depth - 1])).start()
                return inner.join()
            if not (child := os.fork()):
                signal.alarm(30)
                os._exit(int((layer.run(None, {{"x0": x}})[0] != x).any()))
            print(os.waitpid(child, 0)[1], (layer.run(None, {{"x0": x}})[0] == x).all())
        call(3)
    """
    assert run(code, PYTHONWARNINGS="ignore") == ["0", "True"]


@pytest.mark.parametrize("stack", ["8M", "256M"])
def test_no_room_for_a_thread_is_one_thread_or_an_error(stack):
    code = f"""
        import resource, warnings
        def matmul(device):
            with dnn.device(device, strict=True), warnings.catch_warnings(record=True) as said:
                try:
                    assert (dnn.matmul(x, np.eye(512, dtype=np.float32)) == x).all()
                except MemoryError as error:
                    return "refused" if "start oneDNN's 32 threads" in str(error) else error
            return "warned" if said else "silent"
        dnn.set_num_threads(1)
        print(*map(matmul, {THREADED}))
        dnn.set_num_threads(32)
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        limits = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (size + {stack[:-1]} * (12 << 20), limits[1]))
        print(*map(matmul, {THREADED}))
        resource.setrlimit(resource.RLIMIT_AS, limits)
        print(*map(matmul, {THREADED}))
    """
    usual = ["silent"] * len(THREADED)
    assert run(code, OMP_STACKSIZE=stack) == [*usual, *["refused"] * HAS_ONEDNN, "warned", *usual]


@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="PyTorch sets the mode")
def test_workers_take_the_callers_floating_point_mode_and_keep_their_own():
    code = f"""
        import torch
        dnn.set_num_threads(2), torch.set_num_threads(2)
        small, factor = np.full(4_000_000, 1e-30, np.float32), np.full(1, 1e-10, np.float32)
        def share_of_zeros(y):
            return float((np.asarray(y).view(np.int32) == 0).mean())
        def check(depth):
            for device in {THREADED}:
                for flush in (False, True, False):
                    torch.set_flush_denormal(flush)
                    with dnn.device(device, strict=True):
                        print(share_of_zeros(dnn.multiply(small, factor)) == flush)
            if depth:  # the third caller's work is done by a leader
                (inner := threading.Thread(target=check, args=[depth - 1])).start()
                inner.join()
        check(2)
        for device in {THREADED}:
            torch.set_flush_denormal(True)
            with dnn.device(device, strict=True):
                dnn.multiply(small, factor)
            torch.set_flush_denormal(False)
            print(share_of_zeros(torch.from_numpy(small) * 1e-10) == 0)
    """
    assert run(code) == ["True"] * 10 * len(THREADED)


LONG = """
    import signal
    chain = " ".join(f"x{i + 1} = MatMul(x{i}, w)" for i in range(STEPS))
    long = session(f"{chain} y = Identity(x{STEPS})", COUNT, side=SIDE, device=DEVICE)
    feeds = {"x0": np.arange(SIDE * SIDE, dtype=np.float32).reshape(SIDE, SIDE)}
"""


def long_run(code, device, count, side, steps):
    return run(
        f"\n    DEVICE, COUNT, SIDE, STEPS = {device!r}, {count}, {side}, {steps}{LONG}{code}"
    )


@pytest.mark.parametrize("device, count", [("native", 1), (THREADED[0], 2), ("native", 2)])
def test_a_long_run_stops_between_steps(device, count):
    code = """
    def interrupt(*_):
        raise KeyboardInterrupt
    def terminate(*_):
        options.terminate = True
    options = RunOptions()
    for stop in (terminate, interrupt):
        options.terminate = False
        signal.signal(signal.SIGVTALRM, stop)
        signal.setitimer(signal.ITIMER_VIRTUAL, 1.5 if stop is terminate else 0.3)
        began = time.process_time()
        try:
            long.run(None, feeds, options)
        except (KeyboardInterrupt, RuntimeError) as error:
            print(type(error).__name__, time.process_time() - began < 6)
    """
    # Ten million million operations, counted in CPU time, which other processes do not stretch.
    said = long_run(code, device, count, side=1600, steps=1200)
    assert said == ["RuntimeError", "True", "KeyboardInterrupt", "True"]


@pytest.mark.parametrize("device", THREADED)
def test_a_run_carries_on_after_a_handler_that_calls_it_too(device):
    code = """
    def again(*_):
        print((long.run(None, feeds)[0] == feeds["x0"]).all())
    long.run(None, feeds)
    signal.signal(signal.SIGALRM, again)
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    print((long.run(None, feeds)[0] == feeds["x0"]).all())
    """
    assert long_run(code, device, 2, side=512, steps=200) == ["True", "True"]
