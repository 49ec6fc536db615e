"""Steps for our own kernels, which are in csrc/kernels."""

from onednn_ops.backends.native import products, recurrent, windows
from onednn_ops.backends.native.assignment import assign
from onednn_ops.backends.native.copies import (
    copy,
    copy_into,
    in_native_byte_order,
    join,
    require_dtype,
    require_plain_data,
    reshape,
    reshape_in_order,
    zero_into,
)
from onednn_ops.backends.native.guards import FINITE, NOT_NAN, guard
from onednn_ops.backends.native.indexing import flat_index, scatter, take
from onednn_ops.backends.native.maps import (
    arange,
    as_term,
    convert,
    dense,
    evaluate,
    evaluate_into,
    result_order,
    sizes,
)
from onednn_ops.backends.native.rows import by_rows, contract, cross, cumsum, reduce, search

__all__ = [
    "products", "recurrent", "windows",
    "assign", "copy", "copy_into", "in_native_byte_order", "join", "reshape", "reshape_in_order",
    "require_dtype", "require_plain_data", "zero_into",
    "as_term", "convert", "dense", "evaluate", "evaluate_into", "result_order", "sizes",
    "by_rows", "contract", "cross", "cumsum", "reduce", "search",
    "FINITE", "NOT_NAN", "guard",
    "arange", "flat_index", "scatter", "take",
]  # fmt: skip
