"""Benchmarks as data: a suite holds cases, and a case holds one set-up function for each side."""

import importlib.util
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from onednn_ops.base.dtypes import Array

Call = Callable[[], Any]
Ran = Sequence[tuple[str, str]]  # the backends and kernels of a call
Own = tuple[str, str | None]  # the paths of a user's model and inputs
Setup = Callable[..., Call]  # takes the inputs, is not timed, and returns the call to time


@dataclass(frozen=True)
class Series:
    """In place of a call: several that are made in order, each at sizes of its own."""

    calls: Sequence[Call]

    def __call__(self) -> list[object]:
        return [call() for call in self.calls]


@dataclass(frozen=True)
class Resetting:
    """In place of a call that spoils its inputs: `reset` comes before each, and is not timed."""

    call: Call
    reset: Callable[[], None]

    def __call__(self) -> object:
        self.reset()
        return self.call()


@dataclass(frozen=True)
class Side:
    """One contestant, which runs in a process of its own."""

    name: str
    # Imported before onednn_ops, so that a peer's thread pool starts with its own settings.
    module: str
    to_numpy: Callable[[Any], Array] = np.asarray

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None


@dataclass(frozen=True)
class Case:
    """One row. A peer whose call returns None does only part of the work and is not checked."""

    name: str
    inputs: Callable[[], Sequence[Any]]  # must give the same values in every process
    sides: Mapping[Side, Setup]
    reference: Callable[..., object] | None  # the expected array or list of them, from the inputs
    tolerance: float = 0.0  # relative L2 error; 0 asks for the same bits
    flops: int | Callable[..., int] = 0  # those really done, or a function of the inputs
    bytes_moved: int = 0
    device: str | None = None  # overrides --device
    # All but "repeated" get a new process in each round. "first" times one call. Of a `Series`,
    # "unseen" is the mean call, and "first-extra" the median of a call's time less its repeat's.
    timing: Literal["repeated", "first", "unseen", "first-extra"] = "repeated"
    unit: str | None = None  # what each call makes one of, to show so many a second
    counts: bool = True  # towards the suite's targets
    # All sides in our process, on the same arrays. Between processes, where pages happen to lie
    # moves the time of one and the same NumPy call by more than a small overhead would.
    shared: bool = False
    # What to say of the row, given what each side ran and its time.
    remark: Callable[[Mapping[str, Ran], Mapping[str, float]], str | None] | None = None


@dataclass(frozen=True)
class Suite:
    """Cases that share their targets. Speedups are the baseline's time over ours."""

    name: str
    summary: str
    cases: Sequence[Case]
    against: Sequence[Side]  # other peers are shown, but do not count
    baseline: Callable[[Iterable[float]], float] = min  # of those peers' times
    mean_speedup: float | None = None  # least geometric mean
    floor_speedup: float | None = None  # least for any row
    extra_seconds: float | None = None  # most that any row may take over the baseline
    extra_share: float = 0.0  # or this share of the baseline's time, where that is more
    most_seconds: float | None = None  # most that any row may take
    memory_ratio: float | None = None  # most for any row's peak memory over the peers' least
    only_when_named: bool = False  # it downloads, is slow or needs an extra
    own: Own | None = None  # if the suite is made of those
    why_empty: str | None = None  # what to tell a user who asks for it, if it has no cases


OURS = Side("onednn_ops", "onednn_ops")
NUMPY = Side("NumPy", "numpy")
NUMBA = Side("Numba", "numba")


def plain(function: Callable[..., object]) -> Setup:
    """The set-up that passes the inputs as they are."""
    return lambda *inputs: lambda: function(*inputs)


def normal(shape: Sequence[int], dtype: DTypeLike = np.float32, seed: int = 0) -> Array:
    """Normal values. Large arrays repeat a block whose prime length lines up with no axis."""
    length = min(int(np.prod(shape)), 1_000_003)
    block = np.random.default_rng(seed).standard_normal(length, dtype=np.float32)
    return np.resize(block.astype(dtype), shape)


def shape_name(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))
