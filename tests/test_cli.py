"""The command line, run as a user runs it."""

import json
import os
import subprocess
import sys

import numpy as np

import onednn_ops as dnn
from onednn_ops.base.output import print_json, table
from onednn_ops.cli.main import main
from onednn_ops.core import table as routing_table
from onednn_ops.testing import samples

COMMAND = [sys.executable, "-m", "onednn_ops"]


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
    expected = {
        **facts,
        "version": 1,
        "package_version": facts["version"],
        "routes": routing_table.here(),
    }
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


def test_check_counts_outcomes_apart():
    done = run("check", "erf", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert (report["version"], report["failed"], report["failures"]) == (1, 0, [])
    by_device = {row["device"]: row for row in report["results"]}
    assert by_device["native"]["passed"] > 0
    assert by_device["onednn"]["unsupported"] > 0  # oneDNN has no erf
    assert report["passed"] == sum(row["passed"] for row in report["results"])


def test_check_does_not_count_a_reference_against_itself(capsys):
    assert main(["check", "take", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    rows = {row["device"]: row for row in report["results"]}
    assert rows["numpy"]["passed"] == 0
    assert rows["numpy"]["unchecked"] == report["unchecked"] == rows["auto"]["passed"] > 0
    assert main(["check", "take", "--devices", "numpy"]) == 0
    assert "only itself to agree with\n0 passed" in capsys.readouterr().out


def test_check_takes_a_choice_of_devices(capsys):
    assert main(["check", "--devices", "native,auto", "erf", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [row["device"] for row in report["results"]] == ["native", "auto"]
    assert report["passed"] == sum(row["passed"] for row in report["results"]) > 0
    assert main(["check", "--devices", "native,auto", "erf", "--json", "--isa"]) == 0
    levels = json.loads(capsys.readouterr().out)["levels"]
    assert {level["passed"] for level in levels} == {report["passed"]}
    assert main(["check", "--devices", "native", "erf"]) == 0
    assert "numpy" not in capsys.readouterr().out
    assert main(["check", "--devices", "auto,gpu"]) == 2
    assert "unknown device 'gpu'" in capsys.readouterr().err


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


def test_info_shows_where_each_family_goes(capsys):
    assert main(["info", "--json"]) == 0
    routes = json.loads(capsys.readouterr().out)["routes"]
    assert {"product", "convolution", "recurrent", "elementwise"} < {r["family"] for r in routes}
    with dnn.record() as calls:
        dnn.avg_pool(np.ones((1, 8, 64, 64), np.float32), 2)
    assert {"family": "pooling", "kind": "fp32 averages", "backend": calls[0].backend} in routes
    assert main(["info"]) == 0
    assert f"{calls[0].backend:<7}  fp32 averages" in capsys.readouterr().out
