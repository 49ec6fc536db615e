"""A model is planned once, for all sizes; and what its plans hold is bounded and let go."""

import gc
import os
import random
import threading
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
from building import assert_agrees, assert_near, floats, model
from generators import sized_models
from onnx.reference import ReferenceEvaluator
from support import assert_same_bits

from onednn_ops.bench import models
from onednn_ops.compiler import stage
from onednn_ops.onnx import InferenceSession


@pytest.fixture
def plans(monkeypatch):
    """Counts those that are made."""
    made, planned = [], stage.Planned
    monkeypatch.setattr(stage, "Planned", lambda *args: made.append(1) or planned(*args))
    return made


@contextmanager
def traced_memory():
    """Gives the bytes that are allocated now, with the collector off."""
    gc.collect()
    gc.disable()
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("seed", range(int(os.environ.get("ONEDNN_OPS_SIZED_MODELS", 40))))
def test_any_order_of_sizes_gives_a_fresh_sessions_bits(seed):
    made = sized_models.sized_model(seed)
    precision = ("fp32", "fp32", "bf16")[seed % 3]
    session, theirs = InferenceSession(made, precision=precision), ReferenceEvaluator(made)
    plain = InferenceSession(made, device="numpy")
    cases = [sized_models.feeds(100 * seed + i, smallest=i % 3) for i in range(12)]
    fresh = [InferenceSession(made, precision=precision).run(None, feeds) for feeds in cases]
    for i in random.Random(seed).sample([*range(len(cases))] * 2, 2 * len(cases)):
        for actual, expected in zip(session.run(None, cases[i]), fresh[i], strict=True):
            assert_same_bits(actual, expected)
    for feeds, results in zip(cases, fresh, strict=True) if precision == "fp32" else ():
        # onnx.reference fails on some empty arrays.
        oracle = theirs if min(x.size for x in (*feeds.values(), *results)) else plain
        for actual, expected in zip(results, oracle.run(None, feeds), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4, strict=True)


def test_sizes_that_were_equal_by_chance_may_differ_later(plans):
    made = model(
        """g (float[A, B] x, float[C, D] w) => (float[?, ?] y, float[?, ?] z) {
        y = MatMul(x, w)  t = Transpose(y)  z = Softmax(t) }"""
    )
    shapes = [(4, 4, 4), (3, 5, 7), (9, 2, 9), (2, 30, 6)]
    assert_agrees(made, *({"x": floats(m, k), "w": floats(k, n)} for m, k, n in shapes))
    assert len(plans) == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_sums_and_products_of_any_length_share_a_plan(plans, axis):
    made = model(
        f"""g (float[N, M] x) => (float[?, ?] mean, float[N, N] square) {{
        mean = ReduceMean<axes = [{axis}]>(x)  t = Transpose(x)  square = MatMul(x, t) }}"""
    )
    shapes = (5, 7), (128, 129), (129, 4097), (700, 30)
    assert_agrees(made, *({"x": floats(*shape) + 1} for shape in shapes))
    assert len(plans) == 1


def test_minilm_is_one_plan_and_one_call(plans):
    path = models.path("minilm")
    session = assert_agrees(path, *(models.feeds("minilm", 1, n) for n in (12, 2, 64, 33)))
    assert len(plans) == 1
    assert {step.backend for step in session.explain()} <= {"native", "onednn"}


def test_what_follows_a_size_from_values_is_planned_once(plans):
    made = model(
        """g (float[N] durations) => (float[M] y) {
        whole = Ceil(durations)  total = ReduceSum<keepdims = 0>(whole)  n = Cast<to = 7>(total)
        frames = Range(zero, n, one)  t = Cast<to = 1>(frames)  y = Sqrt(t) }""",
        zero=np.array(0),
        one=np.array(1),
    )
    session = assert_agrees(made, *({"durations": abs(floats(n))} for n in range(3, 20)))
    assert len(plans) == 2
    assert "python" not in {step.kernel for step in session.explain()}


