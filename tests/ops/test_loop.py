"""The loop operator."""

import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits, normal

import onednn_ops as dnn
from onednn_ops.base.spec import Spec
from onednn_ops.ops.control import loop

X = np.array([1, 3], np.float32)


def doubling(i, condition, x):
    return condition, dnn.add(x, x), x


@given(st.none() | st.integers(-2, 12), st.none() | st.booleans(), st.integers(0, 12))
def test_it_runs_as_a_python_loop_does(count, start, stop):
    if count is None and start is None:
        start = True
    x, going, trips = 0, start is not False, []
    while going and (count is None or len(trips) < count):
        x += len(trips)
        going = start is None or len(trips) < stop
        trips.append(len(trips))
    last, seen = loop(lambda i, c, x: (i < stop, x + i, i), count, start, [0], [Spec((), np.int64)])
    assert (last, seen.tolist(), seen.dtype) == (x, trips, np.int64)


@pytest.mark.parametrize(("count", "condition"), [(0, None), (0, True), (5, False), (None, False)])
def test_zero_trips_keep_the_state_and_the_scans_shape(count, condition, dtype):
    x = X.astype(dtype)
    for scans in ([Spec((2,), dtype)], lambda: [Spec((2,), dtype)]):
        state, scan = loop(lambda *_: pytest.fail("the body ran"), count, condition, [x], scans)
        assert_same_bits(state, x)
        assert_same_bits(scan, np.empty((0, 2), dtype))
        assert not np.shares_memory(state, x)


def test_the_scans_specs_are_only_asked_for_after_zero_trips():
    assert loop(doubling, 1, None, [X], lambda: pytest.fail("asked"))[1].tolist() == [[1, 3]]


def test_the_body_runs_on_the_device(device, dtype):
    x = normal((70, 300), dtype)
    with dnn.device(device), dnn.record() as calls:
        state, scan = loop(doubling, np.array([3]), np.array([True]), [x])
    assert len(calls) == 3
    assert device == "auto" or {call.backend for call in calls} == {device}
    powers = np.stack([x.astype(np.float32) * n for n in (1, 2, 4, 8)]).astype(dtype)
    assert_same_bits(state, powers[3])
    assert_same_bits(scan, powers[:3])


def test_values_update_together_and_may_change_shape():
    a, b = loop(lambda i, c, a, b: (c, b, np.append(a, i)), 3, None, [[7], [9]])
    assert (a.tolist(), b.tolist()) == ([9, 1], [7, 0, 2])


def test_results_share_no_memory():
    buffer = np.zeros(2)

    def body(i, c, a, b):
        buffer[:] = i
        return c, a, a, buffer

    a, b, scan = loop(body, 3, None, [X, X])
    assert scan.tolist() == [[0, 0], [1, 1], [2, 2]]
    assert not any(np.shares_memory(*pair) for pair in [(a, b), (a, X), (b, X)])


@pytest.mark.parametrize(
    ("body", "count", "condition", "error", "text"),
    [
        (doubling, None, None, ValueError, "never end"),
        (doubling, 2.5, None, TypeError, "trip count .* float64"),
        (doubling, [1, 2], None, ValueError, r"trip count .* \(2,\)"),
        (doubling, 1, 0.5, TypeError, "condition .* float64"),
        (lambda i, c, x: (x > 0, x), 2, True, ValueError, r"condition .* \(2,\)"),
        (lambda i, c, x: (c,), 2, None, ValueError, "1 carried values, got 1"),
        (lambda i, c, x: x, 2, None, ValueError, "got ndarray"),
        (lambda i, c, x: (c, None), 2, None, TypeError, "got None"),
        (lambda i, c, x: (c, x, x[i:]), 2, None, ValueError, r"float32\[1\] on trip 1"),
        (lambda i, c, x: (c, x + i, x), 2, None, ValueError, r"float64\[2\] on trip 1"),
        (lambda i, c, x: (c, x, *[x] * int(i)), 2, None, ValueError, "were none"),
    ],
)
def test_errors(body, count, condition, error, text):
    with pytest.raises(error, match=f"^loop: .*{text}"):
        loop(body, count, condition, [X])


@pytest.mark.parametrize(
    "f",
    [
        lambda w: loop(doubling, 2, None, [w]),
        lambda w: loop(doubling, 0, None, [w]),
        lambda w: loop(lambda i, c, x: (c, x * w), 1, None, [X]),
        lambda w: loop(lambda i, c, x: (c, x, w), 1, None, [X]),
    ],
    ids=["carried", "zero trips", "captured", "scanned"],
)
def test_tracers_are_refused(f):
    with pytest.raises(TypeError, match=r"^loop: .* cannot be differentiated"):
        dnn.vjp(f, X)


def test_ctrl_c_stops_an_endless_loop():
    def body(i, condition):
        if i == 100:
            signal.raise_signal(signal.SIGINT)
        return (i < 1000,)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            loop(body, None, True, [])
    finally:
        signal.signal(signal.SIGINT, previous)
