"""ONNX's operators written in ours, one file for each family."""

from onednn_ops.onnx.converters import (  # noqa: F401  (importing a family declares it)
    attention,
    blocks,
    control,
    einsum,
    elementwise,
    indexing,
    layers,
    padding,
    quantised,
    random,
    ranges,
    rare,
    recurrent,
    reductions,
    resize,
    selection,
    shapes,
)
from onednn_ops.onnx.converters.registry import find_converter

__all__ = ["find_converter"]
