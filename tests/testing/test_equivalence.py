"""What `assert_equivalent` takes, what it derives from that, and what a pass means."""

import resource
import threading
from collections import namedtuple
from itertools import count

import numpy as np
import pytest
from corpus.references import F32, attention, softmax

from onednn_ops.testing import assert_equivalent
from onednn_ops.testing.equivalence import memory

X, Y = np.random.default_rng(0).standard_normal((2, 6, 16), F32)
VALUES_ONLY = ["sizes", "layouts"]


def relu(x):
    return np.maximum(x, 0)


def drops_nan(x):
    return np.where(x > 0, x, 0)


def scaled_rows(x, factors):
    return x * factors[:, None]


def calls_of(f, inputs, **options):
    """The inputs that a candidate is given."""
    seen = []
    assert_equivalent(lambda *xs: seen.append(xs) or f(*xs), f, inputs, **options)
    return seen


def shapes_of(f, inputs, **options):
    return {tuple(map(np.shape, xs)) for xs in calls_of(f, inputs, **options)}


def test_a_pass_says_what_ran_and_what_did_not():
    report = assert_equivalent(softmax, softmax, [X], skip=["nan"])
    assert {"the example", "shapes (0, 16)", "shapes (2, 70001)"} <= {*report.run}
    assert any("spike" in case and "70001" in case for case in report.run)
    reasons = dict(report.skipped)
    assert reasons["nan in input 0 (first item)"] == 'skip=["nan"]'
    assert "the reference raised ValueError" in reasons["shapes (6, 0)"]
    assert str(report).startswith(f"{len(report.run)} cases run, {len(reasons)} skipped")


def test_released_kinds_leave_out_the_newer_cases_too():
    seen = calls_of(relu, [X], skip=["layouts", "sizes", "nan", "inf", "large", "tiny"])
    assert all(x.shape == X.shape and 0 < abs(x).min() <= abs(x).max() < 20 for (x,) in seen)


@pytest.mark.parametrize("f", [lambda x: x * np.nan, lambda x: x[:0]])
def test_nothing_finite_is_no_pass(f):
    with pytest.raises(AssertionError, match="nothing finite was compared"):
        assert_equivalent(f, f, [X])


@pytest.mark.parametrize("axes", [None, ["n d", "n"]])
def test_linked_axes_change_together(axes):
    shapes = shapes_of(scaled_rows, [X, Y[:, 0]], axes=axes)
    assert all(x[0] == factors[0] for x, factors in shapes)
    assert {0, 1, 70001} <= {x[0] for x, _ in shapes} & {x[1] for x, _ in shapes}


def test_declared_axes_may_be_fixed_or_multiples():
    shapes = shapes_of(relu, [X], axes=["6 8*k"])
    assert {(rows, width % 8) for ((rows, width),) in shapes} == {(6, 0)}
    assert len(shapes) > 8


def test_a_number_follows_an_axis_only_if_it_is_its_length():
    counted = calls_of(lambda x, rows, width: x.reshape(rows * width), [X, 6, 16])
    assert all(x.shape == (rows, width) for x, rows, width in counted)
    assert len({x.shape for x, *_ in counted}) > 20
    assert {offset for _, offset in calls_of(np.add, [X, 16])} == {16}


def test_indices_stay_in_range_and_reach_its_end():
    seen = calls_of(lambda table, i: table[i], [X, np.array([4, 0, 2, 2])])
    assert all(((i >= 0) & (i < len(table))).all() for table, i in seen)
    assert any(70000 in i for _, i in seen)


