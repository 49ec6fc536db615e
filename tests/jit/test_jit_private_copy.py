"""A trace works on a private copy of what the function reaches, and guards all that it read."""

import abc
import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import logging
import sys
import types
import typing
import weakref

import numpy as np
import pytest
import scipy.stats

import onednn_ops as dnn
from onednn_ops.numpy_rules import RULES

pytestmark = pytest.mark.filterwarnings("error:jit")
X = np.arange(1.0, 7.0)


def test_an_attribute_that_was_absent_is_guarded():
    class Scaler:
        gain = 2

        @dnn.jit(strict=True)
        def apply(self, x):
            return x * self.gain + getattr(self, "shift", 0)

    a, b, c = Scaler(), Scaler(), Scaler()
    a.name, b.gain, c.shift = "a", 9, 1
    assert [each.apply(X)[0] for each in (a, b, c, a)] == [2, 9, 3, 2]
    Scaler.shift = 5
    assert a.apply(X)[0] == 7


def test_a_deep_copy_of_changing_options():
    f = dnn.jit(lambda x, options: x * copy.deepcopy(options)["rate"], strict=True)
    assert [f(X, {"rate": rate})[0] for rate in (1.0, 2.0, 3.0)] == [1, 2, 3]


def test_keys_that_are_equal_but_not_the_same():
    f = dnn.jit(lambda table: [x * key for key, x in table.items()], strict=True)
    x = np.arange(3)
    assert [f({key: x})[0].dtype for key in (1, 1.0, True, 1)] == [int, float, int, int]


class Pair(typing.NamedTuple):
    first: np.ndarray
    second: float = 2.0

    def product(self):
        return self.first * self.second * OFFSET[0]


class Base(abc.ABC):
    registry: typing.ClassVar = []

    def __init_subclass__(cls):
        Base.registry.append(cls)

    @abc.abstractmethod
    def forward(self, x):
        return x + OFFSET

    @classmethod
    def twice(cls, x):
        return cls.once(cls.once(x))

    @staticmethod
    def once(x):
        return x - OFFSET


@dataclasses.dataclass(frozen=True)
class Derived(Base):
    w: np.ndarray

    def forward(self, x):
        other = dataclasses.replace(self, w=self.w * 2)
        return super().forward(x) * other.w * isinstance(other, Derived) + self.twice(x)

    def __matmul__(self, x):
        return self.w * x


class Settings(dict):
    __getattr__ = dict.__getitem__


@contextlib.contextmanager
def scaled():
    yield OFFSET * 2


def by_context(x):
    with scaled() as factor:
        return x * factor


@np.errstate(all="ignore")
def quiet(x, w=X * 3, *, k=X * 5):
    return x * w * k + OFFSET


OFFSET = X * 10
LAYER, PAIR, SETTINGS = Derived(X * 7), Pair(X * 4), Settings(w=X * 2)
RECORD = types.SimpleNamespace(w=X * 6, rows=collections.deque([X * 8]))
TABLE = collections.OrderedDict(w=X * 9)
MODULE = types.ModuleType("helpers")
exec("import numpy as np\nW = np.ones(6)\ndef shifted(x): return x + W", vars(MODULE))
STATE = [OFFSET, LAYER.w, PAIR.first, SETTINGS.w, RECORD.w, RECORD.rows[0], TABLE["w"], MODULE.W]


@pytest.mark.parametrize(
    "f",
    [
        LAYER.forward,
        lambda x: LAYER @ x + copy.deepcopy(LAYER).w + vars(LAYER)["w"],
        lambda x: Pair(x * PAIR.product()),
        lambda x: x * SETTINGS.w + RECORD.w + RECORD.rows[-1] * TABLE.get("w"),
        lambda x: MODULE.shifted(x) * MODULE.W + globals()["OFFSET"],
        lambda x: x + sys.modules[__name__].X[0] * np.random.default_rng(1).normal(size=6),
        lambda x: scipy.stats.norm.cdf(x - OFFSET / 10),
        functools.partial(quiet, k=RECORD.w),
        by_context,
        quiet,
    ],
)
def test_all_that_is_reached_is_read_afresh(f):
    jitted = dnn.jit(f, strict=True)
    for array in STATE:
        array += 1
        actual, expected = jitted(X), f(X)
        assert type(actual) is type(expected)
        np.testing.assert_allclose(actual[0], expected[0], rtol=1e-14)
    assert Base.registry == Base.__subclasses__() == [Derived]


