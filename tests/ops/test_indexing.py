"""Picking and writing by indices, and ranges."""

import numpy as np
import pytest
from support import BF16, F32, FORMS, assert_same_bits, normal, random_bits, run_op

from onednn_ops.ops.indexing import FLAT_INDEX, SCATTER, TAKE, TOP_K
from onednn_ops.ops.sizes import ARANGE

DTYPES = [*map(np.dtype, ["u1", "f2", "f4", "i8", "c16", "S3"]), BF16]
COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def indices(length, shape, dtype="i8"):
    return np.random.default_rng(length).integers(-length, length, shape).astype(dtype)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", DTYPES, ids=str)
def test_take_from_any_dtype_and_layout(kind, form):
    x = FORMS[form](random_bits((5, 7, 6), kind))
    for axis in 0, 1, -1:
        for picks in indices(5, ()), indices(5, (3, 4), "i4").T, indices(5, 600, "i1")[::-2]:
            assert_same_bits(run_op(TAKE, x, picks, axis=axis), x.take(picks, axis))


@pytest.mark.parametrize(
    ("shape", "count"), [((90, 384), 200), ((1000,), 40_000), ((3, 20_000), 4)]
)
def test_take_in_several_tasks_copies_no_table(shape, count):
    picks = indices(shape[0], count)
    for x in normal(shape), normal(shape[::-1]).T:
        assert_same_bits(run_op(TAKE, x, picks, axis=0, kernels=["take"]), x[picks])


@pytest.mark.parametrize("bad", [7, -8, 2**32, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("count", [3, 40_000])
def test_a_bad_index_is_named(bad, count):
    x, picks = normal((7, 2)), indices(7, count)
    wrong = picks.copy()
    wrong[-2] = bad
    for op, call in {
        TAKE: lambda at: run_op(TAKE, x, at, axis=0),
        FLAT_INDEX: lambda at: run_op(FLAT_INDEX, picks, at, sizes=(9, 7)),
        SCATTER: lambda at: run_op(SCATTER, x, at, normal((count, 2))),
    }.items():
        with pytest.raises(IndexError, match=f"{op.name}: index {bad} .* size 7"):
            call(wrong)
        call(picks)


def test_no_index_fits_an_empty_axis(device):
    picks, empty = np.array([0]), np.zeros((0, 2), F32)
    with pytest.raises(IndexError, match="take"):
        run_op(TAKE, empty, picks, axis=0, device=device)
    with pytest.raises(IndexError, match=r"flat_index: index 0 .* size 0"):
        run_op(FLAT_INDEX, picks, sizes=(0,), device=device)
    with pytest.raises(IndexError, match=r"scatter: index 0 .* size 0"):
        run_op(SCATTER, empty, picks, normal((1, 2)), device=device)


@pytest.mark.parametrize(
    ("op", "args", "attrs", "message"),
    [
        (FLAT_INDEX, [[1.0]], {"sizes": (3,)}, "float64"),
        (FLAT_INDEX, [[1]], {"sizes": (3, 4)}, r"\(3, 4\)"),
        (FLAT_INDEX, [[1], [1]], {"sizes": (2**40, 2**40)}, str(2**40)),
        (SCATTER, [[1, 2], [0], [3, 4]], {}, r"\(1,\), got \(2,\)"),
        (SCATTER, [[1, 2], [0], [3]], {"reduction": "mean"}, "'mean'"),
        (SCATTER, [1, 0, 3], {}, "axis 0"),
        (TOP_K, [[1, 2]], {"k": 3, "axis": 0, "largest": True}, "k=3"),
        (ARANGE, [], {"length": -1}, "-1"),
    ],
)
def test_bad_calls_are_explained(op, args, attrs, message):
    with pytest.raises((TypeError, ValueError), match=f"{op.name}: .*{message}"):
        op(*args, **attrs)


def test_flat_index():
    picks = indices(5, (70, 1), "i4"), indices(2**40, 300), indices(3, (), "i1")
    sizes = 5, 2**40, 3
    expected = np.ravel_multi_index(picks, sizes, mode="wrap")
    assert_same_bits(run_op(FLAT_INDEX, *picks, sizes=sizes), expected)
    many = [np.array([1, -2])] * 20
    found = run_op(FLAT_INDEX, *many, sizes=(2,) * 20, backend="numpy")
    assert found.tolist() == [2**20 - 1, 0]


@pytest.mark.parametrize("row", [(), (3, 2), (2500,)])
@pytest.mark.parametrize("kind", DTYPES, ids=str)
def test_the_last_write_to_a_row_wins(kind, row):
    x, picks = random_bits((9, *row), kind), indices(7, (2, 150))
    updates, expected = random_bits((2, 150, *row), kind, seed=1), x.copy()
    for at in np.ndindex(picks.shape):
        expected[picks[at], ...] = updates[(*at, ...)]
    for device in "native", "numpy":
        assert_same_bits(run_op(SCATTER, x, picks, updates, device=device), expected)
    assert_same_bits(run_op(SCATTER, x, picks[:0], updates[:0]), x)


@pytest.mark.parametrize("reduction", COMBINE)
@pytest.mark.parametrize("kind", ["f4", "i4", "i8"])
def test_scatter_combines_in_order(kind, reduction):
    make = normal if kind == "f4" else random_bits
    x, picks, updates = make((9, 1100), kind), indices(7, 40), make((40, 1100), kind, seed=1)
    expected = x.copy()
    COMBINE[reduction].at(expected, picks, updates)
    assert_same_bits(run_op(SCATTER, x, picks, updates, reduction=reduction), expected)


@pytest.mark.parametrize("k", [0, 1, 3, 40])
@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("kind", [F32, BF16, np.dtype("i4")], ids=str)
def test_top_k_gives_two_results_and_keeps_ties_in_order(kind, largest, k):
    x = indices(30, (40, 6))
    order = np.argsort(-x if largest else x, 0, stable=True)[:k]
    values, places = TOP_K(x.astype(kind), k=k, axis=0, largest=largest)
    assert_same_bits(places, order)
    assert_same_bits(values, np.take_along_axis(x, order, 0).astype(kind))
