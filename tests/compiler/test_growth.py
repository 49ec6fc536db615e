"""Compiling costs as much as the graph is large. Cost is counted in lines run, never timed."""

import gc
import sys

import numpy as np
import pytest
from generators.programs import assert_agree, compiled

import onednn_ops as dnn
from onednn_ops.backends.native import assembly, formula

X = np.random.default_rng(0).uniform(0.999, 1, (2, 3)).astype(np.float32)


def scalings(x, count):
    for _ in range(count):
        x = x * 1.0001
    return [x]


def squarings(x, count):
    x = np.sign(x)
    for _ in range(count):
        x = x * x
    return [x]


def skip_connections(x, count):
    kept = [x]
    for _ in range(count):
        kept.append(dnn.softmax(kept[-1]))
    for y in reversed(kept):
        x = dnn.softmax(x + y)
    return [x]


def many_outputs(x, count):
    return [x + i for i in range(count)]


def lines_run(f):
    count, previous = 0, sys.gettrace()

    def trace(frame, event, arg):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        return f(), count
    finally:
        sys.settrace(previous)


@pytest.mark.parametrize("f", [scalings, squarings, skip_connections, many_outputs])
def test_four_times_the_nodes_take_four_times_the_work(f):
    def cost(count):
        results, lines = lines_run(lambda: compiled(lambda x: f(x, count), [X])(X))
        with dnn.device("numpy"):
            assert_agree(results, f(X, count))
        return lines

    small = 40 if f is skip_connections else 80
    cost(4 * small)  # so that both counts find their formulas assembled
    assert cost(4 * small) < 4.9 * cost(small)


def test_a_long_product_needs_no_deep_recursion():
    count = sys.getrecursionlimit() + 100
    assert_agree(compiled(lambda x: scalings(x, count), [X])(X), scalings(X, count))


def test_assembling_a_formula_leaves_nothing_for_the_collector():
    term = formula.clamp(formula.times(1.0, 2.0), 0.0, 3.0)
    gc.collect()
    gc.disable()
    try:
        assembly.assemble(term, X.dtype)
        assert gc.collect() == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("width", [1, 5])
@pytest.mark.parametrize("sizes", [(5, 5), (1, 5), (5, 1)])
def test_a_norm_broadcasts_to_wider_vectors_whose_fit_was_unknown(width, sizes, device):
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.standard_normal(s, np.float32) for s in ((3, width), *sizes))

    def f(x):
        return [x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.05) * weight + bias]

    assert_agree(compiled(f, [x], shapes_known=False, device=device)(x), f(x))
