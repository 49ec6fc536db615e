"""torch.compile's backend, against eager PyTorch."""

import copy
import gc
import random
import weakref

import pytest
import torch
from torch import nn, randn
from torch.nn import functional as F

import onednn_ops as dnn
from onednn_ops.compiler.planning import Planned
from onednn_ops.onnx import InferenceSession
from onednn_ops.torch import backend, freezing, stamps, tensors

pytestmark = pytest.mark.filterwarnings("error:onednn_ops leaves")
INF, NAN = float("inf"), float("nan")


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def builds(monkeypatch):
    """For each program that is built: a weak reference, and how many weights it froze."""
    made, build = [], backend.compiled

    def counting(model, precision, frozen, **rest):
        program = build(model, precision, frozen, **rest)
        made.append((weakref.ref(program), len(frozen)))
        return program

    monkeypatch.setattr(backend, "compiled", counting)
    return made


def compiled(f, precision="fp32", **settings):
    return torch.compile(f, backend="onednn_ops", options={"precision": precision}, **settings)


def agrees(ours, eager, *args, tolerance=1e-4):
    """Checks a call against eager mode, and gives the steps of ours that it ran."""
    with dnn.record() as calls:
        results = ours(*args)
    assert calls, "nothing ran in onednn_ops"
    expected = eager(*args)
    torch.testing.assert_close(results, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return [call.op for call in calls]


def mlp(width=8):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 3)).eval()


def test_an_encoder_reaches_the_fused_steps_at_every_length(builds):
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True).eval()
    ours = compiled(layer)
    for length in 5, 9, 12, 30:
        padding = torch.arange(length) >= torch.tensor([[length], [3]])
        steps = agrees(ours, layer, randn(2, length, 16), None, padding)
        assert {"attention", "layer_norm", "linear+gelu"} <= set(steps)
    assert [frozen for _, frozen in builds] == [12, 12]  # for the first length, and for the rest


def test_batch_norm_is_folded_and_layouts_are_kept():
    net = nn.Sequential(nn.Conv2d(8, 8, 3, groups=8), nn.BatchNorm2d(8), nn.ReLU()).eval()
    net[1].running_var.uniform_(1, 2)
    ours, x = compiled(net), randn(2, 8, 7, 7).to(memory_format=torch.channels_last)
    assert agrees(ours, net, x) == ["conv+relu"]
    assert ours(x).stride() == net(x).stride()
    net[1].running_mean.add_(1)
    agrees(ours, net, x)


def test_a_recurrent_layer_is_one_step():
    lstm = nn.LSTM(4, 6, batch_first=True).eval()
    with torch._dynamo.config.patch(allow_rnn=True):
        assert agrees(compiled(lstm), lstm, randn(2, 5, 4)) == ["lstm"]


def test_sizes_go_in_and_come_out(builds):
    def f(x, n):
        return x[:n] * n + (n - x.shape[0]) // 2, x.shape[0] * 2 + n

    ours = compiled(f, dynamic=True)
    for rows, n in (5, 2), (8, 3), (11, 4):
        agrees(ours, f, randn(rows, 3), n)
    assert len(builds) == 1


def test_a_marked_axis_is_exported_once(builds):
    ours = compiled(net := mlp())
    for rows in 2, 5, 70:
        torch._dynamo.mark_dynamic(x := randn(rows, 8), 0)
        agrees(ours, net, x)
    assert len(builds) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_tensors_are_shared_and_stay_resizable(dtype):
    whole = randn(6, 8).to(dtype)
    array = tensors.as_array(view := whole.t()[1::2])
    assert array.ctypes.data == view.data_ptr()
    assert torch.equal(tensors.as_tensor(array.copy()), view)
    assert tensors.as_tensor(own := array.copy()).data_ptr() == own.ctypes.data
    whole.resize_(100, 8)


def step(net):
    net[0].weight.grad = randn(8, 8)
    torch.optim.SGD(net.parameters(), lr=1).step()


CHANGES = {
    "in place": lambda net: net[0].weight.mul_(2),
    "load_state_dict": lambda net: net.load_state_dict(mlp().state_dict()),
    "assigned state": lambda net: net.load_state_dict(mlp().state_dict(), assign=True),
    "optimiser": step,
    "data =": lambda net: setattr(net[2].weight, "data", randn(3, 8)),
    "new parameter": lambda net: setattr(net[0], "weight", nn.Parameter(randn(8, 8))),
    "through data": lambda net: net[0].weight.data[3, 5].add_(9),
    "through numpy": lambda net: net[2].weight.detach().numpy()[1].fill(2),
    "shared memory": lambda net: net.share_memory(),
}


