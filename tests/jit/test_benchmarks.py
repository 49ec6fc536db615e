"""The benchmarks of whole programs give their references, and NPBench's kernels are loaded."""

import json
import sys
import timeit
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from onednn_ops.bench.case import NUMBA, NUMPY, OURS, Case, Resetting
from onednn_ops.bench.measure import check_result, measure
from onednn_ops.bench.processes import Workers
from onednn_ops.bench.programs import transformer
from onednn_ops.bench.suites import SUITES, npbench
from onednn_ops.bench.worker import Runner, evidence
from onednn_ops.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:.*it runs as written")

PROGRAMS = [*SUITES["jit-everyday"].cases, *SUITES["jit-loops"].cases]
SMALL = {"size": 12, "steps": 3, "widths": (24, 16, 16, 5)}
SMALL_MODEL = {"layers": 2, "width": 32, "tokens": 6}


def name_of(case):
    return case.name


def small(case):
    return {name: SMALL[name] for name in SMALL.keys() & case.inputs.keywords}


def check_twice(case, side, **sizes):
    """The reference has inputs of its own, as a program may write to them."""
    expected = evidence(case, case.reference(*case.inputs(**sizes)))
    call = case.sides[side](*case.inputs(**sizes))
    for _ in range(2):
        check_result(case, evidence(case, call()), expected)


@pytest.mark.parametrize("case", PROGRAMS, ids=name_of)
def test_a_jitted_program_gives_its_reference_on_every_call(case):
    check_twice(case, OURS, **small(case))


@pytest.mark.parametrize("case", PROGRAMS, ids=name_of)
def test_the_form_for_numba_is_the_same_program(case, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", SimpleNamespace(njit=lambda program: program))
    check_twice(case, NUMBA, **small(case))


@pytest.mark.parametrize("case", SUITES["jit-decode"].cases, ids=name_of)
def test_jitted_decoding_gives_numpys_logits_in_the_models_dtype(case):
    inputs = case.inputs(**SMALL_MODEL)
    logits, expected = case.sides[OURS](*inputs)(), case.reference(*inputs)
    check_result(case, logits, expected)
    assert len(logits) == SMALL_MODEL["tokens"]
    assert {x.dtype for x in logits + expected} == {inputs[0].head.dtype}


def test_both_caches_give_the_logits_of_the_whole_text():
    model = transformer.random_model(2, 32, 5, np.float64)
    text = np.array([3, 1, 4, 1, 5])
    whole, _ = transformer.step_growing(model, text, transformer.blank_cache(model, 0))
    fixed, grown = transformer.blank_cache(model, 5), transformer.blank_cache(model, 0)
    for position, tokens in [(0, text[:3]), (3, text[3:4]), (4, text[4:])]:
        in_place = transformer.step_in_place(model, tokens, fixed, position)
        growing, grown = transformer.step_growing(model, tokens, grown)
    np.testing.assert_allclose([in_place, growing], [whole, whole], atol=1e-12)


def test_a_reset_comes_before_every_call_and_is_not_timed(monkeypatch):
    clock, events = [0.0], []

    def event(name, seconds):
        events.append(name)
        clock[0] += seconds

    call = Resetting(partial(event, "call", 1), partial(event, "reset", 100))
    case = Case("row", list, {OURS: lambda: call}, None)
    monkeypatch.setitem(SUITES, "made", replace(SUITES["npbench"], cases=[case]))
    monkeypatch.setattr(timeit, "Timer", partial(timeit.Timer, timer=lambda: clock[0]))
    runner = Runner(OURS.name)
    assert runner.first("made", None, "row")[0] == 1
    assert runner.time(3) == 1
    assert events == ["reset", "call"] * 5


@pytest.fixture
def checkout(tmp_path):
    """A kernel that draws unseeded inputs and writes to them, and one that takes no array."""
    info = {
        "relative_path": "group/grow",
        "module_name": "grow",
        "func_name": "kernel",
        "parameters": {"S": {"N": 5, "STEPS": 2}, "L": {"N": 500, "STEPS": 20}},
        "init": {"func_name": "initialize", "input_args": ["N"], "output_args": ["x"]},
        "input_args": ["STEPS", "x"],
        "array_args": ["x"],
        "output_args": [],
    }
    files = {
        "bench_info/grow.json": json.dumps({"benchmark": info}),
        "bench_info/scalars.json": json.dumps({"benchmark": {"array_args": []}}),
        "npbench/benchmarks/group/grow/grow.py": (
            "import numpy as np\ndef initialize(N): return np.random.rand(N).astype(np.float32)"
        ),
        "npbench/benchmarks/group/grow/grow_numpy.py": (
            "def kernel(STEPS, x):\n    for _ in range(STEPS): x *= 2\n    return x.sum()"
        ),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def test_an_npbench_kernel_gets_fresh_values_and_its_writes_are_checked(checkout):
    (case,) = npbench.suites(str(checkout))[0].cases
    steps, x = case.inputs()
    assert (case.name, steps, x.shape, x.dtype) == ("npbench grow", 2, (5,), np.float32)
    assert [*case.sides] == [OURS, NUMPY]
    check_result(case, case.reference(steps, x), [4 * x.sum(), 4 * x])
    check_twice(case, OURS)


def test_an_npbench_kernel_has_a_numba_side_if_the_checkout_does(checkout):
    (checkout / "npbench/benchmarks/group/grow/grow_numba_n.py").touch()
    repeated, first = npbench.suites(str(checkout))
    assert NUMBA in repeated.cases[0].sides and NUMBA not in first.cases[0].sides


def test_workers_find_the_checkout(checkout, monkeypatch):
    monkeypatch.setenv(npbench.VARIABLE, str(checkout))
    with Workers(1, "auto") as workers:
        for suite in npbench.suites(str(checkout)):
            row = measure(workers, suite, suite.cases[0], rounds=1)
            assert row.errors == {} and row.speedup


@pytest.mark.parametrize(
    ("folder", "reason"),
    [(None, "set ONEDNN_OPS_NPBENCH"), ("elsewhere", "no kernels"), (".", "broken.json")],
)
def test_npbench_says_why_it_has_no_rows(folder, reason, checkout, monkeypatch, capsys):
    (checkout / "bench_info/broken.json").write_text("{")
    for suite in npbench.suites(folder and str(checkout / folder)):
        monkeypatch.setitem(SUITES, suite.name, suite)
    assert main(["bench", "npbench"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line
    assert main(["bench", "all", "--list"]) == 0
