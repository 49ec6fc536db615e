"""Downloads and exports the models of test_onnx_models.py ahead of time, and prints their paths."""

from onednn_ops.bench import models

HEAVY = [(name, exporter) for exporter in models.EXPORTERS for name in models.EXPORTED]

if __name__ == "__main__":
    print(models.path("minilm"), flush=True)
    for name, exporter in HEAVY:
        print(models.path(name, exporter), flush=True)
