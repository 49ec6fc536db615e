"""ONNX's operators written in ours, one file for each family."""

from onednn_ops.onnx.converters import (  # noqa: F401  (importing a family declares it)
    attention,
    block_quantised,
    blocks,
    control,
    einsum,
    elementwise,
    fused,
    fused_norms,
    group_query,
    indexing,
    layers,
    multi_head,
    padding,
    pooling,
    qlinear,
    quantised,
    random,
    ranges,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    shapes,
    signals,
    tabular,
)
from onednn_ops.onnx.converters.registry import find_converter, find_foreign, has_converter

__all__ = ["find_converter", "find_foreign", "has_converter"]
