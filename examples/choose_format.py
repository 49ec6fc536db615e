"""Picks a format for SmolLM2-135M by KL and top-1 agreement. It downloads the model.

Needs the torch extra and transformers. The text is Python's language reference, or a file that you
name. The page goes to formats.html.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from onednn_ops.precision import audit

NAME = "HuggingFaceTB/SmolLM2-135M"
PASSAGES, LENGTH = 32, 128


def main(text: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", verbose=False).input_ids
    passages = ids.unfold(1, LENGTH, max(ids.numel() // PASSAGES, LENGTH))[0, :PASSAGES]
    feeds = [{"input_ids": each[None], "use_cache": False} for each in passages]

    comparison = audit(model, feeds, precision="all", progress=True)
    decision = comparison.decide(kl=0.01, top1=0.05)
    print(comparison, decision, sep="\n\n")
    Path("formats.html").write_text(comparison.to_html(decision, f"Audit of {NAME}"), "utf-8")


if __name__ == "__main__":
    prose = " ".join(" ".join(topics.values()).split())
    main(Path(sys.argv[1]).read_text("utf-8") if sys.argv[1:] else prose)
