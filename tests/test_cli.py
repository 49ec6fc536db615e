"""The command line, run as a user runs it."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import onednn_ops as dnn
from onednn_ops.cli.bench.case import NUMPY, OURS
from onednn_ops.cli.bench.measure import Row, judge, measure
from onednn_ops.cli.bench.processes import Workers
from onednn_ops.cli.bench.report import describe
from onednn_ops.cli.bench.suites import SUITES
from onednn_ops.cli.main import main
from onednn_ops.cli.output import print_json, table
from onednn_ops.testing import samples

COMMAND = [sys.executable, "-m", "onednn_ops"]
TINY_ROW = ["bench", "call", "-k", "exp"]


def run(*arguments, **environment):
    return subprocess.run(
        [*COMMAND, *arguments], capture_output=True, text=True, env={**os.environ, **environment}
    )


def test_table_aligns_numbers_right_and_text_left():
    assert table(["name", "time"], [["a", "10.5 ms"], ["longer", None]]).splitlines() == [
        "name       time",
        "------  -------",
        "a       10.5 ms",
        "longer        -",
    ]
    assert table(["name"], []) == "name\n----"


def test_json_is_versioned_and_strict(capsys):
    print_json({"values": [1.5, float("nan"), {"deep": (float("inf"),)}]})
    assert json.loads(capsys.readouterr().out) == {
        "version": 1,
        "values": [1.5, None, {"deep": [None]}],
    }


def test_info_shows_what_the_package_found(capsys):
    facts = dnn.info()
    assert main(["info", "--json"]) == 0
    expected = {**facts, "version": 1, "package_version": facts["version"]}
    assert json.loads(capsys.readouterr().out) == expected
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert facts["cpu"] in text
    assert (facts["onednn"]["path"] if facts["onednn"] else "not loaded") in text


def test_info_without_onednn():
    done = run("info", ONEDNN_OPS_LIBRARY="none")
    assert done.returncode == 0
    assert "not loaded" in done.stdout


def test_a_library_that_does_not_load_is_named(tmp_path):
    done = run("info", ONEDNN_OPS_LIBRARY=str(tmp_path / "missing.so"))
    assert done.returncode != 0
    assert "missing.so" in done.stderr.splitlines()[-1]


def test_a_closed_pipe_is_quiet():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "bench", "--list"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert done.returncode == 141
    assert b"Error" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["nonsense"], "'nonsense'"),
        (["call", "-k", "nonsense"], "'nonsense'"),
        (["--rounds", "4"], "got 4"),
        (["--threads", "0"], "got 0"),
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

    # A background job inherits an ignored SIGINT, so the child restores Python's handler.
    program = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "from onednn_ops.cli.main import main; sys.exit(main())"
    )
    command = [sys.executable, "-c", program, *TINY_ROW, "--rounds", "10000"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as bench:
        try:
            workers = wait_until(both_workers_once_one_is_stopped)
            bench.send_signal(ending)
            assert bench.wait(60) == code
        finally:
            bench.kill()
        wait_until(lambda: all(state_and_parent(pid)[0] in ("gone", "Z") for pid in workers))
        assert b"Traceback" not in bench.stderr.read()


def test_check_counts_outcomes_apart():
    done = run("check", "erf", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert (report["version"], report["failed"], report["failures"]) == (1, 0, [])
    by_device = {row["device"]: row for row in report["results"]}
    assert by_device["native"]["passed"] > 0
    assert by_device["onednn"]["unsupported"] > 0  # oneDNN has no erf
    assert report["passed"] == sum(row["passed"] for row in report["results"])


def test_check_exits_with_1_on_a_failure(monkeypatch, capsys):
    real_check = samples.check

    def with_one_failure(op):
        first, *rest = real_check(op)
        return [first._replace(status="failed", detail="made to fail"), *rest]

    monkeypatch.setattr(samples, "check", with_one_failure)
    assert main(["check", "erf"]) == 1
    text = capsys.readouterr().out
    assert "made to fail" in text
    assert ", 1 failed," in text


def test_check_refuses_an_unknown_operator(capsys):
    assert main(["check", "nonsense"]) == 2
    assert "'nonsense'" in capsys.readouterr().err
