"""Steps for oneDNN's primitives."""

from onednn_ops.backends.onednn import probes, recurrent, windows
from onednn_ops.backends.onednn.functions import Function, PostOp, Spelling
from onednn_ops.backends.onednn.lowerings import (
    binary,
    cast,
    eltwise,
    layer_norm,
    reduce,
    reorder,
    softmax,
    widening_pieces,
)
from onednn_ops.backends.onednn.products import matmul

__all__ = [
    "probes", "recurrent", "windows", "Function", "PostOp", "Spelling", "widening_pieces",
    "binary", "cast", "eltwise", "layer_norm", "matmul", "reduce", "reorder", "softmax",
]  # fmt: skip
