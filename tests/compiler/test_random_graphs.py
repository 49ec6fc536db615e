"""Generated graphs give what the NumPy code that they were traced from gives."""

from collections import Counter

import numpy as np
import pytest
from generators.programs import assert_agree, compiled, random_program

import onednn_ops as dnn
from onednn_ops.compiler.passes import PASSES


def check(seed, device, disabled=(), shapes_known=True):
    f = random_program(seed)
    with dnn.device("numpy"):
        expected = f(*f.inputs)
    before = [x.tobytes() for x in f.inputs]
    program = compiled(f, f.inputs, disabled, shapes_known, device=device)
    results = program(*f.inputs)
    assert_agree(results, expected, f"seed {seed} on {device} without {disabled}")
    assert [x.tobytes() for x in f.inputs] == before
    for i, result in enumerate(results):
        assert type(result) is np.ndarray
        assert result.flags.c_contiguous
        assert not any(np.may_share_memory(result, x) for x in (*f.inputs, *results[:i]))
    return program.explain()


@pytest.mark.parametrize("shapes_known", [True, False])
def test_optimised(device, shapes_known):
    steps = [step for seed in range(120) for step in check(seed, device, (), shapes_known)]
    products = {step.backend for step in steps if step.op.startswith("linear")}
    assert products == {"numpy"} if device == "numpy" else products - {"numpy"}
    assert device == "auto" or products <= {device, "numpy"}


def test_unoptimised(device):
    for seed in range(60):
        check(seed, device, PASSES)


@pytest.mark.parametrize("name", PASSES)
def test_with_one_pass_off(name, device):
    first = 120 + 15 * PASSES.index(name)
    for seed in range(first, first + 15):
        check(seed, device, [name], seed % 2)


def test_the_generator_reaches_every_fusion_and_awkward_value():
    steps = (step for seed in range(200) for step in check(seed, "numpy"))
    ops = Counter(step.op for step in steps)
    fused = {"attention", "softmax", "layer_norm", "rms_norm", "gelu", "silu", "max_pool"}
    assert fused <= set(ops)
    assert {op.split("+")[0] for op in ops if "+" in op} == {"linear", "conv"}
    inputs = [x for seed in range(120) for x in random_program(seed).inputs]
    for awkward in (np.isnan, np.isposinf, np.isneginf):
        assert any(awkward(x).any() for x in inputs)
    assert {x.dtype.kind for x in inputs} == set("biuf")
    assert 0 in {x.size for x in inputs} & {x.ndim for x in inputs}


@pytest.mark.parametrize(
    "wrong", [np.float32([1, 2]), np.float32([1.01, np.nan]), np.float64([1, np.nan])]
)
def test_the_comparison_can_fail(wrong):
    with pytest.raises(AssertionError):
        assert_agree([wrong], [np.float32([1, np.nan])])
