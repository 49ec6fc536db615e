"""`onednn-ops check --isa`."""

import json
import subprocess

import numpy as np
import pytest
from support import BF16, needs_onednn, python

import onednn_ops as dnn
from onednn_ops.cli import isa
from onednn_ops.cli.main import main
from onednn_ops.testing import samples

needs_avx2 = pytest.mark.skipif("avx2" not in dnn.info()["cpu_features"], reason="needs AVX2")
ZEN3 = "sse4_1 avx avx2 fma"
PASSED = samples.Outcome("exp", "float32", "native", "(3,)", "passed", "native fast", "aa")


@pytest.mark.parametrize(
    ("features", "onednn", "expected"),
    [
        ("sse4_1 sse4_2", True, "SSE41"),
        (ZEN3, True, "SSE41 AVX AVX2"),
        (ZEN3, False, "SSE41 AVX2"),
        (f"{ZEN3} avx512f", True, "SSE41 AVX AVX2"),
        (f"{ZEN3} avx512bw avx512dq avx512vl", True, "SSE41 AVX AVX2 AVX512_CORE"),
        ("asimd sve", True, "ALL"),
    ],
)
def test_only_the_levels_of_the_cpu_are_run(features, onednn, expected):
    assert isa.levels({"cpu_features": features.split(), "onednn": onednn}) == expected.split()


@needs_avx2
@needs_onednn
@pytest.mark.slow
def test_each_level_really_runs_and_is_compared(capsys, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "SSE41")  # the caller's own limits do not count
    monkeypatch.setenv("ONEDNN_OPS_KERNELS", "portable")
    monkeypatch.setattr(isa, "LEVELS", dict(list(isa.LEVELS.items())[:3]))
    assert main(["check", "--isa", "--json", "exp", "abs"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [(row["level"], row["onednn"], row["kernels"]) for row in report["levels"]] == [
        ("SSE41", "sse41", "portable"),
        ("AVX", "avx", "portable"),
        ("AVX2", "avx2", "avx2"),
    ]
    assert all(row["passed"] and not row["failed"] for row in report["levels"])
    rows = {(row["op"], row["device"], row["level"]): row for row in report["differences"]}
    assert rows["exp", "onednn", "SSE41"]["bits"] > 0
    exact = rows["abs", "onednn", "SSE41"]
    assert (exact["verdicts"], exact["bits"]) == (0, 0)
    assert any("sse41" in own and "avx2" in top for own, top in exact["kernel_pairs"])


def test_a_level_s_process_knows_operators_that_only_a_front_end_imports():
    run = isa.run_at("ALL", isa.Selection(["round"], ["auto"]))
    assert run.error is None
    assert "round" in {outcome.op for outcome in run.outcomes if outcome.status == "passed"}


def pretend(monkeypatch, **outcomes):
    monkeypatch.setattr(isa, "levels", lambda machine: list(outcomes))
    monkeypatch.setattr(isa, "run_at", lambda level, _: isa.Run(level, "x", "y", [outcomes[level]]))


@pytest.mark.parametrize(
    ("change", "counts", "code", "text"),
    [
        ({}, None, 0, "No verdict and no bit differs"),
        ({"detail": "native slow"}, (0, 0, 1), 0, "the same bits: exp"),
        ({"digest": "bb"}, (0, 1, 0), 0, "differ from AVX2's"),
        ({"digest": "bb", "detail": "native slow"}, (0, 1, 1), 0, "native slow for native fast"),
        ({"status": "unsupported", "digest": ""}, (1, 1, 0), 0, "differ from AVX2's"),
        ({"status": "failed", "detail": "2 wrong"}, (1, 0, 0), 1, "FAILED at AVX: exp on native"),
    ],
)
def test_each_kind_of_difference_is_shown(change, counts, code, text, monkeypatch, capsys):
    pretend(monkeypatch, AVX=PASSED._replace(**change), AVX2=PASSED)
    assert main(["check", "--isa", "exp"]) == code
    assert text in capsys.readouterr().out
    assert main(["check", "--isa", "--json", "exp"]) == code
    report = json.loads(capsys.readouterr().out)
    found = [(row["verdicts"], row["bits"], row["kernels"]) for row in report["differences"]]
    assert found == ([counts] if counts else [])
    assert [failure["level"] for failure in report["failures"]] == ["AVX"] * code


def test_a_process_that_dies_is_a_failure(monkeypatch, capsys):
    died = subprocess.CompletedProcess([], -4, "", "Illegal instruction\n")
    monkeypatch.setattr(isa.subprocess, "run", lambda *args, **kwargs: died)
    assert main(["check", "--isa", "exp"]) == 1
    assert "status -4. Illegal instruction" in capsys.readouterr().out


def test_an_unknown_operator_is_refused(capsys):
    assert main(["check", "--isa", "nonsense"]) == 2
    assert "'nonsense'" in capsys.readouterr().err


def test_the_digest_sees_one_bit_but_not_memory_order_or_the_kind_of_nan(dtype):
    x = np.array([[0.0, 1.0], [np.nan, 3.0]], dtype)
    other_nan, last_bit, minus_zero = x.copy(), x.copy(), x.copy()
    other_nan[1, 0], minus_zero[0, 0] = -x[1, 0], -0.0
    last_bit.view(np.uint16 if dtype == BF16 else np.uint32)[0, 1] += 1
    assert samples.digest(x) == samples.digest(other_nan) == samples.digest(x.copy(order="F"))
    assert len({samples.digest(y) for y in (x, last_bit, minus_zero)}) == 3


@needs_avx2
@needs_onednn
def test_the_tolerances_hold_without_fma():
    """There oneDNN's own exp is 68 ULP out."""
    code = """
        import numpy as np, onednn_ops as dnn
        x = np.linspace(-87, 88, 200001, dtype=np.float32)
        with dnn.device("onednn", strict=True):
            y, exact = dnn.exp(x), np.exp(x.astype(np.float64))
        print((abs(y - exact) / np.spacing(exact.astype(np.float32))).max())
    """
    assert float(python(code, ONEDNN_MAX_CPU_ISA="AVX")) <= 8