@pytest.mark.parametrize(
    "call, inputs, kwargs, name",
    [
        (lambda f: lambda xs: xs[0] + f(xs[1]), [[X, Y]], None, "input 0[1]"),
        (lambda f: lambda d: f(d["a"]["b"]), [{"a": {"b": X}}], None, "input 0['a']['b']"),
        (lambda f: lambda x, *, y: x + f(y), [X], {"y": Y}, "input y"),
    ],
)
def test_nested_arrays_vary_too(call, inputs, kwargs, name):
    with pytest.raises(AssertionError) as caught:
        assert_equivalent(call(drops_nan), call(relu), inputs, kwargs)
    assert f"nan in {name}" in str(caught.value)
    pasted = {}
    exec(str(caught.value).partition("Smallest failing input:\n")[2], pasted)
    assert np.isnan(call(relu)(*pasted["inputs"], **pasted.get("kwargs", {}))).all()


def test_results_are_paired_by_key():
    def reference(x):
        return {"low": x - 1, "high": x + 1}

    pair = namedtuple("pair", "high low")
    assert_equivalent(lambda x: pair(x + 1, x - 1), reference, [X], skip=VALUES_ONLY)
    with pytest.raises(AssertionError, match=r"result\['high'\]"):
        assert_equivalent(lambda x: {"high": x - 1, "low": x + 1}, reference, [X])
    with pytest.raises(AssertionError, match=r"lacks \['low'\] and adds \['less'\]"):
        assert_equivalent(lambda x: {"less": x - 1, "high": x + 1}, reference, [X])


def test_hugging_face_outputs_compare_by_the_tensors_in_their_caches():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

    def model(factor):
        def forward(x):
            cache, keys = transformers.DynamicCache(), torch.relu(x)[None, None]
            cache.update(keys, factor * keys, 0)
            return transformers.modeling_outputs.CausalLMOutputWithPast(None, x + 1, cache)

        return forward

    assert_equivalent(model(1), model(1), [X], skip=VALUES_ONLY)
    with pytest.raises(AssertionError, match=r"layers\[0\]\.values"):
        assert_equivalent(model(2), model(1), [X])


def test_written_inputs_are_results():
    def into(f):
        return lambda x, out: np.copyto(out, f(x))

    inputs, kwargs = [X], {"out": np.zeros_like(X)}
    for reference in into(relu), lambda x, out: relu(x):
        assert_equivalent(into(relu), reference, inputs, kwargs, writes=["out"], skip=["long"])
        with pytest.raises(AssertionError, match="written to input out"):
            assert_equivalent(into(drops_nan), reference, inputs, kwargs, writes=["out"])
    with pytest.raises(AssertionError, match="input out was written to"):
        assert_equivalent(into(relu), lambda x, out: relu(x), inputs, kwargs)
    assert not kwargs["out"].any()


def test_work_that_grows_with_a_square_is_foreseen():
    lengths = {q[0] for q, *_ in shapes_of(attention, [X, Y, X])}
    assert 4096 < max(lengths) < 5000


def test_the_reference_is_refused_gigabytes_that_were_not_foreseen():
    def greedy(x):
        if x.size > 65536:
            np.empty(memory.FOR_THREADS + (1 << 30), np.uint8)  # never touched, so harmless
        return relu(x)

    limit = resource.getrlimit(resource.RLIMIT_DATA)
    report = assert_equivalent(relu, greedy, [X[0]])
    assert "MemoryError" in dict(report.skipped)["shapes (70001,)"]
    assert resource.getrlimit(resource.RLIMIT_DATA) == limit


def test_a_slow_candidate_does_not_hold_up_a_check_in_another_thread():
    other, calls = threading.Thread(target=assert_equivalent, args=(relu, relu, [X])), count(1)
    finished = []

    def waiting(x):
        if next(calls) == 3:  # after the first call and the example, while sizes are chosen
            other.start()
            other.join(20)
            finished.append(not other.is_alive())
        return relu(x)

    assert_equivalent(waiting, relu, [X])
    assert finished == [True]


def test_one_written_input_may_be_named_by_a_numpy_integer():
    assert_equivalent(lambda x: np.abs(x, out=x), np.abs, [X], writes=np.intp(0), skip=VALUES_ONLY)


