"""A decoder with a cache, as PyTorch exports it: what it becomes, and that its tokens are right."""

import io
from collections import Counter

import numpy as np
import pytest
import torch
from building import assert_near, floats, model, peer
from support import assert_same_bits

from onednn_ops.backends.native import panels
from onednn_ops.compiler import stage
from onednn_ops.onnx import InferenceSession

WORDS, WIDTH, HEADS, GROUPS, DEPTH = 300, 96, 6, 2, 16


def normed(x, weight):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))


def turned(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def repeated(x):
    batch, groups, length, depth = x.shape
    spread = x[:, :, None].expand(batch, groups, HEADS // GROUPS, length, depth)
    return spread.reshape(batch, HEADS, length, depth)


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        sizes = [WIDTH, GROUPS * DEPTH, GROUPS * DEPTH, WIDTH, 200, 200]
        self.q, self.k, self.v, self.o, self.gate, self.up = (
            torch.nn.Linear(WIDTH, n, bias=False) for n in sizes
        )
        self.down = torch.nn.Linear(200, WIDTH, bias=False)
        self.table = torch.nn.Parameter(torch.randn(WORDS, WIDTH) / 10)
        self.gains = torch.nn.Parameter(torch.rand(2, WIDTH) + 0.5)
        self.frequencies = 1e4 ** -torch.linspace(0, 1, DEPTH // 2)

    def forward(self, ids, keys, values):
        (batch, length), seen = ids.shape, keys.shape[2]
        positions = torch.arange(seen, seen + length)
        angles = positions[:, None].float() * self.frequencies
        angles = torch.cat([angles, angles], -1)
        mask = torch.where(torch.arange(seen + length) > positions[:, None], -3e38, 0.0)
        x = self.table[ids]
        h = normed(x, self.gains[0])
        q, k, v = (
            f(h).view(batch, length, -1, DEPTH).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        q, k = (turned(t, angles.cos(), angles.sin()) for t in (q, k))
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        mixed = torch.nn.functional.scaled_dot_product_attention(
            q, repeated(keys), repeated(values), mask
        )
        x = x + self.o(mixed.transpose(1, 2).reshape(batch, length, -1))
        h = normed(x, self.gains[1])
        x = x + self.down(torch.nn.functional.silu(self.gate(h)) * self.up(h))
        return x @ self.table.T, keys, values


@pytest.fixture(scope="module")
def decoder():
    file, past = io.BytesIO(), torch.zeros(2, GROUPS, 3, DEPTH)
    axes = {"ids": {0: "batch", 1: "new"}, **{name: {0: "batch", 2: "seen"} for name in "kv"}}
    example = torch.zeros(2, 5, dtype=torch.long), past, past
    torch.onnx.export(
        Decoder(), example, file, input_names=[*axes], dynamic_axes=axes, dynamo=False
    )
    return file.getvalue()


def generate(session, prompt, count):
    k = v = np.zeros((len(prompt), GROUPS, 0, DEPTH), np.float32)
    for _ in range(count):
        logits, k, v = session.run(None, {"ids": prompt, "k": k, "v": v})
        yield logits, k, v
        prompt = logits[:, -1:].argmax(-1)


pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 9), (3, 2), (2, 70)])
def test_its_tokens_are_onnxruntimes(decoder, batch, length, device):
    prompt = np.random.default_rng(length).integers(0, WORDS, (batch, length))
    sessions = InferenceSession(decoder, device=device), peer(decoder)
    for ours, theirs in zip(*(generate(each, prompt, 12) for each in sessions), strict=True):
        assert_near(ours, theirs)
        assert_near([ours[0].argmax(-1)], [theirs[0].argmax(-1)])


def test_a_token_is_one_call_of_fused_steps(decoder, monkeypatch):
    session = InferenceSession(decoder, device="native")
    tokens = generate(session, np.array([[1, 2, 3]]), 40)
    next(tokens), next(tokens)
    monkeypatch.delattr(stage, "Planned")
    assert [*tokens][-1][1].shape == (1, GROUPS, 42, DEPTH)
    steps = session.explain()
    assert {step.backend for step in steps} == {"native"}
    counts = Counter(step.op for step in steps)
    wanted = {"rms_norm": 2, "rotary": 2, "attention": 1, "gated_linear+silu": 1, "reshape": 0}
    assert {op: counts[op] for op in wanted} == wanted
    (plan,) = (each.planned for each in session._latest._latest.latest_path())
    joins = [row for row in plan.owners if steps[row].shape[-2:] == (42, DEPTH)]
    assert len(joins) == 3  # the past keys and values, and the new values; keys turn into place


@pytest.mark.parametrize("rows", [1, 2, 40])
def test_weights_that_are_bf16_values_are_stored_so_with_the_same_results(rows, monkeypatch):
    w = torch.tensor(floats(256, 200)).bfloat16().float().numpy()
    w[0, :3] = -0.0, np.inf, 2.0**-130
    made = model("g (float[N, 256] x) => (float[N, 200] y) { y = MatMul(x, w) }", w=w)
    feeds, halved = {"x": floats(rows, 256)}, InferenceSession(made, device="native")
    (y,), (step,) = halved.run(None, feeds), halved.explain()
    assert (step.precision, step.reason) == ("fp32", panels.HALVED)
    assert halved._latest.weight_bytes < 0.55 * w.nbytes
    monkeypatch.setattr(panels, "FEWEST_HALVED", w.size + 1)
    assert_same_bits(y, InferenceSession(made, device="native").run(None, feeds)[0])


def test_one_weight_that_bf16_cannot_hold_keeps_them_all_in_fp32():
    w = np.ones((256, 200), np.float32)
    w[-1, -1] += 2.0**-20
    made = model("g (float[N, 256] x) => (float[N, 200] y) { y = MatMul(x, w) }", w=w)
    session = InferenceSession(made, device="native")
    assert_same_bits(session.run(None, {"x": np.eye(256, dtype=np.float32)})[0], w)
    assert panels.HALVED not in session.explain()
