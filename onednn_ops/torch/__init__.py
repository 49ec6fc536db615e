"""The backend "onednn_ops" of torch.compile, which finds it by its entry point."""

from importlib.util import find_spec

if missing := [name for name in ("torch", "onnx", "onnxscript") if find_spec(name) is None]:
    raise ImportError(f"this backend needs {', '.join(missing)}: pip install 'onednn_ops[torch]'")
