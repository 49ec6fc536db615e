"""What is fused, what is written in place, what stays in NumPy, and when nothing is compiled."""

import tracemalloc

import numpy as np
import pytest

import onednn_ops as dnn
from onednn_ops.core import table

pytestmark = pytest.mark.filterwarnings("error:jit")
RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(2, 300, 200))


def compared(f, *args, rtol=0.0):
    """Its steps, once it has given NumPy's results and left its arguments as NumPy does."""
    jitted = dnn.jit(f)
    for _ in range(2):
        ours, theirs = ([x.copy() for x in args] for _ in range(2))
        for actual, expected in zip((jitted(*ours), *ours), (f(*theirs), *theirs), strict=True):
            if expected is not None:
                np.testing.assert_allclose(actual, expected, rtol, rtol, strict=True)
    return jitted.explain()


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_chain_of_mixed_dtypes_is_one_step_with_numpys_bits():
    counts = RNG.integers(-50, 50, A.shape, np.int32)
    steps = compared(
        lambda a, n: np.where(n % 3 > 0, np.sqrt(a * a + n // 7 % 5), ~n << 2), A, counts
    )
    assert [(step.backend, step.precision) for step in steps] == [("native", "float64")]


@pytest.mark.parametrize("ending", ["sum", "max", "argmin"])
def test_a_chain_fuses_into_the_reduction_that_ends_it(ending):
    def f(a, b):
        return getattr((a[:, None] - b) ** 2, ending)(-1)

    steps = compared(f, A, B[:60], rtol=1e-14)
    assert [(step.op, step.backend) for step in steps] == [
        (f"subtract+multiply+{ending}", "native")
    ]
    jitted = dnn.jit(f)
    jitted(A, B[:60])
    assert sum(arena.nbytes for arena in jitted._arenas) < 300 * 60 * 200 * 8 / 20


def relax(a, b):
    for _ in range(3):
        b[1:-1, 1:-1] = (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2]) / 4
        a[1:-1, 1:-1] += b[1:-1, 1:-1] * 0.5


def test_a_stencil_reads_views_and_writes_where_it_belongs():
    steps = compared(relax, A, B)
    assert [step.op for step in steps] == ["add+add+add+divide+update", "multiply+add+update"] * 3
    assert {step.kernel.partition(":")[0] for step in steps} == {"map"}


def swaps(a, b):
    a[0], a[1] = a[1].copy(), a[0].copy()
    old, corner = a.copy(), a[5, 5]
    a[...], b[...] = b * 2, old
    a[5] = corner
    return old[::-1] + 1


def shifts(a, b):
    a[1:] = a[:-1] * 2
    a[:, 3] = a[:, 2] + a[:, 4]
    a[::-1] += a
    b.T[3:][2, 1:] = b[:-1, 5] - 1
    b[:200] = b[:200].T
    b.reshape(-1)[7::9] -= 1
    return b.copy()


def keeps_a_part(a, b):
    joined = np.concatenate([(part := a * 2), b])
    part[0] = 1
    joined[1] = 2
    return joined[:300] + part


def scatters(a, b):
    y = a + b
    np.add.at(y, ([0, 0, 3], [1, 1, 2]), 1)
    y[[4, 2]] = y[:2]
    a[a > 1] = b[a > 1] ** 2
    a.sort(axis=0)
    return y * a


@pytest.mark.parametrize("f", [swaps, shifts, keeps_a_part, scatters])
def test_writes_that_overlap_what_is_read(f, device):
    with dnn.device(device):
        backends = {step.backend for step in compared(f, A, B)}
    assert ("native" if device in ("auto", "native") else "numpy") in backends


def test_filling_rows_copies_no_whole_array():
    def f(x):
        out = np.empty((1200, 200))
        for i in range(1200):
            out[i] = x[i % 300] * 2
        return out

    assert {step.backend for step in compared(f, A)} == {"native"}
    jitted = dnn.jit(f)
    jitted(A)
    plan = jitted._latest.program._latest[0][1].planned.plan
    assert len(plan.kernels) <= 1500 and peak_bytes(lambda: jitted(A)) < 1.1 * 1200 * 200 * 8
    assert sum(arena.nbytes for arena in jitted._arenas) < 1200 * 200 * 8 / 2


def test_an_error_after_a_write_leaves_what_numpy_would():
    def f(a, i):
        a[0] += 1
        return a[i] * 2

    jitted, a = dnn.jit(f, strict=True), np.zeros((3, 2))
    jitted(a, np.array([1]))
    with pytest.raises(IndexError):
        jitted(a, np.array([7]))
    assert a.tolist() == [[2, 2], [0, 0], [0, 0]]


def test_short_rolls_share_one_array():
    def neighbours(grid):
        return sum(np.roll(np.roll(grid, i, 0), j, 1) for i in (-1, 0, 1) for j in (-1, 0, 1))

    steps = compared(neighbours, (A > 0).astype(np.uint8))
    assert [step.op.partition("+")[0] for step in steps] == ["wrap", "add"]


def test_masks_need_no_step_in_numpy():
    def f(a, b):
        a[a < 0] *= 0.1
        return a[b[:, 0] > 0].mean(0) + np.exp(b[b > 1]).sum()

    assert {step.backend for step in compared(f, A, B, rtol=1e-13)} == {"native"}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_large_vector_product_is_streamed_and_a_few_rows_go_to_blas(dtype):
    w, x = RNG.normal(size=(700, 900)).astype(dtype), RNG.normal(size=700).astype(dtype)

    def first_step(x):
        return compared(lambda x, w: np.tanh((x @ w) * 0.01 + 1) - 1, x, w, rtol=1e-4)[0]

    assert first_step(x).kernel.startswith("matvec:")
    few_rows = first_step(np.stack([x] * 4))
    blas = dtype == np.float64 or table.FEW_ROWS.backends(planned=True)[0] == "numpy"
    assert (few_rows.op, few_rows.backend) == ("matmul", "numpy" if blas else "onednn")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_product_with_a_constant_vector_wakes_no_blas_threads(dtype):
    x = RNG.normal(size=(2000, 50)).astype(dtype)
    steps = compared(lambda x: np.exp(x @ np.full(50, 0.01, dtype)), x, rtol=1e-5)
    assert {step.backend for step in steps} == {"native"}


def test_a_step_in_numpy_hands_over_its_result_and_old_ones_are_freed():
    def f(a):
        for _ in range(20):
            a = np.sort(a * -1 + 1, 0)
        return a

    assert [step.backend for step in compared(f, A)] == ["native", "numpy"] * 20
    jitted = dnn.jit(f)
    jitted(A)
    assert peak_bytes(lambda: jitted(A)) < 2.5 * A.nbytes


@pytest.mark.parametrize(
    "f",
    [
        lambda a: a @ a.T,
        lambda a: np.linalg.svd(np.sort(a))[1],
        lambda a: a[0, :3] + 1,
        np.transpose,
    ],
)
def test_a_function_with_nothing_to_gain_runs_as_written_and_says_why(f):
    steps = compared(f, A)
    assert steps and all(s.backend == "numpy" and "runs as written" in s.reason for s in steps)
    with dnn.device("native"):
        assert "runs as written" not in compared(f, A, rtol=1e-12)
    assert "runs as written" not in dnn.jit(f, strict=True).explain(A)


def test_explain_names_the_line_that_promotes_fp32():
    def f(x):
        y = x.astype(np.float64).astype(np.float32) * 2
        return y / np.sqrt(x.shape[1]) + 1

    explanation = dnn.jit(f).explain(A.astype(np.float32))
    assert str(explanation).count("promoted to float64") == 1
    assert f"test_jit_steps.py, line {f.__code__.co_firstlineno + 2}" in explanation


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "i8", "f2", "f4", "f8", "c8", dnn.bfloat16])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_running_products_are_numpys_at_any_size(dtype, axis):
    jitted = dnn.jit(lambda x: x.cumprod(axis), strict=True)
    for shape in (2, 3), (4, 3), (5, 3), (0, 3), ():
        x = np.random.default_rng(0).uniform(0.5, 3, shape).astype(dtype)
        np.testing.assert_array_equal(jitted(x), x.cumprod(axis), strict=True)


def test_the_gradient_of_running_products_compiles():
    slope = dnn.jit(dnn.grad(lambda x: np.cumprod(x).sum()), strict=True)
    assert slope(np.array([2.0, 3, 4])).tolist() == [16, 10, 6]
    assert slope(np.array([2.0, 0, 4])).tolist() == [1, 10, 0]


def test_a_step_in_numpy_names_the_keyword_that_we_lack():
    steps = dnn.jit(lambda x: np.array(x, copy=True, ndmin=2) * 2, strict=True).explain(np.ones(3))
    assert steps[0].reason == "we have no operator for ndmin="


@pytest.mark.parametrize("size", [512, 1 << 16])
def test_bf16_is_summed_in_fp32_however_little_there_is_to_gain(size):
    ones = np.ones(size, dnn.bfloat16)
    assert dnn.jit(np.sum)(ones) == size
    assert dnn.jit(lambda x: x.mean())(ones) == 1
