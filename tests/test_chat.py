"""examples/chat.py and the benchmark's decoding, on a decoder that recites a fixed text."""

import io
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

from onednn_ops.bench import exports
from onednn_ops.bench.suites import decoding
from onednn_ops.onnx import InferenceSession

tokenizers = pytest.importorskip("tokenizers")

ROOT = Path(__file__).parents[1]
CHAT = str(ROOT / "examples/chat.py")
START, END = "<|im_start|>", "<|im_end|>"
REPLIES = {"Hi": "Olá 🙂", "More": "日本"}

# The next token is looked up by the length of the past, which must agree with positions and mask.
DECODER = """
    <ir_version: 9, opset_import: ["": 18]>
    g (int64[1, n] input_ids, int64[1, all] attention_mask, int64[1, n] position_ids,
       float[1, 1, old, 1] "past_key_values.0.key")
    => (float[1, 1, vocabulary] logits, float[1, 1, all, 1] "present.0.key")
    <int64[2] axes = {1, 3}, int64[1] one = {1}> {
        values = Cast<to = 1>(input_ids)
        keys = Unsqueeze(values, axes)
        "present.0.key" = Concat<axis = 2>("past_key_values.0.key", keys)
        length = Shape<start = 2, end = 3>("present.0.key")
        unmasked = ReduceSum(attention_mask, one)
        last = ReduceMax(position_ids, one)
        longer = Max(length, unmasked)
        excess = Sub(longer, last)
        place = Mul(length, excess)
        logits = Gather(recital, place)
    }"""


@pytest.fixture
def recital(tmp_path):
    """Writes a model into tmp_path, and gives the tokens, one a byte, of the right conversation."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: i for i, letter in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([START, END])
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    turns = [("system", runpy.run_path(CHAT)["SYSTEM"])]
    for message, reply in REPLIES.items():
        turns += [("user", message), ("assistant", reply)]
    tokens = tokenizer.encode("".join(f"{START}{who}\n{text}{END}\n" for who, text in turns)).ids
    model = onnx.parser.parse_model(DECODER)
    table = np.eye(tokenizer.get_vocab_size(), dtype=np.float32)[tokens]
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "recital"))
    onnx.save(model, tmp_path / "model.onnx")
    return tokens


def chat(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [CHAT, *map(str, arguments)])
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n\n".join(REPLIES)))
    runpy.run_path(CHAT, run_name="__main__")


@pytest.mark.parametrize("precision", ["fp32", "bf16-weights"])
def test_chat_prints_whole_characters(precision, recital, tmp_path, monkeypatch, capsys):
    chat(monkeypatch, tmp_path, "--precision", precision)
    assert capsys.readouterr().out == "> Olá 🙂\n\n> > 日本\n\n> \n"


def test_chat_reads_each_token_once(recital, tmp_path):
    talk = runpy.run_path(CHAT)["Chat"](tmp_path, "fp32")
    assert {message: "".join(talk.reply(message, 50)) for message in REPLIES} == REPLIES
    assert talk.past["past_key_values.0.key"].ravel().tolist() == recital[:-2]


def test_chat_says_how_to_export_a_missing_model(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="scripts/export-chat-model"):
        chat(monkeypatch, tmp_path / "missing")


def test_the_benchmark_times_only_steps_after_the_prompt(recital, tmp_path):
    series = decoding.after_the_prompt(
        lambda path: decoding.greedy(InferenceSession(path)), tmp_path / "model.onnx", recital[:9]
    )
    assert series() == recital[10 + decoding.WARM_UP :][: decoding.TOKENS]


def test_a_failed_export_leaves_no_model(tmp_path, monkeypatch):
    exporter = tmp_path / "exporter"
    exporter.write_text('#!/bin/sh\nfor last; do :; done\ntouch "$last/model.onnx"\nexit $CODE\n')
    exporter.chmod(0o755)
    monkeypatch.setattr(exports, "_exporter", lambda: exporter)
    folder = tmp_path / "model"
    monkeypatch.setenv("CODE", "1")
    with pytest.raises(subprocess.CalledProcessError):
        exports.with_past("some/model", folder)
    assert os.listdir(folder) == []
    monkeypatch.setenv("CODE", "0")
    assert os.listdir(exports.with_past("some/model", folder)) == ["model.onnx"]


def test_the_export_command_needs_nothing_installed(tmp_path):
    (tmp_path / "model.onnx").touch()
    command = [sys.executable, "-I", "-S", ROOT / "scripts/export-chat-model", tmp_path]
    assert str(tmp_path) in subprocess.check_output(command, text=True)
