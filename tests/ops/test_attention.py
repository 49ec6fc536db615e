"""The attention operator against PyTorch's scaled_dot_product_attention."""

import numpy as np
import pytest
from support import EPS, F32, FORMS, assert_within, cast, normal

import onednn_ops as dnn
from onednn_ops.ops.attention import ATTENTION

torch = pytest.importorskip("torch")


def attend(device, q, k, v, mask=None, scale=0.25, zero_nan=False, axis=-1, backend=None):
    with dnn.device(device), dnn.record() as calls, np.errstate(all="ignore"):
        y = ATTENTION(q, k.swapaxes(-1, -2), v, mask, scale=scale, axis=axis, zero_nan=zero_nan)
    (call,) = calls
    if device != "auto":
        assert call.backend == (backend or device), call
    return y


def check(device, q, k, v, mask=None, **attrs):
    y = attend(device, q, k, v, mask, **attrs)
    wide = [x if x is None else torch.from_numpy(cast(x, np.float64)) for x in (q, k, v, mask)]
    if mask is not None:
        wide[3] = wide[3].expand(*y.shape[:-1], k.shape[-2])
    expected = torch.nn.functional.scaled_dot_product_attention(*wide, scale=0.25).numpy()
    assert y.dtype.type == q.dtype.type
    assert_within(y, expected, 32 * EPS * np.nanmax(np.abs(cast(v, F32))), device)


def operands(heads, queries, keys, depth, width, dtype=F32):
    shapes = (queries, depth), (keys, depth), (keys, width)
    return [normal(heads + shape, dtype, seed, 1) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    "sizes",
    [
        ((), 1, 1, 1, 1),
        ((2,), 1, 77, 64, 64),
        ((2, 3), 7, 9, 5, 3),
        ((1, 12), 16, 16, 32, 32),
        ((2, 1, 2), 101, 130, 17, 40),
    ],
)
def test_sizes(device, dtype, sizes):
    check(device, *operands(*sizes, dtype))


@pytest.mark.parametrize("shape", [(11,), (9, 11), (2, 1, 1, 11), (2, 3, 9, 11), (9, 1)])
def test_masks_broadcast(device, dtype, shape):
    check(device, *operands((2, 3), 9, 11, 8, 8, dtype), normal(shape, dtype, 4))


@pytest.mark.parametrize("low", [-np.inf, np.finfo(F32).min, -1e4])
def test_causal_masks(device, low):
    check(device, *operands((2,), 20, 20, 8, 8), np.triu(np.full((20, 20), low, F32), 1))


def test_heads_share_keys_and_values(device):
    q, k, v = operands((2, 4), 6, 10, 8, 8)
    check(device, q, k[:, :1], v[:, :1])


@pytest.mark.parametrize("form", FORMS)
def test_memory_forms(device, form):
    check(device, *map(FORMS[form], [*operands((2, 3), 7, 18, 9, 5), normal((7, 18))]))


def test_a_wholly_masked_row_is_nan_unless_guarded(device):
    mask = np.zeros((5, 6), F32)
    mask[2] = -np.inf
    q, k, v = operands((), 5, 6, 4, 3)
    check(device, q, k, v, mask, zero_nan=True)
    assert np.isnan(attend(device, q, k, v, mask)).tolist() == [[i == 2] * 3 for i in range(5)]


@pytest.mark.parametrize("which", range(3))
def test_nan_reaches_what_reads_it(device, which):
    q, k, v = arrays = operands((2,), 5, 6, 4, 3)
    arrays[which][0, 1, 2] = np.nan
    assert (np.isnan(attend(device, q, k, v)) == np.isnan(q @ k.mT @ v)).all()


def test_large_scores_do_not_overflow(device):
    keys, v = 100 * np.eye(4, dtype=F32), normal((4, 3))
    check(device, keys, keys, v)


def test_another_axis_is_left_to_the_parts(device):
    q, k, v = operands((), 5, 6, 4, 3)
    expected = torch.from_numpy(q @ k.T * 0.25).softmax(0).numpy() @ v
    assert_within(attend(device, q, k, v, axis=0, backend="numpy"), expected, 32 * EPS)


def test_shapes_that_do_not_fit(device):
    q, k, v = operands((), 5, 6, 4, 3)
    for args in [(q[:, :3], k, v), (q, k, v[:5]), (q, k, v, normal(7))]:
        with pytest.raises(ValueError, match=r"attention: .*\("):
            attend(device, *args)
