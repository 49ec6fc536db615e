"""PyTorch modules under audit, against what PyTorch itself computes."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from onednn_ops.base.errors import UnsupportedError
from onednn_ops.precision import audit


class Offset(nn.Module):
    """Loses most of its input in bf16."""

    def forward(self, x):
        return x + 300 - 300


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv1d(4, 8, 3), nn.ReLU(), nn.Flatten())
        self.offset, self.drop = Offset(), nn.Dropout()
        self.head = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 10))

    def forward(self, x, scale=1.0):
        return self.head(self.drop(self.offset(self.first(x * scale))))


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    return Net().eval()


X = torch.randn(100, 4, 10, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def distance(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


def applied(code, module):
    exec(code, {"model": (model := copy.deepcopy(module))})
    return model


def test_steps_go_by_module_path_and_the_code_keeps_them(net):
    report = audit(net, (X,), precision="bf16-every-op")
    assert {"first.0", "head.0", "head.1", "head.3"} < {step.name for step in report.nodes}
    assert report.nodes[0].name == "offset:add" and report.logits == ["output0"]
    in_pytorch = distance(copy.deepcopy(net).bfloat16()(X.bfloat16()), net(X))
    assert report.error == pytest.approx(in_pytorch, rel=0.05)
    decision = report.decide(0.01)
    assert decision.keep_fp32 == ["offset:add"] and decision.code in str(decision)
    model = applied(decision.code, net)
    assert model.head[0].weight.dtype == model.first[0].weight.dtype == torch.bfloat16
    assert distance(model(X), net(X)) < 0.01 < 0.1 < in_pytorch
    assert report.error_with(["offset"]) < 0.01  # a path stands for all within it


@pytest.mark.parametrize("precision", ["bf16-weights", "int8-weights", "int4-weights", "fp8"])
def test_the_code_rounds_as_the_audit_did(net, precision):
    report = audit(net, X, precision=precision)
    model = applied(report.pytorch_code(["head.3"]), net)
    assert torch.equal(model.head[3].weight, net.head[3].weight)
    assert distance(model(X), net(X)) == pytest.approx(report.error_with(["head.3"]), rel=0.05)


def test_the_code_rounds_a_recurrent_layer_fed_by_a_data_loader():
    torch.manual_seed(0)
    lstm, batches = nn.LSTM(10, 16, batch_first=True), DataLoader(TensorDataset(X), batch_size=50)
    report = audit(lstm, batches, precision="int8-weights")
    measured = distance(applied(report.pytorch_code(), lstm)(X)[0], lstm(X)[0])
    assert measured == pytest.approx(report.outputs[0].relative_l2, rel=0.01) and measured > 0


def test_the_module_is_left_as_it_was(net):
    training = copy.deepcopy(net).train()
    feeds = [{"x": X[:7], "scale": 2.0}, (X[:1].numpy(),), X[:30]]
    assert audit(training, feeds, precision="bf16-weights").estimate.count.samples == 38
    assert training.drop.training and torch.equal(training.eval()(X), net(X))


def test_a_language_model_with_a_cache_and_padding():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 200}
    heads = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True)
    llama, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(200, (12, 20))
    feed = {"input_ids": ids, "attention_mask": (ids >= 0).tril(10).long()}
    report = audit(llama, feed, precision="bf16-every-op")
    assert report.logits == ["logits"]
    assert "model.layers.0.mlp.down_proj" in {step.name for step in report.nodes}
    assert report.formats[1].kl.count.samples == feed["attention_mask"].sum()
    exact, halved = llama(**feed).logits, copy.deepcopy(llama).bfloat16()(**feed).logits
    assert report.error == pytest.approx(distance(halved, exact), rel=0.15)
    model = applied(report.pytorch_code(["model.layers.0.mlp"]), llama)
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.float32
    assert model.model.layers[0].self_attn.q_proj.weight.dtype == torch.bfloat16
    assert 0 < distance(model(**feed).logits, exact) < report.error


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def test_refusals(net):
    with pytest.raises(UnsupportedError, match="audit: cannot take this module, since"):
        audit(Branching(), X)
    with pytest.raises(TypeError, match=r"first.0.weight is of torch.bfloat16; give .*\.float\(\)"):
        audit(copy.deepcopy(net).bfloat16(), X)
    with pytest.raises(ValueError, match=r"the module itself fails on a feed: .* 4 channels"):
        audit(net, X[:, :3])
    with pytest.raises(ValueError, match="no node named 'tail'"):
        audit(net, X, keep_fp32=["tail"])
