"""Hypothesis strategies for arrays, bf16, layouts and devices."""

from typing import Any

import numpy as np

from onednn_ops.backends.machine import info
from onednn_ops.base.dtypes import BF16, FLOATS, Array, DType, is_float
from onednn_ops.base.settings import DEVICES
from onednn_ops.testing.forms import LAYOUTS

try:
    from hypothesis import strategies as st
except ImportError as error:
    raise ImportError(
        "onednn_ops.testing.strategies needs hypothesis: pip install 'onednn_ops[testing]'"
    ) from error

__all__ = ["arrays", "bf16_arrays", "devices", "dtypes", "layouts", "shapes"]


def shapes(
    min_dims: int = 1, max_dims: int = 4, min_side: int = 1, max_side: int = 9
) -> st.SearchStrategy[tuple[int, ...]]:
    sides = st.integers(min_side, max_side)
    return st.lists(sides, min_size=min_dims, max_size=max_dims).map(tuple)


def dtypes() -> st.SearchStrategy[DType]:
    """fp32 and bf16."""
    return st.sampled_from(FLOATS)


def layouts(ndim: int = 4) -> st.SearchStrategy[str]:
    """Axis orders for `convert_layout`, such as "NCHW" and "NHWC"."""
    letters = {2: "NC", 3: "NCW", 4: "NCHW", 5: "NCDHW"}
    if ndim not in letters:
        raise ValueError(f"layouts: ndim must be 2 to 5, got {ndim!r}")
    return st.permutations(letters[ndim]).map("".join)


def devices() -> st.SearchStrategy[str]:
    """The devices that this machine has."""
    return st.sampled_from([name for name in DEVICES if name != "onednn" or info()["onednn"]])


def _strategy(value: Any) -> st.SearchStrategy[Any]:
    return value if isinstance(value, st.SearchStrategy) else st.just(value)


def arrays(
    shape: Any = None, dtype: Any = np.float32, *, strided: bool = True, special: bool = False
) -> st.SearchStrategy[Array]:
    """Standard normal values. `shape` and `dtype` are values or strategies.

    `strided` varies the order in memory; `special` plants NaN, infinities and zeros. The values
    come from a drawn seed, since Hypothesis's own arrays are mostly one repeated number.
    """

    def build(shape: Any, dtype: Any, seed: int, layout: str, planted: list[float]) -> Array:
        if not is_float(np.dtype(dtype)):
            raise TypeError(f"arrays: expected a float dtype, got {np.dtype(dtype)}")
        rng = np.random.default_rng(seed)
        x = np.asarray(rng.standard_normal(shape)).astype(dtype)
        for value in planted if x.size else ():
            x.flat[rng.integers(x.size)] = value
        return LAYOUTS[layout](x)

    return st.builds(
        build,
        shapes() if shape is None else _strategy(shape),
        _strategy(dtype),
        st.integers(0, 2**32 - 1),
        st.sampled_from([*LAYOUTS] if strided else ["contiguous"]),
        st.lists(st.sampled_from([np.nan, np.inf, -np.inf, 0.0, -0.0]), max_size=3 * special),
    )


def bf16_arrays(
    shape: Any = None, *, strided: bool = True, special: bool = False
) -> st.SearchStrategy[Array]:
    return arrays(shape, BF16, strided=strided, special=special)
