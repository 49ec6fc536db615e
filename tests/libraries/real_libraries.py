"""Libraries give the same results under install(), and really run on our sessions.

scripts/test-libraries runs this. Its name keeps it out of the default run, which lacks them.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForFeatureExtraction
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoConfig, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import onednn_ops as dnn
from onednn_ops.onnx import InferenceSession, install

pytestmark = pytest.mark.filterwarnings("ignore:.*no effect in onednn_ops")

TEXTS = ["The cat sat on the mat.", "Hi", "A longer sentence, so that the batch needs padding."]


@pytest.fixture(scope="module")
def minilm():
    files = ["*.json", "vocab.txt", "onnx/model.onnx"]
    return Path(snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files))


@pytest.fixture
def both(caplog):
    """Gives what a function returns on our sessions, and on onnxruntime's."""

    def run(work):
        with dnn.record() as calls:
            expected = work()
        assert not calls
        with install(), dnn.record() as calls:
            actual = work()
        assert calls and not [r.getMessage() for r in caplog.records if r.name == "onednn_ops"]
        return actual, expected

    return run


def assert_close(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


def test_fastembed(both, minilm, tmp_path):
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    TextEmbedding.add_custom_model(
        name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384, model_file="onnx/model.onnx"
    )

    def work():
        model = TextEmbedding(name, str(tmp_path), specific_model_path=str(minilm))
        return [*model.embed(TEXTS, batch_size=2)]

    assert_close(*both(work))


def test_sentence_transformers(both, minilm):
    from sentence_transformers import SentenceTransformer

    assert_close(*both(lambda: SentenceTransformer(str(minilm), backend="onnx").encode(TEXTS)))


@pytest.mark.parametrize("bound", [False, True])
def test_optimum(both, minilm, tmp_path, bound):
    tokens = AutoTokenizer.from_pretrained(minilm)(TEXTS, padding=True, return_tensors="pt")

    def work():
        model = ORTModelForFeatureExtraction.from_pretrained(minilm, use_io_binding=bound)
        model.to("cpu").save_pretrained(tmp_path)
        return model(**tokens).last_hidden_state

    assert_close(*both(work))


def test_optimum_takes_our_session_without_install(minilm):
    tokens = AutoTokenizer.from_pretrained(minilm)(TEXTS, padding=True, return_tensors="pt")
    session, config = (
        InferenceSession(minilm / "onnx/model.onnx"),
        AutoConfig.from_pretrained(minilm),
    )
    ours = ORTModelForFeatureExtraction(session=session, config=config, use_io_binding=True)
    theirs = ORTModelForFeatureExtraction.from_pretrained(minilm)
    assert_close(ours(**tokens).last_hidden_state, theirs(**tokens).last_hidden_state)


@pytest.mark.parametrize("bound", [False, True])
def test_optimum_exports_and_generates(both, tmp_path, bound):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=2, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    prompt = torch.tensor([[5, 6, 7], [8, 9, 10]])

    def work():
        model = ORTModelForCausalLM.from_pretrained(tmp_path, export=True, use_io_binding=bound)
        made = model.generate(
            prompt, max_new_tokens=6, output_logits=True, return_dict_in_generate=True
        )
        return torch.stack(made.logits)

    assert_close(*both(work))


def test_rapidocr(both):
    from rapidocr import RapidOCR

    page = Image.new("RGB", (520, 140), "white")
    lines = ("Switching is one line", "Invoice 2048")
    ImageDraw.Draw(page).text((20, 20), "\n".join(lines), "black", ImageFont.load_default(40))
    ours, theirs = both(lambda: RapidOCR()(np.array(page)))
    assert ours.txts == theirs.txts == lines
    assert_close(ours.boxes, theirs.boxes)
    assert_close(ours.scores, theirs.scores)


@pytest.mark.parametrize("rate", [8000, 16000])
def test_silero_vad(both, rate):
    from silero_vad import load_silero_vad

    time = np.arange(2 * rate) / rate
    pitch = 2 * np.pi * np.cumsum(140 + 30 * np.sin(9 * time)) / rate
    vowels = sum(np.sin(k * pitch) / k for k in range(1, 20)) * np.sin(7 * time).clip(0) / 4
    audio, threads = torch.tensor(vowels, dtype=torch.float32), dnn.get_num_threads()
    ours, theirs = both(lambda: load_silero_vad(onnx=True).audio_forward(audio, rate))
    assert_close(ours, theirs)
    assert dnn.get_num_threads() == threads  # it asks for one thread
