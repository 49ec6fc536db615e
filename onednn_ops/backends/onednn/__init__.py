"""Steps for oneDNN's primitives."""

from onednn_ops.backends.onednn import recurrent, rows, windows
from onednn_ops.backends.onednn.functions import Function, PostOp, Spelling
from onednn_ops.backends.onednn.lowerings import (
    binary,
    cast,
    eltwise,
    reduce,
    reorder,
    widening_pieces,
)
from onednn_ops.backends.onednn.products import matmul

__all__ = [
    "recurrent", "rows", "windows", "Function", "PostOp", "Spelling", "widening_pieces",
    "binary", "cast", "eltwise", "matmul", "reduce", "reorder",
]  # fmt: skip
