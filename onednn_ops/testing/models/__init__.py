"""Comparing whole ONNX models: two runtimes, or two versions."""
