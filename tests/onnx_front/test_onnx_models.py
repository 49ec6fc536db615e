"""Real models against onnxruntime. ONEDNN_OPS_HEAVY_MODELS=1 adds more that need exporting."""

import os
from collections import Counter

import numpy as np
import onnx
import pytest
from building import assert_agrees, floats
from real_models import HEAVY

from onednn_ops.bench import models

LIGHT = ["bvlc_alexnet", "densenet121", "inception_v1", "inception_v2", "resnet50"]
LIGHT += ["shufflenet", "squeezenet", "vgg19", "zfnet512"]
ALWAYS = "resnet-50", "torchscript"  # the light models' weights are all equal, which hides faults
FUSED = {
    "minilm": {"attention": 6, "layer_norm": 13, "gelu": 6},
    "distilgpt2": {"attention": 6, "layer_norm": 13, "gelu": 6},
    "distilbert": {"attention": 6, "layer_norm": 13, "gelu": 6},
    "vit": {"attention": 12, "layer_norm": 25, "gelu": 12},
    "resnet-50": {"conv": 53, "relu": 49, "add": 0},
}


def check(name, *exporter):
    padded = models.feeds(name, batch=3, length=21)
    if "attention_mask" in padded:
        padded["attention_mask"][1, 5:] = padded["attention_mask"][2, 17:] = 0
    path = models.path(name, *exporter)
    session = assert_agrees(path, models.feeds(name, length=16), padded, limit=1e-4)
    steps = Counter(part for step in session.explain() for part in step.op.split("+"))
    assert {op: steps[op] for op in FUSED[name]} == FUSED[name]


def test_minilm():
    check("minilm")


@pytest.mark.parametrize(("name", "exporter"), HEAVY)
def test_exported_model(name, exporter):
    if (name, exporter) != ALWAYS and not os.environ.get("ONEDNN_OPS_HEAVY_MODELS"):
        pytest.skip("a heavy model")
    check(name, exporter)


@pytest.mark.parametrize("name", LIGHT)
@pytest.mark.slow
def test_light_model(name):
    made = onnx.load(models.path(f"light_{name}"))
    # All their weights are equal, so a softmax would be uniform whatever came before it.
    if (last := made.graph.node[-1]).op_type == "Softmax":
        last.CopyFrom(onnx.helper.make_node("Identity", last.input, last.output))
    stored = {tensor.name for tensor in made.graph.initializer}
    (name,) = (info.name for info in made.graph.input if info.name not in stored)
    assert_agrees(made, {name: np.abs(floats(1, 3, 224, 224))}, limit=1e-4)
