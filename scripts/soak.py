"""Runs generated calls, graphs and sessions on every device, in several threads and across forks.

It fails on a mismatch, a crash, a hang or memory growth. A case depends on its number alone.

Memory rises while the bounded caches fill, and is then level, but for oneDNN 3.2's leak with each
convolution that it builds. ONEDNN_OPS_LIBRARY=none shows the rest by itself.
"""

import argparse
import copy
import ctypes
import faulthandler
import gc
import math
import os
import random
import resource
import signal
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl

import onednn_ops as dnn
import onednn_ops.numpy  # now, or a child may inherit its import half done
from onednn_ops.base.distance import relative_error
from onednn_ops.base.dtypes import BF16, F32, F64, Array, is_float
from onednn_ops.base.settings import DEVICES
from onednn_ops.base.spec import spec_of
from onednn_ops.core.op import OPERATORS, Op, Sample
from onednn_ops.onnx import InferenceSession
from onednn_ops.testing import forms, samples

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from generators import numpy_programs, numpy_routes, programs, sized_models, weighted_models

SIDES = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 33, 48, 65, 130, 257, 1031)
LARGEST = 40_000  # items in an operand: enough for several threads
FORMS = [*forms.MEMORY_FORMS.values(), forms.broadcast, forms.channels_last]
SAMPLED = [op for op in OPERATORS.values() if op.samples]
WINDOWED = [op for op in SAMPLED if "channels_last" in op.samples[0].attrs]
AVAILABLE = [name for name in DEVICES if name != "onednn" or dnn.info()["onednn"]]
LASTING = 20  # models whose sessions all threads share, and that are never dropped
ROUND = 5000  # cases between readings of memory
CASES_PER_FORK = 200
PATIENCE = 120  # seconds without a finished case that count as a hang
GROWTH = 48  # MB that the second half of a run may add: that leak, and what the caches hold
M_ARENA_MAX = -8  # from malloc.h


def resized(sample: Sample, pick: random.Random) -> Sample:
    """Sizes that were equal stay equal, and ones stay, so the operands still fit each other."""
    if any(type(operand) is np.ndarray for operand in sample.operands):
        return sample
    shapes = [operand for operand in sample.operands if type(operand) is tuple]
    while True:
        new = {n: n if n == 1 else pick.choice(SIDES) for shape in shapes for n in shape}
        if math.prod(new.values()) <= 10 * LARGEST and all(
            math.prod(map(new.__getitem__, shape)) <= LARGEST for shape in shapes
        ):
            break
    operands = (tuple(map(new.get, x)) if type(x) is tuple else x for x in sample.operands)
    drawn = copy.copy(sample)
    drawn.operands = tuple(operands)
    if sample.spread < 1:  # a recurrent layer's weights must shrink as it grows
        drawn.spread = min(sample.spread, max(new.values()) ** -0.5)
    return drawn


def rewindowed(sample: Sample, pick: random.Random) -> Sample:
    """A convolution or a pooling with a geometry of its own."""
    rank, last = pick.choice([1, 2, 2, 2, 3]), pick.random() < 0.5
    plain = pick.random() < 0.3  # what the special kernels are for

    def each(*choices: int) -> tuple[int, ...]:
        return choices[:1] * rank if plain else tuple(pick.choices(choices, k=rank))

    kernel, strides, dilations = each(3, 1, 2, 3, 5 - rank), each(1, 1, 2, 3), each(1, 1, 1, 2)
    pads = tuple((pick.randrange(k), pick.randrange(k)) for k in kernel)
    room = (70, 14, 3)[rank - 1]
    sizes = [(k - 1) * d + 1 + pick.randrange(room) for k, d in zip(kernel, dilations, strict=True)]
    attrs = {"strides": strides, "pads": pads, "dilations": dilations, "channels_last": last}
    batch, channels, rest = pick.randint(1, 3), pick.choice(SIDES[: 18 - 3 * rank]), []
    if "groups" in sample.attrs:
        attrs["groups"] = groups = pick.choice([1, 1, 2, channels])
        inner = 1 if groups == channels else channels
        filters = groups * pick.choice(SIDES[: 3 if groups > 2 else 16])
        channels = groups * inner
        rest = [(filters, inner, *kernel), pick.choice([None, (filters,)]), None]
    else:
        attrs |= {"kernel": kernel, "ceil_mode": pick.random() < 0.3}
    shape = (batch, *sizes, channels) if last else (batch, channels, *sizes)
    return Sample(shape, *rest, **sample.attrs | attrs)