def test_an_absolute_tolerance_grows_with_the_results():
    def rough(x):
        return x * F32(1.001)

    skip = ["nan", "inf", "spikes", "negative", "ties"]
    report = assert_equivalent(rough, lambda x: x, [X[0]], atol=0.05, skip=[*skip, "sizes"])
    assert "values times 1e6" in report.run
    with pytest.raises(AssertionError, match="the example"):
        assert_equivalent(rough, lambda x: x, [X], atol=1e-4)


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"axes": ["n d", "d"]}, ValueError, "d is 6, but was 16"),
        ({"axes": ["n"]}, ValueError, "'n' names 1 axes"),
        ({"axes": ["n 5*k"]}, ValueError, r"'5\*k' does not describe a length of 16"),
        ({"axes": ["n d", "n", "m"]}, ValueError, "3 entries for 2 inputs"),
        ({"axes": "n d"}, TypeError, "got 'n d'"),
        ({"writes": [2]}, ValueError, "writes names 2"),
        ({"kwargs": [1]}, TypeError, r"got \[1\]"),
    ],
)
def test_bad_options_are_named(options, error, words):
    with pytest.raises(error, match=words):
        assert_equivalent(scaled_rows, scaled_rows, [X, Y[:, 0]], **options)


class TestCompiled:
    @pytest.fixture
    def torch(self):
        torch = pytest.importorskip("torch")
        torch.compiler.reset()
        yield torch
        torch.compiler.reset()

    @staticmethod
    def backend(runs, wrong=lambda x: False):
        def compile_graph(graph, _):
            def run(*inputs):
                runs.append(inputs[-1])
                return [y + wrong(y) for y in graph(*inputs)]

            return run

        return compile_graph

    def test_every_case_is_compiled_and_the_limit_is_given_back(self, torch):
        runs = []
        compiled = torch.compile(lambda x: x.relu(), backend=self.backend(runs))
        report = assert_equivalent(compiled, relu, [X])
        assert len(runs) >= len(report.run) > 80
        runs.clear()
        compiled(torch.ones(2, 2, 2))
        assert len(runs) == 1

    def test_a_wrong_backend_fails_though_the_limit_was_used_up(self, torch):
        backend = self.backend([], lambda y: y.shape[-1] > 4096)
        compiled = torch.compile(lambda x: x.relu(), backend=backend)
        for rank in range(1, 11):
            compiled(torch.ones([2] * rank))
        with pytest.raises(AssertionError, match="4133"):
            assert_equivalent(lambda x: compiled(x), relu, [X])

    def test_eager_cases_are_owned_up_to(self, torch):
        compiled = torch.compile(lambda x: x.relu(), backend="eager")
        with torch.compiler.set_stance("force_eager"), pytest.warns(match="were not compiled"):
            assert not assert_equivalent(compiled, relu, [X], skip=VALUES_ONLY).run

    def test_another_pytorch_is_owned_up_to(self, torch, monkeypatch):
        runs = []
        compiled = torch.compile(lambda x: x.relu(), backend=self.backend(runs))
        monkeypatch.delattr(torch._dynamo.eval_frame, "remove_from_cache")
        with pytest.warns(match="cannot tell"):
            report = assert_equivalent(compiled, relu, [X], skip=["sizes"])
        assert len(runs) >= len(report.run)


def test_only_an_empty_batch_must_give_an_empty_result():
    def sums(x):
        return x.sum(-1)

    def nothing_if_empty(x):
        return sums(x) if x.size else np.empty(0, F32)

    for pair in (sums, nothing_if_empty), (nothing_if_empty, sums):
        assert "one side gives nothing" in str(assert_equivalent(*pair, [X]))
    with pytest.raises(AssertionError, match=r"fails on shapes \(0, 16\)"):
        assert_equivalent(lambda x: sums(x) if len(x) else np.zeros(1, F32), sums, [X])
