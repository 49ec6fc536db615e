"""Generated NumPy programs give the same answers as written, through the namespace and jitted."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from generators.numpy_programs import Input, Program, Statement, generate
from generators.numpy_routes import check, reduced

import onednn_ops as dnn
from onednn_ops.jitting import worth

BATCH = 100
STARTS = range(0, 300, BATCH)


@cache
def programs(start):
    return [generate(seed) for seed in range(start, start + BATCH)]


def agree(programs, route):
    """The share of them that compiled, and the backends other than NumPy that ran."""
    compiled = 0
    with dnn.record() as calls:
        for program in programs:
            verdict = check(program, route)
            assert verdict.problem is None, reduced(program, route)
            compiled += verdict.compiled
    return compiled / len(programs), {call.backend for call in calls} - {"numpy"}


@pytest.mark.parametrize("start", STARTS)
def test_programs_agree_through_the_namespace(start):
    agree(programs(start), "namespace")
    with dnn.device("native"):  # `auto` leaves most calls of these sizes to NumPy
        assert agree(programs(start), "namespace")[1] == {"native"}


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize(("grows", "share"), [(False, 0.7), (True, 0.4)])
@pytest.mark.slow
def test_programs_agree_through_jit_and_most_compile(start, grows, share, monkeypatch):
    monkeypatch.setattr(worth, "ENTERING", -(10**9))  # most are too small to gain anything
    compiled, backends = agree([replace(p, grows=grows) for p in programs(start)], "jit")
    assert compiled > share
    assert "native" in backends


@pytest.mark.parametrize("route", ["namespace", "jit"])
def test_large_programs_leave_numpy_and_agree(route):
    large = [generate(seed, (1, 600, 450), ["functions"]) for seed in range(4)]
    assert agree(large, route)[1]


def test_a_seed_gives_one_program():
    assert generate(5) == generate(5) != generate(6)


def frozen(f):
    first = []
    return lambda *args: (first or first.append(f(*args)) or first)[0]


def narrowed(f):
    return lambda x0, *rest: f(x0.astype(np.float32).astype(x0.dtype), *rest)


@pytest.mark.parametrize(
    ("text", "wrong_jit", "found"),
    [
        ("v = np.tanh(x0)", frozen, "values in call 1"),
        ("v = np.tanh(x0)", narrowed, "values in call 0"),
        ("v = np.exp(x0)", lambda f: lambda *args: f(*args) * (1 + 1e-13), "values"),
        ("v = np.exp(x0)", lambda f: lambda *args: f(*args).astype(np.float32), "spec"),
        ("v = np.exp(x0)", lambda f: lambda *args: f(*args)[None], "spec"),
        ("v = x0.sum()", lambda f: lambda *args: np.asarray(f(*args)), "types"),
        ("v = x0.T", lambda f: lambda *args: f(*args).copy(), "shared memory"),
        ("x0 += 1; v = -x0", lambda f: lambda x0, *rest: f(x0.copy(), *rest), "in x0"),
        ("v = x0[9]", lambda f: lambda *args: int("x"), "exception"),
    ],
)
def test_the_comparison_sees_a_wrong_jit(text, wrong_jit, found, monkeypatch):
    inputs = tuple(Input(f"x{i}", (4, 5), "float64", "C") for i in range(3))
    program = Program(3, inputs, (Statement(text, "v", "~", ("x0",)),), ("v",))
    monkeypatch.setattr(dnn, "jit", lambda f: f)
    assert check(program, "jit") == (None, False)
    monkeypatch.setattr(dnn, "jit", wrong_jit)
    assert found in check(program, "jit").problem
