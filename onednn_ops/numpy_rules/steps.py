"""Functions that stay in NumPy, of which there is something to know."""

from typing import Any

import numpy as np

from onednn_ops.numpy_rules.rule import Rule, method

_function: Any
for _function in (np.result_type, np.iscomplexobj, np.isrealobj, np.can_cast):
    Rule(_function, role="describes")

for _function in (
    np.put,
    np.putmask,
    np.place,
    np.fill_diagonal,
    np.put_along_axis,
    *map(method, ("put", "partition")),
):
    Rule(_function, role="writes")
Rule(method("sort"), role="writes", total=True)

Rule(np.nonzero, method=True, ragged=True, total=True)
for _function in (
    *(np.flatnonzero, np.argwhere, np.extract, np.trim_zeros, np.compress, method("compress")),
    *(np.unique, np.unique_values, np.unique_counts),
    *(np.intersect1d, np.union1d, np.setdiff1d, np.setxor1d),
):
    Rule(_function, ragged=True, total=True)

for _function in (np.atleast_3d, np.broadcast_arrays, np.real, *map(method, ("conj", "conjugate"))):
    Rule(_function, may_share=True, total=True)

for _function in (np.argsort, np.prod, np.round, np.searchsorted):
    Rule(_function, method=True, total=True)
for _function in (np.argpartition, np.choose):
    Rule(_function, method=True)
for _function in (
    *(np.sort, np.median, np.tile, np.diag, np.trace, np.imag, np.append, np.interp, np.cov),
    *(np.convolve, np.correlate, np.kron, np.inner, np.vdot, np.nan_to_num, np.isclose),
    *(np.nansum, np.nanmean, np.nanmax, np.nanmin, np.gradient, method("view")),
):
    Rule(_function, total=True)
