"""Chat with SmolLM2-135M-Instruct. Needs onednn_ops[onnx] and tokenizers.

Run scripts/export-chat-model once, and then this. Ctrl-D leaves.
"""

import argparse
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from onednn_ops.bench.exports import SMOLLM2, usual_folder
from onednn_ops.onnx import InferenceSession

START, END = "<|im_start|>", "<|im_end|>"
SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"


class Chat:
    def __init__(self, folder: Path, precision: str) -> None:
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.session = InferenceSession(folder / "model.onnx", precision=precision)
        # The keys and values of all that has been said, so that no token is read twice.
        self.past = {
            x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32)
            for x in self.session.get_inputs()
            if x.name.startswith("past_key_values.")
        }
        self.length = 0
        self.unread = self.tokenizer.encode(f"{START}system\n{SYSTEM}").ids

    def next_token(self) -> int:
        """Read the unread tokens into the past, and choose the likeliest one to follow."""
        start, self.length = self.length, self.length + len(self.unread)
        feeds = {
            "input_ids": np.array([self.unread]),
            "attention_mask": np.ones((1, self.length), np.int64),
            "position_ids": np.arange(start, self.length)[None],
        }
        presents = [name.replace("past_key_values", "present") for name in self.past]
        logits, *present = self.session.run(["logits", *presents], feeds | self.past)
        self.past, self.unread = dict(zip(self.past, present, strict=True)), []
        return int(logits[0, -1].argmax())

    def reply(self, message: str, most_tokens: int) -> Iterator[str]:
        turn = f"{END}\n{START}user\n{message}{END}\n{START}assistant\n"
        self.unread += self.tokenizer.encode(turn).ids
        stream = DecodeStream(skip_special_tokens=True)  # holds back a character until it is whole
        for _ in range(most_tokens):
            token = self.next_token()
            if token == self.tokenizer.token_to_id(END):
                return
            self.unread = [token]
            yield stream.step(self.tokenizer, token) or ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, usual = parser.add_argument, usual_folder(SMOLLM2)
    add("folder", nargs="?", type=Path, default=usual, help="default: %(default)s")
    add(
        "--precision",
        default="fp32",
        help="fp32 (the default), bf16-weights, int8-weights and so on",
    )
    add("--max-tokens", type=int, default=256, metavar="N", help="in a reply (default: 256)")
    args = parser.parse_args()
    if not all((args.folder / name).exists() for name in ("model.onnx", "tokenizer.json")):
        command = shlex.join(["scripts/export-chat-model", str(args.folder)])
        sys.exit(f"There is no model in {args.folder}. Export it with:\n  {command}")
    try:
        chat = Chat(args.folder, args.precision)
    except ValueError as error:
        sys.exit(str(error))

    with suppress(EOFError, KeyboardInterrupt):
        while True:
            if message := input("> ").strip():
                for text in chat.reply(message, args.max_tokens):
                    print(text, end="", flush=True)
                print("\n")
    print()


if __name__ == "__main__":
    main()
