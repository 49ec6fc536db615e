"""Run ONNX models, with onnxruntime's interface. Needs the `onnx` extra."""

from importlib.util import find_spec

if find_spec("onnx") is None:
    raise ImportError("onednn_ops.onnx needs the onnx package: pip install 'onednn_ops[onnx]'")

from onednn_ops.onnx import backend
from onednn_ops.onnx.io_binding import IOBinding as IOBinding
from onednn_ops.onnx.options import ExecutionMode as ExecutionMode
from onednn_ops.onnx.options import ExecutionOrder as ExecutionOrder
from onednn_ops.onnx.options import (
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    get_available_providers,
)
from onednn_ops.onnx.ort_value import OrtValue as OrtValue
from onednn_ops.onnx.session import InferenceSession
from onednn_ops.onnx.switching import install

__all__ = [
    "InferenceSession", "install", "backend",
    "SessionOptions", "RunOptions", "GraphOptimizationLevel", "get_available_providers",
]  # fmt: skip