def disguised(x: Any, pick: random.Random, rng: np.random.Generator) -> Any:
    if type(x) is not np.ndarray or not is_float(x.dtype):
        return x
    if pick.random() < 0.1:
        x = forms.planted(x, pick.choice([np.nan, np.inf, -np.inf, 0]), rng)
    return pick.choice(FORMS)(x) if pick.random() < 0.4 else x


def uncancelled(op: Op, args: list[Any], attrs: dict[str, Any]) -> float:
    """The largest operand, or result before any activation, when none is negative or special."""
    attrs = {name: None if name == "activation" else value for name, value in attrs.items()}
    sizes = [
        np.nan_to_num(np.abs(x.astype(F64)), posinf=0)
        if type(x) is np.ndarray and is_float(x.dtype)
        else x
        for x in args
    ]
    sizes.append(
        np.abs(np.nan_to_num(samples.exact_results(op, sizes, attrs)[0], posinf=0, neginf=0))
    )
    return max(float(x.max(initial=0)) for x in sizes if type(x) is np.ndarray)


def as_underflowed(op: Op, args: list[Any], attrs: dict[str, Any], exact: Array) -> Array:
    """A factor too small for fp32 times an infinity is NaN in NumPy, though infinite in float64."""
    with dnn.device("numpy"):
        plain = op(*args, **attrs)
    plain = plain[0] if type(plain) is tuple else plain
    return np.where(np.isinf(exact) & np.isnan(plain), plain, exact).astype(exact.dtype)


def single_call(number: int, device: str, pick: random.Random) -> str | None:
    op, rng = pick.choice(SAMPLED + 2 * WINDOWED), np.random.default_rng(number)
    sample = pick.choice(op.samples)
    drawn = (rewindowed if op in WINDOWED else resized)(sample, pick)
    dtype = pick.choice([F32, F32, BF16])
    args, attrs = samples.operands(drawn, dtype, rng), drawn.attrs
    try:
        op.result_specs([*map(spec_of, args)], attrs)
    except ValueError:  # the op wants particular sizes
        args, attrs = samples.operands(sample, dtype, rng), sample.attrs
    if "scale" in attrs:  # as attention is used; large scores would magnify their rounding
        attrs = attrs | {"scale": attrs["scale"] / args[0].shape[-1] ** 0.5}
    args = [disguised(x, pick, rng) for x in args]
    exact = samples.exact_results(op, args, attrs)[0]
    status, detail, _ = samples.verdict(op, device, args, attrs, exact)
    if status == "unsupported":
        status, detail, _ = samples.verdict(op, device := "auto", args, attrs, exact)
    if status == "failed":
        exact, scale = as_underflowed(op, args, attrs, exact), uncancelled(op, args, attrs)
        status, detail, _ = samples.verdict(op, device, args, attrs, exact, scale)
    if status == "passed":
        return None
    given = [f"{x.dtype}{x.shape} by {x.strides}" if type(x) is np.ndarray else x for x in args]
    return f"{op.name} of {given}, {attrs}: {detail}"


def graph(number: int, device: str, pick: random.Random) -> str | None:
    f = programs.random_program(number)
    with dnn.device("numpy"):
        expected = f(*f.inputs)
    program = programs.compiled(f, f.inputs, shapes_known=pick.random() < 0.5, device=device)
    programs.assert_agree(program(*f.inputs), expected)
    return None


