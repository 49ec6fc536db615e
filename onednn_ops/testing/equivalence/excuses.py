"""Where two right kernels may differ: beside NaN or infinity, and in rows that are all masked.

Each function returns the expected results, changed to agree with the actual ones in such places.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onednn_ops.base.dtypes import Array, is_float
from onednn_ops.testing.closeness import exact, typical_size
from onednn_ops.testing.sensitivity import ask, shapes
from onednn_ops.testing.subject import Subject, is_float_array


def _standing_in(x: Any, factor: float) -> Any:
    """With finite values for the others, of an infinity's sign if `factor` is positive."""
    if not is_float_array(x) or np.isfinite(x).all():
        return x
    wide = exact(x)
    size = factor * (1 + np.abs(wide[np.isfinite(wide)]).max(initial=0))
    size = np.clip(size, -6e4, 6e4) if x.itemsize < 4 else size
    return np.nan_to_num(wide, nan=size, posinf=size, neginf=-size).astype(x.dtype)


@np.errstate(all="ignore")
def beside_nonfinite(
    reference: Subject, inputs: Sequence[Any], actual: list[Array], expected: list[Array]
) -> list[Array]:
    low, middle, high = (
        ask(reference, [_standing_in(x, factor) for x in inputs], actual)
        for factor in (-1e4, 0, 1e4)
    )
    if not (low and middle and high) or shapes(actual) != shapes(expected):
        return expected
    floats = [x for x in inputs if is_float_array(x)]
    infinite = any(np.isinf(x).any() for x in floats)
    mended = list(expected)
    for i, (a, e) in enumerate(zip(actual, expected, strict=True)):
        if not (is_float(a.dtype) and is_float(e.dtype)):
            continue
        got, wanted = exact(a), exact(e)
        # 0 times NaN is NaN, so a masked item shows or not with the way that it is masked.
        unmoved = (low[i] == middle[i]) & (middle[i] == high[i])
        wanted = np.where(unmoved, exact(middle[i]), wanted)
        free = unmoved & ~np.isfinite(got)
        # Where items mix, an infinity may turn to NaN, as in a running mean or a complex product.
        lone = len(floats) == 1 and np.isinf(e).sum() == 1
        if not (lone and np.array_equal(np.isinf(floats[0]), np.isinf(e))):
            free |= np.isinf(wanted) & np.isnan(got)
        if len(floats) > 1 and infinite:
            # An answer that large values do not approach is an accident of the reference's.
            near = np.isclose(wanted, exact(high[i]), 0.01, 0.01 * typical_size(e))
            free |= np.isfinite(wanted) & ~near
        if len(floats) > 2 and e.ndim > 1:
            # PyTorch's attention gives zeros for a row of scores of -inf, or a short one of NaN.
            blank = (got == 0) | ((wanted == 0) & np.isnan(got))
            free |= blank.all(-1, keepdims=True)
        mended[i] = np.where(free, got, wanted).astype(e.dtype)
    return mended


def in_masked_rows(
    reference: Subject, opened: Sequence[Any], actual: list[Array], expected: list[Array]
) -> list[Array]:
    """`opened` are the inputs with the first item of each row unmasked.

    A reference that masks with -1e9 averages what it should not see, if it can see nothing else.
    Its zeros are meant, though, and NaN is never as good as a number.
    """
    others = ask(reference, opened, actual)
    if not others or shapes(actual) != shapes(expected):
        return expected
    mended = list(expected)
    for i, (a, e, other) in enumerate(zip(actual, expected, others, strict=True)):
        if is_float(a.dtype) and is_float(e.dtype):
            moved = (e != other) | (np.mean(e != other) > 0.5)
            free = moved & (e != 0) & np.isfinite(e) & np.isfinite(a)
            mended[i] = np.where(free, a.astype(e.dtype), e)
    return mended
