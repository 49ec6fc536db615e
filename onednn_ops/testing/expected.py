"""What a test expects, brought into a form that a result can be compared with."""

from collections.abc import Callable, Sequence

import numpy as np

from onednn_ops.base.dtypes import BF16, F32, F64, SCALARS, Array, Number, is_float

# How far apart bf16 numbers are at most, beside their size.
STEP = 2.0**-7


def conformed(
    expected: Sequence[Array | Number], actual: Sequence[Array], loosely: bool = False
) -> list[Array]:
    """A Python number takes the shape and the dtype of a result of one item.

    `loosely`, as Paddle and Caffe2 compare, an array takes its result's dtype and unit axes.
    """
    paired = [_conformed(x, y, loosely) for x, y in zip(expected, actual, strict=False)]
    return [*paired, *map(np.asarray, expected[len(paired) :])]


@np.errstate(all="ignore")
def _conformed(expected: Array | Number, actual: Array, loosely: bool) -> Array:
    array, is_number = np.asarray(expected), type(expected) in SCALARS
    if not (loosely or is_number):
        return array
    if array.squeeze().shape == actual.squeeze().shape:
        array = array.reshape(actual.shape)
    if array.dtype.kind not in "biufV" + actual.dtype.kind:
        return array
    if actual.dtype == BF16 and is_float(array.dtype) and not is_number:
        return array  # `forgiven` needs what rounding would lose
    cast = array.astype(actual.dtype)
    # An integer result must not be excused by cutting 2.5 down to 2.
    return cast if actual.dtype.kind not in "biu" or np.array_equal(cast, array) else array


@np.errstate(all="ignore")
def forgiven(
    f: Callable[..., Sequence[Array]],
    inputs: Sequence[Array],
    actual: Sequence[Array],
    expected: Sequence[Array],
) -> list[Array]:
    """`expected`, with the actual value in place of each that bf16 data can explain.

    Paddle's tests work out the answer in fp32, and then cut the inputs short. So each input stood
    for some number up to a step away, and `f` shows how far that can move its results.
    """
    rng = np.random.default_rng(0)

    def results(share: Callable[[Array], Array | float]) -> list[Array]:
        moved = (
            x.astype(F32) * F32.type(1 + STEP * share(x)) if x.dtype == BF16 else x for x in inputs
        )
        return [np.asarray(y, F64) if is_float(y.dtype) else y for y in f(*map(np.asarray, moved))]

    centre = results(lambda x: 0)
    others = [results(lambda x: 1), *(results(lambda x: rng.random(x.shape)) for _ in range(8))]
    mended = []
    for i, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if got.shape == wanted.shape and is_float(got.dtype) and is_float(wanted.dtype):
            shifts = np.nan_to_num([np.abs(ys[i] - centre[i]) for ys in others], posinf=0).max(0)
            # A few draws leave some items still by chance; the largest shifts may be at kinks.
            typical = np.quantile(shifts, 0.9) if shifts.size else 0
            # The result and what is expected of it have each been rounded as well.
            allowed = 1.5 * (shifts + typical + STEP * np.abs(got.astype(F64)))
            near = (np.abs(got.astype(F64) - wanted.astype(F64)) <= allowed) & np.isfinite(got)
            wanted = np.where(near, got, wanted.astype(got.dtype))
        mended.append(wanted)
    return mended
