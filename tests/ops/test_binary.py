import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BF16, BINARY, DEVICES, F32, FORMS, arrays, cast, check, normal, shapes

every_op = pytest.mark.parametrize("name", BINARY)


@every_op
@settings(max_examples=8)
@given(data=st.data())
@pytest.mark.parametrize("dtypes", [(F32, F32), (BF16, BF16), (BF16, F32)], ids=str)
def test_generated_broadcasts(name, dtypes, data):
    shape = data.draw(shapes())
    operands = []
    for dtype in dtypes:
        kept = shape[data.draw(st.integers(0, len(shape))) :]
        own = tuple(data.draw(st.sampled_from([n, n, 1])) for n in kept)
        operands.append(data.draw(arrays(dtype, own)))
    order = data.draw(st.sampled_from([1, -1]))
    for device in DEVICES:
        check(device, name, *operands[::order])


@every_op
def test_memory_forms(device, dtype, name):
    a, b = normal((5, 1, 9), dtype), normal((5, 1, 9), dtype, seed=1)
    for label, form in FORMS.items():
        check(device, name, form(a), b, label=label)
        check(device, name, a, form(b), label=label)


@every_op
def test_shapes(device, dtype, name):
    for left, right in [
        ((), ()),
        ((1,), ()),
        ((0, 3), (3,)),
        ((2, 1), (0,)),
        ((4, 1, 1), (4, 5, 24)),
        ((2, 1) * 4, (1, 2) * 4),
        ((257, 263), (263,)),
        ((17, 1), (1, 19)),
    ]:
        a, b = normal(left, dtype), normal(right, dtype, seed=1)
        check(device, name, a, b)
        check(device, name, b, a)


@every_op
def test_every_pair_of_special_values(device, dtype, name):
    values = cast([np.nan, np.inf, -np.inf, 0, -0.0, 1, -3, 1e-40, -1e-39, 3e38, -3e38], dtype)
    check(device, name, values[:, None], values)
    check(device, name, np.repeat(values, 11), np.tile(values, 11))


@every_op
def test_python_scalars_keep_the_dtype(device, dtype, name):
    x = normal((3, 11), dtype)
    for scalar in (3, -0.75, float("nan")):
        check(device, name, x, scalar)
        check(device, name, scalar, x)