def test_a_bad_index_names_its_node_and_leaves_the_session_whole():
    made = model(
        "g (int64[N] ids) => (float[N, 4] y) { y = Gather(table, ids) }", table=floats(5, 4)
    )
    session = InferenceSession(made)
    with pytest.raises(IndexError, match=r"node 'Gather_y'.* index -6 .* size 5"):
        session.run(None, {"ids": [0, -6, 2]})
    assert_near(session.run(None, {"ids": [4, -5]}), [floats(5, 4)[[4, 0]]], 0)


def test_a_causal_mask_is_not_kept_for_each_length(plans):
    made = model(
        """g (float[N] x) => (float[N] y) {
        n = Shape(x)  both = Concat<axis = 0>(n, n)
        ones = ConstantOfShape<value = float[1] {1}>(both)
        mask = Trilu<upper = 0>(ones)  y = MatMul(mask, x) }"""
    )
    session = InferenceSession(made)
    memory = []
    with traced_memory() as allocated:
        for n in range(1880, 1920):
            (y,) = session.run(None, {"x": np.ones(n, np.float32)})
            np.testing.assert_array_equal(y, np.arange(1, n + 1))
            memory.append(allocated())
    assert memory[-1] < memory[0] + (1 << 20)
    assert len(plans) == 1


def test_plans_for_single_sizes_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(stage, "KEPT_BYTES", 1 << 20)
    recurrent = model(
        """g (float[T, 1, 4] x) => (float[1, 1, 4] y) { , y = RNN<hidden_size = 4>(x, w, w) }""",
        w=floats(1, 4, 4),
    )
    session = assert_agrees(recurrent, *({"x": floats(n, 1, 4)} for n in range(2, 40)))
    assert sum(each.nbytes for each in session._latest._junctions._homes) <= 1 << 20


@pytest.mark.parametrize(("precision", "share"), [("fp32", 1), ("bf16-weights", 0.5)])
def test_weights_are_held_once_and_go_with_the_session(precision, share, tmp_path):
    w = floats(1024, 1024)
    made = model(
        """g (float[N, 1024] x, bool c) => (float[N, 1024] y) { a = MatMul(x, w)  y = If(c) <
        then_branch = t () => (float[N, 1024] p) { p = MatMul(a, v) },
        else_branch = e () => (float[N, 1024] q) { q = Neg(a) }> }""",
        w=w,
        v=w + 1,
    )
    (path := tmp_path / "model.onnx").write_bytes(made.SerializeToString())
    feeds = {"x": floats(3, 1024), "c": np.array(True)}
    InferenceSession(path, precision=precision).run(None, feeds)
    with traced_memory() as allocated:
        session = InferenceSession(path, precision=precision, device="native")
        session.run(None, feeds)
        assert 2 * share * w.nbytes <= allocated() < 2.2 * share * w.nbytes
        del session
        assert allocated() < 0.1 * w.nbytes


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_while_a_thread_plans_collects_garbage(monkeypatch):
    session = InferenceSession(model("g (float[N] x) => (float[N] y) { y = Abs(x) }"))
    planning, forked, planned, parent = (
        threading.Event(),
        threading.Event(),
        stage.Planned,
        os.getpid(),
    )

    def slowly(*args):
        planning.set()
        assert os.getpid() != parent or forked.wait(60)
        return planned(*args)

    monkeypatch.setattr(stage, "Planned", slowly)
    feeds = {"x": np.float32([-1, 2])}
    thread = threading.Thread(target=session.run, args=(None, feeds))
    thread.start()
    assert planning.wait(60)
    if not (child := os.fork()):
        try:
            os._exit(0 if gc.isenabled() and session.run(None, feeds)[0].tolist() == [1, 2] else 1)
        finally:
            os._exit(2)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


GROWING = """g (int64 n, float[1, 4] x) => (float[?, 4] y) {
    y = Loop(n, "", x) <body = b (int64 i, bool c, float[?, 4] s) => (bool d, float[?, 4] t) {
        d = Identity(c)  k = Cast<to = 1>(i)  row = Mul(x, k)  t = Concat<axis = 0>(s, row) }> }"""


