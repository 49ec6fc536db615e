"""Audits MiniLM and distilgpt2 in bf16 on real sentences. It downloads both models.

Needs onnx, transformers and, to export distilgpt2 once, PyTorch.
"""

import sys
from typing import Any

import numpy as np
from transformers import AutoTokenizer

from onednn_ops.bench import models
from onednn_ops.precision import audit

SENTENCES = [
    "The ferry leaves at seven, unless the fog comes back.",
    "She planted tomatoes along the south wall.",
    "Nobody had told the new clerk where the keys were kept.",
    "Rain is likely by the evening.",
    "The bridge was closed for repairs, so we took the long road through the hills.",
    "Add the flour slowly and stir until the batter is smooth.",
    "His second novel sold far better than his first.",
    "The committee will meet again on Thursday to discuss the budget.",
    "A small dog was asleep under the table.",
    "Prices rose faster than wages for the third year in a row.",
    "Turn left at the library and walk until you see the river.",
    "The test failed because the disk was full.",
    "Most of the stars we can see are closer than a thousand light years.",
    "They argued about the music all the way home.",
    "Please return the form by the end of the month.",
    "The goalkeeper saved two penalties, and the crowd sang her name.",
]


def pooled_distance(mask: Any, reference: list[Any], outputs: list[Any]) -> float:
    """One minus the cosine between mean-pooled embeddings, for the worst sentence."""
    a, b = ((y[0].astype(float) * mask[..., None]).sum(1) for y in (reference, outputs))
    cosines = (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)
    return float(1 - cosines.min())


def minilm() -> None:
    tokenizer = AutoTokenizer.from_pretrained(models.MINILM)
    feeds = dict(tokenizer(SENTENCES, padding=True, return_tensors="np"))
    feeds.setdefault("token_type_ids", np.zeros_like(feeds["input_ids"]))
    print(audit(models.path("minilm"), feeds))
    mask = feeds["attention_mask"]
    pooled = audit(models.path("minilm"), feeds, metric=lambda r, y: pooled_distance(mask, r, y))
    print(f"\nworst cosine of a pooled embedding: {1 - pooled.error:.5f}")


def distilgpt2() -> None:
    tokenizer = AutoTokenizer.from_pretrained(models.EXPORTED["distilgpt2"][0])
    # One row of running text, so that no padding is counted among the tokens.
    feeds = dict(tokenizer(" ".join(SENTENCES), return_tensors="np"))
    report = audit(models.path("distilgpt2"), feeds)
    print(report)

    def changed(reference: list[Any], outputs: list[Any]) -> float:
        return float(np.mean(reference[0].argmax(-1) != outputs[0].argmax(-1)))

    tokens = audit(models.path("distilgpt2"), feeds, metric=changed)
    kept = tokens.keep_fp32(0.01)
    print(f"\nof {feeds['input_ids'].size} top-1 tokens, {tokens.error:.1%} change")
    print(f"with {len(kept)} of {len(tokens.nodes)} steps in fp32, {tokens.error_with(kept):.1%}")


if __name__ == "__main__":
    for example in (minilm, distilgpt2):
        if example.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(f"\n# {example.__name__}")
            example()
