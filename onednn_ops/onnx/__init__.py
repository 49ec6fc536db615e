"""Run ONNX models, with onnxruntime's interface. Needs the `onnx` extra."""

from importlib.util import find_spec

if find_spec("onnx") is None:
    raise ImportError("onednn_ops.onnx needs the onnx package: pip install 'onednn_ops[onnx]'")

from onednn_ops.onnx import backend
from onednn_ops.onnx.session import InferenceSession

__all__ = ["InferenceSession", "backend"]