def test_a_loop_whose_state_grows_is_not_planned_on_each_trip(plans):
    session = assert_agrees(model(GROWING), {"n": np.array(500), "x": floats(1, 4)})
    assert len(plans) <= 4
    steps = [(step.op, step.kernel.partition(":")[0]) for step in session.explain()]
    assert steps == [("Loop", "loop"), ("astype+multiply", "map"), ("concatenate", "copy")]


def test_explain_looks_inside_the_branch_that_ran():
    made = model(
        """g (float[N, 4] x, bool c) => (float[N, 4] y) { z = If(c) <
        then_branch = t () => (float[N, 4] p) { p = MatMul(x, w) },
        else_branch = e () => (float[N, 4] q) { q = Softmax(x) }>  y = Abs(z) }""",
        w=floats(4, 4),
    )
    session = InferenceSession(made)
    for rows, condition, inner in (3, True, "matmul"), (5, False, "softmax"), (7, True, "matmul"):
        session.run(None, feeds := {"x": floats(rows, 4), "c": np.array(condition)})
        timed = session.explain(feeds)
        for steps in timed, session.explain():
            assert [step.op for step in steps] == ["If", inner, "abs"]
            assert steps[1].shape == (rows, 4) and "inside 'If_z'" in steps[1].reason
            assert steps.planning_seconds > 0 and "Planning took" in steps
        assert all(step.seconds > 0 for step in timed[1:])


def test_a_training_dropout_of_a_constant_draws_on_each_run():
    made = model(
        "g (float[200] x) => (float[200] y) { d = Dropout(ones, half, yes)  y = Add(x, d) }",
        ones=np.ones(200, np.float32),
        half=np.array(0.5, np.float32),
        yes=np.array(True),
    )
    session, feeds = InferenceSession(made), {"x": np.zeros(200, np.float32)}
    first, second = (session.run(None, feeds)[0] for _ in range(2))
    assert {*first} == {*second} == {0, 2} and (first != second).any()


def test_channels_stay_last_through_an_upsampling():
    made = model(
        """g (float[1, 16, H, W] x) => (float[1, 16, P, Q] y) {
        coarse = Conv(x, w)  fine = Resize(coarse, , twice)  y = Conv(fine, w) }""",
        w=floats(16, 16, 1, 1),
        twice=np.float32([1, 1, 2, 2]),
    )
    session, feeds = InferenceSession(made, device="native"), {"x": floats(1, 16, 5, 7)}
    assert_near(session.run(None, feeds)[0], ReferenceEvaluator(made).run(None, feeds)[0])
    last = [step for step in session.explain(feeds) if step.op == "conv"][-1]
    assert last.backend == "native" and last.kernel.startswith("conv")


def test_a_length_is_not_rounded_on_its_way_to_a_size():
    made = model(
        """g (float[N] x, int64[1] n, bool c) => (float[M] y) { y = If(c) <
        then_branch = t () => (float[M] p) {
            real = Cast<to = 1>(n)  twice = Add(real, real)  size = Cast<to = 7>(twice)
            p = Resize(x, , , size) },
        else_branch = e () => (float[M] q) { q = Neg(x) }> }"""
    )
    feeds = {"x": floats(301), "n": np.array([301]), "c": np.array(True)}
    assert InferenceSession(made, precision="bf16").run(None, feeds)[0].shape == (602,)


@pytest.mark.parametrize("precision", ["bf16", "bf16-weights"])
@pytest.mark.parametrize("product", ["Mul", "MatMul"])
def test_the_angles_of_positions_are_not_rounded(precision, product):
    frequencies = (1e4 ** -np.linspace(0, 1, 32, endpoint=False)).astype(np.float32)[None]
    made = model(
        f"""g (int64[N, 1] positions) => (float[N, 32] y) {{
        real = Cast<to = 1>(positions)  angles = {product}(real, frequencies)
        c = Cos(angles)  y = Neg(c) }}""",
        frequencies=frequencies,
    )
    positions = np.arange(2048)[:, None]
    (y,) = InferenceSession(made, precision=precision).run(None, {"positions": positions})
    assert np.abs(y + np.cos(positions * frequencies)).max() < 0.02
