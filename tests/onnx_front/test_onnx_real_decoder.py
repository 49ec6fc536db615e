"""distilgpt2, exported with a key-value cache, against onnxruntime over a prompt and its sequel."""

import numpy as np
import pytest
import torch
from building import assert_near, peer

import onednn_ops as dnn
from onednn_ops.bench import exports, models
from onednn_ops.onnx import InferenceSession

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # the exporter's

REPOSITORY, _ = models.EXPORTED["distilgpt2"]
LAYERS, HEADS, WIDTH = 6, 12, 64
PAST = [f"past_key_values.{i}.{part}" for i in range(LAYERS) for part in ("key", "value")]
PROMPT = [464, 3139, 286, 4881, 318, 6342, 13, 383, 3139, 286, 4486, 318]  # of two capitals


class WithPast(torch.nn.Module):
    """Plain tensors in place of the cache object, as optimum-onnx has them."""

    def __init__(self):
        import transformers

        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY)
        self.make_cache = transformers.DynamicCache

    def forward(self, ids, mask, positions, *past):
        cache = self.make_cache()
        for layer in range(LAYERS):
            cache.update(*past[2 * layer : 2 * layer + 2], layer)
        logits = self.model(ids, cache, attention_mask=mask, position_ids=positions).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def feeds_of(tokens, past):
    seen = past[0].shape[2]
    return {
        "input_ids": np.array([tokens]),
        "attention_mask": np.ones((1, seen + len(tokens)), np.int64),
        "position_ids": np.arange(seen, seen + len(tokens))[None],
        **dict(zip(PAST, past, strict=True)),
    }


def blank_past(length):
    return [np.zeros((1, HEADS, length, WIDTH), np.float32) for _ in PAST]


def export(path):
    example = feeds_of(PROMPT[:5], blank_past(3))
    axes = {"input_ids": {1: "new"}, "attention_mask": {1: "all"}, "position_ids": {1: "new"}}
    torch.onnx.export(
        WithPast().eval(),
        (*map(torch.from_numpy, example.values()),),
        str(path),
        input_names=[*example],
        dynamic_axes=axes | {name: {2: "seen"} for name in PAST},
        opset_version=17,
        dynamo=False,
    )


def generate(session, count):
    tokens, past = PROMPT, blank_past(0)
    for _ in range(count):
        logits, *past = session.run(None, feeds_of(tokens, past))
        tokens = [int(logits[0, -1].argmax())]
        yield tokens[0], [logits, *past]


def test_its_tokens_logits_and_cache_are_onnxruntimes():
    path = exports.made_once(exports.cache() / "distilgpt2-with-past-torchscript.onnx", export)
    expected, session = [*generate(peer(path), 8)], InferenceSession(path)
    with dnn.record() as calls:
        actual = [*generate(session, 8)]
    for (token, results), (their_token, their_results) in zip(actual, expected, strict=True):
        assert token == their_token
        assert_near(results, their_results, 1e-4)
    assert "onnx.reference" not in {call.backend for call in calls}
    assert [step.op for step in session.explain()].count("attention") == LAYERS

    # The whole text at once, with no cache, shows that the export did not freeze a length.
    tokens = [token for token, _ in actual]
    logits, *_ = session.run(None, feeds_of(PROMPT + tokens[:-1], blank_past(0)))
    assert logits[0, len(PROMPT) - 1 :].argmax(-1).tolist() == tokens
