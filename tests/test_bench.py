"""The benchmark: its rows, limits, verdicts, processes and page."""

import json
import os
import runpy
import signal
import subprocess
import sys
import time
import timeit
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import onednn_ops as dnn
from onednn_ops.backends import machine
from onednn_ops.bench import engines, limits, models, networks
from onednn_ops.bench.case import NUMPY, OURS, Case, Series, Side, normal
from onednn_ops.bench.measure import Row, judge, measure
from onednn_ops.bench.processes import Workers
from onednn_ops.bench.report import describe
from onednn_ops.bench.suites import SUITES
from onednn_ops.bench.worker import Runner
from onednn_ops.cli.main import main
from onednn_ops.core.op import OPERATORS
from onednn_ops.onnx import InferenceSession

TINY_ROW = ["bench", "call", "-k", "exp"]
PAGE = runpy.run_path(str(Path(__file__).parents[1] / "scripts/performance_page.py"))
PEAK = 1e11
# A background job inherits an ignored SIGINT, so the child restores Python's handler.
WITH_KNOWN_PEAK = [
    sys.executable,
    "-c",
    "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
    f"from onednn_ops.backends import machine; machine.peak_flops = lambda: {PEAK};"
    "from onednn_ops.bench import limits; limits.COPY_SIZES = [1 << 20];"
    "from onednn_ops.cli.main import main; sys.exit(main())",
]