def test_changed_weights_are_noticed():
    """Each change comes first for one instance, and later, in a seeded order, for the others."""
    x, rng = randn(4, 8), random.Random(0)
    for first in CHANGES:
        ours = compiled(net := mlp())
        ours(x), ours(x)
        for name in first, *rng.sample([*CHANGES], 4):
            CHANGES[name](net)
            agrees(ours, net, x)


def test_large_weights_are_sampled_and_versioned():
    ours, x = compiled(net := mlp(256)), randn(2, 256)
    assert net[0].weight.nbytes > stamps.WHOLE_BYTES
    ours(x)
    net[0].weight.data.mul_(2)
    agrees(ours, net, x)
    net[0].weight.data[7, 100] = 50
    torch.autograd.graph.increment_version(net[0].weight)
    agrees(ours, net, x)


def test_weights_made_in_inference_mode():
    with torch.inference_mode():
        ours, x = compiled(net := mlp()), randn(2, 8)
        ours(x)
        net[0].weight.mul_(2)
        agrees(ours, net, x)


def test_instances_keep_their_own_weights_and_free_them(builds):
    nets, x = [mlp() for _ in range(5)], randn(2, 8)
    call = compiled(lambda net, x: net(x))
    for i in [*range(5)] * 2:
        agrees(call, lambda net, x: net(x), nets[i], x)
    assert [frozen for _, frozen in builds] == [4] * 5
    del nets[2]
    gc.collect()
    assert [program() is None for program, _ in builds] == [False, False, True, False, False]


def test_a_restless_weight_is_fed_until_it_settles(builds):
    ours, x = compiled(net := mlp()), randn(2, 8)
    for _ in range(20):
        net[2].bias.add_(1)
        agrees(ours, net, x)
    assert [frozen for _, frozen in builds] == [4] * freezing.PATIENCE + [3]
    for _ in range(3 * freezing.PAYBACK_CALLS):
        ours(x)
    assert builds[-1][1] == 4
    agrees(ours, net, x)


@pytest.mark.parametrize("kind", [torch.Tensor, nn.Parameter])
def test_new_operands_are_not_packed_on_every_call(kind, builds):
    def f(x, w):
        return x @ w

    ours = compiled(f)
    for _ in range(20):
        agrees(ours, f, randn(2, 8), kind(randn(8, 8)))
    assert len(builds) <= 1 + (freezing.PATIENCE if kind is nn.Parameter else 0)


def test_state_that_a_module_keeps(builds):
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.last = nn.Linear(4, 4), torch.zeros(4)
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.last = self.layer(x + self.last).tanh()
            return self.total.add_(self.last) * 2

    twin = copy.deepcopy(net := Running())
    ours = compiled(net)
    for _ in range(12):
        agrees(ours, twin, randn(4))
    torch.testing.assert_close(net.total, twin.total)
    assert len(builds) <= freezing.PATIENCE + 1 and builds[-1][1] == 2


def test_mutations_and_views():
    def f(x, row):
        x[1:3] = row
        y = x.t() * 2
        return x[0], y, y[1:, ::2]

    twin = (x := randn(4, 5)).clone()
    results, expected = compiled(f)(x, row := randn(5)), f(twin, row)
    for each in results, expected:
        each[0].add_(1), each[2].zero_()
    torch.testing.assert_close((x, results), (twin, expected), check_stride=True)


def test_graph_breaks():
    def f(x):
        y = x.relu()
        return y * 2 if y.sum() > 0 else y - 1

    ours = compiled(f)
    agrees(ours, f, torch.ones(3))
    agrees(ours, f, -torch.ones(3))


def test_lower_precisions():
    net, x = mlp(), randn(4, 8)
    with torch.autocast("cpu"):
        agrees(compiled(net), net, x, tolerance=0.02)
    rounded = copy.deepcopy(net)
    for layer in rounded[::2]:
        layer.weight.copy_(layer.weight.bfloat16())
    agrees(compiled(net, "bf16-weights"), rounded, x, tolerance=1e-6)
    agrees(compiled(net.bfloat16()), net, x.bfloat16(), tolerance=0.02)