def numpy_program(number: int, device: str, pick: random.Random) -> str | None:
    program, route = numpy_programs.generate(number), pick.choice(["namespace", "jit"])
    if device == "onednn" and "log" in program.source():
        device = "auto"  # oneDNN's log has a wider tolerance, which only single calls allow for
    with dnn.device(device):
        problem = numpy_routes.check(program, route).problem
        return problem and f"{problem}\n{numpy_routes.reduced(program, route)}"


def disagreement(actual: object, expected: object, limit: float) -> str | None:
    error = relative_error(actual, expected)
    return None if error <= limit else f"a relative error of {error:.2g}, over {limit:g}"


@dnn.jit
def in_doubles(x: Array, w: Array) -> list[Array]:
    h = np.tanh(x @ w) * np.exp(-(x[:, :1] ** 2)) + np.sqrt(np.abs(x[:, -1:]))
    return [h, (h * h).sum(axis=0), h.max(axis=1)]


def float64_shapes(number: int, device: str, pick: random.Random) -> str | None:
    """One jitted function meets every shape, and never rounds to fp32."""
    rng, (k, n) = np.random.default_rng(number), pick.choices((3, 16, 65), k=2)
    args = rng.standard_normal((pick.randint(1, 600), k)), rng.standard_normal((k, n))
    with dnn.device(device):
        return disagreement(in_doubles(*args), in_doubles.__wrapped__(*args), 1e-13)


def sessions(seed: int, device: str) -> tuple[InferenceSession, InferenceSession, Callable]:
    """One on the device, one on NumPy to judge it, and what makes their feeds."""
    model, feeds, precision = weighted_models.weighted_model(seed)
    ours, judge = (
        InferenceSession(model, precision=precision, device=d) for d in (device, "numpy")
    )
    return ours, judge, feeds


lasting_sessions = cache(sessions)


def lasting_session(number: int, device: str, pick: random.Random) -> str | None:
    ours, judge, make_feeds = lasting_sessions(pick.randrange(LASTING), device)
    feeds = make_feeds(np.random.default_rng(number))
    return disagreement(ours.run(None, feeds), judge.run(None, feeds), 1e-5)


def dropped_session(number: int, device: str, pick: random.Random) -> str | None:
    ours, judge, make_feeds = sessions(number, device)
    for feeds in map(make_feeds, [np.random.default_rng(number)] * 2):
        if problem := disagreement(ours.run(None, feeds), judge.run(None, feeds), 1e-5):
            return problem
    program = weakref.ref(ours._latest)
    del ours
    return program() and "the session's program, with its weights, outlived it"


def sized_session(number: int, device: str, pick: random.Random) -> str | None:
    """Shape arithmetic, masks and branches, at sizes that include 0 and 1."""
    model = sized_models.sized_model(number)
    ours, judge = (InferenceSession(model, device=name) for name in (device, "numpy"))
    for feeds in (sized_models.feeds(3 * number + i) for i in range(3)):
        for actual, expected in zip(ours.run(None, feeds), judge.run(None, feeds), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4, strict=True)
    return None


KINDS: dict[Callable[..., str | None], int] = {
    single_call: 81,
    graph: 8,
    numpy_program: 3,
    float64_shapes: 3,
    lasting_session: 3,
    dropped_session: 1,
    sized_session: 1,
}


def run_case(number: int) -> bool:
    pick = random.Random(f"case {number}")
    [kind] = pick.choices([*KINDS], [*KINDS.values()])
    device = pick.choice(AVAILABLE + AVAILABLE[:-1])  # NumPy, the last, has the least to show
    try:
        with np.errstate(all="ignore"):
            problem = kind(number, device, pick)
    except Exception:
        problem = traceback.format_exc(-3)
    if problem:
        say(f"FAILED {kind.__name__} on {device}: {problem}\n{replay(number, 1)}")
    return not problem


def replay(first: int, count: int) -> str:
    return f"  replay: python scripts/soak.py --seed {first} --count {count}"


def say(text: str) -> None:
    os.write(1, f"{text}\n".encode())  # a child may inherit sys.stdout's lock taken


