"""Operators that onnx does not define, and those that we lack."""

import numpy as np
import onnx
import pytest
from building import assert_agrees, floats, model

from onednn_ops.onnx import InferenceSession


def test_later_nodes_know_the_types():
    text = "g (float[N, 4] x) => (y) { a = com.microsoft.Gelu(x)  y = Elu(a) }"
    (output,) = assert_agrees(model(text), {"x": floats(3, 4)}).get_outputs()
    assert (output.type, output.shape) == ("tensor(float)", [None, None])
    assert not onnx.defs.has("Gelu", "com.microsoft")


@pytest.mark.parametrize(
    ("node", "error", "cause"),
    [
        ("y = com.microsoft.Gelu()", ValueError, "Gelu.*0 inputs"),
        ('y = com.microsoft.Gelu("", "")', ValueError, "Gelu.*'x' cannot be left out"),
        ("y = com.microsoft.Gelu(x, x)", NotImplementedError, "Gelu.*2 inputs"),
        ("y, z = com.microsoft.Gelu(x)", NotImplementedError, "Gelu.*outputs=2"),
        ("y = com.microsoft.Gelu <new = 1> (x)", NotImplementedError, "Gelu.*attribute 'new'"),
    ],
)
def test_nodes_that_do_not_fit(node, error, cause):
    with pytest.raises(error, match=cause):
        InferenceSession(model(f"g (float[N] x) => (float[N] y) {{ {node} }}"))


def test_a_refusal_lists_all_that_we_lack():
    made = model("""g (float[N] x, bool c) => (y) {
        a = com.microsoft.Inverse(x)  b = com.microsoft.Inverse(a)  d = local.f(b)
        e = ai.onnx.ml.CategoryMapper(d)
        y = If(c) <then_branch = t () => (p) { p = com.microsoft.Rfft(e) },
                   else_branch = u () => (q) { q = Relu(w) }> }
        <domain: "local", opset_import: ["": 17]> f (x) => (y) { y = Frobnicate(x) }
        <domain: "local", opset_import: ["": 17]> unused (x) => (y) { y = Unused(x) }""")
    made.opset_import.add(domain="ai.onnx.ml", version=3)
    made.graph.initializer.add(name="w", data_type=1, dims=[9])  # reading it would be an error
    with pytest.raises(NotImplementedError) as caught:
        InferenceSession(made)
    assert str(caught.value) == (
        "unknown operators 'CategoryMapper' in domain 'ai.onnx.ml', opset 3; "
        "'Frobnicate' in domain 'ai.onnx', opset 17; "
        "'Inverse', 'Rfft' in domain 'com.microsoft', opset 1"
    )


@pytest.mark.parametrize("taken", [False, True])
def test_what_we_lack_matters_only_in_a_branch_that_may_be_taken(taken):
    text = """g (float[2] x) => (y) { y = If<
        then_branch = t () => (float[2] p) { a = local.One(x) p = local.Two(a) },
        else_branch = e () => (float[2] q) { q = Neg(x) }>(c) }"""
    made, x = model(text, c=np.array(taken)), floats(2)
    if taken:
        with pytest.raises(NotImplementedError, match="'One', 'Two'"):
            InferenceSession(made)
    else:
        np.testing.assert_array_equal(InferenceSession(made).run(None, {"x": x})[0], -x)
