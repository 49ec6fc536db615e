"""Branches, loops, functions and shapes that depend on data."""

import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from building import assert_agrees, assert_near, floats, model

from onednn_ops.onnx import InferenceSession

DOUBLING = """g (int64 n, float[2] x) => (float[2] y, float[?, 2] all) {
    y, all = Loop(n, "", x) <body = b (int64 i, bool c, float[2] s)
            => (bool d, float[2] t, float[2] u) {
        d = Identity(c)  t = Add(s, s)  u = Identity(t)
    }>
}"""


@pytest.mark.parametrize("trips", [0, 1, 3])
def test_loop_with_no_condition(trips, device):
    x = np.float32([1, 3])
    results = InferenceSession(model(DOUBLING), device=device).run(None, {"n": trips, "x": x})
    rows = np.float32([x * 2 ** (i + 1) for i in range(trips)]).reshape(trips, 2)
    assert_near(results, [x * 2**trips, rows], 0)
    assert not np.shares_memory(results[0], x)


def test_a_branch_in_a_loop_whose_state_grows():
    made = model(
        """g (float[N] x, float limit) => (float[M] y) {
        go = Constant <value = bool {1}> ()
        y = Loop("", go, x) <body = b (int64 i, bool c, float[K] s) => (bool d, float[L] t) {
            total = ReduceL1 <keepdims = 0> (s)
            d = Less(total, limit)
            t = If(d) <then_branch = a () => (float[P] r) { r = Concat <axis = 0> (s, x) },
                       else_branch = e () => (float[Q] q) { q = Neg(s) }>
        }>
    }"""
    )
    feeds = [{"x": floats(n), "limit": np.array(20, np.float32)} for n in (2, 5, 90)]
    assert_agrees(made, *feeds)


def test_scan_backwards_with_a_captured_weight():
    made = model(
        """g (float[1, 4] h, float[T, 1, 4] x) => (float[1, 4] y, float[1, T, 4] all) {
        y, all = Scan <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [1],
            body = b (float[1, 4] s, float[1, 4] row) => (float[1, 4] t, float[1, 4] u) {
                p = MatMul(s, w)  q = Add(p, row)  t = Tanh(q)  u = Neg(t)
            }> (h, x)
    }""",
        w=floats(4, 4),
    )
    assert_agrees(made, *({"h": floats(1, 4), "x": floats(n, 1, 4)} for n in (1, 6)))


def test_shapes_that_depend_on_data():
    made = model(
        """g (float[N] x) => (float[M] y, int64[2] size) {
        r = Relu(x)  at = NonZero(r)  size = Shape(at)  flat = Reshape(at, any)
        picked = Gather(x, flat)  y = Sqrt(picked)
    }""",
        any=np.array([-1]),
    )
    assert_agrees(made, *({"x": x} for x in (floats(9), -floats(9), -np.abs(floats(9)))))


def test_functions_with_attributes():
    made = model(
        """g (float[N] x) => (float[N] y) {
            a = local.Twice <slope = 0.5> (x)  y = local.Twice <slope = 3.0> (a)
        }
        <domain: "local", opset_import: ["": 17, "local": 1]>
        Twice <slope> (x) => (y) { a = local.Once <k: float = @slope> (x)  y = Add(a, a) }
        <domain: "local", opset_import: ["": 17]>
        Once <k> (x) => (y) { y = LeakyRelu <alpha: float = @k> (x) }"""
    )
    assert_agrees(made, {"x": floats(50)})


def test_ctrl_c_stops_an_endless_loop(tmp_path):
    endless = """g (float[2] x) => (float[2] y) {
        y = Loop("", "", x) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t) {
            d = Identity(c)  t = Neg(s)
        }>
    }"""
    onnx.save(model(endless), tmp_path / "endless.onnx")
    code = """if True:
        import signal
        from onednn_ops.onnx import InferenceSession
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have it ignored
        session = InferenceSession("endless.onnx")
        print(flush=True)
        session.run(None, {"x": [1.0, 2.0]})
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, text=True, **pipes) as child:
        try:
            child.stdout.readline()
            time.sleep(0.3)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[1].endswith("KeyboardInterrupt\n")
        finally:
            child.kill()
