"""When two results count as the same, and what to say when they do not."""

from collections.abc import Callable, Iterable, Sequence

import ml_dtypes
import numpy as np

from onednn_ops.base.dtypes import F32, F64, Array, DType, is_float
from onednn_ops.base.settings import Call
from onednn_ops.core.op import OPERATORS
from onednn_ops.testing import trees
from onednn_ops.testing.subject import as_results

Slack = Array | float  # the error that is allowed: for each item, or for all

# Adding 4,096 terms one by one strays up to about 60 epsilons from adding them in blocks.
EPSILONS = 128


def epsilon(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.type).eps)


def working_dtype(dtype: DType) -> DType:
    """16-bit results are taken to be computed in fp32."""
    return F32 if dtype.itemsize < 4 else dtype


def exact(x: Array) -> Array:
    return x.astype(np.complex128 if x.dtype.kind == "c" else F64)


def magnitudes(x: Array) -> Array:
    """In float64, with 0 for NaN and infinities."""
    return np.nan_to_num(np.abs(exact(x)), posinf=0)


def is_inexact(dtype: DType) -> bool:
    return is_float(dtype) or dtype.kind == "c"


def typical_size(x: Array) -> float:
    """The median nonzero magnitude, leaving out masks such as -1e9, which would hide the rest."""
    if not is_inexact(x.dtype):
        return 0
    sizes = np.abs(x if x.itemsize >= 4 else x.astype(F32)).ravel()
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    sizes = np.sort(exact(sizes[:: 1 + sizes.size // 4099]))
    jumps = np.flatnonzero((sizes[1:] / 256 > sizes[:-1]) & (sizes[1:] > 1e3))
    count = jumps[0] + 1 if jumps.size else sizes.size
    return float(sizes[count // 2]) if count else 0


def declared_slack(calls: Iterable[Call], expected: Array) -> Slack:
    """The error that the operators which ran are documented to have."""
    slack: Slack = 0
    for name, backend in {(call.op, call.backend) for call in calls}:
        op = OPERATORS.get(name)
        if op and backend != "numpy" and is_float(expected.dtype) and expected.itemsize <= 4:
            ulps, absolute, scaled = (backend == "onednn" and op.onednn_tolerance) or op.tolerance
            size = magnitudes(expected)
            size = size.max(initial=0) if scaled else size
            slack = slack + np.maximum(ulps * epsilon(F32) * size, absolute)
    return slack


def _ulps(a: Array, b: Array) -> int:
    """How many representable values apart two floats are."""
    sign = 1 << (8 * a.itemsize - 1)
    bits = [int(x.astype(x.dtype.type).view(f"u{x.itemsize}")) for x in (a, b)]
    first, second = (sign - n if n >= sign else n for n in bits)
    return abs(first - second)


def worst(what: str, wrong: Array, badness: Array, actual: Array, expected: Array) -> str:
    at = tuple(map(int, np.unravel_index(np.argmax(np.where(wrong, badness, -1)), wrong.shape)))
    got, wanted = np.asarray(actual[at]), np.asarray(expected[at])
    text = f"{wrong.sum()} of {wrong.size} values {what}; worst at index {at}: "
    if not is_float(got.dtype):
        return f"{text}got {got}, expected {wanted}"
    digits = 17 if got.itemsize > 4 else 9
    text += f"got {float(got):.{digits}g}, expected {float(wanted):.{digits}g}"
    measurable = np.isfinite(got) and np.isfinite(wanted) and got.itemsize <= 8
    return f"{text} ({_ulps(got, wanted)} ULP apart)" if measurable else text


def _one_sided(stepped: Array, got: Array, wanted: Array) -> bool:
    """Correct rounding lands on a neighbour seldom, and as often on one side as on the other."""
    if stepped.sum() <= np.count_nonzero(wanted) / 20 or np.unique(wanted[stepped]).size < 2:
        return False
    up = np.sign(got - wanted)[stepped]
    return bool(max(abs(up.mean()), abs((up * np.sign(wanted[stepped])).mean())) > 0.8)


@np.errstate(all="ignore")
def difference(
    actual: Array,
    expected: Array,
    rtol: float | None = None,
    atol: float | None = None,
    slack: Slack = 0,
    scale: float = 0,
) -> str | None:
    """How two arrays differ, if they do. `slack` and `scale` only widen the default tolerance."""
    if actual.shape != expected.shape:
        return f"shape {actual.shape}, expected {expected.shape}"
    if actual.dtype.newbyteorder("=") != expected.dtype.newbyteorder("="):
        return f"dtype {actual.dtype}, expected {expected.dtype}"
    dtype = actual.dtype
    if not is_inexact(dtype):
        wrong = np.asarray(actual != expected)
        apart = np.abs(exact(actual) - exact(expected)) if dtype.kind in "iu" else wrong
        if dtype.kind in "iu" and (rtol or atol):
            wrong &= apart > (atol or 0) + (rtol or 0) * np.abs(exact(expected))
        elif np.any(slack):
            wrong &= (apart > slack) | (slack == 0)
        return worst("differ", wrong, apart, actual, expected) if wrong.any() else None

    if np.array_equal(actual, expected):
        return None
    got, wanted = exact(actual), exact(expected)
    finite = np.isfinite(got) & np.isfinite(wanted)
    wrong = ~(finite | (got == wanted) | np.isnan(got) & np.isnan(wanted))
    if wrong.any():
        text = worst("differ in NaN or infinity", wrong, wrong, actual, expected)
        return f"{text}; no tolerance would pass"
    got, wanted = np.where(finite, got, 0), np.where(finite, wanted, 0)
    error, size, what = np.abs(got - wanted), np.abs(wanted), "differ"
    if not error.any():
        return None
    if rtol is not None or atol is not None:
        allowed = (atol or 0) + (rtol or 0) * size
        wrong = error > allowed
    else:
        working = working_dtype(dtype)
        allowed = EPSILONS * epsilon(working) * (size + max(scale, typical_size(wanted))) + slack
        allowed += 2 * float(np.finfo(working).tiny)  # many kernels flush denormals
        wrong = error > allowed
        if dtype.itemsize < 4:
            normal = np.maximum(size, float(ml_dtypes.finfo(dtype.type).tiny))
            allowed += epsilon(dtype) * 2 ** np.floor(np.log2(normal))
            if (error > allowed).any() or not _one_sided(wrong, got, wanted):
                wrong = error > allowed
            else:
                what = "are rounded to one side, as by truncation"
    if not wrong.any():
        return None
    text = worst(what, wrong, error / np.maximum(allowed, 1e-300), actual, expected)
    # Raised a little, so that the printed figures still pass.
    relative = 1.01 * np.where(error > 0, error / size, 0).max()
    either = f" or rtol={relative:.3g}" if np.isfinite(relative) else ""
    return f"{text}; would pass with atol={1.01 * error.max():.3g}{either}"


def first_problem(
    actual: list[Array],
    expected: list[Array],
    compare: Callable[[int], str | None],
    paths: Sequence[trees.Path] = (),
) -> str | None:
    """The first complaint of `compare(index)` about several results, with the name of that one."""
    if len(actual) != len(expected):
        return f"{len(actual)} results, expected {len(expected)}"
    for i in range(len(actual)):
        if problem := compare(i):
            if len(paths) == len(actual) and any(key.name for key in paths[i]):
                return f"result{trees.spelled(paths[i])}: {problem}"
            return f"result {i}: {problem}" if len(actual) > 1 else problem
    return None


def check_tolerances(name: str, **tolerances: float | None) -> None:
    for key, value in tolerances.items():
        if value is not None and not value >= 0:
            raise ValueError(f"{name}: {key} must be 0 or more, got {value}")


def assert_close(
    actual: object, expected: object, *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Fail unless shapes, dtypes, NaN and infinities match and the values are close.

    The default tolerance follows from the dtype and the size of the data. With `rtol` or `atol`,
    the error may be `atol + rtol * abs(expected)`, and the one left out is 0.
    """
    __tracebackhide__ = True
    check_tolerances("assert_close", rtol=rtol, atol=atol)
    paths, expected_paths = (
        [path for path, _ in trees.result_leaves(x)] for x in (actual, expected)
    )
    try:
        order = trees.paired(paths, expected_paths)
    except trees.DifferentKeys as error:
        raise AssertionError(f"assert_close: {error}") from None
    got, wanted = as_results(actual), as_results(expected)

    def compare(i: int) -> str | None:
        return difference(got[order[i]], wanted[i], rtol, atol)

    if problem := first_problem(got, wanted, compare, expected_paths):
        raise AssertionError(f"assert_close: {problem}")
