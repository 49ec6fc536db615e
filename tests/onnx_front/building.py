"""Small models from ONNX's text form, and onnxruntime's answers for them."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import onednn_ops as dnn
from onednn_ops.onnx import InferenceSession
from onednn_ops.onnx.types import type_of

onnxruntime.set_default_logger_severity(4)
ML = "ai.onnx.ml"


def model(text, opset=17, **weights):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>'
    made = onnx.parser.parse_model(header + text)
    made.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return made


def one_node(op, inputs, opset=17, outputs=1, fed=1, **attrs):
    """A model and its feeds: the first `fed` inputs. The rest are constants, or None.

    Give `domain="com.microsoft"` for one of onnxruntime's own operators. With `domain=ML`,
    the opset is that domain's.
    """
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    feeds = {name: x for name, x in arrays.items() if name in names[:fed]}
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, **attrs)],
        op,
        [helper.make_value_info(name, type_of(x)) for name, x in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in results],
        [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    if attrs.get("domain") == ML:
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(ML, opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


def peer(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # Packing large weights takes longer than the few runs that it would serve.
    options.add_session_config_entry("session.disable_prepacking", "1")
    is_proto = isinstance(source, onnx.ModelProto)
    return onnxruntime.InferenceSession(source.SerializeToString() if is_proto else source, options)


def assert_near(actual, expected, limit=1e-5):
    """Relative L2 for real numbers, equality for the rest."""
    for a, e in zip(actual, expected, strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        if e.dtype.kind in "biu":
            np.testing.assert_array_equal(a, e)
        else:
            a, e = a.astype(float), e.astype(float)
            assert np.linalg.norm(a - e) <= limit * np.linalg.norm(e)


def assert_ended_on(device, session):
    """The last step ran on the device, unless oneDNN has no fast code for it on this CPU."""
    step, own = session.explain()[-1], {"native", "onednn"} if device == "auto" else {device}
    assert step.backend in own or (device == "onednn" and "oneDNN offers only" in step.reason)


def assert_agrees(source, *all_feeds, limit=1e-5):
    """We give onnxruntime's answers, with no step in onnx.reference."""
    session, theirs = InferenceSession(source), peer(source)
    for feeds in all_feeds:
        with dnn.record() as calls:
            results = session.run(None, feeds)
        assert_near(results, theirs.run(None, feeds), limit)
        assert "onnx.reference" not in {call.backend for call in calls}
    return session


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
