"""Steps for oneDNN's primitives."""

from onednn_ops.backends.onednn import windows
from onednn_ops.backends.onednn.lowerings import (
    PostOp,
    binary,
    cast,
    eltwise,
    layer_norm,
    matmul,
    reduce,
    reorder,
    softmax,
    widening_pieces,
)

__all__ = [
    "windows", "PostOp", "widening_pieces",
    "binary", "cast", "eltwise", "layer_norm", "matmul", "reduce", "reorder", "softmax",
]  # fmt: skip