def use_one_heap() -> None:
    """glibc never gives back the free end of a thread's own heap, which looks like growth."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(M_ARENA_MAX, 1)


def megabytes() -> float:
    """Resident memory, less the libraries' code, which is paged in as cases reach it."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    _, resident, from_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - from_files) * resource.getpagesize() / 2**20


def in_child(numbers: list[int]) -> int:
    """Runs cases in a fork, and returns how many failed. All did if it died or hung."""
    if not (child := os.fork()):
        failures = len(numbers)
        try:
            failures = sum(not run_case(number) for number in watched(numbers))
        finally:
            os._exit(failures)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code < 0:
        cause = "hung" if -code == signal.SIGALRM else f"died of {signal.Signals(-code).name}"
        say(f"FAILED: a child {cause}\n{replay(numbers[0], len(numbers))}")
    return len(numbers) if code < 0 else code


def watched(items: Iterable[Any]) -> Iterator[Any]:
    """The alarm needs neither the GIL nor a thread, so it ends any kind of hang."""
    for item in items:
        signal.alarm(PATIENCE)
        yield item


def soak(numbers: range, deadline: float, threads: int) -> Counter[str]:
    """Threads share the numbers with children that are forked while they work."""
    queue, tallies = iter(numbers), [Counter[str]() for _ in range(threads + 1)]
    batch = min(CASES_PER_FORK, len(numbers) // 8)

    def work(tally: Counter[str]) -> None:
        while time.monotonic() < deadline and (number := next(queue, None)) is not None:
            tally.update(cases=1, failures=not run_case(number))

    workers = [threading.Thread(target=work, args=[tally]) for tally in tallies[1:]]
    for worker in workers:
        worker.start()
    while time.monotonic() < deadline and (taken := [*islice(queue, batch)]):
        signal.alarm(2 * PATIENCE)  # a child that hangs reports first
        tallies[0].update(cases=len(taken), forks=1, failures=in_child(taken))
    for worker in watched(workers):  # one that hung is found here
        worker.join()
    signal.alarm(0)
    return sum(tallies, Counter())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000, help="how many cases")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this")
    parser.add_argument("--seed", type=int, default=0, help="the first case's number")
    parser.add_argument("--threads", type=int, default=3)
    options = parser.parse_args()
    if options.count < 1 or options.threads < 1 or options.seed < 0 or not options.seconds > 0:
        parser.error("--count, --seconds and --threads must be positive, and --seed not negative")
    warnings.simplefilter("ignore")
    use_one_heap()
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    # OpenBLAS stops its workers at a fork, even in the middle of another thread's product.
    threadpoolctl.threadpool_limits(1, user_api="blas")

    # A child that is forked while another thread imports a module waits for that module for ever.
    dnn.jit(lambda x: x + 1)(np.ones(1))
    np.testing.assert_allclose(np.random.default_rng(0).normal(size=0), [])
    sized_session(0, "auto", random.Random(0))

    start, total, sizes = time.monotonic(), Counter[str](), []
    deadline, end = start + options.seconds, options.seed + options.count
    for first in range(options.seed, end, ROUND):
        numbers = range(first, min(first + ROUND, end))
        say(
            f"cases {first} to {numbers[-1]}; after a crash or a hang,{replay(first, len(numbers))}"
        )
        total += soak(numbers, deadline, options.threads)
        sizes.append(megabytes())
        say(f"  {total['failures']} failures, {sizes[-1]:.0f} MB, {time.monotonic() - start:.0f} s")
        if time.monotonic() >= deadline:
            break
    growth = sizes[-1] - max(sizes[: (len(sizes) + 1) // 2])
    say(
        f"{total['cases']} cases on {', '.join(AVAILABLE)}, {total['forks']} forks, "
        f"{total['failures']} failures, {time.monotonic() - start:.0f} s, "
        f"{sizes[-1]:.0f} MB ({growth:+.0f} MB in the second half)"
    )
    if growth > GROWTH:
        say(f"FAILED: memory grew by more than {GROWTH} MB")
    return int(total["failures"] > 0 or growth > GROWTH)


if __name__ == "__main__":
    sys.exit(main())
