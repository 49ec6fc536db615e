"""The operators on quantised values that onnxruntime adds to ONNX."""