def run(*arguments):
    return subprocess.run([*WITH_KNOWN_PEAK, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["nonsense"], "'nonsense'"),
        (["call", "-k", "nonsense"], "'nonsense'"),
        (["--rounds", "4"], "got 4"),
        (["--threads", "0"], "got 0"),
        (["--inputs", "x.npz"], "needs --model"),
        (["--model", "missing.onnx"], "missing.onnx"),
    ],
)
def test_bench_refuses_bad_options_in_one_line(arguments, named, capsys):
    assert main(["bench", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert named in line


def test_bench_rows_have_distinct_names():
    names = [case.name for suite in SUITES.values() for case in suite.cases]
    assert len(set(names)) == len(names)


def test_bench_reports_a_row_and_its_route():
    done = run(*TINY_ROW, "--json", "--threads", "1", "--device", "numpy")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert (report["version"], report["rounds"], report["machine"]["threads"]) == (1, 5, 1)
    (suite,) = report["suites"]
    (row,) = suite["rows"]
    assert row["errors"] == {}
    assert set(row["seconds"]) == {"onednn_ops", "NumPy"}
    assert [route["backend"] for route in row["routes"]] == ["numpy"]
    assert row["speedup_range"][0] <= row["speedup"] <= row["speedup_range"][1]
    assert suite["targets"][0]["value"] == row["extra_seconds"]


@pytest.mark.parametrize("suite_name", ["call", "layout"])  # within a tolerance, and exact
def test_bench_does_not_time_a_wrong_result(suite_name):
    suite = SUITES[suite_name]
    case = suite.cases[0]
    sides = {side: case.sides[side] for side in (OURS, NUMPY)}
    wrong = replace(case, sides=sides, reference=lambda x: np.flip(case.reference(x)).copy())
    with Workers(1, "auto") as workers:
        row = measure(workers, suite, wrong, rounds=5)
    assert "wrong result" in row.errors["onednn_ops"]
    assert row.seconds == {}
    assert "FAILED" in describe(suite, [row])
    assert not any(verdict.met for verdict in judge(suite, [row]))


@pytest.mark.parametrize(
    ("speedups", "mean", "met"),
    [([1.0, 9.0], 3.0, [True, False]), ([1.5, 1.5], 1.5, [False, True])],
)
def test_bench_judges_mean_and_floor_apart(speedups, mean, met):
    suite = replace(SUITES["layout"], mean_speedup=2.0, floor_speedup=1.2)
    verdicts = judge(suite, [Row("row", 0, 0, speedup=speedup) for speedup in speedups])
    assert [verdict.value for verdict in verdicts] == pytest.approx([mean, min(speedups)])
    assert [verdict.met for verdict in verdicts] == met


@pytest.fixture
def known_peak(monkeypatch):
    monkeypatch.setattr(machine, "peak_flops", lambda: PEAK)
    monkeypatch.setattr(limits, "COPY_SIZES", [1 << 20])


@pytest.fixture
def small_model(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 20]>
        g (float[batch, 4, 6, 6] x) => (float[batch, 3] y) {
            a = Conv<group = 2>(x, w)  b = MatMul(a, v)  c = Flatten(b)  y = Gemm<transB = 1>(c, u)
        }""")
    rng = np.random.default_rng(0)
    for name, shape in {"w": (8, 2, 3, 3), "v": (4, 5), "u": (3, 160)}.items():
        weights = rng.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, tmp_path / "small.onnx")
    np.savez(tmp_path / "x.npz", x=rng.standard_normal((2, 4, 6, 6), np.float32))
    return ["--model", str(tmp_path / "small.onnx"), "--inputs", str(tmp_path / "x.npz")]


def test_bench_times_a_users_model_against_the_limit(known_peak, small_model, capsys):
    assert main(["bench", *small_model, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    (row,) = report["suites"][0]["rows"]
    assert row["errors"] == {}
    assert {*row["seconds"], *row["missing"]} == {"onednn_ops", "onnxruntime", "OpenVINO"}
    assert row["flops"] == 2 * 2 * (8 * 4 * 4 * 18 + 8 * 4 * 5 * 4 + 3 * 160)
    assert report["limits"]["peak_flops"] == PEAK != row["limit"]  # the row measures its own
    assert row["share_of_limit"] == row["flops"] / row["seconds"]["onednn_ops"] / row["limit"]
    page = "\n".join(PAGE["tables"]([report]))
    assert "FMA 100 GFLOP/s" in page and "| small.onnx |" in page and "% of FMA |" in page


class Drifting:
    """In place of the workers: each call takes a second, and the limit is another in each round."""

    device = "auto"

    def __init__(self, *limits):
        self.limits = iter(limits)

    def ask(self, side, method, *arguments):
        return {"load": lambda: (None, []), "time": lambda: 1.0}.get(method, self.limits.__next__)()


def row_of(workers, **work):
    return measure(workers, SUITES["layout"], Case("row", list, {OURS: list}, None, **work), 3)


@pytest.mark.parametrize("work", ["flops", "bytes_moved"])
def test_a_row_is_set_against_the_best_limit_of_its_own_rounds(work):
    row = row_of(Drifting(90, 200, 80), **{work: 100})
    assert (row.limit, row.share_of_limit) == (200, 0.5)
    assert "50%" in describe(SUITES["layout"], [row])


def test_a_limit_that_a_row_outruns_is_no_limit():
    row = row_of(Drifting(40, 50, 40), bytes_moved=100)
    assert (row.limit, row.share_of_limit) == (None, None) and "2.00x" in row.remark


def test_only_fp32_arithmetic_is_set_against_the_fma_peak():
    for suite in SUITES.values():
        for case in (case for case in suite.cases if case.flops):
            assert limits.has_limit(case, 1) == ("bf16" not in case.name), case.name


def test_movement_is_probed_at_the_rows_own_size(monkeypatch):
    assert limits.movement_rate(64) > 0
    monkeypatch.setattr(limits, "_best_rate", lambda size, *passes: 1 / size)
    assert limits.movement_rate(1 << 20) == 1 / (1 << 19)


@pytest.mark.parametrize(
    ("body", "device", "multiply_adds"),
    [
        ("y = Conv(x, w)", "numpy", 16 * 16 * 9 * 12 * 12),
        ("y = Conv(x, w)", "native", 16 * 16 * 9 * 12 * 12 // 4),  # Winograd
        ("y = Conv<pads = [1, 1, 1, 1]>(x, w)", "numpy", 16 * 16 * (3 * 14 - 2) ** 2),
        ('y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)', "native", 16 * 16 * 20**2),
        ("a = MatMul(x, v)  b = MatMul(x, v)  y = Mul(a, b)", "native", 16 * 14**3),
        ("a = MatMul(v, v)  unused = MatMul(x, x)  y = MatMul(x, a)", "native", 16 * 14**3),
        ("a = Cast<to = 10>(x)  b = MatMul(a, a)  y = Cast<to = 1>(b)", "native", 0),
    ],
)
def test_flops_are_those_that_are_really_done(body, device, multiply_adds, tmp_path):
    graph = f"g (float[1, 16, 14, 14] x) => (float[] y) {{ {body} }}"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {graph}')
    for name, shape in {"w": (16, 16, 3, 3), "v": (14, 14)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(normal(shape), name))
    onnx.save(model, path := tmp_path / "m.onnx")
    with dnn.device(device):
        assert engines.count_flops(path, [{"x": normal((1, 16, 14, 14))}]) == 2 * multiply_adds


def test_the_page_keeps_every_loss_and_of_the_wins_only_the_bounds():
    speedups = {"fp32": [3, 0.9, 2, 0.8, 4, 9], "bf16": [5, 6, 7, 8]}
    rows = [
        asdict(Row(f"add {dtype} {size}x8", 0, 0, speedup=speedup))
        for dtype, each in speedups.items()
        for size, speedup in enumerate(each)
    ]
    assert [row["speedup"] for row in PAGE["informative"](rows)] == [0.9, 2, 0.8, 9, 5]
    assert PAGE["informative"](rows[:6]) == rows[:6]
    page = PAGE["section"]({"name": "add", "summary": "", "rows": rows})
    assert "Not shown: 5 of 10 rows, with speedups of 3.00 to 8.00." in page


def test_a_missing_model_or_peer_is_reported_in_its_row(known_peak, monkeypatch, capsys):
    def offline(name):
        raise OSError(f"cannot download {name}")

    monkeypatch.setattr(models, "path", offline)
    monkeypatch.setattr(Side, "installed", property(lambda side: side != engines.OPENVINO))
    assert main(["bench", "models", "more-models", "cold", "startup", "new-length"]) == 2
    text = capsys.readouterr().out
    assert "FAILED minilm 8x128, inputs: OSError: cannot download minilm" in text
    assert "not installed" in text and "OpenVINO" in text and ": met" not in text


def test_model_suites_run_only_when_named(capsys):
    assert main(["bench", "-k", "minilm"]) == 2
    assert main(["bench", "-k", "minilm", "--list"]) == 0
    assert "cold: minilm 1000 sentences" in capsys.readouterr().out


def test_no_suite_of_onnx_models_runs_unasked():
    usual = [suite for suite in SUITES.values() if not suite.only_when_named]
    sides = {side for suite in usual for case in suite.cases for side in case.sides}
    assert NUMPY in sides and engines.ONNXRUNTIME not in sides


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_first_calls_get_a_new_process_and_report_its_memory():
    suite = SUITES["cross"]
    case = replace(suite.cases[1], timing="first")
    with Workers(1, "auto") as workers:
        row = measure(workers, suite, case, rounds=1)
    # A process that had run the case before would need no more memory.
    assert min(row.peak_bytes.values()) > case.bytes_moved / 2
    assert row.memory_ratio == row.peak_bytes[OURS.name] / row.peak_bytes[NUMPY.name]


def test_bench_judges_time_and_memory_by_the_worst_row():
    rows = [
        Row("row", 0, 0, seconds={OURS.name: seconds}, memory_ratio=ratio)
        for seconds, ratio in [(0.5, 1.6), (1.5, 1.0)]
    ]
    verdicts = judge(SUITES["startup"], rows)
    assert [(v.value, v.met) for v in verdicts] == [(1.5, True), (1.6, False)]


def test_bench_times_a_series_and_leaves_a_row_without_a_target_unjudged():
    suite = SUITES["loop"]
    with Workers(1, "auto") as workers:
        row = measure(workers, suite, suite.cases[1], rounds=1)
    assert row.errors == {} and row.seconds[OURS.name] > 0
    assert judge(suite, [row]) == []
    assert "(no target)" in describe(suite, [row])


def test_a_series_gives_its_mean_call_or_its_median_extra(monkeypatch):
    clock, seen = [0.0], set()

    def call(size):
        clock[0] += 10 + (0 if size in seen else size)
        seen.add(size)

    series = Series([partial(call, size) for size in (1, 2, 9)])
    case = Case("row", list, {OURS: lambda: series}, None)
    monkeypatch.setitem(SUITES, "made", replace(SUITES["loop"], cases=[case]))
    monkeypatch.setattr(timeit, "Timer", partial(timeit.Timer, timer=lambda: clock[0]))
    for extra, seconds in [(False, 14), (True, 2)]:
        seen.clear()
        runner = Runner(OURS.name)
        runner.prepare("made", None, "row")
        assert runner.time_series(extra) == seconds


def test_no_size_comes_twice_in_a_row_of_new_sizes(monkeypatch):
    monkeypatch.setattr(models, "path", Path)
    for case in (*SUITES["changing-shapes"].cases, *SUITES["new-length"].cases):
        _, warm_up, timed = case.inputs()
        sizes = [tuple(x.shape for x in feeds.values()) for feeds in warm_up + timed]
        assert warm_up and len(timed) >= 10 and len(set(sizes)) == len(sizes)


def test_the_benchmarks_networks_take_other_sizes():
    feeds = {"image": np.ones((1, 3, 32, 64), np.float32)}
    assert InferenceSession(networks.unet()).run(None, feeds)[0].shape == (1, 1, 32, 64)
    assert InferenceSession(networks.detector()).run(None, feeds)[0].shape == (1, 84, 2 + 8 + 32)


def test_a_model_is_judged_in_float64(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        g (float[2] x, int64[2] n) => (float[2] y) <float big = {1e9}> {
            k = Constant<value = float {3}>()  m = Cast<to = 1>(n)
            a = Add(x, big)  b = Sub(a, big)  c = Div(b, k)  y = Add(c, m) }""")
    onnx.save(model, path := tmp_path / "m.onnx")
    (y,) = engines.in_float64(path)({"x": np.float32([1, 2]), "n": np.array([0, 2**24 + 1])})
    assert y.tolist() == [1 / 3, 2 / 3 + 2**24 + 1]


def test_decoding_is_shown_in_tokens_a_second():
    row = Row("row", 0, 0, seconds={OURS.name: 0.0125, "onnxruntime": 0.025}, unit="tokens")
    page = PAGE["section"]({"name": "decode", "summary": "", "rows": [asdict(row)]})
    for text in (describe(SUITES["decode"], [row]), "\n".join(page)):
        assert "tokens/s" in text and "80.0" in text and "40.0" in text


def state_and_parent(pid):
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return "gone", 0
    return state, int(parent)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("ending", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_bench_stops_idle_workers_and_leaves_none_behind(ending, code):
    def both_workers_once_one_is_stopped():
        found = {pid: state_and_parent(pid) for pid in os.listdir("/proc") if pid.isdigit()}
        states = {pid: state for pid, (state, parent) in found.items() if parent == bench.pid}
        return list(states) if len(states) == 2 and "T" in states.values() else None

    command = [*WITH_KNOWN_PEAK, *TINY_ROW, "--rounds", "10000"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as bench:
        try:
            workers = wait_until(both_workers_once_one_is_stopped)
            bench.send_signal(ending)
            assert bench.wait(60) == code
        finally:
            bench.kill()
        wait_until(lambda: all(state_and_parent(pid)[0] in ("gone", "Z") for pid in workers))
        assert b"Traceback" not in bench.stderr.read()


def test_the_routes_suite_has_every_operator_with_a_kernel():
    named = {case.name.split()[0] for case in SUITES["routes"].cases}
    ours = [op for op in OPERATORS.values() if op.samples and (op.native or op.onednn)]
    assert named >= {op.name for op in ours}


@pytest.mark.parametrize(
    ("taken", "kernel", "onednn", "remark"),
    [
        ("native", "jit", 1.1, "OFF: onednn takes 1.10x the fastest"),
        ("native", "ref:any", 1.1, None),
        ("native", "jit", 1.2, None),
        ("onednn", "jit", 1.1, None),
        ("onednn", "jit", 1.2, "OFF: onednn takes 1.20x as long as native"),
    ],
)
def test_the_routes_suite_marks_where_the_table_is_off(taken, kernel, onednn, remark):
    case = next(case for case in SUITES["routes"].cases if case.name.startswith("tanh"))
    ran = {OURS.name: [(taken, kernel)], "onednn": [("onednn", kernel)]}
    assert case.remark(ran, {"onednn": onednn, "native": 1.0, "numpy": 3.0}) == remark


def test_bench_routes_times_each_route():
    done = run("bench", "routes", "-k", "sqrt", "--json")
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["suites"][0]["rows"]
    assert {*row["seconds"]} - {"onednn"} == {"onednn_ops", "native", "numpy"}
    assert ("onednn" in row["seconds"]) == bool(dnn.info()["onednn"])