@pytest.mark.parametrize("branches", [False, True])
def test_effects_happen_once_in_the_first_call(branches, tmp_path, capsys, caplog):
    log, counts = [], {"calls": 0}

    def f(x):
        print("sum", x.sum())
        logging.getLogger("effects").warning("first %s", x[0])
        with open(tmp_path / "log", "a") as file:
            file.write("line\n")
        log.append("called")
        counts["calls"] += 1
        x += 1
        return x * 2 + 1 if not branches or x[0] > 0 else x

    x = X.copy()
    with pytest.warns(match="branches") if branches else contextlib.nullcontext():
        assert dnn.jit(f)(x)[0] == 5
    assert (log, counts, x[0]) == (["called"], {"calls": 1}, 2)
    assert (capsys.readouterr().out, caplog.messages) == ("sum 21.0\n", ["first 1.0"])
    assert (tmp_path / "log").read_text() == "line\n"


def test_what_cannot_be_copied_matters_only_if_it_is_used():
    rows = iter(np.eye(6))
    f = dnn.jit(lambda x, rows, uses: x * 2 + (next(rows) if uses else 1))
    assert f(X, rows, False)[0] == 3
    with pytest.warns(UserWarning, match="cannot be followed"):
        assert [f(X, rows, True)[0] for _ in range(2)] == [3, 2]


def test_an_index_that_is_never_used_still_raises():
    @dnn.jit(strict=True)
    def f(x, i):
        x[i] * 2
        return x + 1

    for index in (np.array([1]), 1, np.int64(1)):
        assert f(X, index)[0] == f(X, index + 1)[0] == 2
        with pytest.raises(IndexError, match="out of bounds"):
            f(X, index + 9)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("wrong", [lambda a: a.no_such_thing, lambda a: a[1:], lambda a: a[9]])
def test_a_mistake_in_one_of_our_rules_is_an_error(wrong, strict, monkeypatch):
    monkeypatch.setattr(RULES[np.cumsum], "translation", wrong)
    monkeypatch.setattr(RULES[np.cumsum], "_signature", None)
    with pytest.raises(RuntimeError, match="our rule for cumsum failed"):
        dnn.jit(lambda x: np.cumsum(x), strict=strict)(X)


def test_a_trace_keeps_none_of_the_call_s_arrays():
    def f(layer, x, out):
        out[:3] = layer.forward(x)[:3]
        return np.roll(out, 1)

    x, out = X.copy(), X.copy()
    layer, jitted = Derived(X.copy()), dnn.jit(f, strict=True)
    references = [*map(weakref.ref, (x, out, layer.w))]
    gc.disable()
    try:
        jitted(layer, x, out)
        del x, out, layer
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_a_cache_gets_the_original_of_an_object():
    @dataclasses.dataclass(frozen=True)
    class Options:
        scale: float

        @functools.cache  # noqa: B019
        def table(self):
            return np.full(6, self.scale * (type(self) is Options))

    f = dnn.jit(lambda x, options: x * options.table(), strict=True)
    assert [f(X, Options(scale))[0] for scale in (2.0, 3.0)] == [2, 3]


@pytest.mark.parametrize(
    "read", [lambda log, n: len(log), lambda log, n: n[0], lambda log, n: bool(log) + 0]
)
def test_a_tally_that_is_read_runs_as_written(read):
    def make():
        log, count = [], [0]

        def f(x):
            y = x * 2 + read(log, count)
            log.append(1)
            count[0] += 1
            return y

        return f

    ours, theirs = dnn.jit(make()), make()
    with pytest.warns(UserWarning, match="outlives"):
        assert [ours(X)[0] for _ in range(3)] == [theirs(X)[0] for _ in range(3)]