def test_what_the_exporter_alone_gets_wrong():
    def f(v, big, q, mask, image):
        a, b = v[:, None], v[None]
        return [
            *(op(a, b) for op in (torch.atan2, torch.logaddexp, torch.xlogy, torch.floor_divide)),
            *(v.log1p() * 1e10, v.expm1() * 1e10, v.sign(), v[[0, 3]]),
            torch.div(big, -3, rounding_mode="trunc") - big // -3,
            F.scaled_dot_product_attention(q, q, q, mask),
            (a > 0) + (b < 0),
            F.interpolate(image, scale_factor=1.05, mode="bilinear"),
            F.interpolate(image, size=(41, 46)),
            F.interpolate(image, scale_factor=2, mode="bilinear"),
        ]

    v = torch.tensor([NAN, INF, -INF, 0, 1e-10, -2.5, 100])
    big, image = torch.tensor([2**60 + 1, 6]), randn(1, 1, 14, 26)
    agrees(compiled(f), f, v, big, randn(1, 2, 5, 4), randn(5, 1), image)


LEFT = {
    "random numbers": lambda x: x + torch.randn_like(x),
    "cummax.* has no translation": lambda x: x.cummax(0).values,
    "divisor_override=3": lambda x: F.avg_pool2d(x[None], 2, divisor_override=3),
    "complex64": lambda x: torch.fft.fft(x).abs(),
    "float64": lambda x: x.double() * 0.1,
    "would run in onnx.reference": lambda x: F.fold(x[None, :4], (2, 4), 2),
}


@pytest.mark.parametrize("reason", LEFT)
def test_what_we_cannot_take_runs_in_pytorch_with_one_warning(reason):
    f, inputs = LEFT[reason], [randn(n, 3) for n in (4, 4, 6)]
    ours = compiled(f)
    with pytest.warns(UserWarning, match=reason) as caught:
        torch.manual_seed(1)
        results = [*map(ours, inputs)]
    assert [w.filename for w in caught if "onednn_ops" in str(w.message)] == [__file__]
    torch.manual_seed(1)
    assert all(map(torch.equal, results, map(f, inputs)))


def test_gradients_come_from_pytorch():
    twin = copy.deepcopy(net := mlp())
    ours, x = compiled(net), randn(2, 8)
    with torch.enable_grad():
        with pytest.warns(UserWarning, match="needs gradients"):
            ours(x).sum().backward()
        twin(x).sum().backward()
        assert torch.equal(net[0].weight.grad, twin[0].weight.grad)
        inner = torch.no_grad()(twin.forward)
        agrees(compiled(inner), inner, x)
    agrees(ours, net, x)


def test_bad_input_gets_pytorchs_error_and_changes_nothing():
    ours = compiled(table := nn.Embedding(5, 3))
    for row in 5, -1:
        with pytest.raises(IndexError, match="index out of range in self"):
            ours(torch.tensor([0, row]))
    agrees(ours, table, torch.tensor([0, 4]))


@pytest.mark.parametrize("options", [{"precision": "fp7"}, {"fp7": True}])
def test_bad_options(options):
    with pytest.raises(Exception, match=r"ValueError: .*'fp7'"):
        torch.compile(mlp(), backend="onednn_ops", options=options)(randn(2, 8))


def test_threads_follow_pytorch_in_compiled_modules_alone(monkeypatch):
    ours, before, count = compiled(mlp()), torch.get_num_threads(), dnn.get_num_threads()
    teams, plan = set(), Planned.__init__

    def watched(self, start, inputs):
        teams.add(start.target.threads)
        plan(self, start, inputs)

    monkeypatch.setattr(Planned, "__init__", watched)
    try:
        torch.set_num_threads(before + 1)
        ours(randn(2, 8))
        assert (teams, dnn.get_num_threads()) == ({before + 1}, count)
    finally:
        torch.set_num_threads(before)


def test_the_other_front_ends_point_here():
    with pytest.raises(TypeError, match=r"got Sequential; .*torch\.compile"):
        InferenceSession(mlp())
    with pytest.raises(TypeError, match=r"jit: .*torch\.compile"):
        dnn.jit(mlp())(randn(2, 8))
