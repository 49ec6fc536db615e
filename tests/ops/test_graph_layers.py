"""The recurrent layers, transposed convolution and resampling, against PyTorch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICES, F32, assert_same_bits, assert_within, cast, normal

import onednn_ops as dnn
from onednn_ops.ops.recurrent import GRU, LSTM, RNN
from onednn_ops.ops.resampling import RESAMPLE
from onednn_ops.ops.transposed import CONV_TRANSPOSE

torch = pytest.importorskip("torch")
F = torch.nn.functional


def ran(device, op, *args, **attrs):
    with dnn.device(device), dnn.record() as calls, np.errstate(all="ignore"):
        made = op(*args, **attrs)
    assert calls[0].backend in (("onednn", "native") if device == "auto" else (device,)), calls
    return made


def wide(x):
    return torch.from_numpy(cast(x, np.float64))


def recurrent_pair(op, inputs, size, ways):
    """PyTorch's layer, and its weights as ours takes them."""
    torch.manual_seed(size)
    layer = getattr(torch.nn, op.name.upper())(inputs, size, bidirectional=ways == 2)

    def stacked(name):
        both = [getattr(layer, f"{name}_l0{way}") for way in ("", "_reverse")[:ways]]
        by_gate = torch.stack(both).detach().numpy().reshape(ways, -1, size, *both[0].shape[1:])
        return by_gate[:, [1, 0, 2]] if op is GRU else by_gate

    w, r, early, late = map(stacked, ["weight_ih", "weight_hh", "bias_ih", "bias_hh"])
    bias = early + late
    bias = np.concatenate([bias[:, :2], early[:, 2:], late[:, 2:]], 1) if op is GRU else bias
    w, r = dnn.pack(w.reshape(ways, -1, inputs).mT), dnn.pack(r.mT)
    return layer.double(), (w, r, bias)


@pytest.mark.parametrize("op", [RNN, GRU, LSTM], ids=str)
@pytest.mark.parametrize(
    ("steps", "batch", "size", "ways", "ragged"),
    [
        (1, 1, 16, 1, False),
        (9, 2, 250, 1, False),
        (7, 3, 200, 1, True),
        (5, 30, 40, 2, True),
        (4, 9, 33, 2, False),
    ],
)
def test_recurrent_layers(device, op, steps, batch, size, ways, ragged):
    layer, weights = recurrent_pair(op, 11, size, ways)
    x, h, c = normal((steps, batch, 11)), *(normal((ways, batch, size), seed=i) for i in (1, 2))
    lengths = np.random.default_rng(0).integers(1, steps + 1, batch) if ragged else None
    c = c if op is LSTM else None
    y, *last = ran(device, op, x, *weights, lengths, h, c, None, backwards=False)

    rnn = torch.nn.utils.rnn
    given = rnn.pack_padded_sequence(wide(x), lengths, enforce_sorted=False) if ragged else wide(x)
    with torch.no_grad():
        expected, states = layer(given, (wide(h), wide(c)) if op is LSTM else wide(h))
    expected = rnn.pad_packed_sequence(expected, total_length=steps)[0] if ragged else expected
    assert_within(y.transpose(0, 2, 1, 3).reshape(expected.shape), expected.numpy(), 5e-6)
    for ours, theirs in zip(last, states if op is LSTM else [states], strict=True):
        assert_within(ours, theirs.numpy(), 5e-6)


@pytest.mark.parametrize("op", [RNN, GRU, LSTM], ids=str)
def test_threads_that_share_a_step_give_one_threads_bits(op):
    (w, r, bias), x = recurrent_pair(op, 5, 330, 1)[1], normal((12, 2, 5))
    results, threads = [], dnn.get_num_threads()
    try:
        for count in 1, 2, 3:
            dnn.set_num_threads(count)
            results.append(
                ran("native", op, x, w, r, bias[:, : r.shape[1]], *[None] * 4, backwards=True)
            )
    finally:
        dnn.set_num_threads(threads)
    for made in results[1:]:
        [*map(assert_same_bits, made, results[0])]


def test_a_layer_names_the_operand_that_does_not_fit():
    w, r, bias = recurrent_pair(LSTM, 5, 8, 1)[1]
    with pytest.raises(ValueError, match=r"lstm: h must have shape \(1, 2, 8\), got \(1, 3, 8\)"):
        LSTM(normal((4, 2, 5)), w, r, bias, None, normal((1, 3, 8)), None, None, backwards=False)


@given(
    st.data(), st.integers(1, 3), st.sampled_from(DEVICES), st.sampled_from([np.asarray, dnn.pack])
)
def test_transposed_convolution(data, rank, device, freeze):
    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    groups, inputs, outputs = data.draw(st.sampled_from([(1, 16, 32), (2, 3, 5), (4, 1, 1)]))
    size, kernel, strides, dilations = each(3, 5), each(1, 4), each(1, 3), each(1, 2)
    pads = each(0, 1)
    extra = tuple(min(n, stride - 1) for n, stride in zip(each(0, 2), strides, strict=True))
    x, bias = normal((2, groups * inputs, *size)), normal(groups * outputs)
    w = normal((groups, inputs, outputs, *kernel), seed=1)
    cuts = tuple((p, p - more) for p, more in zip(pads, extra, strict=True))
    filters = freeze(np.moveaxis(w, (1, 2), (-2, -1)))
    y = ran(
        device, CONV_TRANSPOSE, x, filters, bias, strides=strides, dilations=dilations, cuts=cuts
    )
    theirs = getattr(F, f"conv_transpose{rank}d")
    expected = theirs(
        wide(x), wide(w).flatten(0, 1), wide(bias), strides, pads, extra, groups, dilations
    )
    assert_within(y, expected.numpy(), 1e-5 * float(expected.abs().max()))


@pytest.mark.parametrize("side", [3, 4])
def test_an_infinity_reaches_only_what_its_taps_do(device, side):
    x, w = normal((1, 16, 6, 6)), dnn.pack(np.abs(normal((1, side, side, 16, 16))))
    x[0, 3, 2, 4] = np.inf
    attrs = {"strides": (2, 2), "dilations": (1, 1), "cuts": ((0, 0),) * 2}
    y = ran(device, CONV_TRANSPOSE, x, w, None, **attrs)
    assert np.isposinf(y[..., 4 : 4 + side, 8 : 8 + side]).all()
    assert (~np.isfinite(y)).sum() == 16 * side * side


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("size", "factors", "mode"),
    [
        ((9,), (8,), "linear"),
        ((5, 1), (2, 4), "bilinear"),
        ((2, 3, 4), (2, 2, 2), "trilinear"),
        ((5, 7), (3, 2), "nearest"),
    ],
)
def test_resampling(device, dtype, size, factors, mode, channels_last):
    x = normal((2, *size, 19), dtype)
    x = np.moveaxis(x, -1, 1) if channels_last else np.moveaxis(x, -1, 1).copy()
    y = ran(device, RESAMPLE, x, factors=factors, linear=mode != "nearest")
    expected = F.interpolate(wide(x), scale_factor=factors, mode=mode).numpy()
    assert_within(y, expected, 0 if mode == "nearest" else 4 * np.spacing(F32.type(8)))
